//! What a claim takes from its rule, and how that is given back.

use std::sync::Arc;

use tokio::task::JoinHandle;

use super::{in_flight::Wake, rule::ActiveRule};
use crate::{algorithm::Timestamp, request::Key, store::Adjustment};

/// Something that one request has taken from one rule. Dropping it gives that back.
///
/// So a request that is rejected, or whose client leaves at any await, needs no undoing. One that
/// passes moves its permits into its ticket, which commits them when the request is sent.
pub struct Permit {
    pub rule: Arc<ActiveRule>,
    pub key: Key,
    pub tier: Option<usize>,
    pub cost: u64,
    pub kind: PermitKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PermitKind {
    /// One of a `concurrency` rule's places.
    Place,
    /// The request is charged when it is answered, and `amount` is set aside until then.
    Reservation {
        amount: u64,
        /// What other requests with this key had reserved already.
        before: u64,
    },
    /// A turn at this time, which is paid for. Given back, it is there for a later request to take.
    Turn(Timestamp),
    /// Tokens that were taken at this time, by a request that another rule holds or a pause may stop. They
    /// are refunded, or a client could drain a shared budget by taking its own vacant turn over and over.
    Tokens(Timestamp),
    /// A leaky bucket's turn has been used, and the answer may state that the request cost more.
    Prepaid,
    /// Nothing is left to give back or to charge.
    Spent,
}

impl Permit {
    /// Spends a turn or tokens for good. A place or a reservation lasts beyond the sending.
    pub fn commit(&mut self) {
        if let PermitKind::Turn(_) | PermitKind::Tokens(_) | PermitKind::Spent = self.kind {
            let may_owe_more = self.rule.config.cost_source().is_some();
            self.kind = if may_owe_more { PermitKind::Prepaid } else { PermitKind::Spent };
        }
    }

    /// Whether the request is yet to be charged by its answer.
    pub fn is_unsettled(&self) -> bool {
        matches!(self.kind, PermitKind::Reservation { .. } | PermitKind::Prepaid)
    }

    /// Makes `total` what the request is charged. With Redis, that happens in the returned task.
    pub fn settle(&mut self, total: u64, now: Timestamp) -> Option<JoinHandle<()>> {
        let cost = if self.kind == PermitKind::Prepaid { total.saturating_sub(self.cost) } else { total };
        // The reservation lasts until the store has the charge, or the key would for a moment have neither.
        let reservation =
            Self { rule: self.rule.clone(), key: self.key, tier: self.tier, cost: self.cost, kind: self.take() };
        if cost == 0 {
            return None;
        }
        let handle = self.rule.handle(self.tier)?;
        self.rule.state.store.adjust(handle, self.key, Adjustment::Settle { cost }, now, reservation)
    }

    /// Gives it back as dropping it does, but on the caller's clock.
    pub fn give_back_at(mut self, now: Timestamp) {
        self.give_back(Wake::Yes, now);
    }

    /// Gives it back without waking the requests that wait on its key.
    pub fn give_back_quietly(mut self, now: Timestamp) {
        self.give_back(Wake::No, now);
    }

    fn take(&mut self) -> PermitKind {
        std::mem::replace(&mut self.kind, PermitKind::Spent)
    }

    fn give_back(&mut self, wake: Wake, now: Timestamp) {
        let kind = self.take();
        let rule = &self.rule;
        match kind {
            PermitKind::Place => rule.in_flight.release(self.key, 1, wake),
            PermitKind::Reservation { amount: 0, .. } | PermitKind::Prepaid | PermitKind::Spent => {}
            PermitKind::Reservation { amount, .. } => rule.in_flight.release(self.key, amount, wake),
            PermitKind::Turn(at) => rule.in_flight.leave_turn(self.key, at, self.cost),
            PermitKind::Tokens(charged) => {
                if let Some(handle) = rule.handle(self.tier) {
                    let refund = Adjustment::Refund { cost: self.cost, charged };
                    rule.state.store.adjust(handle, self.key, refund, now, ());
                }
            }
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.kind != PermitKind::Spent {
            self.give_back(Wake::Yes, self.rule.state.clock.now());
        }
    }
}
