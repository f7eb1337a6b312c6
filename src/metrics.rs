//! Counters and histograms that threads write without sharing a cache line.
//!
//! The Prometheus crates keep one atomic or lock for each series, which every request would write.

mod counter;
mod frequent;
mod histogram;
mod status;

pub use counter::{Counters, Striped};
pub use frequent::Frequent;

pub use self::{histogram::Histogram, status::StatusCounters};
