//! The simulation: requests arrive, wait, are answered and end, in order of time.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    sync::Arc,
};

use futures_util::FutureExt;
use http::HeaderMap;

use super::{
    Inputs, Summary,
    logged::LoggedRequest,
    needs::Needs,
    summary::{RuleTally, Tally},
};
use crate::{
    algorithm::Timestamp,
    config::Policy,
    limiter::{ActiveRule, Attempt, Claim, Claims, Limiter, NoClaim, Reply, Stage, Ticket, Verdict, WaitQueue, Waiter},
    request::Facts,
};

/// Requests between sweeps of the limiter's tables.
const SWEEP_EVERY: u64 = 200_000;

/// Runs every logged request through the rules. It touches no state file and no Redis.
pub fn replay(policy: Policy, mut inputs: Inputs) -> io::Result<Summary> {
    let needs: Vec<_> = policy.rules.iter().map(|rule| Needs::of(rule, &policy.router)).collect();
    let mut run = Run {
        limiter: Limiter::detached(policy),
        tally: Tally::new(&needs),
        needs,
        now: Timestamp::EPOCH,
        events: BTreeMap::new(),
        serial: 0,
        queues: Vec::new(),
    };
    let mut count = 0_u64;
    while let Some(line) = inputs.next()? {
        run.advance(line.time);
        run.arrive(line);
        count += 1;
        if count.is_multiple_of(SWEEP_EVERY) {
            run.limiter.sweep(1, run.now);
        }
    }
    run.advance(Timestamp::MAX);
    Ok(run.tally.summarise(&run.limiter, inputs.counts()))
}

struct Run {
    limiter: Limiter,
    /// For each rule.
    needs: Vec<Needs>,
    tally: Tally,
    /// It never goes back, even for a line that is very late.
    now: Timestamp,
    /// What is yet to happen, by time and then in order of planning.
    events: BTreeMap<(Timestamp, u64), Event>,
    serial: u64,
    /// As in the proxy, only the first request of each queue is decided again.
    queues: Vec<(Arc<WaitQueue>, VecDeque<Blocked>)>,
}

/// A request that waits for a place, or for other requests' answers.
struct Blocked {
    line: LoggedRequest,
    /// What it was granted before its hold, if it has had one.
    ticket: Option<Ticket>,
    waiter: Box<Waiter>,
}

/// What a request that is not rejected does next.
enum Next {
    Send(Ticket),
    Wait(Box<Waiter>),
}

enum Event {
    /// A held request is due, and still needs places or reservations.
    HoldEnd(Ticket, Box<LoggedRequest>),
    Reply(Ticket, Box<LoggedRequest>),
    /// The app has given all of the body.
    BodyEnd(Ticket, Box<LoggedRequest>),
    /// The response has ended, or the client has left.
    End(Ticket),
    /// A blocked request's time is up.
    Deadline,
}

impl Run {
    fn plan(&mut self, time: Timestamp, event: Event) {
        self.serial += 1;
        self.events.insert((time, self.serial), event);
    }

    fn arrive(&mut self, line: LoggedRequest) {
        self.tally.note_line(&line, &self.limiter);
        self.begin_stage(line, None);
    }

    fn begin_stage(&mut self, line: LoggedRequest, ticket: Option<Ticket>) {
        // Penstock logs the time of its last decision, so a request that it refused has done its waiting.
        let attempt = if line.was_refused { Attempt::Only } else { Attempt::First };
        if let Some(blocked) = self.decide(line, ticket, attempt) {
            self.plan(blocked.waiter.deadline, Event::Deadline);
            self.enqueue(blocked);
        }
    }

    fn enqueue(&mut self, blocked: Blocked) {
        match self.queues.iter_mut().find(|(queue, _)| Arc::ptr_eq(queue, &blocked.waiter.queue)) {
            Some((_, requests)) => requests.push_back(blocked),
            None => self.queues.push((blocked.waiter.queue.clone(), [blocked].into())),
        }
    }

    fn advance(&mut self, to: Timestamp) {
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= to) {
            let ((time, _), event) = next.remove_entry();
            self.now = self.now.max(time);
            match event {
                Event::HoldEnd(mut ticket, line) => {
                    ticket.on_hold_end();
                    self.begin_stage(*line, Some(ticket));
                }
                Event::Reply(mut ticket, line) => {
                    let headers = self.stated_costs(&line);
                    let reply = match (line.unsent, line.unanswered) {
                        (true, _) => Reply::Unsent,
                        (_, true) if line.status.is_server_error() => Reply::Failed(line.status),
                        (_, true) => Reply::Unanswered,
                        _ => Reply::Answered(line.status, &headers),
                    };
                    drop(ticket.on_reply(reply, time));
                    if ticket.needs_body() {
                        self.plan(time + line.working, Event::BodyEnd(ticket, line));
                    } else {
                        self.plan(time + line.working + line.sending, Event::End(ticket));
                    }
                }
                Event::BodyEnd(mut ticket, line) => {
                    ticket.on_logged_body_end(|rule| line.claims_on(rule).next()?.stated.as_ref()?.parse().ok(), time);
                    self.plan(time + line.sending, Event::End(ticket));
                }
                Event::End(mut ticket) => ticket.on_end_at(time),
                Event::Deadline => {}
            }
            self.move_queues();
        }
        self.now = self.now.max(to);
    }

    /// Decides the first of each queue again, and the next, until one is still blocked there.
    fn move_queues(&mut self) {
        let mut blocked_elsewhere = Vec::new();
        for (queue, mut requests) in std::mem::take(&mut self.queues) {
            while let Some(first) = requests.pop_front() {
                let Some(blocked) = self.decide(first.line, first.ticket, Attempt::Retry(first.waiter)) else {
                    continue;
                };
                if Arc::ptr_eq(&blocked.waiter.queue, &queue) {
                    requests.push_front(blocked);
                    self.queues.push((queue, requests));
                    break;
                }
                blocked_elsewhere.push(blocked);
            }
        }
        for blocked in blocked_elsewhere {
            self.enqueue(blocked);
        }
    }

    /// The headers in which the app stated costs, as Penstock's own log has them.
    fn stated_costs(&self, line: &LoggedRequest) -> HeaderMap {
        let stated = self.limiter.rules().iter().filter_map(|rule| {
            let name = rule.config.cost_header()?;
            Some((name.clone(), line.claims_on(&rule.config).next()?.stated.as_ref()?.parse().ok()?))
        });
        stated.collect()
    }

    /// Gives the request back if it has to wait.
    fn decide(&mut self, line: LoggedRequest, ticket: Option<Ticket>, attempt: Attempt) -> Option<Blocked> {
        let stage = ticket.as_ref().map_or(Stage::Arrival, Stage::AfterHold);
        match (self.ask_limiter(&line, stage, attempt), ticket) {
            (Some(Next::Wait(waiter)), ticket) => return Some(Blocked { line, ticket, waiter }),
            (Some(Next::Send(ticket)), None) => self.send(ticket, line),
            (Some(Next::Send(rest)), Some(mut ticket)) => {
                ticket.complete(rest);
                self.send(ticket, line);
            }
            (None, Some(mut ticket)) => ticket.on_end_at(self.now),
            (None, None) => {}
        }
        None
    }

    /// Tallies all but a wait. `None` if the request goes no further.
    fn ask_limiter(&mut self, line: &LoggedRequest, stage: Stage<'_>, attempt: Attempt) -> Option<Next> {
        if !line.reached_the_rules {
            return None;
        }
        let Self { limiter, needs, tally, now, .. } = self;
        let client = limiter.identify(line.peer, &line.headers);
        let facts = limiter.facts(&line.method, &line.uri, &line.headers, Some(client)).ok()?;
        // Without its host, the request may well have had a route.
        if facts.route.is_err() && !facts.host.is_empty() {
            return None;
        }

        let is_retry = matches!(stage, Stage::AfterHold(_)) || matches!(attempt, Attempt::Retry(_));
        let admission = limiter.admission(
            &facts,
            stage,
            || *now,
            |claims, rule| {
                add_claims(claims, rule, &needs[rule.index], line, &facts, &mut tally.rules[rule.index], is_retry)
            },
        );
        let mut admission = match admission {
            Ok(admission) => admission,
            Err(rejection) => {
                tally.note_bad_key(&facts, client, rejection.rule()?.index, *now);
                return None;
            }
        };
        // A detached limiter has nothing to wait for.
        let next = match admission.decide(attempt).now_or_never()? {
            Verdict::Wait(waiter) => return Some(Next::Wait(waiter)),
            Verdict::Pass(ticket) => Some(Next::Send(ticket)),
            Verdict::Reject(_) => None,
        };
        tally.note_decision(&facts, client, stage, &admission.decision(), limiter);
        next
    }

    /// Plans the rest of a request that has passed.
    fn send(&mut self, mut ticket: Ticket, line: LoggedRequest) {
        let send_at = ticket.send_at();
        match line.left_after.map(|stay| line.time + stay) {
            Some(left) if left < send_at => self.plan(left, Event::End(ticket)),
            _ if !ticket.is_complete() => self.plan(send_at, Event::HoldEnd(ticket, line.into())),
            _ if ticket.is_empty() => {}
            _ => {
                ticket.on_send(send_at);
                self.plan(send_at + line.duration.unwrap_or_default(), Event::Reply(ticket, line.into()));
            }
        }
    }
}

/// Adds a line's claims on a rule. What the line does not show comes from the claims that Penstock logged.
fn add_claims<'a>(
    claims: &mut Claims<'a>,
    rule: &'a Arc<ActiveRule>,
    needs: &Needs,
    line: &LoggedRequest,
    facts: &'a Facts<'_>,
    tally: &mut RuleTally,
    is_retry: bool,
) -> Result<(), NoClaim> {
    if tally.never_shown.is_some() && needs.is_shown_by(line) {
        tally.never_shown = None;
    }
    let Some((why, tells_match)) = needs.lacking(line) else { return Claim::add(claims, rule, facts) };
    let config = &rule.config;
    let mut logged = line.claims_on(config).filter_map(|logged| Some((logged, logged.key.parse().ok()?))).peekable();
    tally.has_logged_claims |= logged.peek().is_some();
    if tells_match && (!config.matches(facts) || config.excepts(facts)) {
        return Err(NoClaim::Unmatched);
    }
    if logged.peek().is_none() && !is_retry {
        tally.note_undecided(why, line.claims.is_some());
    }
    for (logged, key) in logged {
        let tier = config
            .budget()
            .and_then(|budget| budget.tiers.iter().position(|tier| Some(&tier.name) == logged.tier.as_ref()));
        claims.push(Claim::with_key(rule, key, tier, facts));
    }
    Ok(())
}
