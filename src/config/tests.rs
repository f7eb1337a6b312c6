use super::*;

fn load(text: &str) -> Result<Config, ConfigError> {
    Origin::Text(text.into()).load(&[])
}

fn with_rule(rule: &str) -> Result<Config, ConfigError> {
    load(&format!("upstream = 'app:80'\n[rule.a]\n{}", rule.replace("; ", "\n")))
}

#[test]
fn a_setting_that_makes_no_sense_says_why() {
    for (rule, why) in [
        ("limt = '1/s'", "did you mean `limit`?"),
        ("key = 'ip'", "does nothing"),
        ("limit = '1/s'; concurrency = 1", "write two rules"),
        ("limit = '1/s'; algorithm = 'sliding'", "did you mean `sliding-window`?"),
        ("limit = '1/s'; algorithm = 'fixed-window'; burst = 2", "token bucket's setting"),
        ("limit = '1/s'; algorithm = 'sliding-window'; max_wait = '1s'", "does not hold"),
        ("limit = '1/s'; cost_field = 'a'; cost_header = 'X-Cost'", "keep one"),
        ("limit = '1/s'; cost_field = 'a, b'", "write a list"),
        ("limit = '1/s'; cost_field = 'a..b'", "joined by dots"),
        ("limit = '1/s'; cost_field = 'choices[0].tokens'", "array"),
        ("limit = '1/s'; cost_field = ['a', '$.a']", "twice"),
        ("limit = '1/s'; cost = 0", "at least 1, or 0 beside"),
        ("limit = '1MB/s'", "write bandwidth = \"1MB/s\""),
        ("bandwidth = '1MB'", "SIZE/PERIOD"),
        ("bandwidth = '0/s'", "SIZE/PERIOD"),
        ("bandwidth = '10Mb/s'", "bits"),
        ("bandwidth = '10 Mbps'", "bits"),
        ("bandwidth = '512kb/s'", "bits"),
        ("bandwidth = '1MB/s'; burst = '1s'", "is a size"),
        ("bandwidth = '1MB/s'; dry_run = true", "refuses nothing"),
        ("bandwidth = '1MB/s'; limit = '1/s'", "write two rules"),
        ("limit = '1/s'; algorithm = 'leaky-bucket'; count_status = 401", "before any answer"),
        ("limit = '1/s'; max_wait = '1s'; queue = 2", "keep one"),
        ("limit = '5/s'; cost = { '/a' = 6 }", "can never fit"),
        ("limit = '5/s'; quantum = 6", "can never fit"),
        ("limit = '5/s'; burst = 5_000_000_000_000_000", "too large"),
        ("limit = '1/s'; key = 'global'; ban_for = '1h'", "share this key"),
        ("limit = '1/s'; ban_for = '1M'", "`min`"),
        ("limit = '1/s'; on_missing_key = 'skip'", "can be missing"),
        ("limit = '1/s'; count_status = 42", "4xx"),
        ("limit = '1/s'; match = { route = 'x' }", "no route `x`"),
        ("limit = '1/s'; match = '/login'", "{ path = "),
        ("limit = '1/s'; match = { method = 'GET, POST' }", "one word"),
        ("limit = '1/s'; match = { path = [] }", "empty list"),
        ("limit = '${PENSTOCK_TEST_UNSET}'", "is not set"),
        ("limit = '1/s'; match.method = 'ALL'", "leave it out"),
        ("limit = '1/s'; match.path = '/users/{id}'", "`*` for"),
        ("limit = '1/s'; match.path = '/a,/b'", "a list"),
        ("limit = '1/s'; match.host = 'a.test,b.test'", "a host is"),
        ("limit = '1/s'; key = 'query:user,ip'", "not a key"),
        ("limit = '1/s'; match.path = 'api'", "starts with `/`"),
        ("limit = '1/s'; path = '/api'", "belongs in a rule's `match"),
        ("limit\u{a0}= '1/s'", "plain space"),
        ("limit = “1/s”", "plain space or quote"),
        ("concurrency = 2; burst = 3", "no budget"),
        ("deny = true; key = 'ip'", "counts nothing"),
        ("deny = true; ban_for = '1h'", "add ban_scope = \"site\""),
        ("deny = true; ban_for = '1h'; ban_scope = 'site'; challenge = true", "a pass lifts no ban"),
        ("limit = '1/s'; ban_for = '1h'; ban_scope = 'all'", "one of rule, site"),
        ("limit = '1/s'; ban_scope = 'site'", "only with `ban_for`"),
        ("limit = '1/s'; key = 'global'; ban_for = '1h'; ban_scope = 'site'", "share this key"),
        ("limit = '1/s'; match.asn = 1", "needs a database"),
        ("limit = '1/s'; lasts = '1h'", "belongs under [challenge]"),
        ("app_time = '10/min'", "not a span"),
        ("limit = '1/s'; tier.a = { keys = 'k', limit = '2/s' }", "list addresses"),
        (
            "limit = '1/s'; key = 'bearer'; tier.a = { keys = 'k', limit = '2/s' }; tier.b = { keys = 'k', limit = '3/s' }",
            "one tier",
        ),
        (
            "limit = '1/s'; tier.a = { keys = '10.0.0.0/8', limit = '2/s' }; tier.b = { keys = '10.1.1.1', limit = '3/s' }",
            "one tier",
        ),
    ] {
        let error = with_rule(rule).unwrap_err();
        assert!(error.mistakes.len() == 1, "{rule}\n{error}");
        assert!(error.mistakes[0].message.contains(why), "{rule}\n{error}");
    }
}

#[test]
fn a_file_that_cannot_serve_says_what_it_lacks() {
    let rule = "\n[rule.a]\nlimit = '1/s'";
    for (text, why) in [
        (String::new(), "no rule"),
        (rule.into(), "no upstream"),
        (format!("upstream = 'localhost:8080'{rule}"), "own address"),
        (format!("upstream = 'ftp://app'{rule}"), "http://host:port"),
        (format!("upstream = 'app:99999'{rule}"), "a port is"),
        (format!("upstream = {{ url = 'app:80', queue = 5 }}{rule}"), "only with `concurrency`"),
        (format!("upstream = {{ url = 'app:80', challenge = true }}{rule}"), "only with `concurrency`"),
        (format!("upstream = {{ url = 'app:80', max_wait = '1s' }}{rule}"), "or `obey_retry_after`"),
        (format!("upstream = {{ url = 'app:80', streams = 'hold' }}{rule}"), "only with `concurrency`"),
        (format!("upstream = {{ url = 'app:80', headers.Host = 'a' }}{rule}"), "`host_header`"),
        (format!("upstream = {{ url = 'app:80', headers.Content-Length = '1' }}{rule}"), "writes it itself"),
        (format!("upstream = {{ url = 'app:80', headers = {{ A = '1', a = '2' }} }}{rule}"), "set twice"),
        (format!("upstream = {{ url = 'app:80', headers.A = 'B ${{PENSTOCK_TEST_UNSET:-}}' }}{rule}"), "is empty"),
        (format!("upstream = {{ url = 'app:80', headers = 'A: 1' }}{rule}"), "such as { Auth"),
        (format!("upstream = {{ url = 'app:80', header.A = '1' }}{rule}"), "did you mean `headers`"),
        (format!("upstream = 'app:80'\nchallenge = true{rule}"), "belongs under [upstream]"),
        (format!("upstream = 'app:80'\nconcurrency = 8{rule}"), "belongs under [upstream], with"),
        (format!("upstream = 'app:80'\nchallenge.secret = ''{rule}"), "`secret` is empty"),
        ("upstream = { url = 'app:80', concurrency = 'many' }".into(), "or \"auto\""),
        ("upstream = { url = 'app:80', concurrency = 4, fair_by = 'user' }".into(), "not a key"),
        (format!("upstream = 'app:80'\nadmin.token = ''{rule}"), "token is empty"),
        (format!("upstream = 'app:80'\nadmin.token = '$TOKEN'{rule}"), "with braces"),
        (format!("upstream = 'app:80'\n[upstream]{rule}"), "as `url`"),
        (format!("upstream = 'app:80'\nlog.access = '/no/such/folder/log'{rule}"), "does not exist"),
        (format!("upstream = 'app:80'\nroute.b.upstream = 'b:80'{rule}"), "give it its own"),
        ("upstream = 'app:80'\n[[rule]]\nlimit = '1/s'".into(), "single brackets"),
    ] {
        let error = load(&text).unwrap_err();
        assert!(error.to_string().contains(why), "{text}\n{error}");
    }
}

#[test]
fn every_mistake_is_listed_with_its_place_and_a_caret() {
    let error = with_rule("limit = '1,000/h'; key = 'address'; dry_run = 'maybe'").unwrap_err();
    let places: Vec<_> =
        error.mistakes.iter().map(|mistake| (mistake.line.unwrap(), mistake.column.unwrap())).collect();
    assert_eq!(places, [(3, 9), (4, 7), (5, 11)]);
    assert!(error.to_string().contains("3 | limit = '1,000/h'\n  |         ^^^^^^^^^"), "{error}");
}

#[test]
fn no_error_shows_a_secret() {
    for text in [
        "[store]\nredis = 'redis+odd://user:hunter2@cache'",
        "[store]\nredis = 'redis://:hunter2@cache",
        "[store]\npassword = 'hunter2'",
        "[store]\nredis = ':hunter2@cache'",
        "[admin]\ntokn = hunter2",
        "[upstream]\nheaders = { X-Key = 'hunter2', 'a b' = 'hunter2' }",
        "[upstream.headers]\nX-Key = 'hunter2' x",
        "[upstream]\nheaders = {\n  X-Key = 'hunter2' x,\n}",
        "upstream = { ur = 'app:80', headers.X-Key = 'hunter2' }",
        "[rule.a]\nlimit = '1/s'\n[rule.a.tier.b]\nkes = ['hunter2']",
        "[rule.a]\nmatch = { header = { X-Bypass = 'hunter2' }, pth = '/' }",
        "[admin]\ntoken = 'hunter2 é'",
        "[rule.a]\nlimit = '1/s'\n[rule.a.tier.b]\nlimit = '2/s'\nkeys = [\n  'hunter2',\n]",
    ] {
        let error = load(text).unwrap_err().to_string();
        assert!(error.contains("*******"), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_long_period_is_a_quota_unless_it_has_a_buckets_setting() {
    for (rule, algorithm) in [
        ("limit = '6/min'", Algorithm::TokenBucket),
        ("limit = '6/h'", Algorithm::SlidingWindow),
        ("limit = '6/min'; tier.a = { keys = '::1', limit = '99/day' }", Algorithm::SlidingWindow),
        ("limit = '6/h'; burst = 2", Algorithm::TokenBucket),
        ("limit = '6/h'; max_wait = '1s'", Algorithm::TokenBucket),
        ("limit = '6/h'; max_wait = '1s'; count_status = '4XX'", Algorithm::SlidingWindow),
        ("limit = '${PENSTOCK_TEST_UNSET:-6/h}'; algorithm = 'Fixed_Window'", Algorithm::FixedWindow),
    ] {
        assert_eq!(with_rule(rule).unwrap().policy.rules[0].budget().unwrap().algorithm, algorithm, "{rule}");
    }
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("penstock.toml");
    std::fs::write(&file, "\u{feff}upstream = 'app:80'\r\n[rule.a]\r\ndeny = true\r\nmatch.ip = 'file:list.txt'\r\n")
        .unwrap();
    std::fs::write(folder.path().join("list.txt"), "\u{feff}192.0.2.1 # one\r\n\r\n# more\r\n 10.0.0.0/8 \r\n")
        .unwrap();
    let clean = with_rule("deny = true; match.ip = ['192.0.2.1', '10.0.0.0/8']").unwrap();
    assert_eq!(Origin::File(file).load(&[]).unwrap().policy.rules, clean.policy.rules);
}

#[test]
fn a_key_that_clients_invent_or_share_draws_a_warning_unless_an_address_rule_covers_it() {
    let count = |rule| warnings(&with_rule(rule).unwrap().policy).len();
    assert_eq!(count("limit = '1/s'; key = 'bearer'"), 1);
    assert_eq!(count("limit = '1/s'; [client]; trusted_proxies = '0.0.0.0/0'"), 1);
    assert_eq!(count("limit = '1/s'; key = 'global'; [rule.b]; limit = '1/s'; match.path = '/x'"), 1);
    assert_eq!(
        count("limit = '1/s'; key = 'bearer'; match.path = '/x/y'; [rule.b]; limit = '1/s'; match.path = '/x'"),
        0
    );
}

#[test]
fn the_layer_takes_no_setting_of_the_proxy() {
    for line in [
        "upstream = 'app:80'",
        "listen = 80",
        "challenge.lasts = '1h'",
        "rule.b = { deny = true, challenge = true }",
        "client = { proxy_protocol = true, trusted_proxies = 'private' }",
    ] {
        let error = Origin::Text(format!("{line}\n[rule.a]\nlimit = '1/s'")).load_policy().unwrap_err();
        assert!(error.to_string().contains("only the proxy"), "{error}");
    }
}
