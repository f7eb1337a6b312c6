//! Penstock's limiter inside an axum app. Run it, and ask for http://127.0.0.1:3000 six times.

use std::net::SocketAddr;

use axum::{Router, extract::ConnectInfo, routing::get};
use penstock::RateLimitLayer;

const RULES: &str = r#"
[rule.everyone]
limit = "5/min"
quota_headers = "x-ratelimit"
"#;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let limits = RateLimitLayer::from_toml(RULES)?
        .with_peer_address(|extensions| Some(extensions.get::<ConnectInfo<SocketAddr>>()?.ip()));
    let app = Router::new().route("/", get(async || "Hello\n")).layer(limits);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
