//! Counters with a copy for each thread.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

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
