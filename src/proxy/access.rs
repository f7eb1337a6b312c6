//! The access log: what is noted about a request as it goes, and written when it ends.

mod entry;
mod line;
mod log;

pub use entry::AccessEntry;
pub use log::AccessLog;
