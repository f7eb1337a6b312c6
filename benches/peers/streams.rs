//! Answers that last: a sandbox beside production, an LLM's slots, `bandwidth` and `cost_field`.

use std::{
    io::Read,
    net::{Ipv4Addr, SocketAddr},
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::JoinSet,
};

use crate::{lab::*, support::*};

const PAGES: usize = 300;

/// Asks production for so many pages, about 30 a second from ten addresses. Gives their times, the quickest first.
/// A page that fails or takes five seconds counts as five seconds, and is the last.
fn production_times(proxy: SocketAddr, count: usize) -> Vec<Duration> {
    const GIVE_UP: Duration = Duration::from_secs(5);
    let mut times = Vec::new();
    while times.len() < count && times.last() != Some(&GIVE_UP) {
        pause(25);
        let mut wire = connect_as(Ipv4Addr::new(127, 1, 0, 1 + (times.len() % 10) as u8), proxy);
        wire.0.get_ref().set_read_timeout(Some(GIVE_UP)).unwrap();
        let started = Instant::now();
        let is_served = wire.try_ask("GET /").is_ok_and(|page| page.text() == "page");
        times.push(if is_served { started.elapsed() } else { GIVE_UP });
    }
    times.sort();
    times
}

fn p99(proxy: &Proxy) -> f64 {
    let times = production_times(proxy.address, PAGES);
    times[times.len() * 99 / 100].as_secs_f64() * 1000.0
}

/// The sandbox recipe, and for comparison the same with streams released and no bound on bytes.
fn sandbox_recipe(app: &SharedApp, is_whole: bool) -> Proxy {
    let mut changes = vec![("localhost:3000", app.address.to_string())];
    if !is_whole {
        changes.extend([("\"hold\"", "\"release\"".into()), ("2MB/s", "1TB/s".into()), ("2KB/s", "1TB/s".into())]);
    }
    recipe("sandbox", &changes)
}

fn print_p99(name: &str, p99: f64, quiet: f64) {
    println!("  {name:64}p99 {p99:6.1} ms = {:.2} times {quiet:.1} ms", p99 / quiet);
}

pub fn sandbox(_: &Lab) {
    for abuse in Abuse::ALL {
        for (addresses, is_whole) in [(1, true), (50, true), (50, false)] {
            let app = SharedApp::workers();
            let proxy = sandbox_recipe(&app, is_whole);
            production_times(proxy.address, 20);
            let quiet = p99(&proxy);
            let abused = abuse.during(proxy.address, addresses, || p99(&proxy));
            let without = if is_whole { "" } else { ", without hold and bandwidth" };
            print_p99(&format!("{abuse:?} from {addresses}{without}"), abused, quiet);
        }
    }
    for is_whole in [true, false] {
        let app = SharedApp::event_loop();
        let proxy = sandbox_recipe(&app, is_whole);
        let quiet = p99(&proxy);
        BusyWebSocket::during(proxy.address, |websocket| {
            print_p99(if is_whole { "A WebSocket" } else { "A WebSocket, without bandwidth" }, p99(&proxy), quiet);
            let banned = Instant::now();
            proxy.ban(BusyWebSocket::ADDRESS);
            eventually("it is closed", || websocket.is_closed.load(SeqCst));
            println!("  {:64}closed {:.2} s after its ban", "", banned.elapsed().as_secs_f64());
        });
    }
}

/// One key sends 16 streams of half a second to two slots, and then another sends one.
pub fn slots(_: &Lab) {
    let app = App::start();
    let proxy = Proxy::start(&format!(
        "upstream = {{ url = '{}', concurrency = 2, streams = 'hold', fair_by = 'bearer' }}",
        app.address
    ));
    let started = Instant::now();
    let waits = at_once(17, |index| {
        let key = if index == 16 { "second" } else { "first" };
        pause(if index == 16 { 600 } else { 0 });
        let (mut wire, sent) = (connect(proxy.address), Instant::now());
        let head = wire.send(&format!("GET /?parts=5&every=100&events\nAuthorization: Bearer {key}")).head().unwrap();
        let wait = sent.elapsed();
        wire.body(&head, &mut std::io::sink()).unwrap();
        wait
    });
    println!(
        "  at most {} ran; the second key waited {:.2} s; all took {:.2} s, of at least 4.5",
        app.state.most_running.load(SeqCst),
        waits[16].as_secs_f64(),
        started.elapsed().as_secs_f64()
    );
}

/// One key downloads on ten connections, over two threads.
pub fn shared_bandwidth(lab: &Lab) {
    let proxy = Proxy::start(&format!("upstream = '{}'; threads = 2; rule.a.bandwidth = '1MB/s'", local(lab.origin)));
    for seconds in [3, 10] {
        let started = Instant::now();
        let bytes = at_once(10, |_| {
            let mut wire = connect(proxy.address);
            wire.send("GET /huge").head().unwrap();
            let (mut buffer, mut bytes) = (vec![0; 1 << 16], 0);
            loop {
                let length = wire.0.read(&mut buffer).unwrap();
                if started.elapsed().as_secs() >= seconds {
                    return bytes;
                }
                bytes += length;
            }
        });
        let total = bytes.iter().sum::<usize>() as f64;
        let [least, most] = [bytes.iter().min(), bytes.iter().max()].map(|bytes| *bytes.unwrap() as f64 * 10.0 / total);
        println!(
            "  in {seconds} s: {:.3} MB/s; each had {least:.2} to {most:.2} of an even share",
            total / 1e6 / seconds as f64
        );
        pause(1000);
    }
}

/// A thousand downloads that each have a speed of their own, which nginx gives with `limit_rate`.
pub fn slowed(lab: &Lab) {
    for kilobytes in [10, 100, 300] {
        println!("  at {kilobytes} KB/s each:");
        let rule = format!("rule.a = {{ key = 'query:client', bandwidth = '{kilobytes}KiB/s' }}");
        let subjects = [
            lab.penstock_with("Penstock", BINARY, &rule),
            lab.nginx_with(Setup::default(), local(lab.origin), &format!("{LARGE_BUFFERS} limit_rate {kilobytes}k;")),
            Subject {
                name: "nginx, default buffers".into(),
                ..lab.nginx_with(Setup::default(), local(lab.origin), &format!("limit_rate {kilobytes}k;"))
            },
        ];
        compare_in(3, &subjects, "µs of CPU a megabyte", |subject| {
            let before = subject.process.cpu_time();
            let bytes = download(local(subject.port), 1000, Duration::from_secs(8));
            let expected = kilobytes * 1024 * 1000 * 8;
            assert!(bytes > expected * 7 / 10, "{} passed {bytes} of {expected} bytes", subject.name);
            (subject.process.cpu_time() - before) as f64 / 1000.0 / (bytes as f64 / 1e6)
        });
    }
}

/// The bytes that so many clients get in `length`. They start within a second, and read as fast as they can.
fn download(proxy: SocketAddr, clients: u64, length: Duration) -> u64 {
    let client = |number| async move {
        tokio::time::sleep(Duration::from_millis(1000 * number / clients)).await;
        let mut stream = tokio::net::TcpStream::connect(proxy).await.unwrap();
        stream.write_all(head_of(&format!("GET /huge?client={number}")).as_bytes()).await.unwrap();
        let (mut buffer, mut bytes) = (vec![0; 1 << 16], 0);
        let read = async {
            while let Ok(length @ 1..) = stream.read(&mut buffer).await {
                bytes += length as u64;
            }
        };
        let _ = tokio::time::timeout(length, read).await;
        bytes
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { (0..clients).map(client).collect::<JoinSet<_>>().join_all().await }).iter().sum()
}

/// The CPU of streams and answers with `cost_field`, against the same rule with `count_status`.
pub fn cost_field(lab: &Lab) {
    const EVENT: &str = r#"{"id":"chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG","object":"chat.completion.chunk","created":1741570283,"model":"a-model","system_fingerprint":"fp_fc9f1d7035","choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null}],"usage":null}"#;
    const LINE: &str = r#"{"model":"a-model","created_at":"2025-03-10T01:31:23.385406455Z","message":{"role":"assistant","content":" word"},"done":false}"#;
    const USAGE: &str = r#""usage":{"total_tokens":1}}"#;
    let events = format!("data: {EVENT}\n\n");
    let last_event = format!("data: {{{USAGE}\n\ndata: [DONE]\n\n");
    let numbers = "-0.006929283495992422,".repeat(3000);
    for (name, content_type, parts) in [
        (
            "500 events, each in a chunk",
            "text/event-stream",
            [vec![events.clone(); 500], vec![last_event.clone()]].concat(),
        ),
        (
            "500 lines, each in a chunk",
            "application/x-ndjson",
            [vec![format!("{LINE}\n"); 500], vec![format!("{{{USAGE}\n")]].concat(),
        ),
        ("500 events, ten in a chunk", "text/event-stream", [vec![events.repeat(10); 50], vec![last_event]].concat()),
        ("one answer of 300 bytes", "application/json", vec![EVENT.replace(r#""usage":null}"#, USAGE)]),
        (
            "one answer of 1 MB of numbers",
            "application/json",
            [vec![r#"{"data":["#.into()], vec![numbers; 15], vec![format!("0],{USAGE}")]].concat(),
        ),
    ] {
        println!("  {name}:");
        let mut answer = chunked_head(content_type).into_bytes();
        answer.extend(parts.iter().flat_map(|part| chunk(part.as_bytes())).chain(chunk(b"")));
        let app = Server::start(move |mut wire| {
            while wire.try_read().is_ok() {
                wire.write(&answer);
            }
        });
        let subjects = [("cost_field", "'usage.total_tokens'"), ("count_status", "200")].map(|(setting, value)| {
            let config =
                format!("upstream = '{}'; rule.a = {{ limit = '1000000/s', {setting} = {value} }}", app.address);
            lab.penstock_with(setting, BINARY, &config)
        });
        compare_cpu(&subjects, |subject| wrk(subject, "/", "-c8"));
        assert!(!subjects[0].process.output().contains("states no cost"));
    }
}
