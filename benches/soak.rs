//! Mixed traffic for a long time, while the configuration reloads and the app and Redis restart.
//!
//! `cargo bench --bench soak` runs for 30 minutes, and `-- MINUTES` for so many. One node counts in
//! memory and one in Redis. The app checks the limit for itself. A third node
//! meanwhile takes one flood after another, in little memory.

#![allow(clippy::unwrap_used)]

#[expect(unused, reason = "the tests use the rest")]
#[path = "../tests/it/support/mod.rs"]
mod support;

use std::{
    collections::HashMap,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use support::*;

const LIMIT: usize = 20;
const PERIOD: Duration = Duration::from_secs(2);

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// What the app has seen of the keys that are over their limit.
#[derive(Default)]
struct Witness {
    /// When each request was sent and when it arrived. It was decided in between.
    requests: Mutex<HashMap<String, Vec<(Duration, Duration)>>>,
    /// The app's present life. Connections from an earlier one close.
    life: AtomicU64,
}

impl Witness {
    fn serve(self: &Arc<Self>, port: u16) -> Server {
        let (witness, life) = (self.clone(), self.life.fetch_add(1, SeqCst) + 1);
        Server::on(port, move |mut wire| {
            while let Some(request) = wire.try_read().ok().filter(|_| witness.life.load(SeqCst) == life) {
                if let Some(key) = request.header("k").filter(|key| key.starts_with("heavy")) {
                    let times = (Duration::from_nanos(request.number("sent")), START.elapsed());
                    witness.requests.lock().unwrap().entry(key.into()).or_default().push(times);
                }
                if request.header("upgrade").is_some() {
                    wire.write("HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
                    while wire.line().map(|line| wire.write(line)).is_ok() {}
                    return;
                }
                pause(if request.word(1) == "/slow" { 100 } else { 0 });
                wire.write(format!("HTTP/1.1 200 OK\r\nContent-Length: 3000\r\n\r\n{:3000}", ""));
            }
        })
    }

    /// Counts the runs of more than the limit that lay wholly within one period. Redis's keys are
    /// excused around `outages`, in which it loses its counts.
    fn check(&self, outages: &[(Duration, Duration)]) {
        let (mut checked, mut all) = (0, self.requests.lock().unwrap());
        for (key, requests) in all.iter_mut() {
            // A GET that met a closing connection is sent again, and is one request.
            requests.sort();
            requests.dedup_by_key(|(sent, _)| *sent);
            for run in requests.windows(LIMIT + 1) {
                let (from, to) = (run[0].0, run.iter().map(|(_, arrived)| *arrived).max().unwrap());
                if !(key.ends_with("node1") && outages.iter().any(|&(began, ended)| from <= ended && began <= to)) {
                    assert!(to - from >= PERIOD, "{key} got more than {LIMIT} through between {from:?} and {to:?}");
                    checked += 1;
                }
            }
        }
        assert!(checked > 100, "too little got through to tell");
        assert!(all.len() == 8, "too little got through to tell");
        println!("{checked} runs of {} requests each took a whole period", LIMIT + 1);
    }
}

/// Half are from a few keys that are over their limit, and half from new keys.
fn request(random: &mut fastrand::Rng, path: &str, node: usize) -> String {
    let key = if random.bool() { format!("heavy{}-node{node}", random.u8(..4)) } else { random.u64(..).to_string() };
    format!("GET {path}\nk: {key}\nsent: {}", START.elapsed().as_nanos())
}

/// One connection's worth of one kind of traffic. Gives the answers that it got.
fn visit(kind: usize, node: usize, proxy: &Proxy, certificate: &Certificate, random: &mut fastrand::Rng) -> u64 {
    let expected = |status: u16| assert!([101, 200, 429, 502].contains(&status), "an answer of {status}");
    let mut wire = connect(proxy.address);
    match kind {
        0 => (0..50).map(|_| expected(wire.ask(&request(random, "/", node)).status())).count() as u64,
        1 => tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let sender = certificate.http2(proxy.tls_address()).await;
            let requests: Vec<_> = (0..20).map(|_| request(random, "/", node)).collect();
            let answers =
                futures_util::future::join_all(requests.iter().map(|request| ask_http2(&sender, request))).await;
            answers.into_iter().map(|answer| expected(answer.unwrap().status().as_u16())).count() as u64
        }),
        2 => {
            let status = wire.ask(&(request(random, "/", node) + "\nConnection: Upgrade\nUpgrade: websocket")).status();
            expected(status);
            (0..20)
                .take_while(|_| status == 101)
                .for_each(|_| assert_eq!(wire.write("hello\n").line().unwrap(), "hello\n"));
            1
        }
        _ => {
            wire.send(&request(random, "/slow", node));
            pause(random.u64(..60));
            0
        }
    }
}

/// Sends every flood in turn and then all together, over and over, while a polite client is served.
fn flood_until(end: Duration) {
    const MAX_MEMORY: u64 = 96_000_000;
    let app = BusyApp::start();
    let certificate = Certificate::new("localhost");
    let node =
        Proxy::start(&flooded_config(&format!("max_memory = {MAX_MEMORY}; threads = 2; {ADMIN}"), &app, &certificate));
    let mut rounds = 0;
    let asked = with_a_polite_client(node.address, node.admin_address(), || {
        for floods in Flood::ALL.chunks(1).chain([&Flood::ALL[..]]).cycle().take_while(|_| START.elapsed() < end) {
            let mut flooder = Flooder::new(node.address, node.tls_address(), &certificate);
            flooder.divisor = 3;
            flooder.send(floods);
            pause(2000);
            rounds += 1;
        }
    });
    eventually("the floods' connections end", || node.metric("connections") == 0.0);
    let peak = node.process.memory("VmHWM");
    println!("{rounds} floods, {asked} polite requests, at most {} MB", peak / 1_000_000);
    assert!(peak < MAX_MEMORY);
    eventually("the limit recovers", || node.metric("max_traffic_memory_bytes") > 30e6);
    assert!(!node.process.output().contains("panicked"));
}

fn main() {
    let minutes: u64 = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(30);
    let (length, witness, certificate) =
        (Duration::from_secs(60 * minutes), Arc::<Witness>::default(), Certificate::new("localhost"));
    let (app_port, redis_port) = (free_port(), free_port());
    let (mut app, mut redis) = (witness.serve(app_port), Redis::on(redis_port, ""));
    let config = |node: usize, round: u64| {
        let store = if node == 0 {
            String::new()
        } else {
            format!("store.redis = 'redis://{}'; store.timeout = '20s'", local(redis_port))
        };
        format!(
            "upstream = {{ url = '{}', concurrency = 64 }}; {}; {ADMIN}; {store}; store.max_keys = 5000; log.access = '/dev/null'; \
             rule.checked = {{ key = 'header:K', limit = '{LIMIT}/{PERIOD:?}', algorithm = 'sliding-window' }}; \
             rule.paced = {{ key = 'header:K', limit = '{}/s', burst = 5, max_wait = '50ms' }}; \
             rule.places = {{ key = 'header:K', concurrency = 4, max_wait = '100ms' }}; \
             rule.failures = {{ key = 'header:K', limit = '1000/s', count_status = '5xx' }}; rule.kept = {{ key = 'header:K', limit = '9/min', burst = 99999 }}",
            local(app_port),
            certificate.config(),
            50 + round % 7
        )
    };
    let nodes = [0, 1].map(|node| Proxy::start(&config(node, 0)));
    let at_rest = nodes.each_ref().map(|node| node.process.descriptors());
    let (answers, mut outages, mut samples) = (AtomicU64::new(0), Vec::new(), Vec::new());
    let end = START.elapsed() + length;

    thread::scope(|scope| {
        scope.spawn(|| flood_until(end));
        for client in 0..8 {
            let (nodes, certificate, answers) = (&nodes, &certificate, &answers);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(client as u64);
                while START.elapsed() < end {
                    answers
                        .fetch_add(visit(client / 2, client % 2, &nodes[client % 2], certificate, &mut random), SeqCst);
                    pause(20);
                }
            });
        }
        for round in (1..).take_while(|_| START.elapsed() < end) {
            pause(2000);
            nodes.iter().enumerate().for_each(|(index, node)| node.reload(&config(index, round)));
            samples.push(nodes.each_ref().map(|node| (node.process.memory("VmRSS"), node.process.descriptors())));
            if round % 10 == 3 {
                drop(app);
                app = witness.serve(app_port);
            } else if round % 10 == 7 {
                let began = START.elapsed();
                drop(redis);
                eventually("the outage is noticed", || nodes[1].metric("store_up") == 0.0);
                redis = Redis::on(redis_port, "");
                eventually("Redis is back", || nodes[1].metric("store_up") == 1.0);
                outages.push((began, START.elapsed()));
            }
        }
    });

    println!("{} answers, {} reloads, {} restarts of Redis", answers.into_inner(), samples.len(), outages.len());
    witness.check(&outages);
    for (index, node) in nodes.iter().enumerate() {
        let most = |part: &[[(u64, usize); 2]]| {
            part.iter().map(|sample| sample[index]).fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)))
        };
        let (earlier, later) = samples.split_at(samples.len() / 2);
        let (earlier, later) = (most(earlier), most(later));
        node.reload(&config(index, 0));
        eventually("descriptors return", || node.process.descriptors() <= at_rest[index] + 2);
        assert_eq!(
            ["connections", "held_requests", "queue_depth{route='default'}"].map(|name| node.metric(name)),
            [0.0; 3]
        );
        let megabytes = [earlier.0, later.0, node.process.memory("VmRSS")].map(|bytes| bytes >> 20);
        println!(
            "node {index}, in each half and after: {megabytes:?} MB, {:?} descriptors",
            [earlier.1, later.1, node.process.descriptors()]
        );
        assert!(later.0 < earlier.0 * 5 / 4 + (8 << 20), "memory and descriptors level off");
        assert!(later.1 < earlier.1 + 100, "memory and descriptors level off");
        assert!(!node.process.output().contains("panicked"));
    }
}
