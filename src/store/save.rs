//! Writing a store, or what has changed in it. A shard is locked only while it is encoded.

use std::{
    io::{self, Write},
    mem,
    sync::atomic::Ordering::Relaxed,
};

use super::{
    Store, Table,
    bans::BanList,
    format::{Header, Writer, into_batch},
    record::Record,
    shard::Change,
};
use crate::algorithm::Timestamp;

/// A batch is ended at the first shard that takes it over this many bytes.
const BATCH_BYTES: usize = 256 * 1024;

/// What is written of a key that has changed.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// All of it, to take the place of what was written before.
    Whole,
    /// What it has spent since the last time, and its ban, to be added to another process's counts.
    Added,
}

/// Writes all that the store has. `after_shard` is called often, with no lock held, and can end it early.
pub fn save_all<W: Write>(
    store: &Store,
    file_id: u64,
    now: Timestamp,
    output: W,
    mut after_shard: impl FnMut(&mut W) -> io::Result<()>,
) -> io::Result<W> {
    let mut writer = Writer::new(output, header(store, file_id, now))?;
    for (network, remaining) in store.bans.list(now) {
        writer.push_ban(network, store.wall_time(now) + remaining)?;
    }
    if let Some(key) = &*store.secret() {
        writer.push_secret(key)?;
    }
    for set in store.sets() {
        for (member, remaining) in set.list(usize::MAX, now) {
            writer.push_member(&set, member, store.wall_time(now) + remaining)?;
        }
        after_shard(writer.flush()?)?;
    }
    for table in store.tables() {
        for shard in table.shards() {
            for (key, packed) in &table.lock(shard, now).records {
                packed.read(|record| writer.push_key(&table, *key, record))?;
            }
            after_shard(writer.flush()?)?;
        }
    }
    writer.finish()
}

/// Takes the store's changes, and gives them to `write` in batches. If that fails, the rest stay noted.
pub fn save_changes(
    store: &Store,
    part: Part,
    file_id: u64,
    now: Timestamp,
    mut write: impl FnMut(Vec<u8>) -> io::Result<()>,
) -> io::Result<()> {
    let begin = || Writer::new(Vec::new(), header(store, file_id, now));
    let mut writer = begin()?;
    if let Some(key) = store.secret.take_change() {
        writer.push_secret(&key)?;
    }
    for set in store.sets() {
        for (member, remaining) in set.take_changes(usize::MAX, now) {
            writer.push_member(&set, member, store.wall_time(now) + remaining)?;
        }
    }
    for table in store.tables() {
        if !table.changed.swap(false, Relaxed) {
            continue;
        }
        for shard in table.shards() {
            let mut shard = table.lock(shard, now);
            let time = shard.time(now);
            for (key, change) in mem::take(&mut shard.changes) {
                match (shard.record(table.hash(key), key), part) {
                    (Some(packed), Part::Whole) => packed.read(|record| writer.push_key(&table, key, record))?,
                    (Some(packed), Part::Added) => {
                        let added = packed.read(|record| added_part(&table, record, change, time));
                        writer.push_key(&table, key, &added)?;
                    }
                    // It has been reset.
                    (None, Part::Whole) => writer.push_key(&table, key, &Record::default())?,
                    (None, Part::Added) => {}
                }
            }
            drop(shard);
            if writer.buffered() > BATCH_BYTES {
                let batch = into_batch(mem::replace(&mut writer, begin()?).finish()?)?;
                write(batch).inspect_err(|_| table.changed.store(true, Relaxed))?;
            }
        }
    }
    if writer.is_empty() { Ok(()) } else { write(into_batch(writer.finish()?)?) }
}

fn added_part(table: &Table, record: &Record, change: Change, time: Timestamp) -> Record {
    let meter = table.meters.read()[record.meter as usize].meter;
    let mut record = record.clone();
    record.usage = meter.split_off(&mut record.usage, time, change.added);
    record
}

/// A batch of the operators' bans that differ between two lists. `None` if none does.
pub fn save_ban_changes(
    store: &Store,
    [before, after]: [&BanList; 2],
    file_id: u64,
    now: Timestamp,
) -> io::Result<Option<Vec<u8>>> {
    let mut writer = Writer::new(Vec::new(), header(store, file_id, now))?;
    for (network, &end) in &after.ends {
        if before.ends.get(network) != Some(&end) {
            writer.push_ban(*network, store.wall_time(end))?;
        }
    }
    for network in before.ends.keys().filter(|network| !after.ends.contains_key(network)) {
        writer.push_ban(*network, Timestamp::EPOCH)?;
    }
    if writer.is_empty() { Ok(None) } else { into_batch(writer.finish()?).map(Some) }
}

fn header(store: &Store, file_id: u64, now: Timestamp) -> Header {
    Header { saved_at: store.wall_time(now), file_id }
}

#[cfg(any(test, fuzzing))]
pub fn save_to_bytes(store: &Store, now: Timestamp) -> io::Result<Vec<u8>> {
    save_all(store, 1, now, Vec::new(), |_| Ok(()))
}
