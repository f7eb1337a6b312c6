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
fn a_second_cookie_of_the_name_dodges_no_rule() {
    let limiter = limiter("rule.a = { limit = '1/s', key = 'cookie:s', on_missing_key = 'skip' }");
    assert_eq!(["GET /", "GET / cookie:s=a;s=b"].map(|line| request(1, line).keys(&limiter).unwrap().len()), [0, 1]);
}
