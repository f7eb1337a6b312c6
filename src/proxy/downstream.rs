//! The side that faces clients: accepting, TLS, HTTP/1 and HTTP/2, and the bounds on connections.
//!
//! It gives each request to a [`Handler`], and sends the response that it gets back.

mod accept;
mod connection;
mod encrypted;
mod handshake;
mod head;
mod http1;
mod http1_socket;
mod http2;
mod limits;
mod listener;
#[cfg(any(test, fuzzing))]
mod recording;
mod relay;
mod socket;
mod state;
mod target;
#[cfg(test)]
mod tests;
mod timer;
mod tracked_body;

pub use accept::accept;
pub use connection::{Connection, Handler, OpenRequest};
pub use head::{https_redirect, normalise};
pub use limits::ConnectionLimits;
pub use listener::Listener;
#[cfg(any(test, fuzzing))]
pub use recording::requests_in;
pub use relay::Tunnel;
pub use tracked_body::TrackedBody;
