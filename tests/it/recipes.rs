//! The files in `config/`, with real requests.

use crate::support::*;

fn simple(name: &str) -> (App, Proxy) {
    let app = App::start();
    let proxy = recipe(name, &["localhost:3000", "localhost:8000"].map(|from| (from, app.address.to_string())));
    (app, proxy)
}

#[test]
fn wordpress() {
    let (_app, proxy) = simple("wordpress");
    assert!((0..80).all(|asset| proxy.status(&format!("GET /wp-content/{asset}.png?ver=1")) == 200));
    assert_eq!(
        [proxy.passes(200, "POST /wp-admin/admin-ajax.php"), proxy.passes(200, "POST /wp-cron.php?doing_wp_cron=1")],
        [200; 2]
    );
    assert_eq!(proxy.passes(20, "POST //xmlrpc.php"), 10);
    assert_eq!(proxy.passes(10, "POST /wp-login.php?status=302"), 10);
    assert_eq!(proxy.passes(10, "POST /wp-login.php?action=lostpassword&status=302"), 3);
    assert_eq!([proxy.passes(2, "POST /wp-login.php?status=403"), proxy.passes(9, "POST /wp-login.php")], [2, 3]);
    assert_eq!(proxy.status("GET /"), 200);
}

#[test]
fn flood() {
    let (_app, proxy) = simple("flood");
    let mut visitor = Visitor::new([127, 0, 0, 2].into(), proxy.address);
    let _flood = SearchFlood::start(proxy.address, 100, Bots::NewAddresses);
    eventually("a visitor searches through the check page", || {
        visitor.open("/?s=word").unwrap().status() == 200 && visitor.cookie.is_some()
    });
    assert_eq!(visitor.checks_met, 1);
    assert_eq!(["GET /", "GET /.env", "GET /"].map(|request| proxy.status(request)), [200, 403, 429]);
}

#[test]
fn login() {
    let (_app, proxy) = simple("login");
    assert_eq!([proxy.passes(20, "POST /login?status=302"), proxy.passes(20, "POST /login?status=401")], [20, 5]);
    assert_eq!(proxy.passes(3, "POST /sms/resend\nCookie: session=a"), 1);
    assert_eq!(
        (0..30).map(|session| proxy.passes(1, &format!("POST /sms/resend\nCookie: session={session}"))).sum::<usize>(),
        19
    );
}

#[test]
fn api() {
    let (_app, proxy) = simple("api");
    let limit = |key| proxy.ask(&format!("GET /api\nX-Api-Key: {key}")).number("x-ratelimit-limit");
    assert_eq!((limit("example-pro-key"), limit("other"), proxy.status("GET /api")), (600, 60, 400));
    assert_eq!(
        [proxy.passes(9, "GET /api/export?status=500\nX-Api-Key: a"), proxy.passes(4, "GET /api/export\nX-Api-Key: a")],
        [9, 3]
    );
    assert_eq!(
        (0..30).map(|key| proxy.passes(1, &format!("GET /api?status=401\nX-Api-Key: invented-{key}"))).sum::<usize>(),
        20
    );
}

#[test]
fn sandbox() {
    let (app, proxy) = simple("sandbox");
    let statuses = at_once(60, |_| proxy.status("GET /?sleep=20\nHost: sandbox.example.com"));
    assert!(count(&statuses, 200) >= 20);
    assert!(count(&statuses, 429) >= 20);
    assert!(app.state.most_running.load(std::sync::atomic::Ordering::SeqCst) <= 2);
    assert_eq!(proxy.passes(100, "GET /"), 100);
}

#[test]
#[ignore = "needs gunicorn"]
fn the_sandbox_has_two_of_gunicorns_workers_whatever_its_clients_do() {
    at_once(Abuse::ALL.len(), |index| {
        let (abuse, app) = (Abuse::ALL[index], SharedApp::workers());
        let proxy = recipe("sandbox", &[("localhost:3000", app.address.to_string())]);
        abuse.during(proxy.address, 50, || {
            eventually("the sandbox is full", || proxy.metric("queue_depth{route='sandbox'}") > 10.0);
            for _ in 0..40 {
                assert_eq!(proxy.ask("GET /").text(), "page");
                pause(100);
            }
        });
        eventually("the app has had work", || app.seconds_with(1) > 2.0);
        // A worker notes that it is done a moment after its last byte.
        assert!(app.seconds_with(3) < app.seconds_with(1) / 4.0, "{abuse:?}");
    });
}

#[test]
#[ignore = "needs aiohttp"]
fn a_sandboxs_websocket_gets_few_messages_through_and_a_ban_closes_it() {
    let app = SharedApp::event_loop();
    let proxy = recipe("sandbox", &[("localhost:3000", app.address.to_string())]);
    let started = std::time::Instant::now();
    BusyWebSocket::during(proxy.address, |websocket| {
        eventually("messages pass", || websocket.messages_echoed() > 400);
        assert!(websocket.messages_echoed() as f64 <= 20.0 + 200.0 * started.elapsed().as_secs_f64());
        assert_eq!(proxy.ask("GET /").text(), "page");
        proxy.ban(BusyWebSocket::ADDRESS);
        eventually("it is closed", || websocket.is_closed.load(std::sync::atomic::Ordering::SeqCst));
    });
}

#[test]
fn third_party() {
    let certificate = Certificate::new("localhost");
    let (server, third_party) = crate::tls::secure_app(&certificate);
    let host = format!("localhost:{}", server.address.port());
    let proxy =
        recipe("third-party", &[("api.example.com\"", format!("{host}\"\nca = {:?}", certificate.file("pem")))]);
    let started = std::time::Instant::now();
    let mut calls: Vec<_> = (0..4).map(|_| connect(proxy.address)).collect();
    for (number, call) in calls.iter_mut().enumerate() {
        call.send(&format!("GET /{number}\nX-Forwarded-For: 192.0.2.1"));
        pause(500);
    }
    assert!(calls.iter_mut().all(|call| call.read().status() == 200));
    for (number, (request, time, _)) in third_party.seen.lock().unwrap().iter().enumerate() {
        assert_eq!(
            request.head,
            format!("GET /{number} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer secret\r\n\r\n")
        );
        assert!((*time - started).as_millis() >= 2100 * number as u128);
    }
}

#[test]
fn behind_a_cdn() {
    let (app, proxy) = simple("behind-a-cdn");
    for (chain, client) in
        [("192.0.2.9, 198.51.100.1, 203.0.113.5", "198.51.100.1"), ("192.0.2.9, 198.51.100.2", "198.51.100.2")]
    {
        proxy.ask(&format!("GET /\nCF-Connecting-IP: 192.0.2.9\nX-Forwarded-For: {chain}"));
        assert_eq!(app.last().header("x-real-ip"), Some(client));
    }
}
