//! One configuration's rules, and how a reload carries their state over.

use std::{collections::HashMap, io, net::IpAddr, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Method, Response, StatusCode, Uri};

use super::{
    challenge::ActiveChallenge,
    pause::Pause,
    regulars::Regulars,
    response::{error_response, refusal_response},
    rule::ActiveRule,
    state::LimiterState,
};
use crate::{
    algorithm::{Span, Timestamp},
    config::{DEFAULT_MAX_KEYS, Location, Policy, Refusal},
    request::{Client, ClientPolicy, Databases, Facts, Key, Needs, PathTooComplex, Router},
    store::{Clock, ExpiringSet, Store, WhenFull},
};

/// The bound on each table that is no rule's keys: regulars, site-wide bans, passes and bandwidth.
pub fn max_clients(max_keys: usize) -> usize {
    (max_keys / 10).max(1000)
}

/// One configuration's rules. A reload makes a new one, which shares state with the old.
pub struct Limiter {
    client_policy: ClientPolicy,
    databases: Databases,
    router: Router,
    needs: Needs,
    rules: Vec<Arc<ActiveRule>>,
    /// Those of them that have site-wide bans.
    banning_rules: Vec<Arc<ActiveRule>>,
    /// By the name of each route that has a queue.
    regulars: HashMap<String, Arc<Regulars>>,
    /// The upstreams that are paused, if any can be.
    paused: Option<Arc<ExpiringSet>>,
    challenge: Option<ActiveChallenge>,
    max_clients: usize,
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
        Ok(Self::build(policy, LimiterState::new(store, clock).into(), None))
    }

    /// A limiter that touches nothing outside the process, whatever store `policy` names.
    pub fn detached(policy: Policy) -> Self {
        Self::build(policy, LimiterState::new(Store::in_memory(), Clock::start()).into(), None)
    }

    /// The limiter for a new policy. State follows each rule's name.
    pub fn reload(&self, policy: Policy, now: Timestamp) -> Self {
        let next = Self::build(policy, self.state.clone(), Some(self));
        self.state.store.migrate_records(now);
        next
    }

    fn build(policy: Policy, state: Arc<LimiterState>, previous: Option<&Self>) -> Self {
        let needs = policy.needs();
        let max_keys = policy.store.max_keys.unwrap_or(DEFAULT_MAX_KEYS);
        let challenge = policy.challenge_in_use().map(|config| {
            ActiveChallenge::new(config, max_clients(max_keys), previous.and_then(Self::challenge), state.clone())
        });
        let mut regulars = HashMap::new();
        for queue in policy.queues {
            let known = previous.and_then(|previous| previous.regulars(&queue.route)).cloned();
            let of_route = known.unwrap_or_else(|| Regulars::new(&queue.route).into());
            regulars.insert(queue.route, of_route);
        }
        // A reload keeps the set even if it is no longer needed, so that the store hears of the pauses that this ends.
        let known = previous.and_then(|previous| previous.paused.clone());
        let paused =
            known.or_else(|| policy.has_pauses.then(|| ExpiringSet::new("paused".into(), WhenFull::Evict).into()));
        let previous_rules: HashMap<&str, &ActiveRule> =
            previous.into_iter().flat_map(Self::rules).map(|rule| (rule.name(), rule.as_ref())).collect();
        let mut rules = Vec::new();
        for (index, rule) in policy.rules.into_iter().enumerate() {
            let previous = previous_rules.get(rule.name.as_str()).copied();
            rules.push(Arc::new(ActiveRule::new(rule, index, max_keys, previous, state.clone())));
        }
        let limiter = Self {
            client_policy: policy.client,
            databases: policy.databases,
            router: policy.router,
            needs,
            banning_rules: rules.iter().filter(|rule| rule.site_bans.is_some()).cloned().collect(),
            rules,
            regulars,
            paused,
            challenge,
            max_clients: max_clients(max_keys),
            refusal: policy.refusal,
            state,
        };
        limiter.register_state();
        limiter
    }

    /// Has the store sweep and save this limiter's tables and sets, and no others.
    fn register_state(&self) {
        let mut tables: Vec<_> = self.rules.iter().map(|rule| rule.table.clone()).collect();
        tables.extend(self.challenge.iter().flat_map(ActiveChallenge::tables));
        self.state.store.set_tables(tables, self.now());

        let mut sets: Vec<_> = self.rules.iter().filter_map(|rule| rule.site_bans.clone()).collect();
        sets.extend(self.regulars.values().map(|regulars| regulars.set.clone()));
        sets.extend(self.paused.clone());
        for set in &sets {
            set.set_capacity(self.max_clients);
        }
        self.state.store.set_sets(sets);
    }

    pub fn rules(&self) -> &[Arc<ActiveRule>] {
        &self.rules
    }

    pub(super) fn banning_rules(&self) -> impl Iterator<Item = &ActiveRule> {
        self.banning_rules.iter().map(Arc::as_ref)
    }

    pub fn has_queues(&self) -> bool {
        !self.regulars.is_empty()
    }

    pub fn has_pauses(&self) -> bool {
        self.paused.is_some()
    }

    /// `None` if the route has no queue.
    pub fn regulars(&self, route: &str) -> Option<&Arc<Regulars>> {
        self.regulars.get(route)
    }

    /// The pauses of the upstream that has this name on every node. `None` if the policy has none.
    pub fn pause_of(&self, upstream: &str) -> Option<Pause> {
        Some(Pause::new(self.paused.clone()?, Key::of_text(upstream), self.state.clone()))
    }

    /// `None` if no rule and no queue uses `challenge`.
    pub fn challenge(&self) -> Option<&ActiveChallenge> {
        self.challenge.as_ref()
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
        let mut facts = Facts::new(method, uri, headers, client, &self.router, self.needs)?;
        // An obscured client's address is only its proxy's.
        if self.needs.geo
            && let Some(client) = client.filter(|client| !client.obscured)
        {
            facts.geo = self.databases.look_up(client.counted_address());
        }
        if let Some(challenge) = &self.challenge {
            facts.pass = challenge.pass_in(headers);
        }
        Ok(facts)
    }

    /// A refusal that is down to no rule. `cause` stands where a rule's name would.
    pub fn refusal_response(&self, cause: &str, wait: Span, request: &HeaderMap) -> Response<Bytes> {
        refusal_response(&self.refusal, cause, Some(wait), None, request)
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
            rule.sweep(self.max_clients, now);
        }
    }

    #[cfg(any(test, fuzzing))]
    pub fn store(&self) -> &Store {
        &self.state.store
    }
}
