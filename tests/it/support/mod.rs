//! What the tests and the benchmarks share.

mod app;
mod browser;
mod certificates;
mod crashes;
mod flood;
mod process;
mod proxy;
mod redis;
mod relay;
mod sandbox;
mod scrapers;
mod sites;
mod visitor;
mod wire;

use std::{
    thread,
    time::{Duration, Instant},
};

pub use self::{
    app::*, browser::*, certificates::*, crashes::*, flood::*, process::*, proxy::*, redis::*, relay::*, sandbox::*,
    scrapers::*, sites::*, visitor::*, wire::*,
};

/// Longer than anything should take on a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub fn pause(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}

/// Waits until `holds`.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < TIMEOUT, "this never happened: {what}");
        pause(20);
    }
}

/// Runs `work` on `count` threads that start together.
pub fn at_once<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (barrier, work) = (&std::sync::Barrier::new(count), &work);
    thread::scope(|scope| {
        let start = |index| {
            scope.spawn(move || {
                barrier.wait();
                work(index)
            })
        };
        (0..count).map(start).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn count<T: PartialEq>(items: &[T], wanted: T) -> usize {
    items.iter().filter(|item| **item == wanted).count()
}

/// A file of this repository.
pub fn source(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
