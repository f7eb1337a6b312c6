//! Places and `app_time` while an answer is on its way, and bans that end it.

use std::{io, sync::atomic::Ordering::SeqCst};

use crate::support::*;

const DOWNLOAD: &str = "GET /?size=1000000000";
const EVENTS: &str = "GET /?parts=100000&every=50&events";
const CSV: &str = "GET /?parts=100000&every=50";

fn with_places(app: &App, upstream: &str, rest: &str) -> Proxy {
    Proxy::start(&format!("upstream = {{ url = '{}', max_wait = '50s', {upstream} }}; {ADMIN}; {rest}", app.address))
}

fn places_in_use(proxy: &Proxy) -> u64 {
    proxy.api("status", "").json()["routes"][0]["queue"]["places_in_use"].as_u64().unwrap()
}

fn open(proxy: &Proxy, client: u8, request: &str) -> Wire {
    let mut wire = connect_from(client, proxy.address);
    assert!(wire.send(request).head().unwrap().status() < 300);
    wire
}

#[test]
fn an_app_that_streams_its_answers_gets_no_more_than_its_places() {
    let app = App::start();
    let proxy = with_places(&app, "concurrency = 2", "");
    // With hang-ups too, after which this app works on until a write fails.
    at_once(8, |index| {
        let mut wire = open(&proxy, 1, "GET /?parts=3&every=100");
        if index % 2 == 0 {
            while wire.line().unwrap() != "0\r\n" {}
        }
    });
    assert_eq!(app.state.most_running.load(SeqCst), 2);
}

#[test]
fn a_hang_up_just_before_a_part_frees_no_place_while_the_app_still_works() {
    let app = App::start();
    let proxy = with_places(&app, "concurrency = 1", "");
    let stream = open(&proxy, 1, "GET /?parts=5&every=1600");
    pause(1000);
    drop(stream);
    assert_eq!(proxy.status_from(2, "GET /"), 200);
    assert_eq!(app.state.most_running.load(SeqCst), 1);
}

#[test]
fn slow_readers_websockets_and_event_streams_leave_the_places_to_others() {
    let app = App::start();
    let proxy = with_places(&app, "concurrency = 4", "rule.slow = { bandwidth = '1KB/s', match.path = '/slow' }");
    for request in [DOWNLOAD, WEBSOCKET, EVENTS, "GET /slow?size=1000000"] {
        let _open: Vec<_> = (0..8).map(|_| open(&proxy, 1, request)).collect();
        assert_eq!(proxy.status_from(2, "GET /"), 200, "{request}");
        eventually(request, || places_in_use(&proxy) == 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_http2_client_that_opens_no_window_frees_its_place() {
    let (app, certificate) = (App::start(), Certificate::new("localhost"));
    let proxy = with_places(&app, "concurrency = 1", &format!("timeouts.stall = '1h'; {}", certificate.config()));
    let mut sender = certificate.http2(proxy.tls_address()).await.ready().await.unwrap();
    let _unread = sender.send_request(http2_request(DOWNLOAD), true).unwrap().0.await.unwrap();
    assert_eq!(proxy.status("GET /"), 200);
}

#[test]
fn with_hold_every_stream_keeps_its_place_until_it_ends() {
    let app = App::start();
    let proxy = with_places(&app, "concurrency = 8, streams = 'hold'", "");
    let streams = [DOWNLOAD, WEBSOCKET, EVENTS, CSV].map(|request| open(&proxy, 1, request));
    pause(1600);
    assert_eq!(places_in_use(&proxy), 4);
    drop(streams);
    eventually("the places are back", || places_in_use(&proxy) == 0);
    app.wait_for_running(0);
}

#[test]
fn with_hold_a_second_key_gets_the_next_slot() {
    let app = App::start();
    let proxy = with_places(&app, "concurrency = 2, streams = 'hold', fair_by = 'bearer'", "");
    let send = |key: &str| {
        let mut wire = connect(proxy.address);
        wire.send(&format!("GET /?parts=2&every=50&events&gate\nAuthorization: Bearer {key}"));
        wire
    };
    let mut streams: Vec<_> = (0..16).map(|_| send("first")).collect();
    eventually("the first key's wait", || proxy.metric("queue_depth{route='default'}") == 14.0);
    streams.push(send("second"));
    eventually("the second key's waits", || proxy.metric("queue_depth{route='default'}") == 15.0);
    app.wait_for_running(2);
    app.open_gate();
    for stream in &mut streams {
        assert_eq!(stream.read().status(), 200);
    }
    let position = app.requests().iter().position(|request| request.head.contains("second"));
    // The two that come next are sent at about the same time.
    assert!(matches!(position, Some(2 | 3)), "{position:?}");
    assert_eq!(app.state.most_running.load(SeqCst), 2);
}

#[test]
fn app_time_counts_a_streamed_body_and_never_a_websocket() {
    let app = App::start();
    for streams in ["release", "hold"] {
        let proxy =
            with_places(&app, &format!("concurrency = 8, streams = '{streams}'"), "rule.a.app_time = '1h/300day'");
        let spent = |client| proxy.spent("a", &format!("127.0.0.{client}"));
        let websocket = open(&proxy, 1, WEBSOCKET);
        let at_its_head = spent(1);
        connect_from(2, proxy.address).ask("GET /?parts=4&every=100");
        assert!(spent(2) >= 399);

        let mut events = open(&proxy, 3, "GET /?parts=4&every=100&events");
        let before_its_end = spent(3);
        while events.line().unwrap() != "0\r\n" {}
        assert!(if streams == "hold" { spent(3) >= 399 } else { spent(3) <= before_its_end });
        drop(websocket);
        eventually("the WebSocket has ended", || places_in_use(&proxy) == 0);
        assert!(spent(1) <= at_its_head);
    }
}

#[test]
fn a_ban_ends_the_streams_of_its_address_and_no_others() {
    let app = App::start();
    let trap = "rule.trap = { match.path = '/.env', deny = true, ban_for = '1h', ban_scope = 'site' }";
    let proxy = with_places(&app, "concurrency = 20, streams = 'hold'", &format!("timeouts.stall = '1h'; {trap}"));
    let mut other = open(&proxy, 9, WEBSOCKET);
    for client in [2, 3] {
        let streams = [WEBSOCKET, EVENTS, DOWNLOAD].map(|request| open(&proxy, client, request));
        let mut upload = connect_from(client, proxy.address);
        upload.send("POST /\nContent-Length: 1000000").write([b'x'; 100_000]);
        eventually("each has a place", || places_in_use(&proxy) == 5);
        if client == 2 {
            proxy.ban([127, 0, 0, client].into());
        } else {
            assert_eq!(proxy.status_from(client, "GET /.env"), 403);
        }
        eventually("their places are back, though nothing is read", || places_in_use(&proxy) == 1);
        for mut stream in streams {
            let rest = io::copy(&mut stream.0, &mut io::sink());
            assert!(
                rest.map_or_else(|error| error.kind() == io::ErrorKind::ConnectionReset, |bytes| bytes < 100_000_000)
            );
        }
        assert!(upload.read().number("retry-after") > 3000);
    }
    assert_eq!(other.write("still here\n").line().unwrap(), "still here\n");
}
