//! One part of a table: some keys, what has changed in them, and the clock that they are stated in.

use hashbrown::HashTable;

use super::record::PackedRecord;
use crate::{
    algorithm::{Offset, Timestamp},
    request::Key,
};

#[derive(Default)]
pub(super) struct Shard {
    pub records: HashTable<(Key, PackedRecord)>,
    /// The keys that have changed here, until the state file, another process or Redis is told.
    pub changes: HashTable<(Key, Change)>,
    /// How far the wall clock had been set when the records were last restated for it.
    pub step: Offset,
    /// The time of the last change.
    pub latest: Option<Timestamp>,
}

/// What is known of a key's record beyond the fact that it has changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Change {
    /// How much of what it has spent was counted only here. That is its newest part.
    pub added: u64,
    pub presence: Presence,
}

/// Whether Redis has a key. The memory back end does not ask.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Presence {
    Known,
    /// It was fresh before it changed here.
    New,
    /// It is new, and Redis is to get no more new keys for now.
    Withheld,
}

impl Shard {
    /// `now` on the shard's clock, which never goes back.
    ///
    /// Threads read the time before they take the lock. One that is behind must not see what a later
    /// one has spent in the next window as a debt in its own.
    pub fn time(&self, now: Timestamp) -> Timestamp {
        let time = now + self.step;
        self.latest.map_or(time, |latest| time.max(latest))
    }

    pub fn record(&self, hash: u64, key: Key) -> Option<&PackedRecord> {
        self.records.find(hash, |(known, _)| *known == key).map(|(_, packed)| packed)
    }

    pub fn record_mut(&mut self, hash: u64, key: Key) -> Option<&mut PackedRecord> {
        self.records.find_mut(hash, |(known, _)| *known == key).map(|(_, packed)| packed)
    }

    pub fn change(&self, hash: u64, key: Key) -> Option<Change> {
        self.changes.find(hash, |(known, _)| *known == key).map(|&(_, change)| change)
    }

    pub fn take_change(&mut self, hash: u64, key: Key) -> Option<Change> {
        let ((_, change), _) = self.changes.find_entry(hash, |(known, _)| *known == key).ok()?.remove();
        Some(change)
    }
}
