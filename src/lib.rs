//! A rate-limiting reverse proxy.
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
