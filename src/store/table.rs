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
use foldhash::{
    HashMap,
    quality::{FixedState, RandomState},
};
use parking_lot::{Mutex, MutexGuard, RwLock};

use super::{
    random_id,
    record::{PackedRecord, Record},
    shard::{Change, Presence, Shard},
};
use crate::{
    algorithm::{Meter, Offset, SharedOffset, Span, Timestamp, WindowEntry},
    request::{Key, digest},
};

/// Keys in a shard of a full table. Growing, sweeping or saving one takes about 0.1 ms.
const SHARD_KEYS: usize = 4096;

pub struct Table {
    /// The rule's name.
    pub name: String,
    /// What the keys and counts mean. State is reused only where this is the same.
    pub state_id: String,
    /// The first four bytes of its SHA-256, as Redis keys have them.
    pub(super) state_digest: u32,
    /// They are made when the first key comes.
    shards: OnceLock<Shards>,
    /// What they are made with. With a state file it is the same in every run, so that the file's
    /// keys are loaded a shard at a time, from the CPU's cache.
    pub(super) seed: AtomicU64,
    /// For the tables within shards.
    hasher: RandomState,
    /// Every meter that a record may be stated in. It only grows, so an index stays valid.
    pub(super) meters: RwLock<Vec<TierMeter>>,
    meter_indices: Mutex<HashMap<(String, Meter), u32>>,
    /// How often its meters have been retired.
    pub(super) reloads: AtomicU64,
    pub(super) len: AtomicUsize,
    pub(super) max_keys: AtomicUsize,
    pub(super) evictions: AtomicU64,
    /// The next shard to sweep.
    pub(super) sweep_from: AtomicUsize,
    /// The next shard to evict from, locked by the thread that is evicting.
    pub(super) evict_from: Mutex<usize>,
    /// Whether shards note their changes. Nothing would take them from a store that keeps nothing.
    pub(super) notes_changes: AtomicBool,
    /// Some shard may have changes.
    pub(super) changed: AtomicBool,
    /// How far the wall clock has been set. A shard catches up with it when it is next locked.
    step: SharedOffset,
}

struct Shards {
    /// There is a power of two of them.
    all: Box<[CachePadded<Mutex<Shard>>]>,
    /// For multiply-shift hashing (Dietzfelbinger and others, 1997). Anyone can work out a
    /// fingerprint, so this is secret, and nobody can aim keys at one shard.
    multiplier: u64,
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
        let [a, b, c, d, ..] = digest(state_id.as_bytes());
        Self {
            name: name.into(),
            state_id: state_id.into(),
            state_digest: u32::from_be_bytes([a, b, c, d]),
            shards: OnceLock::new(),
            seed: random_id().into(),
            hasher: RandomState::default(),
            meters: RwLock::default(),
            meter_indices: Mutex::default(),
            reloads: 0.into(),
            len: 0.into(),
            max_keys: max_keys.into(),
            evictions: 0.into(),
            sweep_from: 0.into(),
            evict_from: Mutex::new(0),
            notes_changes: false.into(),
            changed: false.into(),
            step: SharedOffset::zero(),
        }
    }

    /// The most memory that `max_keys` keys take on this meter. `bans` is whether they can be banned.
    ///
    /// On Redis any key may have a cached refusal, and in an outage a change that waits to be sent.
    pub fn bytes_for(max_keys: usize, meter: &Meter, bans: bool, on_redis: bool) -> usize {
        let shards = shards_for(max_keys);
        // hashbrown: a power of two of buckets, at most 7/8 full, each with a control byte.
        let buckets = (max_keys.div_ceil(shards) * 8).div_ceil(7).next_power_of_two() * shards;
        let record = size_of::<Record>().next_power_of_two();
        let boxed = match meter {
            Meter::Window(window) => {
                record + (window.max_entries() as usize).next_power_of_two().max(4) * size_of::<WindowEntry>()
            }
            Meter::Bucket(_) if bans || on_redis => record,
            Meter::Bucket(_) => 0,
        };
        let change = if on_redis { size_of::<(Key, Change)>() + 1 } else { 0 };
        // The allocator's size classes and spare blocks add about an eighth.
        (buckets * (size_of::<(Key, PackedRecord)>() + 1 + change) + max_keys * boxed) * 9 / 8
    }

    /// Sets the bound, and retires every meter until [`super::TableHandle::new`] names it again.
    pub fn reconfigure(&self, max_keys: usize) {
        self.max_keys.store(max_keys, Relaxed);
        self.reloads.fetch_add(1, Relaxed);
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

    /// The longest that a key takes to recover by any of the present numbers, debts and bans aside.
    pub(super) fn longest_period(&self) -> Span {
        self.meters
            .read()
            .iter()
            .filter(|known| known.current)
            .map(|known| known.meter.period())
            .max()
            .unwrap_or_default()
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
        self.shards.get().map_or(&[], |shards| &shards.all)
    }

    pub(super) fn shard_of(&self, key: Key) -> &Mutex<Shard> {
        let Shards { all, multiplier } = self.shards.get_or_init(|| Shards {
            all: (0..shards_for(self.max_keys.load(Relaxed))).map(|_| CachePadded::default()).collect(),
            multiplier: FixedState::default().hash_one(self.seed.load(Relaxed)) | 1,
        });
        &all[(key.0.wrapping_mul(*multiplier) >> (u64::BITS - all.len().trailing_zeros())) as usize]
    }

    /// Locks one of its shards, and restates that if the wall clock has been set.
    pub(super) fn lock<'a>(&self, shard: &'a Mutex<Shard>, now: Timestamp) -> MutexGuard<'a, Shard> {
        let mut shard = shard.lock();
        if shard.step != self.step.get() {
            self.restate(&mut shard, now);
        }
        shard
    }

    /// Records keep the wall clock's time, which fixed windows are aligned to and the state file is
    /// written in. So when that clock is set they move with it, and only a fixed window can end by that.
    #[cold]
    fn restate(&self, shard: &mut Shard, now: Timestamp) {
        let from = shard.time(now);
        shard.step = self.step.get();
        shard.latest = None;
        let to = shard.time(now);
        let meters = self.meters.read();
        for (_, packed) in &mut shard.records {
            packed.write(|record| record.shift(&meters[record.meter as usize].meter, from, to));
        }
    }

    /// Follows the wall clock, which is now `step` from this node's.
    pub(super) fn set_step(&self, step: Offset, now: Timestamp) {
        if step != self.step.get() {
            self.step.set(step);
            for shard in self.shards() {
                drop(self.lock(shard, now));
            }
        }
    }

    /// Notes that a key in this shard has changed. `presence` counts only if it had not before.
    pub(super) fn note_change<'a>(&self, shard: &'a mut Shard, key: Key, presence: Presence) -> Option<&'a mut Change> {
        if !self.notes_changes.load(Relaxed) {
            return None;
        }
        // The flag is read first, so that busy threads share its cache line.
        if !self.changed.load(Relaxed) {
            self.changed.store(true, Relaxed);
        }
        let entry = shard.changes.entry(self.hash(key), |(known, _)| *known == key, |(known, _)| self.hash(*known));
        Some(&mut entry.or_insert((key, Change { added: 0, presence })).into_mut().1)
    }

    /// Forgets a key, and any change to it. True if it was known.
    pub(super) fn remove(&self, key: Key) -> bool {
        let hash = self.hash(key);
        let mut shard = self.shard_of(key).lock();
        shard.take_change(hash, key);
        let Ok(entry) = shard.records.find_entry(hash, |(known, _)| *known == key) else { return false };
        entry.remove();
        self.len.fetch_sub(1, Relaxed);
        true
    }

    /// As [`Self::remove`], but it is a change to be saved.
    pub(super) fn reset(&self, key: Key) -> bool {
        let was_known = self.remove(key);
        if was_known {
            self.note_change(&mut self.shard_of(key).lock(), key, Presence::Known);
        }
        was_known
    }

    /// Up to `most` of the keys that are banned, and how much longer each is.
    pub(super) fn banned_keys(&self, most: usize, now: Timestamp) -> Vec<(Key, Span)> {
        let mut banned = Vec::new();
        for shard in self.shards() {
            let shard = self.lock(shard, now);
            let time = shard.time(now);
            let bans =
                shard.records.iter().filter_map(|(key, packed)| Some((*key, packed.read(|record| record.ban(time))?)));
            banned.extend(bans.take(most - banned.len()));
        }
        banned
    }

    /// Moves every record whose tier has new numbers onto them, so that they apply from `now`. True if there was any.
    pub(super) fn migrate_records(&self, now: Timestamp) -> bool {
        let meters = self.meters.read().clone();
        let current: HashMap<&str, usize> =
            meters.iter().enumerate().filter(|(_, new)| new.current).map(|(index, new)| (&*new.tier, index)).collect();
        let successor = |old: &TierMeter| if old.current { None } else { current.get(&*old.tier).copied() };
        let successors: Vec<_> = meters.iter().map(successor).collect();
        if successors.iter().all(Option::is_none) {
            return false;
        }
        let mut has_moved_any = false;
        for shard in self.shards() {
            let mut shard = self.lock(shard, now);
            let time = shard.time(now);
            for (_, packed) in &mut shard.records {
                packed.write(|record| {
                    let old = record.meter as usize;
                    if let Some(&Some(new)) = successors.get(old) {
                        meters[new].meter.carry(&meters[old].meter, &mut record.usage, time);
                        record.meter = new as u32;
                        has_moved_any = true;
                    }
                });
            }
        }
        has_moved_any
    }
}

fn shards_for(max_keys: usize) -> usize {
    (max_keys / SHARD_KEYS).clamp(16, 1 << 14).next_power_of_two()
}
