//! One decision across all of a request's claims.

use std::{cmp::Reverse, sync::Arc};

use smallvec::SmallVec;

use super::{
    Claim, Limiter, Outcome, Ticket,
    flight::{Line, Share},
    ticket::Stake,
};
use crate::{
    algorithm::{Micros, SECOND},
    config::{Charging, Kind},
    request::Client,
    store::{Charge, Mode, Ruling, Rulings, Standing, Terms},
};

/// The wait that is given where it depends on unanswered requests, and so cannot be known.
pub(super) const HINT: Micros = SECOND;

/// The wait under a `deny` rule.
const NEVER: Micros = Micros::MAX;

pub struct Decision {
    pub verdict: Verdict,
    /// When it was made.
    pub time: Micros,
    /// What each claim's rule said, in the order of the claims.
    pub rulings: Rulings,
}

pub enum Verdict {
    /// The request goes at `at`, which may be now.
    Pass {
        at: Micros,
        ticket: Ticket,
    },
    /// Decide again when woken, and give `otherwise` once the request has waited `max_wait` in all.
    Wait {
        line: Arc<Line>,
        max_wait: Micros,
        otherwise: Refused,
    },
    Refuse(Refused),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Refused {
    pub cause: Cause,
    /// Until the same request would pass without waiting. `None` if it never will.
    pub wait: Option<Micros>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The index of the claim with the longest wait.
    Claim(usize),
    /// An operator banned the address.
    Ban,
    /// Redis is down and `on_error` is "refuse", or Penstock is shutting down.
    Unavailable,
}

impl Refused {
    pub(super) const UNAVAILABLE: Self = Self { cause: Cause::Unavailable, wait: Some(HINT) };
}

impl Decision {
    /// What the decision means for one claim. Nothing, if only other rules refused the request.
    pub fn outcome(&self, index: usize, claim: &Claim<'_>) -> Option<Outcome> {
        let standing = self.rulings.get(index)?.standing;
        match &self.verdict {
            _ if claim.enforcer.rule.dry_run && standing >= Standing::Exhausted => Some(Outcome::WouldRefuse),
            Verdict::Pass { .. } if standing == Standing::Pass => Some(Outcome::Allowed),
            Verdict::Pass { .. } => Some(Outcome::Held),
            Verdict::Refuse(Refused { cause: Cause::Claim(cause), .. })
                if *cause == index || standing >= Standing::Exhausted =>
            {
                Some(Outcome::Refused)
            }
            _ => None,
        }
    }
}

/// One claim on its way through a decision.
struct Pending {
    ruling: Ruling,
    /// How long it may wait if it is blocked.
    max_wait: Micros,
    /// What the store is to be asked, if anything.
    mode: Option<Mode>,
    share: Option<Share>,
    /// A turn that a departed client left.
    vacancy: Option<Micros>,
    /// Until it would pass without waiting, which a vacant turn does not bring nearer.
    full_wait: Micros,
}

impl Pending {
    /// Takes what lives on this node: a place, a reservation or a vacant turn.
    fn begin(claim: &Claim<'_>, now: Micros) -> Self {
        let mut pending =
            Self { ruling: Ruling::PASS, max_wait: 0, mode: None, share: None, vacancy: None, full_wait: 0 };
        let (rule, flight) = (&claim.enforcer.rule, &claim.enforcer.flight);
        match &rule.kind {
            Kind::Deny => pending.ruling = Ruling { standing: Standing::Banned, wait: NEVER, first: false },
            &Kind::Places { count, max_wait } => match flight.take(claim.key, 1, count) {
                Some((share, _)) => pending.share = Some(share),
                None if max_wait > 0 => (pending.ruling.standing, pending.max_wait) = (Standing::Blocked, max_wait),
                None => pending.ruling = Ruling { standing: Standing::Exhausted, wait: HINT, first: false },
            },
            Kind::Budget(budget) => {
                let Some(allowance) = budget.allowance_in(claim.tier) else { return pending };
                pending.max_wait = allowance.max_wait;
                pending.mode = Some(if budget.charging == Charging::OnArrival {
                    pending.vacancy =
                        (allowance.max_wait > 0).then(|| flight.take_turn(claim.key, claim.cost, now)).flatten();
                    pending.vacancy.map_or(Mode::Take { max_wait: allowance.max_wait }, |_| Mode::Prepaid)
                } else {
                    // Reserving comes before asking the store, so that of two requests that race,
                    // the later sees the earlier.
                    let (share, reserved) =
                        (claim.cost > 0).then(|| flight.take(claim.key, claim.cost, u64::MAX)).flatten().unzip();
                    pending.share = share;
                    Mode::Fit { reserved: reserved.unwrap_or(0) }
                });
            }
        }
        pending
    }

    fn charge<'a>(&self, claim: &'a Claim<'_>) -> Option<Charge<'a>> {
        let rule = &claim.enforcer.rule;
        Some(Charge {
            mode: self.mode?,
            gauge: claim.enforcer.gauge(claim.tier)?,
            key: claim.key,
            cost: claim.cost,
            ban_for: rule.budget()?.ban_for.unwrap_or(0),
            dry_run: rule.dry_run,
            common: !rule.key.tells_clients_apart(),
        })
    }

    fn may_hold(&self) -> bool {
        self.max_wait > 0 && matches!(self.mode, Some(Mode::Take { .. } | Mode::Prepaid))
    }

    fn hear(&mut self, ruling: Ruling, now: Micros) {
        self.full_wait = ruling.wait;
        self.ruling = match self.vacancy {
            Some(turn) if ruling.standing == Standing::Pass => {
                Ruling { standing: Standing::Held, wait: turn - now, first: false }
            }
            _ => ruling,
        };
    }

    /// Gives back what [`Self::begin`] took.
    fn undo(self, claim: &Claim<'_>) {
        if let Some(turn) = self.vacancy {
            claim.enforcer.flight.leave_turn(claim.key, turn, claim.cost);
        }
        // A blocked reservation frees nothing. Waking the line for it would wake this very request.
        if let Some(share) = self.share.filter(|_| self.ruling.standing == Standing::Blocked) {
            share.give_back_quietly();
        }
    }
}

impl Limiter {
    /// Decides at `now`, charging every claim or none. It waits for nothing but Redis.
    pub async fn decide(&self, client: Option<Client>, claims: &[Claim<'_>], now: Micros) -> Decision {
        let store = &self.shared.store;
        let ban = client.and_then(|client| store.ban_on(client.address, now));
        let mut pending: SmallVec<[Pending; 2]> = claims.iter().map(|claim| Pending::begin(claim, now)).collect();
        let enforced = |index: &usize| !claims[*index].enforcer.rule.dry_run;
        let all_enforced = || (0..claims.len()).filter(enforced);

        // The seat is taken first, because a request that finds none must not be charged.
        let needs_seat = all_enforced().any(|index| pending[index].may_hold());
        let seat = needs_seat.then(|| self.shared.seat(client)).flatten();
        let stopped = |pending: &Pending| {
            pending.ruling.standing != Standing::Pass || (pending.vacancy.is_some() && seat.is_none())
        };
        let terms = Terms {
            may_pass: ban.is_none() && !all_enforced().any(|index| stopped(&pending[index])),
            may_hold: seat.is_some(),
        };

        let charges: SmallVec<[Charge<'_>; 2]> =
            pending.iter().zip(claims).filter_map(|(pending, claim)| pending.charge(claim)).collect();
        let heard = store.decide(&charges, terms, now).await;
        for (pending, &ruling) in
            pending.iter_mut().filter(|pending| pending.mode.is_some()).zip(heard.iter().flatten())
        {
            pending.hear(ruling, now);
        }
        let rulings: Rulings = pending.iter().map(|pending| pending.ruling).collect();

        let hold = all_enforced().map(|index| rulings[index].wait).max().unwrap_or(0);
        let wait = all_enforced().map(|index| pending[index].full_wait).fold(hold, Micros::max);
        // A refusal before a wait; then the longest refusal, or the wait that ends soonest.
        let severity = |&index: &usize| {
            (rulings[index].standing != Standing::Blocked, rulings[index].wait, Reverse(pending[index].max_wait))
        };
        let obstacle = all_enforced().filter(|&index| !terms.admits(rulings[index].standing)).max_by_key(severity);
        let refused = |cause, at_least: Micros| Refused { cause, wait: (wait < NEVER).then(|| wait.max(at_least)) };
        let verdict = match (ban, obstacle) {
            (Some(span), _) if wait < NEVER => Verdict::Refuse(refused(Cause::Ban, span)),
            (_, Some(index)) if rulings[index].standing == Standing::Blocked => Verdict::Wait {
                line: claims[index].enforcer.flight.line(claims[index].key),
                max_wait: pending[index].max_wait,
                otherwise: refused(Cause::Claim(index), HINT),
            },
            (_, Some(index)) => Verdict::Refuse(refused(Cause::Claim(index), 0)),
            _ if heard.is_err() && charges.iter().any(|charge| !charge.dry_run) => {
                Verdict::Refuse(Refused::UNAVAILABLE)
            }
            _ => {
                let stake =
                    |(pending, claim): (Pending, _)| Stake::new(claim, pending.ruling, pending.share, hold > 0, now);
                let ticket =
                    Ticket::new(pending.into_iter().zip(claims).filter_map(stake).collect(), seat.filter(|_| hold > 0));
                return Decision { verdict: Verdict::Pass { at: now + hold, ticket }, time: now, rulings };
            }
        };
        pending.into_iter().zip(claims).for_each(|(pending, claim)| pending.undo(claim));
        Decision { verdict, time: now, rulings }
    }
}
