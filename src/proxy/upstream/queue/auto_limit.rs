//! `concurrency = "auto"`: finding how many requests the app can work on at once. It has no I/O and no clock.
//!
//! The model is that of TCP BBR (Cardwell and others, 2016). Up to some number of places, the *knee*, answers
//! take their usual time. Beyond it they only wait longer inside the app. So the knee is the work that the
//! app gets done in a second, with each answer counted at its usual time. The limit rests well above that.
//!
//! It is measured in *rounds* of some seconds, and only those count in which requests had to wait.
//!
//! Usual times can only be seen below the knee. A *probe* is a round with half as many places for floods,
//! which measures them afresh. It costs throughput, so there is one only every few minutes, or when the
//! knee seems to have moved: an app that has become slower looks like one that has lost workers.

use std::mem;

use super::{sample::Sample, scheduler::Places};
use crate::algorithm::{SECOND, Span, Timestamp};

const FIRST_LIMIT: usize = 5;
const LEAST_LIMIT: usize = 2;
const HIGHEST_LIMIT: usize = 10_000;

/// The limit is this many times the knee, so that an estimate can be well off and lose no throughput.
const HEADROOM: f64 = 1.7;

/// While answers take less than this many times their usual time, the limit grows by [`GROWTH`].
const NO_WAITING: f64 = 1.15;
const GROWTH: f64 = 2.2;

/// Two figures that differ by less than this factor are taken to be the same.
const NOISE: f64 = 1.35;

const PROBE_EVERY: Span = Span::from_secs(180);

/// A round lasts this long, unless it is in a hurry and its total time is known well enough before.
const ROUND: Span = Span::from_secs(8);
const SHORTEST_ROUND: Span = SECOND;

/// Standard errors of that total, as parts of it.
const PRECISE: f64 = 0.05;
const ROUGH: f64 = 0.12;

/// Work is counted when it is answered. So a round that finds the knee lasts this many slow requests' time.
const SLOW_REQUESTS_IN_ROUND: u64 = 4;

/// The longest wait for the requests from before a change of places.
const LONGEST_SETTLING: Span = Span::from_secs(10);

pub struct AutoLimit {
    limit: usize,
    state: State,
    /// The round whose times are the usual ones. `None` until the first has ended.
    baseline: Option<Sample>,
    round: Round,
    in_flight: usize,
    /// How often the places have changed.
    changes: u64,
}

enum State {
    /// Each round sets the limit.
    Searching,
    Resting(Rest),
    /// `before` is the last round at the limit, which is to be judged by the times that the probe finds.
    Probing {
        places: usize,
        before: Box<Sample>,
    },
}

#[derive(Clone, Copy)]
struct Rest {
    knee: f64,
    next_probe: Timestamp,
    /// The last round found another knee. It may have been chance, or seen only a part of a change.
    is_in_doubt: bool,
}

/// A request that is in flight.
#[derive(Clone, Copy)]
pub struct Tracked {
    started: Timestamp,
    has_waited: bool,
    changes: u64,
}

impl Tracked {
    /// So much of its time was not the app's.
    pub fn leave_out(&mut self, span: Span) {
        self.started += span;
    }
}

struct Round {
    since: Timestamp,
    /// How many more of the requests from before the last change must end before it measures.
    unsettled: usize,
    /// Of the requests in the sample.
    waited: usize,
    sample: Sample,
    checked_at: Timestamp,
}

impl AutoLimit {
    pub fn new(now: Timestamp) -> Self {
        let round = Round::new(0, now);
        Self { limit: FIRST_LIMIT, state: State::Searching, baseline: None, round, in_flight: 0, changes: 0 }
    }

    pub fn places(&self) -> Places {
        match self.state {
            State::Probing { places, .. } => Places { total: self.limit, for_floods: places.min(self.limit) },
            State::Searching | State::Resting(_) => Places::all(self.limit),
        }
    }

    /// A request is sent to the app. `has_waited` is whether it had to wait for its place.
    pub fn on_start(&mut self, has_waited: bool, now: Timestamp) -> Tracked {
        self.in_flight += 1;
        Tracked { started: now, has_waited, changes: self.changes }
    }

    /// `kind` is `None` if the request's time says nothing about the app's work, as when it failed.
    pub fn on_end(&mut self, request: Tracked, kind: Option<u64>, now: Timestamp) {
        self.in_flight -= 1;
        let round = &mut self.round;
        let is_from_before = request.changes != self.changes;
        if round.unsettled > 0 {
            round.unsettled -= usize::from(is_from_before);
            if round.unsettled == 0 {
                *round = Round::new(0, now);
            }
        } else if !is_from_before && let Some(kind) = kind {
            round.sample.add(kind, now - request.started);
            round.waited += usize::from(request.has_waited);
        }
        self.on_tick(now);
    }

    /// It is to be called about every second too, in case no request ends.
    pub fn on_tick(&mut self, now: Timestamp) {
        /// Looking at a round takes a pass over its kinds.
        const CHECK_EVERY: Span = Span::from_millis(100);
        let round = &mut self.round;
        if now < round.checked_at + CHECK_EVERY {
            return;
        }
        round.checked_at = now;
        round.sample.length = now - round.since;
        if round.unsettled > 0 {
            if round.sample.length >= LONGEST_SETTLING {
                *round = Round::new(0, now);
            }
        } else if self.is_round_over() {
            self.end_round(now);
        }
    }

    fn is_round_over(&self) -> bool {
        let sample = &self.round.sample;
        let usual_slow_time = self.baseline.as_ref().map(Sample::slow_time).unwrap_or_default();
        let for_slow_requests = SLOW_REQUESTS_IN_ROUND * usual_slow_time;
        if sample.length >= ROUND.max(for_slow_requests) {
            return true;
        }
        let is_known_to =
            |precision| sample.length >= SHORTEST_ROUND && sample.is_representative(self.in_flight, precision);
        match self.state {
            State::Resting(_) => false,
            State::Probing { .. } => is_known_to(PRECISE),
            // A limit that is too low costs throughput, so growing does not wait for more than it must.
            State::Searching if self.baseline.is_none() || self.shows_no_waiting(sample) => is_known_to(ROUGH),
            State::Searching => is_known_to(PRECISE) && sample.length >= for_slow_requests,
        }
    }

    fn shows_no_waiting(&self, sample: &Sample) -> bool {
        self.slowdown(sample).is_some_and(|slowdown| slowdown < NO_WAITING)
    }

    fn end_round(&mut self, now: Timestamp) {
        let places_before = self.places();
        let Round { sample, waited, .. } = mem::replace(&mut self.round, Round::new(0, now));
        // Where few waited, it was not the places that set the pace.
        let was_limited = waited > 0 && 2 * waited >= sample.answers();
        match mem::replace(&mut self.state, State::Searching) {
            State::Resting(rest) if !was_limited => self.state = State::Resting(rest),
            _ if !was_limited => {}
            State::Probing { before, .. } => {
                self.baseline = Some(sample);
                self.judge(*before, now);
            }
            State::Searching if self.baseline.is_none() || self.shows_no_waiting(&sample) => {
                self.baseline.get_or_insert(sample);
                self.set_limit(GROWTH * self.limit as f64);
            }
            State::Resting(rest) => self.rest(sample, rest, now),
            State::Searching if self.slowdown(&sample).is_none() => self.probe(sample.in_use(), sample),
            State::Searching => self.judge(sample, now),
        }
        if self.places() != places_before {
            self.changes += 1;
            // A few that take very long are not waited for.
            self.round = Round::new(self.in_flight - self.in_flight / 10, now);
        }
    }

    /// Sets the limit by a round that was made with it, if that was above the knee.
    fn judge(&mut self, sample: Sample, now: Timestamp) {
        let (Some(slowdown), Some(baseline)) = (self.slowdown(&sample), &self.baseline) else { return };
        let limit_before = self.limit as f64;
        if slowdown < NO_WAITING {
            return;
        }
        let knee = sample.in_use() / slowdown;
        // Unless more places did more than the baseline's, that may have been above the knee itself.
        let is_baseline_sound = knee > NOISE * baseline.in_use() || baseline.in_use().round() <= 1.0;
        self.set_limit(HEADROOM * knee);
        if !is_baseline_sound {
            self.probe(knee, sample);
        } else if is_same(self.limit as f64, limit_before) {
            self.state = State::Resting(Rest { knee, next_probe: now + PROBE_EVERY, is_in_doubt: false });
        }
    }

    fn rest(&mut self, sample: Sample, rest: Rest, now: Timestamp) {
        let found = self.slowdown(&sample).map(|slowdown| sample.in_use() / slowdown);
        let has_moved = found.is_none_or(|found| !is_same(found, rest.knee));
        let needs_probe = if has_moved { rest.is_in_doubt || found.is_none() } else { now >= rest.next_probe };
        if !needs_probe {
            self.state = State::Resting(Rest { is_in_doubt: has_moved, ..rest });
        } else if self.shows_no_waiting(&sample) {
            self.set_limit(GROWTH * self.limit as f64);
        } else {
            let knee = found.unwrap_or(rest.knee).min(rest.knee);
            self.set_limit(HEADROOM * knee);
            self.probe(knee, sample);
        }
    }

    fn probe(&mut self, knee: f64, before: Sample) {
        self.state = State::Probing { places: ((knee / 2.0).round() as usize).max(1), before: before.into() };
    }

    fn set_limit(&mut self, limit: f64) {
        self.limit = (limit.round() as usize).clamp(LEAST_LIMIT, HIGHEST_LIMIT);
    }

    /// How many times their usual time a round's answers took. `None` if the baseline is out of date:
    /// it has other kinds of request, or times that are far longer.
    fn slowdown(&self, sample: &Sample) -> Option<f64> {
        sample.slowdown_from(self.baseline.as_ref()?).filter(|slowdown| slowdown * NOISE > 1.0)
    }
}

fn is_same(one: f64, other: f64) -> bool {
    one < NOISE * other && other < NOISE * one
}

impl Round {
    fn new(unsettled: usize, now: Timestamp) -> Self {
        Self { since: now, unsettled, waited: 0, sample: Sample::default(), checked_at: now }
    }
}
