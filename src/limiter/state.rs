//! What all rules share, and what outlives every reload.

use super::{hold_limits::HoldLimits, shutdown::Shutdown};
use crate::{
    log::Throttle,
    metrics::Counters,
    store::{Clock, Store},
};

pub struct LimiterState {
    pub store: Store,
    pub clock: Clock,
    pub hold_limits: HoldLimits,
    pub shutdown: Shutdown,
    pub refusal_lines: Throttle<20>,
    pub passes_given: Counters<1>,
}

impl LimiterState {
    pub fn new(store: Store, clock: Clock) -> Self {
        Self {
            store,
            clock,
            hold_limits: HoldLimits::default(),
            shutdown: Shutdown::new(clock),
            refusal_lines: Throttle::default(),
            passes_given: Counters::default(),
        }
    }
}
