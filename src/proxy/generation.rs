//! One configuration, ready to serve.

use std::{io, sync::Arc};

use super::{
    access::AccessLog,
    upstream::{ActiveUpstream, HeaderPolicy},
};
use crate::{config::Config, limiter::Limiter};

/// A reload replaces it whole. Requests that have begun keep the one that they began with.
pub struct Generation {
    pub config: Arc<Config>,
    pub limiter: Arc<Limiter>,
    /// One for each of the configuration's routes.
    pub upstreams: Vec<Arc<ActiveUpstream>>,
    pub(super) access_log: Option<AccessLog>,
    pub(super) header_policy: HeaderPolicy,
}

impl Generation {
    /// The generation that a process starts with.
    pub fn first(config: Config) -> io::Result<Self> {
        let access_log = AccessLog::open(&config, None)?;
        let limiter = Limiter::new(config.policy.clone())?;
        Ok(Self::new(config, limiter, access_log, &[]))
    }

    /// The generation that follows this one. Counts, queues and metrics carry over.
    pub fn next(&self, config: Config) -> io::Result<Self> {
        // Reloading the limiter changes the store, so it comes after all that can fail.
        let access_log = AccessLog::open(&config, self.access_log.as_ref())?;
        let limiter = self.limiter.reload(config.policy.clone(), self.limiter.now());
        Ok(Self::new(config, limiter, access_log, &self.upstreams))
    }

    fn new(config: Config, limiter: Limiter, access_log: Option<AccessLog>, previous: &[Arc<ActiveUpstream>]) -> Self {
        let mut upstreams = Vec::new();
        for route in &config.routes {
            let previous = previous.iter().find(|upstream| upstream.route.name() == route.name()).map(Arc::as_ref);
            upstreams.push(Arc::new(ActiveUpstream::new(route.clone(), config.timeouts, limiter.clock(), previous)));
        }
        let header_policy = HeaderPolicy::new(&config.policy);
        Self { config: config.into(), limiter: limiter.into(), upstreams, access_log, header_policy }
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
