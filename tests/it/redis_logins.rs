//! Passwords as people write them, and certificates.

use crate::support::*;

fn node(app: &App, store: &str) -> Proxy {
    Proxy::before(app, &format!("store = {{ {store}, timeout = '20s', on_error = 'refuse' }}; {NO_LIMIT}"))
}

#[test]
#[ignore = "needs redis-server"]
fn a_password_works_alone_and_with_a_percent_sign_escaped_or_not() {
    let app = App::start();
    for (settings, credentials) in [
        ("requirepass hunter2", "hunter2"),
        ("requirepass hun%41ter", ":hun%41ter"),
        ("requirepass hun%41ter", ":hun%2541ter"),
        ("requirepass hunter%ff", "default:hunter%ff"),
        ("requirepass hunter%", ":hunter%"),
        ("", "default"),
    ] {
        let redis = Redis::on(free_port(), settings);
        let proxy = node(&app, &format!("redis = 'redis://{credentials}@127.0.0.1:{}'", redis.port));
        eventually(credentials, || proxy.status("GET /") == 200);
    }
    let redis = Redis::on(free_port(), "requirepass hunter2");
    node(&app, &format!("redis = '{}'", redis.url())).process.wait_for("Write its URL as redis://:PASSWORD@host");
}

fn wanting_a_certificate() -> (Redis, String, [Certificate; 2]) {
    let (server, client, port) = (Certificate::new("localhost"), Certificate::new("limiter"), free_port());
    let files = [server.file("pem"), server.file("key"), client.file("pem")];
    let settings = format!(
        "tls-port {port}; tls-cert-file {:?}; tls-key-file {:?}; tls-ca-cert-file {:?}",
        files[0], files[1], files[2]
    );
    (
        Redis::on(free_port(), &settings),
        format!("redis = 'rediss://localhost:{port}', ca = {:?}", files[0]),
        [server, client],
    )
}

#[test]
#[ignore = "needs redis-server"]
fn a_redis_that_wants_a_certificate_gets_one_or_the_log_says_what_to_write() {
    let app = App::start();
    let (_redis, store, [_server, client]) = wanting_a_certificate();
    node(&app, &store).process.wait_for("give `cert` and `key` in [store]");
    let proxy = node(&app, &format!("{store}, cert = {:?}, key = {:?}", client.file("pem"), client.file("key")));
    eventually("it connects", || proxy.status("GET /") == 200);
}

/// An app with two providers has no default one, and may want to install its own later.
#[test]
#[ignore = "needs redis-server"]
fn the_layer_neither_needs_nor_installs_a_default_tls_provider() {
    let (redis, store, [_server, client]) = wanting_a_certificate();
    let store = format!("{store}, cert = {:?}, key = {:?}", client.file("pem"), client.file("key"));
    let _layer = penstock::RateLimitLayer::from_toml(&format!("store = {{ {store} }}\n{NO_LIMIT}")).unwrap();
    eventually("it connects", || redis.ask::<u64>("DBSIZE") > 0);
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}
