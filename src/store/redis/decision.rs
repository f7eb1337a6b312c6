//! Deciding a request's charges: from what Redis said a moment ago, in Redis, or in this node's tables.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::{SmallVec, smallvec};
use tokio::sync::oneshot;

use super::{
    call::{self, REFUSAL_CACHE_TTL},
    layout::Operation,
    session::{Failure, Session},
};
use crate::{
    algorithm::{Span, Timestamp},
    config::OnError,
    request::Key,
    store::{
        Adjustment, Charge, CheckResult, CheckResults, CheckStatus, StoreError, TableHandle, Terms, handle::Counted,
        memory, shard::Presence,
    },
};

/// What this node's copies say of a request.
pub enum Cached {
    /// It is stopped anyway, or Redis refused one of its keys a moment ago. Other nodes can only have spent more since.
    Stopped(CheckResults),
    /// That refusal is too old. This request is to ask again, and meanwhile it holds for all others.
    Stale,
    Unknown,
}

pub struct Request<'a> {
    pub session: &'a Session,
    pub charges: &'a [Charge<'a>],
    pub terms: Terms,
    pub now: Timestamp,
    /// It found [`Cached::Stale`].
    pub is_refresh: bool,
}

pub struct Decided {
    pub results: CheckResults,
    /// It passed, and each charge is in Redis or in a table.
    pub is_charged: bool,
}

/// Some of a request's charges, as one step has decided them.
struct Step {
    results: CheckResults,
    /// False if `on_error` let them pass.
    is_counted: bool,
}

/// Why a request's decision was broken off.
enum Broken {
    ClientLeft,
    Store(StoreError),
}

pub fn from_cache(session: &Session, charges: &[Charge<'_>], terms: Terms, now: Timestamp) -> Cached {
    let redis_now = session.redis_time(now);
    let mut is_stopped = !terms.may_pass;
    let mut stale = SmallVec::<[&Charge<'_>; 2]>::new();
    let mut results = CheckResults::new();
    for charge in charges {
        // Only Redis can start a ban, so the copy is checked as if the rule had none.
        let without_ban = Charge { ban_for: None, ..*charge };
        let (result, cached_until) = charge.handle.with_key(charge.key, redis_now, |entry, shard| {
            entry.read(shard, redis_now, |record, time| (record.check(&without_ban, time), record.cached_until))
        });
        if result.status.is_refusal() && !charge.starts_ban(result.status) && !charge.dry_run {
            match cached_until {
                Some(until) if until > redis_now => is_stopped = true,
                Some(_) => stale.push(charge),
                None => {}
            }
        }
        results.push(CheckResult::new(result.status, result.wait));
    }
    if is_stopped {
        return Cached::Stopped(results);
    }
    let mut cached = Cached::Unknown;
    for charge in stale.into_iter().filter(|charge| session.server_of(charge.key).is_ok()) {
        cached = Cached::Stale;
        charge.handle.with_key(charge.key, redis_now, |entry, shard| {
            entry.write(shard, redis_now, |record, _| {
                record.cached_until = record.cached_until.map(|_| redis_now + REFUSAL_CACHE_TTL);
            });
        });
    }
    cached
}

/// Does as `on_error` says.
pub fn on_error(
    session: &Session,
    charges: &[Charge<'_>],
    terms: Terms,
    counted: Counted,
    now: Timestamp,
) -> Result<CheckResults, StoreError> {
    match session.config.on_error {
        OnError::Local => {
            let results = memory::decide(charges, terms, counted, session.redis_time(now));
            offer_changes(session, charges.iter().map(|charge| charge.key));
            Ok(results)
        }
        OnError::Allow => Ok(smallvec![CheckResult::PASS; charges.len()]),
        OnError::Refuse => Err(StoreError::Unavailable),
    }
}

/// The end of an outage has changes sent. Those that are made outside one must ask for that.
fn offer_changes(session: &Session, mut keys: impl Iterator<Item = Key>) {
    if keys.any(|key| session.server_of(key).is_ok()) {
        session.has_changes.notify_one();
    }
}

impl Request<'_> {
    /// `None` if the client left before it was decided, which `reply` shows. Nothing is then charged.
    pub async fn decide<T>(&self, reply: &mut oneshot::Sender<T>) -> Option<Result<Decided, StoreError>> {
        let mut taken = Vec::new();
        let result = self.decide_in_steps(reply, &mut taken).await;
        if !result.as_ref().is_ok_and(|decided| decided.is_charged) {
            for Charge { handle, key, cost, .. } in taken {
                adjust(self.session, handle, key, Adjustment::Refund { cost, charged: self.now }, self.now).await;
            }
        }
        match result {
            Ok(decided) => Some(Ok(decided)),
            Err(Broken::Store(error)) => Some(Err(error)),
            Err(Broken::ClientLeft) => None,
        }
    }

    /// On one Redis there is usually one step. On a cluster a script reaches one shard, so each key has its own.
    ///
    /// Keys that clients share come last: a flooder's own rule then refuses it before a shared budget is
    /// touched. `taken` gets the charges that are to be refunded if a later step stops the request.
    async fn decide_in_steps<'a, T>(
        &'a self,
        reply: &mut oneshot::Sender<T>,
        taken: &mut Vec<Charge<'a>>,
    ) -> Result<Decided, Broken> {
        let Self { session, charges, mut terms, now, .. } = *self;
        let mut withheld = SmallVec::<[bool; 4]>::new();
        for charge in charges {
            withheld.push(is_withheld(session, charge.handle, charge.key, now).await);
        }
        let mut order: SmallVec<[usize; 4]> = (0..charges.len()).collect();
        order.sort_by_key(|&index| (!withheld[index], charges[index].shared_key, charges[index].key));

        let mut results: CheckResults = smallvec![CheckResult::PASS; charges.len()];
        let mut is_counted = true;
        let mut rest = &order[..];
        while let Some(&first) = rest.first() {
            let is_by_key = !withheld[first] && session.is_sharded.load(Relaxed);
            let goes_along = |&&index: &&usize| {
                withheld[index] == withheld[first] && (!is_by_key || charges[index].key == charges[first].key)
            };
            let (indices, after) = rest.split_at(rest.iter().take_while(goes_along).count());
            let group: SmallVec<[Charge<'_>; 2]> = indices.iter().map(|&index| charges[index]).collect();
            let step = if withheld[first] {
                Step {
                    results: memory::decide(&group, terms, Counted::Withheld, session.redis_time(now)),
                    is_counted: true,
                }
            } else {
                match self.decide_in_redis(&group, terms, reply).await? {
                    Ok(results) => Step { results, is_counted: true },
                    Err(Failure::CrossSlot) if !is_by_key => continue,
                    Err(failure) => Step {
                        results: on_error(session, &group, terms, failure.counted(), now).map_err(Broken::Store)?,
                        is_counted: session.config.on_error == OnError::Local,
                    },
                }
            };
            terms.may_pass = terms.passes(&group, &step.results);
            is_counted &= step.is_counted;
            for (&index, result) in indices.iter().zip(step.results) {
                results[index] = result;
                if terms.may_pass && step.is_counted && !after.is_empty() && charges[index].is_taken(result.status) {
                    taken.push(charges[index]);
                }
            }
            rest = after;
        }
        if terms.may_pass {
            taken.clear();
        }
        Ok(Decided { results, is_charged: terms.may_pass && is_counted })
    }

    async fn decide_in_redis<T>(
        &self,
        group: &[Charge<'_>],
        terms: Terms,
        reply: &mut oneshot::Sender<T>,
    ) -> Result<Result<CheckResults, Failure>, Broken> {
        let Self { session, now, .. } = *self;
        let Ok(server) = session.server_of(group[0].key) else { return Ok(Err(Failure::NotRun)) };
        let must_queue = server.turns.available_permits() == 0;
        let _turn = tokio::select! {
            biased;
            () = reply.closed() => return Err(Broken::ClientLeft),
            turn = server.turns.acquire() => turn,
        };
        let mut queued = Span::ZERO;
        if must_queue {
            queued = session.clock.now() - now;
            // In a flood, those ahead of it have brought the answer.
            if terms.may_pass
                && !self.is_refresh
                && let Cached::Stopped(results) = from_cache(session, group, terms, now + queued)
            {
                return Ok(Ok(results));
            }
        }
        let mut results = call::run_in_turn(session, &server, Operation::Decide(terms), group, now + queued).await;
        // The caller counts a hold from its own time.
        for result in results.iter_mut().flatten().filter(|result| result.status == CheckStatus::Held) {
            result.wait = result.wait + queued;
        }
        Ok(results)
    }
}

/// Changes what a key has spent in Redis or, failing that, in its table.
pub async fn adjust(session: &Session, handle: &TableHandle, key: Key, adjustment: Adjustment, now: Timestamp) {
    let (operation, cost, in_table) = match adjustment {
        Adjustment::Settle { cost } => (Operation::Settle, cost, adjustment),
        Adjustment::Refund { cost, charged } => (
            Operation::Refund { age: now - charged },
            cost,
            Adjustment::Refund { cost, charged: session.redis_time(charged) },
        ),
    };
    if is_withheld(session, handle, key, now).await {
        handle.adjust(key, in_table, Counted::Withheld, session.redis_time(now));
    } else if let Err(failure) = call::run(session, operation, handle, key, cost, now).await {
        handle.adjust(key, in_table, failure.counted(), session.redis_time(now));
        offer_changes(session, [key].into_iter());
    }
}

/// Whether a key is to be counted in this node's table, because Redis does not have it and is to get no more.
async fn is_withheld(session: &Session, handle: &TableHandle, key: Key, now: Timestamp) -> bool {
    let redis_now = session.redis_time(now);
    // `None` if this node knows nothing of the key.
    let presence = || {
        handle.with_key(key, redis_now, |entry, shard| match shard.change(entry.hash, key) {
            Some(change) => Some(change.presence),
            None => entry.read(shard, redis_now, |record, time| {
                (!record.is_fresh(&handle.meter, time)).then_some(Presence::Known)
            }),
        })
    };
    match presence() {
        Some(Presence::Known) => false,
        _ if session.new_keys.has_room(&handle.table, now) => false,
        Some(Presence::New | Presence::Withheld) => true,
        // Another node may have made it, or this one before it was evicted here.
        None => {
            let read = call::run(session, Operation::Read, handle, key, 0, now).await;
            read.is_ok() && presence() != Some(Presence::Known)
        }
    }
}
