//! The back end for several nodes, which share counts and bans through Redis.

mod clock;
mod connection;
mod layout;
mod session;
#[cfg(test)]
mod tests;

use std::{io, sync::Arc};

use futures_util::future::Either;
use ipnet::IpNet;
use smallvec::smallvec;
use tokio::task::JoinHandle;

use self::{
    layout::Operation,
    session::{Session, SessionThread},
};
use super::{
    Adjustment, Charge, CheckResult, CheckResults, CheckStatus, Clock, Health, Mode, StoreError, Table, TableHandle,
    Terms,
    backend::{Backend, BackendFuture, ready},
    bans::Bans,
    memory,
};
use crate::{
    algorithm::{SECOND, Span, Timestamp},
    config::{OnError, RedisConfig, Topology},
    request::Key,
};

/// How long a node answers a refused key from memory, and so how late it can learn of a reset.
const REFUSAL_CACHE_TTL: Span = SECOND;

pub(super) struct Redis {
    session: Arc<Session>,
    thread: SessionThread,
}

impl Redis {
    /// Waits briefly for a first connection, and starts without one if it must.
    pub fn start(config: &RedisConfig, clock: Clock, bans: Arc<Bans>) -> io::Result<Self> {
        let session = Arc::new(Session::new(config.clone(), layout::DECIDE_SCRIPT, clock, bans));
        let thread = SessionThread::start()?;
        session.keep_connected(&thread);
        Ok(Self { session, thread })
    }

    /// Asks Redis, and does as `on_error` says if that fails.
    async fn decide_in_redis(
        &self,
        charges: &[Charge<'_>],
        terms: Terms,
        now: Timestamp,
    ) -> Result<CheckResults, StoreError> {
        let results = match self.session.config.topology {
            Topology::Cluster => decide_key_by_key(&self.session, charges, terms, now).await,
            _ => run(&self.session, Operation::Decide(terms), charges, now).await,
        };
        results.or_else(|error| match self.session.config.on_error {
            OnError::Local => Ok(memory::decide(charges, terms, self.time(now))),
            OnError::Allow => Ok(smallvec![CheckResult::PASS; charges.len()]),
            OnError::Refuse => Err(error),
        })
    }
}

impl Backend for Redis {
    fn time(&self, now: Timestamp) -> Timestamp {
        self.session.redis_clock.at(now)
    }

    fn decide<'a>(
        &'a self,
        charges: &'a [Charge<'a>],
        terms: Terms,
        now: Timestamp,
    ) -> BackendFuture<'a, CheckResults> {
        if charges.is_empty() {
            return ready(CheckResults::new());
        }
        match cached_refusal(charges, terms, self.time(now)) {
            Some(results) => ready(results),
            None => later(self.decide_in_redis(charges, terms, now)),
        }
    }

    fn adjust(
        &self,
        handle: &TableHandle,
        key: Key,
        adjustment: Adjustment,
        now: Timestamp,
        guard: Box<dyn Send>,
    ) -> Option<JoinHandle<()>> {
        let session = self.session.clone();
        let handle = handle.clone();
        let (operation, cost) = match adjustment {
            Adjustment::Settle { cost } => (Operation::Settle, cost),
            Adjustment::Refund { cost, charged } => (Operation::Refund { age: now - charged }, cost),
        };
        Some(self.thread.spawn(async move {
            let result = run(&session, operation, &[plain_charge(&handle, key, cost)], now).await;
            // A cost must count somewhere. A refund that is lost errs on the strict side.
            if result.is_err() && matches!(adjustment, Adjustment::Settle { .. }) {
                handle.adjust(key, adjustment, session.redis_clock.at(now));
            }
            drop(guard);
        }))
    }

    fn refresh<'a>(&'a self, handle: &'a TableHandle, key: Key, now: Timestamp) -> BackendFuture<'a, ()> {
        later(async move {
            run(&self.session, Operation::Read, &[plain_charge(handle, key, 0)], now).await?;
            Ok(())
        })
    }

    fn remove<'a>(&'a self, table: &'a Table, key: Key) -> BackendFuture<'a, bool> {
        table.remove(key);
        later(self.session.delete(layout::key_name(&self.session.config.prefix, table, key)))
    }

    fn set_ban(&self, network: IpNet, span: Option<Span>, _: Timestamp) -> BackendFuture<'_, ()> {
        later(self.session.set_ban(network, span))
    }

    fn health(&self) -> Health {
        self.session.health()
    }

    fn status(&self) -> &'static str {
        if self.health().up { "redis" } else { "redis-down" }
    }
}

fn later<'a, T>(future: impl Future<Output = Result<T, StoreError>> + Send + 'a) -> BackendFuture<'a, T> {
    Either::Right(Box::pin(future))
}

/// A charge for an operation that decides nothing.
fn plain_charge(handle: &TableHandle, key: Key, cost: u64) -> Charge<'_> {
    Charge { handle, key, cost, mode: Mode::Prepaid, ban_for: None, dry_run: false, shared_key: false }
}

/// The results, if the request is stopped anyway, or what Redis said a moment ago is enough to stop it.
///
/// Other nodes can only have spent more since, so Redis would refuse it too.
fn cached_refusal(charges: &[Charge<'_>], terms: Terms, redis_now: Timestamp) -> Option<CheckResults> {
    let mut stopped = !terms.may_pass;
    let mut results = CheckResults::new();
    for charge in charges {
        // Only Redis can start a ban, so the copy is checked as if the rule had none.
        let without_ban = Charge { ban_for: None, ..*charge };
        let (result, is_cached) = charge.handle.lock(charge.key, redis_now).read(|record| {
            (record.check(&without_ban, redis_now), record.cached_until.is_some_and(|until| until > redis_now))
        });
        let starts_ban = result.status == CheckStatus::Exhausted && charge.ban_for.is_some();
        if is_cached && result.status.is_refusal() && !starts_ban && !charge.dry_run {
            stopped = true;
        }
        results.push(CheckResult::new(result.status, result.wait));
    }
    stopped.then_some(results)
}

/// Decides on a cluster, where a script reaches one shard, so each key has its own.
///
/// Keys that clients share come last: a flooder's own rule then refuses it before a shared budget
/// is touched. If a later key stops the request, the earlier ones are refunded.
async fn decide_key_by_key(
    session: &Session,
    charges: &[Charge<'_>],
    mut terms: Terms,
    now: Timestamp,
) -> Result<CheckResults, StoreError> {
    let mut order: Vec<usize> = (0..charges.len()).collect();
    order.sort_by_key(|&index| (charges[index].shared_key, charges[index].key));
    let mut results: CheckResults = smallvec![CheckResult::PASS; charges.len()];
    let mut taken = Vec::new();
    for indices in order.chunk_by(|&a, &b| charges[a].key == charges[b].key) {
        let group: Vec<_> = indices.iter().map(|&index| charges[index]).collect();
        let group_results = match run(session, Operation::Decide(terms), &group, now).await {
            Ok(group_results) => group_results,
            Err(error) => {
                refund(session, &taken, now).await;
                return Err(error);
            }
        };
        terms.may_pass = terms.passes(&group, &group_results);
        for (&index, result) in indices.iter().zip(group_results) {
            results[index] = result;
            if terms.may_pass && charges[index].is_taken(result.status) {
                taken.push(charges[index]);
            }
        }
    }
    if !terms.may_pass {
        refund(session, &taken, now).await;
    }
    Ok(results)
}

/// Takes back charges that were made a moment ago, and are sorted by key.
async fn refund(session: &Session, charges: &[Charge<'_>], now: Timestamp) {
    for group in charges.chunk_by(|a, b| a.key == b.key) {
        // A refund that is lost errs on the strict side.
        let _ = run(session, Operation::Refund { age: Span::ZERO }, group, now).await;
    }
}

/// Runs the script, and copies the state that it leaves into the tables.
async fn run(
    session: &Session,
    operation: Operation,
    charges: &[Charge<'_>],
    now: Timestamp,
) -> Result<CheckResults, StoreError> {
    let reply = session.run_script(operation, charges).await?;
    let (redis_now, states) = layout::read_reply(&reply, charges).ok_or(StoreError::Unavailable)?;
    session.redis_clock.observe(redis_now, now);
    let mut results = CheckResults::new();
    for (charge, state) in charges.iter().zip(states) {
        let mut result = state.result;
        let refused = result.status.is_refusal();
        charge.handle.update(charge.key, redis_now, |record| {
            result.first_refusal = refused && !record.refused;
            record.update_refused(result.status, &charge.handle.meter, redis_now);
            record.usage = state.usage;
            record.banned_until = state.banned_until;
            record.cached_until = refused.then(|| redis_now + REFUSAL_CACHE_TTL);
        });
        results.push(result);
    }
    Ok(results)
}
