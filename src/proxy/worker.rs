//! One thread's part of the proxy.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use super::{access::AccessLog, generation::Generation, proxy_hint::ProxyHint, shared::Shared, upstream::Pool};

pub struct Worker {
    pub(super) shared: Arc<Shared>,
    pub(super) proxy_hint: ProxyHint,
    current: RefCell<Rc<WorkerGeneration>>,
}

/// A generation, and what this thread has of its own for it. Requests share this and not the `Arc`,
/// whose count all threads would write.
pub(super) struct WorkerGeneration {
    pub generation: Arc<Generation>,
    /// One for each route.
    pub pools: Vec<Rc<Pool>>,
    pub access_log: Option<Rc<AccessLog>>,
}

impl Worker {
    pub fn new(shared: Arc<Shared>) -> Rc<Self> {
        let current = RefCell::new(WorkerGeneration::new(shared.generation.load_full()));
        Rc::new(Self { shared, proxy_hint: ProxyHint::default(), current })
    }

    /// The generation that is in force.
    pub(super) fn current(&self) -> Rc<WorkerGeneration> {
        let latest = self.shared.generation.load();
        let mut current = self.current.borrow_mut();
        if !Arc::ptr_eq(&current.generation, &latest) {
            *current = WorkerGeneration::new(latest.clone());
        }
        current.clone()
    }

    /// Closes connections to apps that have long been idle, and lets go of a replaced generation.
    pub fn close_idle_connections(&self) {
        let current = self.current();
        let now = current.generation.limiter.now();
        for pool in &current.pools {
            pool.close_idle(now);
        }
    }
}

impl WorkerGeneration {
    fn new(generation: Arc<Generation>) -> Rc<Self> {
        let pools = generation.upstreams.iter().map(|upstream| Rc::new(Pool::new(upstream.clone()))).collect();
        let access_log = generation.access_log.clone().map(Rc::new);
        Rc::new(Self { generation, pools, access_log })
    }
}
