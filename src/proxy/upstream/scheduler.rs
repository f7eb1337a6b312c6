//! Who has an upstream's places, and who gets the next. It has no clock and no lock of its own.
//!
//! Free places go in turn to the longest-waiting request and to the client that has lately used
//! the least time. The second alone would let rotating addresses starve everyone else.
//!
//! Clients are kept in order for each of those choices, so none takes a pass over the queue.

use std::collections::BTreeSet;

use foldhash::HashMap;
use ipnet::IpNet;
use tokio::sync::oneshot;

use crate::algorithm::{Span, Timestamp};

/// Time used counts half as much after this long.
const HALF_LIFE: Span = Span::from_secs(10);

/// Less use than this is forgotten. That bounds the clients by the time that the upstream has.
const NEGLIGIBLE: Span = Span::from_millis(1);

/// Requests are numbered in order of arrival.
type RequestId = u64;

pub struct Scheduler {
    places: usize,
    max_waiting: usize,
    waiting: HashMap<RequestId, WaitingRequest>,
    running: HashMap<RequestId, RunningRequest>,
    clients: HashMap<IpNet, ClientState>,
    orders: Orders,
    started: Timestamp,
    next_id: RequestId,
    oldest_is_next: bool,
}

struct WaitingRequest {
    client: IpNet,
    /// Its body is still arriving.
    is_uploading: bool,
    grant: oneshot::Sender<()>,
}

struct RunningRequest {
    client: IpNet,
    is_uploading: bool,
    since: Timestamp,
}

#[derive(Default)]
struct ClientState {
    /// The upstream's time that it has used, if any.
    used: Option<Level>,
    running: usize,
    /// Running requests whose bodies are still arriving.
    uploads: usize,
    waiting: BTreeSet<RequestId>,
    waiting_uploads: BTreeSet<RequestId>,
}

/// An amount of time that decays, given as when it will have decayed to a microsecond: in microseconds
/// since the scheduler started. Amounts then keep their order as time passes, and none needs updating.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Level(u64);

impl Level {
    /// `micros` of use, at `elapsed` since the start.
    fn of(micros: f64, elapsed: Span) -> Self {
        Self(elapsed.as_micros() + (micros.max(1.0).log2() * HALF_LIFE.as_micros() as f64) as u64)
    }

    fn micros(self, elapsed: Span) -> f64 {
        ((self.0 as f64 - elapsed.as_micros() as f64) / HALF_LIFE.as_micros() as f64).exp2()
    }
}

/// Each client is in the orders that apply to it.
#[derive(Default)]
struct Orders {
    /// The next request of each client that may have a place.
    by_age: BTreeSet<RequestId>,
    /// The same, by their clients' use and running requests.
    by_use: BTreeSet<(Option<Level>, usize, RequestId)>,
    /// Each client's number of waiting requests, and the newest of them.
    by_waiting: BTreeSet<(usize, RequestId)>,
    /// The clients that have no request here.
    resting: BTreeSet<(Option<Level>, IpNet)>,
}

/// Whether a client is being put into the orders, or taken out.
#[derive(Clone, Copy)]
enum Entry {
    Insert,
    Remove,
}

impl Entry {
    fn apply<T: Ord>(self, order: &mut BTreeSet<T>, item: T) {
        match self {
            Self::Insert => order.insert(item),
            Self::Remove => order.remove(&item),
        };
    }
}

impl Orders {
    fn update(&mut self, entry: Entry, client: IpNet, state: &ClientState, max_uploads: usize) {
        let next_upload = if state.uploads < max_uploads { state.waiting_uploads.first() } else { None };
        if let Some(&next) = state.waiting.first().into_iter().chain(next_upload).min() {
            entry.apply(&mut self.by_age, next);
            entry.apply(&mut self.by_use, (state.used, state.running, next));
        }
        if let Some(&newest) = state.waiting.last().max(state.waiting_uploads.last()) {
            entry.apply(&mut self.by_waiting, (state.waiting.len() + state.waiting_uploads.len(), newest));
        } else if state.running == 0 {
            entry.apply(&mut self.resting, (state.used, client));
        }
    }
}

impl ClientState {
    fn waiting_of_kind(&mut self, is_uploading: bool) -> &mut BTreeSet<RequestId> {
        if is_uploading { &mut self.waiting_uploads } else { &mut self.waiting }
    }
}

impl Scheduler {
    pub fn new(now: Timestamp) -> Self {
        Self {
            places: 0,
            max_waiting: 0,
            waiting: HashMap::default(),
            running: HashMap::default(),
            clients: HashMap::default(),
            orders: Orders::default(),
            started: now,
            next_id: 0,
            oldest_is_next: false,
        }
    }

    pub fn depth(&self) -> usize {
        self.waiting.len()
    }

    /// Sets the number of places, and of requests that may wait for one.
    pub fn resize(&mut self, places: usize, max_waiting: usize, now: Timestamp) {
        self.places = places;
        self.max_waiting = max_waiting;
        self.orders = Orders::default();
        let max_uploads = self.max_uploads();
        for (&client, state) in &self.clients {
            self.orders.update(Entry::Insert, client, state, max_uploads);
        }
        self.grant_free_places(now);
    }

    pub fn enter(
        &mut self,
        client: IpNet,
        is_uploading: bool,
        grant: oneshot::Sender<()>,
        now: Timestamp,
    ) -> RequestId {
        self.forget_resting_clients(now);
        let id = self.next_id;
        self.next_id += 1;
        self.waiting.insert(id, WaitingRequest { client, is_uploading, grant });
        self.change(client, |state| {
            state.waiting_of_kind(is_uploading).insert(id);
        });
        self.grant_free_places(now);
        // A full queue pushes out the newest request of the client that has the most waiting.
        if self.waiting.len() > self.max_waiting
            && let Some(&(_, newest)) = self.orders.by_waiting.last()
        {
            self.leave(newest, now);
        }
        id
    }

    pub fn finish_upload(&mut self, id: RequestId, now: Timestamp) {
        if let Some(request) = self.running.get_mut(&id)
            && request.is_uploading
        {
            request.is_uploading = false;
            let client = request.client;
            self.change(client, |state| state.uploads -= 1);
            self.grant_free_places(now);
        }
    }

    pub fn leave(&mut self, id: RequestId, now: Timestamp) {
        if let Some(request) = self.running.remove(&id) {
            let elapsed = now - self.started;
            self.change(request.client, |state| {
                state.running -= 1;
                state.uploads -= usize::from(request.is_uploading);
                let earlier = state.used.map_or(0.0, |level| level.micros(elapsed));
                state.used = Some(Level::of(earlier + (now - request.since).as_micros() as f64, elapsed));
            });
            self.grant_free_places(now);
        } else if let Some(request) = self.waiting.remove(&id) {
            self.change(request.client, |state| {
                state.waiting_of_kind(request.is_uploading).remove(&id);
            });
        }
    }

    fn grant_free_places(&mut self, now: Timestamp) {
        while self.running.len() < self.places
            && let Some(id) = self.next_in_turn()
            && let Some(WaitingRequest { client, is_uploading, grant }) = self.waiting.remove(&id)
        {
            self.oldest_is_next = !self.oldest_is_next;
            self.change(client, |state| {
                state.waiting_of_kind(is_uploading).remove(&id);
                state.running += 1;
                state.uploads += usize::from(is_uploading);
            });
            self.running.insert(id, RunningRequest { client, is_uploading, since: now });
            // A request that has gone frees the place as its `UpstreamPlace` is dropped.
            let _ = grant.send(());
        }
    }

    fn next_in_turn(&self) -> Option<RequestId> {
        if self.oldest_is_next {
            self.orders.by_age.first().copied()
        } else {
            self.orders.by_use.first().map(|&(_, _, id)| id)
        }
    }

    /// Changes a client's state, and its position in each order.
    fn change(&mut self, client: IpNet, change: impl FnOnce(&mut ClientState)) {
        let max_uploads = self.max_uploads();
        let state = self.clients.entry(client).or_default();
        self.orders.update(Entry::Remove, client, state, max_uploads);
        change(state);
        self.orders.update(Entry::Insert, client, state, max_uploads);
    }

    /// The most places that one client's unfinished uploads hold.
    fn max_uploads(&self) -> usize {
        (self.places / 2).max(1)
    }

    /// Forgets two, if it can. Each request adds at most one, so that keeps up.
    fn forget_resting_clients(&mut self, now: Timestamp) {
        let negligible = Some(Level::of(NEGLIGIBLE.as_micros() as f64, now - self.started));
        for _ in 0..2 {
            if let Some(&(used, client)) = self.orders.resting.first()
                && used < negligible
            {
                self.orders.resting.pop_first();
                self.clients.remove(&client);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;
    use crate::algorithm::{HOUR, MILLISECOND, SECOND};

    const START: Timestamp = Timestamp::after_epoch(HOUR);

    fn enter(scheduler: &mut Scheduler, client: u32, is_uploading: bool, now: Timestamp) -> RequestId {
        scheduler.enter(IpAddr::from(client.to_be_bytes()).into(), is_uploading, oneshot::channel().0, now)
    }

    /// The next request for each kind of turn, by a pass over all that wait.
    fn by_scanning(scheduler: &Scheduler) -> (Option<RequestId>, Option<RequestId>) {
        let all = scheduler.waiting.iter().map(|(&id, request)| (id, request, &scheduler.clients[&request.client]));
        let eligible =
            all.filter(|(_, request, state)| !request.is_uploading || state.uploads < scheduler.max_uploads());
        let ranks: Vec<_> = eligible.map(|(id, _, state)| (state.used, state.running, id)).collect();
        (ranks.iter().map(|rank| rank.2).min(), ranks.iter().min().map(|rank| rank.2))
    }

    #[test]
    fn the_orders_give_what_a_pass_over_the_queue_would() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut scheduler = Scheduler::new(START);
        let mut now = START;
        let mut present = Vec::new();
        for _ in 0..20_000 {
            now += random.u64(..200) * MILLISECOND;
            match random.u8(..20) {
                0 => scheduler.resize(random.usize(1..6), random.usize(..40), now),
                1..10 => present.push(enter(&mut scheduler, random.u32(..8), random.bool(), now)),
                _ if present.is_empty() => {}
                10..12 => scheduler.finish_upload(present[random.usize(..present.len())], now),
                _ => scheduler.leave(present.swap_remove(random.usize(..present.len())), now),
            }
            let orders = &scheduler.orders;
            let expected = by_scanning(&scheduler);
            assert_eq!((orders.by_age.first().copied(), orders.by_use.first().map(|rank| rank.2)), expected);
            assert!(expected.0.is_none() || scheduler.running.len() >= scheduler.places, "a place is left free");
        }
    }

    #[test]
    fn use_halves_in_its_half_life_and_is_then_forgotten() {
        let level = Level::of(8000.0, SECOND);
        assert_eq!(level.micros(SECOND + 2 * HALF_LIFE).round(), 2000.0);

        let mut scheduler = Scheduler::new(START);
        scheduler.resize(1, 0, START);
        for client in 0..10_000 {
            let now = START + u64::from(client) * SECOND;
            let id = enter(&mut scheduler, client, false, now);
            scheduler.leave(id, now + 8 * MILLISECOND);
        }
        // Eight milliseconds take three half-lives to become negligible.
        assert!((30..=32).contains(&scheduler.clients.len()), "{}", scheduler.clients.len());
    }
}
