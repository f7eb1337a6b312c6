//! Reading and changing one key of a table, by the numbers of one tier.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use parking_lot::MutexGuard;

use super::{
    Adjustment, Balance, Table,
    record::{PackedRecord, Record},
    table::Shard,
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
}

/// A key whose shard is locked. A key that is not in the table is added only if it is changed.
pub(super) struct LockedKey<'a> {
    handle: &'a TableHandle,
    shard: MutexGuard<'a, Shard>,
    key: Key,
    hash: u64,
    /// Where the shard has the key, if it does.
    bucket: Option<usize>,
}

impl TableHandle {
    /// Makes `meter` the numbers of `tier`.
    pub fn new(table: &Arc<Table>, tier: &str, meter: Meter) -> Self {
        let meter_index = table.meter_index(tier, meter);
        table.meters.write()[meter_index as usize].current = true;
        Self { table: table.clone(), meter, meter_index }
    }

    /// Locks a key, and restates it in this handle's numbers if it was in others.
    pub(super) fn lock(&self, key: Key, now: Timestamp) -> LockedKey<'_> {
        let mut locked = self.lock_as_it_is(key);
        if let Some(packed) = locked.packed_mut()
            && packed.read(|record| record.meter != self.meter_index)
        {
            packed.write(|record| {
                self.meter.carry(&self.meter_of(record), &mut record.usage, now);
                record.meter = self.meter_index;
            });
        }
        locked
    }

    fn lock_as_it_is(&self, key: Key) -> LockedKey<'_> {
        let hash = self.table.hash(key);
        let shard = self.table.lock_shard(hash);
        let bucket = shard.find_bucket_index(hash, |(known, _)| *known == key);
        LockedKey { handle: self, shard, key, hash, bucket }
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

    /// Changes one key's record.
    pub(super) fn update(&self, key: Key, now: Timestamp, change: impl FnOnce(&mut Record)) {
        let added = self.lock(key, now).write(change);
        if added {
            self.table.make_room(key, now);
        }
    }

    pub(super) fn adjust(&self, key: Key, adjustment: Adjustment, now: Timestamp) {
        self.update(key, now, |record| match adjustment {
            Adjustment::Settle { cost } => self.meter.settle(&mut record.usage, now, cost),
            Adjustment::Refund { cost, charged } => self.meter.refund(&mut record.usage, now, cost, charged),
        });
    }

    /// What a key has spent beyond its baseline, and its ban, as a record in this handle's numbers.
    /// The key's next change starts a new baseline.
    pub(super) fn take_change(&self, key: Key, now: Timestamp) -> Option<Record> {
        let locked = self.lock_as_it_is(key);
        let baseline = self.table.baselines.lock().remove(&key)?;
        let spent = |record: &Record| self.meter_of(record).spent(&record.usage, now);
        locked.read(|record| {
            let mut change =
                Record { refused: record.refused, banned_until: record.banned_until, ..self.fresh_record() };
            self.meter.charge(&mut change.usage, now, spent(record).saturating_sub(spent(&baseline)));
            (!change.is_fresh(&self.meter, now)).then_some(change)
        })
    }

    /// Reads a key by the numbers that it was last used with, which may be another tier's.
    pub(super) fn balance(&self, key: Key, now: Timestamp) -> Balance {
        self.lock_as_it_is(key).read(|record| record.balance(&self.meter_of(record), now))
    }
}

impl LockedKey<'_> {
    fn packed_mut(&mut self) -> Option<&mut PackedRecord> {
        self.shard.get_bucket_mut(self.bucket?).map(|(_, packed)| packed)
    }

    pub fn read<T>(&self, read: impl FnOnce(&Record) -> T) -> T {
        match self.bucket.and_then(|bucket| self.shard.get_bucket(bucket)) {
            Some((_, packed)) => packed.read(read),
            None => read(&self.handle.fresh_record()),
        }
    }

    /// Changes the record and unlocks it. True if that added a key.
    pub fn write(mut self, write: impl FnOnce(&mut Record)) -> bool {
        let table = &self.handle.table;
        if table.is_handed_over(self.hash) {
            table.baselines.lock().entry(self.key).or_insert_with(|| self.read(Record::clone));
        }
        if let Some(packed) = self.packed_mut() {
            packed.write(write);
            table.mark_changed();
            return false;
        }
        let mut record = self.handle.fresh_record();
        write(&mut record);
        if record == self.handle.fresh_record() {
            return false;
        }
        self.shard.insert_unique(self.hash, (self.key, PackedRecord::new(record)), |(key, _)| table.hash(*key));
        table.len.fetch_add(1, Relaxed);
        table.mark_changed();
        true
    }
}
