//! The dashboard, the check page and CORS in headless Chromium.

use serde_json::json;

use crate::support::*;

#[test]
#[ignore = "needs chromium and chromedriver"]
fn an_operator_signs_in_sees_a_refused_client_and_lets_it_back_in() {
    let app = App::start();
    let proxy = Proxy::before(
        &app,
        &format!(
            "{ADMIN}; rule.ip.limit = '2/day'; rule.path = {{ limit = '1/day', key = 'path', match.path = '/x' }}"
        ),
    );
    assert_eq!(proxy.passes(9, "GET /"), 2);
    assert_eq!([(); 2].map(|()| proxy.status_from(2, "GET /x/%3Cimg%20src=x%3E%3Cscript%3E")), [200, 429]);

    let browser = Browser::open(&format!("http://{}/", proxy.admin_address()));
    browser.enter("#token", "wrong");
    browser.wait_for("missing or wrong");
    browser.enter("#token", TOKEN);
    browser.wait_for("/x/<img src=x><script>");
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main script').length"), 0);
    browser.enter("#key", "127.0.0.1");
    browser.wait_for("0 of 2 requests");
    browser.act("#refused [aria-label='Reset 127.0.0.1']", "click", json!({}));
    browser.wait_for("2 of 2 requests");
    assert_eq!(proxy.status("GET /"), 200);

    browser.enter("#address", "127.0.0.1");
    browser.wait_for("Banned by an operator");
    assert_eq!(proxy.status("GET /"), 429);
    browser.enter("#bans [aria-label='Unban 127.0.0.1']", "");
    browser.wait_for("Nobody is banned");
    assert_eq!(proxy.status("GET /"), 200);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn another_sites_script_reads_a_refusal_only_if_listed_and_never_reaches_the_api() {
    let (app, site) = (App::start(), Server::saying("HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\nhello"));
    let [listed, unlisted] = [site.address, local(1)].map(|origin| {
        Proxy::before(&app, &format!("{ADMIN}; refusal.cors_origins = 'http://{origin}'; rule.a.limit = '1/day'"))
    });
    let browser = Browser::open(&format!("http://{}/", site.address));
    let fetch = |url: String, options: &str| {
        browser.evaluate(&format!(
            "fetch('{url}', {options}).then(r => [r.status, r.headers.get('Retry-After') > 0], () => 'blocked')"
        ))
    };
    for (proxy, expected) in [(&listed, json!([429, true])), (&unlisted, json!("blocked"))] {
        proxy.ask("GET /");
        assert_eq!(
            fetch(
                format!("http://{}/", proxy.address),
                "{ method: 'PUT', credentials: 'include', headers: { 'X-Key': 'k' } }"
            ),
            expected
        );
    }
    let reset = format!(
        "{{ method: 'POST', headers: {{ Authorization: 'Bearer {TOKEN}' }}, body: '{{\"key\": \"127.0.0.1\"}}' }}"
    );
    assert_eq!(
        (fetch(format!("http://{}/api/reset", listed.admin_address()), &reset), listed.status("GET /")),
        (json!("blocked"), 429)
    );
}

const DENY_WITHOUT_PASS: &str = "rule.check = { deny = true, challenge = true }";

/// An app whose every answer is a page.
fn site() -> Server {
    Server::saying("HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<title>Site</title>Welcome")
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn the_check_page_leads_to_the_page_that_was_asked_for_with_javascript_and_without() {
    let site = site();
    let proxy = Proxy::start(&format!("upstream = '{}'; {DENY_WITHOUT_PASS}", site.address));
    for (blocked, fragment) in [(&[][..], "#part"), (&["javascript"], "")] {
        let url = format!("http://{}/a/b?c=%22%3E%3Cimg+src=x%3E&amp;d=1{fragment}", proxy.address);
        let browser = Browser::start(blocked);
        browser.go_to(&url);
        browser.pass_check(!blocked.is_empty());
        browser.wait_for("Welcome");
        assert_eq!(browser.evaluate("location.href"), url);
    }
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn the_check_page_never_loops() {
    let site = site();
    let proxy = Proxy::start(&format!("upstream = '{}'; {ADMIN}; {DENY_WITHOUT_PASS}", site.address));
    let browser = Browser::start(&["cookies"]);
    browser.go_to(&format!("http://{}/", proxy.address));
    browser.wait_for("Cookies are turned off");

    // Some caches drop cookies on the way.
    let (folder, port) = (tempfile::TempDir::new().unwrap(), free_port());
    let location = format!("proxy_pass http://{}; proxy_hide_header Set-Cookie;", proxy.address);
    let _cache =
        Process::nginx(folder.path(), &format!("server {{ listen {}; location / {{ {location} }} }}", local(port)));
    wait_for_port(port);
    let browser = Browser::open(&format!("http://{}/", local(port)));
    eventually("it has got a pass", || proxy.metric("passes_total") > 0.0);
    browser.wait_for("Continue");
    pause(2500);
    assert_eq!(proxy.metric("passes_total"), 1.0);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn on_a_phone_the_dashboard_starts_with_the_overload_and_what_causes_it() {
    let site = ScriptedSite::start();
    let proxy = Proxy::start(&format!("upstream = {{ url = '{}', concurrency = 4 }}; {ADMIN}", site.address));
    let _flood = SearchFlood::start(proxy.address, 50, Bots::NewAddresses);
    let browser = Browser::start(&[]);
    let phone = json!({ "width": 360, "height": 640, "deviceScaleFactor": 2, "mobile": true });
    browser.call("/goog/cdp/execute", json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": phone }));
    browser.go_to(&format!("http://{}/#token={TOKEN}", proxy.admin_address()));
    browser.wait_for("has been overloaded");
    browser.wait_for("Requests with ?s= take");
    assert_eq!(browser.evaluate("document.getElementById('trouble').getBoundingClientRect().bottom < 640"), true);
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth"), 360);
    assert_eq!(
        browser.evaluate("[...document.querySelectorAll('.card')].some(card => card.scrollWidth > card.clientWidth)"),
        false
    );
}
