//! What must not lock honest clients out, or must be said when it does.

use std::fs;

use crate::support::*;

#[test]
fn an_app_that_crashes_or_is_late_gets_nobody_banned() {
    let (late, crashing) = (App::start(), Server::saying(""));
    let proxy = Proxy::start(&format!(
        "upstream = '{}'; route.late = {{ path = '/late', upstream = {{ url = '{}', response_timeout = '50ms' }} }}; \
         rule.a = {{ limit = '2/15min', count_status = 401, ban_for = '1h' }}",
        crashing.address, late.address
    ));
    for _ in 0..4 {
        assert_eq!([connect(proxy.address).post("POST /", "a=1").status(), proxy.status("GET /late?gate")], [502, 504]);
    }
}

#[test]
fn held_requests_leave_the_places_to_others() {
    let app = App::start();
    let proxy = Proxy::before(
        &app,
        &format!(
            "{ADMIN}; rule.own = {{ limit = '1/h', algorithm = 'leaky-bucket', max_wait = '1day' }}; \
             rule.all = {{ concurrency = 2, key = 'global' }}"
        ),
    );
    assert_eq!(proxy.status("GET /"), 200);
    let mut held: Vec<_> = (0..5).map(|_| connect(proxy.address)).collect();
    for wire in &mut held {
        wire.send("GET /");
    }
    eventually("they are held", || proxy.metric("held_requests") == 5.0);
    assert_eq!(proxy.status_from(2, "GET /"), 200);
}

#[test]
fn a_refusal_for_reservations_is_logged_and_check_says_that_it_can_happen() {
    let app = App::start();
    let proxy = Proxy::before(&app, "rule.a = { limit = '1/h', count_status = 401, max_wait = '50ms' }");
    let mut running = connect(proxy.address);
    running.send("GET /?gate");
    app.wait_for_running(1);
    assert_eq!(proxy.status("GET /"), 429);
    proxy.process.wait_for("refusing: the rest of its limit is reserved by its requests in flight");
    assert!(run(penstock(proxy.folder.path()).arg("check")).contains("a key has at most 1 in flight"));
}

#[test]
fn a_list_that_has_become_empty_is_applied_only_by_a_signal() {
    let app = App::start();
    let folder = folder_with(&format!(
        "upstream = '{}'; client.trusted_proxies = 'file:proxies'; rule.blocked = {{ deny = true, match.ip = 'file:blocked' }}; \
         rule.a = {{ limit = '1/day', key = 'bearer', tier.pro = {{ keys = ['other', 'file:pro'], limit = 'unlimited' }} }}",
        app.address
    ));
    for (name, text) in [("proxies", "127.0.0.1"), ("pro", "acme"), ("blocked", "127.0.0.2")] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let proxy = Proxy::in_folder(folder);
    let is_in_force = || {
        let passed = proxy.passes(2, "GET /\nAuthorization: Bearer acme");
        proxy.ask("GET /\nAuthorization: Bearer other\nX-Forwarded-For: 192.0.2.1");
        [passed == 2, app.last().header("x-real-ip") == Some("192.0.2.1")]
    };
    for name in ["proxies", "pro", "blocked"] {
        fs::write(proxy.path(name), "# being written\n").unwrap();
    }
    eventually("the other change applies", || proxy.status_from(2, "GET /") != 403);
    proxy.process.wait_for("pro has become empty, so tier pro of rule a keeps its list as it was");
    assert_eq!(is_in_force(), [true; 2]);
    fs::write(proxy.path("blocked"), "127.0.0.2").unwrap();
    eventually("so does the next", || proxy.status_from(2, "GET /") == 403);
    assert_eq!(is_in_force(), [true; 2]);

    proxy.process.signal(Signal::HUP);
    proxy.process.wait_for("list: tier pro of rule a has 1 entry, 0 from pro");
    assert_eq!(is_in_force(), [false; 2]);
}

#[test]
fn check_and_the_log_give_a_lists_size_and_name_its_odd_lines() {
    let folder = folder_with(
        "upstream = 'app:80'; rule.a = { limit = '1/s', key = 'bearer', tier.pro = { keys = ['file:pro', 'gold.txt'], limit = '9/s' } }",
    );
    fs::write(folder.path().join("pro"), "# customers\r\nfine\r\nhunter2,Acme Corp\r\nhunter3\tOther\r\n").unwrap();
    let checked = run(penstock(folder.path()).arg("check"));
    for text in [checked, Proxy::in_folder(folder).process.output()] {
        for expected in [
            "tier pro of rule a has 4 entries, 3 from pro",
            "line 3 of pro has a comma or semicolon, and is taken whole as one key. See also line 4.",
            "write \"file:gold.txt\"",
        ] {
            assert!(text.contains(expected), "{text}");
        }
        assert!(!text.contains("hunter"));
    }
}

#[test]
fn a_trusted_proxy_that_hides_clients_is_pointed_out_within_200_requests_on_any_threads() {
    let app = App::start();
    let logged = |header: &dyn Fn(usize) -> String| {
        let proxy = Proxy::before(&app, &format!("threads = 8; {TRUST_LOOPBACK}; {NO_LIMIT}"));
        for number in 0..200 {
            proxy.ask(&format!("GET /\n{}", header(number)));
            proxy.ask("GET /health");
        }
        proxy.process.signal(Signal::TERM);
        proxy.process.wait_for("stopped");
        proxy.process.output().lines().filter(|line| line.contains("share one limit")).collect::<Vec<_>>().join("\n")
    };
    let balancer = |number| if number % 3 == 0 { "2001:db8::1" } else { "203.0.113.9" };
    let appended = logged(&|number| format!("X-Forwarded-For: 192.0.2.{number}, {}", balancer(number)));
    assert!(appended.ends_with(r#"trusted_proxies = ["203.0.113.9", "2001:db8::1"]"#), "{appended}");
    assert!(logged(&|number| format!("X-Real-IP: 192.0.2.{number}")).ends_with(r#"ip_header = "X-Real-IP""#));
    assert_eq!(logged(&|number| format!("X-Forwarded-For: 10.0.0.1, 192.0.2.{number}")), "");
}
