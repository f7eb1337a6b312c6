//! What all threads share for as long as the process runs.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use arc_swap::ArcSwap;
use tokio::time::sleep;

use super::{
    capacity::{Capacity, Resource},
    downstream::ConnectionLimits,
    generation::Generation,
    proxy_hint::ProxyHint,
};
use crate::{log::Throttle, metrics::StatusCounters};

pub struct Shared {
    pub generation: ArcSwap<Generation>,
    pub capacity: Arc<Capacity>,
    pub connections: Arc<ConnectionLimits>,
    /// Responses to requests that no route took.
    pub unrouted: StatusCounters,
    /// Whether the last reload was applied.
    pub reload_ok: AtomicBool,
    pub(super) error_lines: Throttle<5>,
    pub(super) proxy_hint: ProxyHint,
    /// The warning about a PROXY header that was not expected has been given.
    pub(super) proxy_header_hint_given: AtomicBool,
}

impl Shared {
    /// `descriptors` are those that connections to clients and to apps may have together.
    pub fn new(generation: Generation, descriptors: usize) -> Self {
        let capacity = Arc::<Capacity>::default();
        capacity.set_limit(Resource::Descriptors, descriptors);
        set_limits(&capacity, &generation);
        Self {
            generation: ArcSwap::from_pointee(generation),
            connections: ConnectionLimits::new(capacity.clone()).into(),
            capacity,
            unrouted: StatusCounters::default(),
            reload_ok: true.into(),
            error_lines: Throttle::default(),
            proxy_hint: ProxyHint::default(),
            proxy_header_hint_given: false.into(),
        }
    }

    pub fn set_generation(&self, generation: Arc<Generation>) {
        set_limits(&self.capacity, &generation);
        self.generation.store(generation);
    }

    /// Has each upstream look at its load, once a second. It never returns.
    pub async fn watch_upstreams(self: Arc<Self>) {
        loop {
            sleep(Duration::from_secs(1)).await;
            for upstream in &self.generation.load().upstreams {
                upstream.on_tick();
            }
        }
    }
}

fn set_limits(capacity: &Capacity, generation: &Generation) {
    capacity.follow(&generation.memory);
    // Each client may need a second descriptor for the app.
    let fitting = capacity.limit(Resource::Descriptors) / 2;
    capacity.set_limit(Resource::Connections, generation.config.max_connections.min(fitting));
}
