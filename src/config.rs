//! From TOML to checked, typed values. Every mistake is reported with its place.

mod budget;
mod client;
mod describe;
mod fields;
mod limit;
mod lists;
mod matcher;
mod mistake;
mod node;
#[cfg(any(feature = "proxy", feature = "redis"))]
mod pem;
#[cfg(feature = "proxy")]
mod proxy;
#[cfg(feature = "redis")]
mod redis;
mod refusal;
#[cfg(feature = "proxy")]
mod route;
mod rule;
#[cfg(feature = "proxy")]
mod schema;
#[cfg(feature = "proxy")]
mod serving;
mod shape;
mod source;
mod store;
#[cfg(all(test, feature = "proxy"))]
mod tests;
mod tier;
#[cfg(feature = "proxy")]
mod tls;
#[cfg(any(feature = "proxy", feature = "redis"))]
mod trust;
mod warnings;

use std::path::{Path, PathBuf};

#[cfg(feature = "redis")]
pub use self::redis::{Login, OnError, RedisConfig, Topology};
pub use budget::{APP_TIME_TOKEN, Algorithm, Allowance, Budget, Charging};
use lists::List;
pub use mistake::ConfigError;
pub use refusal::{Cors, Refusal};
pub use rule::{Kind, Rule};
pub use source::Stamps;
pub use store::{DEFAULT_MAX_KEYS, Location, StoreConfig};
pub use warnings::warnings;

use self::{matcher::RouteNames, node::Section, source::Source};
#[cfg(feature = "proxy")]
pub use self::{
    proxy::Config,
    route::{Endpoint, HostHeader, Member, Route, Upstream},
    schema::schema,
    serving::{AccessLogTarget, Listen, Log, Ports, Timeouts},
};
use crate::request::{ClientPolicy, Input, Router};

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
    pub router: Router,
    pub rules: Vec<Rule>,
    /// The answer where no rule has its own.
    pub refusal: Refusal,
    pub store: StoreConfig,
    /// What the lists of addresses and keys had.
    pub lists: Vec<List>,
}

impl Policy {
    /// What the rules' keys are read from.
    pub fn key_inputs(&self) -> impl Iterator<Item = Input> {
        self.rules.iter().flat_map(|rule| rule.key.inputs())
    }
}

impl Origin {
    pub fn path(&self) -> Option<&Path> {
        if let Self::File(path) = self { Some(path) } else { None }
    }

    /// Reads the tower layer's configuration, in which a proxy's settings are mistakes.
    pub fn load_policy(&self) -> Result<Policy, ConfigError> {
        const WHY: &str = "only the proxy can honour this; the layer takes [rule], [client], [refusal] and [store]";
        let read = |file: &Section<'_>| {
            file.allow_only(&["rule", "client", "refusal", "store"], WHY);
            if let Some(setting) = file.get("client").and_then(|client| client.child("proxy_protocol")) {
                setting.reject(format!("`proxy_protocol` does not apply here: {WHY}"));
            }
            read_policy(file, client::read(file).0, &RouteNames::new())
        };
        Source::read(self, read).0
    }
}

fn read_policy(file: &Section<'_>, client: ClientPolicy, routes: &RouteNames) -> Policy {
    let refusal = file.read("refusal", |node| refusal::read(node, Refusal::default())).unwrap_or_default();
    let tables = file.get("rule").map(|rules| rules.entries());
    if tables.as_ref().is_none_or(Vec::is_empty) {
        file.reject("there is no rule: add one, such as [rule.everyone] with limit = \"100/min\"");
    }
    let rules = tables.into_iter().flatten().filter_map(|node| rule::read(node, &refusal, routes)).collect();
    Policy {
        client,
        router: Router::default(),
        rules,
        refusal,
        store: file.read("store", store::read).unwrap_or_default(),
        lists: file.node.source.take_lists(),
    }
}
