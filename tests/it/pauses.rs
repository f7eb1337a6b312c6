//! `obey_retry_after`, and an upstream's `headers`.

use std::{
    sync::{
        Arc, Barrier, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant, SystemTime},
};

use crate::support::*;

/// Notes when each call comes. It answers 429 where `refuses` gives header fields for the call's number, from 1.
struct ThirdParty {
    server: Server,
    calls: Arc<Mutex<Vec<Instant>>>,
}

impl ThirdParty {
    fn start(refuses: impl Fn(usize) -> Option<String> + Send + Sync + 'static) -> Self {
        let calls = Arc::<Mutex<Vec<Instant>>>::default();
        let noted = calls.clone();
        let server = Server::start(move |mut wire| {
            while wire.try_read().is_ok() {
                let mut calls = noted.lock().unwrap();
                calls.push(Instant::now());
                let head = refuses(calls.len()).map_or("200 OK".into(), |fields| format!("429 Slow down\r\n{fields}"));
                wire.write(format!("HTTP/1.1 {head}\r\nContent-Length: 0\r\n\r\n"));
            }
        });
        Self { server, calls }
    }

    fn pausing_for_an_hour() -> Self {
        Self::start(|call| (call == 1).then(|| "Retry-After: 86400".into()))
    }

    fn config(&self, upstream: &str, rest: &str) -> String {
        format!(
            "upstream = {{ url = '{}', obey_retry_after = true, {upstream} }}; {ADMIN}; {rest}",
            self.server.address
        )
    }

    fn calls(&self) -> Vec<Instant> {
        self.calls.lock().unwrap().clone()
    }
}

#[test]
fn a_third_party_gets_no_call_during_a_pause_and_none_twice() {
    let as_date = || {
        let now = SystemTime::now() - Duration::from_secs(3600);
        let [date, until] = [now, now + Duration::from_secs(1)].map(httpdate::fmt_http_date);
        format!("Date: {date}\r\nRetry-After: {until}")
    };
    let forms: [fn() -> String; 3] = [|| "Retry-After: 1".into(), || "Retry-After-Ms: 1000".into(), as_date];
    at_once(3, |form| {
        let retry_after = forms[form];
        let third_party = ThirdParty::start(move |call| (call % 3 == 0).then(retry_after));
        // With one place, no call is on its way when a pause starts.
        let pace = "rule.a = { key = 'global', limit = '20/s', algorithm = 'leaky-bucket', max_wait = '1min' }";
        let proxy = Proxy::start(&third_party.config("concurrency = 1, max_wait = '1min'", pace));
        let statuses = at_once(8, |_| connect(proxy.address).post("POST /", "body").status());
        assert_eq!((count(&statuses, 200), count(&statuses, 429)), (6, 2));
        let calls = third_party.calls();
        assert_eq!(calls.len(), 8);
        for refused in [2, 5] {
            assert!(calls[refused + 1] - calls[refused] >= Duration::from_secs(1));
        }
    });
}

#[test]
fn a_request_that_cannot_wait_is_refused_for_free_and_the_pause_shows_and_lasts() {
    let third_party = ThirdParty::pausing_for_an_hour();
    let config = third_party
        .config("", "store.file = 'state'; rule.a.limit = '100/day'; log = { access = 'stdout', format = 'json' }");
    let proxy = Proxy::start(&config);
    assert_eq!(proxy.ask("GET /").number("retry-after"), 86400);
    let refusal = proxy.ask("GET /");
    assert_eq!(refusal.status(), 429);
    assert!((3500..=3600).contains(&refusal.number("retry-after")));
    assert_eq!(proxy.spent("a", "127.0.0.1"), 1);
    proxy.process.wait_for(r#""outcome":"paused""#);
    assert_eq!(proxy.metric("paused{route='default'}"), 1.0);
    let status = run(penstock(proxy.folder.path()).args(["status", "--admin", &proxy.admin_address().to_string()]));
    assert!(status.contains("Route default is paused for "), "{status}");

    proxy.reload(&config);
    assert_eq!(proxy.status("GET /"), 429);
    let proxy = Proxy::in_folder(proxy.stop(Signal::TERM));
    assert_eq!(proxy.status("GET /"), 429);
    assert_eq!(third_party.calls().len(), 1);

    proxy.reload(&config.replace("obey_retry_after = true", "obey_retry_after = false"));
    assert_eq!(proxy.status("GET /"), 200);
}

#[test]
fn a_request_whose_connection_is_being_made_is_neither_sent_nor_charged() {
    let certificate = Certificate::new("localhost");
    let (may_answer, may_shake_hands) = (Arc::new(Barrier::new(2)), Arc::new(Barrier::new(2)));
    let (calls, connections) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let (settings, gate, noted) = (certificate.server(), may_shake_hands.clone(), (calls.clone(), connections.clone()));
    let app = Server::start(move |wire| {
        // The first call is answered once the second has begun to connect.
        if noted.1.fetch_add(1, SeqCst) == 1 {
            may_answer.wait();
            gate.wait();
        }
        let mut wire = wire.accept_tls(&settings);
        if wire.try_read().is_ok() && noted.0.fetch_add(1, SeqCst) == 0 {
            may_answer.wait();
            wire.write("HTTP/1.1 429 Slow down\r\nRetry-After: 600\r\nContent-Length: 0\r\n\r\n");
        }
    });
    let upstream = format!("url = 'https://localhost:{}', ca = {:?}", app.address.port(), certificate.file("pem"));
    let rest = "timeouts.connect = '1min'; rule.a.limit = '9/day'";
    let proxy = Proxy::start(&format!("upstream = {{ {upstream}, obey_retry_after = true }}; {ADMIN}; {rest}"));
    let [mut first, mut second] = [(); 2].map(|()| connect(proxy.address));
    first.send("GET /");
    eventually("the first is at the app", || calls.load(SeqCst) == 1);
    second.send("GET /");
    assert_eq!(first.read().status(), 429);
    may_shake_hands.wait();
    assert!(second.read().number("retry-after") > 500);
    assert_eq!((calls.load(SeqCst), proxy.spent("a", "127.0.0.1")), (1, 1));
}

#[test]
fn by_default_nothing_pauses() {
    let third_party = ThirdParty::pausing_for_an_hour();
    let proxy = Proxy::start(&format!("upstream = '{}'; {NO_LIMIT}", third_party.server.address));
    assert_eq!([(); 2].map(|()| proxy.status("GET /")), [429, 200]);
}

#[test]
#[ignore = "needs Redis"]
fn a_pause_and_its_end_reach_the_other_nodes() {
    let (redis, third_party) = (Redis::start(), ThirdParty::pausing_for_an_hour());
    let config = third_party.config("", &format!("store.redis = '{}'; {NO_LIMIT}", redis.url()));
    let [one, other] = [(); 2].map(|()| Proxy::start(&config));
    assert_eq!(one.status("GET /"), 429);
    eventually("the other knows", || other.metric("paused{route='default'}") == 1.0);
    assert_eq!((other.status("GET /"), third_party.calls().len()), (429, 1));

    one.reload(&config.replace("obey_retry_after = true", "obey_retry_after = false"));
    eventually("the other knows", || other.metric("paused{route='default'}") == 0.0);
    one.reload(&config);
    assert_eq!([one.status("GET /"), other.status("GET /")], [200; 2]);
}

#[test]
fn an_upstreams_headers_replace_the_clients_and_are_never_shown() {
    let app = App::start();
    let headers = "headers = { Authorization = 'Bearer ${API_KEY}', X-Team = 'ours', Cookie = '' }";
    let rest =
        "rule.a = { key = 'bearer', limit = '1/h' }; log = { access = 'stdout', format = 'json', level = 'debug' }";
    let folder = folder_with(&format!("upstream = {{ url = '{}', {headers} }}; {ADMIN}; {rest}", app.address));
    let checked = run(penstock(folder.path()).arg("check").env("API_KEY", "hunter2"));
    let proxy = Proxy::launch(penstock(folder.path()).env("API_KEY", "hunter2\n"), folder);

    // Rules see the client's own key.
    for key in ["one", "two"] {
        let request = format!("GET /\nAuthorization: Bearer {key}\nX_Team: theirs\nCookie: a=b\nConnection: X-Team");
        assert_eq!(proxy.status(&request), 200);
        let sent = app.last();
        assert_eq!([sent.headers("authorization"), sent.headers("x-team")], [["Bearer hunter2"], ["ours"]]);
        assert_eq!([sent.header("x_team"), sent.header("cookie")], [None; 2]);
    }
    proxy.ask("TRACE /\nX-Team: theirs");
    assert_eq!(app.last().header("x-team"), None);
    for text in [app.last().head, checked, proxy.process.output(), proxy.api("status", "").text()] {
        assert!(!text.contains("hunter2"), "{text}");
    }
}
