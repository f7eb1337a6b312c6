//! Tests of the real binary, over real sockets on loopback.
//!
//! The machine may be slow, so a test waits for things with [`support::eventually`], and asserts
//! that something took at least so long, never at most.

#![allow(clippy::unwrap_used)]

mod admin;
mod bandwidth;
mod bounds;
mod broken_bodies;
mod browser;
mod challenge;
mod commands;
mod compatibility;
mod connections;
mod costs;
mod docker;
mod forwarding;
mod geo;
mod input;
mod layer;
mod limits;
mod lockouts;
mod long_answers;
mod malformed;
mod outages;
mod overload;
mod pauses;
mod peers;
mod places;
mod recipes;
mod recovery;
mod redis_limits;
mod redis_logins;
mod released;
mod reload;
mod replay;
mod restart;
mod routes;
mod samples;
mod sharing;
mod site_bans;
mod state;
mod streams;
mod structure;
mod support;
mod tls;
