//! What an operator can see that is not about one rule.

use super::ruleset::Limiter;
use crate::store::Health;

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

    /// The passes that this node has given since it started.
    pub fn passes_given(&self) -> u64 {
        let [count] = self.state.passes_given.totals();
        count
    }
}
