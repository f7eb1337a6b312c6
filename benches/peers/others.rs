//! Redis, the fair queue and replay, each beside its own peer.

use std::{
    fs::File,
    io::{BufWriter, Write},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant},
};

use crate::{lab::*, support::*};

pub fn redis(lab: &Lab) {
    let redis = Redis::start();
    run(&mut command(&format!("taskset -a -p -c 1 {}", redis.process.id())));
    let ours = lab.penstock_with(
        "Penstock",
        BINARY,
        &format!("store.redis = '{}'; store.on_error = 'refuse'; store.timeout = '5s'; {NO_LIMIT}", redis.url()),
    );
    let theirs = lab.traefik(Setup::default(), &format!(", redis.endpoints = ['{}']", local(redis.port)));
    let subjects = [ours, theirs];
    compare(&subjects, "requests a second", |subject| {
        let scripts = redis.info("cmdstat_evalsha:calls=");
        let requests = wrk(subject, "/", "");
        assert!(
            redis.info("cmdstat_evalsha:calls=") + 100 >= scripts + requests,
            "{} does not use Redis",
            subject.name
        );
        requests as f64
    });
    let before = redis.process.cpu_time();
    let requests = wrk(&subjects[0], "/", "-d3s");
    println!(
        "  Redis takes {:.1} µs of CPU for one of Penstock's decisions",
        (redis.process.cpu_time() - before) as f64 / 1000.0 / requests as f64
    );
}

/// One address floods on 200 HTTP/2 connections, twenty times, with the default timeout. A failure of Redis's would let requests pass.
pub fn redis_flood(lab: &Lab) {
    let redis = Redis::start();
    let mut passed = Vec::new();
    let mut requests = 0;
    let mut errors = 0;
    for round in 0..20 {
        let admin = local(free_port());
        let store = format!("store = {{ redis = '{}', prefix = 'r{round}', on_error = 'allow' }}", redis.url());
        let proxy = Proxy::start(&format!(
            "upstream = '{}'; {}; admin.listen = '{admin}'; {store}; rule.a.limit = '7/day'",
            local(lab.origin),
            lab.certificate.config()
        ));
        let report = run(&mut command(&format!("h2load -c 200 -m 100 -D 4 https://{}/", proxy.tls_address())));
        assert!(report.contains(" 0 5xx"), "{report}");
        requests += proxy.metric("decisions_total{rule='a',outcome='refused'}") as u64;
        passed.push(proxy.metric("decisions_total{rule='a',outcome='allowed'}") as u64);
        errors += proxy.metric("store_errors_total") as u64;
        assert!(!proxy.process.output().contains("is not usable"), "{}", proxy.process.output());
    }
    let scripts = redis.info("cmdstat_evalsha:calls=");
    println!("  {requests} refused, by {scripts} scripts, with {errors} errors and no outage; passed: {passed:?}");
}

/// Twenty addresses flood an app of four workers on ten connections each, and one more asks once a second.
pub fn fair_queue(lab: &Lab) {
    const PAGE: &str = "GET /?sleep=50";
    const LENGTH: Duration = Duration::from_secs(30);
    let app = App::start();
    let ours = lab.penstock_with(
        "Penstock",
        BINARY,
        &format!("upstream = {{ url = '{}', concurrency = 4 }}; {NO_LIMIT}", app.address),
    );
    for subject in [ours, lab.haproxy_to(Setup::default(), &format!("{} maxconn 4", app.address))] {
        let timed = |client| {
            let (mut wire, started) = (connect_from(client, local(subject.port)), Instant::now());
            assert_eq!(wire.ask(PAGE).status(), 200);
            started.elapsed().as_secs_f64()
        };
        let (unloaded, started, served) =
            (median((0..5).map(|_| timed(3)).collect()), Instant::now(), AtomicU64::new(0));
        let slowest = at_once(201, |index| {
            let (mut wire, mut slowest) = (connect_from(10 + index as u8 / 10, local(subject.port)), 0.0_f64);
            while started.elapsed() < LENGTH {
                if index == 200 {
                    pause(1000);
                    slowest = slowest.max(timed(2));
                } else {
                    wire.ask(PAGE);
                }
                served.fetch_add((started.elapsed() < LENGTH).into(), SeqCst);
            }
            slowest
        })[200];
        let busy = served.into_inner() as f64 * 0.05 / 4.0 / LENGTH.as_secs_f64();
        println!(
            "  {:24}slowest {:.0} ms, {:.1} times unloaded; the app is {:.0}% busy",
            subject.name,
            slowest * 1000.0,
            slowest / unloaded,
            busy * 100.0
        );
    }
}

pub fn replay(lab: &Lab) {
    let config = lab.file(&whole("upstream = 'app:80'; rule.all.limit = '100/min'; rule.login = { limit = '5/15min', match.path = '/page/7' }"), "toml");
    let timed = |line: String| {
        let (mut process, started, mut memory) = (Process::spawn(&mut command(&line)), Instant::now(), 0);
        while !process.has_exited() {
            memory = process.try_memory("VmHWM").unwrap_or(memory);
            pause(10);
        }
        assert!(process.wait().success(), "{}", process.output());
        (started.elapsed().as_secs_f64(), memory as f64 / 1e6)
    };
    let logs = [1_000_000, 10_000_000].map(|lines| write_log(lab, lines));
    let runs: Vec<_> =
        (0..3).map(|_| logs.each_ref().map(|log| timed(format!("{BINARY} replay --json -c {config} {log}")))).collect();
    let [small, large] = [0, 1].map(|size| (median(runs.iter().map(|run| run[size].0).collect()), runs[0][size].1));
    let peer = timed(format!("goaccess {} --log-format=COMBINED --no-progress -o {}", logs[0], lab.file("", "json")));
    println!("  a million lines: {:.1} s, {:.0} MB; GoAccess {:.1} s, {:.0} MB", small.0, small.1, peer.0, peer.1);
    println!("  ten million: {:.1} s, {:.0} MB = {:.1} times the time", large.0, large.1, large.0 / small.0);
}

/// A hundred requests a second from 20,000 clients, a few of them heavy.
fn write_log(lab: &Lab, lines: i64) -> String {
    let (path, mut random) = (lab.file("", "log"), fastrand::Rng::with_seed(1));
    let mut log = BufWriter::new(File::create(&path).unwrap());
    for second in 0..lines / 100 {
        let time = jiff::Timestamp::from_second(1_740_000_000 + second)
            .unwrap()
            .strftime("%d/%b/%Y:%H:%M:%S +0000")
            .to_string();
        for index in 0..100 {
            let (client, page) = (random.u16(..if index < 10 { 4 } else { 20_000 }), random.u16(..500));
            let agent = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0";
            writeln!(
                log,
                r#"198.18.{}.{} - - [{time}] "GET /page/{page} HTTP/1.1" 200 512 "https://example.com/" "{agent}""#,
                client >> 8,
                client & 255
            )
            .unwrap();
        }
    }
    log.flush().unwrap();
    path
}

/// The CPU time of a reload, and the memory of a rule that has seen no request.
pub fn reload(_: &Lab) {
    let rules = |count: usize| -> String {
        let rule = |number| {
            let key = ["ip", "bearer"][number % 2];
            format!("rule.r{number} = {{ limit = '5/min', key = '{key}', match.path = '/p{}' }}\n", number / 2)
        };
        format!("upstream = 'app:80'\n{}", (0..count).map(rule).collect::<String>())
    };
    let [(small_time, small_memory), (large_time, large_memory)] = [500, 5000].map(|count| {
        let config = rules(count);
        let proxy = Proxy::start(&config);
        pause(2000);
        let memory = proxy.process.memory("VmRSS");
        let times = (0..5).map(|_| {
            let before = proxy.process.cpu_time();
            proxy.reload(&config);
            (proxy.process.cpu_time() - before) as f64 / 1e6
        });
        (median(times.collect()), memory)
    });
    println!("  5,000 rules: {large_time:.0} ms, {:.1} times as long as 500", large_time / small_time);
    println!("  {} bytes a rule", (large_memory - small_memory) / 4500);
}
