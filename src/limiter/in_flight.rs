//! What a rule's keys have in flight on this node: places, reservations, vacant turns and waiters.

use std::sync::Arc;

use dashmap::DashMap;
use foldhash::quality::RandomState;
use tokio::sync::{Mutex, Notify, OwnedMutexGuard};

use crate::{algorithm::Timestamp, request::Key};

/// The most keys with vacant turns. Beyond it, a turn that is left is simply lost.
const MAX_KEYS: usize = 50_000;

pub struct InFlight {
    keys: DashMap<Key, KeyInFlight, RandomState>,
}

impl Default for InFlight {
    fn default() -> Self {
        // Dashmap would have four shards for each core, which adds up over thousands of rules.
        Self { keys: DashMap::with_hasher_and_shard_amount(RandomState::default(), 16) }
    }
}

#[derive(Default)]
struct KeyInFlight {
    /// Places taken, or cost reserved.
    amount: u64,
    /// The earliest first.
    vacant_turns: Vec<VacantTurn>,
    queue: Option<Arc<WaitQueue>>,
}

/// A turn that was paid for by a request whose client then left.
struct VacantTurn {
    at: Timestamp,
    cost: u64,
}

/// Whether giving something back wakes the first request that waits on the key.
#[derive(Clone, Copy, PartialEq)]
pub enum Wake {
    Yes,
    No,
}

/// The requests that wait on one key. Only the first of them is decided again.
#[derive(Default)]
pub struct WaitQueue {
    /// Held by the first. Tokio's mutex is fair, so it keeps the others in order.
    front: Arc<Mutex<()>>,
    released: Notify,
}

/// The front of a queue. Dropping it lets the next request move up.
pub struct QueueFront {
    queue: Arc<WaitQueue>,
    _guard: OwnedMutexGuard<()>,
}

impl InFlight {
    /// Adds `amount` if the key then has at most `limit`, and gives what it had before.
    pub fn try_add(&self, key: Key, amount: u64, limit: u64) -> Option<u64> {
        let mut own = self.keys.entry(key).or_default();
        let before = own.amount;
        own.amount = before.checked_add(amount).filter(|&total| total <= limit)?;
        Some(before)
    }

    /// Takes off what [`Self::try_add`] added.
    pub fn release(&self, key: Key, amount: u64, wake: Wake) {
        self.keys.remove_if_mut(&key, |_, own| {
            own.amount -= amount;
            if wake == Wake::Yes
                && let Some(queue) = &own.queue
            {
                queue.released.notify_one();
            }
            own.is_empty()
        });
    }

    pub fn amount(&self, key: Key) -> u64 {
        self.keys.get(&key).map_or(0, |own| own.amount)
    }

    pub fn queue(&self, key: Key) -> Arc<WaitQueue> {
        self.keys.entry(key).or_default().queue.get_or_insert_default().clone()
    }

    pub fn leave_turn(&self, key: Key, at: Timestamp, cost: u64) {
        if self.keys.len() < MAX_KEYS {
            let turns = &mut self.keys.entry(key).or_default().vacant_turns;
            turns.insert(turns.partition_point(|turn| turn.at < at), VacantTurn { at, cost });
        }
    }

    /// Takes the earliest vacant turn that is still to come and covers `cost`.
    pub fn take_turn(&self, key: Key, cost: u64, now: Timestamp) -> Option<Timestamp> {
        let turns = &mut self.keys.get_mut(&key)?.vacant_turns;
        let index = turns.iter().position(|turn| turn.at > now && turn.cost >= cost)?;
        Some(turns.remove(index).at)
    }

    pub fn forget_turns(&self, key: Key) {
        if let Some(mut own) = self.keys.get_mut(&key) {
            own.vacant_turns = Vec::new();
        }
    }

    /// Forgets the turns that have passed, and the keys that have nothing left.
    pub fn sweep(&self, now: Timestamp) {
        self.keys.retain(|_, own| {
            own.vacant_turns.retain(|turn| turn.at >= now);
            !own.is_empty()
        });
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }
}

impl KeyInFlight {
    fn is_empty(&self) -> bool {
        let has_waiters = self.queue.as_ref().is_some_and(|queue| Arc::strong_count(queue) > 1);
        self.amount == 0 && self.vacant_turns.is_empty() && !has_waiters
    }
}

impl WaitQueue {
    /// Waits until all who came earlier have gone.
    pub(super) async fn reach_front(self: &Arc<Self>) -> QueueFront {
        QueueFront { queue: self.clone(), _guard: self.front.clone().lock_owned().await }
    }
}

impl QueueFront {
    pub fn is_of(&self, queue: &Arc<WaitQueue>) -> bool {
        Arc::ptr_eq(&self.queue, queue)
    }

    /// Waits until a place or a reservation of the key is given back.
    pub async fn released(&self) {
        self.queue.released.notified().await;
    }
}
