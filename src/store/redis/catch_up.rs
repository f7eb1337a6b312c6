//! Sending Redis what this node has counted without it, for the keys that make no further request.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    task::yield_now,
    time::{Instant, sleep},
};

use super::{call, layout::Operation, session::Session};
use crate::{
    request::Key,
    store::{Table, TableHandle, shard::Presence},
};

/// How many keys are sent at once. It leaves most of a server's turns to requests.
const BATCH: usize = 64;

/// The least pause between two passes. After one that left changes behind, it is ten times as long as that took.
const PAUSE: Duration = Duration::from_millis(100);

pub async fn run(session: Arc<Session>) {
    loop {
        session.has_changes.notified().await;
        let started = Instant::now();
        let were_all_up = session.servers.load().are_all_up();
        let errors = session.health().errors;
        send_changes(&session).await;
        if were_all_up {
            session.end_outage();
        }
        let has_failed = were_all_up && session.health().errors > errors;
        sleep(if has_failed { PAUSE.max(10 * started.elapsed()) } else { PAUSE }).await;
    }
}

/// Sends every change whose server is up.
pub async fn send_changes(session: &Session) {
    let _only_pass = session.catching_up.lock().await;
    let tables = session.tables.lock().clone();
    for table in tables {
        if !table.changed.swap(false, Relaxed) {
            continue;
        }
        let mut keys = Vec::new();
        for shard in table.shards() {
            for &(key, change) in &shard.lock().changes {
                if change.presence != Presence::Withheld {
                    keys.push(key);
                }
            }
            if keys.len() >= BATCH {
                send_keys(session, &table, &mem::take(&mut keys)).await;
            }
        }
        send_keys(session, &table, &keys).await;
    }
}

async fn send_keys(session: &Session, table: &Arc<Table>, keys: &[Key]) {
    for batch in keys.chunks(BATCH) {
        join_all(batch.iter().map(|&key| send_key(session, table, key))).await;
    }
    yield_now().await;
}

/// Sends a key's numbers, and its change if it still has one.
async fn send_key(session: &Session, table: &Arc<Table>, key: Key) {
    let now = session.clock.now();
    if session.server_of(key).is_err() {
        table.changed.store(true, Relaxed);
        return;
    }
    let Some(handle) = handle_to_send(session, table, key) else { return };
    if call::run(session, Operation::Merge, &handle, key, 0, now).await.is_err() {
        table.changed.store(true, Relaxed);
    }
}

/// The numbers that a key was last used with, unless it is to be withheld.
fn handle_to_send(session: &Session, table: &Arc<Table>, key: Key) -> Option<TableHandle> {
    let hash = table.hash(key);
    let mut shard = table.shard_of(key).lock();
    let handle = TableHandle::of_meter(table, shard.record(hash, key)?.read(|record| record.meter));
    let Some((_, change)) = shard.changes.find_mut(hash, |(known, _)| *known == key) else { return Some(handle) };
    if change.presence == Presence::New && !session.new_keys.has_room(table, session.clock.now()) {
        change.presence = Presence::Withheld;
    }
    (change.presence != Presence::Withheld).then_some(handle)
}

/// Has Redis restate a table's keys in their new numbers. Otherwise they would expire by the old ones.
pub async fn restate(session: Arc<Session>, table: Arc<Table>) {
    for shard in table.shards() {
        let keys: Vec<Key> = shard.lock().records.iter().map(|&(key, _)| key).collect();
        send_keys(&session, &table, &keys).await;
    }
}

/// Notes every key for which `is_lost` holds as changed, so that Redis gets at least what this node last saw of it.
pub async fn note_all(session: &Session, is_lost: impl Fn(Key) -> bool) {
    let tables = session.tables.lock().clone();
    for table in tables {
        for shard in table.shards() {
            {
                let mut shard = shard.lock();
                let keys: Vec<Key> = shard.records.iter().map(|&(key, _)| key).filter(|&key| is_lost(key)).collect();
                for key in keys {
                    table.note_change(&mut shard, key, Presence::Known);
                }
            }
            yield_now().await;
        }
    }
}
