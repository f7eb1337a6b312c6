//! Requests, and ways to take them through a limiter.

use super::*;

pub const START: Timestamp = Timestamp::after_epoch(Span::from_days(20_000));

pub fn policy(rules: &str) -> Policy {
    Origin::Text(rules.replace("; ", "\n")).load_policy().unwrap()
}

pub fn limiter(rules: &str) -> Limiter {
    Limiter::detached(policy(rules))
}

#[derive(Clone)]
pub struct Request {
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    /// The last byte of its address.
    client: u8,
}

/// A verdict that borrows nothing. A rejection has its wait.
pub enum Seen {
    Pass(Ticket),
    Wait(Box<Waiter>),
    Reject(Option<Span>),
}

/// A claim that borrows nothing.
pub struct SeenClaim {
    pub rule: Arc<ActiveRule>,
    pub key: Key,
    pub tier: Option<usize>,
    pub cost: u64,
    pub delay: Span,
}

/// `line` is a method, a target and any headers as `name:value`.
pub fn request(client: u8, line: &str) -> Request {
    let words: Vec<_> = line.split(' ').collect();
    let header = |word: &&str| {
        word.split_once(':').map(|(name, value)| (name.parse().unwrap(), value.replace('+', " ").parse().unwrap()))
    };
    let headers = words[2..].iter().filter_map(header).collect();
    Request { method: words[0].parse().unwrap(), uri: words[1].parse().unwrap(), headers, client }
}

fn seen_claims(decision: &Decision<'_, '_>) -> Vec<SeenClaim> {
    let seen = |claim: &Claim<'_>| SeenClaim {
        rule: claim.rule.clone(),
        key: claim.key,
        tier: claim.tier,
        cost: claim.cost,
        delay: claim.delay,
    };
    decision.claims.iter().map(seen).collect()
}

impl Request {
    pub fn facts<'a>(&'a self, limiter: &'a Limiter) -> Facts<'a> {
        let client = limiter.identify([192, 0, 2, self.client].into(), &self.headers);
        limiter.facts(&self.method, &self.uri, &self.headers, Some(client)).unwrap()
    }

    /// `None` if it gets 400.
    pub fn claims(&self, limiter: &Limiter) -> Option<Vec<SeenClaim>> {
        let facts = self.facts(limiter);
        let admission = limiter
            .admission(&facts, Stage::Arrival, || START, |claims, rule| Claim::add(claims, rule, &facts))
            .ok()?;
        Some(seen_claims(&admission.decision()))
    }

    /// The keys that it is counted under, or `None` if it gets 400.
    pub fn keys(&self, limiter: &Limiter) -> Option<Vec<Key>> {
        Some(self.claims(limiter)?.iter().map(|claim| claim.key).collect())
    }

    pub fn decide(
        &self,
        limiter: &Limiter,
        stage: Stage<'_>,
        now: Timestamp,
        attempt: Attempt,
    ) -> (Seen, Vec<SeenClaim>) {
        let facts = self.facts(limiter);
        let mut admission =
            limiter.admission(&facts, stage, || now, |claims, rule| Claim::add(claims, rule, &facts)).ok().unwrap();
        let verdict = match admission.decide(attempt).now_or_never().unwrap() {
            Verdict::Pass(ticket) => Seen::Pass(ticket),
            Verdict::Wait(waiter) => Seen::Wait(waiter),
            Verdict::Reject(rejection) => Seen::Reject(rejection.wait),
        };
        (verdict, seen_claims(&admission.decision()))
    }

    /// Its ticket, or the wait that it is told.
    pub fn ticket(&self, limiter: &Limiter, now: Timestamp) -> Result<Ticket, Span> {
        match self.decide(limiter, Stage::Arrival, now, Attempt::Only).0 {
            Seen::Pass(ticket) => Ok(ticket),
            Seen::Reject(wait) => Err(wait.unwrap()),
            Seen::Wait(_) => panic!("an only attempt never waits"),
        }
    }

    /// Takes it through the limiter on tokio's clock, as far as sending it.
    pub async fn admit(&self, limiter: &Limiter) -> Option<Ticket> {
        let mut ticket = limiter.admit(&self.facts(limiter), |_| {}).await.ok()?;
        ticket.on_send(limiter.now());
        Some(ticket)
    }
}

/// Sends a request that the app answers after `took`. Gives when it left, or the wait that it was told.
pub fn exchange(
    limiter: &Limiter,
    request: &Request,
    now: Timestamp,
    status: u16,
    headers: &str,
    took: Span,
) -> Result<Timestamp, Span> {
    let mut ticket = request.ticket(limiter, now)?;
    let send_at = ticket.send_at();
    ticket.on_send(send_at);
    let headers = self::request(0, &format!("GET / {headers}")).headers;
    drop(ticket.on_reply(Reply::Answered(StatusCode::from_u16(status).unwrap(), &headers), send_at + took));
    ticket.on_body_end(send_at + took);
    Ok(send_at)
}

pub fn send(limiter: &Limiter, client: u8, now: Timestamp) -> Result<Timestamp, Span> {
    exchange(limiter, &request(client, "GET /"), now, 200, "", Span::ZERO)
}

pub fn passed(limiter: &Limiter, client: u8, count: usize, now: Timestamp) -> usize {
    (0..count).filter(|_| send(limiter, client, now).is_ok()).count()
}
