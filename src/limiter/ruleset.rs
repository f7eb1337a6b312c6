//! One configuration's rules, and how a reload carries their state over.

use std::{collections::HashMap, io, net::IpAddr, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Method, Response, StatusCode, Uri};

use super::{response::error_response, rule::ActiveRule, state::LimiterState};
use crate::{
    algorithm::Timestamp,
    config::{DEFAULT_MAX_KEYS, Location, Policy, Refusal, Rule},
    request::{Client, ClientPolicy, Facts, Needs, PathTooComplex, Router},
    store::{Clock, Store},
};

/// One configuration's rules. A reload makes a new one, which shares state with the old.
pub struct Limiter {
    client_policy: ClientPolicy,
    router: Router,
    needs: Needs,
    rules: Vec<Arc<ActiveRule>>,
    /// The settings for responses that are down to no rule.
    pub(super) refusal: Refusal,
    pub(super) state: Arc<LimiterState>,
}

impl Limiter {
    /// A limiter on the store that `policy` names. It needs a [`super::Maintenance`] beside it.
    pub fn new(policy: Policy) -> io::Result<Self> {
        let clock = Clock::start();
        let store = match &policy.store.location {
            #[cfg(feature = "redis")]
            Location::Redis(config) => Store::on_redis(config, clock)?,
            _ => Store::in_memory(),
        };
        Ok(Self::build(policy, LimiterState::new(store, clock).into(), &[]))
    }

    /// A limiter that touches nothing outside the process, whatever store `policy` names.
    pub fn detached(policy: Policy) -> Self {
        Self::build(policy, LimiterState::new(Store::in_memory(), Clock::start()).into(), &[])
    }

    /// The limiter for a new policy. State follows each rule's name.
    pub fn reload(&self, policy: Policy, now: Timestamp) -> Self {
        let next = Self::build(policy, self.state.clone(), &self.rules);
        self.state.store.migrate_records(now);
        next
    }

    fn build(policy: Policy, state: Arc<LimiterState>, previous_rules: &[Arc<ActiveRule>]) -> Self {
        let needs = policy.rules.iter().map(Rule::needs).fold(policy.router.needs(), Needs::union);
        let previous_rules: HashMap<&str, &ActiveRule> =
            previous_rules.iter().map(|rule| (rule.name(), rule.as_ref())).collect();
        let max_keys = policy.store.max_keys.unwrap_or(DEFAULT_MAX_KEYS);
        let mut rules = Vec::new();
        for (index, rule) in policy.rules.into_iter().enumerate() {
            let previous = previous_rules.get(rule.name.as_str()).copied();
            rules.push(Arc::new(ActiveRule::new(rule, index, max_keys, previous, state.clone())));
        }
        state.store.set_tables(rules.iter().map(|rule| rule.table.clone()).collect(), state.clock.now());
        Self { client_policy: policy.client, router: policy.router, needs, rules, refusal: policy.refusal, state }
    }

    pub fn rules(&self) -> &[Arc<ActiveRule>] {
        &self.rules
    }

    pub fn client_policy(&self) -> &ClientPolicy {
        &self.client_policy
    }

    pub fn clock(&self) -> Clock {
        self.state.clock
    }

    pub fn now(&self) -> Timestamp {
        self.state.clock.now()
    }

    /// Whose request it is that came from `peer` with these headers.
    pub fn identify(&self, peer: IpAddr, headers: &HeaderMap) -> Client {
        self.client_policy.identify(peer, headers)
    }

    /// What the rules are to know about a request.
    pub fn facts<'a>(
        &'a self,
        method: &'a Method,
        uri: &'a Uri,
        headers: &'a HeaderMap,
        client: Option<Client>,
    ) -> Result<Facts<'a>, PathTooComplex> {
        Facts::new(method, uri, headers, client, &self.router, self.needs)
    }

    /// A response of Penstock's own that is down to no rule, in a type that the request accepts.
    pub fn error_response(&self, status: StatusCode, detail: Option<&str>, request: &HeaderMap) -> Response<Bytes> {
        error_response(status, detail, request, &self.refusal.cors)
    }

    /// Rejects, now or when they come, the waiting requests that cannot be sent by `cutoff`.
    pub fn begin_shutdown(&self, cutoff: Timestamp) {
        self.state.shutdown.begin(cutoff);
    }

    /// The result of `work`, unless `deadline` or a shutdown's cutoff comes first.
    pub async fn timeout_at<T>(&self, deadline: Timestamp, work: impl Future<Output = T>) -> Option<T> {
        self.state.shutdown.timeout_at(deadline, work).await
    }

    /// Forgets what no longer matters, in one `parts`-th of the keys.
    pub fn sweep(&self, parts: usize, now: Timestamp) {
        self.state.store.sweep(parts, now);
        for rule in &self.rules {
            rule.in_flight.sweep(now);
            rule.stats.sweep(now);
        }
    }

    #[cfg(any(test, fuzzing))]
    pub fn store(&self) -> &Store {
        &self.state.store
    }
}
