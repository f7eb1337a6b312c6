//! From TOML to checked, typed values. Every mistake is reported with its place.

mod budget;
mod describe;
mod fields;
mod lists;
mod matcher;
mod mistake;
mod node;
mod refusal;
mod route;
mod rule;
mod schema;
mod serving;
mod source;
mod store;
#[cfg(test)]
mod tests;
mod tls;

use std::path::{Path, PathBuf};

pub use budget::{APP_TIME_TOKEN, Algorithm, Allowance, Budget, Charging};
pub use describe::warnings;
pub use mistake::ConfigError;
pub use refusal::{Cors, Refusal};
pub use route::{Endpoint, HostHeader, Route};
pub use rule::{Kind, Rule};
pub use schema::schema;
pub use serving::{AccessLog, Admin, Listen, Log, Timeouts};
pub use source::Stamps;
pub use store::{Location, OnError, RedisConfig, StoreConfig, Topology};
pub use tls::Tls;

use crate::request::ClientPolicy;
use node::Table;
use source::Source;

/// Where a configuration comes from.
#[derive(Clone, Debug)]
pub enum Origin {
    File(PathBuf),
    /// TOML in memory. Its paths are relative to the working directory.
    Text(String),
}

/// All that the limiter needs: the part of a file that the proxy and the tower layer share.
#[derive(Clone, Debug)]
pub struct Policy {
    pub client: ClientPolicy,
    pub rules: Vec<Rule>,
    /// The answer where no rule has its own.
    pub refusal: Refusal,
    pub store: StoreConfig,
}

/// Where a proxy listens: all that commands need in order to find it.
#[derive(Clone, Debug, PartialEq)]
pub struct Ports {
    pub listen: Vec<Listen>,
    pub admin: Option<Admin>,
}

/// A whole file.
#[derive(Clone, Debug)]
pub struct Config {
    pub policy: Policy,
    pub routes: Vec<Route>,
    pub ports: Ports,
    pub tls: Option<Tls>,
    pub threads: Option<usize>,
    pub max_connections: usize,
    pub max_connections_per_ip: usize,
    pub proxy_protocol: bool,
    pub timeouts: Timeouts,
    pub log: Log,
}

impl Origin {
    pub fn path(&self) -> Option<&Path> {
        if let Self::File(path) = self { Some(path) } else { None }
    }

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
            let routes = route::read_all(file, &own);
            let (client, proxy_protocol) = serving::client(file);
            Config {
                policy: policy(file, client, &route::names(file)),
                routes,
                ports,
                tls,
                threads: file.read("threads", |node| node.integer(1..=1024)),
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

    /// Reads the tower layer's configuration, in which a proxy's settings are mistakes.
    pub fn load_policy(&self) -> Result<Policy, ConfigError> {
        const WHY: &str = "only the proxy can honour this; the layer takes [rule], [client], [refusal] and [store]";
        let read = |file: &Table<'_>| {
            file.allow_only(&["rule", "client", "refusal", "store"], WHY);
            if let Some(setting) = file.get("client").and_then(|client| client.child("proxy_protocol")) {
                setting.reject(format!("`proxy_protocol` does not apply here: {WHY}"));
            }
            policy(file, serving::client(file).0, &[])
        };
        Source::read(self, read).0
    }
}

fn policy(file: &Table<'_>, client: ClientPolicy, routes: &[String]) -> Policy {
    let refusal = file.read("refusal", |node| refusal::read(node, Refusal::default())).unwrap_or_default();
    let tables = file.get("rule").map(|rules| rules.entries());
    if tables.as_ref().is_none_or(Vec::is_empty) {
        file.reject("there is no rule: add one, such as [rule.everyone] with limit = \"100/min\"");
    }
    let rules = tables.into_iter().flatten().filter_map(|node| rule::read(node, &refusal, routes)).collect();
    Policy { client, rules, refusal, store: file.read("store", store::read).unwrap_or_default() }
}
