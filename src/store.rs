//! Where counts and bans live, and what makes a decision across several rules atomic.
//!
//! Every rule has a [`Table`] in memory. With the memory back end the tables are the state, and a
//! [`StateFile`] carries them over a restart. With the Redis back end they are a copy of what this
//! node last saw, which answers floods and carries the node through an outage.

mod backend;
mod bans;
mod charge;
mod clock;
mod eviction;
mod handle;
mod late_counts;
mod memory;
mod record;
#[cfg(feature = "redis")]
mod redis;
mod snapshot;
mod state_file;
mod state_lock;
mod table;
#[cfg(test)]
mod tests;

use std::{io, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

pub use backend::{Health, StoreError};
pub use charge::{Adjustment, Charge, CheckResult, CheckResults, CheckStatus, Mode, Terms};
pub use clock::Clock;
pub use handle::TableHandle;
pub use record::Balance;
#[cfg(any(test, fuzzing))]
pub use snapshot::{Purpose, restore, save};
pub use state_file::{HandedOver, StateError, StateFile};
pub use state_lock::StateLock;
pub use table::Table;

use self::{backend::Backend, bans::Bans, memory::Memory};
use crate::{
    algorithm::{Span, Timestamp},
    config::RedisConfig,
    request::Key,
};

/// Every `now` that its methods take is on this node's [`Clock`].
pub struct Store {
    backend: Box<dyn Backend>,
    tables: Mutex<Vec<Arc<Table>>>,
    bans: Arc<Bans>,
    /// How saving to the state file has gone.
    saves: Mutex<Health>,
}

impl Store {
    /// A store that touches nothing outside the process.
    pub fn in_memory() -> Self {
        let bans = Arc::<Bans>::default();
        Self::new(Memory::new(bans.clone()), bans)
    }

    /// A store on Redis. It waits briefly for a first connection, and starts without one if it must.
    #[cfg(feature = "redis")]
    pub fn on_redis(config: &RedisConfig, clock: Clock) -> io::Result<Self> {
        let bans = Arc::<Bans>::default();
        Ok(Self::new(redis::Redis::start(config, clock, bans.clone())?, bans))
    }

    fn new(backend: impl Backend + 'static, bans: Arc<Bans>) -> Self {
        let saves = Mutex::new(Health { up: true, errors: 0 });
        Self { backend: Box::new(backend), tables: Mutex::default(), bans, saves }
    }

    /// Makes these the tables that are swept and saved.
    pub fn set_tables(&self, tables: Vec<Arc<Table>>) {
        *self.tables.lock() = tables;
    }

    fn tables(&self) -> Vec<Arc<Table>> {
        self.tables.lock().clone()
    }

    /// Checks all `charges` at one instant, and applies all of them or none.
    pub fn decide<'a>(
        &'a self,
        charges: &'a [Charge<'a>],
        terms: Terms,
        now: Timestamp,
    ) -> impl Future<Output = Result<CheckResults, StoreError>> {
        self.backend.decide(charges, terms, now)
    }

    /// Changes what a key has spent, and drops `guard` once that is done.
    ///
    /// If that is not at once, it goes on in the background, whether or not the handle is awaited.
    pub fn adjust(
        &self,
        handle: &TableHandle,
        key: Key,
        adjustment: Adjustment,
        now: Timestamp,
        guard: impl Send + 'static,
    ) -> Option<JoinHandle<()>> {
        self.backend.adjust(handle, key, adjustment, now, Box::new(guard))
    }

    /// What this node last knew of a key.
    pub fn balance(&self, handle: &TableHandle, key: Key, now: Timestamp) -> Balance {
        handle.balance(key, self.backend.time(now))
    }

    /// What the back end knows of a key. `handle` gives the numbers if it knows nothing.
    pub async fn inspect(&self, handle: &TableHandle, key: Key, now: Timestamp) -> Result<Balance, StoreError> {
        self.backend.refresh(handle, key, now).await?;
        Ok(self.balance(handle, key, now))
    }

    /// Forgets a key's counts and ban. True if there was anything to forget.
    pub async fn reset(&self, table: &Table, key: Key) -> Result<bool, StoreError> {
        self.backend.remove(table, key).await
    }

    /// Bans a network for `span`, in place of any ban that it has.
    pub async fn ban(&self, network: IpNet, span: Span, now: Timestamp) -> Result<(), StoreError> {
        let bans = self.bans(now);
        if bans.len() >= bans::MAX_BANS && !bans.iter().any(|&(banned, _)| banned == network) {
            return Err(StoreError::TooManyBans);
        }
        self.backend.set_ban(network, Some(span), now).await
    }

    /// Lifts a network's ban. True if it had one.
    pub async fn unban(&self, network: IpNet, now: Timestamp) -> Result<bool, StoreError> {
        let was_banned = self.bans(now).iter().any(|&(banned, _)| banned == network);
        self.backend.set_ban(network, None, now).await?;
        Ok(was_banned)
    }

    /// How much longer an operator's ban on the address lasts.
    pub fn ban_on(&self, address: IpAddr, now: Timestamp) -> Option<Span> {
        self.bans.end_for(address)?.remaining(self.backend.time(now))
    }

    /// Operators' bans, and how much longer each lasts.
    pub fn bans(&self, now: Timestamp) -> Vec<(IpNet, Span)> {
        self.bans.list(self.backend.time(now))
    }

    /// Forgets the keys that are as good as fresh, in one `parts`-th of each table.
    pub fn sweep(&self, parts: usize, now: Timestamp) {
        for table in self.tables() {
            table.sweep(parts, self.backend.time(now));
        }
    }

    /// Restates what keys have spent in their rules' current numbers.
    pub fn migrate_records(&self, now: Timestamp) {
        for table in self.tables() {
            table.migrate_records(self.backend.time(now));
        }
    }

    /// The back end's state in a word, as the admin API gives it.
    pub fn status(&self) -> &'static str {
        self.backend.status()
    }

    /// The health of the back end and of the state file together.
    pub fn health(&self) -> Health {
        let backend = self.backend.health();
        let saves = *self.saves.lock();
        Health { up: backend.up && saves.up, errors: backend.errors + saves.errors }
    }
}
