//! Listeners, connections and forwarding.
//!
//! [`downstream`] is the side that faces clients, and [`upstream`] the side that faces apps. They do
//! not know each other. [`exchange`] joins them, and has a request's whole way. Both sides
//! count what they hold against one [`capacity`].
//!
//! All threads share one [`Shared`], and the current [`Generation`] in it. Each thread has a
//! [`Worker`] with its own connections and pools, so a request never crosses threads.

mod access;
mod capacity;
mod download;
mod downstream;
mod error;
mod error_format;
mod exchange;
mod generation;
mod open_streams;
mod pass_form;
mod proxy_hint;
mod read_limit;
mod request_body;
mod response_body;
mod shared;
mod transport;
mod upstream;
mod worker;

pub use capacity::{Machine, MemoryPlan, Resource, resident_memory};
#[cfg(any(test, fuzzing))]
pub use downstream::requests_in;
pub use downstream::{Listener, accept};
pub use generation::Generation;
pub use shared::Shared;
pub use upstream::{ActiveUpstream, Class, QueueStatus, RECENT};
pub use worker::Worker;
