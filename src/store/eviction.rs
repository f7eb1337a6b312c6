//! Forgetting keys: fresh ones at any time, and others only when a table is full.

use std::{hash::BuildHasher, sync::atomic::Ordering::Relaxed};

use super::{Table, judge::Record};
use crate::{
    algorithm::{Meter, Micros},
    request::Key,
};

/// The fewest keys that are compared to choose whom to evict, unless the table has fewer.
const SAMPLE: usize = 1024;

/// One in so many of the sample goes, which spreads the cost of looking over that many new keys.
const EVICTED_PART: usize = 32;

/// Who goes first: the lowest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    banned: bool,
    /// In 65,536ths of the key's own limit.
    spent: u64,
    reset: Micros,
}

impl Rank {
    fn of(record: &Record, meter: &Meter, now: Micros) -> Self {
        let spent = meter.spent(&record.usage, now).saturating_mul(1 << 16) / meter.size();
        Self { banned: record.banned_until > now, spent, reset: meter.reset(&record.usage, now) }
    }
}

impl Table {
    /// Forgets the fresh keys in the next `parts`-th of the table.
    pub(super) fn sweep(&self, parts: usize, now: Micros) {
        let shards = self.map.shards().len();
        let count = shards.div_ceil(parts);
        let first = self.sweep_from.fetch_add(count, Relaxed);
        (first..first + count).for_each(|shard| self.prune(shard % shards, now, |_, _, _| {}));
        // A reload may have lowered the bound.
        for _ in 0..count {
            self.make_room(Key(0), now);
        }
    }

    /// Evicts some keys, though not the `newcomer`, if the table is over its bound.
    pub(super) fn make_room(&self, newcomer: Key, now: Micros) {
        let over = || self.keys() > self.max_keys.load(Relaxed);
        if !over() {
            return;
        }
        let mut next_shard = self.evict_from.lock();
        // Shards are random samples of the table, so the least of a few stand for the least of all.
        let (mut refused, mut others) = (Vec::new(), Vec::new());
        for _ in 0..self.map.shards().len() {
            if !over() || refused.len() + others.len() >= SAMPLE {
                break;
            }
            *next_shard = (*next_shard + 1) % self.map.shards().len();
            self.prune(*next_shard, now, |key, record, meter| {
                let group = if record.refused { &mut refused } else { &mut others };
                group.extend((key != newcomer).then(|| (Rank::of(record, meter, now), key)));
            });
        }
        let count = (refused.len() + others.len()).div_ceil(EVICTED_PART);
        // Refused keys go last, unless they crowd out the keys that are still being counted.
        let mut victims = if refused.len() > others.len() { refused } else { others };
        if over() && count > 0 {
            victims.select_nth_unstable(count - 1);
            let evicted = victims[..count].iter().filter(|(_, key)| self.remove(*key)).count();
            self.evictions.fetch_add(evicted as u64, Relaxed);
        }
    }

    /// Removes a shard's fresh keys, and shows the others to `visit`.
    fn prune(&self, shard: usize, now: Micros, mut visit: impl FnMut(Key, &Record, &Meter)) {
        let mut shard = self.map.shards()[shard].write();
        let (meters, before) = (self.meters.read(), shard.len());
        shard.retain(|(key, slot)| {
            slot.read(|record| {
                let meter = &meters[record.meter as usize].meter;
                let keep = !record.is_fresh(meter, now);
                if keep {
                    visit(*key, record, meter);
                }
                keep
            })
        });
        self.len.fetch_sub(before - shard.len(), Relaxed);
        // Removals leave tombstones, and hashbrown doubles a table that they have filled. Building
        // the shard anew clears them first, and gives back the memory of one that has emptied.
        let (len, capacity) = (shard.len(), shard.capacity());
        let buckets = shard.allocation_size() / (size_of::<(Key, super::table::Slot)>() + 1);
        if capacity < buckets * 5 / 8 || len < buckets / 8 {
            let hash = |(key, _): &(Key, _)| self.map.hasher().hash_one(key);
            let old = std::mem::take(&mut *shard);
            shard.reserve(len, hash);
            for entry in old {
                shard.insert_unique(hash(&entry), entry, hash);
            }
        }
    }
}
