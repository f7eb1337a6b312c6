//! What a store is asked, and what it answers.

use smallvec::SmallVec;

use super::TableHandle;
use crate::{
    algorithm::{Span, Timestamp},
    request::Key,
};

/// A cost to check against one key of one table.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    pub handle: &'a TableHandle,
    pub key: Key,
    pub cost: u64,
    pub mode: Mode,
    /// How long the key is banned for if it has run out.
    pub ban_for: Option<Span>,
    /// Its result stops nothing.
    pub dry_run: bool,
    /// Many clients have this key.
    pub shared_key: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Take the cost now, for a turn up to `max_wait` away.
    Take { max_wait: Span },
    /// The same, and also take all that a bucket then has left, so that no burst can follow.
    TakeAll { max_wait: Span },
    /// Only see that the cost fits, beside what other requests have reserved.
    Fit { reserved: u64 },
    /// The request has a turn that another paid for. Only a ban can stop it.
    Prepaid,
}

/// What the caller already knows about the request as a whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Terms {
    /// Nothing outside the store stops it.
    pub may_pass: bool,
    /// There is room to hold it.
    pub may_hold: bool,
}

/// What one rule says about one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CheckResult {
    pub status: CheckStatus,
    /// Until the same charge would pass without waiting.
    pub wait: Span,
    /// This is the key's first refusal since it was fresh.
    pub first_refusal: bool,
}

/// One for each charge of a decision, in the same order.
pub type CheckResults = SmallVec<[CheckResult; 4]>;

/// Called with the results of a request that was charged after its caller had stopped waiting.
pub type Undo = Box<dyn FnOnce(&[CheckResult]) + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CheckStatus {
    Pass,
    /// It passes after the wait.
    Held,
    /// It would pass but for other requests in flight.
    Blocked,
    Exhausted,
    Banned,
    /// A `deny` rule's status, which no wait changes. A store never gives it.
    Denied,
}

/// A change to what a key has spent, after its request was decided.
#[derive(Clone, Copy)]
pub enum Adjustment {
    /// Spends the cost of an answered request, whether or not it fits.
    Settle { cost: u64 },
    /// Takes back the cost of a request that was never sent.
    Refund { cost: u64, charged: Timestamp },
}

impl Charge<'_> {
    pub(super) fn starts_ban(&self, status: CheckStatus) -> bool {
        status == CheckStatus::Exhausted && self.ban_for.is_some()
    }

    /// Whether anything is taken for this charge when its request passes.
    pub(super) fn is_taken(&self, status: CheckStatus) -> bool {
        matches!(self.mode, Mode::Take { .. } | Mode::TakeAll { .. })
            && matches!(status, CheckStatus::Pass | CheckStatus::Held)
    }
}

impl Terms {
    /// Whether a rule with this status lets the request pass.
    pub fn admits(self, status: CheckStatus) -> bool {
        status == CheckStatus::Pass || (status == CheckStatus::Held && self.may_hold)
    }

    /// Whether the request passes, and so is charged.
    pub(super) fn passes(self, charges: &[Charge<'_>], results: &[CheckResult]) -> bool {
        self.may_pass
            && charges.iter().zip(results).all(|(charge, result)| charge.dry_run || self.admits(result.status))
    }
}

impl CheckResult {
    pub const PASS: Self = Self::new(CheckStatus::Pass, Span::ZERO);

    pub const fn new(status: CheckStatus, wait: Span) -> Self {
        Self { status, wait, first_refusal: false }
    }
}

impl CheckStatus {
    pub fn is_refusal(self) -> bool {
        matches!(self, Self::Exhausted | Self::Banned | Self::Denied)
    }
}
