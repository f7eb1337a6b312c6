//! Responses, by the class of their status.

use http::StatusCode;

use super::counter::Counters;

#[derive(Default)]
pub struct StatusCounters(Counters<5>);

impl StatusCounters {
    /// A status above 599 counts as 5xx.
    pub fn count(&self, status: StatusCode) {
        let class = usize::from(status.as_u16() / 100).clamp(1, 5);
        self.0.add(class - 1, 1);
    }

    /// Each class's first digit, and its count.
    pub fn totals(&self) -> impl Iterator<Item = (u8, u64)> + use<> {
        (1..).zip(self.0.totals())
    }
}
