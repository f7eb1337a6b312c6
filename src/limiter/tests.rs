//! The limiter on its own clock. No test here sleeps.

mod simulation;

use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use http::{HeaderMap, Method, StatusCode, Uri};
use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::{
    algorithm::{DAY, HOUR, MILLISECOND, MINUTE, SECOND},
    config::Origin,
    request::View,
};

const START: Micros = 20_000 * DAY;

fn policy(rules: &str) -> Policy {
    Origin::Text(rules.replace("; ", "\n")).load_policy().unwrap()
}

fn limiter(rules: &str) -> Limiter {
    Limiter::detached(policy(rules))
}

struct Request(Method, Uri, HeaderMap, u8);

/// `line` is a method, a target and any headers as `name:value`.
fn request(client: u8, line: &str) -> Request {
    let words: Vec<_> = line.split(' ').collect();
    let header = |word: &&str| {
        word.split_once(':').map(|(name, value)| (name.parse().unwrap(), value.replace('+', " ").parse().unwrap()))
    };
    Request(
        words[0].parse().unwrap(),
        words[1].parse().unwrap(),
        words[2..].iter().filter_map(header).collect(),
        client,
    )
}

impl Request {
    fn view(&self, limiter: &Limiter) -> View<'_> {
        View::new(&self.0, &self.1, &self.2, Some(limiter.client.identify([192, 0, 2, self.3].into(), &self.2)))
            .unwrap()
    }

    fn decide(&self, limiter: &Limiter, now: Micros) -> Decision {
        let view = self.view(limiter);
        let claims = limiter.claims(&view).ok().unwrap();
        limiter.decide(view.client, &claims, now).now_or_never().unwrap()
    }

    /// The keys that it is counted under, or `None` if it gets 400.
    fn keys(&self, limiter: &Limiter) -> Option<Vec<Key>> {
        Some(limiter.claims(&self.view(limiter)).ok()?.iter().map(|claim| claim.key).collect())
    }

    async fn admit(&self, limiter: &Limiter) -> Option<Ticket> {
        let view = self.view(limiter);
        let claims = limiter.claims(&view).ok().unwrap();
        let Verdict::Pass { mut ticket, .. } = limiter.admit(view.client, &claims, |_| {}).await.verdict else {
            return None;
        };
        ticket.depart(limiter.shared.clock.now());
        Some(ticket)
    }
}

/// Sends a request that the app answers after `took`. Gives when it left, or the wait that it was told.
fn exchange(
    limiter: &Limiter,
    request: &Request,
    now: Micros,
    status: u16,
    headers: &str,
    took: Micros,
) -> Result<Micros, Micros> {
    match request.decide(limiter, now).verdict {
        Verdict::Pass { at, mut ticket } => {
            ticket.depart(at);
            let headers = self::request(0, &format!("GET / {headers}")).2;
            drop(ticket.settle(Reply::Answered(StatusCode::from_u16(status).unwrap(), &headers), at + took));
            Ok(at)
        }
        Verdict::Refuse(refused) | Verdict::Wait { otherwise: refused, .. } => Err(refused.wait.unwrap()),
    }
}

fn send(limiter: &Limiter, client: u8, now: Micros) -> Result<Micros, Micros> {
    exchange(limiter, &request(client, "GET /"), now, 200, "", 0)
}

fn passed(limiter: &Limiter, client: u8, count: usize, now: Micros) -> usize {
    (0..count).filter(|_| send(limiter, client, now).is_ok()).count()
}

#[test]
fn every_spelling_of_a_request_is_counted() {
    let limiter = limiter(
        "rule.a = { limit = '1/s', match = [{ path = '/login' }, { host = 'example.com' }, { method = 'DELETE' }] }",
    );
    let counted = |line| request(1, line).keys(&limiter).unwrap().len() == 1;
    for line in [
        "GET //login",
        "GET /%6cogin",
        "GET /a/../login",
        "GET /LOGIN",
        "GET /login/",
        "GET /login.json",
        "GET /index.php/login",
        "GET /login;a=b",
        "GET /x/..\\login",
        "GET / host:EXAMPLE.com",
        "GET / host:example.com:80",
        "GET / host:example.com.",
        "POST / x-http-method-override:delete",
        "POST /?_method=DELETE",
    ] {
        assert!(counted(line), "{line}");
    }
    assert!(!counted("GET /loginx") && !counted("POST / host:example.org"));
}

#[test]
fn an_exception_holds_only_for_every_reading() {
    let limiter = limiter(
        "rule.a = { limit = '1/s', except = [{ path = ['/static', '*.css'] }, { header.X-Probe = 'k*' }, { method = 'PUT' }] }",
    );
    let counted = |line| request(1, line).keys(&limiter).unwrap().len() == 1;
    for line in [
        "GET /static/..%2flogin",
        "GET /static/..;/login",
        "GET /login.php/a.css",
        "GET / x-probe:k x-probe:x",
        "PUT / x-http-method:POST",
    ] {
        assert!(counted(line), "{line}");
    }
    for line in ["GET /static/a%20b.png", "GET /Static//a", "GET /a/b.css", "GET / x-probe:Kube", "PUT /"] {
        assert!(!counted(line), "{line}");
    }
}

#[test]
fn keys_are_one_for_each_party() {
    let keys = |key: &str, client, line| {
        request(client, line).keys(&limiter(&format!("rule.a = {{ limit = '1/s', key = {key} }}")))
    };
    for key in ["'bearer'", "'header:Authorization'"] {
        assert_eq!(keys(key, 1, "GET / authorization:Bearer+k"), keys(key, 2, "GET / authorization:bearer++k"));
    }
    let key = "'header:K'";
    assert_eq!(keys(key, 1, "GET /"), keys(key, 1, "GET / k:"));
    assert_ne!(keys(key, 1, "GET /"), keys(key, 2, "GET /"));
    assert_ne!(keys(key, 1, "GET /"), keys(key, 1, "GET / k:192.0.2.1"));
    assert_eq!(keys(key, 1, "GET / k:a k:b"), None);
    assert_eq!(keys(key, 1, "OPTIONS / origin:o access-control-request-method:GET"), Some(vec![]));
    assert_eq!(keys("'query:a_b'", 1, "GET /?a_b=1&a.b=2"), None);
    assert_eq!(keys("'cookie:s'", 1, "GET / cookie:a=1;+s=%41"), keys("'cookie:s'", 2, "GET / cookie:s=\"A\""));
    assert_eq!(keys("'ip/24'", 1, "GET /"), keys("'ip/24'", 2, "GET /"));
    assert_ne!(
        keys("['header:A', 'header:B']", 1, "GET / a:xy b:z"),
        keys("['header:A', 'header:B']", 1, "GET / a:x b:yz")
    );
}

/// Stored state is found by these, so they may never change.
#[test]
fn fingerprints_and_lineages_are_stable() {
    let limiter = limiter(
        "rule.a.limit = '1/h'; rule.b = { limit = '1/s', algorithm = 'token-bucket', key = ['header:K', 'host'] }",
    );
    let keys = request(1, "GET / k:v host:h").keys(&limiter).unwrap();
    assert_eq!(keys.iter().map(Key::to_string).collect::<Vec<_>>(), ["5633e87dd3152a5b", "dcba6228283d496e"]);
    assert_eq!(
        [0, 1].map(|rule| limiter.rules[rule].table.lineage.as_str()),
        ["default ip", "token-bucket header:k,host"]
    );
}

#[test]
fn a_refusal_drains_no_shared_budget() {
    let limiter = limiter("rule.own.limit = '2/min'; rule.all = { limit = '10/min', key = 'global' }");
    assert_eq!([passed(&limiter, 1, 50, START), passed(&limiter, 2, 1, START)], [2, 1]);
    assert_eq!((3..20).map(|client| passed(&limiter, client, 1, START)).sum::<usize>(), 7);
}

#[test]
fn stacked_windows_all_hold_and_a_refusal_names_the_longest_wait() {
    let rule = |name, limit| format!("rule.{name} = {{ limit = '{limit}', algorithm = 'sliding-window' }}\n");
    let limiter = limiter(&[rule("s", "1/s"), rule("m", "30/min"), rule("d", "2400/day")].concat());
    let (mut now, mut times) = (START, Vec::new());
    while now < START + 2 * DAY {
        times.push(send(&limiter, 1, now).expect("the wait was true"));
        now += send(&limiter, 1, now).unwrap_err();
    }
    for (count, period) in [(1, SECOND), (30, MINUTE), (2400, DAY)] {
        assert!(times.windows(count + 1).all(|run| run[count] - run[0] >= period), "{count}");
    }
    assert_eq!(times.len(), 4800);
}

#[test]
fn a_queue_of_n_holds_n() {
    for rate in ["3/s", "7/min", "10/s"] {
        assert_eq!(
            passed(&limiter(&format!("rule.a = {{ limit = '{rate}', burst = 9, queue = 12 }}")), 1, 50, START),
            21
        );
    }
}

#[test]
fn a_ban_is_not_extended_by_retries() {
    let limiter = limiter("rule.a = { limit = '5/15min', count_status = 401, ban_for = '1h' }");
    let fail = |now| exchange(&limiter, &request(1, "POST /"), now, 401, "", 0);
    assert_eq!(passed(&limiter, 1, 100, START), 100);
    assert!((0..5).all(|_| fail(START).is_ok()));
    assert_eq!([START, START + 59 * MINUTE, START + HOUR].map(fail), [Err(HOUR), Err(MINUTE), Ok(START + HOUR)]);
}

#[test]
fn time_and_stated_costs_go_into_debt() {
    let (timed, any) = (limiter("rule.a.app_time = '1s/min'"), request(1, "GET /"));
    exchange(&timed, &any, START, 200, "", 3 * SECOND).unwrap();
    assert_eq!(send(&timed, 1, START + 3 * SECOND), Err(2 * MINUTE));

    for (stated, next) in
        [("1000", Err(10 * MINUTE + 6 * SECOND)), ("10", Err(6 * SECOND)), ("0", Ok(START)), ("-20", Ok(START))]
    {
        let costed = limiter("rule.a = { limit = '10/min', cost_header = 'X-Cost' }");
        exchange(&costed, &any, START, 200, &format!("x-cost:{stated}"), 0).unwrap();
        assert_eq!(send(&costed, 1, START), next, "{stated}");
    }
}

#[test]
fn a_dry_run_affects_no_client_and_no_other_rule() {
    let limiter = limiter(
        "rule.real.limit = '5/min'; rule.a = { limit = '1/min', ban_for = '1h', dry_run = true }; rule.b = { deny = true, dry_run = true }; \
         rule.c = { limit = '1/s', algorithm = 'leaky-bucket', dry_run = true }; \
         rule.d = { limit = '1/s', key = 'bearer', on_missing_key = 'refuse', dry_run = true }",
    );
    assert!((0..5).all(|_| send(&limiter, 1, START) == Ok(START)));
    assert_eq!(send(&limiter, 1, START), Err(12 * SECOND));
}

#[test]
fn what_was_spent_follows_a_rules_name_through_reloads() {
    let first = limiter("rule.a.limit = '10/min'");
    assert_eq!(passed(&first, 1, 20, START), 10);
    let lowered = first.reload(policy("rule.new.limit = '99/s'; rule.a.limit = '5/min'"), START);
    assert_eq!(send(&lowered, 1, START), Err(72 * SECOND));
    let raised = lowered.reload(policy("rule.a.limit = '13/min'"), START);
    assert_eq!(passed(&raised, 1, 20, START), 3);
    let rekeyed = raised.reload(policy("rule.a = { limit = '13/min', key = 'ip/24' }"), START);
    assert_eq!(passed(&rekeyed, 1, 20, START), 13);
}

#[test]
fn going_through_other_numbers_and_back_forgives_nothing() {
    for (first, other) in [
        ("limit = '50/day', algorithm = 'fixed-window'", "limit = '1/day', algorithm = 'fixed-window'"),
        ("limit = '50/day', burst = 50", "limit = '1/day', burst = 1"),
        ("limit = '50/min'", "limit = '50/h'"),
    ] {
        let with = |numbers| policy(&format!("rule.a = {{ {numbers} }}"));
        let mut limiter = Limiter::detached(with(first));
        assert_eq!(passed(&limiter, 1, 60, START), 50);
        for numbers in [other, first] {
            limiter = limiter.reload(with(numbers), START);
            assert_eq!(passed(&limiter, 1, 60, START), 0, "{numbers}");
        }
        let lowered = limiter.reload(with(other), START);
        assert!(!other.contains("fixed") || send(&lowered, 1, START) == Err(DAY), "a new window clears it all");
    }
}

#[test]
fn hanging_up_while_held_drains_no_shared_budget() {
    for shared in ["limit = '5/day'", "limit = '5/day', burst = 5"] {
        let limiter = limiter(&format!(
            "rule.own = {{ limit = '2/min', algorithm = 'leaky-bucket' }}; rule.all = {{ {shared}, key = 'global' }}"
        ));
        send(&limiter, 1, START).unwrap();
        for _ in 0..60 {
            let Verdict::Pass { mut ticket, .. } = request(1, "GET /").decide(&limiter, START).verdict else {
                panic!("it is held")
            };
            ticket.abandon(START);
        }
        assert_eq!((2..20).map(|client| passed(&limiter, client, 1, START)).sum::<usize>(), 4);
    }
}

#[test]
fn a_second_cookie_of_the_name_dodges_no_rule() {
    let limiter = limiter("rule.a = { limit = '1/s', key = 'cookie:s', on_missing_key = 'skip' }");
    assert_eq!(["GET /", "GET / cookie:s=a;s=b"].map(|line| request(1, line).keys(&limiter).unwrap().len()), [0, 1]);
}

#[test]
fn held_requests_are_bounded_and_the_rest_are_not_charged() {
    let limiter = limiter("rule.a = { limit = '1/s', algorithm = 'leaky-bucket', max_wait = '1day', key = 'global' }");
    send(&limiter, 0, START).unwrap();
    let flood = |client| (0..300).map(|_| request(client, "GET /").decide(&limiter, START)).collect::<Vec<_>>();
    let mut held = flood(1);
    assert_eq!((limiter.shared.held(), send(&limiter, 1, START)), (256, Err(257 * SECOND)));
    held.extend((2..45).flat_map(flood));
    assert_eq!((limiter.shared.held(), send(&limiter, 99, START)), (10_000, Err(10_001 * SECOND)));
}

#[test]
fn the_third_party_recipe_keeps_all_three_limits_for_days() {
    let recipe = Origin::Text(include_str!("../../config/third-party.toml").replace("https:", "http:"));
    let limiter = Limiter::detached(recipe.load(&[]).unwrap().policy);
    let times: Vec<_> = (0..2 * DAY / (7 * SECOND))
        .flat_map(|tick| [START + tick * 7 * SECOND; 5])
        .filter_map(|now| send(&limiter, 1, now).ok())
        .collect();
    for (count, period) in [(1, SECOND), (30, MINUTE), (2400, DAY)] {
        assert!(times.len() > count && times.windows(count + 1).all(|run| run[count] - run[0] > period), "{count}");
    }
}

#[tokio::test(start_paused = true)]
async fn parallel_failures_stop_at_the_limit_and_successes_all_pass() {
    for (status, expected) in [(StatusCode::UNAUTHORIZED, 5), (StatusCode::OK, 100)] {
        let limiter = limiter("rule.a = { limit = '5/15min', count_status = 401 }");
        let attempt = async |_| {
            let mut ticket = request(1, "POST /").admit(&limiter).await?;
            sleep(Duration::from_millis(100)).await;
            ticket.settle(Reply::Answered(status, &HeaderMap::new()), limiter.shared.clock.now()).await;
            Some(())
        };
        assert_eq!(join_all((0..100).map(attempt)).await.into_iter().flatten().count(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn places_go_to_waiters_in_order_until_their_time_is_up() {
    let (limiter, start) = (limiter("rule.a = { concurrency = 1, max_wait = '2500ms' }"), Instant::now());
    let work = async |number: u64| {
        sleep(Duration::from_millis(number)).await;
        let _place = request(1, "GET /").admit(&limiter).await?;
        let began = start.elapsed().as_secs();
        sleep(Duration::from_secs(1)).await;
        Some(began)
    };
    assert_eq!(join_all((0..4).map(work)).await, [Some(0), Some(1), Some(2), None]);
}

#[tokio::test(start_paused = true)]
async fn impatient_clients_do_not_clog_a_leaky_bucket() {
    let (limiter, start) = (limiter("rule.a = { limit = '30/min', algorithm = 'leaky-bucket' }"), Instant::now());
    let caller = async |_| {
        let mut served = Vec::new();
        while start.elapsed() < Duration::from_secs(600) {
            let attempt = timeout(Duration::from_secs(10), request(1, "GET /").admit(&limiter)).await;
            served.extend(attempt.ok().flatten().map(|_| start.elapsed().as_micros() as Micros));
            sleep(Duration::from_millis(10)).await;
        }
        served
    };
    let mut served = join_all((0..8).map(caller)).await.concat();
    served.sort_unstable();
    assert!(served.len() >= 290, "{}", served.len());
    assert!(served.windows(2).all(|pair| pair[1] - pair[0] >= 2 * SECOND - MILLISECOND));
}
