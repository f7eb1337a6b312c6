//! A request that has passed, from then until its exchange ends.

use std::{ops::RangeInclusive, sync::atomic::Ordering::Relaxed};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use tokio::task::JoinHandle;

use super::{
    hold_limits::HoldSlot,
    permit::{Permit, PermitKind},
    quota::Quota,
    rule::ActiveRule,
};
use crate::{
    algorithm::{Span, Timestamp},
    config::{APP_TIME_TOKEN, Charging},
    request::printable,
};

/// Holds a request's permits, and is told of each event of its exchange, in this order:
///
/// 1. [`Self::on_send`] spends its turns and tokens. A ticket that ends before that gives them back.
/// 2. [`Self::on_reply`] charges its reservations. If it ends before that, it counts as unanswered.
/// 3. [`Self::on_frame`] counts each part of the response body.
/// 4. The end of that body frees its places. So does dropping the ticket, at any point.
pub struct Ticket {
    permits: Vec<Permit>,
    send_at: Timestamp,
    is_complete: bool,
    progress: Progress,
}

enum Progress {
    /// Not yet sent. A request that rules hold takes up a slot.
    Waiting {
        slot: Option<HoldSlot>,
    },
    Sent {
        at: Timestamp,
    },
    Replied {
        body_bytes: u64,
    },
}

/// What came of sending a request to the app.
#[derive(Clone, Copy)]
pub enum Reply<'a> {
    Answered(StatusCode, &'a HeaderMap),
    /// The app may have got it, and crashed or was late. It counts as the status that the client gets for that.
    Failed(StatusCode),
    /// The app may have got it, and its client broke it off. It counts whatever the rule's statuses.
    Unanswered,
    /// The app never got it.
    Unsent,
}

impl Ticket {
    pub(super) fn new(permits: Vec<Permit>, send_at: Timestamp, slot: Option<HoldSlot>, is_complete: bool) -> Self {
        Self { permits, send_at, is_complete, progress: Progress::Waiting { slot } }
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self.progress, Progress::Waiting { slot: Some(_) })
    }

    /// False if the request is to be decided once more after its hold, for places and reservations.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub(super) fn has_permit_on(&self, rule: &ActiveRule) -> bool {
        self.permits.iter().any(|permit| permit.rule.index == rule.index)
    }

    /// Gives up the room for a held request, which that second decision may need.
    pub fn on_hold_end(&mut self) {
        self.progress = Progress::Waiting { slot: None };
    }

    /// Takes over what that second decision granted.
    pub fn complete(&mut self, mut rest: Self) {
        self.permits.append(&mut rest.permits);
        self.send_at = rest.send_at;
        self.is_complete = true;
    }

    /// When the request may be sent: the time of its decision, or the end of its hold.
    pub fn send_at(&self) -> Timestamp {
        self.send_at
    }

    /// Whether a rule needs the app's answer, or its end, even if the client leaves.
    pub fn must_follow(&self) -> bool {
        self.enforced().any(|permit| matches!(permit.kind, PermitKind::Place | PermitKind::Reservation { .. }))
    }

    /// Whether no rule depends on how the exchange goes.
    pub fn is_empty(&self) -> bool {
        self.permits.is_empty()
    }

    /// The request is on its way to the app.
    pub fn on_send(&mut self, now: Timestamp) {
        self.progress = Progress::Sent { at: now };
        for permit in &mut self.permits {
            permit.commit();
        }
    }

    /// The response head has come, or never will.
    ///
    /// The charges are made even if the future is dropped. Awaiting it waits for Redis to have them.
    pub fn on_reply(&mut self, reply: Reply<'_>, now: Timestamp) -> impl Future<Output = ()> + use<> {
        let tasks = self.settle(reply, now);
        async {
            for task in tasks {
                let _ = task.await;
            }
        }
    }

    /// Removes the cost that the app stated from its response, and adds quota headers.
    pub fn amend_response(&self, headers: &mut HeaderMap, now: Timestamp) {
        for permit in self.enforced() {
            if let Some(name) = permit.rule.config.cost_header() {
                headers.remove(name);
            }
        }
        let keys = self.permits.iter().map(|permit| (&*permit.rule, permit.key, permit.tier));
        if let Some(quota) = Quota::tightest(keys, now) {
            quota.write(headers);
        }
    }

    /// The response body has given its next frame, or its end.
    pub fn on_frame<E>(&mut self, next: &Option<Result<Frame<Bytes>, E>>) {
        match (next, &mut self.progress) {
            (Some(Ok(frame)), Progress::Replied { body_bytes }) => {
                *body_bytes += frame.data_ref().map_or(0, Bytes::len) as u64
            }
            (Some(_), _) => {}
            (None, _) => self.on_end(),
        }
    }

    /// The bytes of the response body so far.
    pub fn body_bytes(&self) -> u64 {
        match self.progress {
            Progress::Replied { body_bytes } => body_bytes,
            Progress::Waiting { .. } | Progress::Sent { .. } => 0,
        }
    }

    fn on_end(&mut self) {
        if let Some(permit) = self.permits.first() {
            self.on_end_at(permit.rule.state.clock.now());
        }
    }

    /// The exchange is over, however far it got. It is what dropping does, on the caller's clock.
    pub fn on_end_at(&mut self, now: Timestamp) {
        self.settle(Reply::Unanswered, now);
        for permit in self.permits.drain(..) {
            permit.give_back_at(now);
        }
    }

    /// Charges the reservations, if the request was sent and they have not been charged yet.
    /// Gives the tasks that are taking those charges to Redis.
    fn settle(&mut self, reply: Reply<'_>, now: Timestamp) -> Vec<JoinHandle<()>> {
        let mut tasks = Vec::new();
        let Progress::Sent { at } = self.progress else { return tasks };
        self.progress = Progress::Replied { body_bytes: 0 };
        for permit in &mut self.permits {
            if let PermitKind::Reservation { .. } = permit.kind {
                let cost = final_cost(permit, reply, now - at);
                if let Some(task) = permit.settle(cost, now) {
                    tasks.push(task);
                }
            }
        }
        tasks
    }

    fn enforced(&self) -> impl Iterator<Item = &Permit> {
        self.permits.iter().filter(|permit| !permit.rule.config.dry_run)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.on_end();
    }
}

/// What a reservation is charged, given the reply and how long the app took over it.
fn final_cost(permit: &Permit, reply: Reply<'_>, took: Span) -> u64 {
    let rule = &permit.rule;
    let counts = |statuses: &[RangeInclusive<u16>], status: StatusCode| {
        statuses.is_empty() || statuses.iter().any(|range| range.contains(&status.as_u16()))
    };
    match (rule.config.budget().map(|budget| &budget.charging), reply) {
        (_, Reply::Unsent) => 0,
        (Some(Charging::AppTime), _) => took.div_ceil(APP_TIME_TOKEN),
        (Some(Charging::OnAnswer { statuses, .. }), Reply::Answered(status, _) | Reply::Failed(status))
            if !counts(statuses, status) =>
        {
            0
        }
        (Some(Charging::OnAnswer { header: Some(name), .. }), Reply::Answered(_, headers)) => {
            let Some(value) = headers.get(name) else { return permit.cost };
            stated_cost(value.as_bytes()).unwrap_or_else(|| {
                if !rule.has_logged_bad_cost.swap(true, Relaxed) {
                    let value = printable(value.as_bytes());
                    tracing::warn!(rule = %rule.name(), "the app's {name} is `{value}`, not a number, so `cost` is charged");
                }
                permit.cost
            })
        }
        _ => permit.cost,
    }
}

/// A decimal number, rounded up. One too large to read is as large as can be, not invalid and so cheap.
fn stated_cost(value: &[u8]) -> Option<u64> {
    let text = str::from_utf8(value).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut digits = whole.bytes().chain(fraction.bytes()).peekable();
    if digits.peek().is_none() || !digits.all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let whole: u64 = if whole.is_empty() { 0 } else { whole.parse().unwrap_or(u64::MAX) };
    Some(whole.saturating_add(fraction.bytes().any(|digit| digit != b'0').into()))
}
