//! Penstock's rate limiter as a [tower](https://docs.rs/tower) layer, for Rust apps that want it
//! inside. It reads the same `[rule]`, `[client]`, `[refusal]` and `[store]` tables as the proxy.
//!
//! ```
//! use std::net::SocketAddr;
//!
//! use axum::{Router, extract::ConnectInfo, routing::get};
//! use penstock::RateLimitLayer;
//!
//! let limits = RateLimitLayer::from_toml("[rule.everyone]\nlimit = '100/min'")?
//!     .with_peer_address(|extensions| Some(extensions.get::<ConnectInfo<SocketAddr>>()?.ip()));
//! let app: Router = Router::new().route("/", get(async || "Hello")).layer(limits);
//! # Ok::<(), penstock::ConfigError>(())
//! ```

// Each module uses only those declared above it.
mod algorithm;
mod request;

mod config;

mod log;
mod metrics;

mod store;

mod limiter;

mod layer;
mod proxy;

mod admin;
mod replay;

mod server;

#[doc(hidden)]
pub mod cli;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;

pub use config::ConfigError;
pub use layer::{RateLimit, RateLimitLayer, ResponseBody};
