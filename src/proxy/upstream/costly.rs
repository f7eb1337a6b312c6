//! The paths and query parameters that have taken most of an app's time lately, in bounded memory.

use std::{cmp::Reverse, collections::HashMap, mem};

use http::Uri;
use parking_lot::Mutex;

use super::shape;
use crate::{
    algorithm::{Span, Timestamp},
    metrics::{Counters, Frequent},
};

/// As in a sampling profiler, the request that is at work is noted once for every so much of the app's time.
const SAMPLE_EVERY: Span = Span::from_millis(10);

/// Samples are kept for this period and the one before.
const PERIOD: Span = Span::from_secs(30);

const TRACKED: usize = 64;
const LISTED: usize = 5;

#[derive(Default)]
pub struct Costly {
    /// The app's time in microseconds, for each thread.
    time: Counters<1>,
    periods: Mutex<Periods>,
}

#[derive(Default)]
struct Periods {
    current: Samples,
    previous: Samples,
    current_since: Option<Timestamp>,
}

#[derive(Default)]
struct Samples {
    total: u64,
    paths: Frequent<String, u64, TRACKED>,
    parameters: Frequent<String, u64, TRACKED>,
}

/// Names, each with its share of the app's time from 0 to 1, the largest first.
pub struct Shares {
    pub paths: Vec<(String, f64)>,
    pub parameters: Vec<(String, f64)>,
}

impl Costly {
    pub fn note(&self, target: &Uri, took: Span) {
        let before = Span::from_micros(self.time.add(0, took.as_micros()));
        let samples = (before % SAMPLE_EVERY + took) / SAMPLE_EVERY;
        if samples == 0 {
            return;
        }
        let path = shape::path(target);
        let parameters = shape::parameters(target);
        let current = &mut self.periods.lock().current;
        current.total += samples;
        add(&mut current.paths, path, samples);
        for name in parameters {
            add(&mut current.parameters, name.into(), samples);
        }
    }

    pub fn on_tick(&self, now: Timestamp) {
        let mut periods = self.periods.lock();
        if now >= *periods.current_since.get_or_insert(now) + PERIOD {
            periods.previous = mem::take(&mut periods.current);
            periods.current_since = Some(now);
        }
    }

    pub fn shares(&self) -> Shares {
        let Periods { current, previous, .. } = &*self.periods.lock();
        let total = current.total + previous.total;
        Shares {
            paths: largest([&current.paths, &previous.paths], total),
            parameters: largest([&current.parameters, &previous.parameters], total),
        }
    }
}

fn add(list: &mut Frequent<String, u64, TRACKED>, name: String, samples: u64) {
    if let Some(count) = list.note_many(name, samples, || 0) {
        *count += samples;
    }
}

fn largest(lists: [&Frequent<String, u64, TRACKED>; 2], total: u64) -> Vec<(String, f64)> {
    let mut sums = HashMap::<&String, u64>::new();
    for (name, count) in lists.into_iter().flat_map(Frequent::iter) {
        *sums.entry(name).or_default() += count;
    }
    let mut sorted = Vec::from_iter(sums);
    sorted.retain(|&(_, count)| 100 * count >= total);
    sorted.sort_by_key(|&(name, count)| (Reverse(count), name));
    sorted.into_iter().take(LISTED).map(|(name, count)| (name.clone(), count as f64 / total as f64)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::{HOUR, MILLISECOND};

    #[test]
    fn the_costly_are_found_by_time_among_any_number_of_others_and_then_forgotten() {
        let costly = Costly::default();
        let start = Timestamp::after_epoch(HOUR);
        costly.on_tick(start);
        let mut random = fastrand::Rng::with_seed(1);
        for number in 0..2000 {
            costly.note(&format!("/?s={number}").parse().unwrap(), 220 * MILLISECOND);
            for _ in 0..20 {
                costly.note(&Uri::from_static("/style.css?ver=1"), MILLISECOND);
            }
            let word: String = (0..8).map(|_| random.lowercase()).collect();
            costly.note(&format!("/{word}?{word}=1").parse().unwrap(), 60 * MILLISECOND);
        }
        let in_percent = |shares: Vec<(String, f64)>| -> Vec<_> {
            shares.into_iter().map(|(name, share)| format!("{name} {:.0}", 100.0 * share)).collect()
        };
        assert_eq!(in_percent(costly.shares().paths), ["/ 73", "/style.css 7"]);
        assert_eq!(in_percent(costly.shares().parameters), ["s 73", "ver 7"]);
        costly.on_tick(start + PERIOD);
        assert_eq!(costly.shares().paths.len(), 2);
        costly.on_tick(start + 2 * PERIOD);
        assert_eq!(costly.shares().paths, []);
    }
}
