//! Carrying out verdicts on the real clock: holding, waiting in line, and counting the outcome.

use std::sync::Arc;

use tokio::time::sleep_until;

use super::{Claim, Decision, Limiter, Outcome, Refused, Shared, Verdict, flight::Line};
use crate::{
    algorithm::{MILLISECOND, Micros},
    request::Client,
    store::Standing,
};

/// How often the first in a line asks again unwoken. Time and other nodes free budget too.
const ASK_AGAIN: Micros = 250 * MILLISECOND;

impl Limiter {
    /// Decides, and returns when the request may go or is refused. The verdict is never `Wait`.
    ///
    /// Dropping the future is how a client leaves: all that the request held is given back.
    /// `decided` hears of the decision before any hold.
    pub async fn admit(
        &self,
        client: Option<Client>,
        claims: &[Claim<'_>],
        decided: impl FnOnce(&Decision),
    ) -> Decision {
        let arrived = self.shared.clock.now();
        let mut decision = self.decide(client, claims, arrived).await;
        // Waiting is rare, so its futures are boxed and the common one stays small.
        if let Verdict::Wait { .. } = decision.verdict {
            decision = Box::pin(self.wait_in_line(client, claims, decision)).await;
        }
        self.record(client, claims, &decision);
        decided(&decision);
        if let Verdict::Pass { at, .. } = decision.verdict
            && at > decision.time
            && !Box::pin(self.shared.hold_until(at)).await
        {
            decision.verdict = Verdict::Refuse(Refused::UNAVAILABLE);
        }
        decision
    }

    /// Requests that wait on one key stand in line, and only the first is decided again.
    async fn wait_in_line(&self, client: Option<Client>, claims: &[Claim<'_>], mut decision: Decision) -> Decision {
        let (arrived, first_rulings) = (decision.time, decision.rulings.clone());
        let seat = self.shared.seat(client);
        let mut front: Option<(Arc<Line>, _)> = None;
        while let Verdict::Wait { line, max_wait, otherwise } = &decision.verdict {
            let deadline = arrived + max_wait;
            if seat.is_none() || decision.time >= deadline {
                return Decision { verdict: Verdict::Refuse(*otherwise), ..decision };
            }
            front = front.filter(|(own, _)| Arc::ptr_eq(own, line));
            let step = async {
                if front.is_some() {
                    self.shared.within(decision.time + ASK_AGAIN, line.wake.notified()).await;
                } else {
                    front = Some((line.clone(), line.order.clone().lock_owned().await));
                }
            };
            if self.shared.within(deadline, step).await.is_none() && self.shared.clock.now() < deadline {
                return Decision { verdict: Verdict::Refuse(Refused::UNAVAILABLE), ..decision };
            }
            decision = self.decide(client, claims, self.shared.clock.now()).await;
        }
        for (ruling, first) in decision.rulings.iter_mut().zip(first_rulings) {
            if (first.standing, ruling.standing) == (Standing::Blocked, Standing::Pass) {
                ruling.standing = Standing::Held;
            }
        }
        decision
    }

    fn record(&self, client: Option<Client>, claims: &[Claim<'_>], decision: &Decision) {
        for (index, claim) in claims.iter().enumerate() {
            let Some(outcome) = decision.outcome(index, claim) else { continue };
            let (stats, ruling) = (&claim.enforcer.stats, decision.rulings[index]);
            stats.count(outcome);
            if let Outcome::Refused | Outcome::WouldRefuse = outcome {
                let new_to_stats = stats.note_refusal(claim, ruling, decision.time);
                // A table knows when a key starts being refused. Places and `deny` have no table.
                let starts = if claim.enforcer.rule.budget().is_some() { ruling.first } else { new_to_stats };
                if starts && self.shared.refusal_lines.allows(decision.time) {
                    let client = client.map(|client| tracing::field::display(client.address));
                    let what = if outcome == Outcome::Refused { "refusing" } else { "would refuse" };
                    tracing::info!(rule = %claim.enforcer.rule.name, key = %claim.label(), client, "{what}");
                }
            }
        }
    }
}

impl Shared {
    /// Sleeps until `time`. False, and at once, if a shutdown means that it would be too late.
    async fn hold_until(&self, time: Micros) -> bool {
        let mut closing = self.closing.subscribe();
        tokio::select! {
            () = sleep_until(self.clock.instant(time)) => true,
            _ = closing.wait_for(|cutoff| cutoff.is_some_and(|cutoff| cutoff < time)) => false,
        }
    }

    /// The result of `work`, unless `deadline` or a shutdown's cutoff comes first.
    pub async fn within<T>(&self, deadline: Micros, work: impl Future<Output = T>) -> Option<T> {
        let give_up = async {
            if !self.hold_until(deadline).await {
                let cutoff = *self.closing.borrow();
                sleep_until(self.clock.instant(cutoff.unwrap_or(0))).await;
            }
        };
        tokio::select! {
            biased;
            result = work => Some(result),
            () = give_up => None,
        }
    }
}
