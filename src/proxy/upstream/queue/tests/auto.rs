//! `auto` before an app with a pool of workers and a queue of its own, under a load that never ends.

use std::collections::{BTreeMap, VecDeque};

use crate::{
    algorithm::{DAY, MILLISECOND, MINUTE, SECOND, Span, Timestamp},
    proxy::upstream::queue::auto_limit::{AutoLimit, Tracked},
};

const START: Timestamp = Timestamp::after_epoch(DAY);

/// The time that `auto` has after the start, and after each change.
const TO_SETTLE: Span = Span::from_secs(45);

/// The next request's kind, and the time that a worker needs for it.
type Mix = fn(&mut fastrand::Rng) -> (u64, Span);

/// What the app is like for a while.
#[derive(Clone, Copy, Debug)]
struct Period {
    length: Span,
    workers: usize,
    /// Each request takes this many times its time.
    slowness: u64,
}

/// Of a period, after [`TO_SETTLE`].
#[derive(Debug)]
struct Outcome {
    /// The lowest and the highest limit, in workers.
    limits: (f64, f64),
    /// The part of the workers' time in which they were busy.
    busy: f64,
}

struct Simulation {
    auto: AutoLimit,
    random: fastrand::Rng,
    mix: Mix,
    now: Timestamp,
    backlog: VecDeque<(Tracked, u64, Span)>,
    /// By when they end.
    working: BTreeMap<(Timestamp, u64), (Tracked, u64)>,
    serial: u64,
}

impl Simulation {
    fn new(mix: Mix, seed: u64) -> Self {
        Self {
            auto: AutoLimit::new(START),
            random: fastrand::Rng::with_seed(seed),
            mix,
            now: START,
            backlog: VecDeque::new(),
            working: BTreeMap::new(),
            serial: 0,
        }
    }

    fn run(&mut self, period: Period) -> Outcome {
        let settled = self.now + TO_SETTLE;
        let end = self.now + period.length;
        let mut limits = (f64::MAX, 0.0_f64);
        let mut busy = 0.0;
        while self.now < end {
            while self.backlog.len() + self.working.len() < self.auto.places().for_floods {
                let (kind, time) = (self.mix)(&mut self.random);
                self.backlog.push_back((self.auto.on_start(true, self.now), kind, time));
            }
            while self.working.len() < period.workers
                && let Some((tracked, kind, time)) = self.backlog.pop_front()
            {
                self.serial += 1;
                self.working.insert((self.now + period.slowness * time, self.serial), (tracked, kind));
            }
            let at_work = self.working.len().min(period.workers);
            let ((time, _), (tracked, kind)) = self.working.pop_first().unwrap();
            if self.now >= settled {
                busy += at_work as f64 * (time - self.now).as_secs_f64();
                let limit = self.auto.places().total as f64 / period.workers as f64;
                limits = (limits.0.min(limit), limits.1.max(limit));
            }
            self.now = time;
            self.auto.on_end(tracked, Some(kind), time);
        }
        Outcome { limits, busy: busy / period.workers as f64 / (self.now - settled).as_secs_f64() }
    }
}

/// Within a fifth of `millis`.
fn about(millis: u64, random: &mut fastrand::Rng) -> Span {
    (millis * MILLISECOND).mul_f64(0.8 + 0.4 * random.f64())
}

const SEARCHES: Mix = |random| (0, about(220, random));
const HALF_SLOW: Mix = |random| if random.bool() { (0, about(10, random)) } else { (1, about(2000, random)) };
const TENTH_SLOW: Mix = |random| if random.u8(..10) > 0 { (0, about(10, random)) } else { (1, about(2000, random)) };
const EXACT: Mix = |random| if random.u8(..5) > 0 { (0, 10 * MILLISECOND) } else { (1, 2 * SECOND) };

/// Many paths, whose times are exponentially distributed.
const ERRATIC: Mix = |random| (random.u64(..), (100 * MILLISECOND).mul_f64(-(1.0 - random.f64()).ln()));

/// Three periods of `length`, in the second of which the app has a quarter of its workers.
fn with_a_drop(workers: usize, length: Span) -> [Period; 3] {
    [workers, workers / 4, workers].map(|workers| Period { length, workers, slowness: 1 })
}

#[track_caller]
fn check(mix: Mix, seed: u64, periods: &[Period]) {
    let mut simulation = Simulation::new(mix, seed);
    for &period in periods {
        let Outcome { limits, busy } = simulation.run(period);
        assert!(limits.0 >= 1.0, "seed {seed}, {period:?}: {limits:?}");
        assert!(limits.1 <= 3.0, "seed {seed}, {period:?}: {limits:?}");
        assert!(busy >= 0.9, "seed {seed}, {period:?}: {busy}");
    }
}

#[test]
fn it_follows_a_small_pool_for_an_hour() {
    for mix in [SEARCHES, HALF_SLOW, TENTH_SLOW, EXACT] {
        for workers in [4, 16] {
            for seed in 0..3 {
                check(mix, seed, &with_a_drop(workers, 20 * MINUTE));
            }
        }
    }
}

#[test]
fn it_follows_five_hundred_workers_for_an_hour() {
    check(HALF_SLOW, 0, &with_a_drop(500, 20 * MINUTE));
}

#[test]
fn it_follows_erratic_times_on_many_paths() {
    check(ERRATIC, 0, &with_a_drop(16, 5 * MINUTE));
}

#[test]
fn an_app_that_has_become_slower_keeps_its_places() {
    for workers in [4, 16, 100] {
        check(SEARCHES, 0, &[1, 4, 1].map(|slowness| Period { length: 5 * MINUTE, workers, slowness }));
    }
}

#[test]
fn it_changes_nothing_while_no_request_waits_or_all_fail() {
    for (has_waited, kind) in [(false, Some(0)), (true, None)] {
        let mut auto = AutoLimit::new(START);
        let at_first = auto.places();
        for number in 0..60_000 {
            let now = START + number * (10 * MILLISECOND);
            let request = auto.on_start(has_waited, now);
            auto.on_end(request, kind, now + 10 * MILLISECOND);
            assert_eq!(auto.places(), at_first);
        }
    }
}
