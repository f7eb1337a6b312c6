//! Deciding all of a request's claims together, at a given time. Nothing here sleeps.

use std::{cmp::Reverse, sync::Arc};

use bytes::Bytes;
use smallvec::SmallVec;

use super::{
    bans::Ban,
    challenge::PageRequest,
    claim::{Claim, Claims, NoClaim},
    decision::Decision,
    hold_limits::HoldSlot,
    in_flight::WaitQueue,
    outcome::Outcome,
    quota::Quota,
    rejection::{Reason, Rejection},
    response::RETRY_HINT,
    rule::ActiveRule,
    ruleset::Limiter,
    ticket::Ticket,
};
use crate::{
    algorithm::{Span, Timestamp},
    request::{Facts, Pausing},
    store::{Charge, CheckResult, CheckStatus, Terms},
};

/// One request before the rules: its claims, and what was last decided about them.
pub struct Admission<'a, 'f> {
    limiter: &'a Limiter,
    facts: &'a Facts<'f>,
    claims: Claims<'a>,
    /// The time at which it is decided.
    now: Timestamp,
    /// What stopped the request when it was last decided, if anything did.
    obstacle: Option<Obstacle>,
    /// It was rejected with the check page.
    is_challenged: bool,
}

pub enum Verdict<'a> {
    /// The request may be sent at [`Ticket::send_at`], if the ticket [is complete](Ticket::is_complete).
    Pass(Ticket),
    /// It is blocked by other requests in flight, and is to be decided again.
    Wait(Box<Waiter>),
    Reject(Rejection<'a>),
}

/// Which rules an admission is about.
#[derive(Clone, Copy)]
pub enum Stage<'t> {
    /// All of them. If they hold the request, it may take no place or reservation yet.
    Arrival,
    /// Those whose places or reservations this ticket lacks.
    AfterHold(&'t Ticket),
}

/// Which of a request's decisions this is.
pub enum Attempt {
    First,
    Retry(Box<Waiter>),
    /// The first and the last: a request that would have to wait for others is rejected.
    Only,
}

/// A blocked request. It is decided again when it is first in its queue and something has changed,
/// and at its deadline, when it is rejected if it is still blocked.
pub struct Waiter {
    pub queue: Arc<WaitQueue>,
    pub deadline: Timestamp,
    arrived: Timestamp,
    /// The indices of the rules that blocked it at first. They count it as held.
    blocked_by: Vec<usize>,
    slot: HoldSlot,
}

#[derive(Clone, Copy, PartialEq)]
enum Obstacle {
    /// The index of the claim whose rule stops the request.
    Claim(usize),
    Ban(Ban),
    Pause,
    Unavailable,
}

/// Of the claims that stop a request, the one that ranks highest is given as the reason.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Severity {
    is_denied: bool,
    /// Waiting for other requests would not help.
    is_final: bool,
    delay: Span,
    /// The block that is given up soonest ranks highest.
    max_wait: Reverse<Span>,
}

impl Severity {
    fn of(claim: &Claim<'_>) -> Self {
        Self {
            is_denied: claim.result.status == CheckStatus::Denied,
            is_final: claim.result.status != CheckStatus::Blocked,
            delay: claim.delay,
            max_wait: Reverse(claim.max_wait()),
        }
    }
}

impl Limiter {
    /// The admission of a request. `add_claims` makes its claims on each rule.
    ///
    /// `now` is read after that, because matching a long path takes time.
    pub fn admission<'a, 'f>(
        &'a self,
        facts: &'a Facts<'f>,
        stage: Stage<'_>,
        now: impl FnOnce() -> Timestamp,
        mut add_claims: impl FnMut(&mut Claims<'a>, &'a Arc<ActiveRule>) -> Result<(), NoClaim>,
    ) -> Result<Admission<'a, 'f>, Rejection<'a>> {
        let mut claims = Claims::new();
        for rule in self.rules() {
            if let Stage::AfterHold(ticket) = stage
                && (!rule.config.counts_requests_in_flight() || ticket.has_permit_on(rule))
            {
                continue;
            }
            match add_claims(&mut claims, rule) {
                Err(NoClaim::BadKey(error)) if !rule.config.dry_run => {
                    return Err(Rejection::new(Reason::BadKey(rule, error.into()), facts, &self.refusal));
                }
                Ok(()) | Err(_) => {}
            }
        }
        Ok(Admission { limiter: self, facts, claims, now: now(), obstacle: None, is_challenged: false })
    }
}

impl<'a> Admission<'a, '_> {
    /// Charges every claim or none. It waits for nothing but Redis.
    pub async fn decide(&mut self, attempt: Attempt) -> Verdict<'a> {
        let state = &self.limiter.state;
        let now = self.now;
        let ban = self.facts.client.and_then(|client| self.limiter.ban_on(client, now));
        for claim in &mut self.claims {
            claim.take_permit(now);
        }
        if self.enforced().any(Claim::lacks_place) {
            self.excuse_places();
        }
        // The slot is taken before the store is asked, because a request that finds none must not be charged.
        let mut slot = None;
        if self.enforced().any(Claim::can_be_held) {
            slot = state.hold_limits.try_take(self.facts.client);
        }
        let terms = self.terms(ban.is_some() || self.pause().is_some(), slot.is_some());

        let charges: SmallVec<[Charge<'_>; 2]> =
            self.claims.iter().filter_map(|claim| claim.charge(self.facts.pausing)).collect();
        let decided = state.store.decide(&charges, terms, now, &|| Claim::undo(&self.claims, now));
        drop(charges);
        let store_failed = match decided.await {
            Ok(results) => {
                for (claim, &result) in self.claims.iter_mut().filter(|claim| claim.has_charge()).zip(&results) {
                    claim.set_result(result, now);
                }
                false
            }
            Err(_) => true,
        };

        self.obstacle = self.find_obstacle(terms, ban, store_failed);
        match self.obstacle {
            None => Verdict::Pass(self.pass(slot, &attempt)),
            Some(obstacle) => {
                drop(slot);
                self.stop(obstacle, attempt)
            }
        }
    }

    /// Rejects a request that was waiting, because Penstock is shutting down.
    pub(super) fn abort(&mut self) -> Rejection<'a> {
        self.obstacle = Some(Obstacle::Unavailable);
        self.reject(Obstacle::Unavailable)
    }

    /// A summary of the last decision.
    pub fn decision(&self) -> Decision<'_, 'a> {
        let first_with = |outcome| {
            let claim = self.claims.iter().find(|claim| claim.outcome == Some(outcome))?;
            Some((outcome, Some(claim.rule.name())))
        };
        let (outcome, rule) = match self.obstacle {
            None => first_with(Outcome::WouldRefuse)
                .or_else(|| first_with(Outcome::Held))
                .unwrap_or((Outcome::Allowed, None)),
            Some(Obstacle::Claim(index)) => {
                let outcome = if self.is_challenged { Outcome::Challenged } else { Outcome::Refused };
                (outcome, Some(self.claims[index].rule.name()))
            }
            Some(Obstacle::Ban(ban)) => (Outcome::Banned, ban.rule.map(|index| self.limiter.rules()[index].name())),
            Some(Obstacle::Pause) => (Outcome::Paused, None),
            Some(Obstacle::Unavailable) => (Outcome::Unavailable, None),
        };
        Decision { time: self.now, outcome, rule, claims: &self.claims }
    }

    pub(super) fn now(&self) -> Timestamp {
        self.now
    }

    /// Moves its time on, before a blocked request is decided again.
    pub(super) fn advance_to(&mut self, now: Timestamp) {
        self.now = now;
    }

    /// The claims on rules that are not in a dry run.
    fn enforced(&self) -> impl Iterator<Item = &Claim<'a>> {
        self.claims.iter().filter(|claim| claim.is_enforced())
    }

    /// How much longer a pause lasts that the request cannot wait for.
    fn pause(&self) -> Option<Span> {
        if let Pausing::TooLong(remaining) = self.facts.pausing { Some(remaining) } else { None }
    }

    fn is_denied(&self) -> bool {
        self.enforced().any(|claim| claim.result.status == CheckStatus::Denied)
    }

    /// Lets a request that is about to be held do without the places that it needs only afterwards.
    fn excuse_places(&mut self) {
        let now = self.now;
        let holding = || self.enforced().filter(|claim| claim.expects_hold(now));
        if holding().next().is_none() {
            return;
        }
        let has_shared_turn = holding().any(Claim::is_shared);
        for claim in
            self.claims.iter_mut().filter(|claim| claim.lacks_place() && claim.can_wait_for_hold(has_shared_turn))
        {
            claim.set_result(CheckResult::PASS, now);
        }
    }

    /// Gives back a held request's places and reservations, and drops those claims until [`Stage::AfterHold`].
    fn defer_claims(&mut self) {
        let has_shared_turn = self.enforced().any(|claim| claim.is_shared() && !claim.delay.is_zero());
        let deferred = self.claims.iter().filter(|claim| {
            claim.rule.config.counts_requests_in_flight()
                && (claim.can_wait_for_hold(has_shared_turn) || claim.lacks_place() || !claim.is_enforced())
        });
        let rules: SmallVec<[usize; 4]> = deferred.map(|claim| claim.rule.index).collect();
        for mut claim in std::mem::take(&mut self.claims) {
            if rules.contains(&claim.rule.index) {
                claim.give_back(self.now);
            } else {
                self.claims.push(claim);
            }
        }
    }

    /// What is known before the store is asked. `is_barred` is whether a ban or a pause stops the request.
    fn terms(&self, is_barred: bool, may_hold: bool) -> Terms {
        let is_stopped = |claim: &Claim<'_>| {
            claim.result.status != CheckStatus::Pass || (claim.vacant_turn().is_some() && !may_hold)
        };
        Terms { may_pass: !is_barred && !self.enforced().any(is_stopped), may_hold }
    }

    fn find_obstacle(&self, terms: Terms, ban: Option<Ban>, store_failed: bool) -> Option<Obstacle> {
        // A ban's answer says when to come back, which would be untrue of a request that is denied.
        if let Some(ban) = ban
            && !self.is_denied()
        {
            return Some(Obstacle::Ban(ban));
        }
        if self.pause().is_some() && !self.enforced().any(|claim| claim.result.status.is_refusal()) {
            return Some(Obstacle::Pause);
        }
        let claims = self.claims.iter().enumerate();
        let stopped = claims.filter(|(_, claim)| claim.is_enforced() && !terms.admits(claim.result.status));
        if let Some((index, _)) = stopped.max_by_key(|(_, claim)| Severity::of(claim)) {
            return Some(Obstacle::Claim(index));
        }
        if store_failed && self.enforced().any(Claim::has_charge) {
            return Some(Obstacle::Unavailable);
        }
        None
    }

    /// Moves the claims' permits into a ticket.
    fn pass(&mut self, slot: Option<HoldSlot>, attempt: &Attempt) -> Ticket {
        let now = self.now;
        let hold = self.enforced().map(|claim| claim.delay).max().unwrap_or_default();
        // A request that passes without a place was excused from it, and must ask again.
        let is_held = !hold.is_zero() || self.enforced().any(Claim::lacks_place);
        let claims_made = self.claims.len();
        if is_held {
            self.defer_claims();
        }
        let blocked_by = match attempt {
            Attempt::Retry(waiter) => &waiter.blocked_by[..],
            Attempt::First | Attempt::Only => &[],
        };
        let is_refundable = is_held || self.facts.pausing != Pausing::Never;
        let mut permits = Vec::new();
        for claim in &mut self.claims {
            claim.outcome = Some(match claim.result.status {
                CheckStatus::Pass if !blocked_by.contains(&claim.rule.index) => Outcome::Allowed,
                CheckStatus::Pass | CheckStatus::Held | CheckStatus::Blocked => Outcome::Held,
                CheckStatus::Exhausted | CheckStatus::Banned | CheckStatus::Denied => Outcome::WouldRefuse,
            });
            if let Some(permit) = claim.grant(is_refundable, now) {
                permits.push(permit);
            }
        }
        let slot = if hold.is_zero() { None } else { slot };
        Ticket::new(permits, now + hold, slot, self.claims.len() == claims_made)
    }

    /// Gives back the claims' permits, and has the request wait if it can.
    fn stop(&mut self, obstacle: Obstacle, attempt: Attempt) -> Verdict<'a> {
        let mut waiter = None;
        if let Obstacle::Claim(index) = obstacle
            && self.claims[index].result.status == CheckStatus::Blocked
        {
            waiter = self.waiter(&self.claims[index], attempt);
        }
        for claim in &mut self.claims {
            claim.give_back(self.now);
        }
        match waiter {
            Some(waiter) => Verdict::Wait(waiter),
            None => Verdict::Reject(self.reject(obstacle)),
        }
    }

    /// `None` if the request's time is up, or there is no room to hold it.
    fn waiter(&self, blocked: &Claim<'_>, attempt: Attempt) -> Option<Box<Waiter>> {
        let (arrived, blocked_by, slot) = match attempt {
            Attempt::Only => return None,
            Attempt::Retry(waiter) => (waiter.arrived, waiter.blocked_by, waiter.slot),
            Attempt::First => {
                let blocked = self.claims.iter().filter(|claim| claim.result.status == CheckStatus::Blocked);
                let slot = self.limiter.state.hold_limits.try_take(self.facts.client)?;
                (self.now, blocked.map(|claim| claim.rule.index).collect(), slot)
            }
        };
        let deadline = arrived + blocked.max_wait();
        if self.now >= deadline {
            return None;
        }
        let queue = blocked.rule.in_flight.queue(blocked.key);
        Some(Box::new(Waiter { queue, deadline, arrived, blocked_by, slot }))
    }

    fn reject(&mut self, obstacle: Obstacle) -> Rejection<'a> {
        for (index, claim) in self.claims.iter_mut().enumerate() {
            let refuses = claim.result.status.is_refusal();
            claim.outcome = match obstacle {
                _ if refuses && !claim.is_enforced() => Some(Outcome::WouldRefuse),
                Obstacle::Claim(cause) if refuses || index == cause => Some(Outcome::Refused),
                _ => None,
            };
        }
        let (reason, at_least) = match obstacle {
            Obstacle::Claim(index) => {
                let claim = &self.claims[index];
                let is_blocked = claim.result.status == CheckStatus::Blocked;
                (Reason::Rule(claim.rule), if is_blocked { RETRY_HINT } else { Span::ZERO })
            }
            Obstacle::Ban(ban) => (Reason::Ban, ban.remaining),
            Obstacle::Pause => (Reason::Pause, Span::ZERO),
            Obstacle::Unavailable => return Rejection::new(Reason::Unavailable, self.facts, &self.limiter.refusal),
        };
        let mut rejection = Rejection::new(reason, self.facts, &self.limiter.refusal);
        if !self.is_denied() {
            let waits = self.enforced().map(|claim| claim.result.wait.max(claim.delay));
            let wait = waits.chain(self.pause()).fold(at_least, Span::max);
            rejection.wait = Some(wait);
            let keys = self
                .claims
                .iter()
                .filter(|claim| claim.is_counted())
                .map(|claim| (&**claim.rule, claim.key, claim.tier));
            rejection.quota = Quota::tightest(keys, self.now).map(|quota| quota.for_refusal(wait));
        }
        self.start_site_bans();
        if let Obstacle::Claim(_) = obstacle {
            rejection.check_page = self.check_page().map(Box::new);
            self.is_challenged = rejection.check_page.is_some();
        }
        rejection
    }

    /// A trap bans nobody for what a page made them ask for, or one image in a comment would ban its readers.
    fn start_site_bans(&self) {
        let Some(client) = self.facts.client else { return };
        for claim in self.claims.iter().filter(|claim| claim.rule.site_bans.is_some()) {
            let status = claim.result.status;
            if status == CheckStatus::Exhausted || (status == CheckStatus::Denied && !self.facts.is_caused_by_page()) {
                self.limiter.start_site_ban(claim.rule, client, self.now);
            }
        }
    }

    /// The check page, if this is a request for a page and a pass would remove all that stops it.
    fn check_page(&self) -> Option<Bytes> {
        let challenge = self.limiter.challenge()?;
        let Facts { method, uri, headers, client, .. } = *self.facts;
        let client = client?;
        let mut refusing = self.enforced().filter(|claim| claim.outcome == Some(Outcome::Refused));
        if !refusing.all(Claim::is_helped_by_pass) || self.limiter.ban_on(client, self.now).is_some() {
            return None;
        }
        challenge.page_for(&PageRequest::new(method, uri, headers, client)?)
    }
}
