//! An account as other threads see it, when they look for room.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
};

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::resource::PerResource;

/// What a connection is doing. They are in the order in which connections are closed to make room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// It has had its last answer, and is only being read so that the client gets to see that.
    Ending,
    /// It is between requests.
    Idle,
    /// Its client has stopped sending a request, or taking a response.
    Stalled,
    Active,
}

pub struct Holder {
    /// Written only by the connection's own thread.
    pub held: PerResource<AtomicUsize>,
    /// It has been told to close. The connection's task looks at this whenever it runs.
    is_evicted: AtomicBool,
    /// How many on its thread have been.
    evicted_on_thread: Arc<AtomicUsize>,
    status: Mutex<Status>,
}

struct Status {
    summary: Summary,
    /// The standing for which it was evicted.
    evicted_as: Option<Standing>,
    task: Waker,
}

#[derive(Clone, Copy)]
pub struct Summary {
    /// `None` for a trusted proxy or an exempt peer, whose connections are each judged alone.
    pub client: Option<IpNet>,
    pub standing: Standing,
    pub since: Instant,
    pub has_made_request: bool,
}

impl Standing {
    pub const ALL: [Self; 4] = [Self::Ending, Self::Idle, Self::Stalled, Self::Active];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ending => "ending",
            Self::Idle => "idle",
            Self::Stalled => "stalled",
            Self::Active => "active",
        }
    }
}

impl Holder {
    pub fn new(client: Option<IpNet>, evicted_on_thread: Arc<AtomicUsize>) -> Self {
        let summary = Summary { client, standing: Standing::Active, since: Instant::now(), has_made_request: false };
        let status = Status { summary, evicted_as: None, task: Waker::noop().clone() };
        Self { held: PerResource::default(), is_evicted: false.into(), evicted_on_thread, status: status.into() }
    }

    pub fn summary(&self) -> Summary {
        self.status.lock().summary
    }

    pub fn change(&self, change: impl FnOnce(&mut Summary)) {
        change(&mut self.status.lock().summary);
    }

    pub fn set_task(&self, task: Waker) {
        self.status.lock().task = task;
    }

    pub fn wake(&self) {
        self.status.lock().task.wake_by_ref();
    }

    pub fn evict(&self, standing: Standing) {
        let mut status = self.status.lock();
        status.evicted_as = Some(standing);
        self.is_evicted.store(true, Relaxed);
        self.evicted_on_thread.fetch_add(1, Relaxed);
        status.task.wake_by_ref();
    }

    pub fn is_evicted(&self) -> bool {
        self.is_evicted.load(Relaxed)
    }

    pub fn evicted_as(&self) -> Option<Standing> {
        self.status.lock().evicted_as
    }

    /// Ends an eviction, and gives the standing that it was for.
    pub fn take_eviction(&self) -> Option<Standing> {
        let mut status = self.status.lock();
        self.is_evicted.store(false, Relaxed);
        let standing = status.evicted_as.take()?;
        self.evicted_on_thread.fetch_sub(1, Relaxed);
        Some(standing)
    }
}
