//! From a request to what it asks of each rule: matching, keys, tiers and costs.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Enforcer, Limiter};
use crate::{
    config::Kind,
    request::{Identity, Key, KeyFault, OnMissingKey, Part, View},
};

/// What a request asks of one rule.
pub struct Claim<'a> {
    pub enforcer: &'a Arc<Enforcer>,
    pub key: Key,
    /// The index of the key's tier.
    pub tier: Option<usize>,
    pub cost: u64,
    /// What the key is made of, unless only its fingerprint is known.
    pub identity: Option<Identity<'a>>,
}

pub type Claims<'a> = SmallVec<[Claim<'a>; 2]>;

/// How a rule bears on a request.
pub enum Application<'a> {
    Applies(Claim<'a>),
    Exempt,
    Unmatched,
    Excepted,
    /// The key is missing, and the rule says to skip, or the request is a preflight.
    Skipped(Part),
    /// The request cannot be keyed, and is turned away.
    Faulty(KeyFault),
}

/// A request that a rule cannot key.
pub struct BadKey<'a> {
    pub enforcer: &'a Enforcer,
    pub fault: KeyFault,
}

impl Claim<'_> {
    /// The key as operators see it.
    pub fn label(&self) -> String {
        self.identity.as_ref().map_or_else(|| self.key.to_string(), Identity::label)
    }

    pub fn tier_name(&self) -> Option<&str> {
        Some(&self.enforcer.rule.budget()?.tiers[self.tier?].name)
    }
}

impl Enforcer {
    pub fn apply<'a>(self: &'a Arc<Self>, view: &'a View<'_>) -> Application<'a> {
        let rule = &self.rule;
        match view.client {
            Some(client) if client.exempt => return Application::Exempt,
            None if rule.matchers().any(|matcher| matcher.addresses.is_some()) => {
                return Application::Faulty(KeyFault::NoAddress);
            }
            _ if !rule.matches(view) => return Application::Unmatched,
            _ if rule.excepts(view) => return Application::Excepted,
            _ => {}
        }
        let identity = match rule.key.identify(view, rule.on_missing_key) {
            Ok(identity) => identity,
            Err(KeyFault::Missing(part)) if rule.on_missing_key == OnMissingKey::Skip || view.is_preflight() => {
                return Application::Skipped(part);
            }
            // A `deny` rule has a key only to say whom it denied.
            Err(_) if rule.kind == Kind::Deny => {
                return Application::Applies(Claim {
                    enforcer: self,
                    key: Key(0),
                    tier: None,
                    cost: 0,
                    identity: None,
                });
            }
            Err(fault) => return Application::Faulty(fault),
        };
        let address = view.client.filter(|client| !client.obscured).map(|client| client.address);
        let (tier, cost) =
            rule.budget().map_or((None, 1), |budget| (budget.tier_of(&identity, address), budget.cost_of(&view.path)));
        Application::Applies(Claim { enforcer: self, key: identity.key(), tier, cost, identity: Some(identity) })
    }
}

impl Limiter {
    /// A claim for each rule that applies, in the order of the rules.
    pub fn claims<'a>(&'a self, view: &'a View<'_>) -> Result<Claims<'a>, BadKey<'a>> {
        let mut claims = Claims::new();
        for enforcer in &self.rules {
            match enforcer.apply(view) {
                Application::Applies(claim) => claims.push(claim),
                Application::Faulty(fault) if !enforcer.rule.dry_run => {
                    return Err(BadKey { enforcer, fault });
                }
                _ => {}
            }
        }
        Ok(claims)
    }
}
