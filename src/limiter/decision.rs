//! What was decided about a request, for logs, metrics and reports.

use super::{claim::Claim, outcome::Outcome};
use crate::algorithm::Timestamp;

pub struct Decision<'d, 'a> {
    /// When it was made, which is after any wait for other requests and before any hold.
    pub time: Timestamp,
    pub outcome: Outcome,
    /// The name of the rule that the outcome is down to.
    pub rule: Option<&'a str>,
    /// One for each rule that applies, in the order of the rules.
    pub claims: &'d [Claim<'a>],
}
