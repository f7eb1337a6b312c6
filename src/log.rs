//! Logging that never delays a request: lines go to a bounded buffer that a thread empties.

use std::{
    io::{self, Write},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tracing_subscriber::{Layer, filter::dynamic_filter_fn, fmt, layer::SubscriberExt};

use crate::{
    algorithm::{Micros, SECOND},
    config::Log,
};

/// The most bytes that wait to be written. Further lines are dropped.
const MAX_BUFFER: usize = 4 << 20;

const FLUSH_EVERY: Duration = Duration::from_millis(50);

/// Lines that any sink has dropped.
pub static DROPPED: AtomicU64 = AtomicU64::new(0);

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

/// A destination for lines.
pub struct Sink {
    waiting: Mutex<Vec<u8>>,
    /// The output, and the buffer that takes turns with `waiting`.
    output: Mutex<(Box<dyn Write + Send>, Vec<u8>)>,
}

impl Sink {
    pub fn start(output: Box<dyn Write + Send>) -> Arc<Self> {
        let sink = Arc::new(Self { waiting: Mutex::default(), output: Mutex::new((output, Vec::new())) });
        let weak = Arc::downgrade(&sink);
        thread::spawn(move || {
            while weak.upgrade().map(|sink| sink.drain()).is_some() {
                thread::sleep(FLUSH_EVERY);
            }
        });
        sink
    }

    pub fn push(&self, line: &[u8]) {
        let mut waiting = self.waiting.lock();
        if waiting.len() + line.len() > MAX_BUFFER {
            DROPPED.fetch_add(1, Relaxed);
        } else {
            waiting.extend_from_slice(line);
        }
    }

    /// Sends further lines to `output`. An output that is stuck is left in place.
    pub fn redirect(&self, output: Box<dyn Write + Send>) {
        if let Some(mut current) = self.output.try_lock_for(Duration::from_secs(1)) {
            current.0 = output;
        }
    }

    /// Writes what is waiting, giving up on an output that is stuck, such as a pipe nobody reads.
    pub fn finish(self: &Arc<Self>) {
        let (done, wait) = std::sync::mpsc::channel();
        let sink = self.clone();
        thread::spawn(move || {
            sink.drain();
            done.send(())
        });
        let _ = wait.recv_timeout(Duration::from_secs(1));
    }

    fn drain(&self) {
        let (output, lines) = &mut *self.output.lock();
        std::mem::swap(lines, &mut self.waiting.lock());
        if !lines.is_empty() && output.write_all(lines).and_then(|()| output.flush()).is_err() {
            DROPPED.fetch_add(memchr::memchr_iter(b'\n', lines).count() as u64, Relaxed);
        }
        lines.clear();
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.drain();
    }
}

impl Write for &Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Bounds how often one kind of line is logged: at most `N` times a second.
#[derive(Default)]
pub struct Throttle<const N: u64> {
    /// The second times `N`, plus the lines so far in it.
    used: AtomicU64,
}

impl<const N: u64> Throttle<N> {
    pub fn allows(&self, now: Micros) -> bool {
        let first = now / SECOND * N;
        self.used.fetch_update(Relaxed, Relaxed, |used| (used < first + N).then(|| used.max(first) + 1)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_throttle_allows_so_many_each_second() {
        let throttle = Throttle::<3>::default();
        for second in [1, 2, 9] {
            assert_eq!((0..10).filter(|_| throttle.allows(second * SECOND)).count(), 3);
        }
    }

    #[test]
    fn lines_past_the_buffer_are_dropped_and_counted() {
        let sink = Sink::start(Box::new(io::sink()));
        let _stuck = sink.output.lock();
        (0..6).for_each(|_| sink.push(&[b'x'; 1 << 20]));
        assert_eq!((sink.waiting.lock().len(), DROPPED.load(Relaxed)), (MAX_BUFFER, 2));
    }
}
