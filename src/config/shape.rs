//! From a rate and a rule's settings to a meter, for the rule and for each of its tiers.

use super::{
    budget::{Algorithm, Allowance},
    node::{Node, Section},
};
use crate::algorithm::{Bucket, DAY, Meter, Rate, Span, Window};

/// How long a request waits, by default, for unanswered requests to settle.
const SETTLING_WAIT: Span = Span::from_secs(10);

/// The most that a leaky bucket holds a request by default: clients give up soon after.
const LEAKY_WAIT: Span = Span::from_secs(30);

/// The highest burst, quantum or cost.
pub(super) const MAX_NUMBER: u64 = i64::MAX as u64;

/// What a rule and its tiers have in common.
pub(super) struct Shape {
    pub algorithm: Algorithm,
    pub quantum: u64,
    pub max_wait: Option<Span>,
    pub queue: Option<u64>,
    pub settles: bool,
    pub highest_cost: u64,
}

impl Shape {
    /// The numbers for `rate` and the `burst` in `table`. Mistakes are put down to `limit`.
    pub fn allowance(&self, table: &Section<'_>, limit: Node<'_>, rate: Rate) -> Option<Allowance> {
        if self.algorithm != Algorithm::TokenBucket {
            table.forbid(
                &["burst", "quantum"],
                &format!("it is a token bucket's setting, and this is a {}", self.algorithm.name()),
            );
        }
        let burst = table.read("burst", |node| node.integer(1..=MAX_NUMBER)).unwrap_or(rate.count);
        let at = table.get("burst").unwrap_or(limit);
        let meter = match self.algorithm {
            Algorithm::TokenBucket => {
                at.require(
                    self.quantum <= burst,
                    format!("a quantum of {} can never fit in a burst of {burst}", self.quantum),
                )?;
                Meter::Bucket(at.check(Bucket::new(rate, burst, self.quantum))?)
            }
            Algorithm::LeakyBucket => Meter::Bucket(at.check(Bucket::new(rate, 1, 1))?),
            Algorithm::FixedWindow => Meter::Bucket(Bucket::fixed_window(rate)),
            Algorithm::SlidingWindow => Meter::Window(Window { count: rate.count, period: rate.period }),
        };
        let (cost, size) = (self.highest_cost, meter.size());
        at.require(cost <= size, format!("a cost of {cost} can never fit: at most {size} can be spent at once"))?;
        let intervals = |queue| {
            let micros = (u128::from(queue) * u128::from(rate.period.as_micros())).div_ceil(rate.count.into());
            Span::from_micros(micros.try_into().unwrap_or(u64::MAX))
        };
        let max_wait = self.max_wait.or(self.queue.map(intervals)).unwrap_or(match self.algorithm {
            _ if self.settles => SETTLING_WAIT,
            Algorithm::LeakyBucket => rate.period.min(LEAKY_WAIT),
            _ => Span::ZERO,
        });
        limit.require(max_wait <= DAY, "a request cannot be held for more than a day: lower `max_wait` or `queue`")?;
        // A queue of N holds N, though the bucket has rounded each interval up.
        let rounding = Span::from_micros(self.queue.unwrap_or(0).div_ceil(1000));
        Some(Allowance { rate, meter, max_wait: max_wait + rounding })
    }
}
