//! What a store is asked, and how it rules on one key. `redis/decide.lua` is this file's twin.

use super::Gauge;
use crate::{
    algorithm::{Meter, Micros, Usage},
    request::Key,
};

/// What a request asks of one rule.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    pub gauge: &'a Gauge,
    pub key: Key,
    pub cost: u64,
    pub mode: Mode,
    /// Zero if running out bans nobody.
    pub ban_for: Micros,
    /// Its ruling stops nothing.
    pub dry_run: bool,
    /// Many clients have this key.
    pub common: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Take the cost now, for a turn up to `max_wait` away.
    Take { max_wait: Micros },
    /// Only see that the cost fits, beside what unanswered requests have reserved.
    Fit { reserved: u64 },
    /// The request has a turn that another paid for. Only a ban can stop it.
    Prepaid,
}

/// What the caller already knows about the request as a whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Terms {
    /// Nothing outside the store stops it.
    pub may_pass: bool,
    /// There is room to hold it.
    pub may_hold: bool,
}

/// From best to worst. Redis's script answers with these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Pass = 0,
    /// It passes after the wait.
    Held = 1,
    /// It would fit but for reservations.
    Blocked = 2,
    Exhausted = 3,
    Banned = 4,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ruling {
    pub standing: Standing,
    /// Until the same charge would pass without waiting.
    pub wait: Micros,
    /// This is the key's first refusal since it was fresh.
    pub first: bool,
}

impl Ruling {
    pub const PASS: Self = Self { standing: Standing::Pass, wait: 0, first: false };
}

impl Terms {
    /// Whether a rule with this standing lets the request go.
    pub fn admits(self, standing: Standing) -> bool {
        standing == Standing::Pass || (standing == Standing::Held && self.may_hold)
    }

    /// Whether the request goes, and so is charged.
    pub(super) fn passes(self, charges: &[Charge<'_>], rulings: &[Ruling]) -> bool {
        self.may_pass
            && charges.iter().zip(rulings).all(|(charge, ruling)| charge.dry_run || self.admits(ruling.standing))
    }
}

impl Charge<'_> {
    /// Whether anything is taken for this charge when its request goes.
    pub(super) fn is_taken(&self, standing: Standing) -> bool {
        matches!(self.mode, Mode::Take { .. }) && standing <= Standing::Held
    }
}

/// Where a key stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Balance {
    pub size: u64,
    pub remaining: u64,
    /// Until more can be spent. Zero if nothing is spent.
    pub next: Micros,
    /// Until the key is as good as fresh.
    pub reset: Micros,
    /// Until its ban ends.
    pub banned: Micros,
}

/// All that a table knows of a key.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Record {
    pub usage: Usage,
    /// Which of the table's meters `usage` is stated in.
    pub meter: u32,
    /// It has been refused since it was last fresh.
    pub refused: bool,
    pub banned_until: Micros,
    /// Until when this copy of what Redis holds may refuse without asking.
    pub trusted_until: Micros,
}

impl Record {
    pub fn is_fresh(&self, meter: &Meter, now: Micros) -> bool {
        self.banned_until <= now && meter.spent(&self.usage, now) == 0
    }

    pub fn balance(&self, meter: &Meter, now: Micros) -> Balance {
        let (size, banned) = (meter.size(), self.banned_until.saturating_sub(now));
        let remaining = if banned > 0 { 0 } else { meter.remaining(&self.usage, now) };
        let next = meter.wait(&self.usage, now, size.min(remaining + 1)).max(banned);
        Balance { size, remaining, next, reset: meter.reset(&self.usage, now).max(banned), banned }
    }

    pub fn judge(&self, charge: &Charge<'_>, now: Micros) -> Ruling {
        let meter = &charge.gauge.meter;
        let wait = meter.wait(&self.usage, now, charge.cost);
        let (standing, wait) = match charge.mode {
            _ if self.banned_until > now => (Standing::Banned, wait.max(self.banned_until - now)),
            Mode::Fit { reserved }
                if wait == 0 && meter.wait(&self.usage, now, charge.cost.saturating_add(reserved)) > 0 =>
            {
                (Standing::Blocked, 0)
            }
            mode if wait == 0 || mode == Mode::Prepaid => (Standing::Pass, wait),
            Mode::Take { max_wait } if wait <= max_wait => (Standing::Held, wait),
            // A ban lasts until the budget is back. Otherwise a retry at its end would start another.
            _ => (Standing::Exhausted, wait.max(charge.ban_for)),
        };
        Ruling { standing, wait, first: standing >= Standing::Exhausted && !self.refused }
    }

    /// Applies a ruling. `passes` is whether the request as a whole goes.
    pub fn apply(&mut self, charge: &Charge<'_>, ruling: Ruling, passes: bool, now: Micros) {
        let meter = &charge.gauge.meter;
        self.refused = ruling.standing >= Standing::Exhausted || (self.refused && !self.is_fresh(meter, now));
        if ruling.standing == Standing::Exhausted && charge.ban_for > 0 {
            self.banned_until = now.saturating_add(ruling.wait);
        } else if passes && charge.is_taken(ruling.standing) {
            meter.charge(&mut self.usage, now, charge.cost);
        }
    }
}
