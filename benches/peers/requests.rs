//! What a request costs.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use crate::{
    lab::*,
    support::{self, BINARY, BusyApp, NO_LIMIT, TRUST_LOOPBACK, free_port, local, pause},
};

fn three(lab: &Lab) -> [Subject; 3] {
    [lab.penstock(Setup::default()), lab.nginx(Setup::default()), lab.haproxy(Setup::default())]
}

fn four(lab: &Lab, setup: Setup) -> [Subject; 4] {
    [lab.penstock(setup), lab.nginx(setup), lab.haproxy(setup), lab.traefik(setup, "")]
}

fn plain(subject: &Subject) -> u64 {
    wrk(subject, "/articles/rate-limits", "")
}

pub fn forwarded(lab: &Lab) {
    compare_cpu(&four(lab, Setup::default()), plain);
}

pub fn refused(lab: &Lab) {
    compare_cpu(&four(lab, Setup { refuses: true, logs: false }), |subject| {
        wrk_report(&format!("http://{}/", local(subject.port)), "", true).0
    });
}

pub fn latency(lab: &Lab) {
    let subjects = three(lab);
    let top =
        subjects[1..].iter().map(|subject| median((0..3).map(|_| plain(subject) as f64).collect())).fold(0.0, f64::max);
    println!("  at {:.0} requests a second", top / 2.0);
    compare(&subjects, "µs at p99", |subject| {
        let log = lab.file("", "log");
        h2load(&format!(
            "--h1 -c64 -D2 --warm-up-time 200ms --rps {} --log-file {log} http://{}/",
            top / 2.0 / 64.0,
            local(subject.port)
        ));
        let mut times: Vec<u64> = std::fs::read_to_string(log)
            .unwrap()
            .lines()
            .map(|line| line.split('\t').nth(2).unwrap().parse().unwrap())
            .collect();
        times.sort_unstable();
        times[times.len() * 99 / 100] as f64
    });
}

pub fn tls(lab: &Lab) {
    compare_cpu(&three(lab), |subject| wrk_report(&format!("https://{}/", local(subject.tls_port)), "", false).0);
}

pub fn http2(lab: &Lab) {
    compare_cpu(&three(lab), |subject| h2load(&format!("-c8 -m8 -n40000 https://{}/", local(subject.tls_port))));
}

pub fn large(lab: &Lab) {
    let subjects = three(lab);
    compare_cpu(&subjects, |subject| wrk(subject, "/large", "-c8"));
    println!("  over TLS:");
    compare_cpu(&subjects, |subject| wrk_report(&format!("https://{}/large", local(subject.tls_port)), "-c8", false).0);
}

pub fn upload(lab: &Lab) {
    let posts = format!("-c8 -s {}", lab.file("wrk.method = 'POST'\nwrk.body = string.rep('x', 1000000)", "lua"));
    let app = BusyApp::start();
    let subjects = [
        lab.penstock_with("Penstock", BINARY, &format!("upstream = '{}'; {NO_LIMIT}", app.address)),
        lab.nginx_with(Setup::default(), app.address, LARGE_BUFFERS),
    ];
    compare_cpu(&subjects, |subject| wrk(subject, "/", &posts));
}

/// Paths of 8 KB from an address that is refused, under the WordPress recipe.
pub fn paths(lab: &Lab) {
    const TAIL: &str = "//b/./c;d/e%2ff\\g";
    let recipe = std::fs::read_to_string(support::source("config/wordpress.toml")).unwrap().replace("; ", ", ");
    let recipe = recipe.replace("localhost:8000", &local(lab.origin).to_string()).replace("1200/min", "1/day");
    let subject = lab.penstock_with("Penstock", BINARY, &recipe);
    let cost = |path: &str| {
        let url = format!("http://{}/", local(subject.port));
        // wrk checks only its first request, and would not send bytes that are not ASCII.
        let script = format!(
            "local path = '/'\nfunction request() local r = wrk.format(nil, path) path = [[{path}]] return r end"
        );
        let options = format!("-c8 -s {}", lab.file(&script, "lua"));
        let before = subject.process.cpu_time();
        let requests = wrk_report(&url, &options, true).0;
        (subject.process.cpu_time() - before) as f64 / 1000.0 / requests as f64
    };
    let filled =
        |start: &str, unit: &str, end: &str| format!("{start}{}{end}", unit.repeat((7800 - start.len()) / unit.len()));
    let plain = filled("", "/a", "");
    for (name, path) in [
        ("many readings, odd at the end", filled("", "/a", TAIL)),
        ("the same, as an asset", filled("", "/a", &format!("{TAIL}.woff2"))),
        ("the same, in one segment", filled(&format!("{TAIL}/"), "a", ".woff2")),
        ("a query of many names", filled("/wp-login.php?", "a&", "")),
        ("a query of escaped names", filled("/wp-login.php?", "a+b+c+d&", "")),
        ("odd throughout", filled("", "/a;b//./%2f", "")),
        ("dots", filled("", "/.", TAIL)),
        ("nearly dots", filled(TAIL, "/.a", "")),
        ("parameters", filled("", "/;", TAIL)),
        ("escapes", filled("", "%2f%2e", "").replacen('%', "/%", 1)),
        ("escapes of escapes", filled("/", "%%63%33%%38%39a", TAIL)),
        ("percent signs", filled("/", "%", TAIL)),
        ("nearly scripts", filled("/", ".php.", TAIL)),
        ("capitals that are not ASCII", filled("/", "É", TAIL)),
        ("Greek capital sigmas", filled("/", "Σ", TAIL)),
        ("both, with dots", filled("/", "Σ/.", TAIL)),
    ] {
        let rounds: Vec<_> = (0..3).map(|_| (cost(&path), cost(&plain))).collect();
        let ratio = median(rounds.iter().map(|(odd, plain)| odd / plain).collect());
        let status = support::connect(local(subject.port)).ask(&format!("GET {path}")).status();
        println!("  {name:32}{status} {:6.0} µs = {ratio:.1} times a plain path", rounds[0].0);
    }
}

pub fn connect(lab: &Lab) {
    let closes = format!("-s {}", lab.file("wrk.headers['Connection'] = 'close'", "lua"));
    compare_cpu(&three(lab), |subject| wrk(subject, "/", &closes));
}

pub fn log(lab: &Lab) {
    let setup = Setup { refuses: false, logs: true };
    compare_cpu(&[lab.penstock(setup), lab.nginx(setup)], plain);
}

pub fn rules(lab: &Lab) {
    let ranges: String =
        (0..100_000).map(|n| format!("10.{}.{}.{}/31\n", n >> 14, n >> 6 & 255, (n & 63) * 4)).collect();
    let matching = ["match.path = '/'", "match.path = '/articles'", "match.method = 'GET'"].map(String::from);
    let others = (0..46).map(|n| match n % 4 {
        0 => format!("match.host = 'site-{n}.example.com'"),
        1 => format!("match = {{ path = '/form-{n}', method = 'POST' }}"),
        _ => format!("match.path = '/api/*/thing-{n}'"),
    });
    let all = matching.into_iter().chain(others).chain([format!("match.ip = 'file:{}'", lab.file(&ranges, "txt"))]);
    let config: String =
        all.enumerate().map(|(n, matcher)| format!("rule.r{n} = {{ limit = '1000000/s', {matcher} }}\n")).collect();
    compare_cpu(
        &[lab.penstock_with("50 rules", BINARY, &config), lab.penstock_with("one rule", BINARY, NO_LIMIT)],
        plain,
    );
}

/// Keys that stay live, under a limit that none reaches.
pub const LIVE_KEYS: &str = "rule.a = { limit = '10/day', burst = 100000 }";

pub fn keys(lab: &Lab) {
    let subjects = ["a million keys", "a thousand keys"]
        .map(|name| lab.penstock_with(name, BINARY, &format!("{TRUST_LOOPBACK}; {LIVE_KEYS}")));
    let sent = Cell::new(0);
    let load = |subject: &Subject| {
        let many = subject.port == subjects[0].port;
        let requests = wrk(subject, "/", &lab.addresses(if many { 999_000 } else { 1000 }, sent.get()));
        sent.update(|sent| sent + u64::from(many) * requests);
        requests
    };
    while sent.get() < 1_000_000 {
        load(&subjects[0]);
    }
    compare_cpu(&subjects, load);
}

pub fn scraped(lab: &Lab) {
    let (admin, done) = (local(free_port()), AtomicBool::new(false));
    let watched = lab.penstock_with("scraped each second", BINARY, &format!("admin.listen = '{admin}'; {NO_LIMIT}"));
    let subjects = [watched, lab.penstock_with("no admin port", BINARY, NO_LIMIT)];
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                support::connect(admin).ask("GET /metrics");
                pause(1000);
            }
        });
        compare_cpu(&subjects, plain);
        done.store(true, SeqCst);
    });
}

/// Another build, such as the image's static one, against this one.
pub fn other_binary(lab: &Lab) {
    match std::env::var("OTHER_BINARY") {
        Ok(other) => {
            compare_cpu(&[lab.penstock_with("OTHER_BINARY", &other, NO_LIMIT), lab.penstock(Setup::default())], plain)
        }
        Err(_) => println!("  not run: OTHER_BINARY is not set"),
    }
}
