//! The bounds on client connections, across all threads.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::DashMap;
use foldhash::quality::RandomState;
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

#[derive(Default)]
pub struct Census {
    open: AtomicUsize,
    limit: AtomicUsize,
    by_client: DashMap<IpNet, usize, RandomState>,
    /// Connections that are waiting for a request, the longest-waiting first. Removing one closes it.
    idle: Mutex<BTreeMap<(Instant, u64), oneshot::Sender<()>>>,
    last_idler: AtomicU64,
    draining: AtomicBool,
}

/// One connection's count. Dropping it makes room for another.
pub struct Slot {
    census: Arc<Census>,
    client: Option<IpNet>,
}

/// A connection's entry among the idle.
pub struct Idler {
    census: Arc<Census>,
    entry: (Instant, u64),
    evicted: oneshot::Receiver<()>,
}

impl Census {
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn open(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// Closes the idle connections, and from now on each that becomes idle.
    pub fn drain(&self) {
        let mut idle = self.idle.lock();
        self.draining.store(true, Relaxed);
        idle.clear();
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// Counts a connection, once there is room. `None` if its client already has `most_for_one`
    /// while connections are scarce. A `client` of `None` has no such bound.
    pub(super) async fn admit(self: &Arc<Self>, client: Option<IpNet>, most_for_one: usize) -> Option<Slot> {
        let scarce = self.open() * 5 >= self.limit() * 4;
        if scarce && client.and_then(|client| self.by_client.get(&client).map(|count| *count)) >= Some(most_for_one) {
            return None;
        }
        while self.open.fetch_update(Relaxed, Relaxed, |open| (open < self.limit()).then_some(open + 1)).is_err() {
            let evicted = self.idle.lock().pop_first().is_some();
            sleep(Duration::from_millis(if evicted { 1 } else { 20 })).await;
        }
        client.inspect(|&client| *self.by_client.entry(client).or_default() += 1);
        Some(Slot { census: self.clone(), client })
    }

    pub(super) fn idler(self: &Arc<Self>, since: Instant) -> Idler {
        let (entry, (evict, evicted)) = ((since, self.last_idler.fetch_add(1, Relaxed)), oneshot::channel());
        let mut idle = self.idle.lock();
        idle.extend((!self.is_draining()).then_some((entry, evict)));
        Idler { census: self.clone(), entry, evicted }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.census.open.fetch_sub(1, Relaxed);
        if let Some(client) = &self.client {
            self.census.by_client.remove_if_mut(client, |_, count| {
                *count -= 1;
                *count == 0
            });
        }
    }
}

impl Idler {
    pub async fn evicted(&mut self) {
        if !self.evicted.is_terminated() {
            let _ = (&mut self.evicted).await;
        }
    }
}

impl Drop for Idler {
    fn drop(&mut self) {
        self.census.idle.lock().remove(&self.entry);
    }
}
