//! One configuration, ready to serve.

use std::{collections::HashMap, io, sync::Arc};

use super::{
    access::AccessLog,
    capacity::{Machine, MemoryPlan},
    upstream::{ActiveUpstream, HeaderPolicy},
};
use crate::{
    config::{Config, Policy, warnings},
    limiter::Limiter,
};

/// A reload replaces it whole. Requests that have begun keep the one that they began with.
pub struct Generation {
    pub config: Arc<Config>,
    pub memory: MemoryPlan,
    pub limiter: Arc<Limiter>,
    /// One for each of the configuration's routes.
    pub upstreams: Vec<Arc<ActiveUpstream>>,
    pub(super) access_log: Option<AccessLog>,
    pub(super) header_policy: HeaderPolicy,
    /// Whether there is a `status` to show which paths take the apps' time.
    pub(super) notes_costly_paths: bool,
}

impl Generation {
    /// The generation that a process starts with.
    pub fn first(config: Config) -> io::Result<Self> {
        let access_log = AccessLog::open(&config, None)?;
        let (memory, policy) = fit_to_memory(&config);
        let limiter = Limiter::new(policy)?;
        Ok(Self::new(config, memory, limiter, access_log, &[]))
    }

    /// The generation that follows this one. Counts, queues and metrics carry over.
    pub fn next(&self, config: Config) -> io::Result<Self> {
        // Reloading the limiter changes the store, so it comes after all that can fail.
        let access_log = AccessLog::open(&config, self.access_log.as_ref())?;
        let (memory, policy) = fit_to_memory(&config);
        let limiter = self.limiter.reload(policy, self.limiter.now());
        Ok(Self::new(config, memory, limiter, access_log, &self.upstreams))
    }

    fn new(
        config: Config,
        memory: MemoryPlan,
        limiter: Limiter,
        access_log: Option<AccessLog>,
        previous: &[Arc<ActiveUpstream>],
    ) -> Self {
        let previous: HashMap<&str, &ActiveUpstream> =
            previous.iter().map(|upstream| (upstream.route.name(), upstream.as_ref())).collect();
        let mut upstreams = Vec::new();
        for route in &config.routes {
            let previous = previous.get(route.name()).copied();
            upstreams.push(Arc::new(ActiveUpstream::new(route.clone(), config.timeouts, &limiter, previous)));
        }
        let header_policy = HeaderPolicy::new(&config.policy);
        let notes_costly_paths = config.ports.admin.as_ref().is_some_and(|admin| admin.token.is_some());
        Self {
            config: config.into(),
            memory,
            limiter: limiter.into(),
            upstreams,
            access_log,
            header_policy,
            notes_costly_paths,
        }
    }

    /// What is valid in the configuration, and may not be meant.
    pub fn warnings(&self) -> Vec<String> {
        [warnings(&self.config.policy), self.memory.warnings()].concat()
    }

    /// Opens the access log anew, after it was rotated.
    pub fn reopen_log(&self) -> io::Result<()> {
        self.access_log.as_ref().map_or(Ok(()), AccessLog::reopen)
    }

    /// Writes out the access log, before exit.
    pub fn flush_log(&self) {
        if let Some(log) = &self.access_log {
            log.flush();
        }
    }
}

/// The plan for memory, and the policy with the plan's `max_keys`.
fn fit_to_memory(config: &Config) -> (MemoryPlan, Policy) {
    let memory = MemoryPlan::new(config, Machine::read());
    let mut policy = config.policy.clone();
    policy.store.max_keys = Some(memory.max_keys);
    (memory, policy)
}
