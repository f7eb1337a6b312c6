//! A token bucket whose whole state is one integer.

use serde::{Deserialize, Serialize};

use super::{MICROSECOND, Rate, Span, Timestamp};

/// How far a bucket may go into debt, in periods.
const DEBT_PERIODS: u64 = 10;

/// Levels stay below this, so that the sum of two is exact in a double.
const MAX_LEVEL: u128 = 1 << 52;

/// The longest that a key may take to recover. It keeps every time far from overflow.
const MAX_RECOVERY: Span = Span::from_days(120 * 365);

/// About the year 2250, up to which no clock overflows.
const LAST_MOMENT: Timestamp = Timestamp::from_micros(1 << 53);

/// A bucket of `size` tokens.
///
/// It has a clock of its own, which advances by `gain` every `step`, counted from
/// 1970. A token is worth `unit` on that clock. A key's state is the reading at which its bucket is
/// full again, so its *level* is how far that lies ahead, and a key needs no upkeep while it rests.
///
/// Intervals are rounded up, so a bucket never passes more than its rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Bucket {
    pub size: u64,
    pub unit: u64,
    pub step: Span,
    pub gain: u64,
    /// The highest level that a debt may reach.
    pub ceiling: u64,
}

/// The numbers are too large to be counted exactly.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("these numbers are too large to count exactly: lower the burst or shorten the period")]
pub struct TooLarge;

impl Bucket {
    /// A bucket of `size` tokens, which return at `rate`, `quantum` at a time.
    pub fn new(rate: Rate, size: u64, quantum: u64) -> Result<Self, TooLarge> {
        let (count, period) = (u128::from(rate.count), u128::from(rate.period.as_micros()));
        let deepest = u128::from(size) + u128::from(DEBT_PERIODS) * count;
        let with = |unit: u128, step: u128, gain: u128| {
            let ceiling = deepest.checked_mul(unit).filter(|&level| level < MAX_LEVEL)?;
            (ceiling.div_ceil(gain).checked_mul(step)? <= MAX_RECOVERY.as_micros().into()).then_some(Self {
                size,
                unit: unit as u64,
                step: Span::from_micros(step as u64),
                gain: gain as u64,
                ceiling: ceiling as u64,
            })
        };
        let bucket = if quantum > 1 {
            with(1, (period * u128::from(quantum)).div_ceil(count), quantum.into())
        } else {
            // A clock in nanoseconds keeps fast rates accurate, and one in microseconds reaches
            // further. The second is taken only if it is off by less than one in a thousand.
            let in_micros = || with(period.div_ceil(count), 1, 1).filter(|coarse| coarse.unit >= 1000);
            with((period * 1000).div_ceil(count), 1, 1000).or_else(in_micros)
        };
        bucket.ok_or(TooLarge)
    }

    /// A bucket that is refilled whole at every multiple of the period.
    pub fn fixed_window(rate: Rate) -> Self {
        // Each step drains as much as the clock has room for, so that a new window also clears what
        // was spent under a higher limit.
        let gain = ((1 << 63) / LAST_MOMENT.since_epoch().div_ceil(rate.period)).min(MAX_LEVEL as u64).max(rate.count);
        Self { size: rate.count, unit: 1, step: rate.period, gain, ceiling: rate.count }
    }

    /// No other bucket is without room for debt.
    pub fn is_fixed_window(&self) -> bool {
        self.unit == 1 && self.ceiling == self.size
    }

    /// Whether tokens return steadily, and not several at a time.
    pub fn is_continuous(&self) -> bool {
        self.step == MICROSECOND
    }

    /// The reading of the bucket's clock at `now`.
    pub fn clock(&self, now: Timestamp) -> u64 {
        let steps = if self.is_continuous() { now.as_micros() } else { now.since_epoch() / self.step };
        steps.saturating_mul(self.gain)
    }

    /// How much is spent, on the bucket's clock.
    pub fn level(&self, full_at: u64, now: Timestamp) -> u64 {
        full_at.saturating_sub(self.clock(now))
    }

    /// The state that has this level at `now`.
    pub fn mark_for(&self, level: u64, now: Timestamp) -> u64 {
        if level == 0 { 0 } else { self.clock(now).saturating_add(level) }
    }

    /// The state in which no token is left at `now`.
    pub fn empty(&self, full_at: u64, now: Timestamp) -> u64 {
        full_at.max(self.mark_for(self.size * self.unit, now))
    }

    pub(super) fn wait(&self, full_at: u64, now: Timestamp, cost: u64) -> Span {
        let needed = self.level(full_at, now).saturating_add(cost.saturating_mul(self.unit));
        match needed.saturating_sub(self.size * self.unit) {
            0 => Span::ZERO,
            over => over.div_ceil(self.gain) * self.step - now.since_epoch() % self.step,
        }
    }

    pub(super) fn charge(&self, full_at: u64, now: Timestamp, cost: u64) -> u64 {
        full_at.max(self.clock(now)).saturating_add(cost.saturating_mul(self.unit))
    }

    pub(super) fn settle(&self, full_at: u64, now: Timestamp, cost: u64) -> u64 {
        self.raise(full_at, now, cost.saturating_mul(self.unit))
    }

    /// Raises the level, but not beyond the ceiling.
    pub(super) fn raise(&self, full_at: u64, now: Timestamp, by: u64) -> u64 {
        let level = self.level(full_at, now).saturating_add(by).min(self.ceiling);
        self.mark_for(level, now).max(full_at)
    }

    /// Returning more than has not yet drained would free what later requests have spent. While
    /// turns are outstanding nothing is returned, or the next would come too close behind them.
    pub(super) fn refund(&self, full_at: u64, now: Timestamp, cost: u64, charged: Timestamp) -> u64 {
        if self.level(full_at, now) > self.size * self.unit {
            return full_at;
        }
        let drained = self.clock(now).saturating_sub(self.clock(charged));
        full_at.saturating_sub(cost.saturating_mul(self.unit).saturating_sub(drained))
    }

    /// The state for a `level` at which a token was worth `unit`. None of it is forgiven, or going
    /// through smaller numbers and back would wipe what was spent.
    pub(super) fn carry(&self, level: u64, unit: u64, now: Timestamp) -> u64 {
        let level = (u128::from(level) * u128::from(self.unit)).div_ceil(unit.into()).min(MAX_LEVEL);
        self.clock(now).saturating_add(level as u64)
    }
}
