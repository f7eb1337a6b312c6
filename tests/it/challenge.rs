//! The check page and passes, as rules give them.

use std::{fs, time::Instant};

use crate::support::*;

const DENY: &str = "rule.check = { deny = true, challenge = true, match.path = '/check' }";

fn page(proxy: &Proxy, client: u8, request: &str) -> Message {
    connect_from(client, proxy.address).ask(&format!("{request}\n{AS_BROWSER}"))
}

fn submit(proxy: &Proxy, client: u8, form: &str) -> Message {
    connect_from(client, proxy.address).post("POST /.penstock/pass", form)
}

/// So many forms for one address, each old enough to be sent.
fn forms<const N: usize>(proxy: &Proxy, client: u8) -> [String; N] {
    let forms = std::array::from_fn(|_| form_in(&page(proxy, client, "GET /check").text()).unwrap());
    pause(1050);
    forms
}

/// So many passes, each as its header line.
fn passes<const N: usize>(proxy: &Proxy, client: u8) -> [String; N] {
    forms(proxy, client).map(|form| cookie_from(&submit(proxy, client, &form)).unwrap())
}

#[test]
fn a_refused_browser_gets_the_page_then_a_pass_and_then_its_page() {
    let app = App::start();
    let proxy = Proxy::before(
        &app,
        "log.access = 'access'; rule.search = { match.query.s = '*', key = 'global', limit = '1/day', challenge = true }",
    );
    assert_eq!(proxy.status("GET /?s=1"), 200);
    let check = page(&proxy, 2, "GET /find?s=2&t=%22");
    assert_eq!(check.status(), 429);
    let headers = ["content-type", "cache-control", "x-robots-tag"].map(|name| check.header(name).unwrap());
    assert_eq!(headers, ["text/html; charset=utf-8", "no-store", "noindex"]);
    assert!(check.number("retry-after") > 86_000);
    assert!(check.header("x-retry-in").is_some());
    assert_eq!(check.text().matches("<form").count(), 1);

    pause(1050);
    let redirect = submit(&proxy, 2, &form_in(&check.text()).unwrap());
    assert_eq!((redirect.status(), redirect.header("location")), (303, Some("/find?s=2&t=%22")));
    let set_cookie = redirect.header("set-cookie").unwrap();
    assert!(set_cookie.starts_with("penstock_pass="));
    assert!(set_cookie.contains("; Path=/; Max-Age=86"), "{set_cookie}");
    assert!(set_cookie.ends_with("; HttpOnly; SameSite=Lax"));

    // The pass is tied to no address, and has one budget for all who share it.
    let with_pass = format!("GET /find?s=2\n{}; other=1", cookie_from(&redirect).unwrap());
    assert_eq!(page(&proxy, 3, &with_pass).status(), 200);
    let refusal = page(&proxy, 2, &with_pass);
    assert_eq!((refusal.status(), form_in(&refusal.text())), (429, None));
    assert_eq!(app.requests().len(), 2);
    eventually("it is logged", || {
        fs::read_to_string(proxy.path("access")).unwrap().contains("rule=search outcome=challenged")
    });
}

#[test]
fn only_a_request_for_a_page_that_a_pass_would_help_gets_the_check_page() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("{DENY}; rule.other = {{ deny = true, match.query.no = '*' }}"));
    let is_check = |request: &str| {
        let answer = proxy.ask(request);
        assert_eq!(answer.status(), 403);
        form_in(&answer.text()).is_some()
    };
    assert!(is_check("GET /check\nAccept: text/html"));
    assert!(is_check("POST /check\nAccept: application/json, text/html;q=0.1"));
    for request in [
        "GET /check",
        "GET /check\nAccept: */*",
        "GET /check\nAccept: text/html;q=0",
        "PUT /check\nAccept: text/html",
        "HEAD /check\nAccept: text/html",
        "GET /check?no=1\nAccept: text/html",
    ] {
        assert!(!is_check(request), "{request}");
    }
}

#[test]
fn a_bad_form_or_pass_gets_nothing_and_costs_no_state() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("{ADMIN}; {DENY}; challenge.per_address = '1/day'"));
    let [form] = forms(&proxy, 2);
    let forged = form.replacen("token=", "token=B", 1);
    for (client, body) in
        [(3, &*form), (2, &forged), (2, &form.replace("check", "other")), (2, ""), (2, "token=%ff&to")]
    {
        let answer = submit(&proxy, client, body);
        assert_eq!((answer.status(), answer.header("set-cookie")), (400, None), "{body}");
    }
    assert_eq!(submit(&proxy, 2, &format!("{form}&x={}", "x".repeat(20_000))).status(), 413);
    assert_eq!(proxy.ask("GET /.penstock/pass").header("allow"), Some("POST"));
    // A browser gets another try, though not for a page that an unsigned form names.
    let again = connect(proxy.address).post(&format!("POST /.penstock/pass\n{AS_BROWSER}"), "to=/delete");
    assert!(form_in(&again.text()).unwrap().ends_with("&to=%2F"));
    eventually("a form is sent within its first second", || {
        let (started, client) = (Instant::now(), fastrand::u8(10..));
        let status = submit(&proxy, client, &form_in(&page(&proxy, client, "GET /check").text()).unwrap()).status();
        let is_early = started.elapsed().as_millis() < 1000;
        assert!(!is_early || status == 400);
        is_early
    });

    // None of that has used up the address's one pass.
    let pass = cookie_from(&submit(&proxy, 2, &form)).unwrap();
    assert_eq!(proxy.status(&format!("GET /check\n{pass}")), 200);
    let token = form.split(['=', '&']).nth(1).unwrap();
    for cookie in
        [format!("{pass}A"), pass[..pass.len() - 1].into(), format!("Cookie: penstock_pass={token}"), pass.repeat(400)]
    {
        assert_eq!(proxy.status(&format!("GET /check\n{cookie}")), 403);
    }
}

#[test]
fn an_address_gets_so_many_passes_and_a_form_always_the_same_one() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("{ADMIN}; {DENY}; challenge.per_address = '2/day'"));
    let [first, second, third] = forms(&proxy, 2);
    let mut given = at_once(8, |_| cookie_from(&submit(&proxy, 2, &first)).unwrap());
    given.dedup();
    assert_eq!(given.len(), 1);
    // Another tab's form leaves the pass as it is.
    let tab = connect_from(2, proxy.address).post(&format!("POST /.penstock/pass\n{}", given[0]), &third);
    assert_eq!((tab.status(), tab.header("set-cookie")), (303, None));

    assert_ne!(cookie_from(&submit(&proxy, 2, &second)).unwrap(), given[0]);
    let refusal = submit(&proxy, 2, &third);
    assert_eq!((refusal.status(), refusal.header("set-cookie")), (429, None));
    assert!(refusal.number("retry-after") > 86_000);
    assert_eq!(cookie_from(&submit(&proxy, 2, &first)).unwrap(), given[0]);
    assert_eq!(proxy.metric("passes_total"), 2.0);
    passes::<1>(&proxy, 3);

    let address = r#"{"key": "127.0.0.2"}"#;
    let inspection = proxy.api("inspect", address).json();
    assert_eq!((&inspection["rules"][0]["unit"], &inspection["rules"][0]["remaining"]), (&"passes".into(), &0.into()));
    assert_eq!(proxy.api("reset", address).json()["rules"][0], "(passes)");
    assert_eq!(submit(&proxy, 2, &third).status(), 303);
}

#[test]
fn the_target_stays_text_and_on_the_site() {
    let app = App::start();
    let proxy = Proxy::before(&app, "rule.check = { deny = true, challenge = true }");
    let cases = [
        ("GET //example.com/a", "/example.com/a"),
        ("GET /\\example.com", "/example.com"),
        ("GET http://example.com/a?b", "/a?b"),
        ("GET /?\"><script>'&lt;{form}", "/?%22%3E%3Cscript%3E'&lt;{form}"),
        ("POST /comment\nReferer: http://test/post?id=1", "/post?id=1"),
        ("POST /comment\nReferer: http://example.com/post", "/"),
        ("POST /comment", "/"),
    ];
    let pages = cases.map(|(request, _)| page(&proxy, 2, request).text());
    pause(1050);
    for (page, (request, target)) in pages.iter().zip(cases) {
        assert_eq!(page.matches("<script>").count(), 1, "{request}");
        assert_eq!(submit(&proxy, 2, &form_in(page).unwrap()).header("location"), Some(target), "{request}");
    }
}

#[test]
fn with_a_pass_any_other_key_is_counted_for_each_address() {
    let app = App::start();
    let proxy = Proxy::before(
        &app,
        &format!(
            "{DENY}; rule.account = {{ match.path = '/login', key = 'query:user', limit = '1/day', challenge = true }}"
        ),
    );
    let [one, other] = passes(&proxy, 2);
    let statuses = [(9, ""), (2, ""), (2, &one), (2, &other), (3, &one), (3, &other)]
        .map(|(client, pass)| proxy.status_from(client, format!("POST /login?user=ann\n{pass}").trim_end()));
    assert_eq!(statuses, [200, 429, 200, 429, 200, 429]);
}

#[test]
fn a_pass_lifts_no_ban() {
    let app = App::start();
    let proxy = Proxy::before(
        &app,
        &format!(
            "{ADMIN}; {DENY}; rule.a = {{ match.path = '/a', limit = '1/day', ban_for = '1h', challenge = true }}"
        ),
    );
    let [one, other] = passes(&proxy, 2);
    assert_eq!(proxy.status_from(2, "GET /a"), 200);
    assert_eq!(proxy.status_from(2, &format!("GET /a\n{one}")), 200);
    let banning = page(&proxy, 2, "GET /a");
    assert_eq!((banning.status(), form_in(&banning.text())), (429, None));
    assert_eq!(proxy.status_from(2, &format!("GET /a\n{other}")), 429);
    assert_eq!(proxy.status_from(3, &format!("GET /a\n{other}")), 200);

    let [form] = forms(&proxy, 4);
    proxy.api("ban", r#"{"address": "127.0.0.4", "for": "1h"}"#);
    assert_eq!([proxy.status_from(4, &format!("GET /check\n{one}")), submit(&proxy, 4, &form).status()], [429; 2]);
}

#[test]
fn passes_and_their_count_outlive_a_reload_and_a_restart_but_not_their_time_or_their_secret() {
    let app = App::start();
    let config = |challenge: &str| format!("upstream = '{}'; store.file = 'state'; {DENY}; {challenge}", app.address);
    let proxy = Proxy::start(&config("challenge.per_address = '1/day'"));
    let [pass] = passes(&proxy, 2);
    let request = format!("GET /check\n{pass}");
    proxy.reload(&config("challenge = { per_address = '1/day', lasts = '1h' }"));
    assert_eq!(proxy.status(&request), 200);
    let proxy = Proxy::in_folder(proxy.stop(Signal::TERM));
    assert_eq!(proxy.status(&request), 200);
    let [form] = forms(&proxy, 2);
    assert_eq!(submit(&proxy, 2, &form).status(), 429);

    proxy.reload(&config("challenge.secret = 'a-secret-of-our-own'"));
    assert_eq!(proxy.status(&request), 403);
    let [own] = passes(&proxy, 3);
    let elsewhere = Proxy::start(&config("challenge.secret = 'a-secret-of-our-own'"));
    assert_eq!(elsewhere.status(&format!("GET /check\n{own}")), 200);
    assert!(!elsewhere.process.output().contains("a-secret"));
    proxy.reload(&config("challenge.lasts = '2s'"));
    assert_eq!(proxy.status(&request), 403);
}

#[test]
fn the_forms_path_is_the_apps_in_a_file_without_challenge_and_under_no_rule_in_one_with() {
    let app = App::start();
    assert_eq!(submit(&Proxy::before(&app, NO_LIMIT), 2, "").status(), 200);
    let proxy =
        Proxy::before(&app, &format!("{TRUST_LOOPBACK}; {DENY}; rule.all = {{ deny = true, except.path = '/check' }}"));
    let [form] = forms(&proxy, 1);
    let redirect = connect(proxy.address).post("POST /.penstock/pass\nX-Forwarded-Proto: https", form);
    assert!(redirect.header("set-cookie").unwrap().ends_with("; Secure"));
}

#[test]
fn a_page_of_ones_own_has_the_form_where_it_says() {
    let app = App::start();
    let folder = folder_with(&format!("upstream = '{}'; {DENY}; challenge.page = 'wait.html'", app.address));
    fs::write(folder.path().join("wait.html"), "<h1>Hold on</h1>").unwrap();
    assert!(
        both_outputs(&penstock(folder.path()).arg("check").output().unwrap()).contains("needs {form} exactly once")
    );
    fs::write(folder.path().join("wait.html"), "\u{feff}<h1>Hold on</h1>\r\n{form}<footer>").unwrap();
    let proxy = Proxy::in_folder(folder);
    let text = page(&proxy, 2, "GET /check").text();
    assert!(text.starts_with("<h1>Hold on</h1>\r\n<form "));
    assert!(text.ends_with("</script><footer>"));
    passes::<1>(&proxy, 2);
}

#[test]
fn check_says_how_many_budgets_one_address_can_get() {
    let folder = folder_with(
        "upstream = 'app:80'; challenge = { lasts = '2day', per_address = '10/day' }; \
         rule.a = { key = 'global', limit = '2/s', challenge = true }; rule.b = { key = 'host', limit = '2/s', challenge = true }",
    );
    let text = run(penstock(folder.path()).arg("check"));
    assert!(text.contains("One address can get up to 21 budgets:"), "{text}");
    assert!(text.contains("One address can get up to 2 budgets for each key:"), "{text}");
    assert!(!text.contains("warning"), "{text}");
}

#[test]
#[ignore = "needs redis-server"]
fn nodes_that_share_redis_share_forms_passes_and_their_count() {
    let app = App::start();
    let redis = Redis::start();
    let (_shards, cluster) = Redis::cluster(0);
    for url in [redis.url(), cluster] {
        let config = format!("store = {{ redis = '{url}', timeout = '5s' }}; {DENY}; challenge.per_address = '2/day'");
        let one = Proxy::before(&app, &config);
        let [first, second, third] = forms(&one, 2);
        let pass = cookie_from(&submit(&one, 2, &first)).unwrap();
        let other = Proxy::before(&app, &config);
        eventually("the pass is good there", || other.status(&format!("GET /check\n{pass}")) == 200);
        assert_eq!(cookie_from(&submit(&other, 2, &first)).unwrap(), pass);
        assert_eq!([submit(&other, 2, &second).status(), submit(&one, 2, &third).status()], [303, 429]);
        if url == redis.url() {
            redis.ask::<()>("FLUSHALL");
            eventually("the secret is put back", || redis.ask("EXISTS penstock:v1:secret"));
            let third_node = Proxy::before(&app, &config);
            eventually("the pass is still good", || third_node.status(&format!("GET /check\n{pass}")) == 200);
        }
    }
}
