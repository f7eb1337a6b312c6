//! Access logs through the real limiter, on the logs' own clock.

mod combined;
mod inputs;
mod json;
mod line;
mod needs;
mod summary;
mod survey;

use std::{
    collections::{BTreeMap, VecDeque},
    io,
};

use futures_util::FutureExt;
use http::HeaderMap;

pub use inputs::{Inputs, open_log};
pub use line::LineReader;
pub use summary::Summary;
pub use survey::{Advice, survey};

use self::{line::Line, needs::Needs, summary::Tally};
use crate::{
    algorithm::Micros,
    config::{Charging, Config, Route},
    limiter::{Application, Claim, Claims, Limiter, Reply, Ticket, Verdict},
    request::{View, choose_route},
};

/// Requests between sweeps of the limiter's tables.
const SWEEP_EVERY: u64 = 200_000;

/// Runs every logged request through `config`'s rules. It touches no state file and no Redis.
pub fn replay(config: Config, mut inputs: Inputs) -> io::Result<Summary> {
    let needs = config.policy.rules.iter().map(|rule| Needs::of(rule, &config.routes)).collect();
    let limiter = Limiter::detached(config.policy);
    let mut run = Run {
        tally: Tally::new(&limiter),
        limiter,
        routes: config.routes,
        needs,
        now: 0,
        events: BTreeMap::new(),
        waiting: VecDeque::new(),
        serial: 0,
    };
    let mut count = 0_u64;
    while let Some(line) = inputs.next()? {
        run.advance(line.time);
        run.tally.note_line(&line, &run.limiter);
        run.decide(line, run.now);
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
    /// What is yet to happen to requests that passed, by time and then in order of planning.
    events: BTreeMap<(Micros, u64), Event>,
    serial: u64,
    /// Requests that wait for a place or for answers, and since when.
    waiting: VecDeque<(Line, Micros)>,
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

    fn advance(&mut self, to: Micros) {
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= to) {
            let ((time, _), event) = next.remove_entry();
            self.now = self.now.max(time);
            match event {
                Event::Answer(mut ticket, line) => {
                    let headers = self.stated_costs(&line);
                    drop(ticket.settle(
                        if line.unanswered { Reply::Unanswered } else { Reply::Answered(line.status, &headers) },
                        time,
                    ));
                    self.plan(time + line.sending, Event::End(ticket));
                }
                Event::End(ticket) => drop(ticket),
                Event::Deadline => {}
            }
            for (line, since) in std::mem::take(&mut self.waiting) {
                self.decide(line, since);
            }
        }
        self.now = self.now.max(to);
    }

    /// The headers in which the app stated costs, as Penstock's own log has them.
    fn stated_costs(&self, line: &Line) -> HeaderMap {
        let stated = self.limiter.rules.iter().filter_map(|enforcer| {
            let Charging::OnAnswer { header: Some(name), .. } = &enforcer.rule.budget()?.charging else {
                return None;
            };
            Some((name.clone(), line.claim(&enforcer.rule.name)?.stated.as_ref()?.parse().ok()?))
        });
        stated.collect()
    }

    fn decide(&mut self, line: Line, since: Micros) {
        let (limiter, now) = (&self.limiter, self.now);
        let client = limiter.client.identify(line.peer, &line.headers);
        let Some(mut view) =
            View::new(&line.method, &line.uri, &line.headers, Some(client)).ok().filter(|_| line.reached_the_rules)
        else {
            return;
        };
        view.route = choose_route(&self.routes, &view).map_or("", |route| &self.routes[route].name);

        let (mut claims, mut rules) = (Claims::new(), Vec::new());
        for (index, (enforcer, needs)) in limiter.rules.iter().zip(&self.needs).enumerate() {
            let claim = match (needs.lacking(&line), line.claim(&enforcer.rule.name)) {
                (None, _) => {
                    if let Application::Applies(claim) = enforcer.apply(&view) {
                        Some(claim)
                    } else {
                        None
                    }
                }
                // Penstock's own log has the fingerprint of what it does not show.
                (Some(_), Some(logged)) => logged.key.parse().ok().map(|key| {
                    self.tally.rules[index].has_logged_claims = true;
                    let tier = enforcer.rule.budget().and_then(|budget| {
                        budget.tiers.iter().position(|tier| Some(&tier.name) == logged.tier.as_ref())
                    });
                    Claim { enforcer, key, tier, cost: logged.cost, identity: None }
                }),
                (Some(why), None) => {
                    if since == now {
                        self.tally.rules[index].note_undecided(why, line.claims.is_some());
                    }
                    None
                }
            };
            rules.extend(claim.is_some().then_some(index));
            claims.extend(claim);
        }

        let Some(mut decision) = limiter.decide(Some(client), &claims, now).now_or_never() else {
            return;
        };
        if let Verdict::Wait { max_wait, otherwise, .. } = decision.verdict {
            // Penstock logs the time of its last decision, after any waiting.
            if now < since + max_wait && !line.was_refused {
                drop(claims);
                drop(view);
                if since == now {
                    self.plan(since + max_wait, Event::Deadline);
                }
                return self.waiting.push_back((line, since));
            }
            decision.verdict = Verdict::Refuse(otherwise);
        }
        self.tally.note_decision(&view, rules.into_iter().zip(&claims), &decision, since < now, limiter);
        drop(claims);
        drop(view);
        let Verdict::Pass { at, mut ticket } = decision.verdict else { return };
        match line.left_after {
            Some(stay) if line.time + stay < at => self.plan(line.time + stay, Event::End(ticket)),
            _ => {
                ticket.depart(at);
                if !ticket.is_empty() {
                    self.plan(at + line.duration.unwrap_or(0), Event::Answer(ticket, line.into()));
                }
            }
        }
    }
}
