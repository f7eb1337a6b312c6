//! A `limit` or `app_time` rule's numbers, once they are read and checked.

use std::{collections::HashSet, fmt, net::IpAddr, ops::RangeInclusive, sync::Arc};

use http::HeaderName;

use crate::{
    algorithm::{Meter, Rate, Span},
    request::{AddressSet, Identity, KeySpec, PathPattern, Readings, digest},
};

/// The app's time that one token of an `app_time` bucket stands for.
pub const APP_TIME_TOKEN: Span = Span::from_micros(10);

#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    pub algorithm: Algorithm,
    pub algorithm_is_named: bool,
    pub allowance: Allowance,
    pub tiers: Vec<Tier>,
    /// Costs by path, the most specific first.
    pub path_costs: Vec<(PathPattern, u64)>,
    /// The cost of any other path.
    pub cost: u64,
    pub charging: Charging,
    pub ban_for: Option<Span>,
    pub quota_headers: bool,
}

/// The numbers for the rule itself, or for a tier.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allowance {
    pub rate: Rate,
    pub meter: Meter,
    /// The longest hold or, where the answer settles the cost, the longest wait for other answers.
    pub max_wait: Span,
}

/// Other numbers for listed keys.
#[derive(Clone, Debug, PartialEq)]
pub struct Tier {
    pub name: String,
    /// `None` is unlimited.
    pub allowance: Option<Allowance>,
    pub addresses: AddressSet,
    /// The SHA-256 of each listed value.
    pub(super) values: Arc<HashSet<[u8; 32], foldhash::fast::RandomState>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    TokenBucket,
    LeakyBucket,
    FixedWindow,
    SlidingWindow,
}

impl Algorithm {
    pub const ALL: [Self; 4] = [Self::TokenBucket, Self::LeakyBucket, Self::FixedWindow, Self::SlidingWindow];

    pub fn name(self) -> &'static str {
        match self {
            Self::TokenBucket => "token-bucket",
            Self::LeakyBucket => "leaky-bucket",
            Self::FixedWindow => "fixed-window",
            Self::SlidingWindow => "sliding-window",
        }
    }
}

/// When, and for what, a request is charged.
#[derive(Clone, Debug, PartialEq)]
pub enum Charging {
    OnArrival,
    /// If the answer's status is listed or none is, for the cost that it states.
    OnAnswer {
        statuses: Vec<RangeInclusive<u16>>,
        source: Option<CostSource>,
    },
    AppTime,
}

/// Where an answer may state its cost.
#[derive(Clone, Debug, PartialEq)]
pub enum CostSource {
    Header(HeaderName),
    /// Dotted paths to numbers in its JSON, which are summed.
    Fields(Vec<String>),
}

impl fmt::Display for CostSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name) => write!(f, "the {name} header"),
            Self::Fields(paths) if paths.len() == 1 => write!(f, "the field {}", paths[0]),
            Self::Fields(paths) => write!(f, "the fields {}", paths.join(" + ")),
        }
    }
}

impl Budget {
    /// A leaky bucket always is, since that gives the turn. If the answer states more, that is charged then.
    pub fn is_charged_on_arrival(&self) -> bool {
        self.charging == Charging::OnArrival || self.algorithm == Algorithm::LeakyBucket
    }

    pub fn cost_source(&self) -> Option<&CostSource> {
        if let Charging::OnAnswer { source, .. } = &self.charging { source.as_ref() } else { None }
    }

    /// The highest cost of any reading of the path.
    pub fn cost_of(&self, path: &Readings<'_>) -> u64 {
        let cost =
            |reading| self.path_costs.iter().find(|(pattern, _)| pattern.matches(reading, true)).map(|&(_, cost)| cost);
        let highest = path.iter().map(|reading| cost(reading).unwrap_or(self.cost)).max().unwrap_or(self.cost);
        // Under a leaky bucket, a request whose cost is not yet known takes a turn.
        if highest == 0 && self.is_charged_on_arrival() && self.cost_source().is_some() { 1 } else { highest }
    }

    /// The index of the tier that lists the key's first value or, failing that, the client's address.
    pub fn tier_of(&self, key: &KeySpec, identity: &Identity<'_>, address: Option<IpAddr>) -> Option<usize> {
        if self.tiers.is_empty() {
            return None;
        }
        let by_value = |part| identity.spellings(part).find_map(|value| self.tier_of_value(value));
        key.tier_part().and_then(by_value).or_else(|| self.tier_of_address(address?))
    }

    pub fn tier_of_value(&self, value: &[u8]) -> Option<usize> {
        let digest = digest(value);
        self.tiers.iter().position(|tier| tier.values.contains(&digest))
    }

    pub fn tier_of_address(&self, address: IpAddr) -> Option<usize> {
        self.tiers.iter().position(|tier| tier.addresses.contains(address))
    }

    /// The numbers for a tier, or the rule's own. `None` is unlimited.
    pub fn allowance_in(&self, tier: Option<usize>) -> Option<&Allowance> {
        tier.map_or(Some(&self.allowance), |tier| self.tiers[tier].allowance.as_ref())
    }
}
