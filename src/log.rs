//! The program's log, and what it shares with the access log.

mod json_line;
mod program;
mod sink;
mod throttle;

pub use throttle::Throttle;

pub use self::{
    json_line::{CLIENT_LEFT, JsonLine, LoggedClaim},
    program::{configure, flush},
    sink::{DROPPED, Sink},
};
