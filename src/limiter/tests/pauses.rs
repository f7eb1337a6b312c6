//! Requests to an upstream that has asked for a pause.

use super::*;
use crate::request::Pausing;

fn pausing(rules: &str) -> (Limiter, Pause) {
    let limiter = Limiter::detached(Policy { has_pauses: true, ..policy(rules) });
    let pause = limiter.pause_of("app").unwrap();
    (limiter, pause)
}

/// Takes a request as far as its ticket, or the wait that it is told. It waits up to ten seconds for a pause.
async fn admit(limiter: &Limiter, pause: &Pause) -> Result<Ticket, Option<Span>> {
    let request = request(1, "GET /");
    let mut facts = request.facts(limiter);
    facts.pausing = pause.wait(facts.client.unwrap(), 10 * SECOND, &mut { Span::ZERO }).await;
    limiter.admit(&facts, |_| {}).await.map_err(|rejection| rejection.wait)
}

#[tokio::test(start_paused = true)]
async fn after_a_pause_requests_leave_in_order_at_the_rules_pace_with_no_burst() {
    for algorithm in ["leaky-bucket", "token-bucket"] {
        let (limiter, pause) =
            pausing(&format!("rule.a = {{ limit = '5/s', algorithm = '{algorithm}', max_wait = '9s' }}"));
        let started = Instant::now();
        pause.extend(3 * SECOND, limiter.now());
        let send = async |_| {
            admit(&limiter, &pause).await.unwrap().on_send(limiter.now());
            started.elapsed().as_millis()
        };
        assert_eq!(join_all((0..4).map(send)).await, [3000, 3200, 3400, 3600], "{algorithm}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_has_its_burst_back_only_when_it_could_have_filled_since_the_pause() {
    for (seconds_later, expected) in [(3, [0, 1, 2]), (12, [0, 0, 0])] {
        let (limiter, pause) = pausing("rule.a = { limit = '10/10s', max_wait = '20s' }");
        pause.extend(MINUTE, limiter.now());
        sleep(Duration::from_secs(60 + seconds_later)).await;
        let started = Instant::now();
        let send = async |_| {
            admit(&limiter, &pause).await.unwrap().on_send(limiter.now());
            started.elapsed().as_secs()
        };
        assert_eq!(join_all((0..3).map(send)).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_takes_nothing_from_a_quota() {
    let (limiter, pause) = pausing("rule.a = { limit = '3/day', burst = 3, max_wait = '1s' }");
    pause.extend(MINUTE, limiter.now());
    for _ in 0..5 {
        assert_eq!(admit(&limiter, &pause).await.err(), Some(Some(MINUTE)));
    }
    sleep(Duration::from_secs(55)).await;
    // These are withdrawn, as if another pause had begun while they were queued.
    for _ in 0..5 {
        drop(admit(&limiter, &pause).await.unwrap());
    }
    assert_eq!(passed(&limiter, 1, 5, limiter.now()), 3);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_in_a_pause_gives_the_longest_wait_and_a_denial_none() {
    for (limit, wait) in [("1/h", HOUR), ("1/s", MINUTE)] {
        let (limiter, pause) = pausing(&format!("rule.a.limit = '{limit}'"));
        send(&limiter, 1, limiter.now()).unwrap();
        pause.extend(MINUTE, limiter.now());
        assert_eq!(admit(&limiter, &pause).await.err(), Some(Some(wait)));
    }
    let (limiter, pause) = pausing("rule.a.deny = true");
    pause.extend(MINUTE, limiter.now());
    assert_eq!(admit(&limiter, &pause).await.err(), Some(None));
}

#[tokio::test(start_paused = true)]
async fn a_pause_only_grows_up_to_an_hour_and_a_wait_for_it_stays_within_its_bound() {
    let (limiter, pause) = pausing("rule.a.limit = '1/s'");
    assert_eq!(pause.extend(Span::ZERO, limiter.now()), None);
    assert_eq!(pause.extend(5 * SECOND, limiter.now()), Some(5 * SECOND));
    assert_eq!(pause.extend(SECOND, limiter.now()), None);
    let extend = async {
        sleep(Duration::from_secs(2)).await;
        pause.extend(DAY, limiter.now());
    };
    let (admitted, ()) = tokio::join!(admit(&limiter, &pause), extend);
    assert_eq!(admitted.err(), Some(Some(HOUR - 3 * SECOND)));

    let (limiter, pause) = pausing("rule.a.limit = '1/s'");
    let client = request(1, "GET /").facts(&limiter).client.unwrap();
    let mut waited = Span::ZERO;
    for expected in [Pausing::Ended(Span::ZERO), Pausing::TooLong(6 * SECOND)] {
        pause.extend(6 * SECOND, limiter.now());
        assert_eq!(pause.wait(client, 10 * SECOND, &mut waited).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_ends_at_once_when_the_pause_is_ended_or_a_shutdown_would_come_first() {
    for is_ended in [true, false] {
        let (limiter, pause) = pausing("rule.a.limit = '9/h'");
        let started = limiter.now();
        pause.extend(9 * SECOND, started);
        let interrupt = async {
            tokio::time::sleep(SECOND.into()).await;
            if is_ended {
                assert!(pause.end(limiter.now()));
            } else {
                limiter.state.shutdown.begin(started + 5 * SECOND);
            }
        };
        let (first, second, ()) = tokio::join!(admit(&limiter, &pause), admit(&limiter, &pause), interrupt);
        assert_eq!([first.err(), second.err()], [(!is_ended).then_some(Some(8 * SECOND)); 2]);
        assert_eq!(limiter.now() - started, SECOND);
    }
}
