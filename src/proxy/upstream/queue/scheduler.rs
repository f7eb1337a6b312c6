//! Who has an upstream's places, and which class gets the next. It has no clock and no lock of its own.
//!
//! Classes share the app's time, not its turns: a page with thirty assets must not wait for thirty of a
//! flood's slow requests. A free place goes to the waiting class that has had least time for its weight,
//! as in start-time fair queueing (Goyal and others, 1996). Running requests count as they run, or a
//! class could take every place before it was charged for one.
//!
//! Even a fair share means waiting for some slow request to end. So a class that is *flooding* leaves
//! one place to those that are not. Strangers always count as flooding, and any other class does
//! once it has had requests waiting for a second without a break.

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::{
    class::Class,
    class_queue::{ClassQueue, ClientBounds, RequestId},
};
use crate::{
    algorithm::{SECOND, Span, Timestamp},
    config::Streams,
    request::Key,
};

/// With fewer places, none is kept free.
const PLACES_FOR_A_SPARE: usize = 4;

/// A place is kept free for a class for so long after its last request.
const SPARE_KEPT: Span = Span::from_secs(30);

const FLOODING_AFTER: Span = SECOND;

pub struct Scheduler {
    places: Places,
    max_waiting: usize,
    streams: Streams,
    waiting: HashMap<RequestId, Waiting>,
    running: HashMap<RequestId, Running>,
    /// In the order of [`Class::ALL`].
    classes: [ClassState; 4],
    started: Timestamp,
    /// Up to when classes have been charged for their running requests.
    charged_to: Timestamp,
    next_number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Places {
    pub total: usize,
    /// The most that flooding classes have together. It is lower than the total only while `auto` probes.
    pub for_floods: usize,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub client: Key,
    pub class: Class,
    /// Its body is still arriving.
    pub is_uploading: bool,
    /// It gets the check page unless it has a place soon.
    pub has_alternative: bool,
}

struct Waiting {
    request: Request,
    since: Timestamp,
    grant: oneshot::Sender<()>,
}

struct Running {
    request: Request,
    since: Timestamp,
}

struct ClassState {
    class: Class,
    queue: ClassQueue,
    /// The app's time that it has had since the queue was last empty, divided by its weight.
    service: f64,
    last_seen: Option<Timestamp>,
    /// Since when it has had requests waiting.
    backlog_since: Option<Timestamp>,
}

impl Places {
    pub fn all(total: usize) -> Self {
        Self { total, for_floods: total }
    }

    fn without_spare(self) -> usize {
        if self.total >= PLACES_FOR_A_SPARE { self.total - 1 } else { self.total }
    }

    fn half(self) -> usize {
        (self.total / 2).max(1)
    }
}

impl ClassState {
    fn is_flooding(&self, now: Timestamp) -> bool {
        self.class == Class::Stranger || self.backlog_since.is_some_and(|since| now >= since + FLOODING_AFTER)
    }

    fn was_seen_lately(&self, now: Timestamp) -> bool {
        self.last_seen.is_some_and(|seen| now < seen + SPARE_KEPT)
    }

    fn on_one_less_waiting(&mut self) {
        if self.queue.waiting == 0 {
            self.backlog_since = None;
        }
    }
}

impl Scheduler {
    pub fn new(now: Timestamp) -> Self {
        let state = |class: Class| ClassState {
            class,
            queue: ClassQueue::new(!class.is_regular()),
            service: 0.0,
            last_seen: None,
            backlog_since: None,
        };
        Self {
            places: Places::all(0),
            max_waiting: 0,
            streams: Streams::Release,
            waiting: HashMap::default(),
            running: HashMap::default(),
            classes: Class::ALL.map(state),
            started: now,
            charged_to: now,
            next_number: 0,
        }
    }

    pub fn places(&self) -> Places {
        self.places
    }

    /// Uploads are left out, since they can wait while the app has room.
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty() && self.classes.iter().any(|state| state.queue.next(false).is_some())
    }

    pub fn waiting(&self, class: Class) -> usize {
        self.classes[class.index()].queue.waiting
    }

    pub fn running(&self, class: Class) -> usize {
        self.classes[class.index()].queue.running
    }

    /// How long the longest-waiting request has waited.
    pub fn longest_wait(&self, now: Timestamp) -> Span {
        self.waiting.values().map(|waiting| now - waiting.since).max().unwrap_or_default()
    }

    pub fn set_max_waiting(&mut self, max_waiting: usize) {
        self.max_waiting = max_waiting;
    }

    pub fn set_streams(&mut self, streams: Streams) {
        self.streams = streams;
        self.bound_clients();
    }

    pub fn set_places(&mut self, places: Places, now: Timestamp) {
        self.charge_running(now);
        self.places = places;
        self.bound_clients();
        self.grant_free_places(now);
    }

    fn bound_clients(&mut self) {
        let places = self.places;
        // A stream can keep its place for minutes, so turns alone would let one client have them all.
        let share = if self.streams == Streams::Hold { places.half() } else { usize::MAX };
        for state in &mut self.classes {
            // One client has at most half of what its class may have, so it never locks the others out.
            let of_class = if state.class.is_regular() { places.total } else { places.half() };
            state.queue.set_bounds(ClientBounds { uploads: (of_class / 2).max(1), share });
        }
    }

    /// `grant` is sent to when the request has its place, and dropped if it is shed.
    pub fn enter(&mut self, request: Request, grant: oneshot::Sender<()>, now: Timestamp) -> RequestId {
        self.charge_running(now);
        let id = RequestId { has_alternative: request.has_alternative, number: self.next_number };
        self.next_number += 1;
        self.waiting.insert(id, Waiting { request, since: now, grant });
        let state = &mut self.classes[request.class.index()];
        state.queue.add_waiting(id, request.client, request.is_uploading, now - self.started);
        state.last_seen = Some(now);
        state.backlog_since.get_or_insert(now);
        self.grant_free_places(now);
        if self.waiting.len() > self.max_waiting
            && let Some(fullest) = self.classes.iter().max_by_key(|state| state.queue.waiting)
            && let Some(shed) = fullest.queue.to_shed()
        {
            self.leave(shed, now);
        }
        id
    }

    pub fn is_running(&self, id: RequestId) -> bool {
        self.running.contains_key(&id)
    }

    pub fn finish_upload(&mut self, id: RequestId, now: Timestamp) {
        if let Some(Running { request, .. }) = self.running.get_mut(&id)
            && request.is_uploading
        {
            request.is_uploading = false;
            self.classes[request.class.index()].queue.finish_upload(request.client);
            self.charge_running(now);
            self.grant_free_places(now);
        }
    }

    pub fn leave(&mut self, id: RequestId, now: Timestamp) {
        self.charge_running(now);
        if let Some(Running { request, since }) = self.running.remove(&id) {
            let queue = &mut self.classes[request.class.index()].queue;
            if request.is_uploading {
                queue.finish_upload(request.client);
            }
            queue.end(request.client, now - since, now - self.started);
            self.grant_free_places(now);
        } else if let Some(Waiting { request, .. }) = self.waiting.remove(&id) {
            let state = &mut self.classes[request.class.index()];
            state.queue.remove_waiting(id, request.client, request.is_uploading);
            state.on_one_less_waiting();
        }
    }

    /// Time that nobody was waiting for is free.
    fn charge_running(&mut self, now: Timestamp) {
        let seconds = (now - self.charged_to).as_secs_f64();
        self.charged_to = self.charged_to.max(now);
        for state in &mut self.classes {
            if self.waiting.is_empty() {
                state.service = 0.0;
            } else {
                state.service += seconds * state.queue.running as f64 / state.class.weight() as f64;
            }
        }
    }

    fn grant_free_places(&mut self, now: Timestamp) {
        while self.running.len() < self.places.total
            && !self.waiting.is_empty()
            && let Some(id) = self.next_in_turn(now)
            && let Some(Waiting { request, grant, .. }) = self.waiting.remove(&id)
        {
            let state = &mut self.classes[request.class.index()];
            state.queue.start(id, request.client, request.is_uploading);
            state.on_one_less_waiting();
            // A class that had no use for its share saves none up.
            let service = state.service;
            for state in &mut self.classes {
                state.service = state.service.max(service);
            }
            self.running.insert(id, Running { request, since: now });
            // A request that has gone frees the place as its `UpstreamPlace` is dropped.
            let _ = grant.send(());
        }
    }

    fn next_in_turn(&self, now: Timestamp) -> Option<RequestId> {
        let eligible = self.classes.iter().filter(|state| state.queue.waiting > 0 && self.may_run(state, now));
        let candidates =
            eligible.filter_map(|state| Some((state.service, state.queue.next(self.may_upload(state.class))?)));
        let first = candidates.min_by(|(one_service, one), (other_service, other)| {
            one.has_its_share.cmp(&other.has_its_share).then(one_service.total_cmp(other_service))
        });
        first.map(|(_, candidate)| candidate.id)
    }

    /// Whether a class may take a place that is free.
    fn may_run(&self, state: &ClassState, now: Timestamp) -> bool {
        if !state.is_flooding(now) {
            return true;
        }
        let flooding = || self.classes.iter().filter(|other| other.is_flooding(now));
        let held_by_floods: usize = flooding().map(|other| other.queue.running).sum();
        let others_seen =
            || self.classes.iter().filter(|other| other.class != state.class && other.was_seen_lately(now));
        let most = self.places.without_spare();
        if held_by_floods >= most && others_seen().any(|other| !other.is_flooding(now)) {
            return false;
        }
        if state.class == Class::Stranger && state.queue.running >= most && others_seen().next().is_some() {
            return false;
        }
        // Uploads that never end would leave a probe nothing to measure.
        let uploads: usize = flooding().map(|other| other.queue.uploads).sum();
        held_by_floods - uploads < self.places.for_floods
    }

    /// An upload can hold its place for as long as its client likes. So all together leave the spare
    /// place, and those of clients that are not regulars hold at most half.
    fn may_upload(&self, class: Class) -> bool {
        let uploads = |is_regular| {
            let classes = self.classes.iter().filter(|state| state.class.is_regular() == is_regular);
            classes.map(|state| state.queue.uploads).sum::<usize>()
        };
        uploads(true) + uploads(false) < self.places.without_spare()
            && (class.is_regular() || uploads(false) < self.places.half())
    }

    #[cfg(test)]
    pub fn clients(&self) -> usize {
        self.classes.iter().map(|state| state.queue.clients()).sum()
    }
}
