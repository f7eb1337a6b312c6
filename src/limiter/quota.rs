//! The `X-RateLimit-*` headers.

use http::{HeaderMap, HeaderName};

use super::rule::ActiveRule;
use crate::{
    algorithm::{SECOND, Span, Timestamp},
    request::Key,
};

static LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
static REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
static RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// What a client is told of its budget under one rule.
pub struct Quota {
    limit: u64,
    remaining: u64,
    reset: Span,
}

impl Quota {
    /// Of the rules that ask for the headers, each with a key and its tier, the one with least left.
    pub fn tightest<'a>(
        keys: impl Iterator<Item = (&'a ActiveRule, Key, Option<usize>)>,
        now: Timestamp,
    ) -> Option<Self> {
        keys.filter_map(|(rule, key, tier)| Self::of(rule, key, tier, now)).min_by_key(|quota| quota.remaining)
    }

    fn of(rule: &ActiveRule, key: Key, tier: Option<usize>, now: Timestamp) -> Option<Self> {
        let budget = rule.config.budget()?;
        if !budget.quota_headers || rule.config.dry_run {
            return None;
        }
        let count = budget.allowance_in(tier)?.rate.count;
        let balance = rule.balance(key, tier, now)?;
        Some(Self { limit: count.max(balance.size), remaining: balance.remaining, reset: balance.reset })
    }

    /// What a refusal says: that nothing is left until `wait` has passed, whichever rule that is down to.
    pub fn for_refusal(self, wait: Span) -> Self {
        let reset = if self.remaining == 0 { self.reset.max(wait) } else { wait };
        Self { remaining: 0, reset, ..self }
    }

    pub fn write(&self, headers: &mut HeaderMap) {
        headers.insert(&LIMIT, self.limit.into());
        headers.insert(&REMAINING, self.remaining.into());
        headers.insert(&RESET, self.reset.div_ceil(SECOND).into());
    }
}
