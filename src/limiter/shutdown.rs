//! Waiting that a shutdown cuts short.

use tokio::{sync::watch, time::sleep_until};

use crate::{algorithm::Timestamp, store::Clock};

pub struct Shutdown {
    clock: Clock,
    /// Set at shutdown, to the last moment at which a waiting request can still be sent.
    cutoff: watch::Sender<Option<Timestamp>>,
}

/// What is waited for would come after the shutdown's cutoff.
pub struct TooLate {
    cutoff: Timestamp,
}

impl Shutdown {
    pub fn new(clock: Clock) -> Self {
        Self { clock, cutoff: watch::Sender::new(None) }
    }

    pub fn begin(&self, cutoff: Timestamp) {
        self.cutoff.send_replace(Some(cutoff));
    }

    pub fn is_past_cutoff(&self, now: Timestamp) -> bool {
        self.cutoff.borrow().is_some_and(|cutoff| cutoff <= now)
    }

    /// Sleeps until `time`. It fails as soon as a shutdown means that this would be too late.
    pub async fn sleep_until(&self, time: Timestamp) -> Result<(), TooLate> {
        tokio::select! {
            () = sleep_until(self.clock.instant(time)) => Ok(()),
            cutoff = self.cutoff_before(time) => Err(TooLate { cutoff }),
        }
    }

    /// The result of `work`, unless `deadline` or a shutdown's cutoff comes first.
    pub async fn timeout_at<T>(&self, deadline: Timestamp, work: impl Future<Output = T>) -> Option<T> {
        let give_up = async {
            if let Err(TooLate { cutoff }) = self.sleep_until(deadline).await {
                sleep_until(self.clock.instant(cutoff)).await;
            }
        };
        tokio::select! {
            biased;
            result = work => Some(result),
            () = give_up => None,
        }
    }

    /// Waits until there is a cutoff that is before `time`.
    async fn cutoff_before(&self, time: Timestamp) -> Timestamp {
        let mut changes = self.cutoff.subscribe();
        loop {
            if let Some(cutoff) = *changes.borrow_and_update()
                && cutoff < time
            {
                return cutoff;
            }
            // This fails only without a sender, and `self` has one.
            let _ = changes.changed().await;
        }
    }
}
