//! The bytes of a state file. `docs/state.md` describes them.

use std::{
    borrow::Cow,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Take, Write},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{ExpiringSet, Member, SigningKey, Table, record::Record};
use crate::{
    algorithm::{Bucket, Meter, Timestamp, Usage, WindowEntry},
    request::Key,
};

const MAGIC: [u8; 8] = *b"PENSTOCK";
const VERSION: u32 = 3;

/// How much is read at a time. No text in a file is longer.
const BUFFER: usize = 64 * 1024;

/// The order of variants and fields here, and in [`Meter`], is the format.
#[derive(Serialize, Deserialize)]
pub enum Item<'a> {
    SavedAt(Timestamp),
    /// One that ends before the time of saving has been lifted.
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
    /// Since version 2, in which it is the second item.
    FileId(u64),
    /// Since version 3. One that leaves before the time of saving has been removed.
    Member {
        set: Cow<'a, str>,
        member: Cow<'a, str>,
        until: Timestamp,
    },
    /// Since version 3.
    Secret(Cow<'a, [u8]>),
}

#[derive(Serialize, Deserialize)]
pub struct SavedKey<'a> {
    key: [u8; 8],
    pub meter: u32,
    refused: bool,
    /// In microseconds since 1970, or zero for none.
    banned_until: u64,
    mark: u64,
    log: Cow<'a, [WindowEntry]>,
}

/// What the first items say.
#[derive(Clone, Copy)]
pub struct Header {
    pub saved_at: Timestamp,
    /// Ties a journal to its state file, through every rewrite. That of a version 1 file is its checksum.
    pub file_id: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it is corrupt")]
    Corrupt,
    #[error("a newer Penstock wrote it, in format {0}, so it is left untouched; upgrade, or move it away")]
    Newer(u32),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Collects items in memory until it is flushed, so that nothing is written while a lock is held.
pub struct Writer<W> {
    output: W,
    buffer: Vec<u8>,
    checksum: crc32fast::Hasher,
    /// The table of the latest rule, and how many of its meters have been written.
    rule: Option<(*const Table, usize)>,
    is_empty: bool,
}

impl<W: Write> Writer<W> {
    pub fn new(output: W, header: Header) -> io::Result<Self> {
        let buffer = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        let mut writer = Self { output, buffer, checksum: crc32fast::Hasher::new(), rule: None, is_empty: true };
        writer.push(&Item::SavedAt(header.saved_at))?;
        writer.push(&Item::FileId(header.file_id))?;
        writer.is_empty = true;
        Ok(writer)
    }

    /// Whether it has nothing but its header.
    pub fn is_empty(&self) -> bool {
        self.is_empty
    }

    /// The bytes that are not yet flushed.
    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    pub fn push_ban(&mut self, network: IpNet, until: Timestamp) -> io::Result<()> {
        self.push(&Item::AddressBan { network: network.to_string().into(), until })
    }

    pub fn push_member(&mut self, set: &ExpiringSet, member: Member, until: Timestamp) -> io::Result<()> {
        self.push(&Item::Member { set: (&set.name).into(), member: member.to_string().into(), until })
    }

    pub fn push_secret(&mut self, key: &SigningKey) -> io::Result<()> {
        self.push(&Item::Secret((&key.bytes).into()))
    }

    /// Adds a key, after its rule and its meter if they have not been written.
    pub fn push_key(&mut self, table: &Table, key: Key, record: &Record) -> io::Result<()> {
        let mut meters = match self.rule {
            Some((latest, meters)) if std::ptr::eq(latest, table) => meters,
            _ => {
                self.push(&Item::Rule { name: (&table.name).into(), state_id: (&table.state_id).into() })?;
                0
            }
        };
        while meters <= record.meter as usize {
            let next = table.meters.read()[meters].clone();
            self.push(&Item::Meter { tier: next.tier.into(), meter: next.meter })?;
            meters += 1;
        }
        self.rule = Some((table, meters));
        self.push(&Item::Key(SavedKey {
            key: key.0.to_be_bytes(),
            meter: record.meter,
            refused: record.refused,
            banned_until: record.banned_until.map_or(0, Timestamp::as_micros),
            mark: record.usage.mark,
            log: Cow::from(&record.usage.log),
        }))
    }

    fn push(&mut self, item: &Item<'_>) -> io::Result<()> {
        self.is_empty = false;
        postcard::to_io(item, &mut self.buffer).map_err(io::Error::other)?;
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<&mut W> {
        self.checksum.update(&self.buffer);
        self.output.write_all(&self.buffer)?;
        self.buffer.clear();
        Ok(&mut self.output)
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.flush()?;
        self.output.write_all(&self.checksum.finalize().to_le_bytes())?;
        Ok(self.output)
    }
}

/// Gives the items of a file whose checksum holds, one at a time.
pub struct Reader<R> {
    pub header: Header,
    /// An older release would open this file.
    pub is_old: bool,
    items: BufReader<Take<R>>,
    scratch: Vec<u8>,
}

impl<R: Read + Seek> Reader<R> {
    /// Reads all of `input` once, to check it.
    pub fn open(mut input: R) -> Result<Self, Unreadable> {
        const START: u64 = (MAGIC.len() + size_of::<u32>()) as u64;
        let length = input.seek(SeekFrom::End(0))?;
        let items = length.checked_sub(START + size_of::<u32>() as u64).ok_or(Unreadable::Corrupt)?;
        input.rewind()?;
        let checksum = checksum_of((&mut input).take(START + items))?;
        let stated = u32::from_le_bytes(read_array(&mut input)?);
        input.rewind()?;
        if stated != checksum || read_array(&mut input)? != MAGIC {
            return Err(Unreadable::Corrupt);
        }
        let version = u32::from_le_bytes(read_array(&mut input)?);
        if !(1..=VERSION).contains(&version) {
            return Err(Unreadable::Newer(version));
        }

        let header = Header { saved_at: Timestamp::EPOCH, file_id: checksum.into() };
        let scratch = vec![0; buffer_size(items)];
        let items = buffered(input.take(items));
        let mut reader = Self { header, is_old: version < VERSION, items, scratch };
        // Its checksum holds, so a file that does not start as ours do is not ours to set aside.
        let not_ours = || if version > 1 { Unreadable::Newer(version) } else { Unreadable::Corrupt };
        let Ok(Some(Item::SavedAt(saved_at))) = reader.next() else { return Err(not_ours()) };
        reader.header.saved_at = saved_at;
        if version > 1 {
            let Ok(Some(Item::FileId(file_id))) = reader.next() else { return Err(not_ours()) };
            reader.header.file_id = file_id;
        }
        Ok(reader)
    }

    pub fn next(&mut self) -> Result<Option<Item<'static>>, Unreadable> {
        if self.items.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let (item, _) = postcard::from_io((&mut self.items, &mut self.scratch[..])).map_err(|_| Unreadable::Corrupt)?;
        match &item {
            Item::Meter { meter, .. } if !is_sound(meter) => Err(Unreadable::Corrupt),
            Item::Key(saved) if !saved.log.is_sorted_by_key(|entry| entry.last) => Err(Unreadable::Corrupt),
            _ => Ok(Some(item)),
        }
    }
}

impl SavedKey<'_> {
    /// `meter` is the index that its meter has in the table that the record is for.
    pub fn into_record(self, meter: u32) -> (Key, Record) {
        let record = Record {
            usage: Usage { mark: self.mark, log: self.log.into_owned() },
            meter,
            refused: self.refused,
            banned_until: Timestamp::from_micros_or_none(self.banned_until),
            cached_until: None,
        };
        (Key(u64::from_be_bytes(self.key)), record)
    }
}

/// A batch of the journal is mostly far shorter than [`BUFFER`], and there are many.
fn buffer_size(input_length: u64) -> usize {
    usize::try_from(input_length).map_or(BUFFER, |length| length.clamp(1, BUFFER))
}

fn buffered<R: Read>(input: io::Take<R>) -> BufReader<io::Take<R>> {
    BufReader::with_capacity(buffer_size(input.limit()), input)
}

fn checksum_of(input: io::Take<impl Read>) -> io::Result<u32> {
    let mut input = buffered(input);
    let mut checksum = crc32fast::Hasher::new();
    loop {
        let bytes = input.fill_buf()?;
        if bytes.is_empty() {
            return Ok(checksum.finalize());
        }
        checksum.update(bytes);
        let length = bytes.len();
        input.consume(length);
    }
}

fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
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

/// A batch is a state file after its length, as a little-endian `u32`, so that several can follow each other.
pub fn into_batch(file: Vec<u8>) -> io::Result<Vec<u8>> {
    let length = u32::try_from(file.len()).map_err(io::Error::other)?;
    Ok([&length.to_le_bytes()[..], &file].concat())
}

/// The state file in the next batch. `None` at the end, or at a batch that a crash has cut short.
pub fn read_batch(input: &mut impl Read) -> io::Result<Option<Vec<u8>>> {
    let length = match read_array(input) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        other => u32::from_le_bytes(other?),
    };
    let mut file = Vec::new();
    input.take(length.into()).read_to_end(&mut file)?;
    Ok((length > 0 && file.len() == length as usize).then_some(file))
}
