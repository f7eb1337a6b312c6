//! What a connection is doing, and the one timer that bounds all of it.
//!
//! Requests only set flags. A [`Watch`] looks at them a few times a second, so a request costs no
//! clock reading and no timer, and a deadline is late by at most two looks.

use std::{cell::Cell, future::pending, rc::Rc, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::census::{Census, Idler};
use crate::config::Timeouts;

const LOOK_EVERY: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Activity {
    /// Requests and bodies that have not ended.
    pub busy: Cell<u32>,
    /// Requests so far.
    pub requests: Cell<u32>,
    /// Writes so far that were more than an acknowledgement.
    pub writes: Cell<u32>,
    /// The last write had to wait.
    pub blocked: Cell<bool>,
    /// TLS holds bytes that it could not write.
    pub unflushed: Cell<bool>,
    /// Set by the response body that was polled last: whether it gave hyper something to send.
    pub handed_over: Cell<Option<bool>>,
    /// The client has been told to go. All that is left is to send what HTTP/2 has buffered.
    pub closing: Cell<bool>,
    /// The client may still be sending the latest request's body.
    pub unread: Cell<bool>,
    /// Bytes have come since the last request ended.
    pub head_begun: Cell<bool>,
    /// On HTTP/2, bytes between requests are not the start of one.
    pub multiplexed: Cell<bool>,
}

/// With a count that changes whenever the connection has made progress.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Head(u32),
    Busy,
    Stalled(u32),
    Idle(u32),
}

impl Activity {
    pub fn note_read(&self) {
        self.head_begun.set(self.busy.get() == 0 && !self.multiplexed.get());
    }

    fn phase(&self) -> Phase {
        match self.requests.get() {
            _ if self.blocked.get() || self.unflushed.get() => Phase::Stalled(self.writes.get()),
            _ if self.busy.get() > 0 => Phase::Busy,
            _ if self.closing.get() => Phase::Stalled(self.writes.get()),
            requests if requests == 0 || self.head_begun.get() => Phase::Head(requests),
            requests => Phase::Idle(requests),
        }
    }
}

/// Why a connection needs attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Alarm {
    /// It has been idle for a moment, and could do without its buffers. Raised once for each pause.
    Resting,
    /// Penstock is shutting down. Raised once.
    Draining,
    HeadLate,
    Stalled,
    /// It has been idle too long, or its slot is needed.
    Unwanted,
}

pub struct Watch {
    activity: Rc<Activity>,
    census: Arc<Census>,
    pub timeouts: Timeouts,
    phase: Phase,
    since: Instant,
    next_look: Instant,
    /// Present while the connection may be closed to make room.
    idler: Option<Idler>,
    told_of_drain: bool,
}

impl Watch {
    pub fn new(activity: Rc<Activity>, census: Arc<Census>, timeouts: Timeouts) -> Self {
        let since = Instant::now();
        let mut watch = Self {
            activity,
            census,
            timeouts,
            phase: Phase::Head(0),
            since,
            next_look: since,
            idler: None,
            told_of_drain: false,
        };
        watch.next_look += watch.interval();
        watch
    }

    fn interval(&self) -> Duration {
        LOOK_EVERY.min(self.timeouts.header.min(self.timeouts.idle).min(self.timeouts.stall) / 4)
    }

    /// Waits for the next alarm. It may be dropped and called again.
    pub async fn alarm(&mut self) -> Alarm {
        loop {
            let evicted = self.wait(self.next_look).await;
            if let Some(alarm) = self.look(evicted) {
                return alarm;
            }
        }
    }

    /// Waits for an alarm that ends the connection.
    pub async fn end(&mut self) -> Alarm {
        loop {
            match self.alarm().await {
                Alarm::Resting | Alarm::Draining => {}
                alarm => return alarm,
            }
        }
    }

    /// Waits, without looking, until a resting connection is unwanted.
    pub async fn end_of_rest(&mut self) {
        self.wait(self.since + self.timeouts.idle).await;
    }

    /// True if the connection was picked to make room before `until`.
    async fn wait(&mut self, until: Instant) -> bool {
        let evicted = async {
            match &mut self.idler {
                Some(idler) => idler.evicted().await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            () = evicted => true,
            () = sleep_until(until) => false,
        }
    }

    fn look(&mut self, evicted: bool) -> Option<Alarm> {
        let (now, phase) = (Instant::now(), self.activity.phase());
        self.next_look = now + self.interval();
        if phase != self.phase {
            (self.phase, self.since, self.idler) = (phase, now, None);
        } else if evicted {
            self.idler = None;
            return Some(Alarm::Unwanted);
        }
        let lasted = now - self.since;
        match phase {
            Phase::Head(_) if lasted >= self.timeouts.header => Some(Alarm::HeadLate),
            Phase::Stalled(_) if lasted >= self.timeouts.stall => Some(Alarm::Stalled),
            Phase::Idle(_) if lasted >= self.timeouts.idle => Some(Alarm::Unwanted),
            _ if !self.told_of_drain && self.census.is_draining() => {
                self.told_of_drain = true;
                Some(Alarm::Draining)
            }
            Phase::Head(_) | Phase::Idle(_) if self.idler.is_none() && !lasted.is_zero() => {
                self.idler = Some(self.census.idler(self.since));
                matches!(phase, Phase::Idle(_)).then_some(Alarm::Resting)
            }
            _ => None,
        }
    }
}
