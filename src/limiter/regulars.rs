//! The clients that an upstream's app has served well lately, and that its queue therefore favours.

use std::{mem, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::{
    algorithm::{DAY, Span, Timestamp},
    request::Key,
    store::{ExpiringSet, Member, WhenFull},
};

/// A client is a regular for a day from the first of this many answers.
const ANSWERS_NEEDED: u8 = 5;

/// A regular's day is extended only by at least this much, so that a busy one is seldom written.
const LEAST_EXTENSION: Span = Span::from_secs(10 * 60);

pub struct Regulars {
    /// Nobody is evicted from it, so no number of other clients can push a regular out.
    pub(super) set: Arc<ExpiringSet>,
    tallies: Mutex<Tallies>,
}

/// The answers of clients that have not had enough yet, in two generations. When the newer is full,
/// the older is forgotten.
#[derive(Default)]
struct Tallies {
    newer: HashMap<Key, Tally>,
    older: HashMap<Key, Tally>,
}

#[derive(Clone, Copy)]
struct Tally {
    first: Timestamp,
    answers: u8,
}

impl Regulars {
    /// The most memory that it takes for each regular that it has room for.
    pub const BYTES_PER_CLIENT: usize = ExpiringSet::BYTES_PER_MEMBER + 2 * size_of::<(Key, Tally)>();

    pub fn new(route: &str) -> Self {
        Self { set: ExpiringSet::new(format!("regulars:{route}"), WhenFull::Refuse).into(), tallies: Mutex::default() }
    }

    pub fn count(&self) -> usize {
        self.set.len()
    }

    pub fn is_full(&self) -> bool {
        self.set.len() >= self.set.capacity()
    }

    pub fn contains(&self, client: Key, now: Timestamp) -> bool {
        self.set.remaining(Member::Key(client), now).is_some()
    }

    /// Notes the app's answer to a request that got its place at once.
    pub fn note_answer(&self, client: Key, now: Timestamp) {
        let remaining = self.set.remaining(Member::Key(client), now).unwrap_or_default();
        if remaining + LEAST_EXTENSION > DAY {
            return;
        }
        let first = self.tallies.lock().add(client, self.set.capacity(), now);
        if let Some(first) = first {
            self.set.set(Member::Key(client), remaining.max(first + DAY - now), now);
        }
    }
}

impl Tallies {
    /// When the first of the answers was, if this one makes enough.
    fn add(&mut self, client: Key, capacity: usize, now: Timestamp) -> Option<Timestamp> {
        let known = self.newer.remove(&client).or_else(|| self.older.remove(&client));
        let mut tally = known.filter(|tally| now < tally.first + DAY).unwrap_or(Tally { first: now, answers: 0 });
        tally.answers += 1;
        if tally.answers == ANSWERS_NEEDED {
            return Some(tally.first);
        }
        if self.newer.len() >= capacity / 2 {
            self.older = mem::take(&mut self.newer);
        }
        self.newer.insert(client, tally);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::{HOUR, SECOND};

    const START: Timestamp = Timestamp::after_epoch(DAY);

    fn regulars(capacity: usize) -> Regulars {
        let regulars = Regulars::new("test");
        regulars.set.set_capacity(capacity);
        regulars
    }

    fn answer(regulars: &Regulars, client: u64, times: usize, now: Timestamp) {
        for _ in 0..times {
            regulars.note_answer(Key(client), now);
        }
    }

    #[test]
    fn five_answers_within_a_day_make_a_regular_until_the_first_is_a_day_old() {
        let regulars = regulars(10);
        answer(&regulars, 1, 4, START);
        answer(&regulars, 2, 4, START);
        assert!(!regulars.contains(Key(1), START));
        answer(&regulars, 1, 1, START + HOUR);
        assert!(regulars.contains(Key(1), START + DAY - SECOND));
        assert!(!regulars.contains(Key(1), START + DAY));
        answer(&regulars, 2, 1, START + DAY);
        assert!(!regulars.contains(Key(2), START + DAY));
    }

    #[test]
    fn a_regular_that_comes_back_stays_one() {
        let regulars = regulars(10);
        answer(&regulars, 1, 5, START);
        answer(&regulars, 1, 5, START + 20 * HOUR);
        assert!(regulars.contains(Key(1), START + 43 * HOUR));
    }

    #[test]
    fn no_number_of_other_clients_evicts_a_regular_or_grows_the_tables() {
        let regulars = regulars(100);
        answer(&regulars, 0, 5, START);
        for client in 1..20_000 {
            answer(&regulars, client, 1 + client as usize % 5, START + HOUR);
        }
        assert!(regulars.contains(Key(0), START + HOUR));
        assert_eq!(regulars.count(), 100);
        let tallies = regulars.tallies.lock();
        assert!(tallies.newer.len() + tallies.older.len() <= 100);
    }
}
