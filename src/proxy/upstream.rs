//! The side that faces apps: the fair queue, connections and their pools, and sending a request.

mod active;
mod fair_queue;
mod headers;
mod lease;
mod member;
mod pool;
mod send;

pub use active::ActiveUpstream;
pub use fair_queue::UpstreamPlace;
pub use headers::{ClientHop, HeaderPolicy, address_value, prepare_request, prepare_response};
pub use lease::{Affinity, LeasedBody};
pub use pool::Pool;
pub use send::send;
