//! TLS and HTTP/2, from clients and to upstreams.

use std::sync::Arc;

use bytes::Bytes;

use futures_util::FutureExt;

use crate::support::*;

fn serving(config: &str) -> (App, Certificate, Proxy) {
    let (app, certificate) = (App::start(), Certificate::new("localhost"));
    let proxy = Proxy::before(&app, &format!("{}; {config}", certificate.config()));
    (app, certificate, proxy)
}

/// An app behind TLS, and what it sees.
pub fn secure_app(certificate: &Certificate) -> (Server, Arc<AppState>) {
    let (settings, state) = (certificate.server(), Arc::<AppState>::default());
    let shared = state.clone();
    (Server::start(move |wire| shared.serve(wire.accept_tls(&settings))), state)
}

#[test]
fn certificates_are_chosen_by_name_with_the_first_as_fallback() {
    let (app, first, wild) = (App::start(), Certificate::new("127.0.0.1"), Certificate::new("*.example.com"));
    let proxy = Proxy::before(
        &app,
        &format!("tls.listen = '127.0.0.1:0'; tls.certificates = [{}, {}]; {NO_LIMIT}", first.entry(), wild.entry()),
    );
    for (certificate, name) in [(&wild, "a.example.com"), (&first, "127.0.0.1")] {
        assert_eq!(certificate.connect(proxy.tls_address(), name, "http/1.1").ask("GET /").status(), 200);
    }
    assert_eq!(app.last().header("x-forwarded-proto"), Some("https"));
}

#[test]
fn a_key_that_does_not_fit_is_an_error() {
    let (one, other) = (Certificate::new("a"), Certificate::new("a"));
    let folder = folder_with(&format!(
        "upstream = 'app:80'; {NO_LIMIT}; tls.certificates = {{ cert = {:?}, key = {:?} }}",
        one.file("pem"),
        other.file("key")
    ));
    for arguments in [&["check"][..], &[]] {
        let output = penstock(folder.path()).args(arguments).output().unwrap();
        assert!(output.status.code() == Some(2));
        assert!(both_outputs(&output).contains("does not belong"));
    }
}

#[test]
fn a_renewed_certificate_is_picked_up() {
    let (_app, old, proxy) = serving(NO_LIMIT);
    let new = Certificate::new("localhost");
    for ending in ["pem", "key"] {
        std::fs::copy(new.file(ending), old.file(ending)).unwrap();
    }
    eventually("it is in use", || new.connect(proxy.tls_address(), "localhost", "http/1.1").try_ask("GET /").is_ok());
}

#[test]
fn the_plain_port_redirects_all_but_a_balancer_that_ended_tls() {
    let (_app, _certificate, proxy) = serving(&format!("tls.redirect = 8443; {TRUST_LOOPBACK}; {NO_LIMIT}"));
    let answer = connect_from(2, proxy.address).ask("POST /a?b\nHost: example.com:8080\nX-Forwarded-Proto: https");
    assert_eq!((answer.status(), answer.header("location")), (308, Some("https://example.com:8443/a?b")));
    assert_eq!(["https", "http"].map(|proto| proxy.status(&format!("GET /\nX-Forwarded-Proto: {proto}"))), [200, 308]);
}

#[test]
fn an_https_upstream_is_verified() {
    let (certificate, other) = (Certificate::new("localhost"), Certificate::new("localhost"));
    let (app, _) = secure_app(&certificate);
    for (host, ca, status) in
        [("localhost", &certificate, 200), ("127.0.0.1", &certificate, 502), ("localhost", &other, 502)]
    {
        let proxy = Proxy::start(&format!(
            "upstream = {{ url = 'https://{host}:{}', ca = {:?} }}; {NO_LIMIT}",
            app.address.port(),
            ca.file("pem")
        ));
        assert_eq!(proxy.status("GET /"), status, "{host}");
    }
}

#[tokio::test]
async fn an_http2_request_reaches_the_app_as_http1() {
    let (app, certificate, proxy) = serving(NO_LIMIT);
    let sender = certificate.http2(proxy.tls_address()).await;
    let answer = ask_http2(&sender, "GET /a?size=300000\ncookie: a=1\ncookie: b=2\nx-api-key: k").await.unwrap();
    assert_eq!(answer.body().len(), 300_000);
    let head = app.last().head;
    for line in [
        "GET /a?size=300000 HTTP/1.1\r\n",
        "\r\nHost: localhost\r\n",
        "\r\nCookie: a=1; b=2\r\n",
        "\r\nX-Api-Key: k\r\n",
    ] {
        assert!(head.contains(line), "{head}");
    }
    for (request, status) in [
        (format!("GET /\na: {}", "b".repeat(60_000)), 200),
        (format!("GET /{}", "\na: b".repeat(257)), 431),
        ("GET /\nhost: other".into(), 400),
    ] {
        assert_eq!(ask_http2(&sender, &request).await.unwrap().status(), status);
    }
    assert_eq!(sender.current_max_send_streams(), 100);
}

#[tokio::test]
async fn every_stream_is_counted_and_head_gets_no_body() {
    let (_app, certificate, proxy) = serving(&format!(
        "rule.a.limit = '4/h'; route.down = {{ path = '/down', upstream = '{}' }}",
        local(free_port())
    ));
    let sender = certificate.http2(proxy.tls_address()).await;
    for (request, status) in
        [("HEAD /", 200), ("GET /?status=204", 204), ("GET /?status=304", 304), ("HEAD /down", 502), ("HEAD /", 429)]
    {
        let answer = ask_http2(&sender, request).await.unwrap();
        assert_eq!((answer.status().as_u16(), answer.body().len()), (status, 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_that_is_reset_never_looks_whole() {
    let (ended, endings) = std::sync::mpsc::channel();
    let app = Server::start(move |mut wire| {
        let head = wire.head().unwrap();
        ended.send(None).unwrap();
        ended.send(Some(wire.body(&head, &mut Vec::new()).is_ok())).unwrap();
    });
    let certificate = Certificate::new("localhost");
    // Its requests are followed, so that they outlive their streams.
    let proxy =
        Proxy::start(&format!("upstream = '{}'; {}; rule.a.concurrency = 9", app.address, certificate.config()));
    let sender = certificate.http2(proxy.tls_address()).await;
    for reset in [true, false] {
        let (_answer, mut body) =
            sender.clone().ready().await.unwrap().send_request(http2_request("POST /"), false).unwrap();
        body.send_data(Bytes::from_static(b"half"), false).unwrap();
        assert_eq!(endings.recv_timeout(TIMEOUT), Ok(None));
        if reset {
            body.send_reset(h2::Reason::NO_ERROR)
        } else {
            body.send_data(Bytes::new(), true).unwrap()
        }
        assert_eq!(endings.recv_timeout(TIMEOUT), Ok(Some(!reset)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn http2_connections_that_idle_or_open_no_window_are_closed() {
    let (_app, certificate, proxy) =
        serving(&format!("timeouts = {{ idle = '1s', stall = '1s' }}; {ADMIN}; {NO_LIMIT}"));
    for request in ["GET /", "GET /?size=100000000"] {
        let mut sender = certificate.http2(proxy.tls_address()).await.ready().await.unwrap();
        let _unread = sender.send_request(http2_request(request), true).unwrap().0.await.unwrap();
        eventually(request, || proxy.metric("connections") == 0.0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_storm_of_resets_keeps_nobody_out() {
    let (app, certificate, proxy) = serving("threads = 1; rule.a.concurrency = 50");
    let before = proxy.process.memory("VmHWM");
    for _ in 0..10 {
        let mut sender = certificate.http2(proxy.tls_address()).await;
        for _ in 0..1000 {
            let Ok(ready) = sender.ready().await else { break };
            sender = ready;
            let Ok((_, mut stream)) = sender.send_request(http2_request("GET /?gate"), true) else { break };
            tokio::task::yield_now().await;
            stream.send_reset(h2::Reason::CANCEL);
        }
        assert_eq!(proxy.status_from(2, "GET /"), 200);
    }
    assert!(app.requests().len() <= 60);
    assert!(proxy.process.memory("VmHWM") < before + (64 << 20));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_is_not_read_is_reset_and_the_others_go_on() {
    let (app, certificate, proxy) = serving(&format!("timeouts.stall = '1s'; {ADMIN}; rule.a.concurrency = 2"));
    let sender = certificate.http2(proxy.tls_address()).await;
    let send =
        async |request| sender.clone().ready().await.unwrap().send_request(http2_request(request), true).unwrap().0;
    let (quiet, _unread) = (send("HEAD /?gate").await, send("GET /?size=100000000").await.await.unwrap());
    app.wait_for_running(1);
    eventually("its place is back", || proxy.status("GET /") == 200);
    app.open_gate();
    assert_eq!(quiet.await.unwrap().status(), 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn shutdown_waits_for_the_end_of_an_answer_that_http2_has_buffered() {
    let (_app, certificate, mut proxy) = serving(&format!("timeouts.shutdown = '1min'; {NO_LIMIT}"));
    let mut sender = certificate.http2(proxy.tls_address()).await.ready().await.unwrap();
    let mut body = sender.send_request(http2_request("GET /?size=70000"), true).unwrap().0.await.unwrap().into_body();
    proxy.process.signal(Signal::TERM);
    // The proxy has told the client to go once no new stream can be opened.
    eventually("GOAWAY arrives", || sender.clone().ready().now_or_never().is_some_and(|ready| ready.is_err()));
    let mut received = 0;
    while let Some(data) = body.data().await.transpose().unwrap() {
        received += data.len();
        body.flow_control().release_capacity(data.len()).unwrap();
    }
    assert!(received == 70_000);
    assert!(proxy.process.wait().success());
}

#[tokio::test(flavor = "multi_thread")]
async fn uploads_that_are_not_being_read_do_not_stop_another_on_their_connection() {
    let held = "rule.a = { match.path = '/held', limit = '1/min', algorithm = 'leaky-bucket', max_wait = '9h' }";
    let (_app, certificate, proxy) = serving(&format!("{ADMIN}; {held}"));
    proxy.ask("GET /held");
    let sender = certificate.http2(proxy.tls_address()).await;
    let upload = |mut sender: h2::client::SendRequest<Bytes>, request| {
        let (answer, mut body) = sender.send_request(http2_request(request), false).unwrap();
        body.send_data(vec![0; 1_000_000].into(), true).unwrap();
        tokio::spawn(answer)
    };
    for _ in 0..99 {
        upload(sender.clone().ready().await.unwrap(), "POST /held");
    }
    eventually("they are held", || proxy.metric("held_requests") == 99.0);
    let answer = upload(sender.ready().await.unwrap(), "POST /");
    let answer = tokio::time::timeout(TIMEOUT / 2, answer).await.unwrap().unwrap().unwrap();
    assert_eq!(answer.headers()["x-received"], "1000000");
}
