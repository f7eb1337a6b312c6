//! A time for which an upstream has asked to be sent nothing.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::sync::{Mutex, Notify};

use super::state::LimiterState;
use crate::{
    algorithm::{HOUR, Span, Timestamp},
    request::{Client, Key, Pausing},
    store::{ExpiringSet, Member},
};

const LONGEST: Span = HOUR;

/// One upstream's pauses. The store has them, so they outlive a restart and reach other nodes.
pub struct Pause {
    paused: Arc<ExpiringSet>,
    upstream: Member,
    /// Held by the first request that waits. Tokio's mutex is fair, so they go on in their order.
    front: Mutex<()>,
    /// Wakes that request if the pause is ended early.
    ended: Notify,
    /// When the latest pause that this node has seen ends, in microseconds. The store forgets it then.
    latest_end: AtomicU64,
    state: Arc<LimiterState>,
}

impl Pause {
    pub(super) fn new(paused: Arc<ExpiringSet>, upstream: Key, state: Arc<LimiterState>) -> Self {
        Self {
            paused,
            upstream: Member::Key(upstream),
            front: Mutex::default(),
            ended: Notify::new(),
            latest_end: 0.into(),
            state,
        }
    }

    /// `None` unless the upstream is paused.
    pub fn remaining(&self, now: Timestamp) -> Option<Span> {
        let remaining = self.paused.remaining(self.upstream, now)?;
        self.latest_end.fetch_max((now + remaining).as_micros(), Relaxed);
        Some(remaining)
    }

    /// Makes the pause last at least `span` from now, within a bound. Gives its length if that has started one.
    pub fn extend(&self, span: Span, now: Timestamp) -> Option<Span> {
        let before = self.paused.extend(self.upstream, span.min(LONGEST), now);
        let after = self.remaining(now);
        if before.is_none() { after } else { None }
    }

    /// Ends it now, on every node. True if there was one.
    pub fn end(&self, now: Timestamp) -> bool {
        let was_paused = self.remaining(now).is_some();
        self.paused.set(self.upstream, Span::ZERO, now);
        self.latest_end.fetch_min(now.as_micros(), Relaxed);
        self.ended.notify_one();
        was_paused
    }

    /// Waits for the pause to end, if there is room to hold the request and that keeps `waited` within `max_wait`.
    pub async fn wait(&self, client: Client, max_wait: Span, waited: &mut Span) -> Pausing {
        let clock = self.state.clock;
        let started = clock.now();
        let deadline = started + (max_wait - *waited);
        let end_in_time = || {
            let now = clock.now();
            self.remaining(now).map(|remaining| now + remaining).filter(|&end| end <= deadline)
        };
        if end_in_time().is_some()
            && let Some(_slot) = self.state.hold_limits.try_take(Some(client))
        {
            let wait = async {
                let _front = self.front.lock().await;
                // An answer that was still on its way can make the pause longer.
                while let Some(end) = end_in_time() {
                    tokio::select! {
                        slept = self.state.shutdown.sleep_until(end) => if slept.is_err() { break },
                        () = self.ended.notified() => {}
                    }
                }
            };
            self.state.shutdown.timeout_at(deadline, wait).await;
            *waited = *waited + (clock.now() - started);
        }
        let now = clock.now();
        match self.remaining(now) {
            Some(remaining) => Pausing::TooLong(remaining),
            None => match Timestamp::from_micros_or_none(self.latest_end.load(Relaxed)) {
                Some(end) => Pausing::Ended(now - end),
                None => Pausing::Possible,
            },
        }
    }
}
