//! Counters and histograms that threads write without sharing a cache line.
//!
//! The Prometheus crates keep one atomic or lock for each series, which every request would write.

mod frequent;

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

pub use frequent::Frequent;

use crate::algorithm::Micros;

/// Threads beyond this many share a stripe.
const STRIPES: usize = 16;

/// A copy of `T` for each thread.
#[derive(Default)]
pub struct Striped<T>([CachePadded<T>; STRIPES]);

impl<T> Striped<T> {
    pub fn own(&self) -> &T {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static STRIPE: usize = THREADS.fetch_add(1, Relaxed) % STRIPES);
        &self.0[STRIPE.with(|stripe| *stripe)]
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|stripe| &**stripe)
    }
}

/// `N` counters.
pub struct Counters<const N: usize>(Striped<[AtomicU64; N]>);

impl<const N: usize> Default for Counters<N> {
    fn default() -> Self {
        Self(Striped(std::array::from_fn(|_| std::array::from_fn(|_| AtomicU64::new(0)).into())))
    }
}

impl<const N: usize> Counters<N> {
    pub fn add(&self, index: usize, amount: u64) {
        self.0.own()[index].fetch_add(amount, Relaxed);
    }

    pub fn totals(&self) -> [u64; N] {
        std::array::from_fn(|index| self.0.all().map(|stripe| stripe[index].load(Relaxed)).sum())
    }
}

/// Upper bounds of a histogram's buckets.
const BOUNDS: [Micros; 12] =
    [1_000, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000, 10_000_000, 60_000_000];

/// A distribution of durations: a counter for each bound, one for the rest, and the sum.
#[derive(Default)]
pub struct Histogram(Counters<{ BOUNDS.len() + 2 }>);

impl Histogram {
    pub fn observe(&self, span: Micros) {
        self.0.add(BOUNDS.partition_point(|&bound| bound < span), 1);
        self.0.add(BOUNDS.len() + 1, span);
    }

    /// The count up to each bound, ending with `None` for all, and the sum.
    pub fn read(&self) -> (Vec<(Option<Micros>, u64)>, Micros) {
        let [counts @ .., sum] = self.0.totals();
        let up_to = |index: usize| (BOUNDS.get(index).copied(), counts[..=index].iter().sum());
        ((0..counts.len()).map(up_to).collect(), sum)
    }
}
