//! What a request asks of one rule, and what the rule says.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    outcome::Outcome,
    permit::{Permit, PermitKind},
    response::RETRY_HINT,
    rule::ActiveRule,
};
use crate::{
    algorithm::{MINUTE, SECOND, Span, Timestamp},
    config::{Allowance, Budget, Kind},
    request::{Facts, Identity, Key, KeyError, OnMissingKey, Pausing},
    store::{Charge, CheckResult, CheckStatus, Mode, Undo},
};

/// A `deny` rule has a key only to say whom it denied. It lists clients with no address under this one.
const UNKNOWN_CLIENT: Key = Key(0);

/// What a request asks of one rule: a cost, under a key.
pub struct Claim<'a> {
    pub(super) rule: &'a Arc<ActiveRule>,
    pub key: Key,
    /// The index of the key's tier.
    pub tier: Option<usize>,
    pub cost: u64,
    /// What the rule counts once the request is decided. Nothing, if only other rules refused it.
    pub(super) outcome: Option<Outcome>,
    /// What the rule said when it was last asked.
    pub(super) result: CheckResult,
    /// How long the rule makes the request wait. With a vacant turn, that is less than `result` says.
    pub(super) delay: Span,
    /// What the key is made of, unless only its fingerprint is known.
    identity: Option<Identity<'a>>,
    counting: Counting,
    permit: Option<Permit>,
}

/// Whom a claim counts the request against.
#[derive(Clone, Copy, PartialEq)]
enum Counting {
    ByKey,
    /// The rule has `challenge` and the client a pass, so its key is one that others do not have.
    Apart,
    /// Nobody. The key is the one that such a client would have without its pass, which lifts no ban on that.
    OnlyForBan,
}

/// A request's claims, in the order of the rules. It has several on one rule if it has several keys.
pub type Claims<'a> = SmallVec<[Claim<'a>; 2]>;

/// Why a request has no claim on a rule.
pub enum NoClaim {
    Exempt,
    Unmatched,
    Excepted,
    /// The rule denies only clients without a pass.
    HasPass,
    /// The key is missing, and the rule says to skip, or the request is a preflight.
    Skipped(KeyError),
    /// The request cannot be keyed, and is rejected unless the rule is in a dry run.
    BadKey(KeyError),
}

impl<'a> Claim<'a> {
    /// Adds the request's claim on a rule, for each key that it has.
    pub fn add(claims: &mut Claims<'a>, rule: &'a Arc<ActiveRule>, facts: &'a Facts<'_>) -> Result<(), NoClaim> {
        let config = &rule.config;
        match facts.client {
            Some(client) if client.exempt => return Err(NoClaim::Exempt),
            None if config.matchers().any(|matcher| matcher.addresses.is_some()) => {
                return Err(NoClaim::BadKey(KeyError::NoAddress));
            }
            _ => {}
        }
        if !config.matches(facts) {
            return Err(NoClaim::Unmatched);
        }
        if config.excepts(facts) {
            return Err(NoClaim::Excepted);
        }
        let pass = if config.challenge { facts.pass.zip(facts.client) } else { None };
        if pass.is_some() && config.kind == Kind::Deny {
            return Err(NoClaim::HasPass);
        }
        let identities = match config.key.identify(facts, config.on_missing_key) {
            Ok(identities) => identities,
            Err(error @ KeyError::Missing(_))
                if config.on_missing_key == OnMissingKey::Skip || facts.is_preflight() =>
            {
                return Err(NoClaim::Skipped(error));
            }
            Err(_) if config.kind == Kind::Deny => {
                claims.push(Self::with_key(rule, UNKNOWN_CLIENT, None, facts));
                return Ok(());
            }
            Err(error) => return Err(NoClaim::BadKey(error)),
        };
        let address = facts.client.filter(|client| !client.obscured).map(|client| client.address);
        for identity in identities {
            let tier = config.budget().and_then(|budget| budget.tier_of(&config.key, &identity, address));
            let mut claim = Self::with_key(rule, identity.key(), tier, facts);
            let Some((pass, client)) = pass else {
                claim.identity = Some(identity);
                claims.push(claim);
                continue;
            };
            if config.bans_keys() {
                claims.push(Self { cost: 0, counting: Counting::OnlyForBan, ..claim });
            }
            let key = config.key.key_with_pass(&identity, pass, client);
            claims.push(Self { counting: Counting::Apart, ..Self::with_key(rule, key, tier, facts) });
        }
        Ok(())
    }

    /// The claim of a request whose fingerprint and tier are known already, as from a log.
    pub fn with_key(rule: &'a Arc<ActiveRule>, key: Key, tier: Option<usize>, facts: &Facts<'_>) -> Self {
        let cost = rule.config.budget().map_or(1, |budget| budget.cost_of(&facts.path));
        Self {
            rule,
            key,
            tier,
            cost,
            outcome: None,
            result: CheckResult::PASS,
            delay: Span::ZERO,
            identity: None,
            counting: Counting::ByKey,
            permit: None,
        }
    }

    /// The key as operators see it.
    pub fn label(&self) -> String {
        self.identity.as_ref().map_or_else(|| self.key.to_string(), Identity::label)
    }

    /// False if it only looks for a ban.
    pub fn is_counted(&self) -> bool {
        self.counting != Counting::OnlyForBan
    }

    /// Whether the client would be counted afresh if it had a pass. A ban, even one that starts now, would remain.
    pub(super) fn is_helped_by_pass(&self) -> bool {
        let config = &self.rule.config;
        let bans = config.bans_keys() && self.result.status.is_refusal();
        config.challenge && self.counting == Counting::ByKey && !bans
    }

    /// False if the rule is in a dry run.
    pub(super) fn is_enforced(&self) -> bool {
        !self.rule.config.dry_run
    }

    /// How long the rule lets the request wait.
    pub(super) fn max_wait(&self) -> Span {
        match &self.rule.config.kind {
            Kind::Places { max_wait, .. } => *max_wait,
            Kind::Budget(budget) => budget.allowance_in(self.tier).map_or(Span::ZERO, |allowance| allowance.max_wait),
            Kind::Bandwidth(_) | Kind::Deny => Span::ZERO,
        }
    }

    fn is_charged_on_arrival(&self) -> bool {
        self.rule.config.budget().is_some_and(Budget::is_charged_on_arrival)
    }

    /// Whether the rule can give the request a later turn, and hold it until then.
    pub(super) fn can_be_held(&self) -> bool {
        self.is_charged_on_arrival() && !self.max_wait().is_zero() && self.is_counted()
    }

    /// Whether the rule sets a pace by holding requests, and its bucket still has tokens from during a pause.
    /// One with a long period is a quota, and no pace.
    fn forbids_burst(&self, pausing: Pausing) -> bool {
        let Pausing::Ended(ago) = pausing else { return false };
        let allowance = self.rule.config.budget().and_then(|budget| budget.allowance_in(self.tier));
        // Clients that were told to come back at the end do so up to a second late, since `Retry-After` is rounded up.
        let applies =
            |allowance: &Allowance| allowance.rate.period <= MINUTE && ago <= allowance.meter.period() + SECOND;
        self.can_be_held() && allowance.is_some_and(applies)
    }

    /// Whether the rule will hold the request, by what this node knows before the store is asked.
    pub(super) fn expects_hold(&self, now: Timestamp) -> bool {
        let lacks_tokens =
            || self.rule.balance(self.key, self.tier, now).is_some_and(|left| left.remaining < self.cost);
        self.can_be_held() && (self.vacant_turn().is_some() || lacks_tokens())
    }

    /// Whether many clients have its key.
    pub(super) fn is_shared(&self) -> bool {
        self.counting != Counting::Apart && !self.rule.config.key.tells_clients_apart()
    }

    /// Whether a held request takes this place or reservation only after its hold, so that it blocks nobody meanwhile.
    ///
    /// A client's own are not put off behind a turn that all share. Requests that its own rule then
    /// refused would have used up the others' turns.
    pub(super) fn can_wait_for_hold(&self, has_shared_turn: bool) -> bool {
        self.is_shared() || !has_shared_turn
    }

    /// Whether it asked for a place, and got none.
    pub(super) fn lacks_place(&self) -> bool {
        matches!(self.rule.config.kind, Kind::Places { .. }) && self.permit.is_none()
    }

    /// The turn that it took over from a client that left.
    pub(super) fn vacant_turn(&self) -> Option<Timestamp> {
        match self.permit.as_ref()?.kind {
            PermitKind::Turn(at) => Some(at),
            _ => None,
        }
    }

    /// The first step of a decision: takes a place, a reservation or a vacant turn on this node.
    pub(super) fn take_permit(&mut self, now: Timestamp) {
        let in_flight = &self.rule.in_flight;
        self.result = CheckResult::PASS;
        self.delay = Span::ZERO;
        match self.rule.config.kind {
            Kind::Deny => self.result.status = CheckStatus::Denied,
            Kind::Places { count, max_wait } => match in_flight.try_add(self.key, 1, count) {
                Some(_) => self.permit = Some(self.permit_of(PermitKind::Place)),
                None if max_wait.is_zero() => {
                    self.set_result(CheckResult::new(CheckStatus::Exhausted, RETRY_HINT), now)
                }
                None => self.result.status = CheckStatus::Blocked,
            },
            Kind::Bandwidth(_) => self.permit = Some(self.permit_of(PermitKind::Spent)),
            Kind::Budget(_) if !self.is_counted() => {}
            Kind::Budget(_) if !self.is_charged_on_arrival() => self.permit = Some(self.reserve()),
            Kind::Budget(_) => {
                if self.can_be_held()
                    && let Some(at) = in_flight.take_turn(self.key, self.cost, now)
                {
                    self.permit = Some(self.permit_of(PermitKind::Turn(at)));
                }
            }
        }
    }

    /// Reserving comes before asking the store, so that of two requests that race, the later sees
    /// the earlier.
    fn reserve(&self) -> Permit {
        if self.has_charge()
            && self.cost > 0
            && let Some(before) = self.rule.in_flight.try_add(self.key, self.cost, u64::MAX)
        {
            return self.permit_of(PermitKind::Reservation { amount: self.cost, before });
        }
        // There is nothing to set aside for `app_time` or an unlimited tier, but the answer is still followed.
        self.permit_of(PermitKind::Reservation { amount: 0, before: 0 })
    }

    fn permit_of(&self, kind: PermitKind) -> Permit {
        Permit { rule: self.rule.clone(), key: self.key, tier: self.tier, cost: self.cost, kind }
    }

    /// Whether the rule has counts in the store for this key.
    pub(super) fn has_charge(&self) -> bool {
        self.rule.handle(self.tier).is_some()
    }

    /// The second step: what the store is to be asked, if anything.
    pub(super) fn charge(&self, pausing: Pausing) -> Option<Charge<'a>> {
        let config = &self.rule.config;
        let mode = match self.permit.as_ref().map(|permit| permit.kind) {
            Some(PermitKind::Reservation { before, .. }) => Mode::Fit { reserved: before },
            Some(PermitKind::Turn(_)) => Mode::Prepaid,
            _ if !self.is_counted() => Mode::Prepaid,
            _ if self.forbids_burst(pausing) => Mode::TakeAll { max_wait: self.max_wait() },
            _ => Mode::Take { max_wait: self.max_wait() },
        };
        // A request that reserves nothing is still charged what its answer states, so it needs one token left.
        let needs_a_token = self.cost == 0 && self.is_counted() && config.cost_source().is_some();
        Some(Charge {
            handle: self.rule.handle(self.tier)?,
            key: self.key,
            cost: if needs_a_token { 1 } else { self.cost },
            mode,
            ban_for: config.budget()?.ban_for,
            dry_run: config.dry_run,
            shared_key: self.is_shared(),
        })
    }

    /// What gives back the charges of a request that passes after its client has left.
    pub(super) fn undo(claims: &[Self], now: Timestamp) -> Undo {
        let permit =
            |claim: &Self| (claim.permit.is_none() && claim.is_counted()).then(|| claim.permit_of(PermitKind::Spent));
        let permits: Vec<_> = claims.iter().filter(|claim| claim.has_charge()).map(permit).collect();
        Box::new(move |results| {
            for (permit, result) in permits.into_iter().zip(results) {
                let Some(mut permit) = permit else { continue };
                permit.kind = match result.status {
                    CheckStatus::Held if !permit.rule.config.dry_run => PermitKind::Turn(now + result.wait),
                    CheckStatus::Held | CheckStatus::Pass => PermitKind::Tokens(now),
                    _ => PermitKind::Spent,
                };
            }
        })
    }

    /// The third step: takes the store's result.
    pub(super) fn set_result(&mut self, result: CheckResult, now: Timestamp) {
        if !self.is_counted() && result.status == CheckStatus::Pass {
            return;
        }
        self.result = result;
        self.delay = result.wait;
        if result.status == CheckStatus::Pass
            && let Some(turn) = self.vacant_turn()
        {
            self.result.status = CheckStatus::Held;
            self.delay = turn - now;
        }
    }

    /// The last step for a request that passes: the permit for its ticket.
    ///
    /// `None` where nothing is left to do, so that most tickets are empty and cost nothing.
    /// `is_refundable` is whether the request may yet end without being sent, and is then not to be charged.
    pub(super) fn grant(&mut self, is_refundable: bool, now: Timestamp) -> Option<Permit> {
        // A dry run's refusal would not have reached the app, so it has nothing to keep or to settle.
        if self.result.status.is_refusal() {
            self.give_back(now);
            return None;
        }
        if !self.is_charged_on_arrival() || !self.is_counted() {
            return self.permit.take();
        }
        let kind = if self.result.status == CheckStatus::Held && self.is_enforced() {
            PermitKind::Turn(now + self.delay)
        } else if is_refundable {
            PermitKind::Tokens(now)
        } else {
            PermitKind::Spent
        };
        if let Some(mut permit) = self.permit.take() {
            permit.kind = kind;
            return Some(permit);
        }
        let reads_answer = |budget: &Budget| budget.quota_headers || budget.cost_source().is_some();
        (kind != PermitKind::Spent || self.rule.config.budget().is_some_and(reads_answer)).then(|| self.permit_of(kind))
    }

    /// The last step for a request that does not pass.
    pub(super) fn give_back(&mut self, now: Timestamp) {
        let Some(permit) = self.permit.take() else { return };
        if self.result.status == CheckStatus::Blocked {
            // A blocked reservation frees nothing. Waking the queue for it would wake this very request.
            permit.give_back_quietly(now);
        } else {
            permit.give_back_at(now);
        }
    }
}
