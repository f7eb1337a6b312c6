//! What a large state file costs, and what a crash loses.

use std::{
    fs,
    time::{Duration, Instant},
};

use crate::{lab::*, support::*};

/// The bytes that a process has written to files: as it gave them, or in the disk's blocks if that is more.
fn bytes_written(process: &Process) -> u64 {
    let counters = fs::read_to_string(format!("/proc/{}/io", process.id())).unwrap();
    let counter = |name| counters.lines().find_map(|line| line.strip_prefix(name)).unwrap().parse::<u64>().unwrap();
    counter("wchar: ").max(counter("write_bytes: "))
}

/// The slowest of requests from many addresses, one after another, for as long as `goes_on` holds. In milliseconds.
fn slowest_request(proxy: &Proxy, mut goes_on: impl FnMut() -> bool) -> f64 {
    let mut wire = connect(proxy.address);
    let mut random = fastrand::Rng::with_seed(1);
    let mut slowest = Duration::ZERO;
    while goes_on() {
        let request = format!("GET /\nX-Forwarded-For: 10.0.{}.{}", random.u8(..), random.u8(..));
        let started = Instant::now();
        assert_eq!(wire.ask(&request).status(), 200);
        slowest = slowest.max(started.elapsed());
    }
    slowest.as_secs_f64() * 1000.0
}

pub fn large_file(lab: &Lab) {
    let [small, large] = [1_000_000, 10_000_000].map(|keys| {
        let config = format!(
            "upstream = '{}'; {TRUST_LOOPBACK}; store = {{ file = 'state', max_keys = {} }}; rule.many.limit = '1000/day'",
            local(lab.origin),
            keys + keys / 10
        );
        let mut folder = folder_with(&config);
        write_many_keys(&folder.path().join("state"), keys);
        let mut starts = Vec::new();
        for _ in 0..6 {
            let started = Instant::now();
            let proxy = Proxy::in_folder(folder);
            starts.push(started.elapsed().as_secs_f64());
            assert_eq!(proxy.status("GET /"), 200);
            folder = proxy.stop(Signal::TERM);
        }
        println!("  {keys} keys of format 1: it starts in {:.2} s", starts.remove(0));
        let proxy = Proxy::in_folder(folder);
        let peak = proxy.process.memory("VmHWM");
        let before = bytes_written(&proxy.process);
        for _ in 0..60 {
            assert_eq!(proxy.status("GET /"), 200);
            pause(1000);
        }
        let written = bytes_written(&proxy.process) - before;
        let running = proxy.process.memory("VmRSS");
        println!(
            "  {keys} keys: it starts in {:.2} s and {:.0} MB, runs in {:.0} MB, and writes {} KB in a minute of a request a second",
            median(starts.clone()),
            peak as f64 / 1e6,
            running as f64 / 1e6,
            written / 1000
        );

        // A state file that is removed is written anew at the next save.
        let mut rewrites = Vec::new();
        let mut slowest = [Vec::new(), Vec::new()];
        for _ in 0..5 {
            fs::remove_file(proxy.path("state")).unwrap();
            let mut began = None;
            slowest[0].push(slowest_request(&proxy, || {
                if began.is_none() && proxy.path("state.new").exists() {
                    began = Some(Instant::now());
                }
                !proxy.path("state").exists()
            }));
            let took = began.unwrap().elapsed();
            rewrites.push(took.as_secs_f64());
            let started = Instant::now();
            slowest[1].push(slowest_request(&proxy, || started.elapsed() < took + Duration::from_secs(1)));
        }
        let rewrite = median(rewrites);
        println!("    a rewrite takes {rewrite:.2} s; slowest requests in ms {:.1?}, and without one {:.1?}", slowest[0], slowest[1]);
        [median(starts), rewrite, peak as f64]
    });
    let [start, rewrite, memory] = [0, 1, 2].map(|index| large[index] / small[index]);
    println!(
        "  ten times the keys: {start:.1} times the start, {rewrite:.1} times the rewrite, {memory:.1} times the memory"
    );
}

/// A hundred crashes under load with a million keys, half of them in a rewrite, and five in a rewrite of ten million.
pub fn crashes(_: &Lab) {
    for (keys, lanes, rounds) in [(1_000_000, 4, 25), (10_000_000, 1, 5)] {
        let crashes = at_once(lanes, |lane| {
            let mut random = fastrand::Rng::with_seed(lane as u64);
            let mut crashes = Crashes::new(keys);
            let crash =
                |round: usize| crashes.crash(lanes == 1 || round % 2 == lane % 2, |_| pause(random.u64(5000..7000)));
            (0..rounds).map(crash).collect::<Vec<_>>()
        });
        let crashes: Vec<_> = crashes.into_iter().flatten().collect();
        let oldest_lost = crashes.iter().map(|crash| crash.oldest_lost).max().unwrap();
        println!(
            "  {keys} keys: {} crashes, {} in a rewrite; {} counts kept, and the oldest lost was {oldest_lost:.2?} old",
            crashes.len(),
            crashes.iter().filter(|crash| crash.was_in_a_rewrite).count(),
            crashes.iter().map(|crash| crash.kept).sum::<usize>()
        );
        assert!(oldest_lost < Duration::from_secs(5));
    }
}
