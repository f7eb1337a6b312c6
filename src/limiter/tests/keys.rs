//! Which rules a request has a claim on, and under which keys.

use super::*;

#[test]
fn every_spelling_of_a_request_is_counted() {
    let limiter = limiter(
        "rule.a = { limit = '1/s', match = [{ path = '/login' }, { host = 'example.com' }, { method = 'DELETE' }] }",
    );
    let counted = |line| request(1, line).keys(&limiter).unwrap().len() == 1;
    for line in [
        "GET //login",
        "GET /%6cogin",
        "GET /a/../login",
        "GET /LOGIN",
        "GET /login/",
        "GET /login.json",
        "GET /index.php/login",
        "GET /login;a=b",
        "GET /x/..\\login",
        "GET / host:EXAMPLE.com",
        "GET / host:example.com:80",
        "GET / host:example.com.",
        "POST / x-http-method-override:delete",
        "POST / x_http_method_override:delete",
        "POST / x-http_method.override:delete",
        "POST /?_method=DELETE",
    ] {
        assert!(counted(line), "{line}");
    }
    assert!(!counted("GET /loginx"));
    assert!(!counted("POST / host:example.org"));
}

#[test]
fn an_exception_holds_only_for_every_reading() {
    let limiter = limiter(
        "rule.a = { limit = '1/s', except = [{ path = ['/static', '*.css'] }, { header.X-Probe = 'k*' }, { method = 'PUT' }] }",
    );
    let counted = |line| request(1, line).keys(&limiter).unwrap().len() == 1;
    for line in [
        "GET /static/..%2flogin",
        "GET /static/..;/login",
        "GET /login.php/a.css",
        "GET / x-probe:k x-probe:x",
        "PUT / x-http-method:POST",
    ] {
        assert!(counted(line), "{line}");
    }
    for line in ["GET /static/a%20b.png", "GET /Static//a", "GET /a/b.css", "GET / x-probe:Kube", "PUT /"] {
        assert!(!counted(line), "{line}");
    }
}

#[test]
fn keys_are_one_for_each_party() {
    let keys = |key: &str, client, line| {
        request(client, line).keys(&limiter(&format!("rule.a = {{ limit = '1/s', key = {key} }}")))
    };
    for key in ["'bearer'", "'header:Authorization'"] {
        assert_eq!(keys(key, 1, "GET / authorization:Bearer+k"), keys(key, 2, "GET / authorization:bearer++k"));
    }
    let key = "'header:K'";
    assert_eq!(keys(key, 1, "GET /"), keys(key, 1, "GET / k:"));
    assert_ne!(keys(key, 1, "GET /"), keys(key, 2, "GET /"));
    assert_ne!(keys(key, 1, "GET /"), keys(key, 1, "GET / k:192.0.2.1"));
    assert_eq!(keys(key, 1, "GET / k:a k:b"), None);
    assert_eq!(keys(key, 1, "OPTIONS / origin:o access-control-request-method:GET"), Some(vec![]));
    assert_eq!(keys("'query:a_b'", 1, "GET /?a_b=1&a.b=2"), None);
    assert_eq!(keys("'cookie:s'", 1, "GET / cookie:a=1;+s=%41"), keys("'cookie:s'", 2, "GET / cookie:s=\"A\""));
    assert_eq!(keys("'ip/24'", 1, "GET /"), keys("'ip/24'", 2, "GET /"));
    assert_ne!(
        keys("['header:A', 'header:B']", 1, "GET / a:xy b:z"),
        keys("['header:A', 'header:B']", 1, "GET / a:x b:yz")
    );
}

/// Stored state is found by these, so they may never change.
#[test]
fn fingerprints_and_state_ids_are_stable() {
    let limiter = limiter(
        "rule.a.limit = '1/h'; rule.b = { limit = '1/s', algorithm = 'token-bucket', key = ['header:K', 'host'] }",
    );
    let keys = request(1, "GET / k:v host:h").keys(&limiter).unwrap();
    assert_eq!(keys.iter().map(Key::to_string).collect::<Vec<_>>(), ["5633e87dd3152a5b", "dcba6228283d496e"]);
    assert_eq!(
        [0, 1].map(|rule| limiter.rules()[rule].table.state_id.as_str()),
        ["default ip", "token-bucket header:k,host"]
    );
}

#[test]
fn each_value_of_a_cookie_is_charged_up_to_four() {
    let limiter = limiter("rule.a = { limit = '2/min', key = 'cookie:s', on_missing_key = 'skip' }");
    let passes = |client, cookies: &str| {
        let line = format!("GET / cookie:{cookies}");
        exchange(&limiter, &request(client, &line), START, 200, "", Span::ZERO).is_ok()
    };
    assert_eq!([passes(1, "s=A"), passes(2, "s=y;s=A"), passes(3, "s=A;s=z")], [true, true, false]);
    assert_eq!([(); 3].map(|()| passes(3, "s=z")), [true, true, false], "the refusal was free");
    let keys = |line| request(1, line).keys(&limiter).map(|keys| keys.len());
    assert_eq!(keys("GET /"), Some(0));
    assert_eq!(keys("GET / cookie:s=;s=a;s=a cookie:s=b;S=c;s=d;s[]=e"), Some(4));
    assert_eq!(keys("GET / cookie:s=a;s=b;s=c;s=d;s=e"), None);
}

#[test]
fn a_name_counts_in_every_spelling_and_excepts_in_none_that_is_odd() {
    let holds = |field: &str, line: &str| {
        let matcher = "[{ query.action = 'export' }, { header.X-Action = 'export' }]";
        let counted = request(1, line).keys(&limiter(&format!("rule.a = {{ limit = '1/s', {field} = {matcher} }}")));
        counted.unwrap().is_empty() == (field == "except")
    };
    for line in [
        "GET /?action%00=export",
        "GET /?action%00x=export",
        "GET /?Action=export",
        "GET /?action[]=export",
        "GET /?action=export&action%00=other",
        "GET / x_action:export",
        "GET / x.action:export",
        "GET / x-action:export x_action:other",
    ] {
        assert!(holds("match", line), "{line}");
        assert!(!holds("except", line), "{line}");
    }
    for line in ["GET /?action=export", "GET /?action=export&ACTION=export", "GET / x-action:export"] {
        assert!(holds("except", line), "{line}");
    }
    assert!(!holds("match", "GET /?actions=export&action[=export x-actions:export"));

    let by_key = limiter("rule.a = { limit = '1/s', key = 'query:key' }");
    assert_eq!(request(1, "GET /?key=decoy&key%00=real").keys(&by_key), None);
    for line in ["GET /?KEY%00=real", "GET /?key[]=real", "GET /?key=real&key[x]=1"] {
        assert_eq!(request(1, line).keys(&by_key), request(2, "GET /?key=real").keys(&by_key), "{line}");
    }
    assert_eq!(request(1, "GET /?key[]=1&key[]=2").keys(&by_key), request(1, "GET /").keys(&by_key));
}

#[test]
fn a_preflight_has_neither_a_body_nor_a_method_override() {
    let limiter = limiter("rule.a = { limit = '1/s', key = 'bearer' }");
    let is_counted = |target: &str, more: &str| {
        let line = format!("OPTIONS {target} origin:o access-control-request-method:GET {more}");
        !request(1, line.trim()).keys(&limiter).unwrap().is_empty()
    };
    assert!(!is_counted("/", "content-length:0"));
    for more in ["content-length:2", "transfer-encoding:chunked", "x-http-method-override:POST", "x_http_method:PUT"] {
        assert!(is_counted("/", more), "{more}");
    }
    assert!(is_counted("/?_method=POST", ""));
}

#[test]
fn a_tier_lists_values_of_the_keys_first_part_that_is_one() {
    let tier = |key: &str, listed: &str, line: &str| {
        let rule =
            format!("rule.a = {{ limit = '1/s', key = {key}, tier.t = {{ keys = '{listed}', limit = '9/s' }} }}");
        request(1, line).claims(&limiter(&rule)).unwrap().iter().map(|claim| claim.tier.is_some()).collect::<Vec<_>>()
    };
    let key = "['host', 'header:X-Org', 'header:X-User']";
    assert_eq!(tier(key, "acme", "GET / x-org:acme x-user:ann"), [true]);
    assert_eq!(tier(key, "acme", "GET / x-org:other x-user:acme"), [false]);
    assert_eq!(tier(key, "acme", "GET / x-user:acme"), [false]);
    assert_eq!(tier("'cookie:s'", "pro", "GET / cookie:s=pro;s=free"), [true, false]);
    // A listed value keeps its tier in each of its readings.
    assert_eq!(tier("'cookie:s'", "a b", "GET / cookie:s=a%20b"), [true, true]);
    assert_eq!(tier("'bearer'", "eyJhbGciOjF9.e30.YQ==", "GET / authorization:Bearer+eyJhbGciOjF9.e30.YQ=="), [true]);
}

#[test]
fn a_script_name_is_one_more_reading_only_from_a_trusted_proxy() {
    let limiter = limiter("client.trusted_proxies = '192.0.2.1'; rule.a = { limit = '1/s', match.path = '/login' }");
    let counted = |client, line| request(client, line).keys(&limiter).unwrap().len() == 1;
    for line in ["POST /x/login script_name:/x", "POST /xlogin script_name:/x", "POST /x/%4cogin script_name:/x/"] {
        assert_eq!([counted(1, line), counted(2, line)], [true, false], "{line}");
    }
    assert!(counted(1, "POST /login script_name:/l"));
    assert!(counted(2, "POST /login%0a"));
}
