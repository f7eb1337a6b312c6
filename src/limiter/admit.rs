//! The way in: an admission on the real clock, with its waiting, counting and holding.

use super::{
    admission::{Admission, Attempt, Stage, Verdict, Waiter},
    claim::Claim,
    decision::Decision,
    in_flight::QueueFront,
    outcome::Outcome,
    rejection::{Reason, Rejection},
    ruleset::Limiter,
    ticket::Ticket,
};
use crate::{
    algorithm::{Span, Timestamp},
    request::{Client, Facts},
    store::CheckStatus,
};

/// How often the first in a queue is decided again unwoken. Time and other nodes free budget too.
const RETRY_EVERY: Span = Span::from_millis(250);

impl Limiter {
    /// Returns when the request may be sent, or is rejected.
    ///
    /// Dropping the future is how a client leaves: all that the request took is given back.
    /// `on_decision` hears of the decision before any hold, and of another after it if there is one.
    /// It is not called for a request that cannot be keyed, which is rejected before anything is decided.
    pub async fn admit<'a>(
        &'a self,
        facts: &'a Facts<'_>,
        on_decision: impl Fn(&Decision<'_, 'a>),
    ) -> Result<Ticket, Rejection<'a>> {
        let ticket = self.decide(facts, Stage::Arrival, &on_decision).await?;
        if ticket.is_held() || !ticket.is_complete() {
            // Waiting is rare, so its futures are boxed and the common one stays small.
            return Box::pin(self.hold(ticket, facts, &on_decision)).await;
        }
        Ok(ticket)
    }

    async fn decide<'a>(
        &'a self,
        facts: &'a Facts<'_>,
        stage: Stage<'_>,
        on_decision: &impl Fn(&Decision<'_, 'a>),
    ) -> Result<Ticket, Rejection<'a>> {
        let mut admission =
            self.admission(facts, stage, || self.now(), |claims, rule| Claim::add(claims, rule, facts))?;
        let result = match admission.decide(Attempt::First).await {
            Verdict::Pass(ticket) => Ok(ticket),
            Verdict::Reject(rejection) => Err(rejection),
            Verdict::Wait(waiter) => Box::pin(self.wait_in_queue(&mut admission, waiter)).await,
        };
        let decision = admission.decision();
        self.count(&decision, facts.client);
        on_decision(&decision);
        result
    }

    /// Waits for the ticket's turn, and then for the places and reservations that it lacks.
    async fn hold<'a>(
        &'a self,
        mut ticket: Ticket,
        facts: &'a Facts<'_>,
        on_decision: &impl Fn(&Decision<'_, 'a>),
    ) -> Result<Ticket, Rejection<'a>> {
        if self.state.shutdown.sleep_until(ticket.send_at()).await.is_err() {
            return Err(Rejection::new(Reason::Unavailable, facts, &self.refusal));
        }
        if !ticket.is_complete() {
            ticket.on_hold_end();
            let rest = self.decide(facts, Stage::AfterHold(&ticket), on_decision).await?;
            ticket.complete(rest);
        }
        Ok(ticket)
    }

    /// Decides a blocked request again and again, until it passes or is rejected.
    async fn wait_in_queue<'a>(
        &self,
        admission: &mut Admission<'a, '_>,
        mut waiter: Box<Waiter>,
    ) -> Result<Ticket, Rejection<'a>> {
        let shutdown = &self.state.shutdown;
        let mut front: Option<QueueFront> = None;
        loop {
            match &front {
                Some(front) if front.is_of(&waiter.queue) => {
                    let retry_at = admission.now() + RETRY_EVERY;
                    shutdown.timeout_at(retry_at.min(waiter.deadline), front.released()).await;
                }
                _ => {
                    // If another rule blocks it now, it must not hold up the first one's queue meanwhile.
                    drop(front.take());
                    front = shutdown.timeout_at(waiter.deadline, waiter.queue.reach_front()).await;
                }
            }
            let now = self.now();
            if now < waiter.deadline && shutdown.is_past_cutoff(now) {
                return Err(admission.abort());
            }
            admission.advance_to(now);
            waiter = match admission.decide(Attempt::Retry(waiter)).await {
                Verdict::Pass(ticket) => return Ok(ticket),
                Verdict::Reject(rejection) => return Err(rejection),
                Verdict::Wait(waiter) => waiter,
            };
        }
    }

    /// Counts each rule's outcome.
    fn count(&self, decision: &Decision<'_, '_>, client: Option<Client>) {
        for claim in decision.deciding_claims() {
            let Some(outcome) = claim.outcome else { continue };
            claim.rule.stats.count(outcome);
            if outcome.is_refusal() {
                self.count_refusal(claim, client, decision.time);
            }
        }
    }

    /// Lists the key among those refused, and logs it if it has just started being refused.
    fn count_refusal(&self, claim: &Claim<'_>, client: Option<Client>, now: Timestamp) {
        let rule = claim.rule;
        let newly_listed = rule.stats.count_refusal(claim.key, || claim.label(), claim.delay, now);
        let has_budget = rule.config.budget().is_some();
        let is_blocked = has_budget && claim.result.status == CheckStatus::Blocked;
        // A table knows when a key runs out. It does not know of places, reservations or `deny`.
        let is_first = if has_budget && !is_blocked { claim.result.first_refusal } else { newly_listed };
        if is_first && self.state.refusal_lines.allows(now) {
            let client = client.map(|client| tracing::field::display(client.address));
            let what = if claim.outcome == Some(Outcome::Refused) { "refusing" } else { "would refuse" };
            let why = if is_blocked { ": the rest of its limit is reserved by its requests in flight" } else { "" };
            tracing::info!(rule = %rule.name(), key = %claim.label(), client, "{what}{why}");
        }
    }
}
