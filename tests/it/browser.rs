//! The dashboard and CORS in headless Chromium, driven over WebDriver.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::support::*;

struct Browser {
    driver: SocketAddr,
    session: String,
    _process: Process,
}

impl Browser {
    fn open(url: &str) -> Self {
        let port = free_port();
        let process = Process::spawn(&mut command(&format!("chromedriver --port={port}")));
        wait_for_port(port);
        let mut browser = Self { driver: local(port), session: String::new(), _process: process };
        // No name resolves, so the browser's own background requests go nowhere.
        let arguments = [
            "--headless",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let session = browser
            .call("", json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": arguments } } } }));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser.call("/url", json!({ "url": url }));
        browser
    }

    fn call(&self, path: &str, body: Value) -> Value {
        let answer = connect(self.driver)
            .post(&format!("POST /session{}{path}\nHost: {}", self.session, self.driver), body.to_string());
        assert_eq!(answer.status(), 200, "{path}: {}", answer.text());
        answer.json()["value"].take()
    }

    fn evaluate(&self, script: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {script}"), "args": [] }))
    }

    /// Acts on the element that `selector` finds, once it is shown.
    fn act(&self, selector: &str, action: &str, body: Value) {
        eventually(selector, || {
            self.evaluate(&format!("document.querySelector({selector:?})?.checkVisibility()")) == true
        });
        let found = self.call("/element", json!({ "using": "css selector", "value": selector }));
        self.call(
            &format!("/element/{}/{action}", found.as_object().unwrap().values().next().unwrap().as_str().unwrap()),
            body,
        );
    }

    /// Types `text`, and presses Enter.
    fn enter(&self, selector: &str, text: &str) {
        self.act(selector, "value", json!({ "text": format!("{text}\u{e007}") }));
    }

    fn wait_for(&self, text: &str) {
        eventually(text, || self.evaluate("document.body.innerText").as_str().unwrap().contains(text));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = connect(self.driver).try_ask(&format!("DELETE /session{}\nHost: {}", self.session, self.driver));
    }
}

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
