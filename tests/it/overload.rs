//! An upstream's queue when its app is full: classes, the check page, and what an operator sees.

use std::{fs, net::Ipv4Addr};

use crate::support::*;

fn config(app: &App, settings: &str, rest: &str) -> String {
    format!("upstream = {{ url = '{}', {settings} }}; {ADMIN}; {rest}", app.address)
}

fn of_class(proxy: &Proxy, metric: &str, class: &str) -> f64 {
    proxy.metric(&format!("{metric}{{route='default',class='{class}'}}"))
}

fn regulars(proxy: &Proxy) -> f64 {
    proxy.metric("regulars{route='default'}")
}

/// Sends a request that the app holds on to, from each of `clients`.
fn occupy(proxy: &Proxy, clients: impl IntoIterator<Item = u8>) -> Vec<Wire> {
    let send = |client| {
        let mut wire = connect_from(client, proxy.address);
        wire.send("GET /?gate");
        wire
    };
    clients.into_iter().map(send).collect()
}

fn befriend(proxy: &Proxy, client: u8, request: &str) {
    for _ in 0..5 {
        assert_eq!(proxy.status_from(client, request), 200);
    }
}

#[test]
fn strangers_leave_a_place_for_a_regular_and_for_an_exempt_address() {
    let app = App::start();
    let proxy = Proxy::start(&config(&app, "concurrency = 4, max_wait = '1min'", "client.exempt = '127.0.0.3'"));
    befriend(&proxy, 2, "GET /");
    assert_eq!(proxy.status_from(2, "GET /"), 200);
    let mut flood = occupy(&proxy, 10..20);
    eventually("seven wait", || of_class(&proxy, "queue_waiting", "stranger") == 7.0);
    assert_eq!(of_class(&proxy, "places_in_use", "stranger"), 3.0);
    assert_eq!([2, 3].map(|client| proxy.status_from(client, "GET /")), [200; 2]);
    app.open_gate();
    assert!(flood.iter_mut().all(|wire| wire.read().status() == 200));
}

#[test]
fn an_answer_that_was_waited_for_makes_no_regular() {
    let app = App::start();
    let proxy = Proxy::start(&config(&app, "concurrency = 1, max_wait = '1min'", ""));
    let mut first = occupy(&proxy, [9]);
    app.wait_for_running(1);
    let mut waiting = occupy(&proxy, [2; 6]);
    eventually("they wait", || proxy.metric("queue_depth{route='default'}") == 6.0);
    app.open_gate();
    assert!(first.iter_mut().chain(&mut waiting).all(|wire| wire.read().status() == 200));
    assert_eq!(regulars(&proxy), 0.0);
    befriend(&proxy, 2, "GET /");
    assert_eq!(regulars(&proxy), 1.0);
}

/// Makes a regular by `fair_by`, and finds it again after a reload and a restart.
fn regulars_are_remembered(store: &str) {
    let app = App::start();
    let text = |places| config(&app, &format!("concurrency = {places}, fair_by = 'bearer'"), store);
    let proxy = Proxy::start(&text(4));
    for client in 2..7 {
        assert_eq!(proxy.status_from(client, "GET /\nAuthorization: Bearer known"), 200);
    }
    proxy.reload(&text(8));
    let proxy = Proxy::in_folder(proxy.stop(Signal::TERM));
    eventually("it is remembered", || regulars(&proxy) == 1.0);
    let _held = ["known", "new"].map(|token| {
        let mut wire = connect(proxy.address);
        wire.send(&format!("GET /?gate\nAuthorization: Bearer {token}"));
        wire
    });
    app.wait_for_running(2);
    assert_eq!(["regular", "stranger"].map(|class| of_class(&proxy, "places_in_use", class)), [1.0; 2]);
}

#[test]
fn regulars_are_remembered_in_the_state_file() {
    regulars_are_remembered("store.file = 'state'");
}

#[test]
#[ignore = "needs redis-server"]
fn regulars_are_remembered_in_redis() {
    let redis = Redis::start();
    regulars_are_remembered(&format!("store = {{ redis = '{}', timeout = '5s' }}", redis.url()));
}

#[test]
fn a_get_gets_the_check_page_after_a_second_a_post_when_it_is_shed_and_others_a_plain_503() {
    let app = App::start();
    let settings = "concurrency = 1, queue = 1, max_wait = '1min', challenge = true";
    let proxy = Proxy::start(&config(&app, settings, "log.access = 'access'"));
    let _running = occupy(&proxy, [9]);
    app.wait_for_running(1);
    let started = std::time::Instant::now();
    let check = proxy.ask(&format!("GET /a?b\n{AS_BROWSER}"));
    assert!(started.elapsed().as_millis() >= 1000);
    assert_eq!((check.status(), check.number("retry-after")), (503, 1));

    let mut post = connect(proxy.address);
    post.send(&format!("POST /\n{AS_BROWSER}"));
    eventually("it waits", || proxy.metric("queue_depth{route='default'}") == 1.0);
    pause(1200);
    let shed = |request: &str| {
        let answer = connect_from(2, proxy.address).ask(request);
        assert_eq!(answer.status(), 503);
        form_in(&answer.text()).is_some()
    };
    assert!(shed(&format!("POST /\n{AS_BROWSER}")));
    assert!(!shed("GET /style.css\nAccept: text/css,*/*"));
    assert_eq!(["challenged_total", "shed_total"].map(|metric| of_class(&proxy, metric, "stranger")), [2.0, 1.0]);

    // With a pass it takes the stranger's position in the queue, and never gets the page.
    let pass =
        cookie_from(&connect(proxy.address).post("POST /.penstock/pass", form_in(&check.text()).unwrap())).unwrap();
    let mut newcomer = connect(proxy.address);
    newcomer.send(&format!("GET /\n{AS_BROWSER}\n{pass}"));
    assert!(form_in(&post.read().text()).is_some());
    assert!(!shed(&format!("GET /\n{AS_BROWSER}\n{pass}")));
    assert_eq!(of_class(&proxy, "shed_total", "newcomer"), 1.0);
    app.open_gate();
    assert_eq!(newcomer.read().status(), 200);
    eventually("each is logged", || {
        let log = fs::read_to_string(proxy.path("access")).unwrap();
        ["rule=- outcome=challenged", "rule=- outcome=shed"].map(|outcome| log.matches(outcome).count()) == [3, 2]
    });
}

#[test]
fn an_overload_is_in_the_status_the_metrics_and_two_lines_of_the_log() {
    let app = App::start();
    let proxy = Proxy::start(&config(&app, "concurrency = 1, queue = 0", ""));
    assert_eq!(proxy.api("status", "").json()["problems"], serde_json::json!([]));
    proxy.ask("GET /reset/4f9a1c77e2b3?sleep=300&token=hunter2");
    let running = occupy(&proxy, [9]);
    app.wait_for_running(1);
    assert_eq!([2, 3, 4].map(|client| proxy.status_from(client, "GET /")), [503; 3]);
    proxy.process.wait_for("overload started");
    assert_eq!(
        ["overloaded", "places", "upstream_in_flight"].map(|name| proxy.metric(&format!("{name}{{route='default'}}"))),
        [1.0; 3]
    );

    let admin = proxy.admin_address().to_string();
    let text = run(penstock(proxy.folder.path()).args(["status", "--admin", &admin]));
    assert!(text.lines().nth(2).unwrap().starts_with("Route default has been overloaded for "), "{text}");
    let rows: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for row in ["stranger default 1 0 3 0", "/reset/* default 100%", "?token= default 100%"] {
        assert!(rows.iter().any(|found| found == row), "{row} is not in\n{text}");
    }
    let json = proxy.api("status", "").text();
    assert!(!json.contains("hunter2") && !json.contains("4f9a"), "{json}");

    drop(running);
    app.open_gate();
    proxy.process.wait_for("overload ended");
    let log = proxy.process.output();
    assert_eq!(log.lines().filter(|line| line.contains("WARN")).count(), 2, "{log}");
    assert!(log.contains("shed=3 challenged=0"), "{log}");
    assert_eq!(proxy.metric("overloaded{route='default'}"), 0.0);
}

#[test]
fn an_app_with_no_concurrency_that_falls_behind_or_fails_does_not_look_healthy() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("{ADMIN}; {NO_LIMIT}"));
    let has_problem = |text| proxy.api("status", "").json()["problems"].to_string().contains(text);
    let _flood = occupy(&proxy, 10..50);
    eventually("it is behind", || has_problem("falling behind, with 40 requests unanswered"));
    eventually("it is failing", || {
        proxy.status("GET /?status=500") == 500 && has_problem("The app of route default failed")
    });
    assert!(proxy.metric("upstream_errors_total{route='default'}") >= 3.0);
}

#[test]
fn auto_gives_more_places_to_an_app_that_can_use_them_and_keeps_them_over_a_reload() {
    let app = App::start();
    let text = config(&app, "concurrency = 'auto', max_wait = '1min'", "");
    let proxy = Proxy::start(&text);
    let places = || proxy.metric("places{route='default'}");
    let at_first = places();
    at_once(40, |client| {
        let mut wire = connect_from(10 + client as u8, proxy.address);
        eventually("the limit has grown", || wire.ask("GET /?sleep=100").status() == 200 && places() > 2.0 * at_first);
    });
    proxy.reload(&text);
    assert!(places() > at_first);
    assert_eq!(proxy.api("status", "").json()["routes"][0]["queue"]["auto"], true);
}

/// Every page of a regular loads during each flood, and the flood gets some answers. The benchmark has the times.
fn regulars_get_every_page(app: std::net::SocketAddr, settings: &str, bots: Bots) -> (Proxy, SearchFlood) {
    let proxy = Proxy::start(&format!("upstream = {{ url = '{app}', {settings} }}; {ADMIN}"));
    let mut visitor = Visitor::new(Ipv4Addr::new(127, 1, 0, 1), proxy.address);
    eventually("it is a regular", || {
        visitor.browse();
        regulars(&proxy) == 1.0
    });
    let is_uploading = matches!(bots, Bots::Trickling);
    let flood = SearchFlood::start(proxy.address, 100, bots);
    proxy.process.wait_for("overload started");
    for _ in 0..5 {
        assert!(visitor.load_page().is_some(), "{settings}");
        pause(200);
    }
    eventually("bots are answered too", || is_uploading || flood.answered() > 0);
    (proxy, flood)
}

#[test]
fn a_regular_gets_every_page_in_any_flood() {
    let challenge = "concurrency = 4, challenge = true";
    for (settings, bots) in [
        ("concurrency = 4", Bots::Returning(300)),
        ("concurrency = 'auto'", Bots::NewAddresses),
        (challenge, Bots::ForgingCookies),
        (challenge, Bots::GettingPasses),
        (challenge, Bots::Sharing("Cookie: session=1".into())),
        (challenge, Bots::Trickling),
    ] {
        regulars_get_every_page(ScriptedSite::start().address, settings, bots);
    }
}

#[test]
#[ignore = "needs wordpress, mariadb-server, php-fpm, nginx and chromium"]
fn wordpress_stays_up_for_regulars_and_for_newcomers_with_javascript_and_without() {
    let site = WordPress::start();
    regulars_get_every_page(site.address, "concurrency = 4", Bots::NewAddresses);
    let (proxy, _flood) =
        regulars_get_every_page(site.address, "concurrency = 4, challenge = true", Bots::NewAddresses);
    for blocked in [&[][..], &["javascript"]] {
        let browser = Browser::start(blocked);
        let url = format!("http://{}/?p=1", proxy.address);
        browser.go_to(&url);
        browser.pass_check(!blocked.is_empty());
        browser.wait_for("Hello world!");
        assert_eq!(browser.evaluate("location.href"), url);
    }
    assert_eq!(proxy.api("status", "").json()["routes"][0]["costly_parameters"][0]["name"], "s");
}
