//! The bytes of a state file. `docs/state.md` describes them.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    io::{self, Write},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Store, Table, TableHandle, record::Record};
use crate::{
    algorithm::{Bucket, Meter, Timestamp, Usage, WindowEntry},
    request::Key,
};

const MAGIC: &[u8; 8] = b"PENSTOCK";
const VERSION: u32 = 1;

/// The order of variants and fields here, and in [`Meter`], is the format.
#[derive(Serialize, Deserialize)]
enum Item<'a> {
    SavedAt(Timestamp),
    AddressBan {
        network: Cow<'a, str>,
        until: Timestamp,
    },
    Rule {
        name: Cow<'a, str>,
        state_id: Cow<'a, str>,
    },
    /// The next meter of the latest rule.
    Meter {
        tier: Cow<'a, str>,
        meter: Meter,
    },
    /// A key of the latest rule.
    Key(SavedKey<'a>),
}

#[derive(Serialize, Deserialize)]
struct SavedKey<'a> {
    key: [u8; 8],
    meter: u32,
    refused: bool,
    /// In microseconds since 1970, or zero for none.
    banned_until: u64,
    mark: u64,
    log: Cow<'a, [WindowEntry]>,
}

#[derive(Debug, PartialEq)]
pub enum Unreadable {
    Corrupt,
    Newer(u32),
}

/// What a save is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Keeping,
    /// Another process takes the state over. From then on the tables note what changes, for [`save_changes`].
    Handover,
}

/// Writes the store a shard at a time, so that neither memory nor any lock is held for long.
pub fn save(store: &Store, purpose: Purpose, now: Timestamp, output: &mut impl Write) -> io::Result<()> {
    let mut encoder = Encoder::new(output);
    encoder.push(&Item::SavedAt(now))?;
    for (network, remaining) in store.bans.list(now) {
        encoder.push(&Item::AddressBan { network: network.to_string().into(), until: now + remaining })?;
    }
    for table in store.tables() {
        save_table(&table, purpose, &mut encoder)?;
    }
    encoder.finish()
}

fn save_table(table: &Table, purpose: Purpose, encoder: &mut Encoder<impl Write>) -> io::Result<()> {
    encoder.push(&Item::Rule { name: (&table.name).into(), state_id: (&table.state_id).into() })?;
    // A handover marks each shard, so an unused table needs some. Few keys are still to come.
    let shards = if purpose == Purpose::Handover { table.shards_or_enough_for(|| 0) } else { table.shards() };
    let mut meters_saved = 0;
    for shard in shards {
        let shard = shard.lock();
        // A reload can add meters meanwhile, and each must come before the keys that use it.
        for new in &table.meters.read()[meters_saved..] {
            encoder.push(&Item::Meter { tier: (&new.tier).into(), meter: new.meter })?;
            meters_saved += 1;
        }
        for (key, packed) in shard.iter() {
            packed.read(|record| encoder.push(&Item::Key(SavedKey::new(*key, record))))?;
        }
        // Under the shard's lock, so that each change is either in this save or noted, and never both.
        if purpose == Purpose::Handover {
            table.shards_handed_over.fetch_add(1, Relaxed);
        }
        drop(shard);
        encoder.flush()?;
    }
    Ok(())
}

/// What keys have spent since the handover or the last call, for [`add`]. `None` if that is nothing.
pub fn save_changes(store: &Store, now: Timestamp) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    let mut encoder = Encoder::new(&mut bytes);
    let mut has_changes = false;
    encoder.push(&Item::SavedAt(now))?;
    for table in store.tables() {
        let changed: Vec<(Key, u32)> =
            table.baselines.lock().iter().map(|(key, record)| (*key, record.meter)).collect();
        if changed.is_empty() {
            continue;
        }
        encoder.push(&Item::Rule { name: (&table.name).into(), state_id: (&table.state_id).into() })?;
        let meters = table.meters.read().clone();
        for known in &meters {
            encoder.push(&Item::Meter { tier: (&known.tier).into(), meter: known.meter })?;
        }
        for (key, meter_index) in changed {
            let handle = TableHandle { table: table.clone(), meter: meters[meter_index as usize].meter, meter_index };
            if let Some(change) = handle.take_change(key, now) {
                encoder.push(&Item::Key(SavedKey::new(key, &change)))?;
                has_changes = true;
            }
        }
    }
    encoder.finish()?;
    Ok(has_changes.then_some(bytes))
}

/// Collects items in memory, so that nothing is written while a lock is held.
struct Encoder<W> {
    output: W,
    buffer: Vec<u8>,
    checksum: crc32fast::Hasher,
}

impl<W: Write> Encoder<W> {
    fn new(output: W) -> Self {
        Self { output, buffer: [&MAGIC[..], &VERSION.to_le_bytes()].concat(), checksum: crc32fast::Hasher::new() }
    }

    fn push(&mut self, item: &Item<'_>) -> io::Result<()> {
        postcard::to_io(item, &mut self.buffer).map_err(io::Error::other)?;
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.checksum.update(&self.buffer);
        self.output.write_all(&self.buffer)?;
        self.buffer.clear();
        Ok(())
    }

    fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        self.output.write_all(&self.checksum.finalize().to_le_bytes())
    }
}

/// Fills the store's tables from a saved one. Rules that it does not have are passed over.
pub fn restore(store: &Store, bytes: &[u8], now: Timestamp) -> Result<(), Unreadable> {
    let bans = read(store, bytes, now, |record, saved, _| *record = saved)?;
    store.bans.replace(bans);
    store.migrate_records(now);
    Ok(())
}

/// Adds the counts of [`save_changes`] to the store's own.
pub fn add(store: &Store, bytes: &[u8], now: Timestamp) -> Result<(), Unreadable> {
    read(store, bytes, now, |record, saved, meter| record.add(&saved, meter, now))?;
    Ok(())
}

/// Has `apply` put each saved record into the store's own, and gives the operators' bans.
fn read(
    store: &Store,
    bytes: &[u8],
    now: Timestamp,
    apply: impl Fn(&mut Record, Record, &Meter),
) -> Result<BTreeMap<IpNet, Timestamp>, Unreadable> {
    let tables = store.tables();
    let tables: HashMap<&str, &Arc<Table>> = tables.iter().map(|table| (table.name.as_str(), table)).collect();
    let mut rest = contents(bytes)?;
    let mut saved_at = now;
    let mut bans = BTreeMap::new();
    // The table of the latest rule, if the store has it, and a handle for each of its saved meters.
    let mut table = None;
    let mut handles = Vec::new();
    while !rest.is_empty() {
        let (item, after) = postcard::take_from_bytes(rest).map_err(|_| Unreadable::Corrupt)?;
        rest = after;
        match item {
            Item::SavedAt(time) => saved_at = time,
            Item::AddressBan { network, until } => {
                bans.insert(network.parse().map_err(|_| Unreadable::Corrupt)?, rewind(until, saved_at, now));
            }
            Item::Rule { name, state_id } => {
                table = tables.get(&*name).copied().filter(|table| table.state_id == state_id);
                handles.clear();
            }
            Item::Meter { meter, .. } if !is_sound(&meter) => return Err(Unreadable::Corrupt),
            Item::Meter { tier, meter } => {
                if let Some(table) = table {
                    handles.push(TableHandle {
                        table: table.clone(),
                        meter,
                        meter_index: table.meter_index(&tier, meter),
                    });
                }
            }
            Item::Key(saved) => {
                if table.is_some() {
                    let handle = handles.get(saved.meter as usize).ok_or(Unreadable::Corrupt)?;
                    let key = Key(u64::from_be_bytes(saved.key));
                    let saved = saved.into_record(handle, saved_at, now)?;
                    if !saved.is_fresh(&handle.meter, now) {
                        handle.update(key, now, |record| apply(record, saved, &handle.meter));
                    }
                }
            }
        }
    }
    Ok(bans)
}

/// If the clock was set back while Penstock was down, no time is taken to have passed.
fn rewind(time: Timestamp, saved_at: Timestamp, now: Timestamp) -> Timestamp {
    time - (saved_at - now)
}

impl<'a> SavedKey<'a> {
    fn new(key: Key, record: &'a Record) -> Self {
        Self {
            key: key.0.to_be_bytes(),
            meter: record.meter,
            refused: record.refused,
            banned_until: record.banned_until.map_or(0, Timestamp::as_micros),
            mark: record.usage.mark,
            log: Cow::from(&record.usage.log),
        }
    }

    fn into_record(self, handle: &TableHandle, saved_at: Timestamp, now: Timestamp) -> Result<Record, Unreadable> {
        if !self.log.is_sorted_by_key(|entry| entry.last) {
            return Err(Unreadable::Corrupt);
        }
        let rewind = |time| rewind(time, saved_at, now);
        let mark = match handle.meter {
            Meter::Bucket(bucket) => self.mark.saturating_sub(bucket.clock(saved_at).saturating_sub(bucket.clock(now))),
            Meter::Window(_) => rewind(Timestamp::from_micros(self.mark)).as_micros(),
        };
        let log = self.log.iter().map(|entry| WindowEntry { last: rewind(entry.last), cost: entry.cost }).collect();
        Ok(Record {
            usage: Usage { mark, log },
            meter: handle.meter_index,
            refused: self.refused,
            banned_until: Timestamp::from_micros_or_none(self.banned_until).map(rewind),
            cached_until: None,
        })
    }
}

/// The items' bytes. The magic, version and checksum around them are the same in every version.
fn contents(bytes: &[u8]) -> Result<&[u8], Unreadable> {
    let (summed, checksum) = bytes.split_last_chunk().ok_or(Unreadable::Corrupt)?;
    if crc32fast::hash(summed) != u32::from_le_bytes(*checksum) {
        return Err(Unreadable::Corrupt);
    }
    let (version, items) = summed.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).ok_or(Unreadable::Corrupt)?;
    match u32::from_le_bytes(*version) {
        VERSION => Ok(items),
        other => Err(Unreadable::Newer(other)),
    }
}

/// Whether the meter's arithmetic can neither divide by zero nor overflow.
fn is_sound(meter: &Meter) -> bool {
    match *meter {
        Meter::Bucket(Bucket { size, unit, step, gain, .. }) => {
            !step.is_zero() && gain > 0 && size.checked_mul(unit).is_some_and(|level| level > 0)
        }
        Meter::Window(window) => window.count > 0,
    }
}
