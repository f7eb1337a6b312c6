//! Deadlines and bounds on connections, the PROXY protocol, and shutdown.

use std::{
    io::Read,
    net::TcpStream,
    time::{Duration, Instant},
};

use crate::support::*;

#[test]
fn every_kind_of_silence_ends_on_a_deadline() {
    let (app, certificate) = (App::start(), Certificate::new("localhost"));
    let timeouts = "timeouts = { header = '2s', idle = '2s', stall = '2s' }";
    let proxy = Proxy::before(&app, &format!("{timeouts}; {}; {ADMIN}; {NO_LIMIT}", certificate.config()));
    at_once(6, |kind| {
        let started = Instant::now();
        match kind {
            0 => assert_eq!(connect(proxy.address).rest(), ""),
            1 => assert!(connect(proxy.address).write("GET / HT").rest().starts_with("HTTP/1.1 408")),
            2 => assert!(connect(proxy.address).send("GET /").rest().ends_with("xx")),
            3 => assert_eq!(connect(proxy.tls_address()).write("\x16\x03\x01").rest(), ""),
            4 => drop(
                certificate
                    .connect(proxy.tls_address(), "localhost", "h2")
                    .write("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0")
                    .rest(),
            ),
            _ => {
                let mut wire = connect(proxy.address);
                wire.send("GET /?size=1000000000").head().unwrap();
                eventually("a client that does not read is cut off", || proxy.metric("connections") == 0.0);
            }
        }
        assert!(started.elapsed() >= Duration::from_secs(2), "{kind}");
    });
}

#[test]
fn at_the_bound_an_idle_connection_makes_room() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("max_connections = 1; timeouts.idle = '1h'; {NO_LIMIT}"));
    let mut idle = connect(proxy.address);
    assert_eq!(idle.ask("GET /").status(), 200);
    assert_eq!(proxy.status("GET /"), 200);
    assert_eq!(idle.rest(), "");
}

#[test]
fn one_address_is_bounded_only_when_connections_are_scarce() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("max_connections = 10; max_connections_per_ip = 2; {NO_LIMIT}"));
    let mut open: Vec<_> = (0..8).map(|_| connect(proxy.address)).collect();
    assert!(open.iter_mut().all(|wire| wire.ask("GET /").status() == 200));
    assert!(connect(proxy.address).try_ask("GET /").is_err());
    assert_eq!(proxy.status_from(2, "GET /"), 200);
}

#[test]
fn thousands_of_trickled_heads_keep_nobody_out() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("timeouts.header = '5min'; {ADMIN}; {NO_LIMIT}"));
    let before = proxy.process.memory("VmRSS");
    let mut slow: Vec<_> = (0..5000).map(|number| connect_from(10 + (number % 50) as u8, proxy.address)).collect();
    for part in ["GET / HT", "TP/1.1\r\nA", ": b"] {
        for wire in &mut slow {
            wire.write(part);
        }
        assert_eq!(proxy.status("GET /"), 200);
    }
    eventually("all are open", || proxy.metric("connections") == 5000.0);
    assert!(proxy.process.memory("VmRSS") < before + 5000 * 64 * 1024);
}

#[test]
fn connections_are_kept_within_the_descriptor_limit() {
    let app = App::start();
    let config = format!("upstream = '{}'; threads = 2; store.file = false; {ADMIN}; {NO_LIMIT}", app.address);
    let folder = folder_with(&config);
    let mut shell = command("sh -c");
    let proxy = Proxy::launch(shell.args(["ulimit -n 64 && exec \"$0\"", BINARY]).current_dir(folder.path()), folder);
    // Each takes one descriptor for its client and one for the app, of the 28 that are not reserved.
    assert_eq!(proxy.metric("max_connections"), 14.0);
    let mut open: Vec<_> = (0..100).map(|_| connect(proxy.address)).collect();
    for wire in &mut open {
        wire.send("GET /?gate");
    }
    app.wait_for_running(14);
    assert_eq!(proxy.metric("connections"), 14.0);
    assert_eq!(proxy.metric("descriptors"), 28.0);
    assert!(proxy.process.descriptors() < 64, "some are left for the admin port, logs and state");
    drop(open);
    assert_eq!(proxy.status("GET /"), 200);
    assert!(!proxy.process.output().contains("cannot accept"));
}

#[test]
fn the_proxy_protocol_is_believed_from_trusted_peers_only() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("{TRUST_LOOPBACK}; client.proxy_protocol = true; {NO_LIMIT}"));
    let header = "PROXY TCP4 192.0.2.7 192.0.2.1 1000 80\r\n";
    let mut wire = connect(proxy.address);
    wire.write(&header[..14]);
    pause(50);
    assert_eq!(
        wire.write(header[14..].to_owned() + &head_of("GET /\nX-Forwarded-For: 192.0.2.8")).read().status(),
        200
    );
    assert_eq!(app.last().header("x-forwarded-for"), Some("192.0.2.7"));
    assert_eq!(connect_from(2, proxy.address).write(header).ask("GET /").status(), 400);
    assert_eq!(proxy.status_from(2, "GET /"), 200);
    assert!(connect(proxy.address).try_ask("GET /").is_err());
}

#[test]
fn shutdown_finishes_what_is_in_flight_and_turns_away_what_is_held() {
    for signal in [Signal::TERM, Signal::INT] {
        let app = App::start();
        let held = "rule.a = { match.path = '/held', limit = '1/h', algorithm = 'leaky-bucket', max_wait = '2h' }";
        let mut proxy = Proxy::before(&app, &format!("timeouts.shutdown = '5min'; {ADMIN}; {held}"));
        let [mut idle, mut slow, mut held] = [(); 3].map(|()| connect(proxy.address));
        idle.ask("GET /held");
        slow.send("GET /?gate");
        held.send("GET /held");
        app.wait_for_running(1);
        eventually("it is held", || proxy.metric("held_requests") == 1.0);

        proxy.process.signal(signal);
        assert_eq!((held.read().status(), idle.rest().as_str()), (503, ""));
        assert_eq!(
            ["/readyz", "/healthz"].map(|path| connect(proxy.admin_address()).ask(&format!("GET {path}")).status()),
            [503, 200]
        );
        eventually("it stops accepting", || TcpStream::connect(proxy.address).is_err());
        app.open_gate();
        assert_eq!(slow.read().status(), 200);
        assert!(proxy.process.wait().success());
    }
}

#[test]
fn an_endless_stream_does_not_keep_it_from_exiting() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("timeouts.shutdown = '500ms'; {NO_LIMIT}"));
    let mut stream = connect(proxy.address);
    stream.send("GET /?size=100000000000").0.read_exact(&mut [0; 1000]).unwrap();
    proxy.stop(Signal::TERM);
}
