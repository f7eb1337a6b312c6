//! Requests whose bodies break, before an app that starts work at the head.

use std::{
    io::Read,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use bytes::Bytes;

use crate::support::*;

/// Works on each POST from its head until the gate opens, whatever becomes of its body.
struct EagerApp {
    server: Server,
    state: Arc<EagerState>,
}

#[derive(Default)]
struct EagerState {
    started: AtomicUsize,
    /// Requests that were followed by the end of their connection's input.
    cut_off: AtomicUsize,
    gate_is_open: AtomicBool,
}

impl EagerApp {
    fn start() -> Self {
        let state = Arc::<EagerState>::default();
        let shared = state.clone();
        let server = Server::start(move |mut wire| {
            let Ok(head) = wire.head() else { return };
            if head.word(0) == "POST" {
                shared.started.fetch_add(1, SeqCst);
                if wire.0.read_to_end(&mut Vec::new()).is_ok() {
                    shared.cut_off.fetch_add(1, SeqCst);
                }
                eventually("the gate opens", || shared.gate_is_open.load(SeqCst));
            }
            wire.write("HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        });
        Self { server, state }
    }

    fn wait_for_start(&self) {
        eventually("the app starts work", || self.state.started.load(SeqCst) == 1);
    }
}

#[derive(Clone, Copy, Debug)]
enum Break {
    Http1HangUp,
    Http1HangUpInAChunk,
    Http1Reset,
    Http1BadChunk,
    Http1Stall,
    Http1TooLarge,
    Http2Cancel,
    Http2NoError,
    Http2TooShort,
    Http2HangUp,
    Http2Stall,
    Http2TooLarge,
}

const BREAKS: [Break; 12] = [
    Break::Http1HangUp,
    Break::Http1HangUpInAChunk,
    Break::Http1Reset,
    Break::Http1BadChunk,
    Break::Http1Stall,
    Break::Http1TooLarge,
    Break::Http2Cancel,
    Break::Http2NoError,
    Break::Http2TooShort,
    Break::Http2HangUp,
    Break::Http2Stall,
    Break::Http2TooLarge,
];

/// More than is read ahead for an upstream's place. Twice as much is over `max_body`.
const START: usize = 70_000;

fn break_http1(how: Break, proxy: &Proxy, app: &EagerApp) {
    let mut wire = connect(proxy.address);
    let chunk = format!("{START:x}\r\n{}\r\n", "x".repeat(START));
    match how {
        Break::Http1HangUp | Break::Http1Reset | Break::Http1Stall => {
            wire.send(&format!("POST /\nContent-Length: {}", START + 1)).write([b'x'; START])
        }
        _ => wire.send("POST /\nTransfer-Encoding: chunked").write(&chunk),
    };
    app.wait_for_start();
    match how {
        Break::Http1HangUpInAChunk => drop(wire.write("9\r\nhalf")),
        Break::Http1Reset => socket2::SockRef::from(wire.0.get_ref()).set_linger(Some(Default::default())).unwrap(),
        Break::Http1BadChunk => assert_eq!(wire.write("no size\r\n").read().status(), 400),
        Break::Http1Stall => assert_eq!(wire.read().status(), 408),
        Break::Http1TooLarge => assert_eq!(wire.write(&chunk).read().status(), 413),
        _ => {}
    }
}

/// The connection ends with the runtime.
#[tokio::main(worker_threads = 1)]
async fn break_http2(how: Break, proxy: &Proxy, app: &EagerApp, certificate: &Certificate) {
    let length =
        if matches!(how, Break::Http2TooShort) { format!("\nContent-Length: {}", START + 1) } else { String::new() };
    let mut sender = certificate.http2(proxy.tls_address()).await.ready().await.unwrap();
    let (answer, mut body) = sender.send_request(http2_request(&format!("POST /{length}")), false).unwrap();
    body.send_data(vec![0; START].into(), false).unwrap();
    app.wait_for_start();
    match how {
        Break::Http2Cancel => body.send_reset(h2::Reason::CANCEL),
        Break::Http2NoError => body.send_reset(h2::Reason::NO_ERROR),
        Break::Http2TooShort => body.send_data(Bytes::new(), true).unwrap(),
        Break::Http2Stall => assert_eq!(answer.await.unwrap().status(), 408),
        Break::Http2TooLarge => {
            body.send_data(vec![0; START].into(), false).unwrap();
            assert_eq!(answer.await.unwrap().status(), 413);
        }
        _ => return,
    }
    eventually("the app is told", || app.state.cut_off.load(SeqCst) == 1);
}

/// Breaks a body in each way. `check` then runs with the app still at work.
fn for_each_break(config: &str, check: impl Fn(&Proxy, &EagerApp, Break) + Sync) {
    let certificate = Certificate::new("localhost");
    at_once(BREAKS.len(), |index| {
        let (how, app) = (BREAKS[index], EagerApp::start());
        let stall = if matches!(how, Break::Http1Stall | Break::Http2Stall) { "3s" } else { "1h" };
        let proxy = Proxy::start(&format!(
            "upstream.url = '{}'; upstream.max_body = 100_000; timeouts.stall = '{stall}'; {}; {config}",
            app.server.address,
            certificate.config()
        ));
        if format!("{how:?}").starts_with("Http1") {
            break_http1(how, &proxy, &app);
        } else {
            break_http2(how, &proxy, &app, &certificate);
        }
        eventually("the app is told", || app.state.cut_off.load(SeqCst) == 1);
        check(&proxy, &app, how);
        app.state.gate_is_open.store(true, SeqCst);
    });
}

#[test]
fn a_place_lasts_until_the_app_answers() {
    let in_the_upstream = format!("upstream.concurrency = 1; upstream.queue = 0; {NO_LIMIT}");
    for (config, status) in [("rule.a.concurrency = 1", 429), (&in_the_upstream, 503)] {
        for_each_break(config, |proxy, app, how| {
            pause(100);
            assert_eq!(proxy.status("GET /"), status, "{how:?}");
            app.state.gate_is_open.store(true, SeqCst);
            eventually("the place is back", || proxy.status("GET /") == 200);
        });
    }
}

#[test]
fn the_apps_time_counts_until_it_answers() {
    for_each_break(&format!("{ADMIN}; rule.a.app_time = '1h/365day'"), |proxy, app, how| {
        pause(1500);
        app.state.gate_is_open.store(true, SeqCst);
        let spent = || {
            3_600_000
                - proxy.api("inspect", r#"{"key": "127.0.0.1"}"#).json()["rules"][0]["remaining"].as_u64().unwrap()
        };
        eventually("it is charged", || spent() > 0);
        assert!(spent() >= 1400, "{how:?}");
    });
}

#[test]
fn a_broken_request_that_the_app_is_late_for_counts_and_gives_its_place_back() {
    let app = EagerApp::start();
    let proxy = Proxy::start(&format!(
        "upstream = {{ url = '{}', response_timeout = '1s' }}; {ADMIN}; rule.a = {{ limit = '9/day', count_status = 401 }}; \
         rule.b.concurrency = 1",
        app.server.address
    ));
    let mut wire = connect(proxy.address);
    wire.send("POST /\nContent-Length: 1");
    app.wait_for_start();
    drop(wire);
    eventually("the place is back", || proxy.status("GET /") == 200);
    assert_eq!(proxy.api("inspect", r#"{"key": "127.0.0.1"}"#).json()["rules"][0]["remaining"], 8);
    app.state.gate_is_open.store(true, SeqCst);
}
