//! Collecting a request's log line as its exchange goes on.

use std::{cell::RefCell, rc::Rc};

use http::{HeaderName, StatusCode, header, request::Parts};

use super::{
    line::{AccessLine, Forwarding},
    log::AccessLog,
};
use crate::{
    algorithm::Timestamp,
    limiter::{Decision, Outcome, Reply, RuleDecision, Ticket},
    log::{CLIENT_LEFT, LoggedClaim},
    request::{Client, method_overrides},
    store::Clock,
};

/// A request's entry in the access log, written when the last clone is dropped. The default is for
/// a proxy with no access log, and notes nothing.
#[derive(Clone, Default)]
pub struct AccessEntry(Option<Rc<RefCell<OpenEntry>>>);

struct OpenEntry {
    log: Rc<AccessLog>,
    clock: Clock,
    line: AccessLine,
    /// The index of each claim whose rule has a `cost_header`, and that header.
    cost_headers: Vec<(usize, HeaderName)>,
}

impl AccessEntry {
    pub fn begin(log: Rc<AccessLog>, clock: Clock, head: &Parts, client: Client) -> Self {
        let arrived = clock.now();
        let line = AccessLine {
            arrived,
            decided: arrived,
            client: client.address,
            method: head.method.clone(),
            uri: head.uri.clone(),
            version: head.version,
            host: head.headers.get(header::HOST).cloned(),
            referer: head.headers.get(header::REFERER).cloned(),
            user_agent: head.headers.get(header::USER_AGENT).cloned(),
            outcome: Outcome::Undecided,
            rule: None,
            forwarding: None,
            status: CLIENT_LEFT,
            bytes: 0,
            method_override: if log.is_json { method_overrides(&head.headers).next().cloned() } else { None },
            route: None,
            claims: Vec::new(),
            app_time: None,
        };
        Self(Some(Rc::new(RefCell::new(OpenEntry { log, clock, line, cost_headers: Vec::new() }))))
    }

    pub fn on_decision(&self, route: &str, decision: &Decision<'_, '_>) {
        let Some(entry) = &self.0 else { return };
        let OpenEntry { log, line, cost_headers, .. } = &mut *entry.borrow_mut();
        let is_first = line.outcome == Outcome::Undecided;
        if is_first {
            line.decided = decision.time;
        }
        // After a hold, only an outcome that is worse is news.
        if is_first || decision.outcome > Outcome::Held {
            line.outcome = decision.outcome;
            line.rule = decision.rule.map(String::from);
        }
        if log.is_json {
            line.route = Some(route.into());
            for claim in decision.keys() {
                let index = line.claims.len();
                line.claims.push(logged_claim(&claim));
                if let Some(name) = claim.rule.cost_header() {
                    cost_headers.push((index, name.clone()));
                }
            }
        }
    }

    /// It has given back what it was granted, and is to be decided again.
    pub fn on_withdrawn(&self) {
        if let Some(entry) = &self.0 {
            let OpenEntry { line, cost_headers, .. } = &mut *entry.borrow_mut();
            line.outcome = Outcome::Undecided;
            line.rule = None;
            line.claims.clear();
            cost_headers.clear();
        }
    }

    /// It has passed the rules, and met a pause as it was about to be sent.
    pub fn on_paused(&self) {
        self.on_withdrawn();
        if let Some(entry) = &self.0 {
            entry.borrow_mut().line.outcome = Outcome::Paused;
        }
    }

    /// It has passed the rules, and found no place in its upstream's queue.
    pub fn on_turned_away(&self, is_challenged: bool) {
        if let Some(entry) = &self.0 {
            let line = &mut entry.borrow_mut().line;
            line.outcome = if is_challenged { Outcome::Challenged } else { Outcome::Shed };
            line.rule = None;
        }
    }

    pub fn on_reply(&self, reply: Reply<'_>, sent: Timestamp, replied: Timestamp) {
        let Some(entry) = &self.0 else { return };
        let OpenEntry { line, cost_headers, .. } = &mut *entry.borrow_mut();
        match reply {
            Reply::Unsent => {}
            Reply::Unanswered => line.forwarding = Some(Forwarding { sent, replied, unanswered: true }),
            Reply::Failed(status) => {
                line.forwarding = Some(Forwarding { sent, replied, unanswered: true });
                line.status = status.as_u16();
            }
            Reply::Answered(status, headers) => {
                line.forwarding = Some(Forwarding { sent, replied, unanswered: false });
                line.status = status.as_u16();
                for (index, name) in cost_headers {
                    let stated = headers.get(&*name).and_then(|value| value.to_str().ok());
                    line.claims[*index].stated = stated.map(String::from);
                }
            }
        }
    }

    /// The client is being sent a response with this status.
    pub fn on_response(&self, status: StatusCode) {
        if let Some(entry) = &self.0 {
            entry.borrow_mut().line.status = status.as_u16();
        }
    }

    pub fn add_body_bytes(&self, bytes: usize) {
        if let Some(entry) = &self.0 {
            entry.borrow_mut().line.bytes += bytes as u64;
        }
    }

    /// The charges that depend on the response body have been made.
    pub fn on_settled(&self, ticket: &Ticket) {
        let Some(entry) = &self.0 else { return };
        let line = &mut entry.borrow_mut().line;
        line.app_time = ticket.app_time();
        for (rule, cost) in ticket.body_costs() {
            for claim in line.claims.iter_mut().filter(|claim| claim.rule == rule.name) {
                claim.stated = Some(cost.to_string());
            }
        }
    }
}

fn logged_claim(claim: &RuleDecision<'_>) -> LoggedClaim {
    LoggedClaim {
        rule: claim.rule.name.clone(),
        by: claim.rule.key.to_string(),
        key: claim.key.to_string(),
        cost: claim.cost,
        tier: claim.rule.tier_name(claim.tier).map(String::from),
        stated: None,
    }
}

impl Drop for OpenEntry {
    fn drop(&mut self) {
        let ended = self.clock.now();
        self.line.write_to(&self.log, ended, self.clock.step());
    }
}
