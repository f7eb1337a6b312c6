//! Ways round the rules that are valid, and that their author may not have seen.

use std::collections::HashMap;

use super::{Budget, Charging, Policy, Rule};
use crate::request::{HostPattern, KeyPart, Matcher, PathPattern};

/// One pass is enough to try secrets against, at any speed.
const SHORTEST_SAFE_SECRET: usize = 16;

pub fn warnings(policy: &Policy) -> Vec<String> {
    let Policy { rules, client, lists, queues, challenge, .. } = policy;
    let guards = Guards::among(rules);
    let mut warnings = Vec::new();
    for rule in rules {
        let risk = if rule.key.0.iter().any(KeyPart::is_value) {
            "a client can invent values for its key, and each gets a fresh budget"
        } else if !rule.key.tells_clients_apart() && !rule.challenge {
            "one client can use up a budget that all share"
        } else {
            continue;
        };
        if !guards.cover(rule) {
            warnings.push(format!("rule {}: {risk}. Add a rule with key = \"ip\" for the same requests.", rule.name));
        }
    }
    if [[1, 0, 0, 0], [223, 0, 0, 0]].into_iter().all(|address| client.trusted_proxies.contains(address.into())) {
        warnings.push("`trusted_proxies` covers the whole internet, so any client can name its own address.".into());
    }
    for queue in queues.iter().filter(|queue| queue.fair_by.0.iter().any(KeyPart::is_value)) {
        if !rules.iter().any(is_guard) {
            warnings.push(format!(
                "route {}: a client can invent values for `fair_by`, and each has its own turn and can become a regular. Add a rule with key = \"ip\".",
                queue.route
            ));
        }
    }
    if let Some(challenge) = challenge {
        if policy.challenge_in_use().is_none() {
            warnings.push("[challenge] has no effect until [upstream] or a rule has challenge = true.".into());
        }
        if challenge.secret.as_ref().is_some_and(|secret| secret.0.len() < SHORTEST_SAFE_SECRET) {
            warnings.push("the `secret` in [challenge] is short, and whoever guesses it can make passes. Use the output of: openssl rand -hex 16".into());
        }
    }
    warnings.extend(lists.iter().flat_map(|list| list.warnings.clone()));
    warnings
}

/// The rules that bound each address. They are indexed, so that a rule is not compared with them all.
struct Guards<'a>(HashMap<Scope<'a>, Vec<&'a Rule>>);

/// The first host, route and path prefix that a matcher names. The default is for every request.
#[derive(Default, PartialEq, Eq, Hash)]
struct Scope<'a> {
    host: Option<&'a HostPattern>,
    route: Option<&'a String>,
    path: &'a str,
}

impl<'a> Scope<'a> {
    fn of(matcher: &'a Matcher) -> Self {
        let path = matcher.paths.first().map_or("", PathPattern::prefix);
        Self { host: matcher.hosts.first(), route: matcher.routes.first(), path }
    }
}

impl<'a> Guards<'a> {
    fn among(rules: &'a [Rule]) -> Self {
        let mut index = HashMap::<_, Vec<_>>::new();
        for guard in rules.iter().filter(|rule| is_guard(rule)) {
            if guard.matches.is_empty() {
                index.entry(Scope::default()).or_default().push(guard);
            }
            for matcher in &guard.matches {
                index.entry(Scope::of(matcher)).or_default().push(guard);
                for path in matcher.paths.iter().skip(1) {
                    index.entry(Scope { path: path.prefix(), ..Scope::of(matcher) }).or_default().push(guard);
                }
            }
        }
        Self(index)
    }

    /// Whether one of them plainly applies wherever `rule` does.
    fn cover(&self, rule: &'a Rule) -> bool {
        let own = rule.matches.first().map(Scope::of).unwrap_or_default();
        let path = own.path;
        let prefixes = (0..=path.len()).filter_map(|end| path.get(..end));
        let scopes = prefixes.map(|path| Scope { path, ..Scope::default() }).chain([own]);
        scopes.filter_map(|scope| self.0.get(&scope)).flatten().any(|guard| covers(guard, rule))
    }
}

fn is_guard(rule: &Rule) -> bool {
    rule.key.0.iter().all(KeyPart::is_address) && rule.budget().is_some_and(counts_guesses) && !rule.dry_run
}

/// A rule that counts only some answers stops invented keys if the app's refusal is among them.
fn counts_guesses(budget: &Budget) -> bool {
    match &budget.charging {
        Charging::OnAnswer { statuses, .. } => {
            statuses.is_empty() || statuses.iter().any(|range| range.contains(&401) || range.contains(&403))
        }
        Charging::OnArrival | Charging::AppTime => true,
    }
}

fn covers(guard: &Rule, rule: &Rule) -> bool {
    let within = |inner: &Matcher, outer: &Matcher| {
        let beneath = |path: &_| outer.paths.iter().any(|above| above.matches(&ToString::to_string(path), true));
        let has_paths_within = !inner.paths.is_empty() && inner.paths.iter().all(beneath);
        let has_routes_within = !inner.routes.is_empty() && inner.routes.iter().all(|name| outer.routes.contains(name));
        let only = Matcher { paths: outer.paths.clone(), routes: outer.routes.clone(), ..Matcher::default() };
        inner == outer
            || (*outer == only
                && (outer.paths.is_empty() || has_paths_within)
                && (outer.routes.is_empty() || has_routes_within))
    };
    let all_within = rule.matches.iter().all(|inner| guard.matches.iter().any(|outer| within(inner, outer)));
    let excepts_no_more = guard.excepts.iter().all(|except| rule.excepts.contains(except));
    excepts_no_more && (guard.matches.is_empty() || (!rule.matches.is_empty() && all_within))
}
