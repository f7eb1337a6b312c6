//! A route's upstream as all threads see it: its members' addresses and health, and its queue.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    net::{TcpStream, UnixStream, lookup_host},
    sync::Mutex,
    time::{Instant, timeout},
};
use tokio_rustls::TlsConnector;

use super::{fault::Fault, listener::keep_alive, socket::Io, upload::Upload};
use crate::{
    algorithm::{Micros, SECOND},
    config::{Endpoint, Route},
    limiter::{FairQueue, Place, Shared},
    metrics::{Counters, Histogram},
    request::Client,
    store::Clock,
};

/// How long a member that could not be reached is passed over.
const PASSED_OVER: Micros = 5 * SECOND;

/// How long a name's addresses are used before it is resolved again. A failure ends that at once.
const RESOLVED_FOR: Duration = Duration::from_secs(5);

pub struct Backend {
    pub route: Route,
    pub stats: Arc<Stats>,
    pub queue: Arc<FairQueue>,
    members: Vec<MemberState>,
}

#[derive(Default)]
pub struct Stats {
    /// By class, from 1xx.
    pub responses: Counters<5>,
    pub latency: Histogram,
    pub queue_wait: Histogram,
}

#[derive(Default)]
struct MemberState {
    down_until: AtomicU64,
    /// Held while resolving, so that one look-up serves all who wait.
    resolved: Mutex<Option<(Instant, Vec<SocketAddr>)>>,
}

impl Backend {
    pub(super) fn new(route: &Route, namesake: Option<&Self>, clock: Clock) -> Self {
        let queue = namesake.map_or_else(|| FairQueue::new(clock).into(), |old| old.queue.clone());
        queue.resize(route.upstream.concurrency.unwrap_or(usize::MAX), route.upstream.queue);
        Self {
            route: route.clone(),
            stats: namesake.map(|old| old.stats.clone()).unwrap_or_default(),
            queue,
            members: route.upstream.members.iter().map(|_| MemberState::default()).collect(),
        }
    }

    /// Waits for the body or its start, so that a slow client holds no place, and then for a place.
    pub(super) async fn wait_for_place(
        &self,
        client: Client,
        upload: &mut Upload,
        shared: &Shared,
    ) -> Result<Place, Fault> {
        let whole = upload.read_ahead().await?;
        let entered = shared.clock.now();
        let mut place = self.queue.enter(client.network, !whole);
        if !whole {
            upload.keep(place.unfinished());
        }
        let granted = shared.within(entered + self.route.upstream.max_wait, place.granted()).await;
        self.stats.queue_wait.observe(shared.clock.now() - entered);
        if granted == Some(true) { Ok(place) } else { Err(Fault::Busy) }
    }

    pub(super) fn is_up(&self, member: usize, now: Micros) -> bool {
        self.members[member].down_until.load(Relaxed) <= now
    }

    /// Opens a connection to a member, TLS included. A failure has it passed over for a while.
    pub(super) async fn dial(&self, index: usize, limit: Duration, clock: Clock) -> io::Result<Box<dyn Io>> {
        let (member, state) = (&self.route.upstream.members[index], &self.members[index]);
        let dial = async {
            let stream = match &member.endpoint {
                Endpoint::Unix(path) => {
                    return Ok(Box::new(UnixStream::connect(path).await?) as Box<dyn Io>);
                }
                Endpoint::Tcp { host, port } => state.connect(host, *port, limit).await?,
            };
            io::Result::Ok(match member.tls_name.clone().zip(self.route.upstream.tls.clone()) {
                Some((name, settings)) => Box::new(TlsConnector::from(settings).connect(name, stream).await?),
                None => Box::new(stream),
            })
        };
        let result = timeout(limit, dial).await.unwrap_or_else(|late| Err(late.into()));
        let was_up = self.is_up(index, clock.now());
        state.down_until.store(if result.is_ok() { 0 } else { clock.now() + PASSED_OVER }, Relaxed);
        result.map_err(|error| {
            if let Ok(mut resolved) = state.resolved.try_lock() {
                *resolved = None;
            }
            if was_up && self.members.len() > 1 {
                tracing::warn!(route = %self.route.name, "passing over {member} for a few seconds: {error}");
            }
            io::Error::new(error.kind(), format!("{member}: {error}"))
        })
    }
}

impl MemberState {
    async fn connect(&self, host: &str, port: u16, limit: Duration) -> io::Result<TcpStream> {
        let mut resolved = self.resolved.lock().await;
        let addresses = match &*resolved {
            Some((at, addresses)) if at.elapsed() < RESOLVED_FOR => addresses.clone(),
            // Tokio resolves on its blocking threads. If that fails, addresses that worked are kept.
            earlier => {
                let found = lookup_host((host, port)).await.map(Iterator::collect);
                let addresses = found.or_else(|error| earlier.clone().map(|(_, addresses)| addresses).ok_or(error))?;
                resolved.insert((Instant::now(), addresses)).1.clone()
            }
        };
        drop(resolved);
        let mut failure = io::Error::other("the name has no address");
        for address in &addresses {
            // Each has its share of the time, so that one that swallows packets hides no other.
            match timeout(limit / addresses.len().min(3) as u32, TcpStream::connect(address)).await {
                Ok(Ok(stream)) => return keep_alive(&(&stream).into()).map(|()| stream),
                Ok(Err(error)) => failure = error,
                Err(late) => failure = late.into(),
            }
        }
        Err(failure)
    }
}
