//! `bandwidth`. That transfers are no slower than they must be is for the unit tests and the benchmark.

use std::{
    io::Read,
    time::{Duration, Instant},
};

use bytes::Bytes;

use crate::support::*;

const RULE: &str = "rule.a.bandwidth = '500KB/s'";

/// What 500 KB take, less the burst.
const LEAST: Duration = Duration::from_millis(900);

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| b'a' + (index % 23) as u8).collect()
}

#[test]
fn a_keys_downloads_and_uploads_are_slowed_over_all_its_connections() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("threads = 2; {RULE}"));
    let started = Instant::now();
    assert_eq!(at_once(10, |_| proxy.ask("GET /?size=50000").body.len()), [50_000; 10]);
    assert!(started.elapsed() >= LEAST);

    let body = pattern(125_000);
    let started = Instant::now();
    at_once(4, |index| {
        let mut wire = connect(proxy.address);
        let answer = match index {
            0 => wire.send("POST /\nTransfer-Encoding: chunked").write(chunk(&body)).write("0\r\n\r\n").read(),
            _ => wire.post("POST /", &body),
        };
        assert_eq!(answer.status(), 200);
    });
    assert!(started.elapsed() >= LEAST);
    assert!(app.requests()[10..].iter().all(|request| request.body == body));
}

#[tokio::test(flavor = "multi_thread")]
async fn so_are_those_on_http2() {
    let (app, certificate) = (App::start(), Certificate::new("localhost"));
    let proxy = Proxy::before(&app, &format!("{}; {RULE}", certificate.config()));
    let mut sender = certificate.http2(proxy.tls_address()).await.ready().await.unwrap();
    let started = Instant::now();
    let (answer, mut upload) = sender.send_request(http2_request("POST /?size=500000"), false).unwrap();
    upload.send_data(Bytes::from(pattern(500_000)), true).unwrap();
    let mut download = answer.await.unwrap().into_body();
    assert!(started.elapsed() >= LEAST);
    assert_eq!(app.last().body, pattern(500_000));

    let mut length = 0;
    while let Some(part) = download.data().await {
        let part = part.unwrap();
        length += part.len();
        download.flow_control().release_capacity(part.len()).unwrap();
    }
    assert_eq!(length, 500_000);
    assert!(started.elapsed() >= 2 * LEAST);
}

#[test]
fn a_websocket_is_slowed_in_each_direction() {
    let line = [pattern(499_999), vec![b'\n']].concat();
    let app = App::start();
    let proxy = Proxy::before(&app, RULE);
    let mut wire = connect(proxy.address);
    assert_eq!(wire.ask(WEBSOCKET).status(), 101);
    let started = Instant::now();
    assert_eq!(wire.write(&line).line().unwrap().as_bytes(), line);
    assert!(started.elapsed() >= 2 * LEAST);
}

#[test]
fn what_one_side_of_a_websocket_sent_before_it_closed_still_arrives() {
    let app = Server::start(|mut wire| {
        wire.read();
        wire.write("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
        wire.write(pattern(10_000));
    });
    let proxy = Proxy::start(&format!("upstream = '{}'; rule.a.bandwidth = '10KB/s'", app.address));
    let mut wire = connect(proxy.address);
    assert_eq!(wire.ask(WEBSOCKET).status(), 101);
    let mut received = [0; 10_000];
    for (index, part) in received.chunks_mut(1000).enumerate() {
        wire.0.read_exact(part).unwrap();
        if index < 4 {
            wire.write("ping");
        }
    }
    assert_eq!(received[..], pattern(10_000));
}

#[test]
fn waiting_for_it_trips_no_timeout_and_an_upload_that_was_held_is_paid_for() {
    let app = App::start();
    let timeouts = "timeouts.stall = '1s'; upstream.response_timeout = '2s'";
    let rules = "rule.a.bandwidth = '10KB/s'; rule.b = { limit = '2/s', algorithm = 'leaky-bucket' }";
    let proxy = Proxy::start(&format!("upstream.url = '{}'; {timeouts}; {rules}", app.address));
    proxy.ask("GET /");
    let started = Instant::now();
    let answer = connect(proxy.address).post("POST /?size=20000", pattern(40_000));
    assert_eq!((answer.number("x-received"), answer.body.len()), (40_000, 20_000));
    assert!(started.elapsed() >= Duration::from_millis(5800));
}

#[test]
fn an_upload_that_the_app_does_not_read_holds_up_no_other() {
    let (app, deaf) = (App::start(), Server::start(|_wire| pause(TIMEOUT.as_millis() as u64 * 2)));
    let route = format!(
        "route.deaf = {{ path = '/deaf', upstream = {{ url = '{}', response_timeout = '1h' }} }}",
        deaf.address
    );
    let proxy = Proxy::before(&app, &format!("{route}; rule.a.bandwidth = '2MB/s'"));
    let mut stuck = connect(proxy.address);
    stuck.0.get_ref().set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    stuck.send("POST /deaf\nContent-Length: 50000000").write(vec![0; 50_000_000]);
    assert_eq!(connect(proxy.address).post("POST /", pattern(1_000_000)).number("x-received"), 1_000_000);
}
