//! The one timer that bounds all that a client's connection waits for.
//!
//! It checks the connection's phase a few times a second, so a timeout is late by at most two checks.

use std::{future::pending, rc::Rc, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{
    limits::{ConnectionLimits, Evictable},
    state::{ConnectionState, Phase},
};
use crate::config::Timeouts;

/// The longest time between checks. Short timeouts have more of them.
pub const CHECK_EVERY: Duration = Duration::from_millis(400);

/// Why a connection needs attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Alarm {
    /// It has been idle for a moment, and could do without its buffers. Raised once for each pause.
    Idle,
    /// Penstock is shutting down. Raised once.
    Draining,
    HeadTimeout,
    StallTimeout,
    /// It has been idle too long, or another connection needs its room.
    Unwanted,
}

pub struct ConnectionTimer {
    state: Rc<ConnectionState>,
    limits: Arc<ConnectionLimits>,
    timeouts: Timeouts,
    /// The phase at the last check, and since when it has been seen.
    phase: Phase,
    since: Instant,
    next_check: Instant,
    /// Present while the connection may be closed to make room.
    evictable: Option<Evictable>,
    has_raised_draining: bool,
}

#[derive(PartialEq)]
enum WokenBy {
    Time,
    Eviction,
}

impl ConnectionTimer {
    pub fn new(state: Rc<ConnectionState>, limits: Arc<ConnectionLimits>, timeouts: Timeouts) -> Self {
        let now = Instant::now();
        Self {
            phase: state.phase(),
            state,
            limits,
            timeouts,
            since: now,
            next_check: now + interval(&timeouts),
            evictable: None,
            has_raised_draining: false,
        }
    }

    pub fn stall_timeout(&self) -> Duration {
        self.timeouts.stall
    }

    /// Waits for the next alarm. It may be dropped and called again.
    pub async fn alarm(&mut self) -> Alarm {
        loop {
            let woken_by = self.sleep_until(self.next_check).await;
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

    async fn sleep_until(&mut self, until: Instant) -> WokenBy {
        let evicted = async {
            match &mut self.evictable {
                Some(evictable) => evictable.evicted().await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            () = evicted => WokenBy::Eviction,
            () = sleep_until(until) => WokenBy::Time,
        }
    }

    fn check(&mut self, woken_by: WokenBy) -> Option<Alarm> {
        let now = Instant::now();
        self.next_check = now + interval(&self.timeouts);
        let phase = self.state.phase();
        if phase != self.phase {
            // A connection that has come back to life is spared, even if it was just picked.
            self.phase = phase;
            self.since = now;
            self.evictable = None;
        } else if woken_by == WokenBy::Eviction {
            self.evictable = None;
            return Some(Alarm::Unwanted);
        }

        let lasted = now - self.since;
        match phase {
            Phase::Head { .. } if lasted >= self.timeouts.header => return Some(Alarm::HeadTimeout),
            Phase::Stalled { .. } if lasted >= self.timeouts.stall => return Some(Alarm::StallTimeout),
            Phase::Idle { .. } if lasted >= self.timeouts.idle => return Some(Alarm::Unwanted),
            _ => {}
        }
        if !self.has_raised_draining && self.limits.is_draining() {
            self.has_raised_draining = true;
            return Some(Alarm::Draining);
        }
        let awaits_request = matches!(phase, Phase::Head { .. } | Phase::Idle { .. });
        if awaits_request && self.evictable.is_none() && !lasted.is_zero() {
            self.evictable = Some(self.limits.make_evictable(self.since));
            if let Phase::Idle { .. } = phase {
                return Some(Alarm::Idle);
            }
        }
        None
    }
}

fn interval(timeouts: &Timeouts) -> Duration {
    let shortest = timeouts.header.min(timeouts.idle).min(timeouts.stall);
    CHECK_EVERY.min(shortest / 4)
}
