//! Bans on all of an address's requests: an operator's, and those of rules with `ban_scope = "site"`.

use ipnet::IpNet;

use super::{rule::ActiveRule, ruleset::Limiter};
use crate::{
    algorithm::{Span, Timestamp, in_words},
    request::{Client, format_network},
    store::{Member, StoreError},
};

#[derive(Clone, Copy, PartialEq)]
pub struct Ban {
    pub remaining: Span,
    /// The index of the rule that made it. `None` is an operator.
    pub rule: Option<usize>,
}

impl Limiter {
    /// Of the bans on a client, the one that ends last.
    pub fn ban_on(&self, client: Client, now: Timestamp) -> Option<Ban> {
        let mut last = self.state.store.ban_on(client.address, now).map(|remaining| Ban { remaining, rule: None });
        for rule in self.banning_rules() {
            if let Some(remaining) =
                rule.site_bans.as_ref().and_then(|bans| bans.remaining(Member::Network(client.network), now))
                && last.is_none_or(|ban| ban.remaining < remaining)
                && self.can_be_banned_by_rules(client)
            {
                last = Some(Ban { remaining, rule: Some(rule.index) });
            }
        }
        last
    }

    /// A ban on a proxy would fall on everybody behind it.
    fn can_be_banned_by_rules(&self, client: Client) -> bool {
        !client.exempt && !self.client_policy().trusted_proxies.contains(client.address)
    }

    /// Bans a client that `rule` has refused, if the rule says to and has not done so already.
    pub(super) fn start_site_ban(&self, rule: &ActiveRule, client: Client, now: Timestamp) {
        let member = Member::Network(client.network);
        if let Some((bans, span)) = rule.site_bans.as_ref().zip(rule.config.site_ban)
            && self.can_be_banned_by_rules(client)
            && bans.remaining(member, now).is_none()
        {
            bans.set(member, span, now);
            if self.state.refusal_lines.allows(now) {
                let client = format_network(client.network);
                tracing::info!(rule = %rule.name(), %client, "banned from the whole site for {}", in_words(span));
            }
        }
    }

    /// Refuses every request from a network for `span`.
    pub async fn ban(&self, network: IpNet, span: Span) -> Result<(), StoreError> {
        self.state.store.ban(network, span, self.now()).await
    }

    /// Lifts an operator's ban on just this network. True if there was one.
    pub async fn unban(&self, network: IpNet) -> Result<bool, StoreError> {
        self.state.store.unban(network, self.now()).await
    }

    /// Lifts the site-wide bans within a network, of one rule or of all. Gives the rules that had any.
    pub fn lift_site_bans(&self, network: IpNet, only_of: Option<&str>) -> Vec<&str> {
        let now = self.now();
        let mut rules = Vec::new();
        for rule in self.banning_rules().filter(|rule| only_of.is_none_or(|name| name == rule.name())) {
            let Some(bans) = &rule.site_bans else { continue };
            let mut within = rule.banned_networks(usize::MAX, now);
            within.retain(|(banned, _)| network.contains(banned));
            for &(banned, _) in &within {
                bans.set(Member::Network(banned), Span::ZERO, now);
            }
            if !within.is_empty() {
                rules.push(rule.name());
            }
        }
        rules
    }

    /// Operators' bans, and how much longer each lasts.
    pub fn bans(&self) -> Vec<(IpNet, Span)> {
        self.state.store.bans(self.now())
    }
}
