//! The numbers of a `limit` or `app_time` rule.

mod tier;

use std::{net::IpAddr, ops::RangeInclusive};

use http::HeaderName;

use super::{
    matcher::header_name,
    node::{Node, Table},
};
use crate::{
    algorithm::{Bucket, DAY, MINUTE, Meter, Micros, Rate, SECOND, Window, parse_span},
    request::{Identity, KeySpec, PathPattern, Readings},
};
use tier::Tier;

/// The app's time that one token of an `app_time` bucket stands for.
pub const APP_TIME_TOKEN: Micros = 10;

/// How long a request waits, by default, for unanswered requests to settle.
const SETTLING_WAIT: Micros = 10 * SECOND;

/// The most that a leaky bucket holds a request by default: clients give up soon after.
const LEAKY_WAIT: Micros = 30 * SECOND;

const MAX_NUMBER: u64 = i64::MAX as u64;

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
    pub ban_for: Option<Micros>,
    pub quota_headers: bool,
}

/// The numbers for the rule itself, or for a tier.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allowance {
    pub rate: Rate,
    pub meter: Meter,
    /// The longest hold or, where the answer settles the cost, the longest wait for other answers.
    pub max_wait: Micros,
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
    /// At the response head, if its status is listed or none is, for the cost that `header` states.
    OnAnswer {
        statuses: Vec<RangeInclusive<u16>>,
        header: Option<HeaderName>,
    },
    AppTime,
}

impl Budget {
    /// The highest cost of any reading of the path.
    pub fn cost_of(&self, path: &Readings<'_>) -> u64 {
        let cost =
            |reading| self.path_costs.iter().find(|(pattern, _)| pattern.matches(reading, true)).map(|&(_, cost)| cost);
        path.iter().map(|reading| cost(reading).unwrap_or(self.cost)).max().unwrap_or(self.cost)
    }

    /// The index of the tier that lists the key's value or, failing that, the client's address.
    pub fn tier_of(&self, identity: &Identity<'_>, address: Option<IpAddr>) -> Option<usize> {
        if self.tiers.is_empty() {
            return None;
        }
        identity.secrets().find_map(|value| self.tier_of_value(value)).or_else(|| self.tier_of_address(address?))
    }

    pub fn tier_of_value(&self, value: &[u8]) -> Option<usize> {
        tier::listing_value(&self.tiers, value)
    }

    pub fn tier_of_address(&self, address: IpAddr) -> Option<usize> {
        self.tiers.iter().position(|tier| tier.addresses.contains(address))
    }

    /// The numbers for a tier, or the rule's own. `None` is unlimited.
    pub fn allowance_in(&self, tier: Option<usize>) -> Option<&Allowance> {
        tier.map_or(Some(&self.allowance), |tier| self.tiers[tier].allowance.as_ref())
    }
}

/// What a rule and its tiers have in common.
struct Shape {
    algorithm: Algorithm,
    quantum: u64,
    max_wait: Option<Micros>,
    queue: Option<u64>,
    settles: bool,
    highest_cost: u64,
}

impl Shape {
    /// The numbers for `rate` and the `burst` in `table`. Mistakes are put down to `limit`.
    fn allowance(&self, table: &Table<'_>, limit: Node<'_>, rate: Rate) -> Option<Allowance> {
        if self.algorithm != Algorithm::TokenBucket {
            table.forbid(
                &["burst", "quantum"],
                &format!("it is a token bucket's setting, and this is a {}", self.algorithm.name()),
            );
        }
        let burst = table.read("burst", |node| node.integer(1..=MAX_NUMBER)).unwrap_or(rate.count);
        let at = table.get("burst").unwrap_or(limit);
        let meter = match self.algorithm {
            Algorithm::TokenBucket => {
                at.require(
                    self.quantum <= burst,
                    format!("a quantum of {} can never fit in a burst of {burst}", self.quantum),
                )?;
                Meter::Bucket(at.check(Bucket::new(rate, burst, self.quantum))?)
            }
            Algorithm::LeakyBucket => Meter::Bucket(at.check(Bucket::new(rate, 1, 1))?),
            Algorithm::FixedWindow => Meter::Bucket(Bucket::fixed_window(rate)),
            Algorithm::SlidingWindow => Meter::Window(Window { count: rate.count, period: rate.period }),
        };
        let (cost, size) = (self.highest_cost, meter.size());
        at.require(cost <= size, format!("a cost of {cost} can never fit: at most {size} can be spent at once"))?;
        let intervals = |queue| {
            (u128::from(queue) * u128::from(rate.period)).div_ceil(rate.count.into()).min(u64::MAX.into()) as u64
        };
        let max_wait = self.max_wait.or(self.queue.map(intervals)).unwrap_or(match self.algorithm {
            _ if self.settles => SETTLING_WAIT,
            Algorithm::LeakyBucket => rate.period.min(LEAKY_WAIT),
            _ => 0,
        });
        limit.require(max_wait <= DAY, "a request cannot be held for more than a day: lower `max_wait` or `queue`")?;
        // A queue of N holds N, though the bucket has rounded each interval up.
        let rounding = self.queue.unwrap_or(0).div_ceil(1000);
        Some(Allowance { rate, meter, max_wait: max_wait + rounding })
    }
}

pub(super) fn read_limit(table: &Table<'_>, limit: Node<'_>, key: &KeySpec) -> Option<Budget> {
    let rate = limit.parse::<Rate>();
    let (path_costs, cost) = table.read("cost", costs).unwrap_or((Vec::new(), 1));
    let statuses = table.read("count_status", |node| node.each(|item| item.with(status_range))).unwrap_or_default();
    let header = table.read("cost_header", |node| node.with(header_name));
    let settles = table.has("count_status") || table.has("cost_header");
    let named =
        table.read("algorithm", |node| node.choice(&Algorithm::ALL.map(|algorithm| (algorithm.name(), algorithm))));
    let shape = Shape {
        algorithm: named.unwrap_or_else(|| default_algorithm(table, rate)),
        quantum: table.read("quantum", |node| node.integer(1..=MAX_NUMBER)).unwrap_or(1),
        max_wait: table.read("max_wait", |node| node.span()),
        queue: table.read("queue", |node| node.integer(0..=1_000_000)),
        settles,
        highest_cost: path_costs.iter().map(|&(_, cost)| cost).fold(cost, u64::max),
    };
    forbid_misfits(table, &shape);
    let ban_for = ban_for(table, key);
    let quota_headers = table.read("quota_headers", |node| node.choice(&[("x-ratelimit", true), ("none", false)]));
    let tiers = table.get("tier").map(|tiers| tier::read_all(tiers, &shape, key)).unwrap_or_default();
    Some(Budget {
        algorithm: shape.algorithm,
        algorithm_is_named: named.is_some(),
        allowance: shape.allowance(table, limit, rate?)?,
        tiers,
        path_costs,
        cost,
        charging: if settles { Charging::OnAnswer { statuses, header } } else { Charging::OnArrival },
        ban_for,
        quota_headers: quota_headers.unwrap_or(false),
    })
}

pub(super) fn read_app_time(table: &Table<'_>, node: Node<'_>, key: &KeySpec) -> Option<Budget> {
    let rate = node.with(|text| {
        let (time, period) = Rate::split(text).map_err(|_| "`app_time` is TIME/PERIOD, such as \"10s/min\"")?;
        Rate::new(parse_span(time)?.div_ceil(APP_TIME_TOKEN).into(), period.into())
    })?;
    Some(Budget {
        algorithm: Algorithm::TokenBucket,
        algorithm_is_named: false,
        allowance: Allowance { rate, meter: Meter::Bucket(node.check(Bucket::new(rate, rate.count, 1))?), max_wait: 0 },
        tiers: Vec::new(),
        path_costs: Vec::new(),
        cost: 0,
        charging: Charging::AppTime,
        ban_for: ban_for(table, key),
        quota_headers: false,
    })
}

/// A period over a minute is a quota, which a full bucket would pass twice in the first period.
fn default_algorithm(table: &Table<'_>, rate: Option<Rate>) -> Algorithm {
    let tiers = table.get("tier").map(|tiers| tiers.entries()).unwrap_or_default();
    let bucket_setting = ["burst", "quantum", "queue", "cost_header"].iter().any(|name| table.has(name))
        || (table.has("max_wait") && !table.has("count_status"))
        || tiers.iter().any(|tier| tier.child("burst").is_some());
    let tier_rates = tiers.iter().filter_map(|tier| tier.child("limit")?.text()?.parse::<Rate>().ok());
    let is_quota = tier_rates.chain(rate).any(|rate| rate.period > MINUTE);
    if is_quota && !bucket_setting { Algorithm::SlidingWindow } else { Algorithm::TokenBucket }
}

fn forbid_misfits(table: &Table<'_>, shape: &Shape) {
    if table.has("max_wait") {
        table.forbid(&["queue"], "it says the same as `max_wait`; keep one of them");
    } else if shape.settles {
        table.forbid(
            &["queue"],
            "a rule that charges by the answer holds no turns; `max_wait` bounds its wait for other answers",
        );
    }
    if shape.algorithm != Algorithm::TokenBucket {
        table.forbid(&["cost_header"], "it needs a token bucket, which can go into debt");
    }
    match shape.algorithm {
        Algorithm::LeakyBucket => {
            table.forbid(&["count_status"], "a leaky bucket grants turns before any answer is known")
        }
        Algorithm::FixedWindow | Algorithm::SlidingWindow if !shape.settles => {
            table.forbid(
                &["max_wait", "queue"],
                "a window does not hold requests; choose a token-bucket or leaky-bucket",
            );
        }
        _ => {}
    }
}

fn ban_for(table: &Table<'_>, key: &KeySpec) -> Option<Micros> {
    if !key.tells_clients_apart() {
        table.forbid(&["ban_for"], "clients share this key, so one of them could have all the others banned");
    }
    table.read("ban_for", |node| node.positive_span())
}

fn costs(node: Node<'_>) -> Option<(Vec<(PathPattern, u64)>, u64)> {
    if !node.is_table() {
        return Some((Vec::new(), node.integer(1..=MAX_NUMBER)?));
    }
    let entry =
        |entry: Node<'_>| Some((entry.check(entry.name.parse::<PathPattern>())?, entry.integer(0..=MAX_NUMBER)?));
    let mut costs: Vec<_> = node.entries().into_iter().filter_map(entry).collect();
    costs.sort_by_key(|(pattern, cost)| std::cmp::Reverse((pattern.specificity(), *cost)));
    Some((costs, 1))
}

fn status_range(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let range = match text.to_ascii_lowercase().strip_suffix("xx") {
        Some(class) => class.parse::<u8>().map(|class| u16::from(class) * 100..=u16::from(class) * 100 + 99),
        None => text.parse().map(|status| status..=status),
    };
    range
        .ok()
        .filter(|range| (100..600).contains(range.start()))
        .ok_or("a status is a number such as 401, or a class such as \"4xx\"")
}
