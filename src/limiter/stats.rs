//! What a rule has decided, and whom it refused most.

use std::{cmp::Reverse, collections::HashMap};

use parking_lot::Mutex;

use super::outcome::Outcome;
use crate::{
    algorithm::{HOUR, Span, Timestamp},
    metrics::{Counters, Frequent, Striped},
    request::Key,
};

/// The keys that each thread keeps track of, for each rule.
pub(super) const TRACKED: usize = 128;

/// A key that has not been refused for this long leaves the list, unless it is still banned.
const REMEMBERED: Span = HOUR;

#[derive(Default)]
pub struct RuleStats {
    /// In the order of [`Outcome::OF_RULES`].
    outcomes: Counters<{ Outcome::OF_RULES.len() }>,
    refusals: Striped<Mutex<Frequent<Key, KeyRefusals, TRACKED>>>,
}

/// One key's refusals since it entered the list.
#[derive(Clone)]
pub struct KeyRefusals {
    pub label: String,
    pub count: u64,
    pub last: Timestamp,
    /// When the last refusal said to come back.
    retry_at: Timestamp,
}

impl RuleStats {
    pub(super) fn count(&self, outcome: Outcome) {
        if let Some(index) = Outcome::OF_RULES.iter().position(|&counted| counted == outcome) {
            self.outcomes.add(index, 1);
        }
    }

    /// Totals in the order of [`Outcome::OF_RULES`].
    pub fn totals(&self) -> [u64; Outcome::OF_RULES.len()] {
        self.outcomes.totals()
    }

    /// True if this put the key on the thread's list.
    pub(super) fn count_refusal(&self, key: Key, label: impl FnOnce() -> String, wait: Span, now: Timestamp) -> bool {
        let mut list = self.refusals.own().lock();
        let new = || KeyRefusals { label: String::new(), count: 0, last: now, retry_at: now };
        let Some(refusals) = list.note(key, new) else { return false };
        if refusals.count == 0 {
            refusals.label = label();
        }
        refusals.count += 1;
        refusals.last = now;
        refusals.retry_at = now + wait;
        refusals.count == 1
    }

    /// Lists keys that were banned before this process started. Only their fingerprints are known.
    pub(super) fn list_bans(&self, bans: Vec<(Key, Span)>, now: Timestamp) {
        let mut list = self.refusals.own().lock();
        for (key, span) in bans {
            list.note(key, || KeyRefusals { label: key.to_string(), count: 0, last: now, retry_at: now + span });
        }
    }

    /// The keys refused lately, the most refused first.
    pub fn most_refused(&self) -> Vec<(Key, KeyRefusals)> {
        let mut merged = HashMap::<Key, KeyRefusals>::new();
        for list in self.refusals.all() {
            for (key, refusals) in list.lock().iter() {
                let sum = merged.entry(*key).or_insert_with(|| KeyRefusals { count: 0, ..refusals.clone() });
                if refusals.count > 0 {
                    sum.label.clone_from(&refusals.label);
                }
                sum.count += refusals.count;
                sum.last = sum.last.max(refusals.last);
            }
        }
        let mut sorted = Vec::from_iter(merged);
        sorted.sort_by_key(|(key, refusals)| (Reverse(refusals.count), *key));
        sorted
    }

    pub(super) fn forget(&self, key: Key) {
        for list in self.refusals.all() {
            list.lock().retain(|other, _| *other != key);
        }
    }

    pub(super) fn sweep(&self, now: Timestamp) {
        for list in self.refusals.all() {
            list.lock().retain(|_, refusals| now < refusals.retry_at.max(refusals.last + REMEMBERED));
        }
    }
}
