//! What each rule has decided, and whom it refused most.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::Claim;
use crate::{
    algorithm::{HOUR, Micros},
    metrics::{Counters, Frequent, Striped},
    request::Key,
    store::Ruling,
};

/// The keys that each thread keeps track of, for each rule.
const TRACKED: usize = 128;

/// A key that has not been refused for this long leaves the list, unless it is still banned.
const REMEMBERED: Micros = HOUR;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Allowed,
    Held,
    Refused,
    WouldRefuse,
}

impl Outcome {
    pub const ALL: [Self; 4] = [Self::Allowed, Self::Held, Self::Refused, Self::WouldRefuse];

    pub fn name(self) -> &'static str {
        ["allowed", "held", "refused", "would_refuse"][self as usize]
    }
}

#[derive(Default)]
pub struct Stats {
    outcomes: Counters<4>,
    refused: Striped<Mutex<Frequent<Key, Offender, TRACKED>>>,
}

#[derive(Clone)]
pub struct Offender {
    pub label: String,
    /// Refusals since the key entered the list.
    pub count: u64,
    pub last: Micros,
    /// When the last refusal said to come back.
    until: Micros,
}

impl Stats {
    pub(super) fn count(&self, outcome: Outcome) {
        self.outcomes.add(outcome as usize, 1);
    }

    /// Totals in the order of [`Outcome::ALL`].
    pub fn totals(&self) -> [u64; 4] {
        self.outcomes.totals()
    }

    /// True if the key was not on this thread's list.
    pub(super) fn note_refusal(&self, claim: &Claim<'_>, ruling: Ruling, now: Micros) -> bool {
        let mut refused = self.refused.own().lock();
        refused.note(claim.key, || Offender { label: claim.label(), count: 0, last: now, until: now }).is_some_and(
            |offender| {
                (offender.count, offender.last, offender.until) =
                    (offender.count + 1, now, now.checked_add(ruling.wait).unwrap_or(now));
                offender.count == 1
            },
        )
    }

    /// The keys refused lately, the most refused first.
    pub fn most_refused(&self) -> Vec<(Key, Offender)> {
        let mut merged = HashMap::<Key, Offender>::new();
        for stripe in self.refused.all() {
            for (key, offender) in stripe.lock().iter() {
                let sum = merged.entry(*key).or_insert_with(|| Offender { count: 0, ..offender.clone() });
                (sum.count, sum.last) = (sum.count + offender.count, sum.last.max(offender.last));
            }
        }
        let mut sorted = Vec::from_iter(merged);
        sorted.sort_by_key(|(key, offender)| (std::cmp::Reverse(offender.count), *key));
        sorted
    }

    pub(super) fn forget(&self, key: Key) {
        self.refused.all().for_each(|stripe| stripe.lock().retain(|other, _| *other != key));
    }

    pub(super) fn sweep(&self, now: Micros) {
        let recent = |offender: &Offender| now < offender.until.max(offender.last + REMEMBERED);
        self.refused.all().for_each(|stripe| stripe.lock().retain(|_, offender| recent(offender)));
    }
}
