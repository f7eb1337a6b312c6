//! Counters with a copy for each thread.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use crossbeam_utils::CachePadded;

/// Threads beyond this many share a stripe.
const STRIPES: usize = 16;

/// A copy of `T` for each thread, made when the thread first uses it.
#[derive(Default)]
pub struct Striped<T>([OnceLock<Box<CachePadded<T>>>; STRIPES]);

impl<T: Default> Striped<T> {
    pub fn own(&self) -> &T {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static STRIPE: usize = THREADS.fetch_add(1, Relaxed) % STRIPES);
        self.0[STRIPE.with(|stripe| *stripe)].get_or_init(Box::default)
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(OnceLock::get).map(|stripe| &***stripe)
    }
}

/// `N` counters.
#[derive(Default)]
pub struct Counters<const N: usize>(Striped<Stripe<N>>);

struct Stripe<const N: usize>([AtomicU64; N]);

impl<const N: usize> Default for Stripe<N> {
    fn default() -> Self {
        Self([const { AtomicU64::new(0) }; N])
    }
}

impl<const N: usize> Counters<N> {
    /// Gives what this thread's part of the counter was before.
    pub fn add(&self, index: usize, amount: u64) -> u64 {
        self.0.own().0[index].fetch_add(amount, Relaxed)
    }

    pub fn totals(&self) -> [u64; N] {
        std::array::from_fn(|index| self.0.all().map(|stripe| stripe.0[index].load(Relaxed)).sum())
    }
}
