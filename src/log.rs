//! The program's log, and what it shares with the access log.

#[cfg(feature = "proxy")]
mod json_line;
#[cfg(feature = "proxy")]
mod program;
#[cfg(feature = "proxy")]
mod sink;
mod throttle;

pub use throttle::Throttle;

#[cfg(feature = "proxy")]
pub use self::{
    json_line::{CLIENT_LEFT, JsonLine, LoggedClaim},
    program::{configure, flush},
    sink::{DROPPED, Sink},
};
