//! The one timer that bounds all that a client's connection waits for.
//!
//! It checks the connection's phase a few times a second, so a timeout is late by at most two checks.
//! From the phase and how long it has lasted follows the standing, by which room is made.

use std::{future::poll_fn, rc::Rc, sync::Arc, task::Poll, time::Duration};

use tokio::{
    task::coop::unconstrained,
    time::{Instant, sleep_until},
};

use super::{
    limits::ConnectionLimits,
    state::{ConnectionState, Phase},
};
use crate::{
    config::Timeouts,
    proxy::capacity::{Registration, Standing},
};

/// The longest time between checks. Short timeouts have more of them.
pub const CHECK_EVERY: Duration = Duration::from_millis(400);

/// A transfer counts as stalled as soon as a check finds no progress. But a slow client that is seen
/// to go on is given this long, since the kernel's buffers let it move only in steps.
pub const SLOW_STEP: Duration = Duration::from_secs(10);

/// Why a connection needs attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Alarm {
    /// It has been idle for a moment, and could do without its buffers. Raised once for each pause.
    Idle,
    /// Penstock is shutting down. Raised once.
    Draining,
    HeadTimeout,
    StallTimeout,
    /// It waits for a request, and has been idle too long or Penstock is shutting down.
    Unwanted,
    /// Its room is needed, at once.
    Evicted,
}

pub struct ConnectionTimer<'a> {
    state: Rc<ConnectionState>,
    registration: &'a Registration,
    limits: Arc<ConnectionLimits>,
    timeouts: Timeouts,
    /// The phase at the last check, and since when it has been seen.
    phase: Phase,
    since: Instant,
    next_check: Instant,
    standing: Standing,
    /// It has made progress from one wait for its client to the next.
    is_slow: bool,
    has_raised_draining: bool,
}

enum WokenBy {
    Time,
    /// For having this standing.
    Eviction(Standing),
}

impl<'a> ConnectionTimer<'a> {
    pub fn new(
        state: Rc<ConnectionState>,
        registration: &'a Registration,
        limits: Arc<ConnectionLimits>,
        timeouts: Timeouts,
    ) -> Self {
        let now = Instant::now();
        Self {
            phase: state.phase(),
            state,
            registration,
            limits,
            timeouts,
            since: now,
            next_check: now + interval(&timeouts),
            standing: Standing::Active,
            is_slow: false,
            has_raised_draining: false,
        }
    }

    pub fn on_trusted_proxy(&mut self) {
        self.timeouts.idle = self.timeouts.proxy_idle;
    }

    pub fn stall_timeout(&self) -> Duration {
        self.timeouts.stall
    }

    /// Since when the connection has been in the phase that the last check found.
    pub fn since(&self) -> Instant {
        self.since
    }

    /// Whether the last check found a request under way.
    pub fn was_responding(&self) -> bool {
        !self.awaits_request()
    }

    /// Waits for the next alarm. It may be dropped and called again.
    pub async fn alarm(&mut self) -> Alarm {
        loop {
            // A client that never stops sending uses up each of the task's turns, and would never be timed out.
            let woken_by = unconstrained(self.sleep_until(self.next_check)).await;
            if let Some(alarm) = self.check(woken_by) {
                return alarm;
            }
        }
    }

    /// Waits for an alarm that ends the connection.
    pub async fn expired(&mut self) {
        while let Alarm::Idle | Alarm::Draining = self.alarm().await {}
    }

    /// After [`Alarm::Idle`], waits until the connection is unwanted, with no checks meanwhile.
    pub async fn idle_expired(&mut self) {
        self.sleep_until(self.since + self.timeouts.idle).await;
    }

    /// As [`Self::expired`] for a WebSocket, which has no checks unless its client is not reading.
    /// It must be polled after the relay, which is what changes the phase.
    pub async fn tunnel_expired(&mut self) {
        loop {
            self.enter(self.state.phase(), Instant::now());
            let stalled = poll_fn(|_| if self.state.is_write_blocked() { Poll::Ready(()) } else { Poll::Pending });
            let woken_by = tokio::select! {
                biased;
                standing = self.registration.evicted() => WokenBy::Eviction(standing),
                () = stalled => self.sleep_until(Instant::now() + interval(&self.timeouts)).await,
            };
            if let Some(Alarm::StallTimeout | Alarm::Evicted) = self.check(woken_by) {
                return;
            }
        }
    }

    /// After [`Alarm::Unwanted`], waits until `deadline`. True if a request has come by then, and
    /// the connection has not been evicted.
    pub async fn in_use_by(&mut self, deadline: Instant) -> bool {
        tokio::select! {
            biased;
            _ = self.registration.evicted() => false,
            () = sleep_until(deadline) => self.enter(self.state.phase(), Instant::now()),
        }
    }

    /// Makes the connection the first to go when room is needed, and waits for that.
    pub async fn evicted_while_ending(&mut self) {
        self.set_standing(Standing::Ending, Instant::now());
        self.registration.evicted().await;
    }

    /// It wakes early if a shutdown finds the connection waiting for a request.
    async fn sleep_until(&self, until: Instant) -> WokenBy {
        // A shutdown wakes the task, so there is no waker to leave here.
        let drained = poll_fn(|_| if self.is_drained() { Poll::Ready(()) } else { Poll::Pending });
        tokio::select! {
            biased;
            standing = self.registration.evicted() => WokenBy::Eviction(standing),
            () = drained => WokenBy::Time,
            () = sleep_until(until) => WokenBy::Time,
        }
    }

    fn is_drained(&self) -> bool {
        self.standing != Standing::Active && self.awaits_request() && self.limits.is_draining()
    }

    fn awaits_request(&self) -> bool {
        matches!(self.phase, Phase::Head { .. } | Phase::Idle { .. })
    }

    /// Whether a request or more of a transfer has come, in a turn that could not read it. More of a
    /// head is no progress.
    fn has_awaited_input(&self) -> bool {
        self.state.has_input_waiting() && matches!(self.phase, Phase::Idle { .. } | Phase::Transferring { .. })
    }

    fn check(&mut self, woken_by: WokenBy) -> Option<Alarm> {
        let now = Instant::now();
        let interval = interval(&self.timeouts);
        self.next_check = self.limits.clock.round_down(now + interval, interval / 16);
        let has_changed = self.enter(self.state.phase(), now);
        match woken_by {
            // A connection that has come back to life is spared, even if it was just picked.
            WokenBy::Eviction(Standing::Idle | Standing::Stalled) if has_changed => self.registration.spare(),
            WokenBy::Eviction(Standing::Idle | Standing::Stalled) if self.has_awaited_input() => {
                self.registration.spare();
                self.set_standing(Standing::Active, now);
                return None;
            }
            WokenBy::Eviction(_) => return Some(Alarm::Evicted),
            WokenBy::Time => {}
        }

        let lasted = now - self.since;
        match self.phase {
            Phase::Head { .. } if lasted >= self.timeouts.header => return Some(Alarm::HeadTimeout),
            Phase::Stalled { .. } if lasted >= self.timeouts.stall => return Some(Alarm::StallTimeout),
            Phase::Idle { .. } if lasted >= self.timeouts.idle => return Some(Alarm::Unwanted),
            _ if self.is_drained() => return Some(Alarm::Unwanted),
            _ => {}
        }
        if !self.has_raised_draining && self.limits.is_draining() {
            self.has_raised_draining = true;
            return Some(Alarm::Draining);
        }
        if self.standing != Standing::Active || lasted.is_zero() {
            return None;
        }
        match self.phase {
            Phase::Busy => {}
            Phase::Transferring { .. } | Phase::Stalled { .. } if self.is_slow && lasted < SLOW_STEP => {}
            Phase::Head { .. } | Phase::Transferring { .. } | Phase::Stalled { .. } => {
                self.set_standing(Standing::Stalled, self.since);
            }
            Phase::Idle { .. } => {
                self.set_standing(Standing::Idle, self.since);
                return Some(Alarm::Idle);
            }
        }
        None
    }

    /// Notes the phase. True if it is a new one.
    fn enter(&mut self, phase: Phase, now: Instant) -> bool {
        if phase == self.phase {
            return false;
        }
        let is_transfer = |phase| matches!(phase, Phase::Transferring { .. } | Phase::Stalled { .. });
        self.is_slow = is_transfer(self.phase) && is_transfer(phase);
        self.phase = phase;
        self.since = now;
        if self.standing != Standing::Active {
            self.set_standing(Standing::Active, now);
        }
        true
    }

    /// An idle connection that has input is in use again, though no check has seen that yet.
    pub fn on_input(&mut self) {
        self.registration.spare();
        self.enter(Phase::Busy, Instant::now());
        self.next_check = self.since + interval(&self.timeouts);
    }

    fn set_standing(&mut self, standing: Standing, since: Instant) {
        self.standing = standing;
        self.registration.set_standing(standing, since);
    }
}

fn interval(timeouts: &Timeouts) -> Duration {
    let shortest = timeouts.header.min(timeouts.idle).min(timeouts.stall);
    CHECK_EVERY.min(shortest / 4)
}
