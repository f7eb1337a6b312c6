//! `limit` and `app_time`, and the settings of a rule that go with them.

use std::ops::RangeInclusive;

use super::{
    bandwidth,
    budget::{APP_TIME_TOKEN, Algorithm, Allowance, Budget, Charging, CostSource},
    matcher::header_name,
    node::{Node, Section},
    shape::{MAX_NUMBER, Shape},
    tier,
};
use crate::{
    algorithm::{Bucket, MINUTE, Meter, Rate, Span, parse_span},
    request::{KeySpec, PathPattern},
};

pub(super) fn read_limit(table: &Section<'_>, limit: Node<'_>, key: &KeySpec) -> Option<Budget> {
    let rate = limit.with(rate);
    let states_cost = table.has("cost_header") || table.has("cost_field");
    let (path_costs, cost) = table.read("cost", |node| costs(node, states_cost)).unwrap_or((Vec::new(), 1));
    let statuses = table.read("count_status", |node| node.each(|item| item.with(status_range))).unwrap_or_default();
    let source = cost_source(table);
    let depends_on_answer = table.has("count_status") || states_cost;
    let named =
        table.read("algorithm", |node| node.choice(&Algorithm::ALL.map(|algorithm| (algorithm.name(), algorithm))));
    let shape = Shape {
        algorithm: named.unwrap_or_else(|| default_algorithm(table, rate)),
        quantum: table.read("quantum", |node| node.integer(1..=MAX_NUMBER)).unwrap_or(1),
        max_wait: table.read("max_wait", |node| node.span()),
        queue: table.read("queue", |node| node.integer(0..=1_000_000)),
        settles: depends_on_answer && named != Some(Algorithm::LeakyBucket),
        highest_cost: path_costs.iter().map(|&(_, cost)| cost).fold(cost, u64::max),
    };
    forbid_misfits(table, &shape);
    let ban_for = ban_for(table, key);
    let quota_headers = table.read("quota_headers", |node| node.choice(&[("x-ratelimit", true), ("none", false)]));
    let tiers = table.get("tier").map(|tiers| tier::read_all(tiers, table.node.name, &shape, key)).unwrap_or_default();
    Some(Budget {
        algorithm: shape.algorithm,
        algorithm_is_named: named.is_some(),
        allowance: shape.allowance(table, limit, rate?)?,
        tiers,
        path_costs,
        cost,
        charging: if depends_on_answer { Charging::OnAnswer { statuses, source } } else { Charging::OnArrival },
        ban_for,
        quota_headers: quota_headers.unwrap_or(false),
    })
}

pub(super) fn read_app_time(table: &Section<'_>, node: Node<'_>, key: &KeySpec) -> Option<Budget> {
    let rate = node.with(|text| {
        let (time, period) = Rate::split(text).map_err(|_| "`app_time` is TIME/PERIOD, such as \"10s/min\"")?;
        Rate::new(parse_span(time)?.div_ceil(APP_TIME_TOKEN).into(), period.as_micros().into())
    })?;
    Some(Budget {
        algorithm: Algorithm::TokenBucket,
        algorithm_is_named: false,
        allowance: Allowance {
            rate,
            meter: Meter::Bucket(node.check(Bucket::new(rate, rate.count, 1))?),
            max_wait: Span::ZERO,
        },
        tiers: Vec::new(),
        path_costs: Vec::new(),
        cost: 0,
        charging: Charging::AppTime,
        ban_for: ban_for(table, key),
        quota_headers: false,
    })
}

/// A period over a minute is a quota, which a full bucket would pass twice in the first period.
fn default_algorithm(table: &Section<'_>, rate: Option<Rate>) -> Algorithm {
    let tiers = table.get("tier").map(|tiers| tiers.entries()).unwrap_or_default();
    let bucket_setting = ["burst", "quantum", "queue", "cost_header"].iter().any(|name| table.has(name))
        || (table.has("max_wait") && !table.has("count_status") && !table.has("cost_field"))
        || tiers.iter().any(|tier| tier.child("burst").is_some());
    let tier_rates = tiers.iter().filter_map(|tier| tier.child("limit")?.text()?.parse::<Rate>().ok());
    let is_quota = tier_rates.chain(rate).any(|rate| rate.period > MINUTE);
    if is_quota && !bucket_setting { Algorithm::SlidingWindow } else { Algorithm::TokenBucket }
}

fn rate(text: &str) -> Result<Rate, String> {
    text.parse().map_err(|error| match bandwidth::speed(text) {
        Ok(_) if text.contains('B') => format!("`limit` counts requests. For bytes, write bandwidth = \"{text}\""),
        _ => error,
    })
}

fn forbid_misfits(table: &Section<'_>, shape: &Shape) {
    if table.has("max_wait") {
        table.forbid(&["queue"], "it says the same as `max_wait`; keep one of them");
    } else if shape.settles {
        table.forbid(
            &["queue"],
            "a rule that charges by the answer holds no turns; `max_wait` bounds its wait for other answers",
        );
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

fn ban_for(table: &Section<'_>, key: &KeySpec) -> Option<Span> {
    if !key.tells_clients_apart() {
        table.forbid(&["ban_for"], "clients share this key, so one of them could have all the others banned");
    }
    table.read("ban_for", |node| node.positive_span())
}

fn cost_source(table: &Section<'_>) -> Option<CostSource> {
    if table.has("cost_header") {
        table.forbid(&["cost_field"], "the cost is read from `cost_header` already; keep one of them");
        return table.read("cost_header", |node| node.with(header_name)).map(CostSource::Header);
    }
    let node = table.get("cost_field")?;
    let paths = node.each(|item| item.with(field_path))?;
    let is_repeated = |(index, path): (usize, &String)| paths[..index].contains(path);
    node.require(!paths.iter().enumerate().any(is_repeated), "a field is listed twice, and would count twice")?;
    Some(CostSource::Fields(paths))
}

fn field_path(text: &str) -> Result<String, &'static str> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || matches!(letter, '_' | '-' | '@'))
    };
    let path = text.trim();
    let path = path.strip_prefix("$.").or(path.strip_prefix('.')).unwrap_or(path);
    if path.split('.').any(|name| name.parse::<u64>().is_ok()) || path.contains('[') {
        Err("a field inside a JSON array cannot be read")
    } else if path.split('.').all(is_name) {
        Ok(path.into())
    } else {
        Err("a field is names joined by dots, such as \"usage.total_tokens\". To sum several, write a list")
    }
}

/// A rule whose every request costs nothing would do nothing, unless answers state their cost.
fn costs(node: Node<'_>, states_cost: bool) -> Option<(Vec<(PathPattern, u64)>, u64)> {
    if !node.is_table() {
        let cost = node.integer(0..=MAX_NUMBER)?;
        node.require(cost > 0 || states_cost, "`cost` is at least 1, or 0 beside `cost_header` or `cost_field`")?;
        return Some((Vec::new(), cost));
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
