//! Places in flight, answers that are counted, and clients that hang up.

use std::{net::Shutdown, sync::atomic::Ordering::SeqCst};

use crate::support::*;

#[test]
fn abandoned_jobs_keep_their_places_until_the_app_is_done() {
    let in_the_upstream = format!("upstream.concurrency = 4; upstream.queue = 0; {NO_LIMIT}");
    for (config, status) in [("rule.a.concurrency = 4", 429), (&in_the_upstream, 503)] {
        let app = App::start();
        let proxy = Proxy::start(&format!("upstream.url = '{}'; {config}", app.address));
        for running in 1..=4 {
            let mut wire = connect(proxy.address);
            wire.send("GET /?gate");
            app.wait_for_running(running);
            // The proxy closes its side once it has seen the client leave.
            wire.0.get_ref().shutdown(Shutdown::Write).unwrap();
            assert_eq!(wire.rest(), "");
        }
        let refusal = proxy.ask("GET /?gate");
        assert_eq!(refusal.status(), status);
        assert_eq!(refusal.number("retry-after"), 1);
        app.open_gate();
        eventually("the places are back", || proxy.status("GET /") == 200);
        assert_eq!(app.state.most_running.load(SeqCst), 4);
    }
}

#[test]
fn a_place_comes_back_exactly_once_however_a_request_ends() {
    let (app, dying) = (App::start(), Server::saying("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"));
    let proxy = Proxy::start(&format!(
        "upstream = '{}'; {ADMIN}; rule.a.concurrency = 2; rule.none = {{ limit = '1/day', match.path = '/once' }}; \
         route.down = {{ path = '/down', upstream = '{}' }}; route.dying = {{ path = '/dying', upstream = '{}' }}; \
         route.late = {{ path = '/late', upstream = {{ url = '{0}', response_timeout = '50ms' }} }}",
        app.address,
        local(free_port()),
        dying.address
    ));
    let free = || proxy.api("inspect", r#"{"key": "127.0.0.1", "rule": "a"}"#).json()["rules"][0]["remaining"].clone();
    let mut download = connect(proxy.address);
    download.send("GET /?size=1000000000").head().unwrap();
    for request in ["GET /", "HEAD /", "GET /once", "GET /once", "GET /down", "GET /dying", "GET /late?gate"] {
        let _ = connect(proxy.address).try_ask(request);
        eventually(request, || free() == 1);
    }
    let mut upload = connect(proxy.address);
    upload.send("POST /\nContent-Length: 9").write("half");
    eventually("the upload has a place", || free() == 0);
    drop((upload, download));
    eventually("both are back", || free() == 2);
}

#[test]
fn slow_downloads_and_uploads_do_not_use_up_an_upstream() {
    let app = App::start();
    let proxy = Proxy::start(&format!(
        "upstream = {{ url = '{}', concurrency = 8, max_wait = '50s' }}; {NO_LIMIT}",
        app.address
    ));
    let mut slow: Vec<_> = (0..24).map(|_| connect(proxy.address)).collect();
    for wires in slow.chunks_mut(3) {
        wires[0].send("GET /?size=1000000000").head().unwrap();
        wires[1].send("POST /\nContent-Length: 1000").write("x");
        wires[2].send("POST /\nContent-Length: 1000000").write([b'x'; 70_000]);
    }
    pause(200);
    assert_eq!(proxy.status_from(2, "GET /"), 200);
    assert_eq!(connect_from(2, proxy.address).post("POST /", [b'x'; 200_000]).number("x-received"), 200_000);
}

#[test]
fn a_request_that_waits_too_long_for_the_app_gets_503() {
    let app = App::start();
    let proxy = Proxy::start(&format!(
        "upstream = {{ url = '{}', concurrency = 1, max_wait = '100ms' }}; {NO_LIMIT}",
        app.address
    ));
    let mut first = connect(proxy.address);
    first.send("GET /?gate");
    app.wait_for_running(1);
    assert_eq!((proxy.status("GET /"), app.requests().len()), (503, 1));
}

#[test]
fn a_failure_counts_though_its_client_hung_up_but_not_if_it_was_never_sent() {
    let port = free_port();
    let proxy =
        Proxy::start(&format!("upstream = '{}'; rule.a = {{ limit = '2/h', count_status = 401 }}", local(port)));
    assert_eq!([(); 3].map(|()| proxy.status("GET /")), [502; 3]);
    let app = App::on(port);
    for running in 1..=2 {
        let mut wire = connect(proxy.address);
        wire.send("GET /?gate&status=401");
        app.wait_for_running(running);
    }
    app.open_gate();
    eventually("both are charged", || proxy.ask("GET /").number("retry-after") > 3000);
}

#[test]
fn a_slow_request_puts_its_client_in_debt() {
    let app = App::start();
    let proxy = Proxy::before(&app, "rule.a.app_time = '100ms/h'");
    assert_eq!(proxy.status("GET /?sleep=300"), 200);
    assert!(proxy.ask("GET /").number("retry-after") > 7000);
}

#[test]
fn uploads_that_have_arrived_may_have_every_place() {
    let app = App::start();
    let proxy = Proxy::start(&format!(
        "upstream = {{ url = '{}', concurrency = 4, max_wait = '50s' }}; {NO_LIMIT}",
        app.address
    ));
    at_once(5, |index| match index {
        0 => {
            app.wait_for_running(4);
            app.open_gate();
        }
        _ => assert_eq!(connect(proxy.address).post("POST /?gate", vec![0; 500_000]).status(), 200),
    });
}
