//! Redis's clock, as this node estimates it.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::algorithm::{MILLISECOND, Timestamp};

#[derive(Default)]
pub struct RedisClock {
    /// Redis's time less ours, in microseconds.
    offset: AtomicI64,
}

impl RedisClock {
    /// What Redis's clock reads when ours reads `now`.
    pub fn at(&self, now: Timestamp) -> Timestamp {
        Timestamp::from_micros(now.as_micros().saturating_add_signed(self.offset.load(Relaxed)))
    }

    /// Learns that Redis's clock read `redis_time` some time after ours read `sent`.
    ///
    /// That overstates the offset by the trip there, so a copy of a key recovers early, never late.
    /// A small change is not stored, so that threads do not write the offset for every request.
    pub fn observe(&self, redis_time: Timestamp, sent: Timestamp) {
        let offset = redis_time.as_micros() as i64 - sent.as_micros() as i64;
        if offset.abs_diff(self.offset.load(Relaxed)) > MILLISECOND.as_micros() {
            self.offset.store(offset, Relaxed);
        }
    }
}
