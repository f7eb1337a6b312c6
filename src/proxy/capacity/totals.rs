//! What all threads have taken, the limits on that, and the search for room.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use slab::Slab;
use tokio::time::Instant;

use super::{
    holder::{Holder, Standing},
    monitor::Monitor,
    plan::MemoryPlan,
    ranking::{self, Candidate, Claimant, Room, Shortfall},
    resource::{PerResource, Resource},
    sizes,
};

/// A search reads every connection. So it frees this part of the limit beyond what is needed...
const SPARE_PART: usize = 64;

/// ...and an optional claimant's is not repeated for this long if it found nothing.
const SEARCH_PAUSE: Duration = Duration::from_millis(20);

const WARN_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Capacity {
    used: PerResource<CachePadded<AtomicUsize>>,
    limits: PerResource<AtomicUsize>,
    /// The connections that are being closed to make room. No search begins until they have gone.
    closing: AtomicUsize,
    registry: Mutex<Registry>,
    monitor: Mutex<Option<Monitor>>,
    sockets_are_tight: AtomicBool,
    /// In the order of [`Standing::ALL`].
    evicted: [AtomicU64; Standing::ALL.len()],
    pub connections_turned_away: AtomicU64,
    pub requests_turned_away: AtomicU64,
}

/// Memory cannot be measured yet. What is about to be freed would be mistaken for memory that nothing accounts for.
pub(super) struct StillClosing;

#[derive(Default)]
struct Registry {
    holders: Slab<Arc<Holder>>,
    /// When an optional claimant's search last found nothing.
    found_nothing_at: Option<Instant>,
    warned_at: Option<Instant>,
}

impl Capacity {
    pub fn used(&self, resource: Resource) -> usize {
        self.used[resource].load(Relaxed)
    }

    pub fn limit(&self, resource: Resource) -> usize {
        self.limits[resource].load(Relaxed)
    }

    pub fn set_limit(&self, resource: Resource, limit: usize) {
        self.limits[resource].store(limit, Relaxed);
    }

    /// Sets the limit on memory, and from now on keeps it in step with the memory that is really in use.
    pub fn follow(&self, plan: &MemoryPlan) {
        *self.monitor.lock() = Some(Monitor::new(plan, self.used(Resource::Memory)));
        self.set_limit(Resource::Memory, plan.traffic);
    }

    /// Measures the memory in use, if that is due.
    pub(super) fn measure(&self) -> Result<(), StillClosing> {
        let mut monitor = self.monitor.lock();
        let Some(monitor) = monitor.as_mut().filter(|monitor| monitor.is_due()) else { return Ok(()) };
        if self.is_closing_any() {
            return Err(StillClosing);
        }
        if let Some(reading) = monitor.read(self.used(Resource::Memory)) {
            self.set_limit(Resource::Memory, reading.limit);
            self.sockets_are_tight.store(reading.sockets_are_tight, Relaxed);
        }
        Ok(())
    }

    /// Whether the limit on memory has been lowered for what is resident.
    pub(super) fn is_lowered(&self) -> bool {
        self.monitor.lock().as_ref().is_some_and(|monitor| self.limit(Resource::Memory) < monitor.full_limit())
    }

    /// Whether new sockets are to have small buffers, because the container is charged for those.
    pub fn sockets_are_tight(&self) -> bool {
        self.sockets_are_tight.load(Relaxed)
    }

    /// The connections that have been closed to make room, by what they were doing.
    pub fn evictions(&self) -> impl Iterator<Item = (Standing, u64)> {
        Standing::ALL.into_iter().zip(self.evicted.iter().map(|count| count.load(Relaxed)))
    }

    /// Has every connection's task run.
    pub fn wake_all(&self) {
        for (_, holder) in &self.registry.lock().holders {
            holder.wake();
        }
    }

    pub(super) fn add(&self, resource: Resource, change: isize) {
        // Adding the two's complement subtracts.
        self.used[resource].fetch_add(change.cast_unsigned(), Relaxed);
    }

    /// Takes one, unless that would leave more than `bound` in use.
    pub(super) fn try_take_one(&self, resource: Resource, bound: usize) -> bool {
        self.used[resource].fetch_update(Relaxed, Relaxed, |used| (used < bound).then_some(used + 1)).is_ok()
    }

    fn is_closing_any(&self) -> bool {
        self.closing.load(Relaxed) > 0
    }

    /// Closes connections, so that less than `bound` is in use.
    pub fn make_room(&self, resource: Resource, bound: usize, claimant: Claimant) -> Room {
        if self.is_closing_any() {
            return Room::Coming;
        }
        let mut registry = self.registry.lock();
        let needed = (self.used(resource) + 1).saturating_sub(bound);
        if self.is_closing_any() || needed == 0 {
            return Room::Coming;
        }
        let is_optional = matches!(claimant, Claimant::Optional);
        if is_optional && registry.found_nothing_at.is_some_and(|at| at.elapsed() < SEARCH_PAUSE) {
            return Room::Unavailable;
        }
        let shortfall = Shortfall { needed, wanted: needed + self.limit(resource) / SPARE_PART };
        match ranking::choose(registry.candidates(resource), shortfall, claimant) {
            Ok(victims) => {
                self.closing.fetch_add(victims.len(), Relaxed);
                for victim in victims {
                    registry.holders[victim.id].evict(victim.summary.standing);
                }
                registry.warn(resource);
                Room::Coming
            }
            Err(room) => {
                if is_optional {
                    registry.found_nothing_at = Some(Instant::now());
                }
                room
            }
        }
    }

    pub(super) fn register(&self, holder: Arc<Holder>) -> usize {
        self.registry.lock().holders.insert(holder)
    }

    pub(super) fn unregister(&self, id: usize) {
        self.registry.lock().holders.remove(id);
    }

    /// An evicted connection has given up what it held or, with `None`, has been spared.
    pub(super) fn end_eviction(&self, closed_as: Option<Standing>) {
        self.closing.fetch_sub(1, Relaxed);
        if let Some(standing) = closed_as {
            self.evicted[standing as usize].fetch_add(1, Relaxed);
        }
    }
}

impl Registry {
    fn candidates(&self, resource: Resource) -> Vec<Candidate> {
        let mut candidates = Vec::with_capacity(self.holders.len());
        for (id, holder) in &self.holders {
            let held = holder.held[resource].load(Relaxed);
            if held > 0 {
                let is_ordinary = resource == Resource::Memory && sizes::ORDINARY.contains(&held);
                let weight = if is_ordinary { sizes::ORDINARY.end } else { held };
                candidates.push(Candidate { id, held, weight, summary: holder.summary() });
            }
        }
        candidates
    }

    fn warn(&mut self, resource: Resource) {
        if self.warned_at.is_none_or(|at| at.elapsed() >= WARN_EVERY) {
            self.warned_at = Some(Instant::now());
            let setting = match resource {
                Resource::Memory => "`max_memory`",
                Resource::Descriptors => "the limit on open files",
                Resource::Connections => "`max_connections`",
            };
            tracing::warn!(
                "short of {}: closing connections to make room. If this is ordinary traffic, raise {setting}",
                resource.name()
            );
        }
    }
}
