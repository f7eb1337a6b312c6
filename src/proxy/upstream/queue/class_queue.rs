//! The clients of one class, and whose request is that class's next.
//!
//! Among regulars, it is the client that has lately used the least time. In the other classes that
//! would let rotating addresses starve everyone else, so every second turn is the longest-waiting request's.
//!
//! Clients are kept in order for each of those choices, so none takes a pass over the queue.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::{algorithm::Span, request::Key};

/// Time used counts half as much after this long.
const HALF_LIFE: Span = Span::from_secs(10);

/// Less use than this is forgotten. That bounds the clients by the time that the upstream has.
const NEGLIGIBLE: Span = Span::from_millis(1);

/// Requests are in this order wherever age decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId {
    /// One that can get the check page instead comes after all that cannot. They would outlast it anyway,
    /// and among them are the assets of a new visitor whose page has just found a place.
    pub has_alternative: bool,
    /// In order of arrival.
    pub number: u64,
}

/// Its methods take the time as `elapsed` since the scheduler started.
pub struct ClassQueue {
    /// Whether every second turn goes by age.
    alternates: bool,
    oldest_is_next: bool,
    bounds: ClientBounds,
    clients: HashMap<Key, ClientState>,
    orders: Orders,
    pub waiting: usize,
    pub running: usize,
    /// Running requests whose bodies are still arriving.
    pub uploads: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub struct ClientBounds {
    /// The most places that one client's unfinished uploads hold.
    pub uploads: usize,
    /// A client with this many places gets another only if no other client wants it.
    pub share: usize,
}

/// A client's first waiting request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub has_its_share: bool,
    pub id: RequestId,
}

#[derive(Default)]
struct ClientState {
    /// The upstream's time that it has used, if any.
    used: Option<Level>,
    running: usize,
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
    /// Each client's first request that has all of its body.
    whole: Candidates,
    /// Its first that is still uploading, if it may have another such place.
    uploading: Candidates,
    /// Each client's number of waiting requests, and the newest of them.
    by_waiting: BTreeSet<(usize, RequestId)>,
    /// The clients that have no request here.
    resting: BTreeSet<(Option<Level>, Key)>,
}

#[derive(Default)]
struct Candidates {
    by_age: BTreeSet<Candidate>,
    /// By whether their clients have their share, their use and their running requests.
    by_use: BTreeSet<(bool, Option<Level>, usize, RequestId)>,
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
    fn update(&mut self, entry: Entry, client: Key, state: &ClientState, bounds: ClientBounds) {
        let has_its_share = state.running >= bounds.share;
        let next_upload = if state.uploads < bounds.uploads { state.waiting_uploads.first() } else { None };
        for (candidates, next) in [(&mut self.whole, state.waiting.first()), (&mut self.uploading, next_upload)] {
            if let Some(&id) = next {
                entry.apply(&mut candidates.by_age, Candidate { has_its_share, id });
                entry.apply(&mut candidates.by_use, (has_its_share, state.used, state.running, id));
            }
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

impl ClassQueue {
    pub fn new(alternates: bool) -> Self {
        Self {
            alternates,
            oldest_is_next: false,
            bounds: ClientBounds { uploads: 1, share: usize::MAX },
            clients: HashMap::default(),
            orders: Orders::default(),
            waiting: 0,
            running: 0,
            uploads: 0,
        }
    }

    pub fn set_bounds(&mut self, bounds: ClientBounds) {
        if std::mem::replace(&mut self.bounds, bounds) == bounds {
            return;
        }
        self.orders = Orders::default();
        for (&client, state) in &self.clients {
            self.orders.update(Entry::Insert, client, state, bounds);
        }
    }

    pub fn add_waiting(&mut self, id: RequestId, client: Key, is_uploading: bool, elapsed: Span) {
        self.forget_resting_clients(elapsed);
        self.waiting += 1;
        self.change(client, |state| {
            state.waiting_of_kind(is_uploading).insert(id);
        });
    }

    pub fn remove_waiting(&mut self, id: RequestId, client: Key, is_uploading: bool) {
        self.waiting -= 1;
        self.change(client, |state| {
            state.waiting_of_kind(is_uploading).remove(&id);
        });
    }

    /// The request whose turn it is. `may_upload` is whether that can be an unfinished upload.
    pub fn next(&self, may_upload: bool) -> Option<Candidate> {
        let both = [&self.orders.whole, &self.orders.uploading];
        let candidates = if may_upload { &both[..] } else { &both[..1] };
        if self.oldest_is_next {
            candidates.iter().filter_map(|candidates| candidates.by_age.first()).min().copied()
        } else {
            let first = candidates.iter().filter_map(|candidates| candidates.by_use.first()).min();
            first.map(|&(has_its_share, _, _, id)| Candidate { has_its_share, id })
        }
    }

    /// The request that goes if the class must shed one: the newest of the client that has most waiting.
    pub fn to_shed(&self) -> Option<RequestId> {
        self.orders.by_waiting.last().map(|&(_, newest)| newest)
    }

    /// A waiting request has got a place.
    pub fn start(&mut self, id: RequestId, client: Key, is_uploading: bool) {
        self.oldest_is_next = self.alternates && !self.oldest_is_next;
        self.waiting -= 1;
        self.running += 1;
        self.uploads += usize::from(is_uploading);
        self.change(client, |state| {
            state.waiting_of_kind(is_uploading).remove(&id);
            state.running += 1;
            state.uploads += usize::from(is_uploading);
        });
    }

    pub fn finish_upload(&mut self, client: Key) {
        self.uploads -= 1;
        self.change(client, |state| state.uploads -= 1);
    }

    /// A request that is not uploading has given up the place that it had for `took`.
    pub fn end(&mut self, client: Key, took: Span, elapsed: Span) {
        self.running -= 1;
        self.change(client, |state| {
            state.running -= 1;
            let earlier = state.used.map_or(0.0, |level| level.micros(elapsed));
            state.used = Some(Level::of(earlier + took.as_micros() as f64, elapsed));
        });
    }

    /// Changes a client's state, and its position in each order.
    fn change(&mut self, client: Key, change: impl FnOnce(&mut ClientState)) {
        let state = self.clients.entry(client).or_default();
        self.orders.update(Entry::Remove, client, state, self.bounds);
        change(state);
        self.orders.update(Entry::Insert, client, state, self.bounds);
    }

    /// Forgets two, if it can. Each request adds at most one, so that keeps up.
    fn forget_resting_clients(&mut self, elapsed: Span) {
        let negligible = Some(Level::of(NEGLIGIBLE.as_micros() as f64, elapsed));
        for _ in 0..2 {
            if let Some(&(used, client)) = self.orders.resting.first()
                && used < negligible
            {
                self.orders.resting.pop_first();
                self.clients.remove(&client);
            }
        }
    }

    #[cfg(test)]
    pub fn clients(&self) -> usize {
        self.clients.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::{MILLISECOND, SECOND};

    type Request = (RequestId, Key, bool);

    /// The next request, by a pass over all that wait.
    fn by_scanning(queue: &ClassQueue, waiting: &[Request], may_upload: bool) -> Option<RequestId> {
        let all = waiting.iter().map(|(id, client, is_uploading)| (*id, &queue.clients[client], *is_uploading));
        let eligible = all
            .filter(|(_, state, is_uploading)| !is_uploading || (may_upload && state.uploads < queue.bounds.uploads));
        let ranks = eligible.map(|(id, state, _)| (state.running >= queue.bounds.share, state.used, state.running, id));
        let first = if queue.oldest_is_next { ranks.min_by_key(|rank| (rank.0, rank.3)) } else { ranks.min() };
        first.map(|rank| rank.3)
    }

    #[test]
    fn the_orders_give_what_a_pass_over_the_queue_would() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut queue = ClassQueue::new(true);
        let mut elapsed = Span::ZERO;
        let mut waiting = Vec::<Request>::new();
        let mut running = Vec::<Request>::new();
        for number in 0..20_000 {
            let id = RequestId { has_alternative: random.bool(), number };
            elapsed = elapsed + random.u64(..200) * MILLISECOND;
            let may_upload = random.bool();
            let next = queue.next(may_upload).map(|candidate| candidate.id);
            assert_eq!(next, by_scanning(&queue, &waiting, may_upload));
            match random.u8(..20) {
                0 => queue.set_bounds(ClientBounds { uploads: random.usize(1..4), share: random.usize(1..6) }),
                1..7 => {
                    let (client, is_uploading) = (Key(random.u64(..8)), random.bool());
                    queue.add_waiting(id, client, is_uploading, elapsed);
                    waiting.push((id, client, is_uploading));
                }
                7..9 if !waiting.is_empty() => {
                    let (id, client, is_uploading) = waiting.swap_remove(random.usize(..waiting.len()));
                    queue.remove_waiting(id, client, is_uploading);
                }
                9..15 if let Some(index) = waiting.iter().position(|request| Some(request.0) == next) => {
                    let (id, client, is_uploading) = waiting.swap_remove(index);
                    queue.start(id, client, is_uploading);
                    running.push((id, client, is_uploading));
                }
                15.. if !running.is_empty() => {
                    let (_, client, is_uploading) = running.swap_remove(random.usize(..running.len()));
                    if is_uploading {
                        queue.finish_upload(client);
                    }
                    queue.end(client, random.u64(..500) * MILLISECOND, elapsed);
                }
                _ => {}
            }
            assert_eq!((queue.waiting, queue.running), (waiting.len(), running.len()));
        }
    }

    #[test]
    fn use_halves_in_its_half_life_and_is_then_forgotten() {
        let level = Level::of(8000.0, SECOND);
        assert_eq!(level.micros(SECOND + 2 * HALF_LIFE).round(), 2000.0);

        let mut queue = ClassQueue::new(true);
        for number in 0..10_000 {
            let id = RequestId { has_alternative: false, number };
            queue.add_waiting(id, Key(number), false, number * SECOND);
            queue.start(id, Key(number), false);
            queue.end(Key(number), 8 * MILLISECOND, number * SECOND);
        }
        // Eight milliseconds take three half-lives to become negligible.
        assert!((30..=32).contains(&queue.clients()), "{}", queue.clients());
    }
}
