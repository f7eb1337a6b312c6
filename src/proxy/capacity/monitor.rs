//! Keeping the limit on counted memory in step with the memory that is really in use.
//!
//! What is counted is an estimate. A client can make hyper or rustls hold more than is usual, and
//! the allocator has gaps. So the limit is what is counted now, plus the room that is really left.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    machine::{SocketMemory, resident_memory},
    plan::MemoryPlan,
};

/// More bytes than traffic can add in a millisecond. It sets how soon memory is measured again.
const FASTEST_GROWTH: usize = 8_000_000;
const SHORTEST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// The lowest limit: room for a few requests. It is low because a client that has found a way to hold far
/// more than is counted must still be closed.
const LEAST_LIMIT: usize = 256 * 1024;

/// If the configuration alone is over the ceiling, traffic still gets one part in so many of its share.
const LEAST_PART: usize = 8;

/// Sockets get small buffers once theirs take one part in so many of the ceiling.
const TIGHT_PART: usize = 16;

/// What a measurement has found.
pub struct Reading {
    /// For counted memory.
    pub limit: usize,
    pub sockets_are_tight: bool,
}

pub struct Monitor {
    traffic: usize,
    /// For resident memory.
    ceiling: usize,
    /// The container's socket buffers, and the ceiling for them and resident memory together.
    sockets: Option<(SocketMemory, usize)>,
    due_at: Instant,
}

impl Monitor {
    /// `counted` is in use.
    pub fn new(plan: &MemoryPlan, counted: usize) -> Self {
        let uncounted = resident_memory().unwrap_or(0).saturating_sub(counted);
        if uncounted > plan.ceiling() {
            tracing::warn!(
                "Penstock takes {} MB before any traffic, which leaves it little: raise `max_memory`",
                uncounted / 1_000_000
            );
        }
        let ceiling = plan.ceiling().max(uncounted + plan.traffic / LEAST_PART);
        // What stays free of the container is for the kernel's own records of the sockets.
        let sockets = plan.machine.container_limit.and_then(|limit| Some((SocketMemory::find()?, limit / 5 * 4)));
        Self { traffic: plan.traffic, ceiling, sockets, due_at: Instant::now() }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.due_at
    }

    /// Measures, given that `counted` is in use. `None` where the system does not say.
    pub fn read(&mut self, counted: usize) -> Option<Reading> {
        self.due_at = Instant::now() + LONGEST_PAUSE;
        let mut resident = resident_memory()?;
        if resident > self.ceiling {
            // Nobody is to be closed for what has been freed already.
            release_free_memory();
            resident = resident_memory()?;
        }
        let limit_below = |ceiling: usize, used: usize| counted.saturating_add(ceiling).saturating_sub(used);
        let mut limit = limit_below(self.ceiling, resident).min(self.traffic);
        let mut room = self.ceiling.saturating_sub(resident);
        let mut sockets_are_tight = false;
        if let Some((sockets, ceiling)) = &self.sockets {
            let buffers = sockets.bytes().unwrap_or(0);
            limit = limit.min(limit_below(*ceiling, resident + buffers));
            room = room.min(ceiling.saturating_sub(resident + buffers));
            sockets_are_tight = buffers > ceiling / TIGHT_PART;
        }
        // It counts from the end of this measurement, or slow ones would leave no time between them.
        let pause = Duration::from_micros((room / (FASTEST_GROWTH / 1000)) as u64);
        self.due_at = Instant::now() + pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        Some(Reading { limit: limit.max(LEAST_LIMIT), sockets_are_tight })
    }

    /// The limit while nothing else takes its room.
    pub fn full_limit(&self) -> usize {
        self.traffic
    }
}

/// Gives the system back what the allocator has kept, of this thread's memory and of what all share.
pub fn release_free_memory() {
    mimalloc::collect(true);
}
