//! What a store needs from the place where its counts really are.

use std::{future::Ready, sync::Arc};

use futures_util::future::{BoxFuture, Either};
use ipnet::IpNet;
use tokio::task::JoinHandle;

use super::{Adjustment, Charge, CheckResults, Table, TableHandle, Terms, Undo, bans::MAX_BANS};
use crate::{
    algorithm::{Span, Timestamp},
    request::Key,
};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum StoreError {
    #[error("Redis is not answering")]
    Unavailable,
    #[error("there are {MAX_BANS} bans already: use a `deny` rule with a `file:` list")]
    TooManyBans,
}

#[derive(Clone, Copy)]
pub struct Health {
    pub up: bool,
    /// Commands or saves that have failed.
    pub errors: u64,
}

/// A result that takes an allocation only if it has to be waited for.
pub(super) type BackendFuture<'a, T> = Either<Ready<Result<T, StoreError>>, BoxFuture<'a, Result<T, StoreError>>>;

pub(super) fn ready<'a, T>(value: T) -> BackendFuture<'a, T> {
    Either::Left(std::future::ready(Ok(value)))
}

/// A back end keeps the tables and the ban list up to date with all that it changes, so that they
/// can be read without asking it. Every `now` is on this node's clock.
pub(super) trait Backend: Send + Sync {
    /// `now` on the back end's own clock, which is the one that the tables and the ban list keep.
    fn time(&self, now: Timestamp) -> Timestamp;

    /// Whether that clock is another machine's, so that a step of this one's means nothing to the tables.
    fn has_own_clock(&self) -> bool;

    /// Checks all charges at one instant, and applies all or none. No two have the same table and key.
    ///
    /// If the result is not there at once, `undo` gives what is to be done if nobody is left to take it.
    fn decide(
        &self,
        charges: &[Charge<'_>],
        terms: Terms,
        now: Timestamp,
        undo: &dyn Fn() -> Undo,
    ) -> BackendFuture<'static, CheckResults>;

    /// Applies an adjustment and then drops `guard`, at once or in the task that it returns.
    fn adjust(
        &self,
        handle: &TableHandle,
        key: Key,
        adjustment: Adjustment,
        now: Timestamp,
        guard: Box<dyn Send>,
    ) -> Option<JoinHandle<()>>;

    /// Brings a key's record up to date with what other nodes have done.
    fn refresh<'a>(&'a self, handle: &'a TableHandle, key: Key, now: Timestamp) -> BackendFuture<'a, ()>;

    /// Forgets a key. True if it was known.
    fn remove<'a>(&'a self, table: &'a Table, key: Key) -> BackendFuture<'a, bool>;

    /// Bans a network for `span`, or lifts its ban.
    fn set_ban(&self, network: IpNet, span: Option<Span>, now: Timestamp) -> BackendFuture<'_, ()>;

    /// A table's records have been moved onto new numbers.
    fn on_migration(&self, table: &Arc<Table>);

    /// Waits briefly for the sets and the secret to be as other nodes have them. It also happens unasked.
    fn sync_sets_and_secret(&self);

    /// Waits briefly for all that it has been told to be stored.
    fn finish(&self);

    fn health(&self) -> Health;

    /// Its name and state, in the word that the admin API gives.
    fn status(&self) -> &'static str;
}
