//! Random rules, costs, answers and hang-ups, against a record of all that happened.

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;

use super::*;
use crate::{
    algorithm::Meter,
    config::{Algorithm, Charging},
};

fn random_rules(random: &mut Rng) -> String {
    let rule = |number| {
        let (count, key) = (random.u64(3..12), random.choice(["ip", "global"]).unwrap());
        let body = match random.u8(..9) {
            0 => format!("limit = '{count}/s', cost = {{ '/big' = 3 }}"),
            1 => format!("limit = '{count}/s', burst = 3, quantum = 2, max_wait = '700ms'"),
            2 => format!("limit = '{count}/s', algorithm = 'leaky-bucket'"),
            3 => format!("limit = '{count}/s', algorithm = 'fixed-window', cost = {{ '/big' = 2 }}"),
            4 => format!("limit = '{count}/2s', algorithm = 'sliding-window', cost = {{ '/big' = 3 }}"),
            5 if key == "ip" => {
                format!("limit = '{count}/2s', algorithm = 'sliding-window', count_status = 401, ban_for = '3s'")
            }
            5 | 6 => format!("limit = '{count}/2s', algorithm = 'sliding-window', count_status = 401"),
            7 => format!("concurrency = {}, max_wait = '{}s'", count / 3, count % 2),
            _ => "app_time = '800ms/s'".into(),
        };
        format!("rule.r{number} = {{ key = '{key}', {body} }}\n")
    };
    (0..3).map(rule).collect()
}

/// A request that passed, with the (rule, key, cost, turn) of each claim.
struct Passed {
    ticket: Ticket,
    claims: Vec<(usize, Key, u64, Micros)>,
    departed: bool,
    hangs_up: bool,
}

struct World {
    limiter: Limiter,
    random: Rng,
    /// By when the next thing happens to each, and a serial number.
    passed: BTreeMap<(Micros, u32), Passed>,
    /// The (time, cost) of all that each rule has let each key spend.
    spent: HashMap<(usize, Key), Vec<(Micros, u64)>>,
}

impl World {
    fn charging(&self, rule: usize) -> Option<&Charging> {
        self.limiter.rules[rule].rule.budget().map(|budget| &budget.charging)
    }

    fn advance(&mut self, to: Micros) {
        while let Some(next) = self.passed.first_entry().filter(|next| next.key().0 <= to) {
            let ((now, serial), mut passed) = next.remove_entry();
            if passed.hangs_up {
                passed.ticket.abandon(now);
                continue;
            }
            let outcome = self.random.u8(..4);
            for &(rule, key, cost, turn) in &passed.claims {
                let time = match self.charging(rule) {
                    Some(Charging::OnArrival) if !passed.departed => turn,
                    Some(Charging::OnAnswer { .. }) if passed.departed && outcome < 2 => now,
                    _ => continue,
                };
                self.spent.entry((rule, key)).or_default().push((time, cost));
            }
            if passed.departed {
                let none = HeaderMap::new();
                let replies = [
                    Reply::Answered(StatusCode::UNAUTHORIZED, &none),
                    Reply::Unanswered,
                    Reply::Answered(StatusCode::OK, &none),
                    Reply::Unsent,
                ];
                drop(passed.ticket.settle(replies[usize::from(outcome)], now));
            } else {
                passed.ticket.depart(now);
                self.passed
                    .insert((now + self.random.u64(..400 * MILLISECOND), serial), Passed { departed: true, ..passed });
            }
        }
    }

    /// For each rule: how long until the key is fresh but for bans, and what it has in flight.
    fn accounts(&self, keys: &[Key], now: Micros) -> Vec<(Option<Micros>, u64)> {
        let account = |(enforcer, &key): (&Arc<Enforcer>, &Key)| {
            let balance = enforcer.gauge(None).map(|gauge| self.limiter.shared.store.balance(gauge, key, now));
            let can_ban = enforcer.rule.budget().is_some_and(|budget| budget.ban_for.is_some());
            (balance.filter(|_| !can_ban).map(|balance| balance.reset), enforcer.in_flight(key))
        };
        self.limiter.rules.iter().zip(keys).map(account).collect()
    }

    /// Gives the wait, if the request is refused.
    fn arrive(&mut self, request: &Request, now: Micros, serial: u32) -> Option<Micros> {
        let keys = request.keys(&self.limiter).unwrap();
        let before = self.accounts(&keys, now);
        let decision = request.decide(&self.limiter, now);
        let (at, ticket) = match decision.verdict {
            Verdict::Pass { at, ticket } => (at, ticket),
            Verdict::Refuse(refused) | Verdict::Wait { otherwise: refused, .. } => {
                assert_eq!(self.accounts(&keys, now), before, "a refusal is free");
                return refused.wait;
            }
        };
        let view = request.view(&self.limiter);
        let claims = self.limiter.claims(&view).ok().unwrap();
        let claims: Vec<_> = claims
            .iter()
            .enumerate()
            .map(|(rule, claim)| (rule, claim.key, claim.cost, now + decision.rulings[rule].wait))
            .collect();
        for &(rule, key, ..) in &claims {
            if let Kind::Places { count, .. } = self.limiter.rules[rule].rule.kind {
                assert!(
                    (self.passed.values().filter(|other| other.claims[rule].1 == key).count() as u64) < count,
                    "places hold"
                );
            }
        }
        let hangs_up = at > now && self.random.u8(..3) == 0;
        self.passed.insert(
            (if hangs_up { self.random.u64(now..at) } else { at }, serial),
            Passed { ticket, claims, departed: false, hangs_up },
        );
        None
    }

    fn check_limits(&mut self) {
        for (&(rule, _), spent) in &mut self.spent {
            let budget = self.limiter.rules[rule].rule.budget().unwrap();
            let (rate, meter) = (budget.allowance.rate, budget.allowance.meter);
            spent.sort_unstable();
            for first in 0..spent.len() {
                let mut total = 0;
                for &(time, cost) in spent[first..].iter().take(60) {
                    total += cost;
                    let (from, span) = (spent[first].0, time - spent[first].0);
                    let most = match (budget.algorithm, meter) {
                        (Algorithm::FixedWindow, _) => rate.count * (1 + time / rate.period - from / rate.period),
                        (_, Meter::Window(_)) => rate.count * (1 + span / rate.period),
                        (_, Meter::Bucket(bucket)) => {
                            bucket.size
                                + (span + 1) * rate.count / rate.period
                                + if bucket.step > 1 { bucket.gain } else { 0 }
                        }
                    };
                    assert!(total <= most, "a limit holds: {total} in {span} under rule {rule}");
                }
            }
        }
    }
}

#[test]
fn the_promises_hold_and_nothing_is_left_over() {
    let mut waits_tried = 0;
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        let rules = random_rules(&mut random);
        println!("seed {seed}\n{rules}");
        let mut world = World { limiter: limiter(&rules), random, passed: BTreeMap::new(), spent: HashMap::new() };
        let mut now = START;
        for serial in 0..400 {
            now += world.random.choice([0, 0, 5, 40, 150, 700]).unwrap() * MILLISECOND;
            world.advance(now);
            let request = request(world.random.u8(..3), world.random.choice(["GET /", "GET /big"]).unwrap());
            if let Some(wait) = world.arrive(&request, now, serial).filter(|_| world.passed.is_empty()) {
                now += wait;
                waits_tried += 1;
                assert_eq!(world.arrive(&request, now, serial), None, "Retry-After is true");
                assert_eq!(
                    world.passed.first_key_value().map(|(next, _)| next.0),
                    Some(now),
                    "and the request is not held"
                );
            }
        }
        world.advance(Micros::MAX);
        world.check_limits();
        world.limiter.sweep(1, now + HOUR);
        assert_eq!(world.limiter.shared.held(), 0);
        assert!(world.limiter.rules.iter().all(|enforcer| enforcer.flight.is_empty() && enforcer.table.keys() == 0));
    }
    assert!(waits_tried > 100);
}
