//! One thread's part of the proxy.

use std::{cell::RefCell, rc::Rc, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    access::AccessLog,
    capacity::{Account, Standing, ThreadCapacity},
    generation::Generation,
    open_streams::{CHECK_STREAMS_EVERY, OpenStreams},
    proxy_hint::RequestCount,
    shared::Shared,
    upstream::Pool,
};

const MAINTAIN_EVERY: Duration = Duration::from_secs(1);

pub struct Worker {
    pub(super) shared: Arc<Shared>,
    pub(super) capacity: Rc<ThreadCapacity>,
    pub(super) streams: Rc<OpenStreams>,
    /// Holds the idle connections to apps.
    idle_account: Rc<Account>,
    current: RefCell<Rc<WorkerGeneration>>,
}

/// A generation, and what this thread has of its own for it. Requests share this and not the `Arc`,
/// whose count all threads would write.
pub(super) struct WorkerGeneration {
    pub generation: Arc<Generation>,
    /// One for each route.
    pub pools: Vec<Rc<Pool>>,
    pub access_log: Option<Rc<AccessLog>>,
    pub requests: RequestCount,
}

impl Worker {
    pub fn new(shared: Arc<Shared>) -> Rc<Self> {
        let capacity = ThreadCapacity::new(shared.capacity.clone());
        let idle_account = capacity.open_account(None);
        let current = RefCell::new(WorkerGeneration::new(shared.generation.load_full(), &idle_account));
        Rc::new(Self { shared, capacity, streams: Rc::default(), idle_account, current })
    }

    /// The generation that is in force.
    pub(super) fn current(&self) -> Rc<WorkerGeneration> {
        let latest = self.shared.generation.load();
        let mut current = self.current.borrow_mut();
        if !Arc::ptr_eq(&current.generation, &latest) {
            current.pools.iter().for_each(|pool| pool.retire());
            *current = WorkerGeneration::new(latest.clone(), &self.idle_account);
        }
        current.clone()
    }

    /// Ends the streams of banned clients, and frees the places of slow readers. It never returns.
    pub async fn watch_streams(self: Rc<Self>) {
        loop {
            sleep(CHECK_STREAMS_EVERY).await;
            self.streams.check(&self.current().generation.limiter);
        }
    }

    /// Closes connections to apps that have long been idle, or all idle ones when room is needed.
    /// It also lets go of a replaced generation.
    pub async fn maintain(self: Rc<Self>) {
        let registration = self.idle_account.register().await;
        registration.set_standing(Standing::Idle, Instant::now());
        loop {
            tokio::select! {
                _ = registration.evicted() => {
                    self.current().pools.iter().for_each(|pool| pool.close_all_idle());
                    // A socket closes when the task that drives it next runs.
                    tokio::task::yield_now().await;
                    registration.on_closed();
                }
                () = sleep(MAINTAIN_EVERY) => {
                    let current = self.current();
                    let now = current.generation.limiter.now();
                    current.pools.iter().for_each(|pool| pool.close_idle(now));
                    self.capacity.report();
                }
            }
        }
    }
}

impl WorkerGeneration {
    fn new(generation: Arc<Generation>, idle_account: &Rc<Account>) -> Rc<Self> {
        let pool = |upstream: &Arc<_>| Rc::new(Pool::new(Arc::clone(upstream), idle_account.clone()));
        let pools = generation.upstreams.iter().map(pool).collect();
        let access_log = generation.access_log.clone().map(Rc::new);
        Rc::new(Self { generation, pools, access_log, requests: RequestCount::default() })
    }
}
