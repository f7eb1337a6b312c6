//! The way in: an admission on the real clock, with its waiting, counting and holding.

use super::{
    admission::{Admission, Attempt, Verdict, Waiter},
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
};

/// How often the first in a queue is decided again unwoken. Time and other nodes free budget too.
const RETRY_EVERY: Span = Span::from_millis(250);

impl Limiter {
    /// Returns when the request may be sent, or is rejected.
    ///
    /// Dropping the future is how a client leaves: all that the request took is given back.
    /// `on_decision` hears of the decision before any hold. It is not called for a request that
    /// cannot be keyed, which is rejected before anything is decided.
    pub async fn admit<'a>(
        &'a self,
        facts: &'a Facts<'_>,
        on_decision: impl FnOnce(&Decision<'_, 'a>),
    ) -> Result<Ticket, Rejection<'a>> {
        let mut admission = self.admission(facts, || self.now(), |rule| Claim::new(rule, facts))?;
        // Waiting is rare, so its futures are boxed and the common one stays small.
        let result = match admission.decide(Attempt::First).await {
            Verdict::Pass(ticket) => Ok(ticket),
            Verdict::Reject(rejection) => Err(rejection),
            Verdict::Wait(waiter) => Box::pin(self.wait_in_queue(&mut admission, waiter)).await,
        };
        let decision = admission.decision();
        self.count(&decision, facts.client);
        on_decision(&decision);

        let ticket = result?;
        if ticket.send_at() > decision.time
            && Box::pin(self.state.shutdown.sleep_until(ticket.send_at())).await.is_err()
        {
            return Err(Rejection::new(Reason::Unavailable, facts, &self.refusal));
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
        for claim in decision.claims {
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
        // A table knows when a key starts being refused. Places and `deny` have no table.
        let is_first = if rule.config.budget().is_some() { claim.result.first_refusal } else { newly_listed };
        if is_first && self.state.refusal_lines.allows(now) {
            let client = client.map(|client| tracing::field::display(client.address));
            let what = if claim.outcome == Some(Outcome::Refused) { "refusing" } else { "would refuse" };
            tracing::info!(rule = %rule.name(), key = %claim.label(), client, "{what}");
        }
    }
}
