//! Key names in Redis, and the numbers that go to and come from `decide.lua`.
//!
//! Numbers travel as big-endian doubles, which Lua reads without parsing. All are whole, and below 2^53.

use crate::{
    algorithm::{Meter, Micros, Usage},
    request::{Key, digest},
    store::{Charge, Mode, Standing, Table, Terms},
};

/// The layout's version is in every name, so that another layout never reads these keys.
const VERSION: &str = "v1";

#[derive(Clone, Copy)]
pub enum Operation {
    Decide(Terms),
    Settle,
    /// Of a charge that was made this long ago.
    Refund {
        age: Micros,
    },
    Read,
}

/// The braces make a cluster keep all rules' state for one key on one shard.
pub fn key_name(prefix: &str, table: &Table, key: Key) -> String {
    let lineage = hex::encode(&digest(table.lineage.as_bytes())[..4]);
    format!("{prefix}:{VERSION}:{{{key}}}:{}:{lineage}", table.name)
}

pub fn bans_name(prefix: &str) -> String {
    format!("{prefix}:{VERSION}:bans")
}

/// The script's one argument. A `now` of zero is Redis's own time.
pub fn argument(operation: Operation, charges: &[Charge<'_>], now: Micros) -> Vec<u8> {
    let mut numbers = Vec::with_capacity(5 + 10 * charges.len());
    numbers.extend(match operation {
        Operation::Decide(terms) => [0, terms.may_pass.into(), terms.may_hold.into(), 0, now],
        Operation::Settle => [1, 0, 0, 0, now],
        Operation::Refund { age } => [2, 0, 0, age, now],
        Operation::Read => [3, 0, 0, 0, now],
    });
    for charge in charges {
        numbers.extend(match charge.gauge.meter {
            Meter::Bucket(bucket) => [bucket.size, bucket.unit, bucket.step, bucket.gain, bucket.ceiling],
            Meter::Window(window) => [window.count, 0, window.period, 0, 0],
        });
        let (mode, amount) = match charge.mode {
            Mode::Take { max_wait } => (0, max_wait),
            Mode::Fit { reserved } => (1, reserved),
            Mode::Prepaid => (2, 0),
        };
        numbers.extend([charge.cost, mode, amount, charge.ban_for, charge.dry_run.into()]);
    }
    numbers.into_iter().flat_map(|number| (number as f64).to_be_bytes()).collect()
}

/// The script's ruling on one charge, and the key's state afterwards.
pub struct Entry {
    pub standing: Standing,
    pub wait: Micros,
    pub usage: Usage,
    pub banned_until: Micros,
}

/// Redis's time, and an entry for each charge.
pub fn read_reply(reply: &[u8], charges: &[Charge<'_>]) -> Option<(Micros, Vec<Entry>)> {
    const STANDINGS: [Standing; 5] =
        [Standing::Pass, Standing::Held, Standing::Blocked, Standing::Exhausted, Standing::Banned];
    let mut numbers = reply.as_chunks().0.iter().map(|&bytes| f64::from_be_bytes(bytes) as u64);
    let mut next = || numbers.next();
    let now = next()?;
    let entry = |charge: &Charge<'_>| {
        let (standing, wait, banned_until, mark, entries) =
            (*STANDINGS.get(next()? as usize)?, next()?, next()?, next()?, next()?);
        let log = (0..entries).map(|_| Some((next()?, next()?))).collect::<Option<_>>()?;
        let mark = match charge.gauge.meter {
            Meter::Bucket(bucket) if mark > 0 => bucket.clock(now).saturating_add(mark),
            _ => mark,
        };
        Some(Entry { standing, wait, usage: Usage { mark, log }, banned_until })
    };
    Some((now, charges.iter().map(entry).collect::<Option<_>>()?))
}
