//! A configuration said back in plain words.

use std::fmt::{self, Write};

use bytesize::ByteSize;

use super::{APP_TIME_TOKEN, Algorithm, Allowance, Budget, Challenge, Charging, Kind, Rule};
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
            Kind::Bandwidth(bandwidth) => {
                let [bytes, burst] =
                    [bandwidth.bytes, bandwidth.bytes_in(bandwidth.burst)].map(|bytes| ByteSize(bytes).display().si());
                let period = in_words(bandwidth.period);
                write!(
                    f,
                    "{bytes} every {} in each direction (burst {burst}) {whom}, on ",
                    period.trim_start_matches("1 ")
                )?
            }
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
        if let Some(span) = self.site_ban {
            let unless = if self.kind == Kind::Deny { ", unless a page caused the request" } else { "" };
            write!(f, " The address is banned from the whole site for {}{unless}.", in_words(span))?;
        }
        if self.challenge {
            f.write_str(if self.bans_keys() {
                " It shows no check page, since a pass lifts no ban, but "
            } else {
                " Browsers that it refuses get the check page, and "
            })?;
            f.write_str(match self.kind {
                Kind::Deny => "a pass lets them in.",
                _ if self.key.is_replaced_by_pass() => "each pass is counted apart.",
                _ => "with a pass the key is counted apart for each address.",
            })?;
        }
        f.write_str(if self.dry_run { " A dry run: it refuses nothing." } else { "" })
    }
}

impl fmt::Display for Challenge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "each lasts {}. One address can get {}, and so hold up to {} at once.",
            in_words(self.lasts),
            self.per_address,
            self.most_passes_at_once()
        )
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
        if let Charging::OnAnswer { statuses, source } = &self.charging {
            let name = |range: &std::ops::RangeInclusive<u16>| match range.start() {
                one if one == range.end() => one.to_string(),
                first => format!("{}xx", first / 100),
            };
            if !statuses.is_empty() {
                write!(f, " Counts only answers {}.", statuses.iter().map(name).collect::<Vec<_>>().join(", "))?;
            }
            if let Some(source) = source {
                write!(f, " The app may state the cost in {source}.")?;
            }
        }
        let max_wait = self.allowance.max_wait;
        let least_cost = self.path_costs.iter().map(|&(_, cost)| cost).fold(self.cost, u64::min);
        if self.is_charged_on_arrival() {
            if !max_wait.is_zero() {
                write!(f, " Holds a request up to {}.", in_words(max_wait / MILLISECOND * MILLISECOND))?;
            }
        } else if let Some(most) = self.allowance.meter.size().checked_div(least_cost) {
            write!(
                f,
                " A request reserves its cost until it is answered, so a key has at most {most} in flight; the rest wait up to {}.",
                in_words(max_wait)
            )?;
        } else if self.cost_source().is_some() {
            f.write_str(
                " A request that costs 0 reserves nothing, so any number can be in flight while a token is left.",
            )?;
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
