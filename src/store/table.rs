//! One rule's keys in memory.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use dashmap::{DashMap, Entry};
use foldhash::quality::RandomState;
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;

use super::{Balance, Charge, Rulings, Terms, judge::Record};
use crate::{
    algorithm::{Meter, Micros, Usage},
    request::Key,
};

/// Keys in a shard of a full table. Growing, sweeping or saving one takes about 0.1 ms.
const SHARD_KEYS: usize = 4096;

pub struct Table {
    /// The rule's name.
    pub name: String,
    /// What the keys and counts mean. State is reused only where this is the same.
    pub lineage: String,
    pub(super) map: DashMap<Key, Slot, RandomState>,
    /// Every meter that a record may be stated in. It only grows, so an index stays valid.
    pub(super) meters: RwLock<Vec<Numbers>>,
    pub(super) len: AtomicUsize,
    pub(super) max_keys: AtomicUsize,
    pub(super) evictions: AtomicU64,
    /// The next shard to sweep.
    pub(super) sweep_from: AtomicUsize,
    /// The next shard to evict from, locked by the thread that is evicting.
    pub(super) evict_from: Mutex<usize>,
    /// Since the last save.
    pub(super) changed: AtomicBool,
}

/// A meter, and the tier that has it or had it.
#[derive(Clone, PartialEq)]
pub(super) struct Numbers {
    pub tier: String,
    pub meter: Meter,
    pub current: bool,
}

/// A table, and one set of numbers to read it by.
#[derive(Clone)]
pub struct Gauge {
    pub table: Arc<Table>,
    pub meter: Meter,
    pub(super) index: u32,
}

/// A record as it is stored. A plain bucket key needs no allocation.
pub(super) enum Slot {
    Plain { mark: u64, meter: u32, refused: bool },
    Full(Box<Record>),
}

impl Slot {
    pub fn new(record: Record) -> Self {
        if record.is_plain() {
            Self::Plain { mark: record.usage.mark, meter: record.meter, refused: record.refused }
        } else {
            Self::Full(record.into())
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Record) -> T) -> T {
        match *self {
            Self::Plain { mark, meter, refused } => {
                read(&Record { usage: Usage { mark, log: Vec::new() }, meter, refused, ..Record::default() })
            }
            Self::Full(ref record) => read(record),
        }
    }

    pub fn write<T>(&mut self, write: impl FnOnce(&mut Record) -> T) -> T {
        if let Self::Full(record) = self {
            return write(record);
        }
        let mut record = self.read(Record::clone);
        let result = write(&mut record);
        *self = Self::new(record);
        result
    }
}

impl Record {
    fn is_plain(&self) -> bool {
        self.usage.log.is_empty() && self.banned_until == 0 && self.trusted_until == 0
    }
}

impl Table {
    pub fn new(name: &str, lineage: &str, max_keys: usize) -> Self {
        Self {
            name: name.into(),
            lineage: lineage.into(),
            map: DashMap::with_hasher_and_shard_amount(RandomState::default(), shards_for(max_keys)),
            meters: RwLock::default(),
            len: 0.into(),
            max_keys: max_keys.into(),
            evictions: 0.into(),
            sweep_from: 0.into(),
            evict_from: Mutex::new(0),
            changed: false.into(),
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
                record + (window.max_entries() as usize).next_power_of_two().max(4) * size_of::<(Micros, u64)>()
            }
            Meter::Bucket(_) => usize::from(bans) * record,
        };
        // The allocator's size classes and spare blocks add about an eighth.
        (buckets * (size_of::<(Key, Slot)>() + 1) + max_keys * boxed) * 9 / 8
    }

    /// Sets the bound, and the numbers of each tier. Gives a gauge for each, in order.
    pub fn configure(self: &Arc<Self>, max_keys: usize, tiers: &[(&str, Meter)]) -> Vec<Gauge> {
        self.max_keys.store(max_keys, Relaxed);
        self.meters.write().iter_mut().for_each(|numbers| numbers.current = false);
        let gauge = |&(tier, meter): &(&str, Meter)| {
            let index = self.index_of(tier, meter);
            self.meters.write()[index as usize].current = true;
            Gauge { table: self.clone(), meter, index }
        };
        tiers.iter().map(gauge).collect()
    }

    pub(super) fn index_of(&self, tier: &str, meter: Meter) -> u32 {
        let mut meters = self.meters.write();
        let known = meters.iter().position(|numbers| numbers.tier == tier && numbers.meter == meter);
        known.unwrap_or_else(|| {
            meters.push(Numbers { tier: tier.into(), meter, current: false });
            meters.len() - 1
        }) as u32
    }

    pub fn keys(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    pub(super) fn remove(&self, key: Key) -> bool {
        let known = self.map.remove(&key).is_some();
        self.len.fetch_sub(known.into(), Relaxed);
        self.touch();
        known
    }

    /// Moves every record whose tier has new numbers onto them, so that they apply from `now`.
    pub(super) fn retune(&self, now: Micros) {
        let meters = self.meters.read().clone();
        let successor =
            |old: &Numbers| meters.iter().position(|new| new.current && !old.current && new.tier == old.tier);
        let successors: Vec<_> = meters.iter().map(successor).collect();
        if successors.iter().all(Option::is_none) {
            return;
        }
        for shard in self.map.shards() {
            for (_, slot) in shard.write().iter_mut() {
                slot.write(|record| {
                    if let Some(&Some(new)) = successors.get(record.meter as usize) {
                        meters[new].meter.carry(&meters[record.meter as usize].meter, &mut record.usage, now);
                        record.meter = new as u32;
                    }
                });
            }
        }
        self.touch();
    }

    /// Notes a change. The flag is read first, so that busy threads share its cache line.
    fn touch(&self) {
        if !self.changed.load(Relaxed) {
            self.changed.store(true, Relaxed);
        }
    }
}

fn shards_for(max_keys: usize) -> usize {
    (max_keys / SHARD_KEYS).clamp(16, 1 << 14).next_power_of_two()
}

/// A key whose shard is locked. A key that is not in the table is added only if it is changed.
pub(super) struct Locked<'a> {
    gauge: &'a Gauge,
    entry: Entry<'a, Key, Slot>,
}

impl Locked<'_> {
    pub fn read<T>(&self, read: impl FnOnce(&Record) -> T) -> T {
        match &self.entry {
            Entry::Occupied(known) => known.get().read(read),
            Entry::Vacant(_) => read(&Record::default()),
        }
    }

    /// Changes the record and unlocks it. True if that added a key.
    pub fn write(self, write: impl FnOnce(&mut Record)) -> bool {
        let table = &self.gauge.table;
        let added = match self.entry {
            Entry::Occupied(mut known) => {
                known.get_mut().write(write);
                false
            }
            Entry::Vacant(new) => {
                let fresh = Record { meter: self.gauge.index, ..Record::default() };
                let mut record = fresh.clone();
                write(&mut record);
                if record == fresh {
                    return false;
                }
                table.len.fetch_add(1, Relaxed);
                new.insert(Slot::new(record));
                true
            }
        };
        table.touch();
        added
    }
}

impl Gauge {
    /// Locks a key, restating it in this gauge's numbers if it was in others.
    pub(super) fn lock(&self, key: Key, now: Micros) -> Locked<'_> {
        let mut entry = self.table.map.entry(key);
        if let Entry::Occupied(known) = &mut entry
            && known.get().read(|record| record.meter != self.index)
        {
            known.get_mut().write(|record| {
                self.meter.carry(&self.table.meters.read()[record.meter as usize].meter, &mut record.usage, now);
                record.meter = self.index;
            });
        }
        Locked { gauge: self, entry }
    }

    /// Changes one key's record.
    pub(super) fn update(&self, key: Key, now: Micros, change: impl FnOnce(&mut Record)) {
        if self.lock(key, now).write(change) {
            self.table.make_room(key, now);
        }
    }

    pub(super) fn settle(&self, key: Key, cost: u64, now: Micros) {
        self.update(key, now, |record| self.meter.settle(&mut record.usage, now, cost));
    }

    /// Reads a key by the numbers that it was last used with, which may be another tier's.
    pub(super) fn balance(&self, key: Key, now: Micros) -> Balance {
        let of = |record: &Record| record.balance(&self.table.meters.read()[record.meter as usize].meter, now);
        self.table.map.get(&key).map_or_else(|| Record::default().balance(&self.meter, now), |slot| slot.read(of))
    }
}

/// Locks every key, judges all, then writes all. Each charge is on a different table.
pub(super) fn decide(charges: &[Charge<'_>], terms: Terms, now: Micros) -> Rulings {
    // Tables are locked in the order of their addresses. The order of rules would not do: a reload
    // can reverse it while requests under the old order are still being decided.
    let mut order: SmallVec<[usize; 4]> = (0..charges.len()).collect();
    order.sort_unstable_by_key(|&index| Arc::as_ptr(&charges[index].gauge.table));
    let mut rulings: Rulings = smallvec::smallvec![super::Ruling::PASS; charges.len()];
    let mut locks = SmallVec::<[Locked<'_>; 4]>::new();
    for &index in &order {
        let charge = &charges[index];
        let locked = charge.gauge.lock(charge.key, now);
        rulings[index] = locked.read(|record| record.judge(charge, now));
        locks.push(locked);
    }
    let passes = terms.passes(charges, &rulings);
    let mut locks = locks.into_iter();
    order.retain(|&mut index| {
        locks
            .next()
            .is_some_and(|locked| locked.write(|record| record.apply(&charges[index], rulings[index], passes, now)))
    });
    // What is left of `order` added a key. Evicting takes locks of its own, so it comes last.
    for index in order {
        charges[index].gauge.table.make_room(charges[index].key, now);
    }
    rulings
}
