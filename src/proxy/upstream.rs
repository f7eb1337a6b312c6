//! The side that faces apps: the fair queue, connections and their pools, and sending a request.

mod active;
mod connection;
mod costly;
mod framing;
mod headers;
mod lease;
mod location;
mod member;
mod place;
mod pool;
mod queue;
mod resolver;
mod retry_after;
mod send;
mod shape;
mod socket;
mod stats;

pub use active::ActiveUpstream;
pub use headers::{ClientHop, HeaderPolicy, address_value, prepare_request, prepare_response};
pub use lease::{Affinity, LeasedBody};
pub use place::{Place, QueueClient};
pub use pool::Pool;
pub use queue::{Class, QueueStatus};
pub use send::{SendError, Sender, send};
pub use stats::RECENT;
