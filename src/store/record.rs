//! One key's state, and how a charge is checked against it. `redis/decide.lua` is this file's twin.

use super::{Charge, CheckResult, CheckStatus, Mode};
use crate::algorithm::{Meter, Span, Timestamp, Usage};

/// All that a table knows of a key.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Record {
    pub usage: Usage,
    /// Which of the table's meters `usage` is stated in.
    pub meter: u32,
    /// It has been refused since it was last fresh.
    pub refused: bool,
    pub banned_until: Option<Timestamp>,
    /// Until when this copy of what Redis holds may refuse without asking.
    pub cached_until: Option<Timestamp>,
}

/// What a key has left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Balance {
    pub size: u64,
    pub remaining: u64,
    /// Until more can be spent. Zero if nothing is spent.
    pub next: Span,
    /// Until the key is as good as fresh.
    pub reset: Span,
    /// Until its ban ends.
    pub banned: Option<Span>,
}

impl Record {
    /// How much longer the key is banned.
    pub fn ban(&self, now: Timestamp) -> Option<Span> {
        self.banned_until?.remaining(now)
    }

    /// Whether it is the same as a key that was never seen.
    pub fn is_fresh(&self, meter: &Meter, now: Timestamp) -> bool {
        self.ban(now).is_none() && meter.spent(&self.usage, now) == 0
    }

    pub fn balance(&self, meter: &Meter, now: Timestamp) -> Balance {
        let size = meter.size();
        let banned = self.ban(now);
        let remaining = if banned.is_some() { 0 } else { meter.remaining(&self.usage, now) };
        let at_least = banned.unwrap_or_default();
        let next = meter.wait(&self.usage, now, size.min(remaining + 1)).max(at_least);
        let reset = meter.reset(&self.usage, now).max(at_least);
        Balance { size, remaining, next, reset, banned }
    }

    pub fn check(&self, charge: &Charge<'_>, now: Timestamp) -> CheckResult {
        let meter = &charge.handle.meter;
        let wait = meter.wait(&self.usage, now, charge.cost);
        if let Some(ban) = self.ban(now) {
            return self.refusal(CheckStatus::Banned, wait.max(ban));
        }
        match charge.mode {
            Mode::Prepaid => CheckResult::new(CheckStatus::Pass, wait),
            Mode::Take { .. } | Mode::TakeAll { .. } if wait.is_zero() => CheckResult::PASS,
            Mode::Take { max_wait } | Mode::TakeAll { max_wait } if wait <= max_wait => {
                CheckResult::new(CheckStatus::Held, wait)
            }
            Mode::Fit { reserved } if wait.is_zero() => {
                let fits = meter.wait(&self.usage, now, charge.cost.saturating_add(reserved)).is_zero();
                if fits { CheckResult::PASS } else { CheckResult::new(CheckStatus::Blocked, Span::ZERO) }
            }
            // A ban lasts until the budget is back. Otherwise a retry at its end would start another.
            _ => self.refusal(CheckStatus::Exhausted, wait.max(charge.ban_for.unwrap_or_default())),
        }
    }

    fn refusal(&self, status: CheckStatus, wait: Span) -> CheckResult {
        CheckResult { status, wait, first_refusal: !self.refused }
    }

    /// Whether [`Self::apply`] would change anything but what is spent. For most refusals it would not.
    pub fn is_changed_otherwise(&self, charge: &Charge<'_>, status: CheckStatus, now: Timestamp) -> bool {
        charge.starts_ban(status) || self.refused != self.is_refused_after(status, &charge.handle.meter, now)
    }

    /// Applies the result of [`Self::check`]. `passes` is whether the request as a whole does.
    pub fn apply(&mut self, charge: &Charge<'_>, result: CheckResult, passes: bool, now: Timestamp) {
        let meter = &charge.handle.meter;
        self.refused = self.is_refused_after(result.status, meter, now);
        if charge.starts_ban(result.status) {
            self.banned_until = Some(now + result.wait);
        } else if passes && charge.is_taken(result.status) {
            meter.charge(&mut self.usage, now, charge.cost);
            if let (Mode::TakeAll { .. }, Meter::Bucket(bucket)) = (charge.mode, meter) {
                self.usage.mark = bucket.empty(self.usage.mark, now);
            }
        }
    }

    /// Takes in another copy of the key, in the same numbers. Its newest `added` was counted only
    /// there, and is added. The rest may be known here already, so it counts only where it is more.
    pub fn merge(&mut self, mut other: Self, added: u64, meter: &Meter, now: Timestamp) {
        let newer = meter.split_off(&mut other.usage, now, added);
        meter.keep_greater(&mut self.usage, other.usage, now);
        meter.add(&mut self.usage, &newer, now);
        self.banned_until = self.banned_until.max(other.banned_until);
        self.refused |= other.refused;
    }

    /// Restates it for a clock that is set from `from` to `to`.
    pub fn shift(&mut self, meter: &Meter, from: Timestamp, to: Timestamp) {
        meter.shift(&mut self.usage, from, to);
        self.banned_until = self.ban(from).map(|remaining| to + remaining);
    }

    /// A key counts as refused from a refusal until it is fresh again.
    pub fn is_refused_after(&self, status: CheckStatus, meter: &Meter, now: Timestamp) -> bool {
        status.is_refusal() || (self.refused && !self.is_fresh(meter, now))
    }
}

/// A record as a table stores it. A bucket's key needs no allocation unless it has a ban or a cached refusal.
pub(super) enum PackedRecord {
    Inline { mark: u64, meter: u32, refused: bool },
    Boxed(Box<Record>),
}

impl PackedRecord {
    pub fn new(record: Record) -> Self {
        if record.usage.log.is_empty() && record.banned_until.is_none() && record.cached_until.is_none() {
            Self::Inline { mark: record.usage.mark, meter: record.meter, refused: record.refused }
        } else {
            Self::Boxed(record.into())
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Record) -> T) -> T {
        match *self {
            Self::Inline { mark, meter, refused } => {
                read(&Record { usage: Usage { mark, log: Vec::new() }, meter, refused, ..Record::default() })
            }
            Self::Boxed(ref record) => read(record),
        }
    }

    pub fn write(&mut self, write: impl FnOnce(&mut Record)) {
        if let Self::Boxed(record) = self {
            return write(record);
        }
        let mut record = self.read(Record::clone);
        write(&mut record);
        *self = Self::new(record);
    }
}
