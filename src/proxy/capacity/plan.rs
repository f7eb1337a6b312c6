//! How `max_memory` is divided.

use std::fmt;

use bytesize::ByteSize;

use super::machine::Machine;
use crate::{
    config::{Config, DEFAULT_MAX_KEYS, Kind, Rule},
    limiter::{ActiveChallenge, BandwidthTable, Regulars, max_clients},
    store::{ExpiringSet, Table},
};

/// The binary, logs and the admin port.
const PROGRAM: usize = 8_000_000;
const THREAD: usize = 500_000;
const RULE_OR_ROUTE: usize = 4_000;

/// One part in so many is left free, for the allocator's gaps and for what comes between two measurements.
const MARGIN_PART: usize = 8;

/// Of the rest, keys get at most one part in so many, unless `max_keys` is written.
const KEYS_PART: usize = 3;

/// However many keys there are to be, traffic keeps one part in so many of the rest.
const TRAFFIC_PART: usize = 4;

/// Below these, Penstock would be of no use. They are kept even where they do not fit.
const LEAST_REST: usize = 8_000_000;
const LEAST_KEYS: usize = 1_000;

/// All sizes are in bytes.
#[derive(Clone, Debug)]
pub struct MemoryPlan {
    pub max_memory: usize,
    /// The most that all rules' keys take.
    pub keys: usize,
    /// For connections, requests and buffers.
    pub traffic: usize,
    /// For the program itself, and the margin.
    pub program: usize,
    /// For each rule.
    pub max_keys: usize,
    pub(super) machine: Machine,
    is_written: bool,
    max_keys_is_written: bool,
}

impl MemoryPlan {
    pub fn new(config: &Config, machine: Machine) -> Self {
        let default = machine.container_limit.map_or(machine.memory / 2, |limit| limit / 4 * 3);
        let max_memory = config.max_memory.unwrap_or(default);
        let parts = config.policy.rules.len() + config.routes.len();
        let fixed = PROGRAM + THREAD * config.thread_count() + RULE_OR_ROUTE * parts + config.policy.databases.bytes();
        let program = fixed + max_memory / MARGIN_PART;
        let rest = max_memory.saturating_sub(program).max(LEAST_REST);

        let all_keys = |max_keys| {
            config
                .policy
                .rules
                .iter()
                .map(|rule| Self::bytes_for(rule, max_keys, config))
                .fold(bytes_for_visitors(max_keys, config), usize::saturating_add)
        };
        let written_keys = config.policy.store.max_keys;
        let max_keys = written_keys.unwrap_or_else(|| most_keys(|count| all_keys(count) <= rest / KEYS_PART));
        let keys = all_keys(max_keys);
        Self {
            max_memory,
            keys,
            traffic: rest.saturating_sub(keys).max(rest / TRAFFIC_PART),
            program,
            max_keys,
            machine,
            is_written: config.max_memory.is_some(),
            max_keys_is_written: written_keys.is_some(),
        }
    }

    /// The most that one rule's keys take.
    pub fn bytes_for(rule: &Rule, max_keys: usize, config: &Config) -> usize {
        if let Kind::Bandwidth(_) = rule.kind {
            let keys = if rule.key.is_global() { 1 } else { max_clients(max_keys) };
            return keys * BandwidthTable::BYTES_PER_KEY;
        }
        let site_bans = if rule.site_ban.is_some() { max_clients(max_keys) * ExpiringSet::BYTES_PER_MEMBER } else { 0 };
        let Some(budget) = rule.budget() else { return site_bans };
        let keys = if rule.key.is_global() && !rule.challenge { 1 } else { max_keys };
        let bans = rule.bans_keys();
        let on_redis = config.policy.store.location.is_redis();
        let allowances = budget.tiers.iter().filter_map(|tier| tier.allowance).chain([budget.allowance]);
        let table = allowances.map(|allowance| Table::bytes_for(keys, &allowance.meter, bans, on_redis)).max();
        table.unwrap_or(0).saturating_add(site_bans)
    }

    fn total(&self) -> usize {
        self.program.saturating_add(self.keys).saturating_add(self.traffic)
    }

    /// The resident memory above which room is made. Keys that cannot fit raise it, or they would
    /// leave nothing for traffic.
    pub(super) fn ceiling(&self) -> usize {
        self.total().max(self.max_memory) - self.max_memory / MARGIN_PART
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.total() > self.max_memory {
            let fix = if self.max_keys_is_written && self.keys > self.traffic {
                "Lower `max_keys`"
            } else {
                "Have fewer rules or `threads`"
            };
            warnings.push(format!(
                "Penstock may take {}, which is over `max_memory` ({}). {fix}, or give it more memory.",
                size(self.total()),
                size(self.max_memory)
            ));
        }
        let (available, whose) = match self.machine.container_limit {
            Some(limit) => (limit, "container's limit of"),
            None => (self.machine.memory, "machine's"),
        };
        if self.max_memory > available {
            warnings.push(format!(
                "`max_memory` is over the {whose} {}, so a flood can have Penstock killed. Lower it, or leave it out.",
                size(available)
            ));
        }
        warnings
    }
}

/// The most that queues' regulars and the counts of passes take.
fn bytes_for_visitors(max_keys: usize, config: &Config) -> usize {
    let policy = &config.policy;
    let clients = max_clients(max_keys);
    let passes = |challenge| ActiveChallenge::bytes_for(challenge, clients, policy.store.location.is_redis());
    policy.queues.len() * clients * Regulars::BYTES_PER_CLIENT + policy.challenge_in_use().map_or(0, passes)
}

/// The highest count up to the default for which `fits` holds, in round figures.
fn most_keys(fits: impl Fn(usize) -> bool) -> usize {
    let counts: Vec<usize> = (LEAST_KEYS..=DEFAULT_MAX_KEYS).step_by(LEAST_KEYS).collect();
    counts[counts.partition_point(|&count| fits(count)).saturating_sub(1)]
}

fn size(bytes: usize) -> impl fmt::Display {
    ByteSize(bytes as u64).display().si()
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = match self.machine.container_limit {
            _ if self.is_written => "`max_memory`",
            Some(_) => "three quarters of the container's limit",
            None => "half of the machine's",
        };
        let lowered =
            if self.max_keys < DEFAULT_MAX_KEYS && !self.max_keys_is_written { ", lowered to fit" } else { "" };
        write!(f, "up to {} ({source}): ", size(self.max_memory))?;
        write!(f, "{} for keys ({} a rule{lowered}), ", size(self.keys), self.max_keys)?;
        write!(f, "{} for connections, requests and buffers, ", size(self.traffic))?;
        write!(f, "and {} for the program and a margin", size(self.program))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Origin;

    const MB: usize = 1_000_000;
    const HOST: Machine = Machine { memory: 16_000 * MB, container_limit: None };
    const CONTAINER: Machine = Machine { container_limit: Some(128 * MB), ..HOST };

    fn plan(settings: &str, machine: Machine) -> MemoryPlan {
        let text = format!("threads = 2\n{settings}\n{}", include_str!("../../../config/wordpress.toml"));
        MemoryPlan::new(&Origin::Text(text).load(&[]).unwrap(), machine)
    }

    #[test]
    fn the_default_follows_the_container_or_else_the_machine() {
        assert_eq!(plan("", CONTAINER).max_memory, 96 * MB);
        assert_eq!(plan("", HOST).max_memory, 8000 * MB);
        assert_eq!(plan("max_memory = '100MB'", CONTAINER).max_memory, 100 * MB);
    }

    #[test]
    fn the_default_max_keys_is_lowered_only_as_far_as_it_must_be() {
        assert_eq!(plan("", HOST).max_keys, DEFAULT_MAX_KEYS);
        let small = plan("", CONTAINER);
        assert_eq!(small.total(), small.max_memory);
        assert!(small.keys <= small.traffic / 2);
        assert!(small.warnings().is_empty());
        let larger = plan(&format!("store.max_keys = {}", small.max_keys + LEAST_KEYS), CONTAINER);
        assert!(larger.keys > larger.traffic / 2);
    }

    #[test]
    fn a_written_max_keys_wins_and_leaves_room_for_traffic() {
        let written = plan("store.max_keys = 1000000", CONTAINER);
        assert_eq!(written.max_keys, 1_000_000);
        assert!(written.warnings()[0].contains("Lower `max_keys`"));
        assert!(written.ceiling() > written.keys + written.traffic);
    }

    #[test]
    fn more_than_the_container_has_is_a_warning() {
        assert!(plan("max_memory = '200MB'", CONTAINER).warnings()[0].contains("container's limit of 128.0 MB"));
    }
}
