//! What a rule's keys have in flight on this node: places, reservations, vacant turns and waiters.

use std::sync::Arc;

use dashmap::{DashMap, Entry};
use foldhash::quality::RandomState;
use tokio::sync::{Mutex, Notify};

use crate::{algorithm::Micros, request::Key};

/// The most keys with vacant turns. Beyond it, a turn that is left is simply lost.
const MAX_KEYS: usize = 50_000;

#[derive(Default)]
pub struct Flight(DashMap<Key, Open, RandomState>);

#[derive(Default)]
struct Open {
    /// Places taken, or cost reserved.
    amount: u64,
    /// Turns that were paid for and left: when, and for what cost.
    vacancies: Vec<(Micros, u64)>,
    line: Option<Arc<Line>>,
}

impl Open {
    fn is_empty(&self) -> bool {
        self.amount == 0
            && self.vacancies.is_empty()
            && self.line.as_ref().is_none_or(|line| Arc::strong_count(line) == 1)
    }
}

/// The requests that wait on one key.
#[derive(Default)]
pub struct Line {
    /// Held by the first in line. Tokio's mutex is fair, so it is the queue.
    pub(super) order: Arc<Mutex<()>>,
    pub(super) wake: Notify,
}

/// A place or a reservation. Dropping it gives it back, and wakes the line.
pub struct Share {
    flight: Arc<Flight>,
    key: Key,
    amount: u64,
    wakes: bool,
}

impl Share {
    pub fn give_back_quietly(mut self) {
        self.wakes = false;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.flight.0.remove_if_mut(&self.key, |_, open| {
            open.amount -= self.amount;
            if let Some(line) = open.line.as_ref().filter(|_| self.wakes) {
                line.wake.notify_one();
            }
            open.is_empty()
        });
    }
}

impl Flight {
    /// Takes `amount` if the key then has at most `limit`. Also gives what it had before.
    pub fn take(self: &Arc<Self>, key: Key, amount: u64, limit: u64) -> Option<(Share, u64)> {
        let mut open = self.0.entry(key).or_default();
        let before = open.amount;
        open.amount = before.checked_add(amount).filter(|&total| total <= limit)?;
        Some((Share { flight: self.clone(), key, amount, wakes: true }, before))
    }

    pub fn amount(&self, key: Key) -> u64 {
        self.0.get(&key).map_or(0, |open| open.amount)
    }

    pub fn line(&self, key: Key) -> Arc<Line> {
        self.0.entry(key).or_default().line.get_or_insert_default().clone()
    }

    pub fn leave_turn(&self, key: Key, turn: Micros, cost: u64) {
        if self.0.len() < MAX_KEYS {
            let vacancies = &mut self.0.entry(key).or_default().vacancies;
            vacancies.insert(vacancies.partition_point(|&(earlier, _)| earlier < turn), (turn, cost));
        }
    }

    /// The earliest vacant turn that is still to come and covers `cost`.
    pub fn take_turn(&self, key: Key, cost: u64, now: Micros) -> Option<Micros> {
        let Entry::Occupied(mut open) = self.0.entry(key) else { return None };
        let vacancies = &mut open.get_mut().vacancies;
        let index = vacancies.iter().position(|&(turn, paid)| turn > now && paid >= cost)?;
        Some(vacancies.remove(index).0)
    }

    pub fn forget_turns(&self, key: Key) {
        self.0.alter(&key, |_, open| Open { vacancies: Vec::new(), ..open });
    }

    pub fn sweep(&self, now: Micros) {
        self.0.retain(|_, open| {
            open.vacancies.retain(|&(turn, _)| turn >= now);
            !open.is_empty()
        });
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
