//! From a request to a verdict.
//!
//! A request becomes [`Claim`]s, one for each rule that applies. [`Limiter::decide`] turns claims
//! into a [`Verdict`] at a given time and never sleeps; [`Limiter::admit`] does the waiting on the
//! real clock. A request that passes has a [`Ticket`], which is settled with the app's answer.

mod admit;
mod answer;
mod claim;
mod decide;
mod fair;
mod flight;
mod keeper;
mod seats;
mod stats;
#[cfg(test)]
mod tests;
mod ticket;

use std::{io, sync::Arc};

use tokio::sync::watch;

pub use answer::{Answer, go_duration, own_answer};
pub use claim::{Application, BadKey, Claim, Claims};
pub use decide::{Cause, Decision, Refused, Verdict};
pub use fair::{FairQueue, Place, Unfinished};
pub use flight::Line;
pub use keeper::Keeper;
pub use seats::Seat;
pub use stats::Outcome;
pub use ticket::{Reply, Ticket};

use self::{flight::Flight, seats::Seats, stats::Stats};
use crate::{
    algorithm::Micros,
    config::{Charging, Kind, Location, Policy, Refusal, Rule},
    log::Throttle,
    request::{Client, ClientPolicy, Key},
    store::{Balance, Clock, Gauge, Store, StoreError, Table},
};

/// One configuration's rules. A reload makes a new one, which shares state with the old.
pub struct Limiter {
    pub client: ClientPolicy,
    pub rules: Vec<Arc<Enforcer>>,
    /// The answer where no rule has its own.
    pub refusal: Refusal,
    pub shared: Arc<Shared>,
}

/// What outlives every reload.
pub struct Shared {
    pub store: Store,
    pub clock: Clock,
    seats: Arc<Seats>,
    /// Set at shutdown, to the last moment at which a held request can still go.
    closing: watch::Sender<Option<Micros>>,
    refusal_lines: Throttle<20>,
}

/// A rule, and its state.
pub struct Enforcer {
    pub rule: Rule,
    pub table: Arc<Table>,
    pub stats: Arc<Stats>,
    /// For the rule's own numbers, then each tier's. `None` is unlimited.
    gauges: Vec<Option<Gauge>>,
    flight: Arc<Flight>,
    shared: Arc<Shared>,
}

impl Limiter {
    /// A limiter on the store that `policy` names. A [`Keeper`] looks after its file.
    pub fn new(policy: Policy) -> io::Result<Self> {
        let clock = Clock::start();
        let store = match &policy.store.location {
            Location::Redis(config) => Store::shared(config, clock)?,
            _ => Store::default(),
        };
        Ok(Self::on(store, clock, policy))
    }

    /// A limiter that touches nothing outside the process, whatever store `policy` names.
    pub fn detached(policy: Policy) -> Self {
        Self::on(Store::default(), Clock::start(), policy)
    }

    fn on(store: Store, clock: Clock, policy: Policy) -> Self {
        let shared = Shared {
            store,
            clock,
            seats: Arc::default(),
            closing: watch::Sender::new(None),
            refusal_lines: Throttle::default(),
        };
        Self::build(policy, shared.into(), &[])
    }

    /// The limiter for a new policy. State follows each rule's name.
    pub fn reload(&self, policy: Policy, now: Micros) -> Self {
        let next = Self::build(policy, self.shared.clone(), &self.rules);
        self.shared.store.retune(now);
        next
    }

    fn build(policy: Policy, shared: Arc<Shared>, earlier: &[Arc<Enforcer>]) -> Self {
        let enforcer = |rule: Rule| {
            let namesake = earlier.iter().find(|old| old.rule.name == rule.name);
            Arc::new(Enforcer::new(rule, policy.store.max_keys, namesake.map(Arc::as_ref), shared.clone()))
        };
        let rules: Vec<_> = policy.rules.into_iter().map(enforcer).collect();
        shared.store.set_tables(rules.iter().map(|enforcer| enforcer.table.clone()).collect());
        Self { client: policy.client, rules, refusal: policy.refusal, shared }
    }

    /// Forgets what no longer matters, in one `parts`-th of the keys.
    pub fn sweep(&self, parts: usize, now: Micros) {
        self.shared.store.sweep(parts, now);
        for enforcer in &self.rules {
            enforcer.flight.sweep(now);
            enforcer.stats.sweep(now);
        }
    }
}

impl Shared {
    /// Turns away, now or when they come, the held requests that cannot go by `cutoff`.
    pub fn close(&self, cutoff: Micros) {
        self.closing.send_replace(Some(cutoff));
    }

    /// Room to hold one request, for as long as the result is kept.
    pub fn seat(&self, client: Option<Client>) -> Option<Seat> {
        self.seats.take(client)
    }

    /// Requests that are being held.
    pub fn held(&self) -> usize {
        self.seats.taken()
    }
}

impl Enforcer {
    fn new(rule: Rule, max_keys: usize, namesake: Option<&Self>, shared: Arc<Shared>) -> Self {
        let lineage = lineage(&rule);
        let (table, flight) = match namesake.filter(|old| old.table.lineage == lineage) {
            Some(old) => (old.table.clone(), old.flight.clone()),
            None => (Table::new(&rule.name, &lineage, max_keys).into(), Arc::default()),
        };
        let mut plans = Vec::new();
        if let Some(budget) = rule.budget() {
            plans.push(Some(("", budget.allowance.meter)));
            plans.extend(budget.tiers.iter().map(|tier| Some((tier.name.as_str(), tier.allowance?.meter))));
        }
        let mut limited = table.configure(max_keys, &plans.iter().flatten().copied().collect::<Vec<_>>()).into_iter();
        let gauges = plans.iter().map(|plan| plan.and_then(|_| limited.next())).collect();
        Self { rule, table, stats: namesake.map(|old| old.stats.clone()).unwrap_or_default(), gauges, flight, shared }
    }

    /// The numbers for a tier, or the rule's own. `None` if it is unlimited, or the rule has no budget.
    pub fn gauge(&self, tier: Option<usize>) -> Option<&Gauge> {
        self.gauges.get(tier.map_or(0, |tier| tier + 1))?.as_ref()
    }

    /// The places, or the reserved cost, that a key has on this node.
    pub fn in_flight(&self, key: Key) -> u64 {
        self.flight.amount(key)
    }

    /// Where a key stands, in budget or in places. `None` if the rule sets it no bound.
    pub async fn inspect(&self, key: Key, tier: Option<usize>, now: Micros) -> Result<Option<Balance>, StoreError> {
        match (&self.rule.kind, self.gauge(tier)) {
            (&Kind::Places { count, .. }, _) => Ok(Some(Balance {
                size: count,
                remaining: count.saturating_sub(self.in_flight(key)),
                next: 0,
                reset: 0,
                banned: 0,
            })),
            (_, Some(gauge)) => self.shared.store.inspect(gauge, key, now).await.map(Some),
            (_, None) => Ok(None),
        }
    }

    /// Forgets a key's counts and ban. True if there was anything to forget.
    pub async fn reset(&self, key: Key) -> Result<bool, StoreError> {
        self.flight.forget_turns(key);
        self.stats.forget(key);
        self.shared.store.reset(&self.table, key).await
    }
}

/// What a rule's stored counts mean. They are found by this text, so its spelling must never change.
fn lineage(rule: &Rule) -> String {
    let kind = match &rule.kind {
        Kind::Budget(budget) if budget.charging == Charging::AppTime => "app-time",
        // The default depends on the period, and a change of numbers must not start afresh.
        Kind::Budget(budget) if !budget.algorithm_is_named => "default",
        Kind::Budget(budget) => budget.algorithm.name(),
        Kind::Places { .. } => "concurrency",
        Kind::Deny => "deny",
    };
    // Bans that a rehearsal handed out must not come into force with the rule.
    let rehearsal = rule.dry_run && rule.budget().is_some_and(|budget| budget.ban_for.is_some());
    let key: Vec<_> = rule.key.0.iter().map(ToString::to_string).collect();
    format!("{kind} {}{}", key.join(","), if rehearsal { " dry-run" } else { "" })
}
