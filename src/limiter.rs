//! From a request's facts to a ticket or a rejection.
//!
//! [`Limiter::admit`] is the way in. It makes an [`admission::Admission`], which has a [`Claim`] for
//! each rule that applies and decides them together at a given time, and then does any waiting on
//! the real clock. A request that passes has a [`Ticket`], which holds its permits until the
//! exchange ends. One that does not has a [`rejection::Rejection`], which renders the response.
//!
//! `replay` has a clock of its own, so it takes the same steps through [`Limiter::admission`].

mod admission;
mod admit;
mod answer;
mod app_work;
mod bandwidth;
mod bans;
mod challenge;
mod claim;
mod client_counts;
mod cost;
mod decision;
mod hold_limits;
mod in_flight;
mod maintenance;
mod operator;
mod outcome;
mod pause;
mod permit;
mod quota;
mod regulars;
mod rejection;
mod reply;
mod response;
mod rule;
mod ruleset;
mod shutdown;
mod state;
mod stats;
#[cfg(test)]
mod tests;
mod ticket;

pub use admission::{Attempt, Stage, Verdict, Waiter};
pub use app_work::AppWork;
pub use bandwidth::{BandwidthTable, Direction, Pacer, Transfer};
pub use challenge::{ActiveChallenge, FORM_PATH, MAX_FORM, NoPass, PASSES, PageRequest, Submission};
pub use claim::{Claim, Claims, NoClaim};
pub use client_counts::{ClientCountGuard, ClientCounts};
#[cfg(any(test, fuzzing))]
pub use cost::{CostReader, FieldTree};
pub use decision::{Decision, RuleDecision};
pub use in_flight::WaitQueue;
pub use maintenance::Maintenance;
pub use outcome::Outcome;
pub use pause::Pause;
pub use regulars::Regulars;
pub use rejection::{BAN, PAUSE};
pub use reply::Reply;
pub use response::go_duration;
pub use rule::ActiveRule;
pub use ruleset::{Limiter, max_clients};
pub use ticket::Ticket;
