//! The side that faces apps: the fair queue, connections and their pools, and sending a request.

mod active;
mod connection;
mod fair_queue;
mod framing;
mod headers;
mod lease;
mod location;
mod member;
mod pool;
mod resolver;
mod scheduler;
mod send;
mod socket;

pub use active::ActiveUpstream;
pub use fair_queue::UpstreamPlace;
pub use headers::{ClientHop, HeaderPolicy, address_value, prepare_request, prepare_response};
pub use lease::{Affinity, LeasedBody};
pub use pool::Pool;
pub use send::{Sender, send};
