//! Listeners, connections and forwarding. [`exchange`] has a request's whole way.
//!
//! All threads share one [`Hub`], and the current [`Site`] in it. Each thread has a [`Worker`] with
//! its own connections and pools, so a request never crosses threads.

mod access;
mod activity;
mod backend;
mod census;
mod connection;
mod download;
mod exchange;
mod fault;
mod head;
mod headers;
mod hidden;
mod listener;
mod opening;
mod pool;
mod send;
mod socket;
mod upload;

use std::{
    cell::RefCell,
    io,
    rc::Rc,
    sync::{Arc, atomic::AtomicBool},
};

use arc_swap::ArcSwap;
use http::HeaderName;

pub use backend::Backend;
pub use census::Census;
pub use listener::{Listener, accept};

use self::{access::AccessLog, hidden::HiddenClients, pool::Pool};
use crate::{config::Config, limiter::Limiter, log::Throttle, metrics::Counters, request::Part};

/// What all threads share for as long as the process runs.
pub struct Hub {
    pub site: ArcSwap<Site>,
    pub census: Arc<Census>,
    /// Answers to requests that no route took, by class.
    pub unrouted: Counters<5>,
    /// Whether the last reload was applied.
    pub reload_ok: AtomicBool,
    fault_lines: Throttle<5>,
    warned_of_hidden_clients: AtomicBool,
}

/// One configuration, ready to serve. A reload replaces it whole.
pub struct Site {
    pub config: Config,
    pub limiter: Limiter,
    /// One for each of the configuration's routes.
    pub backends: Vec<Backend>,
    access_log: Option<AccessLog>,
    /// Headers that carry a key or the client's address.
    guarded_headers: Vec<HeaderName>,
}

impl Hub {
    pub fn new(site: Site, census: Census) -> Self {
        Self {
            site: ArcSwap::from_pointee(site),
            census: census.into(),
            unrouted: Counters::default(),
            reload_ok: true.into(),
            fault_lines: Throttle::default(),
            warned_of_hidden_clients: false.into(),
        }
    }

    /// Counts the 4xx that a head got which never became a request.
    fn count_unreadable(&self) {
        self.unrouted.add(3, 1);
    }

    pub fn is_draining(&self) -> bool {
        self.census.is_draining()
    }
}

impl Site {
    /// Queues and metrics carry over from `earlier`. `limiter` is called only if nothing else
    /// fails, because making one changes the store.
    pub fn new(
        config: Config,
        earlier: Option<&Self>,
        limiter: impl FnOnce(&Config) -> io::Result<Limiter>,
    ) -> io::Result<Self> {
        let access_log = AccessLog::open(&config, earlier.and_then(|site| site.access_log.as_ref()))?;
        let limiter = limiter(&config)?;
        let namesake = |name: &str| earlier?.backends.iter().find(|backend| backend.route.name == name);
        let backends = config
            .routes
            .iter()
            .map(|route| Backend::new(route, namesake(&route.name), limiter.shared.clock))
            .collect();
        let parts = config.policy.rules.iter().flat_map(|rule| &rule.key.0);
        let keys = parts.filter_map(|part| if let Part::Header(name) = part { Some(name) } else { None });
        let guarded_headers = keys.chain([&config.policy.client.ip_header]).cloned().collect();
        Ok(Self { config, limiter, backends, access_log, guarded_headers })
    }

    /// Opens the access log anew, after it was rotated.
    pub fn reopen_log(&self) -> io::Result<()> {
        self.access_log.as_ref().map_or(Ok(()), AccessLog::reopen)
    }

    /// Writes out the access log, before exit.
    pub fn flush_log(&self) {
        self.access_log.iter().for_each(AccessLog::flush);
    }
}

/// One thread's part of the proxy.
pub struct Worker {
    hub: Arc<Hub>,
    local: RefCell<Rc<Local>>,
    hidden_clients: HiddenClients,
}

/// A site, and this thread's kept connections to it. Requests share this and not the `Arc`, whose
/// count all threads would write.
struct Local {
    site: Arc<Site>,
    /// One for each backend.
    pools: Vec<Pool>,
}

impl Worker {
    pub fn new(hub: Arc<Hub>) -> Rc<Self> {
        let local = RefCell::new(Local::new(hub.site.load_full()));
        Rc::new(Self { hub, local, hidden_clients: HiddenClients::default() })
    }

    fn local(&self) -> Rc<Local> {
        let (current, mut local) = (self.hub.site.load(), self.local.borrow_mut());
        if !Arc::ptr_eq(&local.site, &current) {
            *local = Local::new(current.clone());
        }
        local.clone()
    }

    /// Closes kept connections that have long been idle, and lets go of a replaced site.
    pub fn tidy(&self) {
        let local = self.local();
        local.pools.iter().for_each(|pool| pool.expire(local.site.limiter.shared.clock.now()));
    }
}

impl Local {
    fn new(site: Arc<Site>) -> Rc<Self> {
        Rc::new(Self {
            pools: site.backends.iter().map(|backend| Pool::new(backend.route.upstream.members.len())).collect(),
            site,
        })
    }
}
