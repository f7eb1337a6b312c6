//! Redis coming back, and one shard failing alone.

use crate::support::*;

const BANNING: &str = "rule.a = { limit = '5/15min', key = 'bearer', ban_for = '1h' }";

fn nodes(app: &App, url: &str, rules: &str) -> [Proxy; 2] {
    [(); 2].map(|()| Proxy::before(app, &format!("store = {{ redis = '{url}', timeout = '20s' }}; {ADMIN}; {rules}")))
}

fn wait_for_store(nodes: &[Proxy], up: bool) {
    eventually(if up { "Redis is back" } else { "the outage is noticed" }, || {
        nodes.iter().all(|node| node.metric("store_up") == f64::from(u8::from(up)))
    });
}

fn as_key(key: impl std::fmt::Display) -> String {
    format!("GET /\nAuthorization: Bearer {key}")
}

#[test]
#[ignore = "needs redis-server"]
fn ten_recoveries_give_no_key_more_and_bring_bans_to_the_other_node() {
    let app = App::start();
    let port = free_port();
    let mut redis = Some(Redis::on(port, ""));
    let nodes = nodes(&app, &format!("redis://127.0.0.1:{port}"), BANNING);
    let [one, other] = &nodes;
    wait_for_store(&nodes, true);
    one.api("ban", r#"{"address": "127.0.0.2", "for": "1h"}"#);
    assert_eq!(one.passes(5, &as_key("spent before")), 5);
    let mut greedy = 0;
    for round in 0..10 {
        // Redis keeps its data through every other outage, and loses it all in the rest.
        let keeps_data = round % 2 == 0;
        assert_eq!(one.passes(1, &as_key(format!("shared {round}"))), 1);
        // Both have seen that request, so the sum does not depend on which of them is back first.
        other.api("inspect", &format!(r#"{{"key": "shared {round}"}}"#));
        match &redis {
            Some(redis) if keeps_data => redis.ask::<()>("CONFIG SET maxmemory 1"),
            _ => redis = None,
        }
        wait_for_store(&nodes, false);
        for node in &nodes {
            greedy += node.passes(9, &as_key("greedy"));
            assert_eq!(node.passes(1, &as_key(format!("shared {round}"))), 1);
        }
        assert_eq!(nodes[round / 2 % 2].passes(9, &as_key(format!("banned {round}"))), 5);

        match &redis {
            Some(redis) => redis.ask::<()>("CONFIG SET maxmemory 0"),
            None => redis = Some(Redis::on(port, "")),
        }
        wait_for_store(&nodes, true);
        for node in &nodes {
            assert_eq!(node.passes(9, &as_key("greedy")), 0, "round {round}");
            assert!(node.ask(&as_key(format!("banned {round}"))).number("retry-after") > 3000, "round {round}");
        }
        assert_eq!(other.passes(9, &as_key(format!("shared {round}"))), 2, "each of three requests counts once");
    }
    assert_eq!(greedy, 10);
    assert_eq!(other.passes(9, &as_key("spent before")), 0);
    let [newcomer, _] = self::nodes(&app, &format!("redis://127.0.0.1:{port}"), BANNING);
    eventually("the operator's ban is there", || newcomer.status_from(2, "GET /") == 429);
}

#[test]
#[ignore = "needs redis-server"]
fn an_operators_flush_is_not_undone() {
    let (app, redis) = (App::start(), Redis::start());
    let nodes = nodes(&app, &redis.url(), BANNING);
    assert_eq!(nodes[0].passes(9, &as_key("k")), 5);
    redis.ask::<()>("FLUSHALL");
    eventually("both have probed", || redis.ask::<u64>("DBSIZE") == 2);
    redis.ask::<()>("CLIENT KILL TYPE normal");
    nodes[0].process.wait_for("is back");
    assert_eq!(nodes[1].passes(9, &as_key("k")), 5);
}

#[test]
#[ignore = "needs redis-server"]
fn one_full_or_dead_shard_leaves_the_other_shards_keys_exact() {
    let app = App::start();
    let (shards, url) = Redis::cluster(0);
    for shard in &shards {
        shard.ask::<()>("CONFIG SET cluster-require-full-coverage no");
    }
    let nodes = nodes(&app, &url, "rule.a = { limit = '5/day', key = 'bearer' }");
    wait_for_store(&nodes, true);
    // A key is on the second shard if its slot is in that shard's range.
    let is_affected = |key: &str| {
        let output = run(penstock(nodes[0].folder.path()).args([
            "explain",
            "--json",
            "-H",
            &format!("Authorization: Bearer {key}"),
            "/",
        ]));
        let explained: serde_json::Value = serde_json::from_str(&output).unwrap();
        let slot: u16 =
            shards[0].ask(&format!("CLUSTER KEYSLOT {}", explained["rules"][0]["fingerprint"].as_str().unwrap()));
        (5461..=10922).contains(&slot)
    };
    let check = |round: &str| {
        wait_for_store(&nodes, false);
        let keys: Vec<_> = (0..20).map(|number| format!("{round}{number}")).collect();
        for key in &keys {
            let passed: usize = nodes.iter().map(|node| node.passes(9, &as_key(key))).sum();
            assert_eq!(passed, if is_affected(key) { 10 } else { 5 }, "{key}");
        }
        assert!((1..20).contains(&keys.iter().filter(|key| is_affected(key)).count()));
    };
    shards[1].ask::<()>("CONFIG SET maxmemory 1");
    check("full");
    shards[1].ask::<()>("CONFIG SET maxmemory 0");
    wait_for_store(&nodes, true);
    shards[1].process.signal(Signal::KILL);
    check("dead");
    let log = nodes[0].process.output();
    assert_eq!(log.matches(&format!("127.0.0.1:{} is not usable", shards[1].port)).count(), 2, "{log}");
    assert_eq!((log.matches("is not usable").count(), log.matches("is back").count()), (2, 1), "{log}");
}

#[test]
#[ignore = "needs redis-server"]
fn a_sharded_server_behind_a_plain_url_is_logged_with_the_fix_and_the_limits_hold() {
    let app = App::start();
    let redis = Redis::on(free_port(), &format!("cluster-enabled yes; cluster-port {}", free_port()));
    redis.ask::<()>("CLUSTER ADDSLOTSRANGE 0 16383");
    let nodes = nodes(&app, &redis.url(), "rule.own.limit = '5/day'; rule.all = { limit = '7/day', key = 'global' }");
    wait_for_store(&nodes, true);
    let passed = |client| (0..20).filter(|index| nodes[index % 2].status_from(client, "GET /") == 200).count();
    assert_eq!([1, 2].map(passed), [5, 2]);
    nodes[0].process.wait_for("Write its URL as redis+cluster://");
    assert!(nodes[0].metric("store_errors_total") > 0.0);
}

#[test]
#[ignore = "needs redis-server"]
fn an_error_that_the_probe_does_not_share_is_logged_once_and_starts_no_outage() {
    let (app, redis) = (App::start(), Redis::start());
    let [node, _] = nodes(&app, &redis.url(), "rule.a.limit = '5/day'");
    redis.ask::<()>("LPUSH penstock:v1:{593ab0a3def091b0}:a:afe9ce3a other");
    assert_eq!(node.passes(20, "GET /"), 5);
    eventually("it counts as down", || node.metric("store_up") == 0.0);
    node.process.wait_for("set another `prefix`");
    let log = node.process.output();
    assert_eq!((log.matches("refuses some commands").count(), log.matches("is not usable").count()), (1, 0));
}

#[test]
#[ignore = "needs redis-server"]
fn limits_are_shared_again_after_slots_have_moved() {
    let app = App::start();
    let (shards, url) = Redis::cluster(0);
    let nodes = nodes(&app, &url, "rule.a = { limit = '5/day', key = 'bearer' }");
    wait_for_store(&nodes, true);
    // The first server keeps its first slot, and loses that of the nodes' markers.
    let marker = shards[0].ask::<Vec<String>>("KEYS *:node:*").remove(0);
    let slot: u16 = shards[0].ask(&format!("CLUSTER KEYSLOT {marker}"));
    let new_owner: String = shards[1].ask("CLUSTER MYID");
    shards[1].ask::<()>(&format!("CLUSTER SETSLOT {slot} NODE {new_owner}"));
    shards[1].ask::<()>("CLUSTER BUMPEPOCH");
    eventually("the nodes have markers in another slot", || {
        let markers: Vec<String> = shards[0].ask("KEYS *:node:*");
        markers.iter().filter(|name| shards[0].ask::<u16>(&format!("CLUSTER KEYSLOT {name}")) != slot).count() == 2
    });
    for key in 0..20 {
        assert_eq!(nodes.iter().map(|node| node.passes(9, &as_key(key))).sum::<usize>(), 5);
    }
    assert!(!nodes[0].process.output().contains("is not usable"));
}

#[test]
#[ignore = "needs redis-server"]
fn a_node_that_stops_as_redis_comes_back_first_sends_all_that_it_counted() {
    let (app, redis) = (App::start(), Redis::start());
    let [node, _] = nodes(&app, &redis.url(), BANNING);
    redis.ask::<()>("CONFIG SET maxmemory 1");
    node.process.wait_for("is not usable");
    let mut wire = connect(node.address);
    for key in 0..1500 {
        wire.ask(&as_key(key));
    }
    redis.ask::<()>("CONFIG SET maxmemory 0");
    let counted = || redis.ask::<Vec<String>>("KEYS *:a:*").len();
    let started = std::time::Instant::now();
    while counted() == 0 {
        assert!(started.elapsed() < TIMEOUT);
    }
    redis.ask::<()>("CLIENT PAUSE 300");
    node.stop(Signal::TERM);
    assert_eq!(counted(), 1500);
}
