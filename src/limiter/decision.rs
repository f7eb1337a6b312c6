//! What was decided about a request, for logs, metrics and reports.

use super::{claim::Claim, outcome::Outcome};
use crate::{algorithm::Timestamp, config::Rule, request::Key};

pub struct Decision<'d, 'a> {
    /// When it was made, which is after any wait for other requests and before any hold.
    pub time: Timestamp,
    pub outcome: Outcome,
    /// The name of the rule that the outcome is down to.
    pub rule: Option<&'a str>,
    pub(super) claims: &'d [Claim<'a>],
}

/// One rule's part in a decision.
pub struct RuleDecision<'a> {
    pub rule: &'a Rule,
    /// The rule's position in the file.
    pub index: usize,
    pub key: Key,
    /// The position of the key's tier in the rule.
    pub tier: Option<usize>,
    pub cost: u64,
    /// `None` if only other rules refused the request.
    pub outcome: Option<Outcome>,
}

impl<'a> Decision<'_, 'a> {
    /// One for each rule that applies, in the order of the file.
    pub fn rules(&self) -> impl Iterator<Item = RuleDecision<'a>> {
        self.deciding_claims().map(RuleDecision::of)
    }

    /// As [`Self::rules`], but one for each key where the request has several under a rule.
    pub fn keys(&self) -> impl Iterator<Item = RuleDecision<'a>> {
        self.claims.iter().filter(|claim| claim.is_counted()).map(RuleDecision::of)
    }

    /// Of the claims on each rule, the one that fared worst.
    pub(super) fn deciding_claims(&self) -> impl Iterator<Item = &Claim<'a>> {
        let by_rule = self.claims.chunk_by(|one, next| one.rule.index == next.rule.index);
        by_rule.filter_map(|claims| claims.iter().max_by_key(|claim| claim.outcome))
    }
}

impl<'a> RuleDecision<'a> {
    fn of(claim: &Claim<'a>) -> Self {
        Self {
            rule: &claim.rule.config,
            index: claim.rule.index,
            key: claim.key,
            tier: claim.tier,
            cost: claim.cost,
            outcome: claim.outcome,
        }
    }
}
