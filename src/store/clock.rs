//! The time that limits run on.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::algorithm::{Span, Timestamp};

/// Unix time at start plus monotonic time since, so that a step of the wall clock changes nothing.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    started: Instant,
    started_at: Timestamp,
}

impl Clock {
    pub fn start() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { started: Instant::now(), started_at: Timestamp::after_epoch(since_epoch.into()) }
    }

    pub fn now(&self) -> Timestamp {
        self.started_at + Span::from(self.started.elapsed())
    }

    /// The instant at which the clock reads `time`.
    pub fn instant(&self, time: Timestamp) -> Instant {
        self.started + Duration::from(time - self.started_at)
    }
}
