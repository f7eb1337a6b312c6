//! The limiter on its own clock. No test here sleeps.

mod answers;
mod keys;
mod pauses;
mod simulation;
mod support;

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join_all};
use http::{HeaderMap, Method, StatusCode, Uri};
use tokio::time::{Instant, sleep, timeout};

use self::support::*;
use super::*;
use crate::{
    algorithm::{DAY, HOUR, MICROSECOND, MILLISECOND, MINUTE, SECOND, Span, Timestamp},
    config::{Origin, Policy},
    request::{Facts, Key},
};

#[cfg(not(feature = "redis"))]
#[test]
fn a_build_without_redis_says_so() {
    let error = Origin::Text("rule.a.limit = '1/s'\nstore.redis = 'redis://cache'".into()).load_policy().unwrap_err();
    assert!(error.to_string().contains("turn on its `redis` feature"), "{error}");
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
    let fail = |now| exchange(&limiter, &request(1, "POST /"), now, 401, "", Span::ZERO);
    assert_eq!(passed(&limiter, 1, 100, START), 100);
    assert!((0..5).all(|_| fail(START).is_ok()));
    assert_eq!([START, START + 59 * MINUTE, START + HOUR].map(fail), [Err(HOUR), Err(MINUTE), Ok(START + HOUR)]);
}

#[test]
fn time_and_stated_costs_go_into_debt() {
    let (timed, any) = (limiter("rule.a.app_time = '1s/min'"), request(1, "GET /"));
    exchange(&timed, &any, START, 200, "", 3 * SECOND).unwrap();
    assert_eq!(send(&timed, 1, START + 3 * SECOND), Err(2 * MINUTE));

    for (stated, next) in [
        ("1000", Err(10 * MINUTE + 6 * SECOND)),
        ("10", Err(6 * SECOND)),
        ("10.00", Err(6 * SECOND)),
        ("12.5", Err(24 * SECOND)),
        ("9.0", Ok(START)),
        ("9.01", Err(6 * SECOND)),
        ("0", Ok(START)),
        ("-20", Ok(START)),
        ("20.0.0", Ok(START)),
    ] {
        let costed = limiter("rule.a = { limit = '10/min', cost_header = 'X-Cost' }");
        exchange(&costed, &any, START, 200, &format!("x-cost:{stated}"), Span::ZERO).unwrap();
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
        if other.contains("fixed") {
            assert_eq!(send(&lowered, 1, START), Err(DAY), "a new window clears it all");
        }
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
            let mut ticket = request(1, "GET /").ticket(&limiter, START).unwrap();
            assert!(ticket.send_at() > START, "it is held");
            ticket.on_end_at(START);
        }
        assert_eq!((2..20).map(|client| passed(&limiter, client, 1, START)).sum::<usize>(), 4);
    }
}

#[test]
fn held_requests_are_bounded_and_the_rest_are_not_charged() {
    let limiter = limiter("rule.a = { limit = '1/s', algorithm = 'leaky-bucket', max_wait = '1day', key = 'global' }");
    send(&limiter, 0, START).unwrap();
    let flood = |client| (0..300).map(|_| request(client, "GET /").ticket(&limiter, START)).collect::<Vec<_>>();
    let mut held = flood(1);
    assert_eq!((limiter.held(), send(&limiter, 1, START)), (256, Err(257 * SECOND)));
    held.extend((2..45).flat_map(flood));
    assert_eq!((limiter.held(), send(&limiter, 99, START)), (10_000, Err(10_001 * SECOND)));
}

#[cfg(feature = "proxy")]
#[test]
fn the_third_party_recipe_keeps_all_three_limits_for_days() {
    let recipe = Origin::Text(
        include_str!("../../config/third-party.toml").replace("https:", "http:").replace("${API_KEY}", "k"),
    );
    let limiter = Limiter::detached(recipe.load(&[]).unwrap().policy);
    let times: Vec<_> = (0..2 * DAY / (7 * SECOND))
        .flat_map(|tick| [START + tick * 7 * SECOND; 5])
        .filter_map(|now| send(&limiter, 1, now).ok())
        .collect();
    for (count, period) in [(1, SECOND), (30, MINUTE), (2400, DAY)] {
        assert!(times.len() > count, "{count}");
        assert!(times.windows(count + 1).all(|run| run[count] - run[0] > period), "{count}");
    }
}

#[tokio::test(start_paused = true)]
async fn parallel_failures_stop_at_the_limit_and_successes_all_pass() {
    for (status, expected) in [(StatusCode::UNAUTHORIZED, 5), (StatusCode::OK, 100)] {
        let limiter = limiter("rule.a = { limit = '5/15min', count_status = 401 }");
        let attempt = async |_| {
            let mut ticket = request(1, "POST /").admit(&limiter).await?;
            sleep(Duration::from_millis(100)).await;
            ticket.on_reply(Reply::Answered(status, &HeaderMap::new()), limiter.now()).await;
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
            if let Ok(Some(_)) = attempt {
                served.push(Span::from(start.elapsed()));
            }
            sleep(Duration::from_millis(10)).await;
        }
        served
    };
    let mut served = join_all((0..8).map(caller)).await.concat();
    served.sort_unstable();
    assert!(served.len() >= 290, "{}", served.len());
    assert!(served.windows(2).all(|pair| pair[1] - pair[0] >= 2 * SECOND - MILLISECOND));
}

#[test]
fn a_client_that_leaves_in_the_middle_of_a_decision_gives_back_all_that_it_took() {
    let limiter = limiter(
        "rule.turns = { limit = '1/s', algorithm = 'leaky-bucket' }; rule.places.concurrency = 1; \
         rule.failures = { limit = '1/min', count_status = 401 }",
    );
    let any = request(1, "GET /");
    send(&limiter, 1, START).unwrap();
    any.ticket(&limiter, START).unwrap().on_end_at(START);

    // This is as far as a decision has got while it waits for Redis.
    let facts = any.facts(&limiter);
    let mut claims = Claims::new();
    for rule in limiter.rules() {
        Claim::add(&mut claims, rule, &facts).ok().unwrap();
    }
    for claim in &mut claims {
        claim.take_permit(START);
    }
    assert_eq!(claims[0].vacant_turn(), Some(START + SECOND));
    drop(claims);
    assert_eq!(send(&limiter, 1, START), Ok(START + SECOND));
}

#[test]
fn a_rules_place_lasts_beyond_the_end_of_the_apps_answer() {
    let limiter = limiter("rule.a.concurrency = 1");
    let mut ticket = request(1, "GET /").ticket(&limiter, START).unwrap();
    ticket.on_send(START);
    drop(ticket.on_reply(Reply::Answered(StatusCode::OK, &HeaderMap::new()), START));
    ticket.on_data(b"abc");
    ticket.on_body_end(START);
    assert_eq!(send(&limiter, 1, START), Err(SECOND));
    drop(ticket);
    assert_eq!(send(&limiter, 1, START), Ok(START));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_rejects_every_blocked_request_at_its_cutoff() {
    let limiter = limiter("rule.a = { concurrency = 1, max_wait = '1h' }");
    let any = request(1, "GET /");
    let _running = any.admit(&limiter).await.unwrap();
    let start = Instant::now();
    limiter.begin_shutdown(limiter.now() + 6 * SECOND);
    let wait = async |_| {
        let status = limiter.admit(&any.facts(&limiter), |_| {}).await.err().unwrap().to_response().status();
        (status, start.elapsed().as_secs())
    };
    assert_eq!(join_all((0..2).map(wait)).await, [(StatusCode::SERVICE_UNAVAILABLE, 6); 2]);
}

#[test]
fn an_app_that_fails_bans_nobody_and_a_client_that_breaks_its_request_is_counted() {
    let passes = |statuses: &str, reply: Reply<'_>| {
        let limiter = limiter(&format!("rule.a = {{ limit = '5/15min', count_status = {statuses}, ban_for = '1h' }}"));
        let tickets = (0..20).map_while(|_| request(1, "POST /").ticket(&limiter, START).ok());
        tickets.fold(0, |count, mut ticket| {
            ticket.on_send(START);
            drop(ticket.on_reply(reply, START));
            count + 1
        })
    };
    assert_eq!(passes("401", Reply::Failed(StatusCode::BAD_GATEWAY)), 20);
    assert_eq!(passes("'5xx'", Reply::Failed(StatusCode::GATEWAY_TIMEOUT)), 5);
    assert_eq!(passes("401", Reply::Unanswered), 5);
}

#[tokio::test(start_paused = true)]
async fn held_requests_take_their_places_and_reservations_only_after_the_hold() {
    for shared in ["concurrency = 1", "limit = '1/h', count_status = 401, max_wait = '0s'"] {
        let limiter = limiter(&format!(
            "rule.own = {{ limit = '1/s', algorithm = 'leaky-bucket', max_wait = '9s' }}; rule.all = {{ {shared}, key = 'global' }}"
        ));
        let work = async |client: u8, starts: u64, takes: u64| {
            sleep(Duration::from_millis(starts)).await;
            let Some(mut ticket) = request(client, "GET /").admit(&limiter).await else { return false };
            sleep(Duration::from_millis(takes)).await;
            ticket.on_reply(Reply::Answered(StatusCode::OK, &HeaderMap::new()), limiter.now()).await;
            true
        };
        // The first client's turns are at 0, 1, 2 and 3 s. The third client has the place at 2 s.
        let requests = [(1, 0, 100), (1, 200, 100), (1, 201, 100), (1, 202, 100), (2, 500, 100), (3, 1900, 200)];
        let passed = join_all(requests.map(|(client, starts, takes)| work(client, starts, takes))).await;
        assert_eq!(passed, [true, true, false, true, true, true], "{shared}");
        assert_eq!(limiter.rules()[1].stats.totals(), [5, 0, 1, 0]);
    }
}

#[test]
fn a_request_that_will_be_held_is_not_refused_for_a_place_that_is_taken_now() {
    let limiter = limiter("rule.own = { limit = '1/s', algorithm = 'leaky-bucket' }; rule.all.concurrency = 1");
    let _running = request(1, "GET /").ticket(&limiter, START).unwrap();
    let held = request(1, "GET /").ticket(&limiter, START).unwrap();
    assert_eq!((held.send_at(), held.is_complete()), (START + SECOND, false));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_advertises_no_budget() {
    for (rules, reset) in [
        ("rule.a = { limit = '60/day', quota_headers = 'x-ratelimit' }; rule.b.limit = '1/10min'", "600"),
        ("rule.a = { limit = '60/h', cost = 40, quota_headers = 'x-ratelimit' }", "3600"),
    ] {
        let limiter = limiter(rules);
        let any = request(1, "GET /");
        any.admit(&limiter).await.unwrap();
        let response = limiter.admit(&any.facts(&limiter), |_| {}).await.err().unwrap().to_response();
        let headers =
            ["x-ratelimit-remaining", "x-ratelimit-reset", "retry-after"].map(|name| &response.headers()[name]);
        assert_eq!(headers, ["0", reset, reset]);
    }
}

#[test]
fn requests_that_a_clients_own_places_refuse_use_up_no_shared_turn() {
    let limiter =
        limiter("rule.all = { limit = '1/s', burst = 1, max_wait = '3s', key = 'global' }; rule.own.concurrency = 2");
    let flood: Vec<_> = (0..9).filter_map(|_| request(1, "GET /").ticket(&limiter, START).ok()).collect();
    assert_eq!(flood.len(), 2);
    assert_eq!(request(2, "GET /").ticket(&limiter, START).unwrap().send_at(), START + 2 * SECOND);
}
