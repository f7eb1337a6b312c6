//! From TOML to checked, typed values. Every mistake is reported with its place.

mod bandwidth;
mod budget;
mod challenge;
mod client;
mod crawlers;
mod databases;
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
mod size;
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
pub use budget::{APP_TIME_TOKEN, Algorithm, Allowance, Budget, Charging, CostSource};
pub use challenge::{Challenge, FORM_PLACEHOLDER};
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
    route::{Concurrency, Endpoint, HostHeader, Member, Route, Upstream},
    schema::schema,
    serving::{AccessLogTarget, Listen, Log, Ports, Timeouts},
};
use crate::request::{ClientPolicy, Databases, Input, KeySpec, Needs, Router};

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
    pub databases: Databases,
    pub router: Router,
    pub rules: Vec<Rule>,
    pub queues: Vec<Queue>,
    /// Whether any upstream has `obey_retry_after`.
    pub has_pauses: bool,
    /// `None` if the file has no `[challenge]`, and no rule or queue uses one.
    pub challenge: Option<Challenge>,
    /// The answer where no rule has its own.
    pub refusal: Refusal,
    pub store: StoreConfig,
    /// What the lists of addresses and keys had.
    pub lists: Vec<List>,
}

/// How an upstream with `concurrency` tells its clients apart.
#[derive(Clone, Debug)]
pub struct Queue {
    pub route: String,
    pub fair_by: KeySpec,
    pub challenge: bool,
}

/// When an upstream's place is freed, and `app_time` stops counting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Streams {
    /// At the end of the answer, or earlier if it is a stream or its client is slow.
    Release,
    /// Only at the end of the answer.
    Hold,
}

impl Policy {
    /// What the keys of rules and queues are read from.
    pub fn key_inputs(&self) -> impl Iterator<Item = Input> {
        let keys = self.rules.iter().map(|rule| &rule.key).chain(self.queues.iter().map(|queue| &queue.fair_by));
        keys.flat_map(KeySpec::inputs)
    }

    pub fn needs(&self) -> Needs {
        let needs = self.rules.iter().map(Rule::needs).chain(self.queues.iter().map(|queue| queue.fair_by.needs()));
        needs.fold(self.router.needs(), Needs::union)
    }

    /// The check page's settings, if a rule or a queue can show it.
    pub fn challenge_in_use(&self) -> Option<&Challenge> {
        self.challenge.as_ref().filter(|_| uses_challenge(&self.rules, &self.queues))
    }
}

fn uses_challenge(rules: &[Rule], queues: &[Queue]) -> bool {
    rules.iter().any(|rule| rule.challenge) || queues.iter().any(|queue| queue.challenge)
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
            let rules = file.get("rule").map(|rules| rules.entries()).unwrap_or_default();
            for setting in rules.iter().filter_map(|rule| rule.child("challenge")) {
                setting.reject("`challenge` does not apply here: only the proxy can serve the check page");
            }
            for setting in rules.iter().filter_map(|rule| rule.child("bandwidth")) {
                setting.reject("`bandwidth` does not apply here: only the proxy can slow uploads and WebSockets");
            }
            require_a_rule(file, "");
            read_policy(file, client::read(file).0, databases::read(file), &RouteNames::new(), Vec::new())
        };
        Source::read(self, read).0
    }
}

/// `alternative` is what else would do, after a comma.
fn require_a_rule(file: &Section<'_>, alternative: &str) {
    if file.get("rule").is_none_or(|rules| rules.entries().is_empty()) {
        file.reject(format!(
            "there is no rule: add one, such as [rule.everyone] with limit = \"100/min\"{alternative}"
        ));
    }
}

fn read_policy(
    file: &Section<'_>,
    client: ClientPolicy,
    databases: Databases,
    routes: &RouteNames,
    queues: Vec<Queue>,
) -> Policy {
    let refusal = file.read("refusal", |node| refusal::read(node, Refusal::default())).unwrap_or_default();
    let tables = file.get("rule").map(|rules| rules.entries()).unwrap_or_default();
    let rules: Vec<_> = tables.into_iter().filter_map(|node| rule::read(node, &refusal, routes)).collect();
    let mut challenge = file.read("challenge", challenge::read);
    if uses_challenge(&rules, &queues) {
        challenge.get_or_insert_default();
    }
    Policy {
        client,
        databases,
        router: Router::default(),
        rules,
        queues,
        has_pauses: false,
        challenge,
        refusal,
        store: file.read("store", store::read).unwrap_or_default(),
        lists: file.node.source.take_lists(),
    }
}
