//! What a node asks of Redis stays bounded, and is not lost when clients or the node leave.

use std::time::Instant;

use futures_util::future::join_all;

use crate::{sharing::store, support::*};

fn counted_keys(redis: &Redis) -> usize {
    redis.ask::<Vec<String>>("KEYS *:a:*").len()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn a_flood_on_many_streams_asks_once_a_second_after_its_first_moment() {
    let (app, redis, certificate) = (App::start(), Redis::start(), Certificate::new("localhost"));
    let proxy =
        Proxy::before(&app, &format!("{}; {}; rule.a.limit = '7/day'", store(&redis.url()), certificate.config()));
    let senders = join_all((0..20).map(|_| certificate.http2(proxy.tls_address()))).await;
    let flood = async || {
        let streams = senders.iter().flat_map(|sender| (0..50).map(move |_| ask_http2(sender, "GET /")));
        join_all(streams).await.into_iter().filter(|answer| answer.as_ref().unwrap().status() == 200).count()
    };
    // Redis answers none of them until all have come, as if it were far away.
    let slow_flood = async || {
        redis.ask::<()>("CLIENT PAUSE 700");
        flood().await
    };
    assert_eq!(slow_flood().await, 7);
    let scripts = redis.info("cmdstat_evalsha:calls=");
    assert!(scripts < 600, "{scripts}");
    let started = Instant::now();
    for _ in 0..2 {
        tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
        assert_eq!(slow_flood().await, 0);
    }
    assert!(redis.info("cmdstat_evalsha:calls=") <= scripts + 2 + started.elapsed().as_secs());
}

#[test]
#[ignore = "needs redis-server"]
fn a_pause_of_the_node_itself_is_no_failure_of_redis() {
    let (app, redis) = (App::start(), Redis::start());
    let relay = Relay::to(local(redis.port));
    let store =
        format!("store = {{ redis = 'redis://{}', timeout = '2s', on_error = 'refuse' }}", relay.server.address);
    let proxy = Proxy::before(&app, &format!("{store}; rule.a.limit = '7/day'"));
    relay.set_delayed(true);
    let mut wire = connect(proxy.address);
    wire.send("GET /");
    eventually("it has asked", || counted_keys(&redis) == 1);
    proxy.process.signal(Signal::STOP);
    pause(2500);
    proxy.process.signal(Signal::CONT);
    pause(50);
    relay.set_delayed(false);
    assert_eq!(wire.read().status(), 200);
}

#[test]
#[ignore = "needs redis-server"]
fn invented_keys_are_counted_in_memory_once_a_node_has_made_its_share() {
    let (app, redis) = (App::start(), Redis::start());
    let config = format!(
        "store = {{ redis = '{}', timeout = '20s', max_keys = 100 }}; rule.a = {{ limit = '3/day', key = 'bearer', tier.t = {{ keys = 'quick', limit = '99/s' }} }}",
        redis.url()
    );
    let [flooded, other] = [(); 2].map(|()| Proxy::before(&app, &config));
    let as_key = |key: &str| format!("GET /\nAuthorization: Bearer {key}");
    assert_eq!(other.passes(2, &as_key("elsewhere")), 2);
    let mut wire = connect(flooded.address);
    for number in 0..1000 {
        assert_eq!(wire.ask(&as_key(&number.to_string())).status(), 200);
    }
    // A tier's short period does not end the rule's.
    pause(2100);
    flooded.status(&as_key("quick"));
    for number in 1000..1100 {
        wire.ask(&as_key(&number.to_string()));
    }
    assert!((100..=110).contains(&counted_keys(&redis)), "{}", counted_keys(&redis));
    assert_eq!(count(&at_once(20, |_| flooded.status(&as_key("late"))), 200), 3);
    assert_eq!(flooded.passes(9, &as_key("elsewhere")), 1, "a key that Redis has stays shared");
    flooded.process.wait_for("it counts further new keys in its own memory");
    flooded.stop(Signal::TERM);
    assert!(counted_keys(&redis) <= 110);
}

#[test]
#[ignore = "needs redis-server"]
fn only_changes_to_the_bans_are_fetched_and_those_of_the_first_release_are_found_too() {
    let (app, redis) = (App::start(), Redis::start());
    let end = jiff::Timestamp::now().as_microsecond() + 3_600_000_000;
    let bans: String = (0..9000).map(|number| format!(" {end} 10.0.{}.{}/32", number / 256, number % 256)).collect();
    redis.ask::<()>(&format!("ZADD penstock:v1:bans{bans}"));
    let [one, other] = [(); 2].map(|()| Proxy::before(&app, &format!("{}; {ADMIN}; {NO_LIMIT}", store(&redis.url()))));
    for node in [&one, &other] {
        eventually("it has them all", || node.api("status", "").json()["bans"].as_array().unwrap().len() == 9000);
    }
    let sent = redis.info("total_net_output_bytes:");
    one.api("ban", r#"{"address": "127.0.0.2", "for": "1h"}"#);
    eventually("the ban arrives", || other.status_from(2, "GET /") == 429);
    one.api("unban", r#"{"address": "127.0.0.2"}"#);
    eventually("it is lifted", || other.status_from(2, "GET /") == 200);
    assert!(redis.info("total_net_output_bytes:") - sent < 100_000);

    redis.ask::<()>(&format!("ZADD penstock:v1:bans {end} 127.0.0.3/32"));
    eventually("a ban that is not listed as a change arrives", || other.status_from(3, "GET /") == 429);
}

#[test]
#[ignore = "needs redis-server"]
fn a_client_that_leaves_while_redis_decides_loses_neither_its_tokens_nor_its_turn() {
    let (app, redis) = (App::start(), Redis::start());
    let relay = Relay::to(local(redis.port));
    let proxy = Proxy::before(
        &app,
        &format!(
            "{}; {ADMIN}; rule.a = {{ limit = '5/day', key = 'global' }}; \
             rule.b = {{ limit = '1/h', algorithm = 'leaky-bucket', max_wait = '90min' }}",
            store(&format!("redis://{}", relay.server.address))
        ),
    );
    assert_eq!(proxy.status("GET /"), 200);
    let scripts = redis.info("cmdstat_evalsha:calls=");
    relay.set_delayed(true);
    let mut wire = connect(proxy.address);
    wire.send("GET /");
    eventually("Redis has charged it", || redis.info("cmdstat_evalsha:calls=") > scripts);
    drop(wire);
    eventually("it has left", || proxy.metric("connections") == 0.0);
    relay.set_delayed(false);
    eventually("the refund is made", || redis.info("cmdstat_evalsha:calls=") > scripts + 1);
    assert_eq!(proxy.api("inspect", r#"{"key": "global", "rule": "a"}"#).json()["rules"][0]["remaining"], 4);

    // There is one turn within `max_wait`, so without it this would be refused.
    let mut next = connect(proxy.address);
    next.send("GET /");
    eventually("the next is held", || proxy.metric("decisions_total{rule='b',outcome='held'}") == 1.0);
}

#[test]
#[ignore = "needs redis-server"]
fn what_a_shutdown_cuts_off_is_charged_in_redis() {
    let (app, redis) = (App::start(), Redis::start());
    let config = format!(
        "{}; timeouts.shutdown = '100ms'; rule.a = {{ limit = '500/day', count_status = [200, 401] }}",
        store(&redis.url())
    );
    let proxy = Proxy::before(&app, &config);
    // They are more than can be in flight at once.
    let mut wires: Vec<_> = (0..300).map(|_| connect(proxy.address)).collect();
    for wire in &mut wires {
        wire.send("GET /?gate");
    }
    app.wait_for_running(300);
    redis.ask::<()>("CLIENT PAUSE 500");
    proxy.stop(Signal::TERM);
    assert_eq!(Proxy::before(&app, &config).passes(500, "GET /"), 200);
}

#[test]
#[ignore = "needs redis-server"]
fn a_rule_that_is_changed_to_remember_longer_has_redis_keep_its_keys_longer() {
    let (app, redis) = (App::start(), Redis::start());
    let config = |limit| format!("upstream = '{}'; {}; rule.a.limit = '{limit}'", app.address, store(&redis.url()));
    let proxy = Proxy::start(&config("5/h"));
    assert_eq!(proxy.status("GET /"), 200);
    proxy.reload(&config("5/day"));
    eventually("it expires later", || redis.ask::<i64>("TTL penstock:v1:{593ab0a3def091b0}:a:afe9ce3a") > 80_000);
}
