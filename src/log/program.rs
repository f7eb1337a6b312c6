//! The program's own log, on standard error.

use std::{
    io,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use tracing_subscriber::{Layer, filter::dynamic_filter_fn, fmt, layer::SubscriberExt};

use super::sink::Sink;
use crate::config::Log;

static STDERR: LazyLock<Arc<Sink>> = LazyLock::new(|| Sink::start(Box::new(io::stderr())));
static SETTINGS: LazyLock<ArcSwap<Log>> = LazyLock::new(ArcSwap::default);

/// Sends the program's log to standard error, or changes its level and format.
pub fn configure(settings: &Log) {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    SETTINGS.store(settings.clone().into());
    if INSTALLED.swap(true, Relaxed) {
        return;
    }
    let wanted = |event: &tracing::Metadata<'_>, json| {
        let settings = SETTINGS.load();
        event.target().starts_with("penstock") && settings.json == json && *event.level() <= settings.level
    };
    let base = || fmt::layer().with_target(false).with_writer(|| &**STDERR);
    let text = base().with_filter(dynamic_filter_fn(move |event, _| wanted(event, false)));
    let json = base().json().flatten_event(true).with_filter(dynamic_filter_fn(move |event, _| wanted(event, true)));
    // Other crates' events are turned off for good here, so that they cost nothing.
    let ours = tracing_subscriber::filter::Targets::new().with_target("penstock", tracing::Level::DEBUG);
    let _ =
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(text.and_then(json)).with(ours));
}

/// Writes out the program's log, before exit.
pub fn flush() {
    STDERR.finish();
}
