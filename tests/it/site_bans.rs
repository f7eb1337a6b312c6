//! Traps, and other rules that ban an address from the whole site.

use std::fs;

use crate::support::*;

const TRAP: &str = "rule.trap = { match.path = ['/.env', '/.git'], deny = true, ban_for = '1h', ban_scope = 'site' }";

#[test]
fn a_trap_bans_the_address_everywhere_until_an_operator_lifts_that() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("{ADMIN}; log.access = 'access'; {TRAP}"));
    for lift in [("unban", r#"{"address": "127.0.0.0/24"}"#), ("reset", r#"{"key": "127.0.0.2"}"#)] {
        assert_eq!(proxy.status_from(2, "GET /.git/config\nSec-Fetch-Site: none"), 403);
        let refusal = connect_from(2, proxy.address).ask("GET /");
        assert_eq!(refusal.status(), 429);
        assert!((3500..=3600).contains(&refusal.number("retry-after")));
        assert_eq!(proxy.status_from(3, "GET /"), 200);
        assert_eq!(proxy.api("status", "").json()["rules"][0]["site_bans"][0]["address"], "127.0.0.2");
        assert_eq!(proxy.api("inspect", r#"{"key": "127.0.0.2"}"#).json()["banned_by"], "trap");
        assert_eq!(proxy.metric("site_bans{rule='trap'}"), 1.0);
        assert_eq!(proxy.api(lift.0, lift.1).status(), 200);
        assert_eq!(proxy.status_from(2, "GET /"), 200);
    }
    eventually("it is logged", || {
        fs::read_to_string(proxy.path("access")).unwrap().contains("rule=trap outcome=banned")
    });
}

#[test]
fn a_trap_bans_nobody_for_what_a_page_caused_and_no_proxy_or_exempt_address() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("{TRUST_LOOPBACK}; client.exempt = '2001:db8::1'; {TRAP}"));
    for (client, request) in [
        (2, "GET /.env\nReferer: http://test/post"),
        (3, "GET /.env\nSec-Fetch-Site: same-origin"),
        (4, "GET /.env\nSec-Fetch-Site: cross-site"),
        (5, "GET /.env\nAccept: image/avif,image/webp,*/*;q=0.8"),
        (1, "GET /.env"),
        (1, "GET /.env\nX-Forwarded-For: unknown"),
    ] {
        assert_eq!([proxy.status_from(client, request), proxy.status_from(client, "GET /")], [403, 200], "{request}");
    }
    assert_eq!(proxy.status("GET /.env\nX-Forwarded-For: 2001:db8::2"), 403);
    let statuses = ["2001:db8::3", "2001:db8::1", "2001:db8:1::1"]
        .map(|client| proxy.status(&format!("GET /\nX-Forwarded-For: {client}")));
    assert_eq!(statuses, [429, 200, 200]);
}

#[test]
fn a_limit_bans_from_the_site_and_a_dry_run_does_not() {
    let app = App::start();
    let rule = |name, dry_run| {
        format!(
            "rule.{name} = {{ match.path = '/{name}', limit = '1/day', ban_for = '1h', ban_scope = 'site', dry_run = {dry_run} }}"
        )
    };
    let proxy = Proxy::before(&app, &format!("{}; {}", rule("login", false), rule("trial", true)));
    let requests = ["GET /trial", "GET /trial", "GET /login", "GET /", "GET /login\nReferer: http://test/", "GET /"];
    assert_eq!(requests.map(|request| proxy.status(request)), [200, 200, 200, 200, 429, 429]);
}

#[test]
fn bans_outlive_a_crash_and_a_restart_and_end_with_their_rule() {
    let app = App::start();
    let config = |rules: &str| format!("upstream = '{}'; {ADMIN}; store.file = 'state'; {rules}", app.address);
    let proxy = Proxy::start(&config(TRAP));
    assert_eq!([2, 3].map(|client| proxy.status_from(client, "GET /.env")), [403; 2]);
    eventually("they are saved", || {
        let saved = ["state.journal", "state"].map(|name| fs::read(proxy.path(name)).unwrap_or_default()).concat();
        String::from_utf8_lossy(&saved).contains("127.0.0.3/32") && proxy.path("state").exists()
    });
    let proxy = Proxy::in_folder(proxy.stop(Signal::KILL));
    assert_eq!([2, 3].map(|client| proxy.status_from(client, "GET /")), [429; 2]);
    proxy.api("unban", r#"{"address": "127.0.0.3"}"#);
    proxy.reload(&config(&format!("{NO_LIMIT}; {TRAP}")));
    let proxy = Proxy::in_folder(proxy.stop(Signal::TERM));
    assert_eq!([2, 3].map(|client| proxy.status_from(client, "GET /")), [429, 200]);
    proxy.reload(&config(NO_LIMIT));
    assert_eq!(proxy.status_from(2, "GET /"), 200);
}

#[test]
fn a_flood_of_trapped_addresses_is_bounded_and_leaves_operators_bans_alone() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("{ADMIN}; {TRUST_LOOPBACK}; store.max_keys = 1000; {TRAP}"));
    proxy.api("ban", r#"{"address": "127.0.0.2", "for": "1min"}"#);
    let mut wire = connect(proxy.address);
    for number in 0..1500 {
        wire.ask(&format!("GET /.env\nX-Forwarded-For: 2001:db8:{number:x}::1"));
    }
    assert_eq!(proxy.metric("site_bans{rule='trap'}"), 1000.0);
    assert_eq!([proxy.status_from(2, "GET /"), proxy.status("GET /\nX-Forwarded-For: 2001:db8:5db::1")], [429; 2]);
}

#[test]
fn replay_counts_what_a_ban_would_have_refused() {
    let folder = folder_with(&format!("upstream = 'app:80'; {TRAP}"));
    let line = |(second, path)| {
        format!("192.0.2.1 - - [01/Feb/2025:{second} +0000] \"GET {path} HTTP/1.1\" 200 1 \"-\" \"-\"\n")
    };
    let log = [("12:00:00", "/"), ("12:00:01", "/.env"), ("12:00:02", "/"), ("13:00:02", "/")].map(line).concat();
    fs::write(folder.path().join("log"), log).unwrap();
    let summary: serde_json::Value =
        serde_json::from_str(&run(penstock(folder.path()).args(["replay", "--json", "log"]))).unwrap();
    assert_eq!(summary["refused"], 2);
}

#[test]
#[ignore = "needs redis-server"]
fn nodes_that_share_redis_share_bans_and_give_back_those_that_it_loses() {
    let app = App::start();
    let redis = Redis::start();
    let (_shards, cluster) = Redis::cluster(0);
    for url in [redis.url(), cluster] {
        let config = format!("{ADMIN}; {TRUST_LOOPBACK}; store = {{ redis = '{url}', timeout = '5s' }}; {TRAP}");
        let [one, other] = [(); 2].map(|()| Proxy::before(&app, &config));
        let mut wire = connect(one.address);
        for number in 0..1200 {
            wire.ask(&format!("GET /.env\nX-Forwarded-For: 2001:db8:{number:x}::1"));
        }
        assert_eq!(one.status_from(2, "GET /.env"), 403);
        eventually("the bans have crossed", || other.metric("site_bans{rule='trap'}") == 1201.0);
        assert_eq!(other.status_from(2, "GET /"), 429);
        other.api("unban", r#"{"address": "127.0.0.2"}"#);
        eventually("the ban is lifted", || one.status_from(2, "GET /") == 200);
        if url == redis.url() {
            redis.ask::<()>("FLUSHALL");
            eventually("they are put back", || redis.ask::<u64>("ZCARD penstock:v1:{bans:trap}:members") == 1200);
            assert!(redis.ask::<i64>("TTL penstock:v1:{bans:trap}:changes") > 3000);
        }
        let late = Proxy::before(&app, &config);
        eventually("a new node has them", || late.metric("site_bans{rule='trap'}") == 1200.0);
    }
}
