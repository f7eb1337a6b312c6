//! The time that limits run on.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::algorithm::Micros;

/// Unix time at start plus monotonic time since, so that a step of the wall clock changes nothing.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    started: Instant,
    unix_at_start: Micros,
}

impl Clock {
    pub fn start() -> Self {
        let unix_at_start = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as Micros;
        Self { started: Instant::now(), unix_at_start }
    }

    pub fn now(&self) -> Micros {
        let elapsed = self.started.elapsed();
        self.unix_at_start + elapsed.as_secs() * 1_000_000 + Micros::from(elapsed.subsec_micros())
    }

    /// The instant at which the clock reads `time`.
    pub fn instant(&self, time: Micros) -> Instant {
        self.started + Duration::from_micros(time.saturating_sub(self.unix_at_start))
    }
}
