//! Who is counted, and what a refused client is told.

use std::time::{Duration, Instant};

use crate::support::*;

#[test]
fn a_client_over_its_limit_is_told_truly_when_to_come_back() {
    let app = App::start();
    let proxy = Proxy::before(&app, "rule.a.limit = '3/min'");
    let started = Instant::now();
    let mut answers = at_once(4, |_| proxy.ask("GET /"));
    answers.sort_by_key(Message::status);
    assert_eq!(answers.iter().map(Message::status).collect::<Vec<_>>(), [200, 200, 200, 429]);
    let refusal = &answers[3];
    let exact: f64 = refusal.header("x-retry-in").unwrap().trim_end_matches('s').parse().unwrap();
    assert!(exact <= 20.0, "{exact}");
    assert!(exact >= 20.0 - started.elapsed().as_secs_f64(), "{exact}");
    assert_eq!(refusal.number("retry-after"), exact.ceil() as u64);
    assert_eq!((refusal.header("cache-control"), refusal.text().as_str()), (Some("no-store"), "Too Many Requests"));
    assert_eq!(proxy.status_from(2, "GET /"), 200);
}

#[test]
fn held_requests_leave_no_sooner_than_their_turns() {
    for (rule, turns) in [("algorithm = 'leaky-bucket'", [0, 200, 400, 600, 800]), ("burst = 3", [0, 0, 0, 200, 400])] {
        let app = App::start();
        let proxy = Proxy::before(&app, &format!("[rule.a]; limit = '1/200ms'; max_wait = '1s'; {rule}"));
        let started = Instant::now();
        assert_eq!(at_once(5, |_| proxy.status("GET /")), [200; 5]);
        let mut times = app.times();
        times.sort();
        assert!(times.iter().zip(turns).all(|(time, turn)| *time - started >= Duration::from_millis(turn)), "{rule}");
    }
}

#[test]
fn a_held_client_that_leaves_is_not_forwarded_and_its_turn_is_reused() {
    let app = App::start();
    let proxy = Proxy::before(
        &app,
        &format!("{ADMIN}; [rule.a]; limit = '1/h'; algorithm = 'leaky-bucket'; max_wait = '90min'"),
    );
    assert_eq!(proxy.status("GET /"), 200);
    for body in [0, 20_000, 0] {
        let mut wire = connect(proxy.address);
        wire.send(&format!("POST /\nContent-Length: {body}")).write(vec![b'x'; body]);
        eventually("it is held", || proxy.metric("held_requests") == 1.0);
        assert_eq!(proxy.status("GET /"), 429);
        drop(wire);
        eventually("it is let go", || proxy.metric("held_requests") == 0.0);
    }
    assert_eq!(app.requests().len(), 1);
}

#[test]
fn only_a_trusted_peer_names_the_client() {
    let app = App::start();
    let proxy =
        Proxy::start(&format!("listen = ':0'; upstream = '{}'; {TRUST_LOOPBACK}; rule.a.limit = '1/h'", app.address));
    let from = |peer, chain: &str| proxy.status_from(peer, &format!("GET /\nX-Forwarded-For: {chain}"));
    assert_eq!([from(2, "192.0.2.1"), from(2, "192.0.2.2"), from(3, "192.0.2.2")], [200, 429, 200]);
    assert_eq!(
        [from(1, "192.0.2.1, 198.51.100.1"), from(1, "192.0.2.2, ::ffff:198.51.100.1"), from(1, "198.51.100.2")],
        [200, 429, 200]
    );
    assert_eq!([from(1, "2001:db8::1"), from(1, "2001:db8::2"), from(1, "2001:db8:1::1")], [200, 429, 200]);
}

#[test]
fn the_body_follows_accept_unless_the_file_gives_one() {
    let app = App::start();
    let proxy = Proxy::before(
        &app,
        "refusal.headers.X-Docs = 'here'; rule.a.limit = '1/day'; rule.no = { deny = true, match.path = '/no' }; [rule.own]; \
         match.path = '/own'; limit = '1/2day'; refusal = { status = 503, body = '{rule}: {retry_after} {retry_in}' }",
    );
    assert_eq!(proxy.status("GET /own"), 200);
    let json = proxy.ask("GET /\nAccept: text/html;q=0.5, application/json");
    assert_eq!((json.header("content-type"), &json.json()["status"]), (Some("application/problem+json"), &429.into()));
    let html = proxy.ask("GET /\nAccept: text/html,*/*;q=0.8");
    assert!(html.text().contains(&format!("<b id=s>{}</b>", html.number("retry-after"))));
    let own = proxy.ask("GET /own");
    assert_eq!((own.status(), own.header("x-docs")), (503, Some("here")));
    assert_eq!(own.text(), format!("own: {} {}", own.number("retry-after"), own.header("x-retry-in").unwrap()));
    let denied = proxy.ask("GET /no");
    assert_eq!((denied.status(), denied.header("retry-after")), (403, None));
}

#[test]
fn only_a_listed_origin_may_read_a_refusal() {
    let app = App::start();
    let proxy = Proxy::before(&app, "refusal.cors_origins = 'https://app.example/'; rule.a.limit = '1/h'");
    proxy.ask("GET /");
    let listed = proxy.ask("GET /\nOrigin: https://app.example");
    assert_eq!(listed.header("access-control-allow-origin"), Some("https://app.example"));
    assert_eq!(listed.header("access-control-allow-credentials"), Some("true"));
    assert!(listed.header("access-control-expose-headers").unwrap().contains("retry-after"));
    assert_eq!(proxy.ask("GET /\nOrigin: https://other.example").header("access-control-allow-origin"), None);
    let preflight = |origin| proxy.status(&format!("OPTIONS /\nOrigin: {origin}\nAccess-Control-Request-Method: PUT"));
    assert_eq!(
        (["https://app.example", "https://other.example"].map(preflight), app.requests().len()),
        ([204, 429], 1)
    );
}

#[test]
fn a_missing_or_doubled_key_gets_400_that_names_it() {
    let app = App::start();
    let proxy = Proxy::before(&app, "rule.a = { limit = '9/h', key = 'header:X-Key', on_missing_key = 'refuse' }");
    for (request, cause) in [("GET /", "header:x-key is missing"), ("GET /\nX-Key: a\nX-Key: b", "sent twice")] {
        let answer = proxy.ask(request);
        assert!(answer.status() == 400, "{answer:?}");
        assert!(answer.text().contains(cause), "{answer:?}");
    }
}

#[test]
fn tiers_costs_and_quota_headers() {
    let app = App::start();
    let hash = "sha256:2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b";
    let folder = folder_with(&format!(
        "upstream = '{}'; [rule.a]; key = 'bearer'; limit = '10/day'; cost = {{ '/big' = 4 }}; cost_header = 'X-Cost'; \
         quota_headers = 'x-ratelimit'; tier.pro = {{ keys = ['plain', 'file:keys', '{hash}', '127.0.0.9'], limit = '100/day' }}; \
         tier.free = {{ keys = 'boss', limit = 'unlimited' }}",
        app.address
    ));
    std::fs::write(folder.path().join("keys"), "# ours\nfiled\n").unwrap();
    let proxy = Proxy::in_folder(folder);
    let quota = |client, key: &str, path: &str| {
        let answer = connect_from(client, proxy.address).ask(&format!("GET {path}\nAuthorization: Bearer {key}"));
        assert_eq!(answer.header("x-cost"), None);
        (answer.status(), answer.number("x-ratelimit-limit"), answer.number("x-ratelimit-remaining"))
    };
    assert_eq!(
        [(1, "plain"), (1, "filed"), (1, "secret"), (9, "any")].map(|(client, key)| quota(client, key, "/")),
        [(200, 100, 99); 4]
    );
    let spent = ["/", "/big", "/?cost=0", "/?cost=2", "/big"].map(|path| quota(1, "other", path));
    assert_eq!(spent, [(200, 10, 9), (200, 10, 5), (200, 10, 5), (200, 10, 3), (429, 10, 0)]);
    assert_eq!(proxy.passes(150, "GET /\nAuthorization: Bearer boss"), 150);
}

#[test]
fn a_flood_is_logged_once_and_a_hiding_balancer_is_pointed_out_once() {
    let app = App::start();
    let proxy = Proxy::before(&app, "rule.a.limit = '1/h'; log.format = 'json'");
    assert_eq!(proxy.passes(400, "GET /\nX-Forwarded-For: 192.0.2.1"), 1);
    proxy.process.signal(Signal::TERM);
    proxy.process.wait_for("stopped");
    let lines: Vec<serde_json::Value> =
        proxy.process.output().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let with = |text| lines.iter().filter(|line| line["message"].as_str().unwrap().contains(text)).collect::<Vec<_>>();
    assert_eq!((with("refusing").len(), &with("refusing")[0]["key"]), (1, &"127.0.0.1".into()));
    assert_eq!(with(r#"trusted_proxies = ["127.0.0.1"]"#).len(), 1);
}
