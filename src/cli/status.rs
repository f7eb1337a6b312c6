//! `penstock status` as text: what is wrong first, then each table that has rows.

use std::cmp::Reverse;

use super::table;
use crate::{
    admin::messages::{RouteStatus, RuleStatus, Status},
    algorithm::SECOND,
    limiter::go_duration,
};

const KEYS_LISTED: usize = 20;

pub fn duration(seconds: u64) -> String {
    if seconds == 0 { "-".into() } else { go_duration(seconds * SECOND) }
}

pub fn in_text(status: &Status) -> String {
    let Status { version, connections, held, store, routes, rules, .. } = status;
    let mut sections =
        vec![format!("Penstock {version}: {connections} connections, {held} requests held, store: {store}")];
    sections.extend(status.problems.iter().cloned());
    let tables = [load(routes), classes(routes), costly(routes), decisions(rules), refused_most(rules), bans(status)];
    sections.extend(tables.into_iter().flatten());
    sections.join("\n\n")
}

fn table_if_any<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Option<String> {
    let mut rows = rows.peekable();
    rows.peek().is_some().then(|| table(heading, rows))
}

fn load(routes: &[RouteStatus]) -> Option<String> {
    let rows = routes.iter().map(|route| {
        let recent = &route.recent;
        let (places, waiting, regulars) = match &route.queue {
            Some(queue) => (
                format!("{} of {}{}", queue.places_in_use, queue.places, if queue.auto { " (auto)" } else { "" }),
                queue.waiting.to_string(),
                queue.regulars.to_string(),
            ),
            None => (format!("{}, no limit", route.in_flight), "-".into(), "-".into()),
        };
        let latency = recent.latency.map_or("-".into(), |seconds| format!("{:.0}ms", seconds * 1000.0));
        [route.name.clone(), places, waiting, regulars, recent.requests.to_string(), latency, recent.errors.to_string()]
    });
    table_if_any(["ROUTE", "PLACES IN USE", "WAITING", "REGULARS", "SENT IN 10 S", "LATENCY", "5XX"], rows)
}

fn classes(routes: &[RouteStatus]) -> Option<String> {
    let rows = routes.iter().flat_map(|route| {
        route.queue.iter().flat_map(|queue| &queue.classes).map(|class| {
            let [in_use, waiting] = [class.places_in_use, class.waiting].map(|count| count.to_string());
            [
                class.name.replace('_', " "),
                route.name.clone(),
                in_use,
                waiting,
                class.shed.to_string(),
                class.challenged.to_string(),
            ]
        })
    });
    table_if_any(["CLASS", "ROUTE", "PLACES IN USE", "WAITING", "SHED", "CHALLENGED"], rows)
}

fn costly(routes: &[RouteStatus]) -> Option<String> {
    let rows = routes.iter().flat_map(|route| {
        let paths = route.costly_paths.iter().map(|path| (path.name.clone(), path.percent));
        let parameters =
            route.costly_parameters.iter().map(|parameter| (format!("?{}=", parameter.name), parameter.percent));
        paths.chain(parameters).map(|(name, percent)| [name, route.name.clone(), format!("{percent}%")])
    });
    table_if_any(["PATH OR PARAMETER", "ROUTE", "OF THE APP'S TIME"], rows)
}

fn rule_name(rule: &RuleStatus) -> String {
    format!("{}{}", rule.name, if rule.dry_run { " (dry run)" } else { "" })
}

fn decisions(rules: &[RuleStatus]) -> Option<String> {
    let rows = rules.iter().map(|rule| {
        let [allowed, held, refused, would_refuse] =
            [rule.allowed, rule.held, rule.refused, rule.would_refuse].map(|count| count.to_string());
        [rule_name(rule), allowed, held, refused, would_refuse, rule.keys.to_string()]
    });
    table_if_any(["RULE", "ALLOWED", "HELD", "REFUSED", "WOULD REFUSE", "KEYS"], rows)
}

fn refused_most(rules: &[RuleStatus]) -> Option<String> {
    let mut keys: Vec<_> = rules.iter().flat_map(|rule| rule.most_refused.iter().map(move |key| (rule, key))).collect();
    keys.sort_by_key(|(_, key)| Reverse(key.refused));
    let rows = keys.iter().take(KEYS_LISTED).map(|(rule, key)| {
        let last = if key.refused > 0 { format!("{}s ago", key.seconds_ago) } else { "before the start".into() };
        [key.key.clone(), rule_name(rule), key.refused.to_string(), last, duration(key.banned_for)]
    });
    table_if_any(["REFUSED MOST", "RULE", "REFUSED", "LAST", "BANNED FOR"], rows)
}

fn bans(status: &Status) -> Option<String> {
    let mut rows: Vec<_> =
        status.bans.iter().map(|ban| [ban.address.clone(), duration(ban.seconds), "an operator".into()]).collect();
    for rule in &status.rules {
        let by = format!("rule {}", rule.name);
        rows.extend(rule.site_bans.iter().map(|ban| [ban.address.clone(), duration(ban.seconds), by.clone()]));
        if rule.site_ban_count > rule.site_bans.len() && !rule.site_bans.is_empty() {
            rows.push([format!("and {} more", rule.site_ban_count - rule.site_bans.len()), String::new(), by]);
        }
    }
    table_if_any(["BANNED", "ENDS IN", "BY"], rows.into_iter())
}
