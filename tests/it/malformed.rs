//! Bad requests get the right status, and reach nobody.

use crate::support::*;

#[test]
fn a_bad_request_gets_its_status_and_costs_nothing() {
    let app = App::start();
    let proxy = Proxy::start(&format!(
        "upstream = {{ url = '{}', max_body = '1KB' }}; rule.a = {{ limit = '1/h', match.path = '/' }}",
        app.address
    ));
    let fields = |count| format!("GET /{}", "\nA: b".repeat(count));
    for (bytes, status) in [
        ("\x16\x03\x01 hello\r\n\r\n".to_owned(), 400),
        ("GET / HTTP/1.1\r\n\r\n".into(), 400),
        ("GET http://test/ HTTP/1.1\r\n\r\n".into(), 400),
        (head_of("GET /\nHost: a\nHost: b"), 400),
        (head_of("GET /\nHost: user@a"), 400),
        (head_of("GET /\nHost: a/b"), 400),
        (head_of("GET /\nHost: a:x"), 400),
        (head_of("GET /\nA : b"), 400),
        (head_of("GET *"), 400),
        (head_of("GET test:80"), 400),
        (head_of("POST /\nContent-Length: 1\nContent-Length: 2"), 400),
        (head_of("CONNECT 127.0.0.1:1"), 405),
        (head_of("POST /\nContent-Length: 1001"), 413),
        (head_of(&format!("GET {}", "/a;b//./%2f..%3b/../x".repeat(2000))), 414),
        (head_of("POST /\nContent-Length: 1\nExpect: more"), 417),
        (head_of(&fields(256)), 431),
        (head_of(&format!("GET /\nA: {}", "b".repeat(66_000))), 431),
        (head_of("POST /\nTransfer-Encoding: gzip, chunked"), 501),
    ] {
        assert_eq!(connect(proxy.address).write(&bytes).read().status(), status, "{:.80}", bytes.escape_debug());
    }
    assert!(app.requests().is_empty());
    assert_eq!(proxy.status(&format!("{}\nB: {}", fields(250), "b".repeat(60_000))), 200);
}

#[test]
fn a_path_that_nothing_reads_is_not_worked_through() {
    let app = App::start();
    let path = "/a;b//./%2f..%3b/../x".repeat(2000);
    assert_eq!(Proxy::before(&app, NO_LIMIT).status(&format!("GET {path}")), 200);
    assert_eq!(app.last().word(1), path);
}

#[test]
fn two_lengths_never_make_two_requests() {
    let app = App::start();
    let proxy = Proxy::before(&app, NO_LIMIT);
    let hidden = head_of("GET /hidden");
    for lengths in ["Content-Length: 5\nTransfer-Encoding: chunked", "Transfer-Encoding: chunked\nContent-Length: 5"] {
        let body = format!("{:x}\r\n{hidden}\r\n0\r\n\r\n", hidden.len());
        connect(proxy.address).send(&format!("POST /\n{lengths}")).write(body).read();
    }
    assert!(app.requests().iter().all(|request| request.word(1) == "/" && request.header("content-length").is_none()));
}

#[test]
fn an_absolute_target_names_the_host_and_nothing_to_dial() {
    let (app, other) = (App::start(), App::start());
    let proxy = Proxy::before(&app, NO_LIMIT);
    assert_eq!(proxy.status(&format!("GET http://{}/a?b", other.address)), 200);
    assert_eq!((app.last().word(1), app.last().header("host")), ("/a?b", Some(other.address.to_string().as_str())));
    assert!(other.requests().is_empty());
}

#[test]
fn a_body_that_fails_is_the_clients_fault_and_never_whole_for_the_app() {
    let app = App::start();
    let proxy = Proxy::start(&format!(
        "upstream = {{ url = '{}', max_body = 10 }}; timeouts.stall = '2s'; {NO_LIMIT}",
        app.address
    ));
    for (body, status) in [("b\r\nhello world\r\n0\r\n\r\n", 413), ("2\r\nhi\r\nzz\r\n", 400), ("2\r\nhi\r\n", 408)] {
        assert_eq!(
            connect(proxy.address).send("POST /\nTransfer-Encoding: chunked").write(body).read().status(),
            status
        );
    }
    assert!(app.requests().is_empty());
}
