//! Access logs through the real limiter, on the logs' own clock.

mod combined;
mod inputs;
mod json;
mod logged;
mod needs;
mod reader;
mod run;
mod summary;
mod survey;

pub use inputs::{Inputs, open_log};
#[cfg(any(test, fuzzing))]
pub use reader::LineReader;
pub use run::replay;
pub use summary::Summary;
pub use survey::{Advice, survey};
