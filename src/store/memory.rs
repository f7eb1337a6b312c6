//! The back end for one node, in which the tables themselves are the state.

use std::sync::Arc;

use ipnet::IpNet;
use smallvec::{SmallVec, smallvec};
use tokio::task::JoinHandle;

use super::{
    Adjustment, Charge, CheckResult, CheckResults, Health, Table, TableHandle, Terms,
    backend::{Backend, BackendFuture, ready},
    bans::Bans,
    handle::LockedKey,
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

    fn decide<'a>(
        &'a self,
        charges: &'a [Charge<'a>],
        terms: Terms,
        now: Timestamp,
    ) -> BackendFuture<'a, CheckResults> {
        ready(decide(charges, terms, now))
    }

    fn adjust(
        &self,
        handle: &TableHandle,
        key: Key,
        adjustment: Adjustment,
        now: Timestamp,
        guard: Box<dyn Send>,
    ) -> Option<JoinHandle<()>> {
        handle.adjust(key, adjustment, now);
        drop(guard);
        None
    }

    fn refresh<'a>(&'a self, _: &'a TableHandle, _: Key, _: Timestamp) -> BackendFuture<'a, ()> {
        ready(())
    }

    fn remove<'a>(&'a self, table: &'a Table, key: Key) -> BackendFuture<'a, bool> {
        ready(table.remove(key))
    }

    fn set_ban(&self, network: IpNet, span: Option<Span>, now: Timestamp) -> BackendFuture<'_, ()> {
        self.bans.set(network, span.map(|span| now + span), now);
        ready(())
    }

    fn health(&self) -> Health {
        Health { up: true, errors: 0 }
    }

    fn status(&self) -> &'static str {
        "memory"
    }
}

/// Locks every key, checks all, then writes all. Each charge is on a different table.
pub(super) fn decide(charges: &[Charge<'_>], terms: Terms, now: Timestamp) -> CheckResults {
    // Tables are locked in the order of their addresses. The order of rules would not do: a reload
    // can reverse it while requests under the old order are still being decided.
    let mut order: SmallVec<[usize; 4]> = (0..charges.len()).collect();
    order.sort_unstable_by_key(|&index| Arc::as_ptr(&charges[index].handle.table));

    let mut results: CheckResults = smallvec![CheckResult::PASS; charges.len()];
    let mut locks = SmallVec::<[LockedKey<'_>; 4]>::new();
    for &index in &order {
        let charge = &charges[index];
        let locked = charge.handle.lock(charge.key, now);
        results[index] = locked.read(|record| record.check(charge, now));
        locks.push(locked);
    }

    let passes = terms.passes(charges, &results);
    let mut added_keys = SmallVec::<[&Charge<'_>; 4]>::new();
    for (&index, locked) in order.iter().zip(locks) {
        let charge = &charges[index];
        let added = locked.write(|record| record.apply(charge, results[index], passes, now));
        if added {
            added_keys.push(charge);
        }
    }

    // Evicting takes locks of its own, so it comes last.
    for charge in added_keys {
        charge.handle.table.make_room(charge.key, now);
    }
    results
}
