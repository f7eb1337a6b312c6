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
//!
//! # Features
//!
//! Both are on by default. For the layer alone, depend on the crate with `default-features = false`.
//!
//! - `proxy` is the `penstock` binary. It adds nothing to the library's interface.
//! - `redis` lets `[store]` name a Redis, through which several processes share their limits.

// The layer leaves out what only the proxy and the commands ask of the limiter. The default build
// is the one that finds unused code.
#![cfg_attr(not(all(feature = "proxy", feature = "redis")), allow(unused_imports, dead_code))]

// Each module uses only those declared above it.
mod algorithm;
mod request;

mod config;

mod log;
mod metrics;

mod store;

mod limiter;

mod layer;
#[cfg(feature = "proxy")]
mod proxy;

#[cfg(feature = "proxy")]
mod admin;
#[cfg(feature = "proxy")]
mod replay;

#[cfg(feature = "proxy")]
mod server;

#[cfg(feature = "proxy")]
#[doc(hidden)]
pub mod cli;
#[cfg(all(feature = "proxy", any(test, fuzzing)))]
#[doc(hidden)]
pub mod fuzz;

pub use config::ConfigError;
pub use layer::{RateLimit, RateLimitLayer, ResponseBody};
