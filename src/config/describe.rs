//! A configuration said back in plain words.

use std::fmt::{self, Write};

use super::{APP_TIME_TOKEN, Algorithm, Allowance, Budget, Charging, Kind, Policy, Rule};
use crate::{
    algorithm::{MILLISECOND, Meter, in_words},
    request::{KeyPart, Matcher},
};

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let any_of = |matchers: &[Matcher]| matchers.iter().map(Matcher::to_string).collect::<Vec<_>>().join(", or ");
        let whom = match &self.key.0[..] {
            [KeyPart::Ip] => "for each address".into(),
            [KeyPart::Global] => "for all clients together".into(),
            _ => format!("for each {}", self.key),
        };
        match &self.kind {
            Kind::Budget(budget) => write!(f, "{} {whom}, on ", budget.say(&budget.allowance))?,
            Kind::Places { count, .. } => write!(f, "{count} at once {whom}, on ")?,
            Kind::Deny => f.write_str("denies ")?,
        }
        f.write_str(&if self.matches.is_empty() { "all requests".into() } else { any_of(&self.matches) })?;
        if !self.excepts.is_empty() {
            write!(f, ", except {}", any_of(&self.excepts))?;
        }
        f.write_char('.')?;
        match &self.kind {
            Kind::Budget(budget) => budget.write_details(f)?,
            Kind::Places { max_wait, .. } if !max_wait.is_zero() => {
                write!(f, " The rest wait up to {}.", in_words(*max_wait))?
            }
            _ => {}
        }
        f.write_str(if self.dry_run { " A dry run: it refuses nothing." } else { "" })
    }
}

impl Budget {
    fn say(&self, allowance: &Allowance) -> String {
        let Allowance { rate, meter, .. } = allowance;
        match (self.algorithm, meter) {
            _ if self.charging == Charging::AppTime => {
                format!("{} of the app's time in {}", in_words(rate.count * APP_TIME_TOKEN), in_words(rate.period))
            }
            (Algorithm::TokenBucket, Meter::Bucket(bucket)) if !bucket.is_continuous() => {
                format!("{rate} (token-bucket, burst {}, {} at a time)", bucket.size, bucket.gain)
            }
            (Algorithm::TokenBucket, _) => format!("{rate} (token-bucket, burst {})", meter.size()),
            (algorithm, _) => format!("{rate} ({})", algorithm.name()),
        }
    }

    fn write_details(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Charging::OnAnswer { statuses, header } = &self.charging {
            let name = |range: &std::ops::RangeInclusive<u16>| match range.start() {
                one if one == range.end() => one.to_string(),
                first => format!("{}xx", first / 100),
            };
            if !statuses.is_empty() {
                write!(f, " Counts only answers {}.", statuses.iter().map(name).collect::<Vec<_>>().join(", "))?;
            }
            header.iter().try_for_each(|header| write!(f, " The app may state the cost in {header}."))?;
        } else if !self.allowance.max_wait.is_zero() {
            write!(f, " Holds a request up to {}.", in_words(self.allowance.max_wait / MILLISECOND * MILLISECOND))?;
        }
        if self.cost > 1 {
            write!(f, " A request costs {}.", self.cost)?;
        }
        self.path_costs.iter().try_for_each(|(path, cost)| write!(f, " {path} costs {cost}."))?;
        self.ban_for.iter().try_for_each(|&span| write!(f, " A refused key is banned for {}.", in_words(span)))?;
        for tier in &self.tiers {
            write!(
                f,
                " Tier {}: {}.",
                tier.name,
                tier.allowance.map_or("unlimited".into(), |numbers| self.say(&numbers))
            )?;
        }
        Ok(())
    }

    /// The most that one key can spend in any span of the period, debts aside.
    pub fn most_in_a_period(&self) -> u64 {
        let Allowance { rate, meter, .. } = self.allowance;
        match meter {
            _ if self.algorithm == Algorithm::FixedWindow => 2 * rate.count,
            Meter::Bucket(bucket) if !bucket.is_continuous() => {
                bucket.size + rate.period.div_ceil(bucket.step) * bucket.gain
            }
            Meter::Bucket(bucket) => bucket.size + rate.count - 1,
            Meter::Window(window) => window.count,
        }
    }
}

/// Ways round the rules that are valid, and that their author may not have seen.
pub fn warnings(Policy { rules, client, .. }: &Policy) -> Vec<String> {
    // A rule that counts only some answers stops invented keys if the app's refusal is among them.
    let counts_guesses = |budget: &Budget| match &budget.charging {
        Charging::OnAnswer { statuses, .. } => {
            statuses.is_empty() || statuses.iter().any(|range| range.contains(&401) || range.contains(&403))
        }
        _ => true,
    };
    let per_address = |rule: &&Rule| {
        rule.key.0.iter().all(KeyPart::is_address) && rule.budget().is_some_and(counts_guesses) && !rule.dry_run
    };
    let covered = |rule: &Rule| rules.iter().filter(per_address).any(|guard| covers(guard, rule));
    let warning = |rule: &Rule| {
        let risk = if rule.key.0.iter().any(KeyPart::is_value) {
            "a client can invent values for its key, and each gets a fresh budget"
        } else if !rule.key.tells_clients_apart() {
            "one client can use up a budget that all share"
        } else {
            return None;
        };
        Some(format!("rule {}: {risk}. Add a rule with key = \"ip\" for the same requests.", rule.name))
    };
    let trusts_all =
        [[1, 0, 0, 0], [223, 0, 0, 0]].into_iter().all(|address| client.trusted_proxies.contains(address.into()));
    let forgeable = trusts_all
        .then(|| "`trusted_proxies` covers the whole internet, so any client can name its own address.".into());
    rules.iter().filter(|rule| !covered(rule)).filter_map(warning).chain(forgeable).collect()
}

/// Whether `guard` plainly applies wherever `rule` does.
fn covers(guard: &Rule, rule: &Rule) -> bool {
    let within = |inner: &Matcher, outer: &Matcher| {
        let beneath = |path: &_| outer.paths.iter().any(|above| above.matches(&ToString::to_string(path), true));
        let only_paths = *outer == Matcher { paths: outer.paths.clone(), ..Matcher::default() };
        inner == outer || (only_paths && !inner.paths.is_empty() && inner.paths.iter().all(beneath))
    };
    let all_within = rule.matches.iter().all(|inner| guard.matches.iter().any(|outer| within(inner, outer)));
    let excepts_no_more = guard.excepts.iter().all(|except| rule.excepts.contains(except));
    excepts_no_more && (guard.matches.is_empty() || (!rule.matches.is_empty() && all_within))
}
