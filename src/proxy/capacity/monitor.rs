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
const FASTEST_GROWTH: usize = 2_000_000;
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// However much else is resident, traffic keeps one part in so many of its share.
const LEAST_PART: usize = 8;

pub struct Monitor {
    traffic: usize,
    /// For resident memory.
    ceiling: usize,
    /// The container's socket buffers, and the ceiling for them and resident memory together.
    sockets: Option<(SocketMemory, usize)>,
    due_at: Instant,
}

impl Monitor {
    pub fn new(plan: &MemoryPlan) -> Self {
        // What stays free of the container is for the kernel's own records of the sockets.
        let sockets = plan.machine.container_limit.and_then(|limit| Some((SocketMemory::find()?, limit / 5 * 4)));
        Self { traffic: plan.traffic, ceiling: plan.ceiling(), sockets, due_at: Instant::now() }
    }

    /// The limit for counted memory, of which `counted` is in use. `None` if it is too soon to say.
    pub fn limit(&mut self, counted: usize) -> Option<usize> {
        let now = Instant::now();
        if now < self.due_at {
            return None;
        }
        let mut room = self.room()?;
        if room < 0 {
            // The allocator keeps what has been freed for a while, and nobody is to be closed for that.
            mimalloc::collect(true);
            room = self.room()?;
        }
        let until_full = Duration::from_millis((room.max(0).cast_unsigned() / FASTEST_GROWTH) as u64 + 1);
        self.due_at = now + until_full.min(LONGEST_PAUSE);
        Some(counted.saturating_add_signed(room).clamp(self.traffic / LEAST_PART, self.traffic))
    }

    /// The bytes that are left below the nearer ceiling.
    fn room(&self) -> Option<isize> {
        let left = |ceiling: usize, used: usize| ceiling.checked_signed_diff(used).unwrap_or(isize::MAX);
        let resident = resident_memory()?;
        let mut room = left(self.ceiling, resident);
        if let Some((sockets, ceiling)) = &self.sockets {
            room = room.min(left(*ceiling, resident + sockets.bytes().unwrap_or(0)));
        }
        Some(room)
    }
}
