//! `replay` and `suggest`, on logs that are written here.

use std::{fs, io::Write, path::Path};

use serde_json::{Value, json};

use crate::support::*;

fn line(client: &str, second: i64, request: &str, status: u16, agent: &str) -> String {
    let time = jiff::Timestamp::from_second(1_740_000_000 + second).unwrap().strftime("%d/%b/%Y:%H:%M:%S +0000");
    format!("{client} - - [{time}] \"{request} HTTP/1.1\" {status} 10 \"https://shop.example/\" \"{agent}\"\n")
}

pub fn replay(folder: &Path, logs: &[&str]) -> Value {
    serde_json::from_str(&run(penstock(folder).args(["replay", "--json"]).args(logs))).unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn logs_as_they_are_give_what_a_clean_one_does() {
    let folder = folder_with(
        "upstream = 'app:80'; store.redis = 'redis://127.0.0.1:1'; rule.a = { limit = '2/min', algorithm = 'sliding-window' }",
    );
    let write = |name, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    let mut lines: Vec<_> = (0..100).map(|index| line("192.0.2.1", index * 10, "GET /", 200, "agent")).collect();
    write("clean", lines.concat().as_bytes());
    let clean = replay(folder.path(), &["clean"]);
    assert_eq!((&clean["refused"], &clean["most_refused"][0]["user_agents"]), (&json!(66), &json!(["agent"])));

    lines.chunks_mut(5).for_each(<[_]>::reverse);
    write("old.gz", &gzip(format!("\u{feff}{}", lines[..50].concat()).replace('\n', "\r\n").as_bytes()));
    write(
        "new",
        &[lines[50..].concat().as_bytes(), &vec![b'x'; 3 << 20], b"\n\xff\xfe\n", &lines[0].as_bytes()[..50]].concat(),
    );
    let messy = replay(folder.path(), &["new", "old.gz"]);
    assert_eq!((&messy["rules"], &messy["lines"], &messy["skipped"]), (&clean["rules"], &json!(103), &json!(3)));

    let piped =
        run(penstock(folder.path()).args(["replay", "-"]).stdin(fs::File::open(folder.path().join("old.gz")).unwrap()));
    assert!(piped.starts_with("50 lines, 0 skipped. 32 requests would be refused."), "{piped}");
    assert!(piped.contains('█'), "{piped}");
}

#[test]
fn the_json_of_caddy_is_read_with_its_headers_and_durations() {
    let folder = folder_with(
        "upstream = 'app:80'; rule.key = { limit = '1/h', key = 'header:X-Key' }; rule.places.concurrency = 2",
    );
    let entry = |key: &str| {
        let request = json!({ "remote_ip": "192.0.2.1", "method": "GET", "host": "a", "uri": "/", "headers": { "X-Key": [key] } });
        format!(
            "{}\n",
            json!({ "ts": 1_740_000_009.5, "msg": "handled request", "request": request, "duration": 2.5, "status": 200 })
        )
    };
    fs::write(folder.path().join("log"), ["a", "a", "b", "c"].map(entry).concat()).unwrap();
    let rules = &replay(folder.path(), &["log"])["rules"];
    assert_eq!([&rules["key"]["refused"], &rules["places"]["refused"]], [1, 1]);
}

#[test]
fn what_a_log_cannot_tell_is_said_and_never_reads_as_zero() {
    let folder = folder_with(
        "upstream = 'app:80'; client.trusted_proxies = '10.0.0.1'; rule.key = { limit = '1/h', key = 'bearer' }; \
         rule.time.app_time = '1s/min'; rule.fine.limit = '1/100ms'",
    );
    let behind = |client| line("10.0.0.1", 0, "GET /", 200, "a").replace('\n', &format!(" \"{client}\"\n"));
    fs::write(folder.path().join("log"), ["192.0.2.1", "192.0.2.2", "-"].map(behind).concat()).unwrap();
    let report = replay(folder.path(), &["log"]);
    assert_eq!([&report["rules"]["key"]["refused"], &report["rules"]["time"]["refused"]], [&Value::Null; 2]);
    assert_eq!([&report["without_client"], &report["rules"]["fine"]["clients"]], [1, 3]);
    let text = run(penstock(folder.path()).args(["replay", "log"]));
    for part in [
        "cannot decide key: the authorization header",
        "cannot decide time: the log has no durations",
        "name no client",
        "Log X-Forwarded-For.",
        "whole seconds",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn a_file_that_is_no_log_shows_its_first_line_and_the_formats() {
    let folder = folder_with(&format!("upstream = 'app:80'; {NO_LIMIT}"));
    fs::write(folder.path().join("log"), "[error] \x1b[31mboom\nmore\n").unwrap();
    for name in ["replay", "suggest"] {
        let output = penstock(folder.path()).args([name, "log"]).output().unwrap();
        assert!(!output.status.success());
        assert!(["[error] \\x1b[31mboom", "Caddy"].iter().all(|part| both_outputs(&output).contains(part)));
    }
}

#[test]
fn penstocks_own_log_replays_to_the_same_verdicts() {
    let app = App::start();
    let proxy = Proxy::before(
        &app,
        &format!(
            "{ADMIN}; log = {{ access = 'log', format = 'json' }}; rule.fast = {{ limit = '100/s', burst = 3, queue = 2 }}; \
             rule.key = {{ limit = '40/min', key = 'bearer', cost_header = 'X-Cost', match.path = '/api' }}; \
             rule.login = {{ limit = '5/min', count_status = 401, key = 'query:user', match.path = '/login', ban_for = '1h' }}"
        ),
    );
    let (mut random, mut wire) = (fastrand::Rng::with_seed(1), connect(proxy.address));
    let requests = [
        "GET /",
        "GET /api?cost=3\nAuthorization: Bearer a",
        "GET /api\nAuthorization: Bearer b",
        "GET /login?user=a&status=401",
        "GET /login?user=b",
    ];
    let refused = (0..200).filter(|_| wire.ask(random.choice(requests).unwrap()).status() == 429).count();
    let live = proxy.api("status", "").json();
    let folder = proxy.stop(Signal::TERM);
    let report = replay(folder.path(), &["log"]);
    assert!(refused > 30, "{refused}: {report}");
    assert!(report["refused"] == refused, "{refused}: {report}");
    for rule in live["rules"].as_array().unwrap() {
        let replayed = &report["rules"][rule["name"].as_str().unwrap()];
        assert_eq!([&replayed["refused"], &replayed["held"]], [&rule["refused"], &rule["held"]], "{rule}");
    }

    // A logged claim stands in only for the same key, and only where the rule still matches.
    let changed = "upstream = 'app:80'; rule.key = { limit = '1/h', key = 'bearer', match.path = '/none' }; rule.login = { limit = '1/h', key = 'cookie:a' }";
    fs::write(folder.path().join("penstock.toml"), whole(changed)).unwrap();
    let rules = &replay(folder.path(), &["log"])["rules"];
    assert_eq!([&rules["key"]["matched"], &rules["login"]["matched"]], [&json!(0), &Value::Null]);
}

#[test]
fn a_request_that_waits_counts_as_held_only_by_the_rule_that_blocked_it() {
    let folder = folder_with(
        "upstream = 'app:80'; rule.narrow = { concurrency = 1, max_wait = '1min' }; rule.wide.concurrency = 9",
    );
    let slow = line("192.0.2.1", 0, "GET /", 200, "a").replace('\n', " 2000ms\n");
    fs::write(folder.path().join("log"), slow.repeat(3)).unwrap();
    let rules = &replay(folder.path(), &["log"])["rules"];
    assert_eq!([&rules["narrow"]["held"], &rules["wide"]["held"]], [2, 0]);
}

#[test]
fn suggest_stops_hammering_and_spares_visitors_and_the_sites_own_calls() {
    let folder = tempfile::TempDir::new().unwrap();
    let mut lines = Vec::new();
    for visitor in 0..60 {
        let (client, at) = (format!("198.51.100.{visitor}"), visitor * 120);
        lines.extend(
            (0..5 + 2 * visitor).map(|asset| (at, line(&client, at, &format!("GET /{asset}.png"), 200, "browser"))),
        );
        lines.push((at, line(&client, at, "POST /session", 302, "browser")));
    }
    lines.extend((0..900).map(|at| (at, line("203.0.113.9", at, "POST //Session", 200, "bot"))));
    lines.extend((0..900).map(|at| (at, line("203.0.113.1", at, "POST /jobs", 401, "Shop/1.0; https://shop.example"))));
    lines.sort_by_key(|(at, _)| *at);
    fs::write(folder.path().join("log"), lines.into_iter().map(|(_, line)| line).collect::<String>()).unwrap();

    let file = run(penstock(folder.path())
        .args(["suggest", "--upstream", "app:80", "-"])
        .stdin(fs::File::open(folder.path().join("log")).unwrap()));
    assert!(file.contains("would have refused 890 of 960"), "{file}");
    assert!(!file.contains("thin"), "{file}");
    fs::write(folder.path().join("penstock.toml"), &file).unwrap();
    let report = replay(folder.path(), &["log"]);
    assert_eq!((&report["refused"], report["most_refused"].as_array().unwrap().len()), (&json!(890), 1), "{file}");

    fs::write(folder.path().join("thin"), line("192.0.2.1", 0, "GET /", 200, "a")).unwrap();
    assert!(run(penstock(folder.path()).args(["suggest", "thin"])).contains("too thin"));
}
