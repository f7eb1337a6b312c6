//! An upstream's places, and the fair queue for them, as requests on all threads share them.

use std::sync::Arc;

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::scheduler::Scheduler;
use crate::store::Clock;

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

impl FairQueue {
    pub fn new(clock: Clock) -> Self {
        Self { clock, scheduler: Mutex::new(Scheduler::new(clock.now())) }
    }

    /// Sets the number of places, and of requests that may wait for one.
    pub fn resize(&self, places: usize, max_waiting: usize) {
        self.scheduler.lock().resize(places, max_waiting, self.clock.now());
    }

    pub fn enter(self: &Arc<Self>, client: IpNet, is_uploading: bool) -> UpstreamPlace {
        let (grant, granted) = oneshot::channel();
        let id = self.scheduler.lock().enter(client, is_uploading, grant, self.clock.now());
        UpstreamPlace { queue: self.clone(), id, granted }
    }

    pub fn depth(&self) -> usize {
        self.scheduler.lock().depth()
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
        assert_eq!(queue.depth(), 0);
        assert_eq!(queue.enter(client(4), false).granted().now_or_never(), Some(true));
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
