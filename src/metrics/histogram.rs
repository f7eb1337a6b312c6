//! A distribution of durations.

use super::counter::Counters;
use crate::algorithm::Span;

/// Upper bounds of the buckets, in milliseconds.
const BOUNDS: [u64; 12] = [1, 5, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 10_000, 60_000];

/// Where the sum is kept, after a counter for each bound and one for the rest.
const SUM: usize = BOUNDS.len() + 1;

#[derive(Default)]
pub struct Histogram(Counters<{ SUM + 1 }>);

impl Histogram {
    pub fn observe(&self, span: Span) {
        self.0.add(BOUNDS.partition_point(|&bound| Span::from_millis(bound) < span), 1);
        self.0.add(SUM, span.as_micros());
    }

    /// The count up to each bound, ending with `None` for all, and the sum.
    pub fn read(&self) -> (Vec<(Option<Span>, u64)>, Span) {
        let [counts @ .., sum] = self.0.totals();
        let up_to = |index: usize| (BOUNDS.get(index).copied().map(Span::from_millis), counts[..=index].iter().sum());
        ((0..counts.len()).map(up_to).collect(), Span::from_micros(sum))
    }
}
