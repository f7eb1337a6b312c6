//! What rules have read reaches the app as they read it, and nothing else that the app would take for it.

use crate::support::*;

#[test]
fn connection_cannot_take_away_what_a_rule_has_read() {
    let app = App::start();
    let proxy = Proxy::before(
        &app,
        "rule.a = { limit = '9/s', key = ['header:X-Key', 'cookie:s'], except = [{ header.X-Probe = 'no' }, { method = 'PUT' }] }",
    );
    let names = ["X-Key", "Cookie", "X-Probe", "X-HTTP-Method", "X-Other"];
    proxy.ask(&format!("GET /\nConnection: {}\n{}: s=1", names.join(", "), names.join(": s=1\n")));
    assert_eq!(names.map(|name| app.last().header(name).is_some()), [true, true, true, true, false]);
}

#[test]
fn a_script_name_reaches_the_app_only_from_a_trusted_proxy_and_is_then_counted() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("{TRUST_LOOPBACK}; rule.a = {{ limit = '1/h', match.path = '/login' }}"));
    let request = "POST /x/login\nSCRIPT_NAME: /x";
    assert_eq!([(); 2].map(|()| proxy.status_from(2, request)), [200; 2]);
    assert_eq!(app.last().header("script_name"), None);
    assert_eq!([(); 2].map(|()| proxy.status(request)), [200, 429]);
    assert_eq!(app.last().header("script_name"), Some("/x"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_http2_body_of_no_stated_length_is_no_preflight() {
    let (app, certificate) = (App::start(), Certificate::new("localhost"));
    let rule = "rule.a = { limit = '1/h', key = 'bearer', on_missing_key = 'refuse' }";
    let proxy = Proxy::before(&app, &format!("{}; {rule}", certificate.config()));
    let sender = certificate.http2(proxy.tls_address()).await;
    let request = "OPTIONS /\nOrigin: https://a.test\nAccess-Control-Request-Method: POST";
    assert_eq!(ask_http2(&sender, request).await.unwrap().status(), 200);
    let (answer, mut body) = sender.ready().await.unwrap().send_request(http2_request(request), false).unwrap();
    let _ = body.send_data("a=1".into(), true);
    assert_eq!(answer.await.unwrap().status(), 400);
}

#[test]
fn the_log_shows_no_key_in_any_spelling_and_replay_counts_each_of_a_cookies_values() {
    let app = App::start();
    let proxy = Proxy::before(
        &app,
        "log = { access = 'access', format = 'json' }; rule.a = { limit = '1/h', key = 'cookie:s' }; \
         rule.b = { limit = '9/h', key = 'query:key' }",
    );
    let requests = ["GET /?KEY%00=hunter2\nCookie: s=a; s=b", "GET /?key[]=hunter2\nCookie: s=b", "GET /\nCookie: s=a"];
    assert_eq!(requests.map(|request| proxy.status(request)), [200, 429, 429]);
    let folder = proxy.stop(Signal::TERM);
    assert!(!std::fs::read_to_string(folder.path().join("access")).unwrap().contains("hunter2"));
    let report: serde_json::Value =
        serde_json::from_str(&run(penstock(folder.path()).args(["replay", "--json", "access"]))).unwrap();
    assert_eq!([&report["rules"]["a"]["matched"], &report["rules"]["a"]["refused"]], [3, 2]);
}

#[test]
fn a_cost_that_is_no_number_is_logged_once() {
    let app = Server::saying("HTTP/1.1 200 OK\r\nX-Cost: lots\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
    let proxy =
        Proxy::start(&format!("upstream = '{}'; rule.a = {{ limit = '3/day', cost_header = 'X-Cost' }}", app.address));
    assert_eq!(proxy.passes(9, "GET /"), 3);
    proxy.process.wait_for("refusing");
    assert_eq!(proxy.process.output().matches("x-cost is `lots`, not a number").count(), 1);
}
