//! The back end for one node, in which the tables themselves are the state.

use std::{ptr, sync::Arc};

use ipnet::IpNet;
use parking_lot::MutexGuard;
use smallvec::{SmallVec, smallvec};
use tokio::task::JoinHandle;

use super::{
    Adjustment, Charge, CheckResult, CheckResults, CheckStatus, Health, Table, TableHandle, Terms, Undo,
    backend::{Backend, BackendFuture, ready},
    bans::Bans,
    handle::{Counted, KeyEntry},
    shard::Shard,
};
use crate::{
    algorithm::{Span, Timestamp},
    request::Key,
};

pub(super) struct Memory {
    bans: Arc<Bans>,
}

impl Memory {
    pub fn new(bans: Arc<Bans>) -> Self {
        Self { bans }
    }
}

impl Backend for Memory {
    fn time(&self, now: Timestamp) -> Timestamp {
        now
    }

    fn has_own_clock(&self) -> bool {
        false
    }

    fn decide(
        &self,
        charges: &[Charge<'_>],
        terms: Terms,
        now: Timestamp,
        _: &dyn Fn() -> Undo,
    ) -> BackendFuture<'static, CheckResults> {
        ready(decide(charges, terms, Counted::OnlyHere, now))
    }

    fn adjust(
        &self,
        handle: &TableHandle,
        key: Key,
        adjustment: Adjustment,
        now: Timestamp,
        guard: Box<dyn Send>,
    ) -> Option<JoinHandle<()>> {
        handle.adjust(key, adjustment, Counted::OnlyHere, now);
        drop(guard);
        None
    }

    fn refresh<'a>(&'a self, _: &'a TableHandle, _: Key, _: Timestamp) -> BackendFuture<'a, ()> {
        ready(())
    }

    fn remove<'a>(&'a self, table: &'a Table, key: Key) -> BackendFuture<'a, bool> {
        ready(table.reset(key))
    }

    fn set_ban(&self, network: IpNet, span: Option<Span>, now: Timestamp) -> BackendFuture<'_, ()> {
        self.bans.set(network, span.map(|span| now + span), now);
        ready(())
    }

    fn on_migration(&self, _: &Arc<Table>) {}

    fn sync_sets_and_secret(&self) {}

    fn finish(&self) {}

    fn health(&self) -> Health {
        Health { up: true, errors: 0 }
    }

    fn status(&self) -> &'static str {
        "memory"
    }
}

/// Locks every key, checks all, then writes all.
pub(super) fn decide(charges: &[Charge<'_>], terms: Terms, counted: Counted, now: Timestamp) -> CheckResults {
    // Shards are locked in the order of their addresses. The order of rules would not do: a reload
    // can reverse it while requests under the old order are still being decided.
    let mut entries: SmallVec<[(KeyEntry<'_>, usize); 2]> =
        charges.iter().enumerate().map(|(index, charge)| (charge.handle.entry(charge.key), index)).collect();
    entries.sort_unstable_by_key(|(entry, _)| ptr::from_ref(entry.shard));
    // A request's keys under one rule can be in one shard.
    let by_shard = || entries.chunk_by(|(one, _), (next, _)| ptr::eq(one.shard, next.shard));

    let mut results: CheckResults = smallvec![CheckResult::PASS; charges.len()];
    let mut shards = SmallVec::<[MutexGuard<'_, Shard>; 4]>::new();
    for group in by_shard() {
        let mut shard = group[0].0.lock(now);
        for &(entry, index) in group {
            results[index] = entry.read(&mut shard, now, |record, time| record.check(&charges[index], time));
        }
        shards.push(shard);
    }

    let passes = terms.passes(charges, &results);
    let mut added_keys = SmallVec::<[&Charge<'_>; 4]>::new();
    for (group, mut shard) in by_shard().zip(shards) {
        for &(entry, index) in group {
            let keys_before = shard.records.len();
            apply(entry, &mut shard, &charges[index], results[index], passes, counted, now);
            if shard.records.len() > keys_before {
                added_keys.push(&charges[index]);
            }
            // The caller counts a hold from its own time, which may be behind the shard's.
            if results[index].status == CheckStatus::Held {
                results[index].wait = results[index].wait + (shard.time(now) - (now + shard.step));
            }
        }
    }

    // Evicting takes locks of its own, so it comes last.
    for charge in added_keys {
        charge.handle.table.make_room(charge.key, now);
    }
    results
}

fn apply(
    entry: KeyEntry<'_>,
    shard: &mut Shard,
    charge: &Charge<'_>,
    result: CheckResult,
    passes: bool,
    counted: Counted,
    now: Timestamp,
) {
    let is_taken = passes && charge.is_taken(result.status);
    if is_taken || entry.read(shard, now, |record, time| record.is_changed_otherwise(charge, result.status, time)) {
        entry.change(shard, counted, now, |record, time| record.apply(charge, result, passes, time));
    }
}
