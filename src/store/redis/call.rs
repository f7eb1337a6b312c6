//! One run of `decide.lua`. It takes the keys' changes along, and leaves a copy of their state in the tables.

use redis::{Cmd, RedisResult};
use smallvec::SmallVec;

use super::{
    connection::Connection,
    layout::{self, KeyState, Operation},
    server::Server,
    session::{Failure, Session},
};
use crate::{
    algorithm::{SECOND, Span, Timestamp},
    request::Key,
    store::{
        Charge, CheckResult, CheckResults, Mode, TableHandle,
        handle::Counted,
        record::Record,
        shard::{Change, Presence},
    },
};

/// How long a node answers a refused key from memory, and so how late it can learn of a reset.
pub const REFUSAL_CACHE_TTL: Span = SECOND;

/// A [`Charge`] that another thread can have.
pub struct OwnedCharge {
    handle: TableHandle,
    key: Key,
    cost: u64,
    mode: Mode,
    ban_for: Option<Span>,
    dry_run: bool,
    shared_key: bool,
}

/// A change that is on its way to Redis, with the record as it was.
struct Sent {
    record: Record,
    change: Change,
}

impl From<&Charge<'_>> for OwnedCharge {
    fn from(&Charge { handle, key, cost, mode, ban_for, dry_run, shared_key }: &Charge<'_>) -> Self {
        Self { handle: handle.clone(), key, cost, mode, ban_for, dry_run, shared_key }
    }
}

impl OwnedCharge {
    pub fn as_charge(&self) -> Charge<'_> {
        let Self { ref handle, key, cost, mode, ban_for, dry_run, shared_key } = *self;
        Charge { handle, key, cost, mode, ban_for, dry_run, shared_key }
    }
}

impl Failure {
    /// What a charge counts as if it is then made in this node's table.
    pub(super) fn counted(self) -> Counted {
        if self == Self::NoReply { Counted::PerhapsInRedis } else { Counted::OnlyHere }
    }
}

/// Has the server know the script, so that no later call is sent twice and overtaken meanwhile.
pub async fn load_script(session: &Session, connection: &Connection) -> RedisResult<()> {
    connection.query(&command(session, "EVAL", session.script, &[], &[layout::argument(Operation::Read, &[])])).await
}

/// Waits for a turn on the key's server, and runs the script for an operation that decides nothing.
pub async fn run(
    session: &Session,
    operation: Operation,
    handle: &TableHandle,
    key: Key,
    cost: u64,
    now: Timestamp,
) -> Result<CheckResults, Failure> {
    let charge = Charge { handle, key, cost, mode: Mode::Prepaid, ban_for: None, dry_run: false, shared_key: false };
    let server = session.server_of(key)?;
    let _turn = server.turns.acquire().await;
    run_in_turn(session, &server, operation, &[charge], now).await
}

/// Runs the script, for a caller that has a turn on `server`. It is sent again only if Redis says that it did not run.
pub async fn run_in_turn(
    session: &Session,
    server: &Server,
    operation: Operation,
    charges: &[Charge<'_>],
    now: Timestamp,
) -> Result<CheckResults, Failure> {
    let redis_now = session.redis_time(now);
    let mut arguments = vec![layout::argument(operation, charges)];
    let mut sent = SmallVec::<[Option<Sent>; 2]>::new();
    for (index, charge) in charges.iter().enumerate() {
        sent.push(if operation == Operation::Read { None } else { take_change(charge, redis_now) });
        if let Some(Sent { record, change }) = &sent[index] {
            arguments.resize(1 + 2 * index, Vec::new());
            arguments.extend(layout::change_arguments(record, change.added, &charge.handle.meter, redis_now));
        }
    }

    let run = async |connection: &Connection| -> RedisResult<Vec<u8>> {
        match connection.query(&command(session, "EVALSHA", &session.script_hash, charges, &arguments)).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                connection.query(&command(session, "EVAL", session.script, charges, &arguments)).await
            }
            other => other,
        }
    };
    let reply = session.send(server, session.config.timeout.into(), run).await;
    match reply.and_then(|reply| layout::read_reply(&reply, charges).ok_or(Failure::NoReply)) {
        Ok((redis_now, states)) => {
            let mut results = CheckResults::new();
            for ((charge, state), sent) in charges.iter().zip(states).zip(sent) {
                let (result, is_new) = keep_copy(charge, state, sent.map(|sent| sent.change), redis_now);
                if is_new && operation != Operation::Read {
                    session.new_keys.count(&charge.handle.table, now);
                }
                results.push(result);
            }
            Ok(results)
        }
        Err(failure) => {
            for (charge, sent) in charges.iter().zip(sent) {
                if let Some(sent) = sent {
                    put_back(charge, sent, failure, redis_now);
                    session.has_changes.notify_one();
                }
            }
            Err(failure)
        }
    }
}

fn command(session: &Session, name: &str, script: &str, charges: &[Charge<'_>], arguments: &[Vec<u8>]) -> Cmd {
    let mut command = redis::cmd(name);
    command.arg(script).arg(charges.len());
    for charge in charges {
        command.arg(layout::key_name(&session.config.prefix, &charge.handle.table, charge.key));
    }
    for argument in arguments {
        command.arg(&argument[..]);
    }
    command
}

fn take_change(charge: &Charge<'_>, redis_now: Timestamp) -> Option<Sent> {
    charge.handle.with_key(charge.key, redis_now, |entry, shard| {
        let change = shard.take_change(entry.hash, entry.key)?;
        Some(Sent { record: entry.read(shard, redis_now, |record, _| record.clone()), change })
    })
}

/// Notes a change again. If Redis may have it, it is no longer to be added: the copy is then only the least that is spent.
fn put_back(charge: &Charge<'_>, Sent { record, change }: Sent, failure: Failure, redis_now: Timestamp) {
    let handle = charge.handle;
    handle.with_key(charge.key, redis_now, |entry, shard| {
        entry.write(shard, redis_now, |own, time| own.merge(record, 0, &handle.meter, time));
        if shard.record(entry.hash, entry.key).is_some()
            && let Some(noted) = handle.table.note_change(shard, entry.key, change.presence)
            && failure != Failure::NoReply
        {
            noted.added = noted.added.saturating_add(change.added);
        }
    });
}

/// Copies a key's state into its table. Gives its result, and whether the key seems new to Redis.
fn keep_copy(charge: &Charge<'_>, state: KeyState, sent: Option<Change>, redis_now: Timestamp) -> (CheckResult, bool) {
    let meter = &charge.handle.meter;
    let mut result = state.result;
    let refused = result.status.is_refusal();
    let mut is_new = false;
    charge.handle.with_key(charge.key, redis_now, |entry, shard| {
        let unsent = shard.change(entry.hash, entry.key);
        entry.write(shard, redis_now, |record, time| {
            let was_new = sent.map_or_else(|| record.is_fresh(meter, time), |sent| sent.presence != Presence::Known);
            result.first_refusal = refused && !record.refused;
            let copy = Record {
                usage: state.usage,
                meter: record.meter,
                refused: record.is_refused_after(result.status, meter, time),
                banned_until: state.banned_until,
                cached_until: refused.then(|| redis_now + REFUSAL_CACHE_TTL),
            };
            let own = std::mem::replace(record, copy);
            is_new = was_new && !record.is_fresh(meter, time);
            // What Redis has not been sent stays on top of what it has.
            if let Some(unsent) = unsent {
                record.merge(own, unsent.added, meter, time);
            }
        });
    });
    (result, is_new)
}
