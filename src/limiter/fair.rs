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
    algorithm::{Micros, SECOND},
    store::Clock,
};

/// Time used counts half as much after this long.
const HALF_LIFE: Micros = 10 * SECOND;

/// Less use than this is forgotten, which bounds the accounts by the time that the upstream has.
const NEGLIGIBLE: f64 = 1000.0;

pub struct FairQueue {
    clock: Clock,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    places: usize,
    room: usize,
    /// In order of arrival.
    waiting: Vec<Waiter>,
    /// When each request that has a place got it, and whether its body is still arriving.
    running: HashMap<u64, (Micros, bool)>,
    accounts: HashMap<IpNet, Account>,
    decayed_at: Micros,
    last_id: u64,
    oldest_is_next: bool,
}

#[derive(Clone, Copy, Default)]
struct Account {
    /// Microseconds of the upstream's time, decayed.
    used: f64,
    waiting: usize,
    running: usize,
    uploads: usize,
}

#[derive(Clone, Copy)]
struct Request {
    id: u64,
    client: IpNet,
    /// Its body is still arriving.
    upload: bool,
}

struct Waiter {
    request: Request,
    grant: oneshot::Sender<()>,
}

/// A place, or a spot in the queue for one. Dropping it gives up whichever it is.
pub struct Place {
    queue: Arc<FairQueue>,
    request: Request,
    granted: oneshot::Receiver<()>,
}

impl Place {
    /// Waits for the place. False if the request was pushed out of a full queue.
    pub async fn granted(&mut self) -> bool {
        (&mut self.granted).await.is_ok()
    }

    /// What the request's body keeps until all of it has arrived.
    pub fn unfinished(&self) -> Unfinished {
        Unfinished { queue: self.queue.clone(), request: self.request }
    }
}

/// Once this is dropped, its place no longer counts among its client's uploads.
pub struct Unfinished {
    queue: Arc<FairQueue>,
    request: Request,
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        if state.running.get_mut(&self.request.id).is_some_and(|(_, upload)| std::mem::take(upload)) {
            state.accounts.entry(self.request.client).or_default().uploads -= 1;
            state.fill(self.queue.clock.now());
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.queue.state.lock().leave(self.request, self.queue.clock.now());
    }
}

impl FairQueue {
    pub fn new(clock: Clock) -> Self {
        Self { clock, state: Mutex::default() }
    }

    /// Sets the number of places, and of requests that may wait for one.
    pub fn resize(&self, places: usize, room: usize) {
        let mut state = self.state.lock();
        (state.places, state.room) = (places, room);
        state.fill(self.clock.now());
    }

    pub fn enter(self: &Arc<Self>, client: IpNet, upload: bool) -> Place {
        let (grant, granted) = oneshot::channel();
        let mut state = self.state.lock();
        state.last_id += 1;
        let request = Request { id: state.last_id, client, upload };
        state.accounts.entry(client).or_default().waiting += 1;
        state.waiting.push(Waiter { request, grant });
        state.fill(self.clock.now());
        if state.waiting.len() > state.room {
            state.shed();
        }
        Place { queue: self.clone(), request, granted }
    }

    pub fn depth(&self) -> usize {
        self.state.lock().waiting.len()
    }
}

impl State {
    /// Each waiter's index, request and account.
    fn waiters(&self) -> impl Iterator<Item = (usize, Request, Account)> {
        let account = |client| self.accounts.get(&client).copied().unwrap_or_default();
        self.waiting
            .iter()
            .enumerate()
            .map(move |(index, waiter)| (index, waiter.request, account(waiter.request.client)))
    }

    fn take_waiter(&mut self, index: usize) -> Waiter {
        let waiter = self.waiting.remove(index);
        self.accounts.entry(waiter.request.client).or_default().waiting -= 1;
        waiter
    }

    /// Hands out the free places.
    fn fill(&mut self, now: Micros) {
        self.decay(now);
        while self.running.len() < self.places {
            let most_uploads = (self.places / 2).max(1);
            let eligible =
                self.waiters().filter(|(_, request, account)| !request.upload || account.uploads < most_uploads);
            // Of equals the first is taken, which has waited longest.
            let next = eligible
                .min_by_key(|(.., account)| (!self.oldest_is_next).then_some((account.used as u64, account.running)));
            let Some((index, ..)) = next else { break };
            self.oldest_is_next ^= true;
            let Waiter { request, grant } = self.take_waiter(index);
            let account = self.accounts.entry(request.client).or_default();
            account.running += 1;
            account.uploads += usize::from(request.upload);
            self.running.insert(request.id, (now, request.upload));
            // A request that has gone frees the place as its `Place` is dropped.
            let _ = grant.send(());
        }
    }

    /// Pushes out the newest request of the client that has the most waiting.
    fn shed(&mut self) {
        if let Some((index, ..)) = self.waiters().max_by_key(|(.., account)| account.waiting) {
            self.take_waiter(index);
        }
    }

    fn leave(&mut self, request: Request, now: Micros) {
        if let Some((since, upload)) = self.running.remove(&request.id) {
            let account = self.accounts.entry(request.client).or_default();
            account.running -= 1;
            account.uploads -= usize::from(upload);
            account.used += now.saturating_sub(since) as f64;
            self.fill(now);
        } else if let Ok(index) = self.waiting.binary_search_by_key(&request.id, |waiter| waiter.request.id) {
            self.take_waiter(index);
        }
    }

    fn decay(&mut self, now: Micros) {
        let elapsed = now.saturating_sub(self.decayed_at);
        if elapsed >= SECOND {
            let factor = 0.5_f64.powf(elapsed as f64 / HALF_LIFE as f64);
            self.accounts.retain(|_, account| {
                account.used *= factor;
                account.used >= NEGLIGIBLE || account.waiting + account.running > 0
            });
            self.decayed_at = now;
        }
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
        let (started, mut place) = (Instant::now(), queue.enter(client(number), false));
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
        let state = queue.state.lock();
        assert!(state.waiting.is_empty() && state.running.is_empty());
    }

    #[test]
    fn one_clients_unfinished_uploads_hold_half_of_the_places() {
        let queue = queue(4, 10);
        let mut places = [1, 1, 1, 2].map(|number| queue.enter(client(number), true));
        assert_eq!(
            places.each_mut().map(|place| place.granted().now_or_never()),
            [Some(true), Some(true), None, Some(true)]
        );
        drop(places[0].unfinished());
        assert_eq!(places[2].granted().now_or_never(), Some(true));
    }
}
