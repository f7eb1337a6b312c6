//! What an operator can see and do that is not about one rule.

use std::net::IpAddr;

use ipnet::IpNet;

use super::ruleset::Limiter;
use crate::{
    algorithm::Span,
    store::{Health, StoreError},
};

impl Limiter {
    /// Requests that rules are holding.
    pub fn held(&self) -> usize {
        self.state.hold_limits.held()
    }

    /// "memory", "file", "redis" or "redis-down".
    pub fn store_status(&self) -> &'static str {
        self.state.store.status()
    }

    pub fn store_health(&self) -> Health {
        self.state.store.health()
    }

    /// Refuses every request from a network for `span`.
    pub async fn ban(&self, network: IpNet, span: Span) -> Result<(), StoreError> {
        self.state.store.ban(network, span, self.now()).await
    }

    /// Lifts what [`Self::ban`] did. True if the network was banned.
    pub async fn unban(&self, network: IpNet) -> Result<bool, StoreError> {
        self.state.store.unban(network, self.now()).await
    }

    /// How much longer an operator's ban on the address lasts.
    pub fn ban_on(&self, address: IpAddr) -> Option<Span> {
        self.state.store.ban_on(address, self.now())
    }

    /// Operators' bans, and how much longer each lasts.
    pub fn bans(&self) -> Vec<(IpNet, Span)> {
        self.state.store.bans(self.now())
    }
}
