//! An upstream's places, and the fair queue for them, as requests on all threads share them.

mod auto_limit;
mod class;
mod class_queue;
mod sample;
mod scheduler;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::{
    auto_limit::{AutoLimit, Tracked},
    class_queue::RequestId,
    scheduler::{Places, Scheduler},
};
pub use self::{class::Class, scheduler::Request};
use crate::{
    algorithm::{Span, Timestamp},
    config::{Concurrency, Streams},
    store::Clock,
};

pub struct FairQueue {
    clock: Clock,
    state: Mutex<State>,
}

struct State {
    scheduler: Scheduler,
    /// Present with `concurrency = "auto"`.
    auto: Option<Box<AutoLimit>>,
    /// Counts the times that `auto` was made, since a request must report only to the one that it started under.
    auto_number: u64,
}

/// A place, or a position in the queue for one. Dropping it gives up whichever it is.
pub struct UpstreamPlace {
    queue: Arc<FairQueue>,
    id: RequestId,
    granted: oneshot::Receiver<()>,
    /// It did not have to wait.
    pub is_at_once: bool,
    /// Other requests were waiting when it came.
    pub has_overtaken: bool,
    tracked: Option<(u64, Tracked)>,
    /// Its kind, once the app has answered it.
    answered_kind: Option<u64>,
}

/// Once this is finished or dropped, its place no longer counts among the unfinished uploads.
pub struct UnfinishedUpload {
    queue: Arc<FairQueue>,
    id: RequestId,
}

/// What a queue is like just now.
pub struct QueueStatus {
    pub places: usize,
    /// In the order of [`Class::ALL`], as is `waiting`.
    pub running: [usize; 4],
    pub waiting: [usize; 4],
}

impl FairQueue {
    pub fn new(clock: Clock) -> Self {
        Self { clock, state: Mutex::new(State { scheduler: Scheduler::new(clock.now()), auto: None, auto_number: 0 }) }
    }

    /// Without a `concurrency`, all that still wait are let through. What `auto` has found is kept.
    pub fn configure(&self, concurrency: Option<Concurrency>, max_waiting: usize, streams: Streams) {
        let now = self.clock.now();
        let mut state = self.state.lock();
        state.scheduler.set_max_waiting(max_waiting);
        state.scheduler.set_streams(streams);
        let places = match concurrency {
            Some(Concurrency::Auto) if state.auto.is_some() => return,
            Some(Concurrency::Auto) => {
                state.auto_number += 1;
                state.auto.insert(AutoLimit::new(now).into()).places()
            }
            Some(Concurrency::Fixed(count)) => Places::all(count),
            None => Places::all(usize::MAX),
        };
        if concurrency != Some(Concurrency::Auto) {
            state.auto = None;
        }
        state.scheduler.set_places(places, now);
    }

    pub fn enter(self: &Arc<Self>, request: Request, now: Timestamp) -> UpstreamPlace {
        let (grant, granted) = oneshot::channel();
        let scheduler = &mut self.state.lock().scheduler;
        let has_overtaken = scheduler.has_waiting();
        let id = scheduler.enter(request, grant, now);
        let is_at_once = scheduler.is_running(id);
        UpstreamPlace {
            queue: self.clone(),
            id,
            granted,
            is_at_once,
            has_overtaken,
            tracked: None,
            answered_kind: None,
        }
    }

    pub fn status(&self) -> QueueStatus {
        let scheduler = &self.state.lock().scheduler;
        QueueStatus {
            places: scheduler.places().total,
            running: Class::ALL.map(|class| scheduler.running(class)),
            waiting: Class::ALL.map(|class| scheduler.waiting(class)),
        }
    }

    /// How long the longest-waiting request has waited. It takes a pass over the queue.
    pub fn longest_wait(&self, now: Timestamp) -> Span {
        self.state.lock().scheduler.longest_wait(now)
    }

    /// Does what time alone has made due: `auto` moves on, and a place that was kept free is given out.
    pub fn on_tick(&self, now: Timestamp) {
        let mut state = self.state.lock();
        state.tell_auto(now, |auto| auto.on_tick(now));
        let places = state.scheduler.places();
        state.scheduler.set_places(places, now);
    }
}

impl State {
    /// Tells `auto` of an event, and follows it if it changes the places.
    fn tell_auto<T>(&mut self, now: Timestamp, event: impl FnOnce(&mut AutoLimit) -> T) -> Option<T> {
        let auto = self.auto.as_mut()?;
        let result = event(auto);
        if auto.places() != self.scheduler.places() {
            self.scheduler.set_places(auto.places(), now);
        }
        Some(result)
    }
}

impl UpstreamPlace {
    /// Waits for the place. False if the request was shed from a full queue.
    pub async fn granted(&mut self) -> bool {
        (&mut self.granted).await.is_ok()
    }

    /// Has `auto` follow the request from now until the place is given up.
    pub fn track(&mut self, now: Timestamp) {
        let mut state = self.queue.state.lock();
        let tracked = state.tell_auto(now, |auto| auto.on_start(!self.is_at_once, now));
        self.tracked = tracked.map(|tracked| (state.auto_number, tracked));
    }

    /// The time that it has had its place shows how the app is doing. `kind` is any hash of what it asked for.
    pub fn count_time(&mut self, kind: u64, client_wait: Span) {
        self.answered_kind = Some(kind);
        if let Some((_, tracked)) = &mut self.tracked {
            tracked.leave_out(client_wait);
        }
    }

    /// What the request's body keeps until all of it has arrived.
    pub fn unfinished_upload(&self) -> UnfinishedUpload {
        UnfinishedUpload { queue: self.queue.clone(), id: self.id }
    }
}

impl Drop for UpstreamPlace {
    fn drop(&mut self) {
        let now = self.queue.clock.now();
        let mut state = self.queue.state.lock();
        if let Some((auto_number, tracked)) = self.tracked
            && auto_number == state.auto_number
        {
            state.tell_auto(now, |auto| auto.on_end(tracked, self.answered_kind, now));
        }
        state.scheduler.leave(self.id, now);
    }
}

impl Drop for UnfinishedUpload {
    fn drop(&mut self) {
        self.finish();
    }
}

impl UnfinishedUpload {
    pub fn finish(&self) {
        self.queue.state.lock().scheduler.finish_upload(self.id, self.queue.clock.now());
    }
}
