//! A rule in force, with its state.

use std::sync::{Arc, atomic::AtomicBool};

use ipnet::IpNet;

use super::{bandwidth::BandwidthTable, cost::FieldTree, in_flight::InFlight, state::LimiterState, stats::RuleStats};
use crate::{
    algorithm::{Span, Timestamp},
    config::{Charging, CostSource, Kind, Rule},
    request::Key,
    store::{Balance, ExpiringSet, Member, StoreError, Table, TableHandle, WhenFull},
};

pub struct ActiveRule {
    pub config: Rule,
    /// Its position among the file's rules.
    pub index: usize,
    pub table: Arc<Table>,
    pub stats: Arc<RuleStats>,
    /// The addresses that it has banned from the whole site. `None` if it bans none.
    pub site_bans: Option<Arc<ExpiringSet>>,
    pub(super) in_flight: Arc<InFlight>,
    /// Present for a `bandwidth` rule.
    pub(super) transfers: Option<Arc<BandwidthTable>>,
    /// Present with `cost_field`.
    pub(super) cost_fields: Option<FieldTree>,
    pub(super) state: Arc<LimiterState>,
    /// An answer has had no cost where one was expected, or one that is not a number.
    pub(super) has_logged_bad_cost: AtomicBool,
    /// For the rule's own numbers. `None` if it has no budget.
    own_handle: Option<TableHandle>,
    /// For each tier's numbers. `None` is unlimited.
    tier_handles: Vec<Option<TableHandle>>,
}

impl ActiveRule {
    /// `previous` is the rule that had this name before a reload. Its state carries over if it
    /// still means the same.
    pub(super) fn new(
        config: Rule,
        index: usize,
        max_keys: usize,
        previous: Option<&Self>,
        state: Arc<LimiterState>,
    ) -> Self {
        let state_id = state_id(&config);
        let (table, in_flight, mut transfers) = match previous {
            Some(previous) if previous.table.state_id == state_id => {
                (previous.table.clone(), previous.in_flight.clone(), previous.transfers.clone())
            }
            _ => (Arc::new(Table::new(&config.name, &state_id, max_keys)), Arc::default(), None),
        };
        if let Kind::Bandwidth(bandwidth) = config.kind {
            transfers.get_or_insert_with(|| BandwidthTable::new(bandwidth).into()).reconfigure(bandwidth);
        }
        let cost_fields = match config.cost_source() {
            Some(CostSource::Fields(paths)) => Some(FieldTree::new(paths)),
            _ => None,
        };
        table.reconfigure(max_keys);
        let mut own_handle = None;
        let mut tier_handles = Vec::new();
        if let Some(budget) = config.budget() {
            own_handle = Some(TableHandle::new(&table, "", budget.allowance.meter));
            for tier in &budget.tiers {
                tier_handles
                    .push(tier.allowance.map(|allowance| TableHandle::new(&table, &tier.name, allowance.meter)));
            }
        }
        let stats = previous.map(|previous| previous.stats.clone()).unwrap_or_default();
        let mut site_bans = None;
        if config.site_ban.is_some() && !config.dry_run {
            let new = || ExpiringSet::new(format!("bans:{}", config.name), WhenFull::Evict).into();
            site_bans = Some(previous.and_then(|previous| previous.site_bans.clone()).unwrap_or_else(new));
        }
        Self {
            config,
            index,
            table,
            stats,
            site_bans,
            in_flight,
            transfers,
            cost_fields,
            state,
            has_logged_bad_cost: false.into(),
            own_handle,
            tier_handles,
        }
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// The keys that it remembers on this node.
    pub fn keys(&self) -> usize {
        self.transfers.as_ref().map_or_else(|| self.table.keys(), |transfers| transfers.len())
    }

    /// Forgets what no longer matters, outside its table. Up to `max_resting` keys keep a burst that they have spent.
    pub(super) fn sweep(&self, max_resting: usize, now: Timestamp) {
        self.in_flight.sweep(now);
        self.stats.sweep(now);
        if let Some(transfers) = &self.transfers {
            transfers.sweep(max_resting, now);
        }
    }

    /// The table with a tier's numbers, or the rule's own. `None` if there are none to keep to.
    pub(super) fn handle(&self, tier: Option<usize>) -> Option<&TableHandle> {
        match tier {
            Some(tier) => self.tier_handles[tier].as_ref(),
            None => self.own_handle.as_ref(),
        }
    }

    /// What this node last knew of a key's budget. `None` if it has none, or no bound on it.
    pub fn balance(&self, key: Key, tier: Option<usize>, now: Timestamp) -> Option<Balance> {
        Some(self.state.store.balance(self.handle(tier)?, key, now))
    }

    /// What a key has left of its budget or its places. `None` if the rule sets it no bound.
    pub async fn inspect(&self, key: Key, tier: Option<usize>, now: Timestamp) -> Result<Option<Balance>, StoreError> {
        if let Kind::Places { count, .. } = self.config.kind {
            let remaining = count.saturating_sub(self.in_flight.amount(key));
            return Ok(Some(Balance { size: count, remaining, next: Span::ZERO, reset: Span::ZERO, banned: None }));
        }
        let Some(handle) = self.handle(tier) else { return Ok(None) };
        self.state.store.inspect(handle, key, now).await.map(Some)
    }

    /// Up to `most` of its site-wide bans and how much longer each lasts, the newest first.
    pub fn banned_networks(&self, most: usize, now: Timestamp) -> Vec<(IpNet, Span)> {
        let members = self.site_bans.iter().flat_map(|bans| bans.list(most, now));
        members
            .filter_map(
                |(member, span)| if let Member::Network(network) = member { Some((network, span)) } else { None },
            )
            .collect()
    }

    /// Forgets a key's counts and ban. True if there was anything to forget.
    pub async fn reset(&self, key: Key) -> Result<bool, StoreError> {
        self.in_flight.forget_turns(key);
        self.stats.forget(key);
        self.state.store.reset(&self.table, key).await
    }
}

/// What a rule's stored counts mean. They are found by this text, so its spelling must never change.
fn state_id(rule: &Rule) -> String {
    let kind = match &rule.kind {
        Kind::Budget(budget) if budget.charging == Charging::AppTime => "app-time",
        // The default depends on the period, and a change of numbers must not start afresh.
        Kind::Budget(budget) if !budget.algorithm_is_named => "default",
        Kind::Budget(budget) => budget.algorithm.name(),
        Kind::Places { .. } => "concurrency",
        Kind::Bandwidth(_) => "bandwidth",
        Kind::Deny => "deny",
    };
    let mut id = format!("{kind} {}", rule.key.id());
    // Bans that a dry run handed out must not come into force with the rule.
    if rule.dry_run && rule.bans_keys() {
        id.push_str(" dry-run");
    }
    id
}
