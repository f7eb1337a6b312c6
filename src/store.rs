//! Where counts and bans live, and what makes a decision across several rules atomic.
//!
//! Every rule has a [`Table`] in memory. Without Redis the tables are the state, and a
//! [`StateFile`] carries them over a restart. With Redis they are a copy of what this node last
//! saw, which answers floods and carries the node through an outage.

mod bans;
mod clock;
mod eviction;
mod judge;
mod redis;
mod snapshot;
mod state_file;
mod table;
#[cfg(test)]
mod tests;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use ipnet::IpNet;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::task::JoinHandle;

pub use clock::Clock;
pub use judge::{Balance, Charge, Mode, Ruling, Standing, Terms};
#[cfg(any(test, fuzzing))]
pub use snapshot::{restore, save};
pub use state_file::{StateError, StateFile};
pub use table::{Gauge, Table};

use self::{bans::Bans, redis::Redis};
use crate::{
    algorithm::Micros,
    config::{OnError, RedisConfig},
    request::Key,
};

/// One for each charge of a decision, in the same order.
pub type Rulings = SmallVec<[Ruling; 4]>;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum StoreError {
    #[error("Redis is not answering")]
    Unavailable,
    #[error("there are {} bans already: use a `deny` rule with a `file:` list", bans::MAX_BANS)]
    TooManyBans,
}

#[derive(Default)]
pub struct Store {
    tables: Mutex<Vec<Arc<Table>>>,
    bans: Arc<Bans>,
    redis: Option<Redis>,
    /// The last save failed.
    unsaved: AtomicBool,
    failed_saves: AtomicU64,
}

impl Store {
    /// A store on Redis. It waits briefly for a first connection, and starts without one if it must.
    pub fn shared(config: &RedisConfig, clock: Clock) -> io::Result<Self> {
        let bans = Arc::<Bans>::default();
        Ok(Self { redis: Some(Redis::start(config, clock, bans.clone())?), bans, ..Self::default() })
    }

    /// Makes these the tables that are swept and saved.
    pub fn set_tables(&self, tables: Vec<Arc<Table>>) {
        *self.tables.lock() = tables;
    }

    fn tables(&self) -> Vec<Arc<Table>> {
        self.tables.lock().clone()
    }

    /// `now` on the clock that the tables keep: Redis's, if there is one.
    fn time(&self, now: Micros) -> Micros {
        self.redis.as_ref().map_or(now, |redis| redis.time(now))
    }

    /// Rules on all `charges` at one instant, and applies all of them or none.
    pub async fn decide(&self, charges: &[Charge<'_>], terms: Terms, now: Micros) -> Result<Rulings, StoreError> {
        if let Some(redis) = self.redis.as_ref().filter(|_| !charges.is_empty()) {
            // Boxed, so that a decision in memory does not carry the weight of this future.
            match (Box::pin(redis.decide(charges, terms, now)).await, redis.on_error()) {
                (Ok(rulings), _) => return Ok(rulings),
                (Err(_), OnError::Local) => {}
                (Err(_), OnError::Allow) => {
                    return Ok(charges.iter().map(|_| Ruling::PASS).collect());
                }
                (Err(error), OnError::Refuse) => return Err(error),
            }
        }
        Ok(table::decide(charges, terms, self.time(now)))
    }

    /// Charges `cost` for an answered request, and drops `reservation` once that is done.
    ///
    /// With Redis this finishes in the background, whether or not the handle is awaited.
    pub fn settle(
        &self,
        gauge: &Gauge,
        key: Key,
        cost: u64,
        now: Micros,
        reservation: impl Send + 'static,
    ) -> Option<JoinHandle<()>> {
        match &self.redis {
            Some(redis) => Some(redis.settle(gauge.clone(), key, cost, now, reservation)),
            None => {
                gauge.settle(key, cost, now);
                None
            }
        }
    }

    /// Takes back the charge made at `charged` for a request that never went.
    pub fn refund(&self, gauge: &Gauge, key: Key, cost: u64, charged: Micros, now: Micros) -> Option<JoinHandle<()>> {
        let Some(redis) = &self.redis else {
            gauge.update(key, now, |record| gauge.meter.refund(&mut record.usage, now, cost, charged));
            return None;
        };
        Some(redis.refund(gauge.clone(), key, cost, now.saturating_sub(charged), now))
    }

    /// What this node last knew of a key.
    pub fn balance(&self, gauge: &Gauge, key: Key, now: Micros) -> Balance {
        gauge.balance(key, self.time(now))
    }

    /// What the store itself knows of a key. `gauge` gives the numbers if it knows nothing.
    pub async fn inspect(&self, gauge: &Gauge, key: Key, now: Micros) -> Result<Balance, StoreError> {
        if let Some(redis) = &self.redis {
            redis.refresh(gauge, key, now).await?;
        }
        Ok(self.balance(gauge, key, now))
    }

    /// Forgets a key's counts and ban. True if there was anything to forget.
    pub async fn reset(&self, table: &Table, key: Key) -> Result<bool, StoreError> {
        let known_here = table.remove(key);
        match &self.redis {
            Some(redis) => redis.remove(table, key).await,
            None => Ok(known_here),
        }
    }

    /// Bans a network for `span`, or lifts its ban if that is zero. True if it was banned before.
    pub async fn ban(&self, network: IpNet, span: Micros, now: Micros) -> Result<bool, StoreError> {
        let now = self.time(now);
        let before = self.bans.list(now);
        let known = before.iter().any(|&(banned, _)| banned == network);
        if span > 0 && !known && before.len() >= bans::MAX_BANS {
            return Err(StoreError::TooManyBans);
        }
        match &self.redis {
            Some(redis) => redis.ban(network, span).await?,
            None => self.bans.set(network, now + span, now),
        }
        Ok(known)
    }

    /// How much longer an operator's ban on the address lasts.
    pub fn ban_on(&self, address: std::net::IpAddr, now: Micros) -> Option<Micros> {
        self.bans.remaining(address, self.time(now))
    }

    /// Operators' bans, and how much longer each lasts.
    pub fn bans(&self, now: Micros) -> Vec<(IpNet, Micros)> {
        self.bans.list(self.time(now))
    }

    /// Forgets the keys that are as good as fresh, in one `parts`-th of each table.
    pub fn sweep(&self, parts: usize, now: Micros) {
        self.tables().iter().for_each(|table| table.sweep(parts, self.time(now)));
    }

    /// Restates what keys have spent in their rules' current numbers.
    pub fn retune(&self, now: Micros) {
        self.tables().iter().for_each(|table| table.retune(self.time(now)));
    }

    pub fn is_shared(&self) -> bool {
        self.redis.is_some()
    }

    /// Whether Redis is in use, or else the last save worked, and how many commands or saves have failed.
    pub fn health(&self) -> (bool, u64) {
        self.redis
            .as_ref()
            .map_or_else(|| (!self.unsaved.load(Relaxed), self.failed_saves.load(Relaxed)), Redis::health)
    }
}
