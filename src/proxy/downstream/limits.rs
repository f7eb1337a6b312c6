//! The bounds on client connections, across all threads.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use crate::limiter::{ClientCountGuard, ClientCounts};

/// How long a new connection waits before it looks for room again: after an idle one was told to
/// close, and when there was none.
const RETRY_AFTER_EVICTING: Duration = Duration::from_millis(1);
const RETRY_WHEN_FULL: Duration = Duration::from_millis(20);

/// Since when a connection has waited for a request, and a serial number to break ties.
type IdleRank = (Instant, u64);

#[derive(Default)]
pub struct ConnectionLimits {
    counts: Arc<ClientCounts>,
    limit: AtomicUsize,
    /// Connections that are waiting for a request, the longest-waiting first. Removing one closes it.
    evictable: Mutex<BTreeMap<IdleRank, oneshot::Sender<()>>>,
    next_serial: AtomicU64,
    draining: AtomicBool,
}

/// A connection's entry among those that may be closed to make room. Dropping it takes that back.
pub struct Evictable {
    limits: Arc<ConnectionLimits>,
    rank: IdleRank,
    evicted: oneshot::Receiver<()>,
}

impl ConnectionLimits {
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn open(&self) -> usize {
        self.counts.total()
    }

    /// Closes the idle connections, and from now on each that becomes idle.
    pub fn drain(&self) {
        let mut evictable = self.evictable.lock();
        self.draining.store(true, Relaxed);
        evictable.clear();
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// Counts a connection, once there is room. `None` if its client already has `max_for_client`
    /// while four fifths of all are in use. A `client` of `None` has no such bound.
    pub(super) async fn acquire(&self, client: Option<IpNet>, max_for_client: usize) -> Option<ClientCountGuard> {
        let is_scarce = self.open() * 5 >= self.limit() * 4;
        if is_scarce && client.is_some_and(|client| self.counts.of(client) >= max_for_client) {
            return None;
        }
        loop {
            if let Some(counted) = self.counts.try_add(client, self.limit(), usize::MAX) {
                return Some(counted);
            }
            let has_evicted = self.evictable.lock().pop_first().is_some();
            sleep(if has_evicted { RETRY_AFTER_EVICTING } else { RETRY_WHEN_FULL }).await;
        }
    }

    pub(super) fn make_evictable(self: &Arc<Self>, waiting_since: Instant) -> Evictable {
        let rank = (waiting_since, self.next_serial.fetch_add(1, Relaxed));
        let (evict, evicted) = oneshot::channel();
        let mut evictable = self.evictable.lock();
        // In a drain the sender is dropped here, which evicts the connection at once.
        if !self.is_draining() {
            evictable.insert(rank, evict);
        }
        Evictable { limits: self.clone(), rank, evicted }
    }
}

impl Evictable {
    /// Waits until the connection is picked to make room.
    pub async fn evicted(&mut self) {
        if !self.evicted.is_terminated() {
            let _ = (&mut self.evicted).await;
        }
    }
}

impl Drop for Evictable {
    fn drop(&mut self) {
        self.limits.evictable.lock().remove(&self.rank);
    }
}
