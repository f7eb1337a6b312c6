//! One set of scenarios against every store, and what only sharing has.

use crate::support::*;

/// A timeout that a busy machine does not reach.
pub fn store(url: &str) -> String {
    format!("store = {{ redis = '{url}', timeout = '20s' }}")
}

const RULES: &str = "
    rule.token = { match.path = '/token', limit = '5/365day', burst = 5 }
    rule.leaky = { match.path = '/leaky', limit = '1/day', algorithm = 'leaky-bucket' }
    rule.fixed = { match.path = '/fixed', limit = '5/3650day', algorithm = 'fixed-window' }
    rule.sliding = { match.path = '/sliding', limit = '100/day' }
    rule.costly = { match.path = '/costly', limit = '10/day', cost = 4 }
    rule.own = { match.path = '/both', limit = '2/day' }
    rule.common = { match.path = '/both', limit = '5/day', key = 'global' }
    rule.spare = { match.path = ['/both', '/spare'], limit = '4/day' }
    rule.login = { match.path = '/login', limit = '5/15min', count_status = 401, ban_for = '1h', max_wait = '1min' }
    rule.debt = { match.path = '/debt', limit = '10/h', cost_header = 'X-Cost' }
    rule.time = { match.path = '/time', app_time = '100ms/h' }
    rule.held = { match.path = '/held', limit = '1/300ms', algorithm = 'leaky-bucket', max_wait = '5s' }";

fn scenarios(store: &str, nodes: usize) {
    let app = App::start();
    let nodes: Vec<_> = (0..nodes).map(|_| Proxy::before(&app, &format!("{store}; {RULES}"))).collect();
    let node = |index: usize| &nodes[index % nodes.len()];
    let passed = |client, requests: usize, path: &str| {
        let threads = requests.min(100);
        let send = |index| {
            (0..requests / threads).filter(|_| node(index).status_from(client, &format!("GET {path}")) != 429).count()
        };
        at_once(threads, send).iter().sum::<usize>()
    };
    assert_eq!(["/token", "/leaky", "/fixed", "/costly"].map(|path| passed(1, 100, path)), [5, 1, 5, 2]);
    assert_eq!(passed(1, 1000, "/sliding"), 100);

    // All or none, across keys: the last client is refused by the common rule, and keeps its own budget.
    assert_eq!(
        [1, 2, 3].map(|client| (0..20).filter(|&index| node(index).status_from(client, "GET /both") == 200).count()),
        [2, 2, 1]
    );
    assert_eq!([1, 3].map(|client| passed(client, 20, "/spare")), [2, 3]);

    assert_eq!(passed(1, 100, "/login"), 100);
    let failures = at_once(100, |_| node(0).status("GET /login?status=401&sleep=50"));
    assert_eq!(count(&failures, 401), 5);
    let waits = [1, 2].map(|index| node(index).ask("GET /login").number("retry-after"));
    assert!(waits[0] > 3400, "{waits:?}");
    assert!(waits[1] <= waits[0], "{waits:?}");
    assert!(waits[0] <= 3600, "{waits:?}");

    assert_eq!([node(0).status("GET /debt?cost=1000"), node(0).status("GET /time?sleep=300")], [200; 2]);
    assert!((36_000..=36_360).contains(&node(1).ask("GET /debt").number("retry-after")));
    assert!(node(1).ask("GET /time").number("retry-after") > 7000);

    let started = std::time::Instant::now();
    assert!(passed(1, 4, "/held") == 4);
    assert!(started.elapsed().as_millis() >= 900);
}

fn assert_all_keys_expire(redis: &Redis) {
    let keys: Vec<String> = redis.ask("KEYS *");
    assert!(
        keys.iter().all(|key| key.contains("penstock:v1:") && redis.ask::<i64>(&format!("PTTL {key}")) != -1),
        "{keys:?}"
    );
}

#[test]
fn the_scenarios_hold_in_memory() {
    scenarios("store.file = false", 1);
}

#[test]
#[ignore = "needs redis-server"]
fn the_scenarios_hold_across_three_nodes_on_one_redis() {
    let redis = Redis::start();
    scenarios(&store(&redis.url()), 3);
    assert!(redis.ask::<u64>("DBSIZE") > 10);
    assert_all_keys_expire(&redis);
}

#[test]
#[ignore = "needs redis-server"]
fn the_scenarios_hold_across_three_nodes_on_a_cluster() {
    let (shards, url) = Redis::cluster(0);
    scenarios(&store(&url), 3);
    assert!(shards.iter().filter(|shard| shard.ask::<u64>("DBSIZE") > 1).count() >= 2);
    shards.iter().for_each(assert_all_keys_expire);
}

#[test]
#[ignore = "needs redis-server"]
fn a_flood_is_answered_without_redis_and_an_operator_reaches_every_node() {
    let (app, redis) = (App::start(), Redis::start());
    let [one, other] =
        [(); 2].map(|()| Proxy::before(&app, &format!("{}; {ADMIN}; rule.a.limit = '2/day'", store(&redis.url()))));
    let started = std::time::Instant::now();
    assert_eq!(one.passes(2000, "GET /"), 2);
    assert!(redis.info("cmdstat_evalsha:calls=") <= 5 + started.elapsed().as_secs());

    assert_eq!(other.api("inspect", r#"{"key": "127.0.0.1"}"#).json()["rules"][0]["remaining"], 0);
    other.api("reset", r#"{"key": "127.0.0.1"}"#);
    eventually("the reset arrives", || one.status("GET /") == 200);
    let bans = || one.api("status", "").json()["bans"].as_array().unwrap().len();
    other.api("ban", r#"{"address": "127.0.0.2", "for": "1h"}"#);
    eventually("the ban arrives", || bans() == 1);
    assert_eq!(one.status_from(2, "GET /"), 429);
    assert_all_keys_expire(&redis);
    other.api("unban", r#"{"address": "127.0.0.2"}"#);
    eventually("it is lifted", || one.status_from(2, "GET /") == 200);
}

#[test]
#[ignore = "needs redis-server"]
fn a_flushed_script_is_sent_again_and_reloads_keep_one_connection() {
    let (app, redis) = (App::start(), Redis::start());
    let config = |limit| {
        format!(
            "upstream = '{}'; {}; rule.a = {{ limit = '{limit}/365day', burst = {limit} }}",
            app.address,
            store(&redis.url())
        )
    };
    let proxy = Proxy::start(&config(4));
    assert_eq!(proxy.passes(2, "GET /"), 2);
    redis.ask::<()>("SCRIPT FLUSH");
    assert_eq!(proxy.passes(9, "GET /"), 2);
    let connections = redis.info("total_connections_received:");
    (0..100).for_each(|_| proxy.reload(&config(7)));
    assert_eq!((redis.info("total_connections_received:"), proxy.passes(9, "GET /")), (connections + 1, 3));
}

#[test]
#[ignore = "needs redis-server and faketime"]
fn nodes_whose_clocks_differ_share_one_limit() {
    let (app, redis) = (App::start(), Redis::start());
    let nodes = ["-10", "+2h"].map(|offset| {
        let folder =
            folder_with(&format!("upstream = '{}'; {}; rule.a.limit = '6/h'", app.address, store(&redis.url())));
        Proxy::launch(&mut crate::peers::with_fake_clock(folder.path(), offset), folder)
    });
    assert_eq!((0..20).map(|index| nodes[index % 2].passes(1, "GET /")).sum::<usize>(), 6);
    assert!(nodes.iter().all(|node| (3400..=3600).contains(&node.ask("GET /").number("retry-after"))));
}

#[test]
#[ignore = "needs redis-server"]
fn tls_and_a_user_work_and_the_password_is_never_shown() {
    let (app, certificate, port) = (App::start(), Certificate::new("localhost"), free_port());
    let tls = format!(
        "tls-port {port}; tls-cert-file {:?}; tls-key-file {:?}; tls-auth-clients no",
        certificate.file("pem"),
        certificate.file("key")
    );
    let manual = std::fs::read_to_string(source("docs/several-nodes.md")).unwrap();
    let rights = manual.split_once(">PASSWORD ").unwrap().1.lines().next().unwrap();
    let redis = Redis::on(free_port(), &format!("{tls}; user limiter on >hunter/2@ {rights}"));
    for (password, status) in [("hunter/2@", 200), ("hunter3", 503)] {
        let store = format!(
            "store = {{ redis = 'rediss://limiter:{password}@localhost:{port}/3', timeout = '20s', on_error = 'refuse' }}"
        );
        let folder = folder_with(&format!("upstream = '{}'; {store}; rule.a.limit = '99/day'", app.address));
        let proxy = Proxy::launch(penstock(folder.path()).env("SSL_CERT_FILE", certificate.file("pem")), folder);
        eventually(password, || {
            proxy.status("GET /") == status && (status == 200 || proxy.process.output().contains("is not usable"))
        });
        assert!(!proxy.process.output().contains("hunter"));
    }
    assert!(redis.info("db3:keys=") >= 1);
}
