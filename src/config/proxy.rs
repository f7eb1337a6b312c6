//! A proxy's whole file.

use std::{num::NonZero, thread};

use super::{
    ConfigError, Origin, Policy, client, databases, read_policy, require_a_rule,
    route::{self, Route},
    serving::{self, Listen, Log, Ports, Timeouts},
    source::{Source, Stamps},
    tls::{self, Tls},
};
use crate::request::Router;

#[derive(Clone, Debug)]
pub struct Config {
    pub policy: Policy,
    pub routes: Vec<Route>,
    pub ports: Ports,
    pub tls: Option<Tls>,
    pub threads: Option<usize>,
    /// In bytes. The default depends on the machine.
    pub max_memory: Option<usize>,
    pub max_connections: usize,
    pub max_connections_per_ip: usize,
    pub proxy_protocol: bool,
    pub timeouts: Timeouts,
    pub log: Log,
}

impl Config {
    pub fn thread_count(&self) -> usize {
        self.threads.unwrap_or_else(|| thread::available_parallelism().map_or(1, NonZero::get))
    }
}

impl Origin {
    /// Reads a proxy's configuration. A `listen` that is not empty overrides the file's.
    pub fn load(&self, listen: &[Listen]) -> Result<Config, ConfigError> {
        self.load_stamped(listen).0
    }

    /// As [`Self::load`], with the files that were read or looked for, whether or not it succeeded.
    pub fn load_stamped(&self, listen: &[Listen]) -> (Result<Config, ConfigError>, Stamps) {
        Source::read(self, |file| {
            let ports = serving::ports(file, listen);
            let tls = file.read("tls", tls::read);
            let own: Vec<Listen> = ports.listen.iter().chain(tls.iter().flat_map(|tls| &tls.listen)).copied().collect();
            let databases = databases::read(file);
            let routes = route::read_all(file, &own);
            if !route::any_has_concurrency(file) {
                require_a_rule(file, ", or give [upstream] a `concurrency`");
            }
            let queues = routes.iter().filter_map(Route::queue).collect();
            let (client, proxy_protocol) = client::read(file);
            let router = Router::new(routes.iter().map(|route| route.selector.clone()).collect());
            let has_pauses = routes.iter().any(|route| route.upstream.obey_retry_after);
            Config {
                policy: Policy {
                    router,
                    has_pauses,
                    ..read_policy(file, client, databases, &route::names(file), queues)
                },
                routes,
                ports,
                tls,
                threads: file.read("threads", |node| node.integer(1..=1024)),
                max_memory: file.read("max_memory", serving::max_memory),
                max_connections: file.read("max_connections", |node| node.integer(1..=10_000_000)).unwrap_or(10_000),
                max_connections_per_ip: file
                    .read("max_connections_per_ip", |node| node.integer(1..=10_000_000))
                    .unwrap_or(256),
                proxy_protocol,
                timeouts: file.read("timeouts", serving::timeouts).unwrap_or_default(),
                log: file.read("log", serving::log).unwrap_or_default(),
            }
        })
    }

    /// Reads only the ports, and overlooks mistakes: a proxy goes on running beside a bad file, and
    /// commands must still find it.
    pub fn load_ports(&self, listen: &[Listen]) -> Result<Ports, ConfigError> {
        Source::skim(self, |file| serving::ports(file, listen))
    }
}
