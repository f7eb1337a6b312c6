//! Headless Chromium, driven over WebDriver.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::{Process, command, connect, eventually, free_port, local, pause, wait_for_port};

pub struct Browser {
    driver: SocketAddr,
    session: String,
    _process: Process,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let browser = Self::start(&[]);
        browser.go_to(url);
        browser
    }

    /// `blocked` are things that pages may not use: "javascript" or "cookies".
    pub fn start(blocked: &[&str]) -> Self {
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
        let settings: serde_json::Map<_, _> =
            blocked.iter().map(|what| (format!("profile.default_content_setting_values.{what}"), json!(2))).collect();
        let options = json!({ "args": arguments, "prefs": settings });
        let session = browser.call("", json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": options } } }));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    pub fn go_to(&self, url: &str) {
        self.call("/url", json!({ "url": url }));
    }

    /// Gets past the check page if that is shown, as a person would without JavaScript or by doing nothing with it.
    pub fn pass_check(&self, presses_button: bool) {
        let is_shown = || self.try_evaluate("document.title").is_none_or(|title| title == "One moment, please");
        if presses_button && is_shown() {
            pause(1050);
            self.act("form button", "click", json!({}));
        }
        eventually("the check page is gone", || !is_shown());
    }

    fn try_call(&self, path: &str, body: Value) -> Result<Value, String> {
        let answer = connect(self.driver)
            .post(&format!("POST /session{}{path}\nHost: {}", self.session, self.driver), body.to_string());
        if answer.status() == 200 { Ok(answer.json()["value"].take()) } else { Err(answer.text()) }
    }

    pub fn call(&self, path: &str, body: Value) -> Value {
        self.try_call(path, body).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    /// `None` if the page went away meanwhile.
    fn try_evaluate(&self, script: &str) -> Option<Value> {
        self.try_call("/execute/sync", json!({ "script": format!("return {script}"), "args": [] })).ok()
    }

    pub fn evaluate(&self, script: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {script}"), "args": [] }))
    }

    /// Acts on the element that `selector` finds, once it is shown.
    pub fn act(&self, selector: &str, action: &str, body: Value) {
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
    pub fn enter(&self, selector: &str, text: &str) {
        self.act(selector, "value", json!({ "text": format!("{text}\u{e007}") }));
    }

    pub fn wait_for(&self, text: &str) {
        eventually(text, || {
            self.try_evaluate("document.body.innerText").is_some_and(|shown| shown.as_str().unwrap().contains(text))
        });
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = connect(self.driver).try_ask(&format!("DELETE /session{}\nHost: {}", self.session, self.driver));
    }
}
