//! What an upstream has done: in all, and in the last seconds. It says when an overload starts and ends.

use std::collections::VecDeque;

use http::Uri;
use parking_lot::Mutex;

use super::{costly::Costly, queue::Class};
use crate::{
    algorithm::{SECOND, Span, Timestamp, in_words},
    limiter::Reply,
    metrics::{Counters, Histogram, StatusCounters},
};

/// What "recent" figures cover. An overload is over once there has been no sign of it for as long.
pub const RECENT: Span = Span::from_secs(10);

/// A request that has waited this long for a place is a sign of overload.
const LONG_WAIT: Span = SECOND;

#[derive(Default)]
pub struct UpstreamStats {
    pub responses: StatusCounters,
    pub latency: Histogram,
    pub queue_wait: Histogram,
    /// In the order of [`Class::ALL`], as is `challenged`. A request is counted in only one of them.
    pub shed: Counters<4>,
    pub challenged: Counters<4>,
    pub costly: Costly,
    sent: Counters<1>,
    /// Of those, the ones that have had their response head, or never will.
    ended: Counters<1>,
    errors: Counters<1>,
    history: Mutex<History>,
}

/// Counts a request as in flight until it is dropped.
pub struct InFlight<'a>(&'a UpstreamStats);

/// Sums over some time.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub requests: u64,
    /// The app's 5xx, and requests that it did not answer.
    pub errors: u64,
    pub shed: u64,
    pub challenged: u64,
    answers: u64,
    /// Of those answers.
    time: Span,
}

#[derive(Default)]
struct History {
    /// The totals at each recent tick, the oldest first.
    ticks: VecDeque<(Timestamp, Totals)>,
    /// Those at the tick before the oldest.
    before: Totals,
    overload: Option<Overload>,
}

struct Overload {
    since: Timestamp,
    last_sign: Timestamp,
    totals_before: Totals,
}

impl UpstreamStats {
    pub fn on_send(&self) -> InFlight<'_> {
        self.sent.add(0, 1);
        InFlight(self)
    }

    /// `target` is given if the time is to be put down to its path.
    pub fn on_reply(&self, reply: Reply<'_>, target: Option<&Uri>, took: Span) {
        let is_error = match reply {
            Reply::Answered(status, _) => {
                self.latency.observe(took);
                status.is_server_error()
            }
            Reply::Failed(_) | Reply::Unsent => true,
            Reply::Unanswered => false,
        };
        if is_error {
            self.errors.add(0, 1);
        }
        if let Some(target) = target {
            self.costly.note(target, took);
        }
    }

    pub fn count_turned_away(&self, class: Class, is_challenged: bool) {
        let counters = if is_challenged { &self.challenged } else { &self.shed };
        counters.add(class.index(), 1);
    }

    /// Requests that have been sent, and have no response head yet.
    pub fn in_flight(&self) -> u64 {
        let [ended] = self.ended.totals();
        let [sent] = self.sent.totals();
        sent.saturating_sub(ended)
    }

    pub fn totals(&self) -> Totals {
        let (buckets, time) = self.latency.read();
        let ([requests], [errors]) = (self.ended.totals(), self.errors.totals());
        Totals {
            requests,
            errors,
            shed: self.shed.totals().iter().sum(),
            challenged: self.challenged.totals().iter().sum(),
            answers: buckets.last().map_or(0, |&(_, count)| count),
            time,
        }
    }

    /// The sums over the last [`RECENT`].
    pub fn recent(&self) -> Totals {
        let history = self.history.lock();
        self.totals().since(history.before)
    }

    /// How long the present overload has lasted, if there is one.
    pub fn overloaded_for(&self, now: Timestamp) -> Option<Span> {
        self.history.lock().overload.as_ref().map(|overload| now - overload.since)
    }

    /// It is called every second, with how long the longest-waiting request has waited.
    pub fn on_tick(&self, route: &str, longest_wait: Span, now: Timestamp) {
        self.costly.on_tick(now);
        let mut history = self.history.lock();
        let totals = self.totals();
        let at_last_tick = history.ticks.back().map_or(history.before, |&(_, totals)| totals);
        history.ticks.push_back((now, totals));
        while let Some((_, old)) = history.ticks.pop_front_if(|(time, _)| *time + RECENT <= now) {
            history.before = old;
        }

        let new = totals.since(at_last_tick);
        let shows_sign = new.shed + new.challenged > 0 || longest_wait >= LONG_WAIT;
        match &mut history.overload {
            None if shows_sign => {
                tracing::warn!(%route, "overload started: requests wait over a second for the app, or are turned away. `penstock status` has more");
                history.overload = Some(Overload { since: now, last_sign: now, totals_before: at_last_tick });
            }
            Some(overload) if shows_sign => overload.last_sign = now,
            Some(overload) if now >= overload.last_sign + RECENT => {
                let Totals { shed, challenged, .. } = totals.since(overload.totals_before);
                let lasted = in_words((overload.last_sign - overload.since).div_ceil(SECOND).max(1) * SECOND);
                tracing::warn!(%route, shed, challenged, "overload ended after {lasted}");
                history.overload = None;
            }
            _ => {}
        }
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.ended.add(0, 1);
    }
}

impl Totals {
    pub fn mean_latency(&self) -> Option<Span> {
        self.time.as_micros().checked_div(self.answers).map(Span::from_micros)
    }

    fn since(self, earlier: Self) -> Self {
        Self {
            requests: self.requests - earlier.requests,
            errors: self.errors - earlier.errors,
            shed: self.shed - earlier.shed,
            challenged: self.challenged - earlier.challenged,
            answers: self.answers - earlier.answers,
            time: self.time - earlier.time,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::HOUR;

    #[test]
    fn an_overload_lasts_from_its_first_sign_until_ten_seconds_after_its_last() {
        let stats = UpstreamStats::default();
        let mut overloaded = Vec::new();
        let mut recently_shed = Vec::new();
        for second in 0..40 {
            let now = Timestamp::after_epoch(HOUR + second * SECOND);
            if second == 5 {
                stats.count_turned_away(Class::Stranger, false);
            }
            stats.on_tick("test", if second == 12 { SECOND } else { Span::from_millis(999) }, now);
            if stats.overloaded_for(now).is_some() {
                overloaded.push(second);
            }
            if stats.recent().shed > 0 {
                recently_shed.push(second);
            }
        }
        assert_eq!(overloaded, Vec::from_iter(5..22));
        assert_eq!(recently_shed, Vec::from_iter(5..15));
    }
}
