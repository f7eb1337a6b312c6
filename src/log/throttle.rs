//! A bound on how often one kind of line is logged.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::algorithm::{SECOND, Timestamp};

/// Allows at most `N` lines a second.
#[derive(Default)]
pub struct Throttle<const N: u64> {
    /// The second times `N`, plus the lines so far in it.
    used: AtomicU64,
}

impl<const N: u64> Throttle<N> {
    pub fn allows(&self, now: Timestamp) -> bool {
        let first = now.since_epoch() / SECOND * N;
        self.used.fetch_update(Relaxed, Relaxed, |used| (used < first + N).then(|| used.max(first) + 1)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_throttle_allows_so_many_each_second() {
        let throttle = Throttle::<3>::default();
        for second in [1, 2, 9] {
            assert_eq!((0..10).filter(|_| throttle.allows(Timestamp::after_epoch(second * SECOND))).count(), 3);
        }
    }
}
