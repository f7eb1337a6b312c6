//! Memory and descriptors. The benchmarks and the container's test send these loads at their full size.

use std::io::Write;

use crate::support::*;

#[test]
fn check_says_how_memory_is_divided_and_the_proxy_keeps_to_that() {
    let config = format!("upstream = 'app:80'; threads = 2; max_memory = '64MB'; {ADMIN}; rule.a.limit = '100/h'");
    let folder = folder_with(&config);
    let checked: serde_json::Value =
        serde_json::from_str(&run(penstock(folder.path()).args(["check", "--json"]))).unwrap();
    let part = |name: &str| checked["memory"][name].as_u64().unwrap();
    assert_eq!(part("key_bytes") + part("traffic_bytes") + part("program_bytes"), 64_000_000);
    assert_eq!(part("key_bytes"), checked["rules"][0]["max_memory_bytes"]);
    let said = run(penstock(folder.path()).arg("check"));
    assert!(said.contains(&format!("({} a rule, lowered to fit)", part("max_keys"))), "{said}");

    let proxy = Proxy::in_folder(folder);
    assert_eq!(proxy.metric("max_memory_bytes"), 64e6);
    assert!(proxy.metric("max_traffic_memory_bytes") <= part("traffic_bytes") as f64);
    proxy.reload(&config.replace("64MB", "1GB"));
    assert_eq!(proxy.metric("max_memory_bytes"), 1e9);
    assert!(proxy.process.output().contains("memory: up to 1.0 GB"));
}

#[test]
fn floods_stay_under_max_memory_and_leave_room_for_others_and_a_refused_key_refused() {
    let app = BusyApp::start();
    let certificate = Certificate::new("localhost");
    let proxy =
        Proxy::start(&flooded_config(&format!("max_memory = '80MB'; threads = 2; {ADMIN}"), &app, &certificate));
    let guess = || proxy.status_from(3, "POST /xmlrpc.php");
    assert_eq!(count(&[(); 11].map(|()| guess()), 429), 1);

    let mut flooder = Flooder::new(proxy.address, proxy.tls_address(), &certificate);
    flooder.divisor = 5;
    with_a_polite_client(proxy.address, proxy.admin_address(), || flooder.send(&Flood::ALL));
    assert!(proxy.process.memory("VmHWM") < 80_000_000, "{}", proxy.process.memory("VmHWM"));
    assert!(proxy.metric("connections_evicted_total{state='ending'}") > 0.0);
    assert!(proxy.process.output().contains("short of memory"));
    assert_eq!(guess(), 429);

    drop(flooder);
    eventually("all is given back", || {
        proxy.reload(&flooded_config(&format!("max_memory = '80MB'; threads = 2; {ADMIN}"), &app, &certificate));
        pause(1000);
        ["connections", "descriptors", "traffic_memory_bytes"].map(|name| proxy.metric(name)) == [0.0; 3]
    });
}

#[test]
fn an_unfinished_tls_message_is_counted() {
    let app = App::start();
    let certificate = Certificate::new("localhost");
    let proxy =
        Proxy::before(&app, &format!("{}; timeouts.header = '5min'; {ADMIN}; {NO_LIMIT}", certificate.config()));
    let hello = [&b"\x01\0\xff\0"[..], &[0; 47_996]].concat();
    let mut wire = connect(proxy.tls_address());
    for record in hello.chunks(16_000) {
        wire.write(b"\x16\x03\x01\x3e\x80").write(record);
    }
    eventually("it is counted", || proxy.metric("traffic_memory_bytes") > 96_000.0);
}

/// Each small part of a held body keeps the whole buffer that it was read into, which nothing counts.
#[test]
fn memory_that_is_not_counted_is_found_by_measuring() {
    fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, stream], payload].concat()
    }
    let app = App::start();
    let certificate = Certificate::new("localhost");
    let held = "rule.a = { match.path = '/held', limit = '1/min', algorithm = 'leaky-bucket', max_wait = '9h' }";
    let proxy = Proxy::before(&app, &format!("max_memory = '80MB'; threads = 2; {}; {held}", certificate.config()));
    proxy.ask("GET /held");
    let post = frame(1, 4, 1, b"\x83\x87\x04\x05/held\x01\x01a\0\x06expect\x0c100-continue");
    let parts = [frame(0, 0, 1, &[0; 256]), frame(0xee, 0, 0, &[0; 16_000])].concat().repeat(1000);
    let open = |_| {
        let mut wire = certificate.connect(proxy.tls_address(), "localhost", "h2");
        wire.write("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").write(frame(4, 0, 0, b"")).write(frame(4, 1, 0, b""));
        wire.write(&post).write(&parts);
        wire
    };
    let _open: Vec<_> = (0..15).map(open).collect();
    assert_eq!(proxy.status("GET /"), 200);
    assert!(proxy.process.output().contains("short of memory"));
    assert!(proxy.process.memory("VmHWM") < 80_000_000, "{}", proxy.process.memory("VmHWM"));
}

fn with_descriptors(count: usize, config: &str) -> Proxy {
    let folder = folder_with(config);
    let mut shell = command("sh -c");
    shell.args([&format!("ulimit -n {count} && exec \"$0\""), BINARY]);
    Proxy::launch(shell.current_dir(folder.path()).env("STATE_DIRECTORY", folder.path()), folder)
}

#[test]
fn when_descriptors_run_out_only_the_excess_of_those_who_hold_many_gets_503() {
    let app = BusyApp::start();
    let certificate = Certificate::new("localhost");
    let proxy = with_descriptors(512, &flooded_config(&format!("threads = 2; {ADMIN}"), &app, &certificate));
    let mut flooder = Flooder::new(proxy.address, proxy.tls_address(), &certificate);
    flooder.divisor = 5;
    let mut statuses = Vec::new();
    with_a_polite_client(proxy.address, proxy.admin_address(), || statuses = flooder.run(flooder.slow_streams()));
    let turned_away = count(&statuses, Some(503));
    assert_eq!(count(&statuses, Some(200)) + turned_away, 800);
    assert!((1..480).contains(&turned_away), "{turned_away}");
    assert_eq!(proxy.metric("turned_away_total{kind='request'}"), turned_away as f64);
    assert_eq!(proxy.metric("store_errors_total"), 0.0);
}

#[test]
fn requests_that_are_followed_after_their_client_has_left_still_make_room() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("max_connections = 2; {ADMIN}; rule.a.app_time = '1h/h'"));
    let gone = [(); 2].map(|()| {
        let mut wire = connect_from(2, proxy.address);
        wire.send("GET /?gate");
        wire
    });
    app.wait_for_running(2);
    drop(gone);
    assert_eq!(proxy.status("GET /"), 200);
    assert!(proxy.metric("connections_evicted_total{state='active'}") >= 1.0);
}

#[test]
fn websockets_and_steady_downloads_are_left_alone() {
    let app = BusyApp::start();
    let certificate = Certificate::new("localhost");
    let proxy = Proxy::start(&flooded_config("max_memory = '80MB'; threads = 2", &app, &certificate));
    let flooder = Flooder::new(proxy.address, proxy.tls_address(), &certificate);
    assert_eq!(flooder.websockets(1000), 1000);
    assert_eq!(flooder.steady_downloads(200), 200);
}

#[test]
fn a_pool_that_a_reload_has_replaced_keeps_no_idle_connection() {
    let app = App::start();
    let config = format!("upstream = '{}'; threads = 1; {ADMIN}; {NO_LIMIT}", app.address);
    let proxy = Proxy::start(&config);
    let mut download = connect(proxy.address);
    download.send("GET /?size=100000000000").head().unwrap();
    let mut late = connect(proxy.address);
    late.send("GET /?gate");
    app.wait_for_running(1);
    proxy.ask("GET /");
    proxy.reload(&config);
    eventually("the idle one is closed", || proxy.metric("descriptors") == 4.0);
    app.open_gate();
    late.read();
    eventually("the late one is not kept", || proxy.metric("descriptors") == 3.0);
}

#[test]
fn an_http2_client_that_never_stops_sending_is_still_timed_out() {
    let app = App::start();
    let certificate = Certificate::new("localhost");
    let proxy =
        Proxy::before(&app, &format!("{}; threads = 1; timeouts.header = '1s'; {NO_LIMIT}", certificate.config()));
    let mut wire = certificate.connect(proxy.tls_address(), "localhost", "h2");
    wire.write("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0");
    let unknown_frames = b"\0\0\0\xee\0\0\0\0\0".repeat(100_000);
    eventually("it is closed", || (0..20).any(|_| wire.0.get_mut().write_all(&unknown_frames).is_err()));
    assert_eq!(proxy.status("GET /"), 200);
}
