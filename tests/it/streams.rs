//! Long and large exchanges.

use std::{
    io::{self, Read},
    sync::mpsc,
};

use crate::support::*;

const SHORT_TIMEOUTS: &str =
    "timeouts = { header = '1s', idle = '1s', stall = '1s' }; upstream.response_timeout = '1s'";

#[test]
fn events_arrive_at_once_through_long_silences_and_a_disconnect_reaches_the_app() {
    let ((next, wanted), (closed, was_closed)) = (mpsc::channel(), mpsc::channel());
    let wanted = std::sync::Mutex::new(wanted);
    let app = Server::start(move |mut wire| {
        wire.read();
        wire.write("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n");
        for () in wanted.lock().unwrap().iter().take(2) {
            wire.write("8\r\ndata: x\n\r\n");
        }
        closed.send(wire.rest()).unwrap();
    });
    let proxy = Proxy::start(&format!(
        "upstream.url = '{}'; {}; {NO_LIMIT}",
        app.address,
        SHORT_TIMEOUTS.replace("_timeout = '1s'", "_timeout = '3s'")
    ));
    let mut wire = connect(proxy.address);
    wire.send("GET /").head().unwrap();
    for silence in [0, 3500] {
        pause(silence);
        next.send(()).unwrap();
        assert_eq!([(); 3].map(|()| wire.line().unwrap()).concat(), "8\r\ndata: x\n\r\n");
    }
    drop(wire);
    assert_eq!(was_closed.recv_timeout(TIMEOUT), Ok(String::new()));
}

#[test]
fn a_websocket_loses_no_early_byte_and_is_one_request_with_one_place() {
    let app = Server::start(|mut wire| {
        assert_eq!(wire.read().header("upgrade"), Some("websocket"));
        wire.write("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nfirst\n");
        while let Ok(line) = wire.line() {
            wire.write(line);
        }
    });
    let proxy = Proxy::start(&format!(
        "upstream = {{ url = '{}', concurrency = 1 }}; timeouts.idle = '300ms'; rule.a.limit = '3/h'; rule.b.concurrency = 2",
        app.address
    ));
    let request = "GET /\nConnection: keep-alive, Upgrade\nUpgrade: websocket";
    let open = || {
        let mut wire = connect(proxy.address);
        assert_eq!(wire.write(head_of(request) + "early\n").read().status(), 101);
        assert_eq!([(); 2].map(|()| wire.line().unwrap()), ["first\n", "early\n"]);
        wire
    };
    let (mut one, other) = (open(), open());
    pause(1000);
    assert_eq!((one.write("later\n").line().unwrap().as_str(), proxy.status(request)), ("later\n", 429));
    drop(other);
    eventually("its place is back", || proxy.status(request) == 101);
}

#[test]
fn a_websocket_library_talks_through_it_over_tls() {
    let app = Server::start(|wire| {
        let mut socket = tungstenite::accept(wire.0.into_inner()).unwrap();
        while socket.read().and_then(|message| socket.send(message)).is_ok() {}
    });
    let certificate = Certificate::new("localhost");
    let proxy = Proxy::start(&format!("upstream = '{}'; {}; {NO_LIMIT}", app.address, certificate.config()));
    let stream = certificate.connect(proxy.tls_address(), "localhost", "http/1.1").0.into_inner();
    let (mut socket, _) = tungstenite::client("wss://localhost/", stream).unwrap();
    for message in [tungstenite::Message::text("hello"), tungstenite::Message::binary(vec![7; 3_000_000])] {
        socket.send(message.clone()).unwrap();
        assert_eq!(socket.read().unwrap(), message);
    }
}

#[test]
fn steady_transfers_outlast_every_timeout() {
    let app = App::start();
    let proxy = Proxy::start(&format!(
        "upstream.url = '{}'; {}; {NO_LIMIT}",
        app.address,
        SHORT_TIMEOUTS.replace("'1s'", "'2s'")
    ));
    at_once(2, |which| {
        let mut wire = connect(proxy.address);
        if which == 0 {
            wire.send("POST /\nContent-Length: 60");
            for _ in 0..60 {
                wire.write("x");
                pause(100);
            }
            assert_eq!(wire.read().number("x-received"), 60);
        } else {
            wire.send("GET /?size=60000000").head().unwrap();
            for _ in 0..60 {
                wire.0.read_exact(&mut vec![0; 1_000_000]).unwrap();
                pause(100);
            }
        }
    });
}

#[test]
fn a_gigabyte_each_way_passes_in_flat_memory() {
    const GIGABYTE: u64 = 1 << 30;
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("threads = 1; {NO_LIMIT}"));
    let mut wire = connect(proxy.address);
    wire.ask("GET /");
    let before = proxy.process.memory("VmHWM");
    wire.send(&format!("PUT /?size={GIGABYTE}\nContent-Length: {GIGABYTE}"));
    let megabyte = vec![0; 1 << 20];
    for _ in 0..1024 {
        wire.write(&megabyte);
    }
    let head = wire.head().unwrap();
    assert_eq!((head.number("x-received"), wire.body(&head, &mut io::sink()).unwrap()), (GIGABYTE, GIGABYTE));
    assert!(proxy.process.memory("VmHWM") < before + (32 << 20));
}
