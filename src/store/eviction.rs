//! Forgetting keys: fresh ones at any time, and others only when a table is full.

use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashTable;

use super::{Table, record::Record};
use crate::{
    algorithm::{Meter, Span, Timestamp},
    request::Key,
};

/// The fewest keys that are compared to choose whom to evict, unless the table has fewer.
const SAMPLE: usize = 1024;

/// One in so many of the sample goes, which spreads the cost of looking over that many new keys.
const EVICTED_PART: usize = 32;

/// The key with the lowest rank is evicted first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    banned: bool,
    /// In 65,536ths of the key's own limit.
    spent: u64,
    reset: Span,
}

impl Rank {
    fn of(record: &Record, meter: &Meter, now: Timestamp) -> Self {
        let spent = meter.spent(&record.usage, now).saturating_mul(1 << 16) / meter.size();
        Self { banned: record.ban(now).is_some(), spent, reset: meter.reset(&record.usage, now) }
    }
}

impl Table {
    /// Forgets the fresh keys in the next `parts`-th of the table.
    pub(super) fn sweep(&self, parts: usize, now: Timestamp) {
        let count = self.shards().len().div_ceil(parts);
        let first = self.sweep_from.fetch_add(count, Relaxed);
        for shard in first..first + count {
            self.prune(shard % self.shards().len(), now, |_, _, _, _| {});
        }
        // A reload may have lowered the bound.
        for _ in 0..count {
            self.evict(None, now);
        }
    }

    /// Evicts some keys, though not the `newcomer`, if the table is over its bound.
    pub(super) fn make_room(&self, newcomer: Key, now: Timestamp) {
        self.evict(Some(newcomer), now);
    }

    fn is_over_its_bound(&self) -> bool {
        self.keys() > self.max_keys.load(Relaxed)
    }

    fn evict(&self, spared: Option<Key>, now: Timestamp) {
        if !self.is_over_its_bound() {
            return;
        }
        let mut next_shard = self.evict_from.lock();
        // Shards are random samples of the table, so the least of a few stand for the least of all.
        let mut refused = Vec::new();
        let mut others = Vec::new();
        for _ in 0..self.shards().len() {
            if !self.is_over_its_bound() || refused.len() + others.len() >= SAMPLE {
                break;
            }
            *next_shard = (*next_shard + 1) % self.shards().len();
            self.prune(*next_shard, now, |key, record, meter, time| {
                if Some(key) != spared {
                    let group = if record.refused { &mut refused } else { &mut others };
                    group.push((Rank::of(record, meter, time), key));
                }
            });
        }
        let count = (refused.len() + others.len()).div_ceil(EVICTED_PART);
        if count == 0 || !self.is_over_its_bound() {
            return;
        }
        // Refused keys go last, unless they crowd out the keys that are still being counted.
        let mut candidates = if refused.len() > others.len() { refused } else { others };
        candidates.select_nth_unstable(count - 1);
        for &(_, key) in &candidates[..count] {
            if self.remove(key) {
                self.evictions.fetch_add(1, Relaxed);
            }
        }
    }

    /// Removes a shard's fresh keys, and shows the others to `visit`.
    fn prune(&self, shard: usize, now: Timestamp, mut visit: impl FnMut(Key, &Record, &Meter, Timestamp)) {
        let mut shard = self.lock(&self.shards()[shard], now);
        let time = shard.time(now);
        let meters = self.meters.read();
        let mut fresh = Vec::new();
        let before = shard.records.len();
        let has_changes = !shard.changes.is_empty();
        shard.records.retain(|(key, packed)| {
            packed.read(|record| {
                let meter = &meters[record.meter as usize].meter;
                let is_fresh = record.is_fresh(meter, time);
                if !is_fresh {
                    visit(*key, record, meter, time);
                } else if has_changes {
                    fresh.push(*key);
                }
                !is_fresh
            })
        });
        for key in fresh {
            shard.take_change(self.hash(key), key);
        }
        self.len.fetch_sub(before - shard.records.len(), Relaxed);
        self.compact(&mut shard.records);
        self.compact(&mut shard.changes);
    }

    /// Removals leave tombstones, and hashbrown doubles a table that they have filled. Building it
    /// anew clears them first, and gives back the memory of one that has emptied.
    fn compact<T>(&self, entries: &mut HashTable<(Key, T)>) {
        let buckets = entries.num_buckets();
        if entries.capacity() >= buckets * 5 / 8 && entries.len() >= buckets / 8 {
            return;
        }
        let hash = |(key, _): &(Key, T)| self.hash(*key);
        for entry in std::mem::replace(entries, HashTable::with_capacity(entries.len())) {
            entries.insert_unique(hash(&entry), entry, hash);
        }
    }
}
