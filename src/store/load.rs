//! Filling a store from a state file and from batches, an item at a time.

use std::{
    collections::{BTreeMap, HashMap},
    io::{Read, Seek},
    sync::Arc,
};

use ipnet::IpNet;

use super::{
    ExpiringSet, Store, Table, TableHandle,
    format::{Item, Reader, Unreadable},
    handle::Counted,
    record::Record,
    save::Part,
};
use crate::{algorithm::Timestamp, request::Key};

pub struct Loader<'a> {
    store: &'a Store,
    tables: HashMap<String, Arc<Table>>,
    sets: HashMap<String, Arc<ExpiringSet>>,
    part: Part,
    now: Timestamp,
    /// When the last of all that is to be read was saved.
    last_saved_at: Timestamp,
    bans: BTreeMap<IpNet, Timestamp>,
}

impl<'a> Loader<'a> {
    pub fn new(store: &'a Store, part: Part, last_saved_at: Timestamp, now: Timestamp) -> Self {
        let tables = store.tables().into_iter().map(|table| (table.name.clone(), table)).collect();
        let sets = store.sets().into_iter().map(|set| (set.name.clone(), set)).collect();
        Self { store, tables, sets, part, now, last_saved_at, bans: BTreeMap::new() }
    }

    /// Reads one file or batch. Rules and sets that the store does not have are passed over.
    pub fn read(&mut self, mut reader: Reader<impl Read + Seek>) -> Result<(), Unreadable> {
        // If the clock was set back while Penstock was down, no time is taken to have passed.
        let wall_time = self.store.wall_time(self.now);
        let file_time = wall_time.max(self.last_saved_at).max(reader.header.saved_at);
        // The table of the latest rule, if the store has it, and a handle for each of its saved meters.
        let mut table = None;
        let mut handles = Vec::new();
        while let Some(item) = reader.next()? {
            match item {
                Item::SavedAt(_) | Item::FileId(_) => return Err(Unreadable::Corrupt),
                Item::AddressBan { network, until } => {
                    let network = network.parse().map_err(|_| Unreadable::Corrupt)?;
                    match until.remaining(file_time) {
                        Some(remaining) => self.bans.insert(network, self.now + remaining),
                        None => self.bans.remove(&network),
                    };
                }
                Item::Member { set, member, until } => {
                    let member = member.parse().map_err(|()| Unreadable::Corrupt)?;
                    match (self.sets.get(&*set), self.part) {
                        (Some(set), Part::Whole) => set.restore(member, until - file_time, self.now),
                        (Some(set), Part::Added) => set.set(member, until - file_time, self.now),
                        (None, _) => {}
                    }
                }
                Item::Secret(bytes) if self.part == Part::Whole => self.store.secret.restore(&bytes),
                Item::Secret(_) => {}
                Item::Rule { name, state_id } => {
                    table = self.tables.get(&*name).filter(|table| table.state_id == state_id);
                    handles.clear();
                }
                Item::Meter { tier, meter } => {
                    if let Some(table) = table {
                        handles.push(TableHandle::of_meter(table, table.meter_index(&tier, meter)));
                    }
                }
                Item::Key(_) if table.is_none() => {}
                Item::Key(saved) => {
                    let handle = handles.get(saved.meter as usize).ok_or(Unreadable::Corrupt)?;
                    let (key, mut record) = saved.into_record(handle.meter_index);
                    if file_time > wall_time {
                        record.shift(&handle.meter, file_time, wall_time);
                    }
                    self.put(handle, key, record, wall_time);
                }
            }
        }
        Ok(())
    }

    fn put(&self, handle: &TableHandle, key: Key, saved: Record, wall_time: Timestamp) {
        let now = self.now;
        match (self.part, saved.is_fresh(&handle.meter, wall_time)) {
            (Part::Whole, true) => drop(handle.table.remove(key)),
            (Part::Whole, false) => {
                handle.with_key(key, now, |entry, shard| entry.write(shard, now, |record, _| *record = saved))
            }
            (Part::Added, true) => {}
            (Part::Added, false) => handle.with_key(key, now, |entry, shard| {
                entry.change(shard, Counted::OnlyHere, now, |record, time| {
                    record.merge(saved, u64::MAX, &handle.meter, time)
                });
            }),
        }
    }

    /// Puts the operators' bans in force, and moves keys onto their rules' present numbers.
    pub fn finish(self) {
        self.store.bans.replace(self.bans);
        self.store.migrate_records(self.now);
    }
}

#[cfg(any(test, fuzzing))]
pub fn restore_bytes(store: &Store, bytes: &[u8], now: Timestamp) -> Result<(), Unreadable> {
    let mut loader = Loader::new(store, Part::Whole, Timestamp::EPOCH, now);
    loader.read(Reader::open(std::io::Cursor::new(bytes))?)?;
    loader.finish();
    Ok(())
}
