//! What a request that passed still holds, and owes.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use tokio::task::JoinHandle;

use super::{Claim, Enforcer, answer::write_quota, flight::Share, seats::Seat};
use crate::{
    algorithm::Micros,
    config::{APP_TIME_TOKEN, Charging},
    request::Key,
    store::{Ruling, Standing},
};

/// How a forwarded request ended.
#[derive(Clone, Copy)]
pub enum Reply<'a> {
    Answered(StatusCode, &'a HeaderMap),
    /// The app may have got it, and did not answer.
    Unanswered,
    /// The app never got it.
    Unsent,
}

/// Dropping a ticket gives back its places. Before departure, it also leaves the request's turns
/// to later ones; after, it counts as unanswered unless it was settled.
#[derive(Default)]
pub struct Ticket {
    stakes: Vec<Stake>,
    seat: Option<Seat>,
    stage: Stage,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Waiting,
    Departed(Micros),
    Settled,
}

/// A request's part in one rule, after the decision.
pub(super) struct Stake {
    enforcer: Arc<Enforcer>,
    key: Key,
    tier: Option<usize>,
    cost: u64,
    share: Option<Share>,
    payment: Payment,
}

#[derive(Clone, Copy, PartialEq)]
enum Payment {
    /// Nothing will be charged or returned.
    Final,
    /// It is charged when it is answered.
    Owed,
    /// It paid for a turn at this time, which another request may have if it leaves.
    Turn(Micros),
    /// It paid at this time, and another rule holds it. If it leaves it is refunded, or a client
    /// could drain a shared budget by taking its own vacant turn over and over.
    Refundable(Micros),
}

impl Stake {
    /// `None` where nothing is left to do, so that most tickets are empty and cost nothing.
    pub fn new(claim: &Claim<'_>, ruling: Ruling, share: Option<Share>, held: bool, now: Micros) -> Option<Self> {
        let (rule, budget) = (&claim.enforcer.rule, claim.enforcer.rule.budget());
        // A rehearsed refusal would not have reached the app, so it has nothing to settle.
        let goes = ruling.standing < Standing::Exhausted;
        let payment = match budget.filter(|_| goes).map(|budget| &budget.charging) {
            Some(Charging::OnArrival) if ruling.standing == Standing::Held && !rule.dry_run => {
                Payment::Turn(now + ruling.wait)
            }
            Some(Charging::OnArrival) if held => Payment::Refundable(now),
            Some(Charging::OnArrival) | None => Payment::Final,
            Some(_) => Payment::Owed,
        };
        let share = share.filter(|_| goes);
        let needed = share.is_some() || payment != Payment::Final || budget.is_some_and(|budget| budget.quota_headers);
        needed.then(|| Self {
            enforcer: claim.enforcer.clone(),
            key: claim.key,
            tier: claim.tier,
            cost: claim.cost,
            share,
            payment,
        })
    }

    fn charging(&self) -> Option<&Charging> {
        self.enforcer.rule.budget().map(|budget| &budget.charging)
    }

    fn due(&self, reply: Reply<'_>, took: Micros) -> u64 {
        match (self.charging(), reply) {
            (_, Reply::Unsent) => 0,
            (Some(Charging::AppTime), _) => took.div_ceil(APP_TIME_TOKEN),
            (Some(Charging::OnAnswer { statuses, header }), Reply::Answered(status, headers)) => {
                let counts = statuses.is_empty() || statuses.iter().any(|range| range.contains(&status.as_u16()));
                let stated = header.as_ref().and_then(|name| stated_cost(headers.get(name)?.as_bytes()));
                if counts { stated.unwrap_or(self.cost) } else { 0 }
            }
            _ => self.cost,
        }
    }

    fn settle(&mut self, reply: Reply<'_>, took: Micros, now: Micros) -> Option<JoinHandle<()>> {
        if self.payment != Payment::Owed {
            return None;
        }
        let (reservation, due) = (self.share.take(), self.due(reply, took));
        let gauge = self.enforcer.gauge(self.tier).filter(|_| due > 0)?;
        self.enforcer.shared.store.settle(gauge, self.key, due, now, reservation)
    }
}

/// A whole number. One too large to read is as large as can be, not invalid and so cheap.
fn stated_cost(value: &[u8]) -> Option<u64> {
    let digits =
        str::from_utf8(value).ok().filter(|text| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()))?;
    Some(digits.parse().unwrap_or(u64::MAX))
}

impl Ticket {
    pub(super) fn new(stakes: Vec<Stake>, seat: Option<Seat>) -> Self {
        Self { stakes, seat, stage: Stage::Waiting }
    }

    /// Whether a rule needs the app's answer, or its end, even if the client leaves.
    pub fn must_follow(&self) -> bool {
        self.stakes
            .iter()
            .any(|stake| !stake.enforcer.rule.dry_run && (stake.payment == Payment::Owed || stake.share.is_some()))
    }

    /// Whether nothing depends on how the request ends.
    pub fn is_empty(&self) -> bool {
        self.stakes.is_empty()
    }

    /// Notes that the request is on its way to the app.
    pub fn depart(&mut self, now: Micros) {
        (self.stage, self.seat) = (Stage::Departed(now), None);
    }

    /// Charges what depends on the reply, and frees reservations. Places stay until the drop.
    ///
    /// The charges are made even if the future is dropped. Awaiting it waits for Redis to have them.
    pub fn settle(&mut self, reply: Reply<'_>, now: Micros) -> impl Future<Output = ()> + use<> {
        let pending: Vec<_> = match std::mem::replace(&mut self.stage, Stage::Settled) {
            Stage::Departed(at) => {
                self.stakes.iter_mut().filter_map(|stake| stake.settle(reply, now.saturating_sub(at), now)).collect()
            }
            Stage::Waiting | Stage::Settled => Vec::new(),
        };
        async {
            for charge in pending {
                let _ = charge.await;
            }
        }
    }

    /// Does at `now` what dropping the ticket does on the real clock.
    pub fn abandon(&mut self, now: Micros) {
        for stake in self.stakes.iter().filter(|_| matches!(self.stage, Stage::Waiting)) {
            let Stake { enforcer, key, cost, .. } = stake;
            match (stake.payment, enforcer.gauge(stake.tier)) {
                (Payment::Turn(turn), _) => enforcer.flight.leave_turn(*key, turn, *cost),
                (Payment::Refundable(paid), Some(gauge)) => {
                    drop(enforcer.shared.store.refund(gauge, *key, *cost, paid, now))
                }
                _ => {}
            }
        }
        drop(self.settle(Reply::Unanswered, now));
    }

    /// Removes the cost that the app stated from its answer, and adds quota headers.
    pub fn amend(&self, headers: &mut HeaderMap, now: Micros) {
        if self.stakes.is_empty() {
            return;
        }
        for stake in self.stakes.iter().filter(|stake| !stake.enforcer.rule.dry_run) {
            if let Some(Charging::OnAnswer { header: Some(name), .. }) = stake.charging() {
                headers.remove(name);
            }
        }
        write_quota(self.stakes.iter().map(|stake| (&*stake.enforcer, stake.tier, stake.key)), headers, now);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(first) = self.stakes.first().filter(|_| !matches!(self.stage, Stage::Settled)) {
            self.abandon(first.enforcer.shared.clock.now());
        }
    }
}
