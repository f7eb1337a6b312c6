//! What all threads share for as long as the process runs.

use std::sync::{Arc, atomic::AtomicBool};

use arc_swap::ArcSwap;

use super::{downstream::ConnectionLimits, generation::Generation};
use crate::{log::Throttle, metrics::StatusCounters};

pub struct Shared {
    pub generation: ArcSwap<Generation>,
    pub connections: Arc<ConnectionLimits>,
    /// Responses to requests that no route took.
    pub unrouted: StatusCounters,
    /// Whether the last reload was applied.
    pub reload_ok: AtomicBool,
    pub(super) error_lines: Throttle<5>,
    /// The warning about a proxy that hides clients has been given.
    pub(super) proxy_hint_given: AtomicBool,
}

impl Shared {
    pub fn new(generation: Generation) -> Self {
        Self {
            generation: ArcSwap::from_pointee(generation),
            connections: Arc::default(),
            unrouted: StatusCounters::default(),
            reload_ok: true.into(),
            error_lines: Throttle::default(),
            proxy_hint_given: false.into(),
        }
    }
}
