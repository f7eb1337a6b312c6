//! Instructions for a request, counted by callgrind. A busy machine hardly moves them.

use std::fs;

use crate::{lab::*, support::*};

/// Two runs differ by these requests alone, so their difference leaves out starting and stopping.
const SHORT_RUN: u64 = 3_200;
const LONG_RUN: u64 = 16_000;

#[derive(Clone, Copy)]
enum Protocol {
    Http1,
    Http2,
}

pub fn per_request(lab: &Lab) {
    let logged = |format| format!("log = {{ access = '/dev/null', format = '{format}' }}; {NO_LIMIT}");
    let settled = "rule.a = { limit = '1000000/s', count_status = 200 }; rule.b.concurrency = 1000";
    let cases = [
        ("forwarded", NO_LIMIT.to_owned(), Protocol::Http1),
        ("refused", "rule.a.limit = '1/day'".to_owned(), Protocol::Http1),
        ("HTTP/2", NO_LIMIT.to_owned(), Protocol::Http2),
        ("access log", logged("text"), Protocol::Http1),
        ("access log in JSON", logged("json"), Protocol::Http1),
        ("count_status and a place", settled.to_owned(), Protocol::Http1),
    ];
    let other_binary = std::env::var("OTHER_BINARY").ok();
    for (name, config, protocol) in cases {
        let measure = |binary: &str| {
            let short = total(lab, binary, &config, protocol, SHORT_RUN);
            let long = total(lab, binary, &config, protocol, LONG_RUN);
            (long - short) / (LONG_RUN - SHORT_RUN)
        };
        print!("  {name:28}{:7}", measure(BINARY));
        if let Some(other) = &other_binary {
            print!("   OTHER_BINARY {:7}", measure(other));
        }
        println!();
    }
}

/// The instructions in user space of a whole run that serves `requests`.
fn total(lab: &Lab, binary: &str, config: &str, protocol: Protocol, requests: u64) -> u64 {
    let profile = lab.file("", "callgrind");
    let callgrind = format!("valgrind --quiet --tool=callgrind --callgrind-out-file={profile} {binary}");
    let mut subject = lab.penstock_with("Penstock", &callgrind, config);
    let report = load(&match protocol {
        Protocol::Http1 => format!("h2load --h1 -c64 -n{requests} http://{}/articles/rate-limits", local(subject.port)),
        Protocol::Http2 => format!("h2load -c8 -m8 -n{requests} https://{}/", local(subject.tls_port)),
    });
    let status = if config.contains("1/day") { "4xx" } else { "2xx" };
    assert!(report.contains(&format!(" {requests} {status}")), "{report}");
    subject.process.signal(Signal::TERM);
    assert!(subject.process.wait().success());
    let profile = fs::read_to_string(profile).unwrap();
    profile.lines().find_map(|line| line.strip_prefix("summary: ")).unwrap().parse().unwrap()
}
