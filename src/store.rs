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
mod expiring_set;
mod files;
mod format;
mod handle;
mod journal;
mod late_counts;
mod load;
mod memory;
mod record;
#[cfg(feature = "redis")]
mod redis;
mod save;
mod secret;
mod shard;
mod state_file;
mod state_lock;
mod table;
#[cfg(test)]
mod tests;

use std::{
    collections::HashSet,
    hash::BuildHasher,
    io,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use arc_swap::Guard;
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

#[cfg(any(test, fuzzing))]
pub use self::{load::restore_bytes, save::save_to_bytes};
pub use backend::{Health, StoreError};
pub use charge::{Adjustment, Charge, CheckResult, CheckResults, CheckStatus, Mode, Terms, Undo};
pub use clock::Clock;
pub use expiring_set::{ExpiringSet, Member, WhenFull};
pub use handle::TableHandle;
pub use record::Balance;
pub use secret::{Signature, SigningKey};
pub use state_file::{HandedOver, StateError, StateFile};
pub use state_lock::StateLock;
pub use table::Table;

use self::{backend::Backend, bans::Bans, memory::Memory, secret::Secret};
use crate::{
    algorithm::{Offset, SECOND, SharedOffset, Span, Timestamp},
    request::Key,
};

/// Every `now` that its methods take is on this node's [`Clock`].
pub struct Store {
    backend: Box<dyn Backend>,
    tables: Tables,
    bans: Arc<Bans>,
    sets: Sets,
    secret: Arc<Secret>,
    /// There is a state file or a Redis to take the tables' changes.
    notes_changes: AtomicBool,
    /// How far the wall clock has been set since the start.
    step: SharedOffset,
    /// Something has happened that is not among those changes, so the state file must be written anew.
    needs_rewrite: AtomicBool,
    /// How saving to the state file has gone. `None` if there is none.
    saves: Mutex<Option<Health>>,
}

/// The tables that are in use.
type Tables = Arc<Mutex<Vec<Arc<Table>>>>;

/// The sets that are in use.
type Sets = Arc<Mutex<Vec<Arc<ExpiringSet>>>>;

impl Store {
    /// A store that touches nothing outside the process.
    pub fn in_memory() -> Self {
        let bans = Arc::<Bans>::default();
        Self::new(Memory::new(bans.clone()), Tables::default(), bans, Sets::default(), Arc::default())
    }

    /// A store on Redis. It waits briefly for a first connection, and starts without one if it must.
    #[cfg(feature = "redis")]
    pub fn on_redis(config: &crate::config::RedisConfig, clock: Clock) -> io::Result<Self> {
        let tables = Tables::default();
        let bans = Arc::<Bans>::default();
        let sets = Sets::default();
        let secret = Arc::<Secret>::default();
        let redis = redis::Redis::start(config, clock, tables.clone(), bans.clone(), sets.clone(), secret.clone())?;
        let store = Self::new(redis, tables, bans, sets, secret);
        store.note_changes();
        Ok(store)
    }

    fn new(backend: impl Backend + 'static, tables: Tables, bans: Arc<Bans>, sets: Sets, secret: Arc<Secret>) -> Self {
        Self {
            backend: Box::new(backend),
            tables,
            bans,
            sets,
            secret,
            notes_changes: false.into(),
            step: SharedOffset::zero(),
            needs_rewrite: false.into(),
            saves: Mutex::default(),
        }
    }

    /// Makes these the tables that are swept and saved.
    pub fn set_tables(&self, tables: Vec<Arc<Table>>, now: Timestamp) {
        let mut current = self.tables.lock();
        for table in &tables {
            table.notes_changes.store(self.notes_changes.load(Relaxed), Relaxed);
            table.set_step(self.step.get(), now);
        }
        let kept: HashSet<_> = tables.iter().map(Arc::as_ptr).collect();
        if current.iter().any(|table| table.keys() > 0 && !kept.contains(&Arc::as_ptr(table))) {
            self.needs_rewrite.store(true, Relaxed);
        }
        *current = tables;
    }

    fn tables(&self) -> Vec<Arc<Table>> {
        self.tables.lock().clone()
    }

    /// Makes these the sets that are swept and saved. New ones are filled from Redis before it returns.
    pub fn set_sets(&self, sets: Vec<Arc<ExpiringSet>>) {
        for set in &sets {
            set.notes_changes.store(self.notes_changes.load(Relaxed), Relaxed);
        }
        let wanted: HashSet<_> = sets.iter().map(Arc::as_ptr).collect();
        let before = std::mem::replace(&mut *self.sets.lock(), sets);
        let (kept, dropped): (Vec<_>, Vec<_>) = before.iter().partition(|set| wanted.contains(&Arc::as_ptr(set)));
        if dropped.iter().any(|set| set.len() > 0) {
            self.needs_rewrite.store(true, Relaxed);
        }
        if kept.len() < wanted.len() {
            self.backend.sync_sets_and_secret();
        }
    }

    fn sets(&self) -> Vec<Arc<ExpiringSet>> {
        self.sets.lock().clone()
    }

    /// Sees that there is a secret. One that the state file or Redis has takes the place of a new one.
    pub fn make_secret(&self) {
        if self.secret.make() {
            self.backend.sync_sets_and_secret();
        }
    }

    pub fn secret(&self) -> Guard<Option<Arc<SigningKey>>> {
        self.secret.key()
    }

    /// `now` on a clock that other nodes and later runs agree with: Redis's, or else the wall clock.
    pub fn common_time(&self, now: Timestamp) -> Timestamp {
        self.wall_time(self.backend.time(now))
    }

    /// Has the tables that are still empty divide their keys as they did under this state file before.
    fn seed_tables(&self, file_id: u64) {
        for table in self.tables() {
            table.seed.store(file_id, Relaxed);
        }
    }

    fn note_changes(&self) {
        self.notes_changes.store(true, Relaxed);
        for table in self.tables() {
            table.notes_changes.store(true, Relaxed);
        }
        for set in self.sets() {
            set.notes_changes.store(true, Relaxed);
        }
    }

    /// Follows the wall clock, which is now `step` from this node's.
    pub fn set_step(&self, step: Offset, now: Timestamp) {
        // Each step has the state file rewritten, so small ones are left to add up.
        if step.distance_to(self.step.get()) < SECOND || self.backend.has_own_clock() {
            return;
        }
        self.step.set(step);
        for table in self.tables() {
            table.set_step(step, now);
        }
        self.needs_rewrite.store(true, Relaxed);
    }

    /// `now` as the state file has it.
    fn wall_time(&self, now: Timestamp) -> Timestamp {
        now + self.step.get()
    }

    /// Checks all `charges` at one instant, and applies all of them or none.
    ///
    /// If the future is dropped and the charges are applied all the same, what `undo` gave is called.
    pub fn decide(
        &self,
        charges: &[Charge<'_>],
        terms: Terms,
        now: Timestamp,
        undo: &dyn Fn() -> Undo,
    ) -> impl Future<Output = Result<CheckResults, StoreError>> + use<> {
        self.backend.decide(charges, terms, now, undo)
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
        // An answer can end long after a reload, and must not put its key back on the old numbers.
        self.backend.adjust(handle.successor().as_ref().unwrap_or(handle), key, adjustment, now, Box::new(guard))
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
        for set in self.sets() {
            set.sweep(now);
        }
    }

    /// Restates what keys have spent in their rules' current numbers.
    pub fn migrate_records(&self, now: Timestamp) {
        for table in self.tables() {
            if table.migrate_records(self.backend.time(now)) {
                self.needs_rewrite.store(true, Relaxed);
                self.backend.on_migration(&table);
            }
        }
    }

    /// Up to `most` of a table's keys that are banned, and how much longer each is.
    pub fn banned_keys(&self, table: &Table, most: usize, now: Timestamp) -> Vec<(Key, Span)> {
        table.banned_keys(most, self.backend.time(now))
    }

    /// Waits briefly for the back end to have all that it has been told. The process is about to end.
    pub fn finish(&self) {
        self.backend.finish();
    }

    /// Where the counts are kept, in a word, as the admin API gives it.
    pub fn status(&self) -> &'static str {
        if self.saves.lock().is_some() { "file" } else { self.backend.status() }
    }

    /// The health of the state file if there is one, or else of the back end.
    pub fn health(&self) -> Health {
        self.saves.lock().unwrap_or_else(|| self.backend.health())
    }
}

/// A number that nobody else has, or can guess.
fn random_id() -> u64 {
    std::hash::RandomState::new().hash_one(())
}
