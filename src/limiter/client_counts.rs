//! A count of something that clients occupy, in all and for each client.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use dashmap::DashMap;
use foldhash::quality::RandomState;
use ipnet::IpNet;

#[derive(Default)]
pub struct ClientCounts {
    total: AtomicUsize,
    /// Only the clients whose count is above zero.
    by_client: DashMap<IpNet, usize, RandomState>,
}

/// One of the count. Dropping it takes it off again.
pub struct ClientCountGuard {
    counts: Arc<ClientCounts>,
    client: Option<IpNet>,
}

impl ClientCounts {
    /// Counts one more, unless that would pass a bound. With no client, only the total counts it.
    pub fn try_add(
        self: &Arc<Self>,
        client: Option<IpNet>,
        max_total: usize,
        max_for_client: usize,
    ) -> Option<ClientCountGuard> {
        self.total.fetch_update(Relaxed, Relaxed, |total| (total < max_total).then_some(total + 1)).ok()?;
        let mut own = 0;
        if let Some(client) = client {
            let mut count = self.by_client.entry(client).or_default();
            *count += 1;
            own = *count;
        }
        let guard = ClientCountGuard { counts: self.clone(), client };
        if own <= max_for_client { Some(guard) } else { None }
    }

    pub fn total(&self) -> usize {
        self.total.load(Relaxed)
    }

    pub fn of(&self, client: IpNet) -> usize {
        self.by_client.get(&client).map_or(0, |count| *count)
    }
}

impl Drop for ClientCountGuard {
    fn drop(&mut self) {
        self.counts.total.fetch_sub(1, Relaxed);
        if let Some(client) = &self.client {
            self.counts.by_client.remove_if_mut(client, |_, count| {
                *count -= 1;
                *count == 0
            });
        }
    }
}
