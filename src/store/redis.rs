//! The back end for several nodes, which share counts and bans through Redis.
//!
//! All that talks to Redis runs on one thread of its own. So a call goes on when its request is
//! dropped, and calls about one key reach Redis in the order in which they were made.
//!
//! What Redis cannot be asked about is counted in this node's tables, which note it as a change. The
//! next call about that key carries the change along, and [`catch_up`] sends those that are left.

mod bans;
mod call;
mod catch_up;
mod connection;
mod decision;
mod layout;
mod monitor;
mod new_keys;
mod server;
mod session;
mod sets;
#[cfg(test)]
mod tests;
mod thread;
mod topology;

use std::{
    io,
    sync::{Arc, mpsc},
    time::Duration,
};

use futures_util::future::Either;
use ipnet::IpNet;
use tokio::{sync::oneshot, task::JoinHandle};

use self::{
    call::OwnedCharge,
    connection::TIMEOUT,
    decision::{Cached, Request},
    layout::Operation,
    monitor::Monitor,
    session::Session,
    sets::SetSync,
    thread::RedisThread,
};
use super::{
    Adjustment, Charge, CheckResults, Clock, Health, Sets, StoreError, Table, TableHandle, Tables, Terms, Undo,
    backend::{Backend, BackendFuture, ready},
    bans::Bans,
    handle::Counted,
    secret::Secret,
};
use crate::{
    algorithm::{Span, Timestamp},
    config::RedisConfig,
    request::Key,
};

/// How long a process that is ending waits for its last calls.
const FINISH_WITHIN: Duration = Duration::from_secs(2);

pub(super) struct Redis {
    session: Arc<Session>,
    set_sync: Arc<SetSync>,
    thread: RedisThread,
}

/// A decision on its way to its request. If that has gone, dropping this undoes the charges.
struct Delivery {
    result: Option<Result<CheckResults, StoreError>>,
    undo: Option<Undo>,
}

impl Redis {
    /// Waits briefly for a first connection, and starts without one if it must.
    pub fn start(
        config: &RedisConfig,
        clock: Clock,
        tables: Tables,
        bans: Arc<Bans>,
        sets: Sets,
        secret: Arc<Secret>,
    ) -> io::Result<Self> {
        let session = Arc::new(Session::new(config.clone(), layout::DECIDE_SCRIPT, clock, tables, bans));
        let thread = RedisThread::start()?;
        let (probed, first_probe) = mpsc::sync_channel(1);
        thread.spawn_unawaited(Monitor::new(session.clone()).run(probed));
        thread.spawn_unawaited(catch_up::run(session.clone()));
        let set_sync = Arc::new(SetSync::new(session.clone(), sets, secret));
        thread.spawn_unawaited(set_sync.clone().run());
        let _ = first_probe.recv_timeout(2 * TIMEOUT);
        Ok(Self { session, set_sync, thread })
    }

    /// Runs `work` on Redis's thread, and gives its result.
    fn ask<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, StoreError>> + Send + 'static,
    ) -> BackendFuture<'static, T> {
        let task = self.thread.spawn(work);
        Either::Right(Box::pin(async { task.await.unwrap_or(Err(StoreError::Unavailable)) }))
    }
}

impl Backend for Redis {
    fn time(&self, now: Timestamp) -> Timestamp {
        self.session.redis_time(now)
    }

    fn has_own_clock(&self) -> bool {
        true
    }

    fn decide(
        &self,
        charges: &[Charge<'_>],
        terms: Terms,
        now: Timestamp,
        undo: &dyn Fn() -> Undo,
    ) -> BackendFuture<'static, CheckResults> {
        if charges.is_empty() {
            return ready(CheckResults::new());
        }
        let is_refresh = match decision::from_cache(&self.session, charges, terms, now) {
            Cached::Stopped(results) => return ready(results),
            Cached::Stale => true,
            Cached::Unknown => false,
        };
        if self.session.servers.load().are_all_down() {
            let result = decision::on_error(&self.session, charges, terms, Counted::OnlyHere, now);
            return Either::Left(std::future::ready(result));
        }

        let session = self.session.clone();
        let charges: Vec<_> = charges.iter().map(OwnedCharge::from).collect();
        let undo = undo();
        let (mut sender, receiver) = oneshot::channel();
        self.thread.spawn(async move {
            let charges: Vec<_> = charges.iter().map(OwnedCharge::as_charge).collect();
            let request = Request { session: &session, charges: &charges, terms, now, is_refresh };
            let Some(result) = request.decide(&mut sender).await else { return };
            let is_charged = result.as_ref().is_ok_and(|decided| decided.is_charged);
            let result = Some(result.map(|decided| decided.results));
            let _ = sender.send(Delivery { result, undo: is_charged.then_some(undo) });
        });
        Either::Right(Box::pin(async {
            receiver.await.ok().and_then(|mut delivery| delivery.result.take()).unwrap_or(Err(StoreError::Unavailable))
        }))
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
        Some(self.thread.spawn(async move {
            decision::adjust(&session, &handle, key, adjustment, now).await;
            drop(guard);
        }))
    }

    fn refresh<'a>(&'a self, handle: &'a TableHandle, key: Key, now: Timestamp) -> BackendFuture<'a, ()> {
        let session = self.session.clone();
        let handle = handle.clone();
        self.ask(async move {
            call::run(&session, Operation::Read, &handle, key, 0, now).await?;
            Ok(())
        })
    }

    fn remove<'a>(&'a self, table: &'a Table, key: Key) -> BackendFuture<'a, bool> {
        let was_here = table.remove(key);
        let session = self.session.clone();
        let name = layout::key_name(&session.config.prefix, table, key);
        self.ask(async move {
            let server = session.server_of(key)?;
            let deleted: bool = session.in_background(&server, redis::cmd("DEL").arg(name)).await?;
            Ok(deleted || was_here)
        })
    }

    fn set_ban(&self, network: IpNet, span: Option<Span>, _: Timestamp) -> BackendFuture<'_, ()> {
        let session = self.session.clone();
        // A ban is lifted by setting one that ends at once.
        self.ask(async move { bans::sync(&session, Some((network, span.unwrap_or_default()))).await })
    }

    fn on_migration(&self, table: &Arc<Table>) {
        self.thread.spawn_unawaited(catch_up::restate(self.session.clone(), table.clone()));
    }

    fn sync_sets_and_secret(&self) {
        let set_sync = self.set_sync.clone();
        let (synced, done) = mpsc::sync_channel(1);
        self.thread.spawn_unawaited(async move {
            set_sync.sync_all().await;
            let _ = synced.send(());
        });
        let _ = done.recv_timeout(TIMEOUT);
    }

    fn finish(&self) {
        let session = self.session.clone();
        let set_sync = self.set_sync.clone();
        self.thread.spawn(async move { set_sync.sync_all().await });
        self.thread.wait_until_idle(FINISH_WITHIN);
        self.thread.spawn(async move { catch_up::send_changes(&session).await });
        self.thread.wait_until_idle(FINISH_WITHIN);
    }

    fn health(&self) -> Health {
        self.session.health()
    }

    fn status(&self) -> &'static str {
        if self.health().up { "redis" } else { "redis-down" }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if let (Some(Ok(results)), Some(undo)) = (self.result.take(), self.undo.take()) {
            undo(&results);
        }
    }
}
