//! Key names in Redis, and the numbers that go to and come from `decide.lua`.
//!
//! Numbers travel as big-endian doubles, which Lua reads without parsing. All are whole, and below 2^53.

use std::ops::RangeInclusive;

use crate::{
    algorithm::{Meter, Span, Timestamp, Usage, WindowEntry},
    request::Key,
    store::{Charge, CheckResult, CheckStatus, Mode, Table, Terms, record::Record},
};

pub const DECIDE_SCRIPT: &str = include_str!("decide.lua");
pub const BANS_SCRIPT: &str = include_str!("bans.lua");
pub const SETS_SCRIPT: &str = include_str!("sets.lua");
pub const SECRET_SCRIPT: &str = include_str!("secret.lua");
pub const PROBE_SCRIPT: &str = include_str!("probe.lua");

/// A cluster divides its keys among so many slots.
pub const SLOTS: u16 = 16_384;

/// The layout's version is in every name, so that another layout never reads these keys.
const VERSION: &str = "v1";

/// The statuses that the script gives, in the order of its numbers for them.
pub const STATUSES: [CheckStatus; 5] =
    [CheckStatus::Pass, CheckStatus::Held, CheckStatus::Blocked, CheckStatus::Exhausted, CheckStatus::Banned];

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Decide(Terms),
    Settle,
    /// Of a charge that was made this long ago.
    Refund {
        age: Span,
    },
    /// Only takes in the changes that any operation but the last may carry.
    Merge,
    Read,
}

/// The script's result for one charge, and the key's state afterwards.
pub struct KeyState {
    pub result: CheckResult,
    pub usage: Usage,
    pub banned_until: Option<Timestamp>,
}

/// The braces make a cluster keep all rules' state for one key on one shard.
pub fn key_name(prefix: &str, table: &Table, key: Key) -> String {
    format!("{prefix}:{VERSION}:{{{key}}}:{}:{:08x}", table.name, table.state_digest)
}

pub fn bans_name(prefix: &str) -> String {
    format!("{prefix}:{VERSION}:bans")
}

/// It is in the same slot as the bans.
pub fn ban_changes_name(prefix: &str) -> String {
    format!("{prefix}:{VERSION}:{{{}}}:changes", bans_name(prefix))
}

/// An expiring set's members and its changes. Both are in the slot of the set's own name.
pub fn set_names(prefix: &str, set: &str) -> [String; 2] {
    ["members", "changes"].map(|part| format!("{prefix}:{VERSION}:{{{set}}}:{part}"))
}

pub fn secret_name(prefix: &str) -> String {
    format!("{prefix}:{VERSION}:secret")
}

/// The name of a node's marker, and which of these slots it is in.
pub fn marker(prefix: &str, slots: &RangeInclusive<u16>, node_id: u64) -> (String, u16) {
    // Every slot is that of some number with up to six digits.
    let tag = (0..1_000_000).find(|tag: &u32| slots.contains(&slot_of(&tag.to_string()))).unwrap_or_default();
    (format!("{prefix}:{VERSION}:{{{tag}}}:node:{node_id:016x}"), slot_of(&tag.to_string()))
}

pub fn slot_of_key(key: Key) -> u16 {
    slot_of(&key.to_string())
}

pub fn slot_of_bans(prefix: &str) -> u16 {
    slot_of(&bans_name(prefix))
}

/// The slot of a name without braces, and of any that has this inside its first braces.
pub fn slot_of(tag: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes()) % SLOTS
}

/// The script's first argument.
pub fn argument(operation: Operation, charges: &[Charge<'_>]) -> Vec<u8> {
    let mut numbers = Vec::with_capacity(4 + 10 * charges.len());
    numbers.extend(match operation {
        Operation::Decide(terms) => [0, terms.may_pass.into(), terms.may_hold.into(), 0],
        Operation::Settle => [1, 0, 0, 0],
        Operation::Refund { age } => [2, 0, 0, age.as_micros()],
        Operation::Merge => [3, 0, 0, 0],
        Operation::Read => [4, 0, 0, 0],
    });
    for charge in charges {
        numbers.extend(numbers_of(&charge.handle.meter));
        let (mode, amount) = match charge.mode {
            Mode::Take { max_wait } => (0, max_wait.as_micros()),
            Mode::Fit { reserved } => (1, reserved),
            Mode::Prepaid => (2, 0),
            Mode::TakeAll { max_wait } => (3, max_wait.as_micros()),
        };
        let ban_for = charge.ban_for.map_or(0, Span::as_micros);
        numbers.extend([charge.cost, mode, amount, ban_for, charge.dry_run.into()]);
    }
    pack(numbers)
}

/// Size, unit, step, gain and ceiling.
fn numbers_of(meter: &Meter) -> [u64; 5] {
    match meter {
        Meter::Bucket(bucket) => [bucket.size, bucket.unit, bucket.step.as_micros(), bucket.gain, bucket.ceiling],
        Meter::Window(window) => [window.count, 0, window.period.as_micros(), 0, 0],
    }
}

fn pack(numbers: impl IntoIterator<Item = u64>) -> Vec<u8> {
    numbers.into_iter().flat_map(|number| (number as f64).to_be_bytes()).collect()
}

/// A key's two further arguments, each in the form of a stored value: what Redis may know already of
/// this node's record, and the newest `added` of it, which it does not.
pub fn change_arguments(record: &Record, added: u64, meter: &Meter, redis_now: Timestamp) -> [Vec<u8>; 2] {
    let mut older = record.usage.clone();
    let newer = meter.split_off(&mut older, redis_now, added);
    let banned_until = record.banned_until.map_or(0, Timestamp::as_micros);
    let [_, unit, step, gain, _] = numbers_of(meter);
    [older, newer].map(|usage| {
        let mark = match meter {
            Meter::Bucket(bucket) => bucket.level(usage.mark, redis_now),
            Meter::Window(_) => usage.mark,
        };
        let log = usage.log.iter().flat_map(|entry| [entry.last.as_micros(), entry.cost]);
        pack([banned_until, redis_now.as_micros(), mark, unit, step, gain].into_iter().chain(log))
    })
}

/// Redis's time, and the state of each charge's key. `None` if the reply is not the script's.
pub fn read_reply(reply: &[u8], charges: &[Charge<'_>]) -> Option<(Timestamp, Vec<KeyState>)> {
    let mut numbers = reply.as_chunks().0.iter().map(|&bytes| f64::from_be_bytes(bytes) as u64);
    let redis_now = Timestamp::from_micros(numbers.next()?);
    let mut states = Vec::with_capacity(charges.len());
    for charge in charges {
        states.push(read_state(&mut numbers, &charge.handle.meter, redis_now)?);
    }
    Some((redis_now, states))
}

fn read_state(numbers: &mut impl Iterator<Item = u64>, meter: &Meter, redis_now: Timestamp) -> Option<KeyState> {
    let status = *STATUSES.get(numbers.next()? as usize)?;
    let wait = Span::from_micros(numbers.next()?);
    let banned_until = Timestamp::from_micros_or_none(numbers.next()?);
    let mark = match (meter, numbers.next()?) {
        // The script has a bucket's level, and a record the reading at which it is full.
        (Meter::Bucket(bucket), level @ 1..) => bucket.clock(redis_now).saturating_add(level),
        (_, mark) => mark,
    };
    let mut log = Vec::new();
    for _ in 0..numbers.next()? {
        log.push(WindowEntry { last: Timestamp::from_micros(numbers.next()?), cost: numbers.next()? });
    }
    Some(KeyState { result: CheckResult::new(status, wait), usage: Usage { mark, log }, banned_until })
}
