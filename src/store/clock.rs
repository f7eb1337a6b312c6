//! The time that limits run on, and how the wall clock differs from it.

use std::{
    cell::Cell,
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use nix::time::{ClockId, clock_gettime};
use tokio::time::Instant;

use crate::algorithm::{MILLISECOND, Offset, SharedOffset, Span, Timestamp};

/// The system's clock that goes on while the machine sleeps. Rust's `Instant` does not.
#[cfg(target_os = "linux")]
const UPTIME: ClockId = ClockId::CLOCK_BOOTTIME;
#[cfg(not(target_os = "linux"))]
const UPTIME: ClockId = ClockId::CLOCK_MONOTONIC;

/// How often a busy thread compares the system's clocks.
const COMPARE_EVERY: Duration = Duration::from_millis(1);

/// A smaller difference between two comparisons is neither a sleep nor a step.
const NOISE: Span = Span::from_millis(10);

static MACHINE: Differences = Differences::new();

/// Unix time at start plus all time since, sleep included. A step of the wall clock does not move it.
///
/// It is tokio's clock and the time asleep, so it pauses with tokio's in a test.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    started: Instant,
    started_at: Timestamp,
    asleep_at_start: Offset,
    wall_at_start: Offset,
}

/// How the system's clocks differ. Only changes mean anything: the first grows by each sleep, and the
/// second moves by each step.
struct Differences {
    uptime_from_awake: SharedOffset,
    wall_from_uptime: SharedOffset,
}

impl Clock {
    pub fn start() -> Self {
        while !MACHINE.compare() {}
        Self {
            started: Instant::now(),
            started_at: wall_clock(),
            asleep_at_start: MACHINE.uptime_from_awake.get(),
            wall_at_start: MACHINE.wall_from_uptime.get(),
        }
    }

    pub fn now(&self) -> Timestamp {
        thread_local!(static COMPARE_AT: Cell<Option<Instant>> = const { Cell::new(None) });
        let instant = Instant::now();
        if COMPARE_AT.get().is_none_or(|due| instant >= due) && MACHINE.compare() {
            COMPARE_AT.set(Some(instant + COMPARE_EVERY));
        }
        self.started_at + Span::from(instant - self.started) + self.asleep()
    }

    /// How far the wall clock has been set since the start, as of the last [`Self::now`].
    pub fn step(&self) -> Offset {
        MACHINE.wall_from_uptime.get() - self.wall_at_start
    }

    /// The instant at which the clock reads `time`, unless the machine sleeps before then.
    pub fn instant(&self, time: Timestamp) -> Instant {
        self.started + Duration::from(time - (self.started_at + self.asleep()))
    }

    /// The last whole `tick` up to `instant`. Timers that are set by it come due together, and so wake their thread once.
    pub fn round_down(&self, instant: Instant, tick: Duration) -> Instant {
        instant - Duration::from(Span::from(instant - self.started) % Span::from(tick).max(Span::from_micros(1)))
    }

    /// How long the machine has slept since the start, as of the last [`Self::now`].
    fn asleep(&self) -> Offset {
        MACHINE.uptime_from_awake.get() - self.asleep_at_start
    }
}

impl Differences {
    const fn new() -> Self {
        Self { uptime_from_awake: SharedOffset::zero(), wall_from_uptime: SharedOffset::zero() }
    }

    /// Reads the clocks. False if the thread was held up between them, which would pass for a difference.
    #[cold]
    fn compare(&self) -> bool {
        static FIRST: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
        let awake = FIRST.elapsed();
        let uptime = clock_gettime(UPTIME).map_or(awake, Duration::from);
        let wall = wall_clock();
        let is_sound = Span::from(FIRST.elapsed().saturating_sub(awake)) <= 4 * MILLISECOND;
        if is_sound {
            let [awake, uptime] = [awake, uptime].map(|since| Timestamp::after_epoch(since.into()));
            self.note(awake, uptime, wall);
        }
        is_sound
    }

    fn note(&self, awake: Timestamp, uptime: Timestamp, wall: Timestamp) {
        self.uptime_from_awake.follow(Offset::between(awake, uptime), NOISE);
        self.wall_from_uptime.follow(Offset::between(uptime, wall), NOISE);
    }
}

fn wall_clock() -> Timestamp {
    Timestamp::after_epoch(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::{DAY, HOUR, SECOND};

    #[test]
    fn a_sleep_and_a_step_are_told_from_each_other_and_from_noise() {
        let differences = Differences::new();
        let changes_after = |awake: Span, uptime: Span, wall: Span| {
            let read = || [&differences.uptime_from_awake, &differences.wall_from_uptime].map(SharedOffset::get);
            let before = read();
            let [awake, uptime, wall] = [awake, uptime, wall].map(Timestamp::after_epoch);
            differences.note(awake, uptime, wall);
            [0, 1].map(|index| read()[index].distance_to(before[index]))
        };
        changes_after(SECOND, HOUR, DAY);
        assert_eq!(changes_after(2 * SECOND, HOUR + SECOND + MILLISECOND, DAY + SECOND), [Span::ZERO; 2]);
        assert_eq!(changes_after(SECOND, 9 * HOUR, DAY + 8 * HOUR), [8 * HOUR, Span::ZERO]);
        assert_eq!(changes_after(SECOND, 9 * HOUR, DAY + 5 * HOUR), [Span::ZERO, 3 * HOUR]);
    }
}
