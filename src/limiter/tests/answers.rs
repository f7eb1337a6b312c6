//! Charges that wait for an answer: stated costs, and the app's time.

use http::Response;

use super::*;
use crate::config::Streams;

fn answered(limiter: &Limiter, content_type: &str, now: Timestamp) -> (Ticket, Response<()>) {
    let mut ticket = request(1, "GET /").ticket(limiter, now).unwrap();
    let response = Response::builder().header("content-type", content_type).body(()).unwrap();
    ticket.on_send(now);
    drop(ticket.on_reply(Reply::Answered(StatusCode::OK, response.headers()), now));
    (ticket, response)
}

/// One request whose answer states its cost in both ways.
fn spend(limiter: &Limiter, cost: u64, now: Timestamp) -> Result<(), Span> {
    let mut ticket = request(1, "GET /").ticket(limiter, now)?;
    let response = Response::builder().header("content-type", "application/json").header("x-cost", cost);
    ticket.on_send(now);
    drop(ticket.on_reply(Reply::Answered(StatusCode::OK, response.headers_ref().unwrap()), now));
    ticket.on_data(format!("{{\"n\": {cost}}}").as_bytes());
    ticket.on_body_end(now);
    Ok(())
}

const SOURCES: [&str; 2] = ["cost_field = 'n'", "cost_header = 'X-Cost'"];

#[test]
fn an_overrun_is_a_debt_in_a_bucket_and_ends_with_a_window() {
    let now = START + 10 * MINUTE;
    for source in SOURCES {
        for (algorithm, wait) in [
            ("token-bucket", 2 * HOUR + MINUTE),
            ("leaky-bucket", 3 * HOUR),
            ("fixed-window", 50 * MINUTE),
            ("sliding-window", HOUR),
        ] {
            let limiter = limiter(&format!("[rule.a]; limit = '60/h'; algorithm = '{algorithm}'; {source}"));
            assert_eq!(spend(&limiter, 180, now), Ok(()));
            assert_eq!(spend(&limiter, 1, now), Err(wait), "{algorithm}, {source}");
            assert_eq!(spend(&limiter, 1, now + wait), Ok(()), "{algorithm}, {source}");
        }
    }
}

#[test]
fn a_request_that_costs_nothing_in_advance_needs_one_token_left() {
    for source in SOURCES {
        for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
            let limiter = limiter(&format!("[rule.a]; limit = '10/h'; algorithm = '{algorithm}'; cost = 0; {source}"));
            let passed = [9, 0, 0, 1, 0].map(|cost| spend(&limiter, cost, START).is_ok());
            assert_eq!(passed, [true, true, true, true, false], "{algorithm}, {source}");
        }
    }
}

#[test]
fn a_leaky_bucket_still_gives_turns_and_a_stated_cost_puts_off_the_later_ones() {
    let limiter = limiter("[rule.a]; limit = '10/s'; algorithm = 'leaky-bucket'; cost = 0; cost_field = 'n'");
    let (mut first, _) = answered(&limiter, "application/json", START);
    assert_eq!(send(&limiter, 1, START), Ok(START + 100 * MILLISECOND));
    first.on_data(b"{\"n\": 5}");
    first.on_body_end(START);
    assert_eq!(send(&limiter, 1, START), Ok(START + 600 * MILLISECOND));
}

#[test]
fn a_cost_is_reserved_until_the_body_ends_and_charged_if_that_is_cut_short() {
    let limiter = limiter("rule.a = { limit = '10/day', cost = 4, cost_field = 'n' }");
    let (mut whole, _) = answered(&limiter, "text/event-stream", START);
    let (mut cut_short, _) = answered(&limiter, "text/event-stream", START);
    for ticket in [&mut whole, &mut cut_short] {
        ticket.on_data(b"data: {\"n\": 1}\n\n");
    }
    assert_eq!(spend(&limiter, 0, START), Err(SECOND));
    whole.on_body_end(START);
    cut_short.on_end_at(START);
    let key = request(1, "GET /").keys(&limiter).unwrap()[0];
    assert_eq!(limiter.rules()[0].balance(key, None, START).unwrap().remaining, 10 - 1 - 4);
}

#[test]
fn an_answer_that_does_not_count_is_free_whatever_it_states() {
    let limiter = limiter("rule.a = { limit = '1/day', cost_field = 'n', count_status = 201 }");
    assert_eq!([5, 5].map(|cost| spend(&limiter, cost, START)), [Ok(()); 2]);
}

/// The app takes two seconds for each of three parts, and the client `client_takes`.
async fn app_time(content_type: &str, streams: Streams, client_takes: u64) -> u64 {
    let limiter = limiter("rule.a.app_time = '1min/day'");
    let (mut ticket, response) = answered(&limiter, content_type, limiter.now());
    ticket.watch_work(AppWork::new(&response, streams, limiter.clock(), limiter.now()));
    for _ in 0..3 {
        ticket.on_poll();
        sleep(Duration::from_secs(2)).await;
        ticket.on_data(b"part");
        sleep(Duration::from_millis(client_takes)).await;
    }
    ticket.on_body_end(limiter.now());
    let key = request(1, "GET /").keys(&limiter).unwrap()[0];
    let balance = limiter.rules()[0].balance(key, None, limiter.now()).unwrap();
    // To a tenth of a second, since a little has come back meanwhile.
    ((balance.size - balance.remaining) * crate::config::APP_TIME_TOKEN).div_ceil(100 * MILLISECOND) * 100
}

#[tokio::test(start_paused = true)]
async fn the_apps_time_lasts_to_the_end_unless_it_streams_or_has_waited_a_second_for_its_client() {
    assert_eq!(app_time("text/csv", Streams::Release, 100).await, 6300);
    assert_eq!(app_time("text/csv", Streams::Release, 600).await, 5000);
    assert_eq!(app_time("text/event-stream; charset=utf-8", Streams::Release, 0).await, 0);
    assert_eq!(app_time("text/csv", Streams::Hold, 600).await, 7800);
    assert_eq!(app_time("text/event-stream", Streams::Hold, 0).await, 6000);
}

#[test]
fn an_answer_that_ends_after_a_reload_is_charged_by_the_new_numbers() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        let rule = |limit| format!("[rule.a]; limit = '{limit}/day'; algorithm = '{algorithm}'; cost_field = 'n'");
        let before = limiter(&rule(10));
        let (mut ticket, _) = answered(&before, "application/json", START);
        let after = before.reload(policy(&rule(1000)), START);
        ticket.on_data(b"{\"n\": 500}");
        ticket.on_body_end(START);
        assert_eq!(spend(&after, 499, START), Ok(()));
        assert_eq!(spend(&after, 1, START), Ok(()));
        assert!(spend(&after, 1, START).is_err(), "{algorithm}");
    }
}
