//! The bytes of a state file. `docs/state.md` describes them.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    io::{self, Write},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Gauge, Store, Table, judge::Record};
use crate::{
    algorithm::{Bucket, Meter, Micros, Usage},
    request::Key,
};

const MAGIC: &[u8; 8] = b"PENSTOCK";
const VERSION: u32 = 1;

/// The order of variants and fields here, and in [`Meter`], is the format.
#[derive(Serialize, Deserialize)]
enum Item<'a> {
    SavedAt(Micros),
    AddressBan {
        network: Cow<'a, str>,
        until: Micros,
    },
    Rule {
        name: Cow<'a, str>,
        lineage: Cow<'a, str>,
    },
    /// The next meter of the latest rule.
    Meter {
        tier: Cow<'a, str>,
        meter: Meter,
    },
    /// A key of the latest rule.
    Key {
        key: [u8; 8],
        meter: u32,
        refused: bool,
        banned_until: Micros,
        mark: u64,
        log: Cow<'a, [(Micros, u64)]>,
    },
}

#[derive(Debug, PartialEq)]
pub enum Unreadable {
    Corrupt,
    Newer(u32),
}

/// Writes the store a shard at a time, so that neither memory nor any lock is held for long.
pub fn save(store: &Store, now: Micros, output: &mut impl Write) -> io::Result<()> {
    let mut checksum = crc32fast::Hasher::new();
    let mut chunk = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
    let mut flush = |chunk: &mut Vec<u8>| {
        checksum.update(chunk);
        output.write_all(chunk).map(|()| chunk.clear())
    };
    let put = |chunk: &mut Vec<u8>, item: Item<'_>| postcard::to_io(&item, chunk).map(drop).map_err(io::Error::other);
    put(&mut chunk, Item::SavedAt(now))?;
    for (network, remaining) in store.bans.list(now) {
        put(&mut chunk, Item::AddressBan { network: network.to_string().into(), until: now + remaining })?;
    }
    for table in store.tables() {
        put(&mut chunk, Item::Rule { name: (&table.name).into(), lineage: (&table.lineage).into() })?;
        let mut meters_written = 0;
        for shard in table.map.shards() {
            let shard = shard.read();
            for numbers in &table.meters.read()[meters_written..] {
                put(&mut chunk, Item::Meter { tier: (&numbers.tier).into(), meter: numbers.meter })?;
                meters_written += 1;
            }
            for (key, slot) in shard.iter() {
                slot.read(|&Record { usage: Usage { mark, ref log }, meter, refused, banned_until, .. }| {
                    put(
                        &mut chunk,
                        Item::Key { key: key.0.to_be_bytes(), meter, refused, banned_until, mark, log: log.into() },
                    )
                })?;
            }
            drop(shard);
            flush(&mut chunk)?;
        }
    }
    flush(&mut chunk)?;
    output.write_all(&checksum.finalize().to_le_bytes())
}

/// Fills the store's tables from a saved one. Rules that it does not have are passed over.
pub fn restore(store: &Store, bytes: &[u8], now: Micros) -> Result<(), Unreadable> {
    let mut rest = contents(bytes)?;
    let (mut saved_at, mut bans) = (now, BTreeMap::new());
    let (mut table, mut gauges): (Option<Arc<Table>>, Vec<Gauge>) = (None, Vec::new());
    while !rest.is_empty() {
        let item;
        (item, rest) = postcard::take_from_bytes(rest).map_err(|_| Unreadable::Corrupt)?;
        // If the clock was set back while we were down, no time is taken to have passed.
        let rewind = |time: Micros| time.saturating_sub(saved_at.saturating_sub(now));
        match (item, &table) {
            (Item::SavedAt(time), _) => saved_at = time,
            (Item::AddressBan { network, until }, _) => {
                bans.extend([(network.parse().map_err(|_| Unreadable::Corrupt)?, rewind(until))])
            }
            (Item::Rule { name, lineage }, _) => {
                table = store.tables().into_iter().find(|table| table.name == name && table.lineage == lineage);
                gauges.clear();
            }
            (Item::Meter { meter, .. }, _) if !is_sound(&meter) => return Err(Unreadable::Corrupt),
            (Item::Meter { tier, meter }, Some(table)) => {
                gauges.push(Gauge { table: table.clone(), meter, index: table.index_of(&tier, meter) })
            }
            (Item::Key { key, meter, refused, banned_until, mark, log }, Some(_)) => {
                let gauge = gauges
                    .get(meter as usize)
                    .filter(|_| log.is_sorted_by_key(|entry| entry.0))
                    .ok_or(Unreadable::Corrupt)?;
                let mark = match gauge.meter {
                    Meter::Bucket(bucket) => {
                        mark.saturating_sub(bucket.clock(saved_at).saturating_sub(bucket.clock(now)))
                    }
                    Meter::Window(_) => rewind(mark),
                };
                let usage = Usage { mark, log: log.iter().map(|&(last, cost)| (rewind(last), cost)).collect() };
                let saved =
                    Record { usage, meter: gauge.index, refused, banned_until: rewind(banned_until), trusted_until: 0 };
                if !saved.is_fresh(&gauge.meter, now) {
                    gauge.update(Key(u64::from_be_bytes(key)), now, |record| *record = saved);
                }
            }
            (Item::Meter { .. } | Item::Key { .. }, None) => {}
        }
    }
    store.bans.replace(bans);
    store.retune(now);
    Ok(())
}

/// The items' bytes. The magic, version and checksum around them are the same in every version.
fn contents(bytes: &[u8]) -> Result<&[u8], Unreadable> {
    let (summed, checksum) = bytes.split_last_chunk().ok_or(Unreadable::Corrupt)?;
    let intact = crc32fast::hash(summed) == u32::from_le_bytes(*checksum);
    let (version, items) =
        summed.strip_prefix(MAGIC).filter(|_| intact).and_then(<[u8]>::split_first_chunk).ok_or(Unreadable::Corrupt)?;
    match u32::from_le_bytes(*version) {
        VERSION => Ok(items),
        other => Err(Unreadable::Newer(other)),
    }
}

/// Whether the meter's arithmetic can neither divide by zero nor overflow.
fn is_sound(meter: &Meter) -> bool {
    match *meter {
        Meter::Bucket(Bucket { size, unit, step, gain, .. }) => {
            step > 0 && gain > 0 && size.checked_mul(unit).is_some_and(|level| level > 0)
        }
        Meter::Window(window) => window.count > 0,
    }
}
