//! What keys and idle connections take, and what maintenance does to requests.

use std::{
    any::Any,
    io::{self, Read, Write},
    net::SocketAddr,
};

use crate::{lab::*, requests::LIVE_KEYS, support::*};

fn keys_held(admin: SocketAddr) -> u64 {
    let page = connect(admin).ask("GET /metrics").text();
    page.lines().find_map(|line| line.strip_prefix("penstock_keys{rule=\"a\"} ")).unwrap().parse().unwrap()
}

/// A time as wrk writes it.
fn milliseconds(time: &str) -> f64 {
    let in_unit = |(unit, factor): (&str, f64)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? * factor);
    [("us", 0.001), ("ms", 1.0), ("s", 1000.0)].into_iter().find_map(in_unit).unwrap()
}

/// Sends requests from `count` addresses, and gives the slowest of them in milliseconds.
fn fill(lab: &Lab, subject: &Subject, count: u64) -> f64 {
    let (mut sent, mut slowest) = (0, 0.0_f64);
    while sent < count {
        let (requests, report) = wrk_report(
            &format!("http://{}/", local(subject.port)),
            &format!("-d3s {}", lab.addresses(count, sent)),
            false,
        );
        let longest = report.split_once("Latency").unwrap().1.split_whitespace().nth(2).unwrap();
        (sent, slowest) = (sent + requests, slowest.max(milliseconds(longest)));
    }
    slowest
}

/// A proxy that has served, but holds few keys, and its memory.
fn warmed(lab: &Lab, config: &str) -> (Subject, u64) {
    let subject = lab.penstock_with("Penstock", BINARY, &format!("{TRUST_LOOPBACK}; {LIVE_KEYS}; {config}"));
    fill(lab, &subject, 100);
    let memory = subject.process.memory("VmRSS");
    (subject, memory)
}

pub fn per_key(lab: &Lab) {
    for count in [1_000_000, 10_000_000] {
        let admin = local(free_port());
        let (subject, before) = warmed(lab, &format!("admin.listen = '{admin}'; store.max_keys = {}", count + 10));
        let slowest = fill(lab, &subject, count);
        let keys = keys_held(admin);
        println!(
            "  {keys} keys: {} bytes each; slowest request {slowest:.1} ms",
            (subject.process.memory("VmRSS") - before) / keys
        );
    }
}

pub fn full_table(lab: &Lab) {
    let file = lab.file(&whole(&format!("upstream = 'app:80'; {LIVE_KEYS}")), "toml");
    let checked: serde_json::Value =
        serde_json::from_str(&run(&mut command(&format!("{BINARY} check --json -c {file}")))).unwrap();
    let (subject, before) = warmed(lab, &format!("store.file = '{}'", lab.folder.path().join("state").display()));
    let slowest = fill(lab, &subject, 10_000_000);
    let (taken, predicted) =
        ((subject.process.memory("VmHWM") - before) as f64, checked["rules"][0]["max_memory_bytes"].as_f64().unwrap());
    println!(
        "  ten times max_keys, with a state file: at most {:.0} MB, {:.2} times what `check` said",
        taken / 1e6,
        taken / predicted
    );
    println!("  slowest request {slowest:.1} ms");
}

pub fn idle(lab: &Lab) {
    const COUNT: u64 = 10_000;
    for subject in [
        lab.penstock_with("Penstock", BINARY, &format!("{TRUST_LOOPBACK}; max_connections = 20000; {NO_LIMIT}")),
        lab.nginx(Setup::default()),
    ] {
        // Penstock keeps two descriptors for each client, so a low limit would close some of these.
        let count = COUNT.min(rlimit::Resource::NOFILE.get_soft().unwrap() / 2 - 100);
        wrk(&subject, "/", "");
        let before = subject.process.memory("VmRSS");
        let open = |number: u64| {
            // A thousand a second.
            pause(if number.is_multiple_of(10) { 10 } else { 0 });
            let mut wire = connect(local(subject.port));
            wire.ask("GET /");
            wire
        };
        let mut wires: Vec<_> = (0..count).map(open).collect();
        for _ in 0..10 {
            pause(500);
            wires[0].ask("GET /");
        }
        println!(
            "  {:24}{:9} bytes for each of {count}",
            subject.name,
            subject.process.memory("VmRSS").saturating_sub(before) / count
        );
    }
}

pub fn stalled(lab: &Lab) {
    // The kernel holds megabytes for each. Many more use up its memory for TCP, and open so slowly that the first time out.
    const COUNT: u64 = 250;
    // These use up what the warm-up has freed, and are not measured.
    const FIRST: u64 = 100;
    fn stall<S: Read + Write + 'static>(mut wire: Wire<S>, after: u64) -> Box<dyn Any> {
        io::copy(&mut wire.send("GET /huge").0.by_ref().take(after), &mut io::sink()).unwrap();
        Box::new(wire)
    }
    for (case, is_secure, after) in [
        ("never read", false, 0),
        ("after 1 MB", false, 1 << 20),
        ("TLS, never read", true, 0),
        ("TLS, after 1 MB", true, 1 << 20),
    ] {
        for subject in [lab.penstock(Setup::default()), lab.nginx_with(Setup::default(), local(lab.origin), "")] {
            wrk(&subject, "/", "");
            let open = |_| match is_secure {
                true => stall(lab.certificate.connect(local(subject.tls_port), "localhost", "http/1.1"), after),
                false => stall(connect(local(subject.port)), after),
            };
            let _first: Vec<_> = (0..FIRST).map(open).collect();
            pause(3000);
            let before = subject.process.memory("VmRSS");
            let _unread: Vec<_> = (0..COUNT).map(open).collect();
            pause(3000);
            let taken = subject.process.memory("VmRSS").saturating_sub(before);
            assert!(subject.process.descriptors() as u64 > 2 * (FIRST + COUNT), "{} has closed some", subject.name);
            println!("  {case:18}{:10}{:9} bytes for each of {COUNT}", subject.name, taken / COUNT);
        }
    }
}
