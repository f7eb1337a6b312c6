//! The times of the answers that an app gave within some seconds.
//!
//! They are kept and compared by the kind of request, so that a change in the mix of quick and slow
//! ones is not taken for waiting.

use crate::algorithm::{SECOND, Span};

/// Kinds whose hashes agree modulo this are taken together.
const KINDS: usize = 64;

/// The part of the time in flight that answered requests must make up.
const LEAST_ANSWERED: f64 = 0.7;

#[derive(Clone)]
pub struct Sample {
    pub length: Span,
    kinds: [Times; KINDS],
}

/// In seconds.
#[derive(Clone, Copy, Default)]
struct Times {
    count: f64,
    sum: f64,
    sum_of_squares: f64,
}

impl Default for Sample {
    fn default() -> Self {
        Self { length: Span::ZERO, kinds: [Times::default(); KINDS] }
    }
}

impl Sample {
    pub fn add(&mut self, kind: u64, took: Span) {
        let seconds = took.as_secs_f64();
        let times = &mut self.kinds[kind as usize % KINDS];
        *times = times.plus(&Times { count: 1.0, sum: seconds, sum_of_squares: seconds * seconds });
    }

    fn total(&self) -> Times {
        self.kinds.iter().fold(Times::default(), Times::plus)
    }

    pub fn answers(&self) -> usize {
        self.total().count as usize
    }

    /// The mean number of requests in flight, by Little's law.
    pub fn in_use(&self) -> f64 {
        self.total().sum / self.length.as_secs_f64()
    }

    /// The mean time, with each answer weighted by its own: that of the requests that hold the places.
    pub fn slow_time(&self) -> Span {
        let total = self.total();
        if total.sum > 0.0 { SECOND.mul_f64(total.sum_of_squares / total.sum) } else { Span::ZERO }
    }

    /// Whether it has enough answers, and is not made of only the quick ones among `in_flight` requests.
    /// `precision` is the standard error that its total time may have, as a part of that.
    pub fn is_representative(&self, in_flight: usize, precision: f64) -> bool {
        let variance: f64 = self.kinds.iter().filter(|times| times.count > 0.0).map(Times::variance_of_sum).sum();
        variance <= (precision * self.total().sum).powi(2)
            && self.in_use() >= LEAST_ANSWERED * in_flight as f64
            && self.length >= self.slow_time()
    }

    /// How many times as long its answers took as they would have in `baseline`. `None` if that lacks nearly all.
    pub fn slowdown_from(&self, baseline: &Self) -> Option<f64> {
        let pairs = || self.kinds.iter().zip(&baseline.kinds);
        let mut known = Times::default();
        let mut usual = 0.0;
        for (times, before) in pairs().filter(|(_, before)| before.count > 0.0) {
            known = known.plus(times);
            usual += times.count * before.sum / before.count;
        }
        let total = self.total();
        if known.count < total.count / 10.0 || usual == 0.0 || known.sum == 0.0 {
            return None;
        }
        // A kind that the baseline lacks has waited as long as the others, or in the same proportion if that is less.
        let wait = (known.sum - usual) / known.count;
        let part = usual / known.sum;
        for (times, _) in pairs().filter(|(_, before)| before.count == 0.0) {
            usual += (times.sum - times.count * wait).max(times.sum * part);
        }
        Some(total.sum / usual)
    }
}

impl Times {
    fn plus(self, other: &Self) -> Self {
        Self {
            count: self.count + other.count,
            sum: self.sum + other.sum,
            sum_of_squares: self.sum_of_squares + other.sum_of_squares,
        }
    }

    /// A few times show little of their spread, so one more is assumed that is a whole mean away from the mean.
    fn variance_of_sum(&self) -> f64 {
        let mean = self.sum / self.count;
        self.sum_of_squares - self.count * mean * mean + mean * mean
    }
}
