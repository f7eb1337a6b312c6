//! The commands that need no running proxy, and the flags.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

#[test]
fn flags_or_their_variables_stand_for_a_file() {
    let app = App::start();
    let (one, other) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let flags = format!("--listen 127.0.0.1:0 --upstream {} --limit 9/h --burst 2 --key header:K", app.address);
    let variables = [
        ("LISTEN", "127.0.0.1:0".into()),
        ("UPSTREAM", app.address.to_string()),
        ("LIMIT", "2/h".into()),
        ("KEY", "header:K".into()),
        ("BURST", String::new()),
    ];
    for proxy in [
        Proxy::launch(penstock(one.path()).args(flags.split(' ')), one),
        Proxy::launch(
            penstock(other.path()).envs(variables.map(|(name, value)| (format!("PENSTOCK_{name}"), value))),
            other,
        ),
    ] {
        assert_eq!([proxy.passes(5, "GET /\nK: a"), proxy.passes(5, "GET /\nK: b")], [2, 2]);
        assert!(proxy.process.output().contains("rule default: "));
    }
}

#[test]
fn what_cannot_start_ends_with_one_clear_line() {
    let (app, folder) = (App::start(), TempDir::new().unwrap());
    std::fs::write(folder.path().join("utf16.toml"), b"\xff\xfeu\0").unwrap();
    for (line, status, cause) in [
        (String::new(), 2, "PENSTOCK_UPSTREAM"),
        ("--upstream app:80".into(), 2, "--limit"),
        ("-c missing.toml".into(), 2, "cannot read missing.toml"),
        ("-c utf16.toml".into(), 2, "save it as UTF-8"),
        ("-c .".into(), 2, "it is a folder"),
        ("-c a.toml --limit 1/s".into(), 2, "--limit (or PENSTOCK_LIMIT) cannot be used together"),
        ("--upstream ftp://app --limit 1/s".into(), 2, "--upstream: an upstream is"),
        ("--upstream app:80 --limit 1/M".into(), 2, "--limit: months"),
        (format!("--upstream app:80 --limit 1/s --listen {}", app.address), 1, "cannot listen on"),
    ] {
        let output = penstock(folder.path()).args(line.split_whitespace()).output().unwrap();
        let said = both_outputs(&output);
        assert!(output.status.code() == Some(status), "{line}: {said}");
        assert!(said.lines().count() == 1, "{line}: {said}");
        assert!(said.contains(cause), "{line}: {said}");
    }
}

#[test]
fn check_says_each_rule_back_or_places_each_mistake() {
    let good = folder_with(
        "upstream = 'app:80'; rule.a = { limit = '100/min', key = 'bearer', match = { path = '/api', method = 'post' } }",
    );
    let text = run(penstock(good.path()).arg("check"));
    for part in [
        "100 every minute (token-bucket, burst 100) for each bearer, on POST requests to /api.",
        "at most 199 in any minute",
        "MB",
        "can invent",
    ] {
        assert!(text.contains(part), "{text}");
    }
    let output = penstock(folder_with("upstream = 'app:80'; rule.a.limt = '1/s'").path())
        .args(["check", "--json"])
        .output()
        .unwrap();
    let mistake = json!({ "file": "penstock.toml", "line": 3, "column": 8, "message": "unknown key `limt`: did you mean `limit`?" });
    assert_eq!(
        (output.status.code(), serde_json::from_slice(&output.stdout).unwrap()),
        (Some(2), json!({ "ok": false, "errors": [mistake] }))
    );
}

#[test]
fn explain_shows_the_keys_that_real_requests_get() {
    let app = App::start();
    let rules = "rule.key = { limit = '1/h', key = 'bearer', cost = 1 }; rule.post = { limit = '1/h', match.method = 'POST' }; rule.pages = { limit = '9/h', except.path = '*.css' }";
    let proxy = Proxy::before(&app, &format!("{TRUST_LOOPBACK}; {rules}"));
    let arguments = [
        "explain",
        "--from",
        "127.0.0.1",
        "-H",
        "X-Forwarded-For: 192.0.2.7",
        "-H",
        "Authorization: Bearer hunter2",
        "example.com/a.css",
    ];
    let text = run(penstock(proxy.folder.path()).args(arguments));
    for part in [
        "Client  192.0.2.7",
        "Route   default",
        "post does not apply: its `match` does not hold for the method",
        "pages does not apply: its `except` holds",
    ] {
        assert!(text.contains(part), "{text}");
        assert!(!text.contains("hunter2"), "{text}");
    }
    let json: Value = serde_json::from_str(&run(penstock(proxy.folder.path()).args(arguments).arg("--json"))).unwrap();
    proxy.passes(2, "GET /a.css\nAuthorization: Bearer hunter2");
    proxy.process.wait_for(&format!("rule=key key={}", json["rules"][0]["fingerprint"].as_str().unwrap()));
}

#[test]
fn the_demo_draws_its_picture_serves_its_curl_line_and_keeps_nothing() {
    let folder = TempDir::new().unwrap();
    let picture = run(penstock(folder.path()).args(["demo", "--once"]));
    assert_eq!(picture.lines().filter(|line| line.contains(" passed, ")).count(), 4, "{picture}");
    let visitors = picture.lines().filter(|line| line.contains(" visitor ") && line.contains(" page "));
    assert_eq!(visitors.count(), 2, "{picture}");
    let mut demo = Process::spawn(penstock(folder.path()).arg("demo"));
    demo.wait_for("Ctrl-C");
    let address = demo.output().split_once("curl -i http://").unwrap().1.split('/').next().unwrap().parse().unwrap();
    assert_eq!([(); 4].map(|()| connect(address).ask("GET /try").status()), [200, 200, 200, 429]);
    demo.signal(Signal::INT);
    assert!(demo.wait().success());
    assert!(folder.path().read_dir().unwrap().next().is_none());
}

#[test]
fn completions_name_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(penstock(&std::env::temp_dir()).args(["completions", shell])).contains("inspect"));
    }
}

#[test]
fn a_flag_that_would_be_ignored_is_an_error() {
    for line in ["demo --once --limit 1/s", "--listen :1 demo --once", "suggest log --key global"] {
        let output = penstock(&std::env::temp_dir()).args(line.split(' ')).output().unwrap();
        assert!(output.status.code() == Some(2), "{line}");
        assert!(both_outputs(&output).contains("does not use --"), "{line}");
    }
}
