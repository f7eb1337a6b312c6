//! The arithmetic of limits: (state, now, cost) to (wait, state), in integers.
//!
//! The four algorithms that users name are two meters. A token bucket, a leaky bucket (size 1,
//! with waiting) and a fixed window (a clock that moves a period at a time) are all a [`Bucket`].
//! A sliding window is a [`Window`].

mod bandwidth;
mod bucket;
mod rate;
#[cfg(test)]
mod tests;
mod time;
mod window;

use serde::{Deserialize, Serialize};

pub use bandwidth::Bandwidth;
pub use bucket::Bucket;
pub use rate::{Rate, in_words, parse_span};
pub use time::{DAY, HOUR, MICROSECOND, MILLISECOND, MINUTE, Offset, SECOND, SharedOffset, Span, Timestamp};
pub use window::{Window, WindowEntry};

/// The numbers of one limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Meter {
    Bucket(Bucket),
    Window(Window),
}

/// What one key has spent on a meter. The default is a fresh key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// A bucket: the reading of its clock at which it is full again.
    /// A window: when the newest entry of `log` was opened, in microseconds since 1970.
    pub mark: u64,
    /// A window's entries, oldest first.
    pub log: Vec<WindowEntry>,
}

impl Meter {
    /// The most that a fresh key can spend at once.
    pub fn size(&self) -> u64 {
        match self {
            Self::Bucket(bucket) => bucket.size,
            Self::Window(window) => window.count,
        }
    }

    /// How long until `cost` fits. Zero if it does now.
    pub fn wait(&self, usage: &Usage, now: Timestamp, cost: u64) -> Span {
        match self {
            Self::Bucket(bucket) => bucket.wait(usage.mark, now, cost),
            Self::Window(window) => window.wait(usage, now, cost),
        }
    }

    /// Spends `cost`, which must fit now or, on a bucket, after a wait that the caller keeps.
    pub fn charge(&self, usage: &mut Usage, now: Timestamp, cost: u64) {
        match self {
            Self::Bucket(bucket) => usage.mark = bucket.charge(usage.mark, now, cost),
            Self::Window(window) => window.charge(usage, now, cost),
        }
    }

    /// Spends `cost` after the fact, whether or not it fits, as far as the meter can go into debt.
    pub fn settle(&self, usage: &mut Usage, now: Timestamp, cost: u64) {
        match self {
            Self::Bucket(bucket) => usage.mark = bucket.settle(usage.mark, now, cost),
            Self::Window(window) => window.charge(usage, now, cost.min(window.count)),
        }
    }

    /// Takes back a charge made at `charged`, as far as time has not already.
    pub fn refund(&self, usage: &mut Usage, now: Timestamp, cost: u64, charged: Timestamp) {
        match self {
            Self::Bucket(bucket) => usage.mark = bucket.refund(usage.mark, now, cost, charged),
            Self::Window(window) => window.refund(usage, now, cost, charged),
        }
    }

    /// What is spent and has not come back, rounded up. It exceeds the size in debt.
    pub fn spent(&self, usage: &Usage, now: Timestamp) -> u64 {
        match self {
            Self::Bucket(bucket) => bucket.level(usage.mark, now).div_ceil(bucket.unit),
            Self::Window(window) => window.spent(usage, now),
        }
    }

    /// What can be spent now.
    pub fn remaining(&self, usage: &Usage, now: Timestamp) -> u64 {
        self.size().saturating_sub(self.spent(usage, now))
    }

    /// How long until the key is as good as fresh.
    pub fn reset(&self, usage: &Usage, now: Timestamp) -> Span {
        self.wait(usage, now, self.size())
    }

    /// How long a key that has spent all takes to become fresh, at most.
    pub fn period(&self) -> Span {
        match self {
            Self::Bucket(bucket) => (bucket.size * bucket.unit).div_ceil(bucket.gain) * bucket.step,
            Self::Window(window) => window.period,
        }
    }

    /// Takes the `cost` that was spent last out of `usage`, as far as it has not come back.
    pub fn split_off(&self, usage: &mut Usage, now: Timestamp, cost: u64) -> Usage {
        match self {
            Self::Bucket(bucket) => {
                let newer = bucket.level(usage.mark, now).min(cost.saturating_mul(bucket.unit));
                usage.mark -= newer;
                Usage { mark: bucket.mark_for(newer, now), log: Vec::new() }
            }
            Self::Window(window) => window.split_off(usage, now, cost),
        }
    }

    /// Adds what was spent elsewhere, as far as the meter can go into debt.
    pub fn add(&self, usage: &mut Usage, other: &Usage, now: Timestamp) {
        match self {
            Self::Bucket(bucket) => usage.mark = bucket.raise(usage.mark, now, bucket.level(other.mark, now)),
            Self::Window(window) => window.add(usage, other, now),
        }
    }

    /// Of two accounts of the same spending, keeps the one that has more.
    pub fn keep_greater(&self, usage: &mut Usage, other: Usage, now: Timestamp) {
        let amount = |usage: &Usage| match self {
            Self::Bucket(bucket) => bucket.level(usage.mark, now),
            Self::Window(window) => window.spent(usage, now),
        };
        if amount(&other) > amount(usage) {
            *usage = other;
        }
    }

    /// Restates a usage for a clock that is set from `from` to `to`, so that just as much is spent.
    /// But a fixed window is the calendar's, and is over if the clock is set past its end.
    pub fn shift(&self, usage: &mut Usage, from: Timestamp, to: Timestamp) {
        match self {
            Self::Bucket(bucket) if bucket.is_fixed_window() && to > from => {}
            Self::Bucket(bucket) => usage.mark = bucket.mark_for(bucket.level(usage.mark, from), to),
            Self::Window(_) => {
                let offset = Offset::between(from, to);
                usage.mark = (Timestamp::from_micros(usage.mark) + offset).as_micros();
                for entry in &mut usage.log {
                    entry.last = entry.last + offset;
                }
            }
        }
    }

    /// Restates in this meter's numbers what was spent under `old`'s.
    pub fn carry(&self, old: &Self, usage: &mut Usage, now: Timestamp) {
        match (old, self) {
            (Self::Bucket(old), Self::Bucket(new)) => usage.mark = new.carry(old.level(usage.mark, now), old.unit, now),
            (Self::Window(old), Self::Window(_)) => old.expire(usage, now),
            (Self::Window(_), Self::Bucket(new)) => {
                *usage = Usage { mark: new.carry(old.spent(usage, now), 1, now), log: Vec::new() }
            }
            (Self::Bucket(_), Self::Window(new)) => {
                let spent = old.spent(&std::mem::take(usage), now);
                new.charge(usage, now, spent);
            }
        }
    }
}
