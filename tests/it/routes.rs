//! Choosing an upstream, and reaching it.

use std::{io::BufReader, os::unix::net::UnixListener, thread};

use crate::support::*;

#[test]
fn the_most_specific_host_wins_and_never_falls_through() {
    let apps = [(); 4].map(|()| App::start());
    let [main, api, sandbox, wild] = apps.each_ref().map(|app| app.address);
    let proxy = Proxy::start(&format!(
        "upstream = '{main}'; {NO_LIMIT}; route.api = {{ path = '/api', upstream = '{api}' }}; \
         route.sandbox = {{ host = 'sandbox.example.com', path = '/v1', upstream = '{sandbox}' }}; \
         route.wild = {{ host = '*.example.com', upstream = '{wild}' }}"
    ));
    for (index, request) in
        ["GET /apix", "GET /API/a%2Fb", "GET /v1\nHost: SANDBOX.example.com.:80", "GET /api\nHost: a.example.com"]
            .iter()
            .enumerate()
    {
        assert_eq!((proxy.status(request), apps[index].requests().len()), (200, 1), "{request}");
    }
    assert_eq!(
        ["GET /api\nHost: sandbox.example.com", "GET /api/../admin", "GET /api%2f..%2fadmin"]
            .map(|request| proxy.status(request)),
        [404, 400, 400]
    );
}

#[test]
fn a_urls_path_is_prefixed_and_cannot_be_climbed_out_of() {
    let app = App::start();
    let proxy = Proxy::start(&format!(
        "upstream = {{ url = 'http://{}/sandbox/', host_header = 'inner' }}; {NO_LIMIT}",
        app.address
    ));
    assert_eq!(
        (proxy.status("GET /a/../b?c"), app.last().word(1), app.last().header("host")),
        (200, "/sandbox/a/../b?c", Some("inner"))
    );
    assert_eq!(
        ["/../admin", "/%2e%2e/admin", "/a/..;/..;/admin"].map(|path| proxy.status(&format!("GET {path}"))),
        [400; 3]
    );
}

#[test]
fn a_list_is_balanced_and_a_member_that_is_down_is_passed_over() {
    let (one, other) = (App::start(), App::start());
    let proxy = Proxy::start(&format!(
        "upstream = ['{}', '{}', '{}']; threads = 1; {NO_LIMIT}",
        one.address,
        local(free_port()),
        other.address
    ));
    assert!((0..20).all(|_| connect(proxy.address).post("POST /", "body").number("x-received") == 4));
    assert!(one.requests().len() >= 6);
    assert!(other.requests().len() >= 6);
}

#[test]
fn an_app_that_is_down_or_late_is_named_in_the_log_only_and_found_again() {
    let port = free_port();
    let proxy =
        Proxy::start(&format!("upstream = {{ url = 'localhost:{port}', response_timeout = '2s' }}; {NO_LIMIT}"));
    let answer = proxy.ask("GET /");
    assert!(answer.status() == 502);
    assert!(!format!("{answer:?}{}", answer.text()).contains(&port.to_string()));
    proxy.process.wait_for(&format!("http://localhost:{port}: Connection refused"));
    let _app = App::on(port);
    assert_eq!(
        [proxy.status("GET /"), proxy.status("GET /?gate"), connect(proxy.address).post("POST /?gate", "x").status()],
        [200, 504, 504]
    );
}

#[test]
fn a_connect_that_hangs_gets_504() {
    // A listener whose queue is full lets further connects hang.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    socket2::SockRef::from(&listener).listen(0).unwrap();
    let _filler = connect(listener.local_addr().unwrap());
    let proxy = Proxy::start(&format!(
        "upstream = '{}'; timeouts.connect = '200ms'; {NO_LIMIT}",
        listener.local_addr().unwrap()
    ));
    assert!(proxy.ask("GET /").text().starts_with("Gateway Timeout: the app cannot be reached"));
}

#[test]
fn an_app_on_a_unix_socket_is_reached() {
    let proxy = Proxy::start(&format!("upstream = 'unix:app.sock'; {NO_LIMIT}"));
    let listener = UnixListener::bind(proxy.path("app.sock")).unwrap();
    thread::spawn(move || AppState::default().serve(Wire(BufReader::new(listener.accept().unwrap().0))));
    assert_eq!(proxy.ask("GET /").text(), "xx");
}
