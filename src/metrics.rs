//! Counters and histograms that threads write without sharing a cache line.
//!
//! The Prometheus crates keep one atomic or lock for each series, which every request would write.

mod counter;
mod frequent;
#[cfg(feature = "proxy")]
mod histogram;
#[cfg(feature = "proxy")]
mod status;

pub use counter::{Counters, Striped};
pub use frequent::Frequent;

#[cfg(feature = "proxy")]
pub use self::{histogram::Histogram, status::StatusCounters};
