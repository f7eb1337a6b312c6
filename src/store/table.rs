//! One rule's keys in memory.
//!
//! A table is an array of shards, each a hash table behind a lock of its own. Growing, sweeping and
//! saving take one shard at a time, so no request waits for more than that.

use std::{
    hash::BuildHasher,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use crossbeam_utils::CachePadded;
use foldhash::{HashMap, quality::RandomState};
use hashbrown::HashTable;
use parking_lot::{Mutex, MutexGuard, RwLock};

use super::record::{PackedRecord, Record};
use crate::{
    algorithm::{Meter, Timestamp, WindowEntry},
    request::Key,
};

/// Keys in a shard of a full table. Growing, sweeping or saving one takes about 0.1 ms.
const SHARD_KEYS: usize = 4096;

pub(super) type Shard = HashTable<(Key, PackedRecord)>;

pub struct Table {
    /// The rule's name.
    pub name: String,
    /// What the keys and counts mean. State is reused only where this is the same.
    pub state_id: String,
    /// There is a power of two of them, from when the first key comes.
    shards: OnceLock<Box<[CachePadded<Mutex<Shard>>]>>,
    /// Anyone can work out a fingerprint. This is seeded, so that nobody can aim keys at one shard.
    hasher: RandomState,
    /// Every meter that a record may be stated in. It only grows, so an index stays valid.
    pub(super) meters: RwLock<Vec<TierMeter>>,
    meter_indices: Mutex<HashMap<(String, Meter), u32>>,
    pub(super) len: AtomicUsize,
    pub(super) max_keys: AtomicUsize,
    pub(super) evictions: AtomicU64,
    /// The next shard to sweep.
    pub(super) sweep_from: AtomicUsize,
    /// The next shard to evict from, locked by the thread that is evicting.
    pub(super) evict_from: Mutex<usize>,
    /// Since the last save.
    pub(super) changed: AtomicBool,
    /// How many of the shards have been saved for another process, which takes the state over.
    pub(super) shards_handed_over: AtomicUsize,
    /// The keys that have changed since then, each as the other process knows it.
    pub(super) baselines: Mutex<HashMap<Key, Record>>,
}

/// A meter, and the tier that has it or had it. The rule's own numbers have an empty name.
#[derive(Clone)]
pub(super) struct TierMeter {
    pub tier: String,
    pub meter: Meter,
    pub current: bool,
}

impl Table {
    pub fn new(name: &str, state_id: &str, max_keys: usize) -> Self {
        Self {
            name: name.into(),
            state_id: state_id.into(),
            shards: OnceLock::new(),
            hasher: RandomState::default(),
            meters: RwLock::default(),
            meter_indices: Mutex::default(),
            len: 0.into(),
            max_keys: max_keys.into(),
            evictions: 0.into(),
            sweep_from: 0.into(),
            evict_from: Mutex::new(0),
            changed: false.into(),
            shards_handed_over: 0.into(),
            baselines: Mutex::default(),
        }
    }

    /// The most memory that `max_keys` keys take on this meter. `bans` is whether they can be banned.
    pub fn bytes_for(max_keys: usize, meter: &Meter, bans: bool) -> usize {
        let shards = shards_for(max_keys);
        // hashbrown: a power of two of buckets, at most 7/8 full, each with a control byte.
        let buckets = (max_keys.div_ceil(shards) * 8).div_ceil(7).next_power_of_two() * shards;
        let record = size_of::<Record>().next_power_of_two();
        let boxed = match meter {
            Meter::Window(window) => {
                record + (window.max_entries() as usize).next_power_of_two().max(4) * size_of::<WindowEntry>()
            }
            Meter::Bucket(_) if bans => record,
            Meter::Bucket(_) => 0,
        };
        // The allocator's size classes and spare blocks add about an eighth.
        (buckets * (size_of::<(Key, PackedRecord)>() + 1) + max_keys * boxed) * 9 / 8
    }

    /// Sets the bound, and retires every meter until [`super::TableHandle::new`] names it again.
    pub fn reconfigure(&self, max_keys: usize) {
        self.max_keys.store(max_keys, Relaxed);
        for meter in self.meters.write().iter_mut() {
            meter.current = false;
        }
    }

    /// The index of a tier's meter, which is added if it is new.
    pub(super) fn meter_index(&self, tier: &str, meter: Meter) -> u32 {
        let mut meters = self.meters.write();
        *self.meter_indices.lock().entry((tier.into(), meter)).or_insert_with(|| {
            meters.push(TierMeter { tier: tier.into(), meter, current: false });
            meters.len() as u32 - 1
        })
    }

    pub fn keys(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    pub(super) fn hash(&self, key: Key) -> u64 {
        self.hasher.hash_one(key)
    }

    /// The shards, of which there are none until a key has been looked for.
    pub(super) fn shards(&self) -> &[CachePadded<Mutex<Shard>>] {
        self.shards.get().map_or(&[], |shards| shards)
    }

    fn allocate_shards(&self) -> &[CachePadded<Mutex<Shard>>] {
        self.shards_or_enough_for(|| self.max_keys.load(Relaxed))
    }

    /// The shards, which are made for `keys` if there are none yet.
    pub(super) fn shards_or_enough_for(&self, keys: impl FnOnce() -> usize) -> &[CachePadded<Mutex<Shard>>] {
        self.shards.get_or_init(|| (0..shards_for(keys())).map(|_| CachePadded::default()).collect())
    }

    fn shard_index(&self, hash: u64) -> usize {
        // Within a shard, hashbrown uses the lowest bits and the top seven. These are neither.
        (hash >> 32) as usize & (self.allocate_shards().len() - 1)
    }

    pub(super) fn lock_shard(&self, hash: u64) -> MutexGuard<'_, Shard> {
        self.allocate_shards()[self.shard_index(hash)].lock()
    }

    /// Whether the shard, which must be locked, has been saved for another process.
    pub(super) fn is_handed_over(&self, hash: u64) -> bool {
        let count = self.shards_handed_over.load(Relaxed);
        count > 0 && self.shard_index(hash) < count
    }

    /// Forgets a key. True if it was known.
    pub(super) fn remove(&self, key: Key) -> bool {
        let hash = self.hash(key);
        let mut shard = self.lock_shard(hash);
        let Ok(entry) = shard.find_entry(hash, |(known, _)| *known == key) else { return false };
        entry.remove();
        self.len.fetch_sub(1, Relaxed);
        self.mark_changed();
        true
    }

    /// Moves every record whose tier has new numbers onto them, so that they apply from `now`.
    pub(super) fn migrate_records(&self, now: Timestamp) {
        let meters = self.meters.read().clone();
        let current: HashMap<&str, usize> =
            meters.iter().enumerate().filter(|(_, new)| new.current).map(|(index, new)| (&*new.tier, index)).collect();
        let successor = |old: &TierMeter| if old.current { None } else { current.get(&*old.tier).copied() };
        let successors: Vec<_> = meters.iter().map(successor).collect();
        if successors.iter().all(Option::is_none) {
            return;
        }
        for shard in self.shards() {
            for (_, packed) in shard.lock().iter_mut() {
                packed.write(|record| {
                    let old = record.meter as usize;
                    if let Some(&Some(new)) = successors.get(old) {
                        meters[new].meter.carry(&meters[old].meter, &mut record.usage, now);
                        record.meter = new as u32;
                    }
                });
            }
        }
        self.mark_changed();
    }

    /// The flag is read first, so that busy threads share its cache line.
    pub(super) fn mark_changed(&self) {
        if !self.changed.load(Relaxed) {
            self.changed.store(true, Relaxed);
        }
    }
}

fn shards_for(max_keys: usize) -> usize {
    (max_keys / SHARD_KEYS).clamp(16, 1 << 14).next_power_of_two()
}
