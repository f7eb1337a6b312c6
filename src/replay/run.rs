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
    line::Line,
    needs::Needs,
    summary::{RuleTally, Tally},
};
use crate::{
    algorithm::Micros,
    config::{Charging, Config, Route},
    limiter::{self, Application, Claim, Claims, Enforcer, Limiter, Reply, Seat, Ticket, Verdict},
    request::{View, choose_route},
};

/// Requests between sweeps of the limiter's tables.
const SWEEP_EVERY: u64 = 200_000;

/// Runs every logged request through `config`'s rules. It touches no state file and no Redis.
pub fn replay(config: Config, mut inputs: Inputs) -> io::Result<Summary> {
    let needs: Vec<_> = config.policy.rules.iter().map(|rule| Needs::of(rule, &config.routes)).collect();
    let (limiter, tally) = (Limiter::detached(config.policy), Tally::new(&needs));
    let mut run = Run {
        limiter,
        routes: config.routes,
        needs,
        tally,
        now: 0,
        events: BTreeMap::new(),
        serial: 0,
        queues: Vec::new(),
    };
    let mut count = 0_u64;
    while let Some(line) = inputs.next()? {
        run.advance(line.time);
        run.tally.note_line(&line, &run.limiter);
        let waits = run.decide(Request { line, arrived: run.now, seat: None });
        waits.into_iter().for_each(|(queue, request)| run.enqueue(queue, request));
        count += 1;
        if count.is_multiple_of(SWEEP_EVERY) {
            run.limiter.sweep(1, run.now);
        }
    }
    run.advance(Micros::MAX);
    Ok(run.tally.summarise(&run.limiter, inputs.counts()))
}

struct Run {
    limiter: Limiter,
    routes: Vec<Route>,
    /// For each rule.
    needs: Vec<Needs>,
    tally: Tally,
    /// It never goes back, even for a line that is very late.
    now: Micros,
    /// What is yet to happen, by time and then in order of planning.
    events: BTreeMap<(Micros, u64), Event>,
    serial: u64,
    /// Requests that wait for a place or for answers. As in the proxy, only the first of each asks again.
    queues: Vec<(Queue, VecDeque<Request>)>,
}

type Queue = Arc<limiter::Line>;

struct Request {
    line: Line,
    arrived: Micros,
    /// Present once it has had to wait.
    seat: Option<Seat>,
}

enum Event {
    Answer(Ticket, Box<Line>),
    /// The response has ended, or the client has left.
    End(Ticket),
    /// A waiting request's time is up.
    Deadline,
}

impl Run {
    fn plan(&mut self, time: Micros, event: Event) {
        self.serial += 1;
        self.events.insert((time, self.serial), event);
    }

    fn enqueue(&mut self, queue: Queue, request: Request) {
        match self.queues.iter_mut().find(|(other, _)| Arc::ptr_eq(other, &queue)) {
            Some((_, requests)) => requests.push_back(request),
            None => self.queues.push((queue, [request].into())),
        }
    }

    fn advance(&mut self, to: Micros) {
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= to) {
            let ((time, _), event) = next.remove_entry();
            self.now = self.now.max(time);
            match event {
                Event::Answer(mut ticket, line) => {
                    let headers = self.stated_costs(&line);
                    let reply = match (line.unsent, line.unanswered) {
                        (true, _) => Reply::Unsent,
                        (_, true) => Reply::Unanswered,
                        _ => Reply::Answered(line.status, &headers),
                    };
                    drop(ticket.settle(reply, time));
                    self.plan(time + line.sending, Event::End(ticket));
                }
                Event::End(mut ticket) => ticket.abandon(time),
                Event::Deadline => {}
            }
            self.move_queues();
        }
        self.now = self.now.max(to);
    }

    fn move_queues(&mut self) {
        let mut moved = Vec::new();
        for (queue, mut requests) in std::mem::take(&mut self.queues) {
            while let Some(first) = requests.pop_front() {
                match self.decide(first) {
                    Some((same, first)) if Arc::ptr_eq(&same, &queue) => {
                        requests.push_front(first);
                        self.queues.push((queue, requests));
                        break;
                    }
                    elsewhere => moved.extend(elsewhere),
                }
            }
        }
        moved.into_iter().for_each(|(queue, request)| self.enqueue(queue, request));
    }

    /// The headers in which the app stated costs, as Penstock's own log has them.
    fn stated_costs(&self, line: &Line) -> HeaderMap {
        let stated = self.limiter.rules.iter().filter_map(|enforcer| {
            let Charging::OnAnswer { header: Some(name), .. } = &enforcer.rule.budget()?.charging else { return None };
            Some((name.clone(), line.claim(&enforcer.rule)?.stated.as_ref()?.parse().ok()?))
        });
        stated.collect()
    }

    /// Gives the request back, with its queue, if it has to wait.
    fn decide(&mut self, mut request: Request) -> Option<(Queue, Request)> {
        let waited = request.seat.is_some();
        match self.verdict(&mut request)? {
            Verdict::Wait { line: queue, max_wait, .. } => {
                if !waited {
                    self.plan(request.arrived + max_wait, Event::Deadline);
                }
                return Some((queue, request));
            }
            Verdict::Pass { at, mut ticket } => match request.line.left_after.map(|stay| request.line.time + stay) {
                Some(left) if left < at => self.plan(left, Event::End(ticket)),
                _ if ticket.is_empty() => {}
                _ => {
                    ticket.depart(at);
                    self.plan(at + request.line.duration.unwrap_or(0), Event::Answer(ticket, request.line.into()));
                }
            },
            Verdict::Refuse(_) => {}
        }
        None
    }

    /// Asks the limiter, and tallies all but a wait. `None` if the request never gets that far.
    fn verdict(&mut self, request: &mut Request) -> Option<Verdict> {
        let (limiter, now, line, waited) = (&self.limiter, self.now, &request.line, request.seat.is_some());
        let client = limiter.client.identify(line.peer, &line.headers);
        let mut view =
            View::new(&line.method, &line.uri, &line.headers, Some(client)).ok().filter(|_| line.reached_the_rules)?;
        match choose_route(&self.routes, &view) {
            Ok(route) => view.route = &self.routes[route].name,
            // Without its host, the request may well have had a route.
            Err(_) if view.host().is_empty() => view.route = "",
            Err(_) => return None,
        }

        let (mut claims, mut rules) = (Claims::new(), smallvec::SmallVec::<[usize; 4]>::new());
        for (index, (enforcer, needs)) in limiter.rules.iter().zip(&self.needs).enumerate() {
            match apply(enforcer, needs, line, &view, &mut self.tally.rules[index], waited) {
                Application::Applies(claim) => {
                    rules.push(index);
                    claims.push(claim);
                }
                Application::Faulty(_) if !enforcer.rule.dry_run => {
                    self.tally.note_bad_key(&view, client, index, now);
                    return None;
                }
                _ => {}
            }
        }

        let mut decision = limiter.decide(Some(client), &claims, now).now_or_never()?;
        if let Verdict::Wait { max_wait, otherwise, .. } = decision.verdict {
            request.seat = request.seat.take().or_else(|| limiter.shared.seat(Some(client)));
            // Penstock logs the time of its last decision, after any waiting.
            if request.seat.is_some() && now < request.arrived + max_wait && !line.was_refused {
                return Some(decision.verdict);
            }
            decision.verdict = Verdict::Refuse(otherwise);
        }
        self.tally.note_decision(&view, rules.into_iter().zip(&claims), &decision, waited, limiter);
        Some(decision.verdict)
    }
}

/// How a rule bears on a line. What the line does not show comes from the claim that Penstock logged.
fn apply<'a>(
    enforcer: &'a Arc<Enforcer>,
    needs: &Needs,
    line: &Line,
    view: &'a View<'_>,
    tally: &mut RuleTally,
    again: bool,
) -> Application<'a> {
    let rule = &enforcer.rule;
    tally.never_shown.take_if(|_| needs.is_shown_by(line));
    let Some((why, tells_match)) = needs.lacking(line) else { return enforcer.apply(view) };
    let logged = line.claim(rule).and_then(|logged| Some((logged, logged.key.parse().ok()?)));
    tally.has_logged_claims |= logged.is_some();
    if tells_match && (!rule.matches(view) || rule.excepts(view)) {
        return Application::Unmatched;
    }
    let Some((logged, key)) = logged else {
        if !again {
            tally.note_undecided(why, line.claims.is_some());
        }
        return Application::Unmatched;
    };
    let tier =
        rule.budget().and_then(|budget| budget.tiers.iter().position(|tier| Some(&tier.name) == logged.tier.as_ref()));
    let cost = rule.budget().map_or(1, |budget| budget.cost_of(&view.path));
    Application::Applies(Claim { enforcer, key, tier, cost, identity: None })
}
