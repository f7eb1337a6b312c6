//! Redis failing, in each way that it does.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::support::*;

fn node(app: &App, url: &str, on_error: &str) -> Proxy {
    let store = format!("store = {{ redis = '{url}', timeout = '1s', on_error = '{on_error}' }}");
    Proxy::before(app, &format!("{store}; {ADMIN}; rule.a = {{ limit = '5/day', key = 'path' }}"))
}

fn wait_for_store(proxy: &Proxy, up: bool) {
    eventually(if up { "Redis is back" } else { "the outage is noticed" }, || {
        proxy.metric("store_up") == f64::from(u8::from(up))
    });
}

/// Waits until the nodes pass one limit between them, on each of several new keys.
fn wait_for_sharing(nodes: &[Proxy], round: &str) {
    let mut keys = 0..;
    eventually("limits are shared", || {
        keys.by_ref()
            .take(8)
            .all(|key| nodes.iter().map(|node| node.passes(6, &format!("GET /{round}/{key}"))).sum::<usize>() == 5)
    });
}

#[test]
#[ignore = "needs redis-server"]
fn each_policy_applies_while_redis_is_down_at_start_and_it_is_found_later() {
    let (app, port) = (App::start(), free_port());
    let nodes = ["local", "allow", "refuse"].map(|policy| node(&app, &format!("redis://127.0.0.1:{port}"), policy));
    let statuses = nodes.each_ref().map(|node| (0..7).map(|_| node.status("GET /")).collect::<Vec<_>>());
    assert_eq!(statuses, [[200, 200, 200, 200, 200, 429, 429], [200; 7], [503; 7]]);
    let _redis = Redis::on(port, "");
    wait_for_sharing(&nodes, "after");
    nodes[0].process.wait_for("is back");
    let log = nodes[0].process.output();
    assert_eq!((log.matches("is not usable").count(), log.matches("is back").count()), (1, 1));
}

#[test]
#[ignore = "needs redis-server"]
fn a_lost_reply_is_not_charged_twice_and_the_node_goes_on_from_what_it_saw() {
    let (app, redis) = (App::start(), Redis::start());
    let relay = Relay::to(local(redis.port));
    let (cut_off, direct) =
        (node(&app, &format!("redis://{}", relay.server.address), "local"), node(&app, &redis.url(), "refuse"));
    assert_eq!(cut_off.passes(2, "GET /"), 2);
    relay.set_mute(true);
    assert_eq!(cut_off.passes(1, "GET /"), 1);
    wait_for_store(&cut_off, false);
    assert_eq!((cut_off.passes(9, "GET /"), direct.passes(9, "GET /")), (2, 2));
    relay.set_mute(false);
    wait_for_sharing(&[cut_off, direct], "after");
}

#[test]
#[ignore = "needs redis-server"]
fn a_redis_that_is_full_or_demoted_is_an_outage_until_it_is_not() {
    let (app, redis) = (App::start(), Redis::start());
    let proxy = node(&app, &redis.url(), "local");
    let demote = format!("REPLICAOF 127.0.0.1 {}", free_port());
    for (path, fault, cure) in
        [("full", "CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"), ("demoted", &demote, "REPLICAOF NO ONE")]
    {
        redis.ask::<()>(fault);
        assert_eq!(proxy.passes(9, &format!("GET /{path}")), 5);
        wait_for_store(&proxy, false);
        redis.ask::<()>(cure);
        wait_for_store(&proxy, true);
    }
}

/// Kills a primary while clients are being served.
fn survives(url: &str, primary: &Redis) {
    let app = App::start();
    let (nodes, done) = ([(); 2].map(|()| node(&app, url, "local")), AtomicBool::new(false));
    wait_for_sharing(&nodes, "before");
    std::thread::scope(|scope| {
        let failover = scope.spawn(|| {
            primary.process.signal(Signal::KILL);
            nodes.iter().for_each(|node| node.process.wait_for("is not usable"));
            wait_for_sharing(&nodes, "after");
            done.store(true, SeqCst);
        });
        for key in (0..).take_while(|_| !failover.is_finished()) {
            assert_eq!(nodes[key % 2].status(&format!("GET /load/{key}")), 200);
            pause(5);
        }
    });
    assert!(done.load(SeqCst));
}

#[test]
#[ignore = "needs redis-server"]
fn sharing_resumes_after_sentinel_replaces_the_primary() {
    let (servers, url) = Redis::with_sentinel();
    survives(&url, &servers[0]);
}

#[test]
#[ignore = "needs redis-server"]
fn sharing_resumes_after_a_cluster_replaces_a_shards_primary() {
    let (servers, url) = Redis::cluster(1);
    survives(&url, &servers[1]);
}
