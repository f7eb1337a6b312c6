//! An upstream's places, and the fair queue for them.
//!
//! Free places go in turn to the longest-waiting request and to the client that has lately used
//! the least time. The second alone would let rotating addresses starve everyone else.

use std::sync::Arc;

use foldhash::HashMap;
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    algorithm::{SECOND, Span, Timestamp},
    store::Clock,
};

/// Time used counts half as much after this long.
const HALF_LIFE: Span = Span::from_secs(10);

/// Less use than this, in microseconds, is forgotten. That bounds the clients by the time that the upstream has.
const NEGLIGIBLE: f64 = 1000.0;

pub struct FairQueue {
    clock: Clock,
    scheduler: Mutex<Scheduler>,
}

/// A place, or a position in the queue for one. Dropping it gives up whichever it is.
pub struct UpstreamPlace {
    queue: Arc<FairQueue>,
    id: u64,
    granted: oneshot::Receiver<()>,
}

/// Once this is finished or dropped, its place no longer counts among its client's unfinished uploads.
pub struct UnfinishedUpload {
    queue: Arc<FairQueue>,
    id: u64,
}

/// Who has a place, and who gets the next. It has no clock and no lock of its own.
struct Scheduler {
    places: usize,
    max_waiting: usize,
    /// In order of arrival, and so of their ids.
    waiting: Vec<WaitingRequest>,
    running: HashMap<u64, RunningRequest>,
    clients: HashMap<IpNet, ClientUse>,
    decayed_at: Timestamp,
    next_id: u64,
    oldest_is_next: bool,
}

struct WaitingRequest {
    id: u64,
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

#[derive(Clone, Copy, Default)]
struct ClientUse {
    /// Microseconds of the upstream's time, decayed.
    time: f64,
    waiting: usize,
    running: usize,
    /// Running requests whose bodies are still arriving.
    uploads: usize,
}

impl FairQueue {
    pub fn new(clock: Clock) -> Self {
        Self { clock, scheduler: Mutex::new(Scheduler::new(clock.now())) }
    }

    /// Sets the number of places, and of requests that may wait for one.
    pub fn resize(&self, places: usize, max_waiting: usize) {
        let mut scheduler = self.scheduler.lock();
        scheduler.places = places;
        scheduler.max_waiting = max_waiting;
        scheduler.grant_free_places(self.clock.now());
    }

    pub fn enter(self: &Arc<Self>, client: IpNet, is_uploading: bool) -> UpstreamPlace {
        let (grant, granted) = oneshot::channel();
        let id = self.scheduler.lock().enter(client, is_uploading, grant, self.clock.now());
        UpstreamPlace { queue: self.clone(), id, granted }
    }

    pub fn depth(&self) -> usize {
        self.scheduler.lock().waiting.len()
    }
}

impl UpstreamPlace {
    /// Waits for the place. False if the request was shed from a full queue.
    pub async fn granted(&mut self) -> bool {
        (&mut self.granted).await.is_ok()
    }

    /// What the request's body keeps until all of it has arrived.
    pub fn unfinished_upload(&self) -> UnfinishedUpload {
        UnfinishedUpload { queue: self.queue.clone(), id: self.id }
    }
}

impl Drop for UpstreamPlace {
    fn drop(&mut self) {
        self.queue.scheduler.lock().leave(self.id, self.queue.clock.now());
    }
}

impl Drop for UnfinishedUpload {
    fn drop(&mut self) {
        self.finish();
    }
}

impl UnfinishedUpload {
    pub fn finish(&self) {
        self.queue.scheduler.lock().finish_upload(self.id, self.queue.clock.now());
    }
}

impl Scheduler {
    fn new(now: Timestamp) -> Self {
        Self {
            places: 0,
            max_waiting: 0,
            waiting: Vec::new(),
            running: HashMap::default(),
            clients: HashMap::default(),
            decayed_at: now,
            next_id: 0,
            oldest_is_next: false,
        }
    }

    fn enter(&mut self, client: IpNet, is_uploading: bool, grant: oneshot::Sender<()>, now: Timestamp) -> u64 {
        let id = self.next_id;
        self.next_id += 1;
        self.clients.entry(client).or_default().waiting += 1;
        self.waiting.push(WaitingRequest { id, client, is_uploading, grant });
        self.grant_free_places(now);
        if self.waiting.len() > self.max_waiting {
            self.shed();
        }
        id
    }

    fn finish_upload(&mut self, id: u64, now: Timestamp) {
        if let Some(request) = self.running.get_mut(&id)
            && request.is_uploading
        {
            request.is_uploading = false;
            self.clients.entry(request.client).or_default().uploads -= 1;
            self.grant_free_places(now);
        }
    }

    fn leave(&mut self, id: u64, now: Timestamp) {
        if let Some(request) = self.running.remove(&id) {
            let used = self.clients.entry(request.client).or_default();
            used.running -= 1;
            used.uploads -= usize::from(request.is_uploading);
            used.time += (now - request.since).as_micros() as f64;
            self.grant_free_places(now);
        } else if let Ok(index) = self.waiting.binary_search_by_key(&id, |request| request.id) {
            self.remove_waiting(index);
        }
    }

    fn grant_free_places(&mut self, now: Timestamp) {
        self.decay(now);
        while self.running.len() < self.places
            && let Some(index) = self.next_in_turn()
        {
            self.oldest_is_next = !self.oldest_is_next;
            let WaitingRequest { id, client, is_uploading, grant } = self.remove_waiting(index);
            let used = self.clients.entry(client).or_default();
            used.running += 1;
            used.uploads += usize::from(is_uploading);
            self.running.insert(id, RunningRequest { client, is_uploading, since: now });
            // A request that has gone frees the place as its `UpstreamPlace` is dropped.
            let _ = grant.send(());
        }
    }

    /// The index of the waiting request that gets the next place.
    fn next_in_turn(&self) -> Option<usize> {
        let max_uploads = (self.places / 2).max(1);
        let mut eligible = (0..self.waiting.len())
            .map(|index| (index, self.use_by_client_of(index)))
            .filter(|&(index, used)| !self.waiting[index].is_uploading || used.uploads < max_uploads);
        let next = if self.oldest_is_next {
            eligible.next()
        } else {
            // Of equals the first is taken, which has waited longest.
            eligible.min_by_key(|(_, used)| (used.time as u64, used.running))
        };
        next.map(|(index, _)| index)
    }

    /// Pushes out the newest request of the client that has the most waiting.
    fn shed(&mut self) {
        if let Some(index) = (0..self.waiting.len()).max_by_key(|&index| self.use_by_client_of(index).waiting) {
            self.remove_waiting(index);
        }
    }

    fn use_by_client_of(&self, index: usize) -> ClientUse {
        self.clients.get(&self.waiting[index].client).copied().unwrap_or_default()
    }

    fn remove_waiting(&mut self, index: usize) -> WaitingRequest {
        let request = self.waiting.remove(index);
        self.clients.entry(request.client).or_default().waiting -= 1;
        request
    }

    /// Discounts the time that clients have used, at most once a second.
    fn decay(&mut self, now: Timestamp) {
        let elapsed = now - self.decayed_at;
        if elapsed < SECOND {
            return;
        }
        self.decayed_at = now;
        let factor = 0.5_f64.powf(elapsed.as_secs_f64() / HALF_LIFE.as_secs_f64());
        for used in self.clients.values_mut() {
            used.time *= factor;
        }
        self.clients.retain(|_, used| used.time >= NEGLIGIBLE || used.waiting + used.running > 0);
    }
}

#[cfg(test)]
mod tests {
    use std::{net::IpAddr, time::Duration};

    use futures_util::FutureExt;
    use tokio::time::{Instant, sleep};

    use super::*;

    const PAGE: Duration = Duration::from_millis(50);

    fn queue(places: usize, room: usize) -> Arc<FairQueue> {
        let queue = Arc::new(FairQueue::new(Clock::start()));
        queue.resize(places, room);
        queue
    }

    fn client(number: u32) -> IpNet {
        IpAddr::from(number.to_be_bytes()).into()
    }

    async fn fetch(queue: &Arc<FairQueue>, number: u32) -> Duration {
        let started = Instant::now();
        let mut place = queue.enter(client(number), false);
        assert!(place.granted().await);
        sleep(PAGE).await;
        started.elapsed()
    }

    /// The longest time of a client that asks once a second, beside 200 connections that never pause.
    async fn slowest_beside_a_flood(address: fn(u32, u32) -> u32) -> Duration {
        let queue = queue(4, 1000);
        for connection in 0..200 {
            let queue = queue.clone();
            tokio::spawn(async move {
                for request in 0.. {
                    fetch(&queue, address(connection, request)).await;
                }
            });
        }
        let mut slowest = Duration::ZERO;
        for _ in 0..20 {
            sleep(Duration::from_secs(1)).await;
            slowest = slowest.max(fetch(&queue, 0).await);
        }
        slowest
    }

    #[tokio::test(start_paused = true)]
    async fn a_light_client_is_hardly_slowed_by_a_flood() {
        assert!(slowest_beside_a_flood(|connection, _| 1 + connection / 10).await <= 4 * PAGE);
    }

    #[tokio::test(start_paused = true)]
    async fn rotating_addresses_do_no_worse_than_a_plain_queue() {
        let plain = PAGE * (200 / 4 + 1);
        assert!(slowest_beside_a_flood(|connection, request| 1 + connection + 200 * request).await <= plain + PAGE);
    }

    #[test]
    fn a_full_queue_drops_the_newest_of_whoever_has_most() {
        let queue = queue(1, 3);
        let mut places = [1, 1, 1, 2, 3].map(|number| queue.enter(client(number), false));
        let states = places.each_mut().map(|place| place.granted().now_or_never());
        assert_eq!(states, [Some(true), None, Some(false), None, None]);
        drop(places);
        let scheduler = queue.scheduler.lock();
        assert!(scheduler.waiting.is_empty());
        assert!(scheduler.running.is_empty());
    }

    #[test]
    fn one_clients_unfinished_uploads_hold_half_of_the_places() {
        let queue = queue(4, 10);
        let mut places = [1, 1, 1, 2].map(|number| queue.enter(client(number), true));
        assert_eq!(
            places.each_mut().map(|place| place.granted().now_or_never()),
            [Some(true), Some(true), None, Some(true)]
        );
        drop(places[0].unfinished_upload());
        assert_eq!(places[2].granted().now_or_never(), Some(true));
    }
}
