//! Random rules, costs, answers, waits, hang-ups, reloads and changes of tier, against a record of
//! all that happened.

use std::{
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

use fastrand::Rng;

use super::*;
use crate::{
    algorithm::Meter,
    config::{Algorithm, Allowance, Charging, Kind},
    store::Adjustment,
};

const CLIENTS: u8 = 3;

/// No rule here holds a request, or lets it wait for others, for longer.
const MAX_WAIT: Span = SECOND;

/// For how long after a reload a request can be charged by the numbers that it arrived under: it
/// may wait, be held, wait again, and then take its time in the app.
const OLD_NUMBERS_LAST: Span = Span::from_secs(4);

/// What a reload leaves as it is in a rule.
struct RuleShape {
    name: String,
    kind: u8,
    key: &'static str,
}

impl RuleShape {
    /// The rule with new numbers, and with a random client in a tier if it can have one.
    fn with_random_numbers(&self, random: &mut Rng) -> String {
        let count = random.u64(3..12);
        let settings = match self.kind {
            0 => "cost = { '/big' = 3 }",
            1 => "burst = 3, quantum = 2, max_wait = '700ms'",
            2 => "algorithm = 'leaky-bucket'",
            3 => "algorithm = 'fixed-window', cost = { '/big' = 2 }",
            4 => "algorithm = 'sliding-window', cost = { '/big' = 3 }",
            5 if self.key == "ip" => {
                "algorithm = 'sliding-window', count_status = 401, max_wait = '1s', ban_for = '3s'"
            }
            5 | 6 => "algorithm = 'sliding-window', count_status = 401, max_wait = '300ms'",
            7 => return self.line(&format!("concurrency = {}, max_wait = '{}ms'", count / 3, count % 3 * 150)),
            _ => return self.line("app_time = '800ms/s'"),
        };
        let period = if self.kind >= 4 { "2s" } else { "s" };
        let mut body = format!("limit = '{count}/{period}', {settings}");
        if self.key == "ip" {
            let client = random.u8(..CLIENTS);
            body += &format!(", tier.t = {{ keys = '192.0.2.{client}', limit = '{}/{period}' }}", random.u64(3..12));
        }
        self.line(&body)
    }

    fn line(&self, body: &str) -> String {
        format!("rule.{} = {{ key = '{}', {body} }}\n", self.name, self.key)
    }
}

/// A rule's name, and a key.
type Account = (String, Key);

/// A request that has passed, and not ended.
struct Passed {
    request: Request,
    limiter: Rc<Limiter>,
    ticket: Ticket,
    claims: Vec<SeenClaim>,
    decided: Timestamp,
    is_sent: bool,
    hangs_up: bool,
}

/// A request that waits for others. As in the proxy, it keeps the limiter that it arrived under.
struct Blocked {
    request: Request,
    limiter: Rc<Limiter>,
    /// What it was granted before its hold, if it has had one.
    earlier: Option<Passed>,
    waiter: Box<Waiter>,
}

/// How often the runs reached each case, so that none of the checks is empty.
#[derive(Debug, Default)]
struct Coverage {
    retry_after_tried: u32,
    passed_after_waiting: u32,
    decided_after_a_hold: u32,
    gave_up_waiting: u32,
    spent_in_a_tier: u32,
    runs_under_one_limit: u32,
    runs_across_a_change: u32,
}

struct World<'a> {
    shapes: Vec<RuleShape>,
    limiter: Rc<Limiter>,
    random: Rng,
    /// By when the next thing happens to each, and a serial number.
    passed: BTreeMap<(Timestamp, u32), Passed>,
    serial: u32,
    /// In order of arrival.
    blocked: Vec<Blocked>,
    /// The (time, cost) of all that was spent.
    spent: HashMap<Account, Vec<(Timestamp, u64)>>,
    /// The numbers that applied, each with when it began to.
    numbers: HashMap<Account, Vec<(Timestamp, Allowance)>>,
    coverage: &'a mut Coverage,
}

fn random_policy(shapes: &mut [RuleShape], random: &mut Rng) -> Policy {
    random.shuffle(shapes);
    let rules: String = shapes.iter().map(|shape| shape.with_random_numbers(random)).collect();
    println!("{rules}");
    policy(&rules)
}

impl<'a> World<'a> {
    fn new(seed: u64, coverage: &'a mut Coverage) -> Self {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let shape = |number| RuleShape {
            name: format!("r{number}"),
            kind: random.u8(..9),
            key: random.choice(["ip", "global"]).unwrap(),
        };
        let mut shapes: Vec<_> = (0..3).map(shape).collect();
        let mut world = Self {
            limiter: Limiter::detached(random_policy(&mut shapes, &mut random)).into(),
            shapes,
            random,
            passed: BTreeMap::new(),
            serial: 0,
            blocked: Vec::new(),
            spent: HashMap::new(),
            numbers: HashMap::new(),
            coverage,
        };
        world.note_numbers(START);
        world
    }

    fn reload(&mut self, now: Timestamp) {
        self.limiter = self.limiter.reload(random_policy(&mut self.shapes, &mut self.random), now).into();
        self.note_numbers(now);
    }

    fn note_numbers(&mut self, now: Timestamp) {
        for client in 0..CLIENTS {
            for claim in request(client, "GET /").claims(&self.limiter).unwrap() {
                if let Some(budget) = claim.rule.config.budget() {
                    let history = self.numbers.entry(claim.account()).or_default();
                    // Until its next request, a key that has changed tier drains at its old tier's new rate.
                    history.push((now, budget.allowance));
                    history.extend(budget.tiers.iter().map(|tier| (now, tier.allowance.unwrap())));
                    history.push((now, *budget.allowance_in(claim.tier).unwrap()));
                }
            }
        }
    }

    /// Lets all happen that is due by `to`.
    fn advance(&mut self, to: Timestamp) {
        loop {
            let next_event = self.passed.keys().next().map(|&(time, _)| time);
            let next_deadline = self.blocked.iter().map(|blocked| blocked.waiter.deadline).min();
            let Some(now) = next_event.into_iter().chain(next_deadline).min().filter(|&next| next <= to) else {
                return;
            };
            if next_event == Some(now) {
                let (_, passed) = self.passed.pop_first().unwrap();
                self.move_on(passed, now);
            }
            self.retry_blocked(now);
        }
    }

    /// Takes a request to its next stage: its client leaves, it is sent, or the app replies.
    fn move_on(&mut self, mut passed: Passed, now: Timestamp) {
        if passed.hangs_up {
            passed.ticket.on_end_at(now);
        } else if !passed.ticket.is_complete() {
            assert!(
                passed
                    .claims
                    .iter()
                    .all(|claim| !(claim.rule.config.counts_requests_in_flight() && claim.rule.config.key.is_global())),
                "a hold takes no place from others"
            );
            self.coverage.decided_after_a_hold += 1;
            passed.ticket.on_hold_end();
            self.decide(passed.request.clone(), passed.limiter.clone(), Some(passed), now, Attempt::First);
        } else if !passed.is_sent {
            passed.ticket.on_send(now);
            for claim in passed.claims.iter().filter(|claim| claim.charging() == Some(&Charging::OnArrival)) {
                self.note_spent(claim, passed.decided + claim.delay);
            }
            let answered = now + self.random.u64(..400_000) * MICROSECOND;
            self.plan(answered, Passed { is_sent: true, ..passed });
        } else {
            let none = HeaderMap::new();
            let replies = [
                (Reply::Answered(StatusCode::UNAUTHORIZED, &none), true),
                (Reply::Unanswered, true),
                (Reply::Failed(StatusCode::BAD_GATEWAY), false),
                (Reply::Answered(StatusCode::OK, &none), false),
                (Reply::Unsent, false),
            ];
            let (reply, counts) = self.random.choice(replies).unwrap();
            drop(passed.ticket.on_reply(reply, now));
            passed.ticket.on_body_end(now);
            for claim in &passed.claims {
                if counts && matches!(claim.charging(), Some(Charging::OnAnswer { .. })) {
                    self.note_spent(claim, now);
                }
            }
        }
    }

    fn plan(&mut self, time: Timestamp, passed: Passed) {
        self.serial += 1;
        self.passed.insert((time, self.serial), passed);
    }

    fn note_spent(&mut self, claim: &SeenClaim, time: Timestamp) {
        self.spent.entry(claim.account()).or_default().push((time, claim.cost));
        self.coverage.spent_in_a_tier += u32::from(claim.tier.is_some());
    }

    fn retry_blocked(&mut self, now: Timestamp) {
        for Blocked { request, limiter, earlier, waiter } in std::mem::take(&mut self.blocked) {
            let client_stays = self.random.u8(..20) > 0;
            if client_stays {
                self.decide(request, limiter, earlier, now, Attempt::Retry(waiter));
            } else if let Some(mut earlier) = earlier {
                earlier.ticket.on_end_at(now);
            }
        }
        assert!(self.blocked.is_empty() || !self.passed.is_empty(), "only requests in flight block others");
    }

    /// Gives the wait, if the request is refused.
    fn decide(
        &mut self,
        request: Request,
        limiter: Rc<Limiter>,
        earlier: Option<Passed>,
        now: Timestamp,
        attempt: Attempt,
    ) -> Option<Span> {
        let deadline = if let Attempt::Retry(waiter) = &attempt { Some(waiter.deadline) } else { None };
        let mut claims = request.claims(&limiter).unwrap();
        if let Some(earlier) = &earlier {
            claims.retain(|claim| earlier.claims.iter().all(|granted| granted.account() != claim.account()));
        }
        let before = snapshot(&claims, now);
        let stage = earlier.as_ref().map_or(Stage::Arrival, |earlier| Stage::AfterHold(&earlier.ticket));
        let (verdict, claims) = request.decide(&limiter, stage, now, attempt);
        if !matches!(verdict, Seen::Pass(_)) {
            assert_eq!(snapshot(&claims, now), before, "a refusal or a wait is free");
        }
        match verdict {
            Seen::Reject(wait) => {
                self.coverage.gave_up_waiting += u32::from(deadline == Some(now));
                if let Some(mut earlier) = earlier {
                    earlier.ticket.on_end_at(now);
                }
                return wait;
            }
            Seen::Wait(waiter) => {
                assert!(now < waiter.deadline, "nobody waits past the deadline");
                self.blocked.push(Blocked { request, limiter, earlier, waiter });
            }
            Seen::Pass(ticket) => {
                self.coverage.passed_after_waiting += u32::from(deadline.is_some());
                self.check_places(&claims);
                if let Some(mut earlier) = earlier {
                    earlier.ticket.complete(ticket);
                    earlier.claims.extend(claims);
                    self.plan(now, earlier);
                    return None;
                }
                let send_at = ticket.send_at();
                let hangs_up = send_at > now && self.random.u8(..3) == 0;
                let next =
                    if hangs_up { self.random.u64(now.as_micros()..send_at.as_micros()).into() } else { send_at };
                self.plan(next, Passed { request, limiter, ticket, claims, decided: now, is_sent: false, hangs_up });
            }
        }
        None
    }

    fn check_places(&self, claims: &[SeenClaim]) {
        for claim in claims {
            if let Kind::Places { count, .. } = claim.rule.config.kind {
                let others = self.passed.values().flat_map(|other| &other.claims);
                assert!(
                    others.filter(|other| other.account() == claim.account()).count() < count as usize,
                    "places hold"
                );
            }
        }
    }

    fn check_limits(&mut self) {
        for (account, spent) in &mut self.spent {
            let rule = self.limiter.rules().iter().find(|rule| rule.name() == account.0).unwrap();
            let algorithm = rule.config.budget().unwrap().algorithm;
            spent.sort_unstable();
            for first in 0..spent.len() {
                let from = spent[first].0;
                let mut total = 0;
                for &(to, cost) in spent[first..].iter().take(40) {
                    total += cost;
                    let most = match &numbers_between(&self.numbers[account], from - OLD_NUMBERS_LAST, to)[..] {
                        [only] => {
                            self.coverage.runs_under_one_limit += 1;
                            most_between(algorithm, only, from, to)
                        }
                        several => {
                            self.coverage.runs_across_a_change += 1;
                            // Turns that were granted before the change still come, beside the new ones.
                            let bound = |numbers: &Allowance| match numbers.meter {
                                Meter::Bucket(_) if !numbers.max_wait.is_zero() => {
                                    most_between(algorithm, numbers, from - MAX_WAIT, to)
                                }
                                _ => most_between(algorithm, numbers, from, to),
                            };
                            several.iter().map(bound).max().unwrap()
                        }
                    };
                    assert!(total <= most, "a limit holds: {total} from {from:?} to {to:?} for {account:?}");
                }
            }
        }
    }
}

impl SeenClaim {
    fn account(&self) -> Account {
        (self.rule.name().into(), self.key)
    }

    fn charging(&self) -> Option<&Charging> {
        self.rule.config.budget().map(|budget| &budget.charging)
    }
}

/// For each claim: how long until its key is fresh but for bans, and what it has in flight.
fn snapshot(claims: &[SeenClaim], now: Timestamp) -> Vec<(Option<Span>, u64)> {
    let of = |SeenClaim { rule, key, tier, .. }: &SeenClaim| {
        // Any decision restates a key in its present tier's numbers. That is no charge, so it is done first.
        if let Some(handle) = rule.handle(*tier) {
            rule.state.store.adjust(handle, *key, Adjustment::Settle { cost: 0 }, now, ());
        }
        let can_ban = rule.config.budget().is_some_and(|budget| budget.ban_for.is_some());
        let reset = if can_ban { None } else { rule.balance(*key, *tier, now).map(|balance| balance.reset) };
        (reset, rule.in_flight.amount(*key))
    };
    claims.iter().map(of).collect()
}

/// The different numbers that applied at some time in a span.
fn numbers_between(history: &[(Timestamp, Allowance)], from: Timestamp, to: Timestamp) -> Vec<Allowance> {
    let first = history.partition_point(|&(since, _)| since <= from).saturating_sub(1);
    let mut numbers: Vec<_> =
        history[first..].iter().take_while(|&&(since, _)| since <= to).map(|entry| entry.1).collect();
    numbers.dedup();
    numbers
}

/// The most that these numbers let a key spend from one time to another, both included.
fn most_between(algorithm: Algorithm, numbers: &Allowance, from: Timestamp, to: Timestamp) -> u64 {
    let Allowance { rate, meter, .. } = numbers;
    match meter {
        _ if algorithm == Algorithm::FixedWindow => {
            rate.count * (1 + to.since_epoch() / rate.period - from.since_epoch() / rate.period)
        }
        Meter::Window(_) => rate.count * (1 + (to - from) / rate.period),
        Meter::Bucket(bucket) => {
            let quantum = if bucket.is_continuous() { 0 } else { bucket.gain };
            bucket.size + rate.count * (to - from + MICROSECOND) / rate.period + quantum
        }
    }
}

#[test]
fn the_promises_hold_and_nothing_is_left_over() {
    let mut coverage = Coverage::default();
    for seed in 0..150 {
        let mut world = World::new(seed, &mut coverage);
        let mut now = START;
        for _ in 0..400 {
            now += world.random.choice([0, 0, 5, 40, 150, 700]).unwrap() * MILLISECOND;
            world.advance(now);
            if world.random.u8(..100) == 0 {
                world.reload(now);
            }
            let request = request(world.random.u8(..CLIENTS), world.random.choice(["GET /", "GET /big"]).unwrap());
            let wait = world.decide(request.clone(), world.limiter.clone(), None, now, Attempt::First);
            if let Some(wait) = wait
                && world.passed.is_empty()
            {
                now += wait;
                world.coverage.retry_after_tried += 1;
                assert_eq!(
                    world.decide(request, world.limiter.clone(), None, now, Attempt::First),
                    None,
                    "Retry-After is true"
                );
                assert_eq!(world.passed.keys().next().map(|&(next, _)| next), Some(now), "and the request is not held");
            }
        }
        world.advance(Timestamp::MAX);
        world.check_limits();
        world.limiter.sweep(1, now + HOUR);
        assert_eq!(world.limiter.held(), 0);
        for rule in world.limiter.rules() {
            assert!(rule.in_flight.is_empty());
            assert_eq!(rule.table.keys(), 0);
        }
    }
    assert!(coverage.retry_after_tried > 100, "{coverage:?}");
    assert!(coverage.passed_after_waiting > 100, "{coverage:?}");
    assert!(coverage.decided_after_a_hold > 100, "{coverage:?}");
    assert!(coverage.gave_up_waiting > 100, "{coverage:?}");
    assert!(coverage.spent_in_a_tier > 100, "{coverage:?}");
    assert!(coverage.runs_under_one_limit > 100, "{coverage:?}");
    assert!(coverage.runs_across_a_change > 100, "{coverage:?}");
}
