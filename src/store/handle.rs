//! Reading and changing one key of a table, by the numbers of one tier.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

use super::{
    Adjustment, Balance, Table,
    record::{PackedRecord, Record},
    shard::{Presence, Shard},
};
use crate::{
    algorithm::{Meter, Timestamp},
    request::Key,
};

/// A table, and one of its meters.
#[derive(Clone)]
pub struct TableHandle {
    pub table: Arc<Table>,
    pub meter: Meter,
    pub(super) meter_index: u32,
    /// The table's, when it was made.
    reloads: u64,
}

/// Where a key is, or would be. Its methods take that shard, locked, and give closures the shard's time.
#[derive(Clone, Copy)]
pub(super) struct KeyEntry<'a> {
    handle: &'a TableHandle,
    pub shard: &'a Mutex<Shard>,
    pub key: Key,
    pub hash: u64,
}

/// What those who are told of a change are to make of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Counted {
    /// It is to be added to their counts.
    OnlyHere,
    /// Redis was asked too, and its reply was lost.
    PerhapsInRedis,
    /// As the first, but Redis is not to get the key for now.
    Withheld,
}

impl TableHandle {
    /// Makes `meter` the numbers of `tier`.
    pub fn new(table: &Arc<Table>, tier: &str, meter: Meter) -> Self {
        let meter_index = table.meter_index(tier, meter);
        table.meters.write()[meter_index as usize].current = true;
        Self::of_meter(table, meter_index)
    }

    /// For one of the meters that the table has already.
    pub(super) fn of_meter(table: &Arc<Table>, meter_index: u32) -> Self {
        let meter = table.meters.read()[meter_index as usize].meter;
        Self { table: table.clone(), meter, meter_index, reloads: table.reloads.load(Relaxed) }
    }

    /// For the numbers that its tier has now, if there has been a reload and the tier still has any.
    pub(super) fn successor(&self) -> Option<Self> {
        if self.reloads == self.table.reloads.load(Relaxed) {
            return None;
        }
        let meters = self.table.meters.read();
        let tier = &meters[self.meter_index as usize].tier;
        let index = meters.iter().position(|known| known.current && known.tier == *tier)?;
        drop(meters);
        Some(Self::of_meter(&self.table, index as u32))
    }

    pub(super) fn entry(&self, key: Key) -> KeyEntry<'_> {
        let hash = self.table.hash(key);
        KeyEntry { handle: self, shard: self.table.shard_of(key), key, hash }
    }

    fn meter_of(&self, record: &Record) -> Meter {
        if record.meter == self.meter_index {
            self.meter
        } else {
            self.table.meters.read()[record.meter as usize].meter
        }
    }

    fn fresh_record(&self) -> Record {
        Record { meter: self.meter_index, ..Record::default() }
    }

    /// Locks a key for `work`, and then makes room if that added it.
    pub(super) fn with_key<T>(&self, key: Key, now: Timestamp, work: impl FnOnce(KeyEntry<'_>, &mut Shard) -> T) -> T {
        let entry = self.entry(key);
        let mut shard = entry.lock(now);
        let keys_before = shard.records.len();
        let result = work(entry, &mut shard);
        if shard.records.len() > keys_before {
            drop(shard);
            self.table.make_room(key, now);
        }
        result
    }

    pub(super) fn adjust(&self, key: Key, adjustment: Adjustment, counted: Counted, now: Timestamp) {
        self.with_key(key, now, |entry, shard| {
            let step = shard.step;
            entry.change(shard, counted, now, |record, time| match adjustment {
                Adjustment::Settle { cost } => self.meter.settle(&mut record.usage, time, cost),
                Adjustment::Refund { cost, charged } => {
                    self.meter.refund(&mut record.usage, time, cost, charged + step)
                }
            });
        });
    }

    /// Reads a key by the numbers that it was last used with, which may be another tier's.
    pub(super) fn balance(&self, key: Key, now: Timestamp) -> Balance {
        let entry = self.entry(key);
        let shard = entry.lock(now);
        let read = |record: &Record| record.balance(&self.meter_of(record), shard.time(now));
        shard.record(entry.hash, key).map_or_else(|| read(&self.fresh_record()), |packed| packed.read(read))
    }
}

impl<'a> KeyEntry<'a> {
    pub fn lock(&self, now: Timestamp) -> MutexGuard<'a, Shard> {
        self.handle.table.lock(self.shard, now)
    }

    /// The key's record, restated in the handle's numbers if it was in others.
    fn find<'s>(&self, shard: &'s mut Shard, time: Timestamp) -> Option<&'s mut PackedRecord> {
        let handle = self.handle;
        let packed = shard.record_mut(self.hash, self.key)?;
        if packed.read(|record| record.meter != handle.meter_index) {
            packed.write(|record| {
                handle.meter.carry(&handle.meter_of(record), &mut record.usage, time);
                record.meter = handle.meter_index;
            });
        }
        Some(packed)
    }

    pub fn read<T>(&self, shard: &mut Shard, now: Timestamp, read: impl FnOnce(&Record, Timestamp) -> T) -> T {
        let time = shard.time(now);
        match self.find(shard, time) {
            Some(packed) => packed.read(|record| read(record, time)),
            None => read(&self.handle.fresh_record(), time),
        }
    }

    /// Writes what is known elsewhere already. A key that is not in the table is added only if it is changed.
    pub fn write(&self, shard: &mut Shard, now: Timestamp, write: impl FnOnce(&mut Record, Timestamp)) {
        let time = shard.time(now);
        if let Some(packed) = self.find(shard, time) {
            return packed.write(|record| write(record, time));
        }
        let mut record = self.handle.fresh_record();
        write(&mut record, time);
        if record != self.handle.fresh_record() {
            let table = &self.handle.table;
            shard.records.insert_unique(self.hash, (self.key, PackedRecord::new(record)), |(key, _)| table.hash(*key));
            table.len.fetch_add(1, Relaxed);
        }
    }

    /// Writes something new, and notes the change.
    pub fn change(
        &self,
        shard: &mut Shard,
        counted: Counted,
        now: Timestamp,
        write: impl FnOnce(&mut Record, Timestamp),
    ) {
        let handle = self.handle;
        shard.latest = Some(shard.time(now));
        if !handle.table.notes_changes.load(Relaxed) {
            return self.write(shard, now, write);
        }
        let mut spent_before = 0;
        let mut spent_after = 0;
        let mut presence = Presence::Known;
        let mut has_no_record = false;
        self.write(shard, now, |record, time| {
            spent_before = handle.meter.spent(&record.usage, time);
            if spent_before == 0 && record.ban(time).is_none() {
                presence = Presence::New;
            }
            write(record, time);
            spent_after = handle.meter.spent(&record.usage, time);
            has_no_record = presence == Presence::New && *record == handle.fresh_record();
        });
        // A change goes when its record is swept, so it needs one.
        if !has_no_record && let Some(change) = handle.table.note_change(shard, self.key, presence) {
            if counted != Counted::PerhapsInRedis {
                change.added = change.added.saturating_add(spent_after).saturating_sub(spent_before);
            }
            if counted == Counted::Withheld {
                change.presence = Presence::Withheld;
            }
        }
    }
}
