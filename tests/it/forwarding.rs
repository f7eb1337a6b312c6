//! What the app gets, and what the client gets back.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use crate::support::*;

fn pair(config: &str) -> (App, Proxy) {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("threads = 1; {NO_LIMIT}; {config}"));
    (app, proxy)
}

fn before(server: &Server) -> Proxy {
    Proxy::start(&format!("upstream = '{}'; threads = 1; {NO_LIMIT}", server.address))
}

#[test]
fn a_request_arrives_as_it_was_sent() {
    let (app, proxy) = pair("");
    for target in ["/projects/a%2Fb", "/fetch/https://example.com//x", "/?a=%20+b&a=", "/a/../b;c", "/%ff%"] {
        assert_eq!(
            connect(proxy.address).post(&format!("PUT {target}\nX-API-Key: k\nauthorization: a"), "body").status(),
            200
        );
        let expected = format!(
            "PUT {target} HTTP/1.1\r\nHost: test\r\nX-API-Key: k\r\nauthorization: a\r\nContent-Length: 4\r\nX-Forwarded-For: 127.0.0.1\r\n\
             X-Forwarded-Proto: http\r\nX-Forwarded-Host: test\r\nX-Real-Ip: 127.0.0.1\r\n\r\n"
        );
        assert_eq!((app.last().head, app.last().text()), (expected, "body".into()));
    }
    assert_eq!((proxy.status("OPTIONS *"), app.last().word(1)), (200, "*"));
}

#[test]
fn forwarding_headers_are_kept_from_a_trusted_peer_only() {
    let (app, proxy) = pair(&format!("{TRUST_LOOPBACK}; rule.k = {{ limit = '99/h', key = 'header:X-Api-Key' }}"));
    let request = "GET /\nX-Forwarded-For: 192.0.2.1\nX-Forwarded-Proto: https\nX-Forwarded-Port: 443\nForwarded: for=x\nX-Real-IP: 192.0.2.9\n\
        X_Forwarded_For: x\nX_Api_Key: x\nx.api-key: x\nX_Other: y\nConnection: X-Forwarded-For, X-Hop, Host\nX-Hop: x\nKeep-Alive: 5\nTE: trailers";
    let names =
        ["x-forwarded-for", "x-forwarded-proto", "x-forwarded-port", "forwarded", "x-real-ip", "x_other", "host"];
    for (peer, expected) in [
        (1, ["192.0.2.1, 127.0.0.1", "https", "443", "for=x", "192.0.2.1", "y", "test"]),
        (2, ["127.0.0.2", "http", "", "", "127.0.0.2", "y", "test"]),
    ] {
        proxy.status_from(peer, request);
        let seen = app.last();
        assert_eq!(names.map(|name| seen.headers(name).concat()), expected);
        for name in ["x_forwarded_for", "x_api_key", "x.api-key", "connection", "x-hop", "keep-alive", "te", "via"] {
            assert_eq!(seen.header(name), None, "{name}");
        }
    }
}

#[test]
fn an_answer_keeps_its_cookies_and_loses_what_was_about_its_connection() {
    let app = Server::saying(
        "HTTP/1.1 200 OK\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2; Expires=Wed, 09 Jun 2100 10:18:14 GMT\r\nSet-Cookie: c=3\r\nContent-Length: 99\r\n\
         Transfer-Encoding: chunked\r\nConnection: close, X-Hop\r\nX-Hop: x\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
    );
    let answer = before(&app).ask("GET /");
    assert_eq!(answer.headers("set-cookie"), ["a=1", "b=2; Expires=Wed, 09 Jun 2100 10:18:14 GMT", "c=3"]);
    assert!(answer.head.contains("Set-Cookie:"));
    assert!(answer.text() == "hi");
    assert_eq!(["content-length", "x-hop", "connection"].map(|name| answer.header(name)), [None; 3]);
}

#[test]
fn answers_without_a_body_leave_the_connection_usable() {
    let (_app, proxy) = pair(&format!(
        "rule.once = {{ limit = '1/h', match.path = '/once' }}; route.down = {{ path = '/down', upstream = '{}' }}",
        local(free_port())
    ));
    let mut wire = connect(proxy.address);
    let requests = ["HEAD /once?size=7", "GET /?status=204", "GET /?status=304", "HEAD /once", "HEAD /down", "GET /"];
    let answers = requests.map(|request| wire.ask(request));
    assert_eq!(answers.each_ref().map(Message::status), [200, 204, 304, 429, 502, 200]);
    assert!(answers.iter().all(|answer| answer.head.starts_with("HTTP/1.1")));
    assert!(answers[0].number("content-length") == 7);
}

#[test]
fn a_body_of_unknown_length_is_forwarded_even_on_a_get() {
    let (app, proxy) = pair("");
    connect(proxy.address).send("GET /\nTransfer-Encoding: chunked").write("2\r\nhi\r\n0\r\n\r\n").read();
    assert_eq!(app.last().text(), "hi");
}

#[test]
fn http_1_0_works_on_either_side() {
    let (app, proxy) = pair("");
    assert!(connect(proxy.address).write("GET / HTTP/1.0\r\n\r\n").rest().ends_with("\r\n\r\nxx"));
    assert_eq!((app.last().word(2), app.last().header("host")), ("HTTP/1.1", Some(app.address.to_string().as_str())));

    let old = Server::saying("HTTP/1.0 200 OK\r\n\r\nuntil the close");
    let proxy = before(&old);
    let mut wire = connect(proxy.address);
    assert_eq!([(); 2].map(|()| wire.ask("GET /").text()), ["until the close"; 2]);
}

#[test]
fn continue_is_sent_only_to_a_request_that_passes() {
    let (app, proxy) = pair("rule.once.limit = '1/h'");
    let request = "POST /\nExpect: 100-continue\nContent-Length: 2";
    let mut wire = connect(proxy.address);
    assert_eq!(
        [wire.ask(request).status(), wire.write("hi").read().status(), wire.ask(request).status()],
        [100, 200, 429]
    );
    assert_eq!(app.last().text(), "hi");
}

#[test]
fn a_client_that_writes_before_it_reads_gets_its_refusal() {
    let (_app, proxy) = pair("rule.once.limit = '1/h'");
    proxy.ask("GET /");
    let mut wire = connect(proxy.address);
    wire.send("POST /\nContent-Length: 5000000");
    std::io::Write::write_all(wire.0.get_mut(), &vec![b'x'; 5_000_000]).unwrap();
    assert_eq!(wire.read().status(), 429);
}

#[test]
fn a_get_that_meets_a_closing_connection_is_sent_again_and_a_post_is_not() {
    let requests = Arc::new(AtomicUsize::new(0));
    let counted = requests.clone();
    let app = Server::start(move |mut wire| {
        for answer in ["HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", ""] {
            counted.fetch_add(usize::from(wire.try_read().is_ok_and(|request| request.word(1) == "/counted")), SeqCst);
            wire.write(answer);
        }
    });
    let proxy = Proxy::start(&format!(
        "upstream = '{}'; threads = 1; rule.a = {{ limit = '2/h', match.method = 'GET' }}",
        app.address
    ));
    assert_eq!(([proxy.status("GET /"), proxy.status("GET /counted")], requests.swap(0, SeqCst)), ([200, 200], 2));
    // Only a connection that was used within the last second is given a POST.
    eventually("a POST meets a closing connection", || {
        let status = proxy.status("POST /counted");
        assert_eq!(requests.swap(0, SeqCst), 1);
        status == 502
    });
}

#[test]
fn a_connection_that_is_logged_in_serves_no_other_client() {
    let (app, proxy) = pair("");
    let mut owner = connect(proxy.address);
    owner.ask("GET /\nAuthorization: NTLM abc");
    proxy.ask("GET /");
    owner.ask("GET /");
    drop(owner);
    proxy.ask("GET /");
    let connections: Vec<_> = app.state.seen.lock().unwrap().iter().map(|(.., connection)| *connection).collect();
    assert_eq!(connections, [0, 1, 0, 1]);
}

#[test]
fn an_offer_of_h2c_is_served_as_a_plain_request_to_its_last_byte() {
    let (app, proxy) = pair("");
    let mut wire = connect(proxy.address);
    let offer = "Upgrade: h2c\nHTTP2-Settings: AAMAAABk\nConnection: Upgrade, HTTP2-Settings";
    assert_eq!([(); 2].map(|()| wire.ask(&format!("GET /\n{offer}")).status()), [200; 2]);
    assert_eq!((app.last().header("upgrade"), app.last().header("http2-settings")), (None, None));
    // One of these ends just as the socket's buffers are full.
    let sizes = (200_000..900_000).step_by(35_000);
    let mut wires: Vec<_> = sizes.map(|size| (size, connect(proxy.address))).collect();
    for (size, wire) in &mut wires {
        wire.send(&format!("GET /?size={size}\n{offer}, close"));
    }
    pause(500);
    wires.iter_mut().for_each(|(size, wire)| assert_eq!(wire.read().body.len(), *size));
}

#[test]
fn a_broken_answer_is_never_a_clean_one() {
    for bytes in [
        "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n",
    ] {
        assert!(connect(before(&Server::saying(bytes)).address).try_ask("GET /").is_err());
    }
    for bytes in [
        "",
        "not HTTP\r\n\r\n",
        "HTTP/1.1 101 Switching\r\nUpgrade: h2c\r\n\r\n",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    ] {
        assert_eq!(before(&Server::saying(bytes)).status("GET /"), 502, "{bytes}");
    }
}

#[test]
fn a_broken_answer_resets_a_client_that_reads_until_the_close() {
    let app = Server::saying("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n");
    assert!(connect(before(&app).address).write("GET / HTTP/1.0\r\n\r\n").try_read().is_err());
}

#[test]
fn an_app_that_answers_early_and_stops_reading_holds_no_connection_for_ever() {
    let app = Server::start(|mut wire| {
        wire.head().unwrap();
        wire.write("HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n");
        std::thread::sleep(10 * TIMEOUT);
    });
    let proxy = Proxy::start(&format!("upstream = '{}'; timeouts.stall = '2s'; {ADMIN}; {NO_LIMIT}", app.address));
    assert_eq!(connect(proxy.address).post("POST /", vec![0; 50_000_000]).status(), 401);
    eventually("it is closed", || proxy.metric("connections") == 0.0);
}

#[test]
fn an_app_that_stops_reading_an_upload_and_never_answers_is_late() {
    let app = Server::start(|_wire| std::thread::sleep(10 * TIMEOUT));
    let proxy = Proxy::start(&format!("upstream = {{ url = '{}', response_timeout = '1s' }}; {NO_LIMIT}", app.address));
    assert_eq!(connect(proxy.address).post("POST /", vec![0; 50_000_000]).status(), 504);
}
