//! What `/api/status` says, for the command and the dashboard alike.

use std::{fmt::Write, sync::atomic::Ordering::Relaxed};

use ipnet::IpNet;

use super::messages::{Ban, ClassStatus, Queue, Recent, RefusedKey, RouteStatus, RuleStatus, Share, Status};
use crate::{
    algorithm::{SECOND, Span, Timestamp},
    config::Concurrency,
    limiter::{ActiveRule, go_duration},
    proxy::{ActiveUpstream, Class, Generation, RECENT, Shared},
    request::format_network,
};

/// The most refused keys, and the most site-wide bans, that are listed for a rule.
const LISTED: usize = 20;

/// An app is said to be failing from this many recent errors, if they are also one request in [`ERROR_PART`].
const LEAST_ERRORS: u64 = 3;
const ERROR_PART: u64 = 20;

/// An app with no `concurrency` is said to be falling behind from this many requests in flight, if it
/// has also taken this many seconds for its recent answers.
const MANY_IN_FLIGHT: u64 = 32;
const SLOW: f64 = 1.0;

pub fn seconds(span: Span) -> u64 {
    span.div_ceil(SECOND)
}

pub fn status(shared: &Shared, generation: &Generation) -> Status {
    let limiter = &generation.limiter;
    let now = limiter.now();
    let last_reload_successful = shared.reload_ok.load(Relaxed);
    let mut problems = Vec::new();
    let mut routes = Vec::new();
    for upstream in &generation.upstreams {
        let route = route_status(upstream, now);
        problems.extend(pause(&route));
        // A queue that is shared by key serves programs, which cannot pass the check page.
        let settings = upstream.settings();
        problems.extend(overload(&route, !settings.challenge && settings.is_fair_by_address()));
        problems.extend(failure(&route));
        if upstream.regulars.as_ref().is_some_and(|regulars| regulars.is_full()) {
            problems.push(format!("Route {} has no room for more regulars. Raise `max_keys`.", route.name));
        }
        routes.push(route);
    }
    if !limiter.store_health().up {
        let what = if limiter.store_status() == "file" { "The state file cannot be saved" } else { "Redis is down" };
        problems.push(format!("{what}. The log says why."));
    }
    if !last_reload_successful {
        problems.push("The last reload was rejected, so older rules are in force. `penstock check` says why.".into());
    }
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        connections: shared.connections.open(),
        held: limiter.held(),
        last_reload_successful,
        store: limiter.store_status().into(),
        problems,
        routes,
        rules: limiter.rules().iter().map(|rule| rule_status(rule, now)).collect(),
        bans: bans(limiter.bans()),
    }
}

fn bans(networks: Vec<(IpNet, Span)>) -> Vec<Ban> {
    networks
        .into_iter()
        .map(|(network, span)| Ban { address: format_network(network), seconds: seconds(span) })
        .collect()
}

fn rule_status(rule: &ActiveRule, now: Timestamp) -> RuleStatus {
    let [allowed, held, refused, would_refuse] = rule.stats.totals();
    let listed = rule.stats.most_refused().into_iter().take(LISTED).map(|(key, refusals)| RefusedKey {
        key: refusals.label,
        fingerprint: key.to_string(),
        refused: refusals.count,
        seconds_ago: (now - refusals.last) / SECOND,
        banned_for: rule.balance(key, None, now).and_then(|balance| balance.banned).map_or(0, seconds),
    });
    RuleStatus {
        name: rule.name().into(),
        description: rule.config.to_string(),
        dry_run: rule.config.dry_run,
        allowed,
        held,
        refused,
        would_refuse,
        keys: rule.keys(),
        most_refused: listed.collect(),
        site_ban_count: rule.site_bans.as_ref().map_or(0, |bans| bans.len()),
        site_bans: bans(rule.banned_networks(LISTED, now)),
    }
}

fn route_status(upstream: &ActiveUpstream, now: Timestamp) -> RouteStatus {
    let stats = &upstream.stats;
    let recent = stats.recent();
    let costly = stats.costly.shares();
    let shares = |shares: Vec<(String, f64)>| {
        shares.into_iter().map(|(name, share)| Share { name, percent: (100.0 * share).round() as u8 }).collect()
    };
    RouteStatus {
        name: upstream.route.name().into(),
        overloaded_for: stats.overloaded_for(now).map(seconds),
        paused_for: upstream.paused_for(now).map(seconds),
        in_flight: stats.in_flight(),
        errors: stats.totals().errors,
        recent: Recent {
            requests: recent.requests,
            errors: recent.errors,
            shed: recent.shed,
            challenged: recent.challenged,
            latency: recent.mean_latency().map(Span::as_secs_f64),
        },
        queue: queue(upstream),
        costly_paths: shares(costly.paths),
        costly_parameters: shares(costly.parameters),
    }
}

fn queue(upstream: &ActiveUpstream) -> Option<Queue> {
    let queue = upstream.queue_status()?;
    let shed = upstream.stats.shed.totals();
    let challenged = upstream.stats.challenged.totals();
    let class = |class: Class| ClassStatus {
        name: class.name().into(),
        places_in_use: queue.running[class.index()],
        waiting: queue.waiting[class.index()],
        shed: shed[class.index()],
        challenged: challenged[class.index()],
    };
    Some(Queue {
        places: queue.places,
        auto: upstream.settings().concurrency == Some(Concurrency::Auto),
        places_in_use: queue.running.iter().sum(),
        waiting: queue.waiting.iter().sum(),
        regulars: upstream.regulars.as_ref().map_or(0, |regulars| regulars.count()),
        classes: Class::ALL.map(class).into(),
    })
}

fn pause(route: &RouteStatus) -> Option<String> {
    let remaining = go_duration(route.paused_for? * SECOND);
    Some(format!("Route {} is paused for {remaining} more, as its upstream asked with Retry-After.", route.name))
}

/// What to say if the route gets more than its app can do.
fn overload(route: &RouteStatus, suggests_challenge: bool) -> Option<String> {
    let RouteStatus { name, in_flight, recent, .. } = route;
    let (mut text, advice) = match &route.queue {
        Some(queue) => (
            format!(
                "Route {name} has been overloaded for {}: {} requests wait. {} were shed and {} challenged in the last {} s.",
                go_duration(route.overloaded_for?.max(1) * SECOND),
                queue.waiting,
                recent.shed,
                recent.challenged,
                seconds(RECENT)
            ),
            if suggests_challenge { " To let new visitors in, add `challenge = true` to its upstream." } else { "" },
        ),
        None if *in_flight >= MANY_IN_FLIGHT && recent.latency.is_none_or(|latency| latency >= SLOW) => (
            format!("The app of route {name} is falling behind, with {in_flight} requests unanswered."),
            " If this is a flood, add `concurrency` and `challenge = true` to its upstream.",
        ),
        None => return None,
    };
    let is_most = |share: &&Share| share.percent >= 50;
    if let Some(parameter) = route.costly_parameters.first().filter(is_most) {
        let _ = write!(text, " Requests with ?{}= take {}% of the app's time.", parameter.name, parameter.percent);
    } else if let Some(path) = route.costly_paths.first().filter(is_most) {
        let _ = write!(text, " Requests to {} take {}% of the app's time.", path.name, path.percent);
    }
    Some(text + advice)
}

fn failure(route: &RouteStatus) -> Option<String> {
    let Recent { requests, errors, .. } = route.recent;
    (errors >= LEAST_ERRORS && errors * ERROR_PART >= requests).then(|| {
        format!(
            "The app of route {} failed {errors} of {requests} requests in the last {} s.",
            route.name,
            seconds(RECENT)
        )
    })
}
