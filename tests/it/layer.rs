//! The tower layer, in axum.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Router, body::Body, extract::ConnectInfo, http::StatusCode, routing::get};
use penstock::RateLimitLayer;
use tower_service::Service;

use crate::support::*;

async fn status(router: &mut Router, peer: Option<SocketAddr>) -> u16 {
    let mut request = http::Request::new(Body::empty());
    peer.map(|peer| request.extensions_mut().insert(peer));
    router.call(request).await.unwrap().status().as_u16()
}

fn router(rules: &str) -> Router {
    Router::new().route("/", get(async || "hello")).layer(RateLimitLayer::from_toml(rules).unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn failures_are_counted_in_a_real_server_even_if_the_client_hangs_up() {
    let begun = Arc::new(AtomicUsize::new(0));
    let counted = begun.clone();
    let login = async move || {
        counted.fetch_add(1, SeqCst);
        tokio::time::sleep(Duration::from_millis(200)).await;
        StatusCode::UNAUTHORIZED
    };
    let layer = RateLimitLayer::from_toml(
        "rule.a = { limit = '2/h', count_status = 401, quota_headers = 'x-ratelimit', max_wait = '1min' }",
    )
    .unwrap();
    let layer = layer.with_peer_address(|extensions| Some(extensions.get::<ConnectInfo<SocketAddr>>()?.ip()));
    let app = Router::new().route("/", get(async || "hello")).route("/login", get(login)).layer(layer);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async { axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await });

    let answer = connect(address).ask("GET /");
    assert_eq!(
        (answer.text().as_str(), answer.number("content-length"), answer.number("x-ratelimit-remaining")),
        ("hello", 5, 2)
    );
    for count in 1..=2 {
        let mut wire = connect(address);
        wire.send("GET /login");
        eventually("the handler runs", || begun.load(SeqCst) == count);
    }
    assert!(connect(address).ask("GET /").number("retry-after") > 3000);
    assert_eq!(connect_from(2, address).ask("GET /").status(), 200);
}

#[tokio::test]
async fn a_request_with_no_address_is_an_error_only_under_a_rule_that_needs_one() {
    for (rule, expected) in
        [("limit = '9/h'", 500), ("deny = true, match.ip = '192.0.2.1'", 500), ("limit = '9/h', key = 'global'", 200)]
    {
        assert_eq!(status(&mut router(&format!("rule.a = {{ {rule} }}")), None).await, expected, "{rule}");
    }
}

#[tokio::test]
async fn a_named_file_is_saved_when_the_layer_is_dropped() {
    let folder = tempfile::TempDir::new().unwrap();
    let rules = format!("store.file = {:?}\nrule.a.limit = '1/day'", folder.path().join("state"));
    assert_eq!(status(&mut router(&rules), Some(local(1))).await, 200);
    assert_eq!(status(&mut router(&rules), Some(local(2))).await, 429);
}

#[tokio::test]
async fn a_handler_that_panics_counts_as_a_500() {
    let layer = RateLimitLayer::from_toml("rule.a = { limit = '2/h', key = 'global', count_status = 401 }").unwrap();
    let crash = async || -> StatusCode { std::panic::resume_unwind(Box::new(())) };
    let router: Router = Router::new().route("/", get(crash)).layer(layer);
    for _ in 0..4 {
        let mut router = router.clone();
        assert!(tokio::spawn(async move { status(&mut router, None).await }).await.is_err());
    }
}

#[tokio::test]
async fn a_cost_is_read_from_the_body_as_it_passes() {
    let layer = RateLimitLayer::from_toml("rule.a = { limit = '100/day', key = 'global', cost_field = 'n' }").unwrap();
    let answer = async |headers: http::HeaderMap| {
        assert!(!headers.contains_key("accept-encoding"));
        ([("content-type", "application/json")], r#"{"n": 60}"#)
    };
    let mut router = Router::new().route("/", get(answer)).layer(layer);
    for expected in [200, 200, 429] {
        let request = http::Request::builder().header("accept-encoding", "gzip").body(Body::empty()).unwrap();
        let response = router.call(request).await.unwrap();
        assert_eq!(response.status(), expected);
        axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
    }
    let error = RateLimitLayer::from_toml("rule.a.bandwidth = '1MB/s'").err().unwrap();
    assert!(error.to_string().contains("only the proxy"), "{error}");
}
