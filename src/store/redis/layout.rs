//! Key names in Redis, and the numbers that go to and come from `decide.lua`.
//!
//! Numbers travel as big-endian doubles, which Lua reads without parsing. All are whole, and below 2^53.

use crate::{
    algorithm::{Meter, Span, Timestamp, Usage, WindowEntry},
    request::{Key, digest},
    store::{Charge, CheckResult, CheckStatus, Mode, Table, Terms},
};

pub const DECIDE_SCRIPT: &str = include_str!("decide.lua");
pub const BANS_SCRIPT: &str = include_str!("bans.lua");

/// The layout's version is in every name, so that another layout never reads these keys.
const VERSION: &str = "v1";

/// The statuses that the script gives, in the order of its numbers for them.
pub const STATUSES: [CheckStatus; 5] =
    [CheckStatus::Pass, CheckStatus::Held, CheckStatus::Blocked, CheckStatus::Exhausted, CheckStatus::Banned];

#[derive(Clone, Copy)]
pub enum Operation {
    Decide(Terms),
    Settle,
    /// Of a charge that was made this long ago.
    Refund {
        age: Span,
    },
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
    let state_id = hex::encode(&digest(table.state_id.as_bytes())[..4]);
    format!("{prefix}:{VERSION}:{{{key}}}:{}:{state_id}", table.name)
}

pub fn bans_name(prefix: &str) -> String {
    format!("{prefix}:{VERSION}:bans")
}

/// The script's one argument.
pub fn argument(operation: Operation, charges: &[Charge<'_>]) -> Vec<u8> {
    let mut numbers = Vec::with_capacity(4 + 10 * charges.len());
    numbers.extend(match operation {
        Operation::Decide(terms) => [0, terms.may_pass.into(), terms.may_hold.into(), 0],
        Operation::Settle => [1, 0, 0, 0],
        Operation::Refund { age } => [2, 0, 0, age.as_micros()],
        Operation::Read => [3, 0, 0, 0],
    });
    for charge in charges {
        numbers.extend(match charge.handle.meter {
            Meter::Bucket(bucket) => [bucket.size, bucket.unit, bucket.step.as_micros(), bucket.gain, bucket.ceiling],
            Meter::Window(window) => [window.count, 0, window.period.as_micros(), 0, 0],
        });
        let (mode, amount) = match charge.mode {
            Mode::Take { max_wait } => (0, max_wait.as_micros()),
            Mode::Fit { reserved } => (1, reserved),
            Mode::Prepaid => (2, 0),
        };
        let ban_for = charge.ban_for.map_or(0, Span::as_micros);
        numbers.extend([charge.cost, mode, amount, ban_for, charge.dry_run.into()]);
    }
    numbers.into_iter().flat_map(|number| (number as f64).to_be_bytes()).collect()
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
