//! The admin port, its commands, and the access log.

use std::fs;

use crate::support::*;

const RULES: &str = "rule.ip.limit = '3/day'; rule.key = { limit = '2/day', key = 'query:key', on_missing_key = 'skip', ban_for = '2day' }";

#[test]
fn the_counters_equal_what_clients_saw() {
    let app = App::start();
    let rules = "rule.dry = { limit = '1/day', dry_run = true }; rule.slow = { limit = '1/day', burst = 1, max_wait = '1day', match.path = '/held' }";
    let proxy = Proxy::before(&app, &format!("{ADMIN}; {RULES}; {rules}"));
    assert_eq!(proxy.passes(10, "GET /"), 3);
    proxy.status_from(2, "GET /held");
    let mut held = connect_from(2, proxy.address);
    held.send("GET /held");
    eventually("one is held", || proxy.metric("decisions_total{rule='slow',outcome='held'}") == 1.0);
    for (sample, value) in [
        ("decisions_total{rule='ip',outcome='allowed'}", 5),
        ("decisions_total{rule='ip',outcome='refused'}", 7),
        ("decisions_total{rule='dry',outcome='would_refuse'}", 10),
        ("responses_total{route='default',class='2xx'}", 4),
        ("responses_total{route='default',class='4xx'}", 7),
        ("upstream_latency_seconds_count{route='default'}", 4),
        ("keys{rule='ip'}", 2),
    ] {
        assert_eq!(proxy.metric(sample), f64::from(value), "{sample}");
    }
}

#[test]
fn nothing_but_the_open_paths_works_without_the_token() {
    let app = App::start();
    let guarded = Proxy::before(&app, &format!("{ADMIN}; {RULES}"));
    let tokenless = Proxy::before(&app, &format!("admin.listen = '127.0.0.1:0'; {RULES}"));
    for (proxy, closed, page) in [(&guarded, 401, 200), (&tokenless, 404, 404)] {
        let ask = |request: &str| {
            connect(proxy.admin_address())
                .post(&format!("{request}\nOrigin: https://other.example"), r#"{"address": "127.0.0.1", "for": "1h"}"#)
        };
        assert_eq!(
            ["/healthz", "/readyz", "/metrics", "/"].map(|path| ask(&format!("GET {path}")).status()),
            [200, 200, 200, page]
        );
        for request in ["GET /api/status", "POST /api/ban", "OPTIONS /api/ban", &format!("POST /api/ban?token={TOKEN}")]
        {
            for credentials in ["", "\nAuthorization: Bearer ", "\nAuthorization: Bearer the-admin-toke"] {
                let answer = ask(&format!("{request}{credentials}"));
                assert_eq!((answer.status(), answer.header("access-control-allow-origin")), (closed, None));
            }
        }
        assert_eq!(proxy.status("GET /"), 200);
    }
}

#[test]
fn bad_input_to_the_api_is_named() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("{ADMIN}; {RULES}"));
    for (name, body, status, cause) in [
        ("reset", "{", 400, "JSON"),
        ("reset", r#"{"kee": "a"}"#, 400, "kee"),
        ("reset", r#"{"key": "a", "rule": "x"}"#, 404, "ip, key"),
        ("inspect", r#"{"key": " "}"#, 400, "empty"),
        ("ban", r#"{"address": "x", "for": "1h"}"#, 400, "not an address"),
        ("ban", r#"{"address": "::1", "for": "1M"}"#, 400, "min"),
        ("ban", r#"{"address": "::1"}"#, 400, "how long"),
        ("unban", r#"{"address": "::1"}"#, 404, "no ban"),
        ("other", "", 404, "no such path"),
    ] {
        let answer = proxy.api(name, body);
        assert!(answer.status() == status, "{body}: {}", answer.text());
        assert!(answer.text().contains(cause), "{body}: {}", answer.text());
    }
}

#[test]
fn an_operator_sees_who_is_refused_and_lets_them_back_in() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("admin = {{ listen = '{}', token = 't' }}; {RULES}", local(free_port())));
    let cli = |line: &str| run(penstock(proxy.folder.path()).args(line.split(' ')));
    let json = |line: &str| serde_json::from_str::<serde_json::Value>(&cli(&format!("{line} --json"))).unwrap();
    assert_eq!(proxy.passes(5, "GET /?key=hunter2"), 2);

    let listed = json("status")["rules"][1]["most_refused"][0].clone();
    assert!(listed["refused"] == 3);
    assert!(listed["banned_for"].as_u64() > Some(86_400));
    let fingerprint = listed["key"].as_str().unwrap();
    assert!(cli("status").contains(fingerprint));
    assert!(!cli("status").contains("hunter2"));
    for key in ["hunter2", fingerprint] {
        assert_eq!(json(&format!("inspect {key}"))["rules"][0]["remaining"], 0);
    }
    assert!(cli("inspect 127.0.0.1").contains("1 of 3 requests"));
    assert_eq!(cli(&format!("reset {fingerprint} --rule key")), "Reset under: key.\n");
    assert_eq!(proxy.passes(5, "GET /?key=hunter2"), 1);
    cli("reset 127.0.0.1");

    cli("ban 127.0.0.1 --for 1h");
    assert!((3500..=3600).contains(&proxy.ask("GET /").number("retry-after")));
    let by_url = format!("unban 127.0.0.1 --admin http://{}", proxy.admin_address());
    run(penstock(&std::env::temp_dir()).args(by_url.split(' ')).env("PENSTOCK_ADMIN_TOKEN", "t"));
    assert_eq!((proxy.passes(5, "GET /"), cli("health").as_str()), (3, "ok\n"));
}

#[test]
fn a_command_that_reaches_nothing_says_what_it_tried() {
    let (listen, admin) = (local(free_port()), local(free_port()));
    let without_admin = format!("listen = '{listen}'; upstream = 'app:80'; {NO_LIMIT}");
    let with_admin = format!("{without_admin}; admin = {{ listen = '{admin}', token = 't' }}");
    for (config, name, tried) in
        [(&without_admin, "health", listen), (&with_admin, "health", admin), (&with_admin, "status", admin)]
    {
        let output = penstock(folder_with(config).path()).arg(name).output().unwrap();
        assert!(output.status.code() == Some(1));
        assert!(both_outputs(&output).contains(&tried.to_string()));
    }
    run(penstock(Proxy::start(&without_admin).folder.path()).arg("health"));
}

#[test]
fn the_admin_port_answers_while_the_main_one_is_full() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("max_connections = 2; {ADMIN}; {NO_LIMIT}"));
    let mut wires: Vec<_> = (0..10).map(|_| connect(proxy.address)).collect();
    for wire in &mut wires {
        wire.send("GET /?gate");
    }
    app.wait_for_running(2);
    assert_eq!(proxy.metric("connections"), 2.0);
}

#[test]
fn a_clients_text_stays_text_and_its_key_stays_out_of_every_log() {
    for format in ["text", "json"] {
        let app = App::start();
        let proxy = Proxy::before(
            &app,
            &format!(
                "{ADMIN}; log = {{ access = 'access.log', format = '{format}' }}; {RULES}; rule.p = {{ limit = '1/day', key = 'path' }}"
            ),
        );
        let request = "GET /%0a%1b[31m%3Cscript%3E?a=1&key=hunter2\nUser-Agent: \"q\" \\ \u{9b}31m\t\nReferer: https://a/?key=hunter2";
        assert_eq!(proxy.passes(2, request), 1);
        let read = |name| fs::read_to_string(proxy.path(name)).unwrap_or_default();
        eventually("both are logged", || read("access.log").lines().count() == 2);
        proxy.process.wait_for("refusing");
        let all = [read("access.log"), proxy.process.output(), proxy.api("status", "").text()].concat();
        assert!(!all.contains("hunter2"), "{all}");
        assert!(!all.contains("<script>"), "{all}");
        assert!(!all.contains(|c: char| c.is_control() && c != '\n'), "{all}");
        let expected = if format == "text" {
            r#""\x22q\x22 \x5C \xC2\x9B31m" rule=p outcome=refused"#
        } else {
            r#""\"q\" \\ \u009b31m""#
        };
        assert!(read("access.log").contains(expected), "{all}");
        assert!(read("access.log").contains("?a=1&key=***"), "{all}");

        fs::rename(proxy.path("access.log"), proxy.path("rotated")).unwrap();
        proxy.process.signal(Signal::HUP);
        proxy.process.wait_for("reloaded");
        proxy.ask("GET /after");
        eventually("the log is reopened", || read("access.log").contains("/after"));
    }
}

#[test]
fn commands_find_the_proxy_though_its_file_has_gone_bad() {
    let config =
        format!("upstream = 'app:80'; {RULES}; admin = {{ listen = '{}', token = '${{SECRET}}' }}", local(free_port()));
    let folder = folder_with(&config);
    let proxy = Proxy::launch(penstock(folder.path()).env("SECRET", "t"), folder);
    fs::write(proxy.path("penstock.toml"), whole(&format!("{config}; x = 3/min"))).unwrap();
    proxy.process.wait_for("the old one stays");
    run(penstock(proxy.folder.path()).arg("health"));
    assert!(run(penstock(proxy.folder.path()).arg("status").env("SECRET", "t")).contains("reload was rejected"));
}

#[test]
fn unban_says_when_a_range_still_covers_the_address() {
    let proxy = Proxy::start(&format!("upstream = 'app:80'; {ADMIN}; {RULES}"));
    for address in ["192.0.2.1", "192.0.2.0/24"] {
        proxy.api("ban", &format!(r#"{{"address": "{address}", "for": "1h"}}"#));
    }
    assert!(proxy.api("unban", r#"{"address": "192.0.2.1"}"#).text().contains("still banned as part of 192.0.2.0/24"));
}
