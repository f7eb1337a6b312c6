//! The bounds on client connections, across all threads.

use std::{
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    limiter::{ClientCountGuard, ClientCounts},
    proxy::capacity::{Account, Allocation, Capacity, Claimant, Resource, Room},
    store::Clock,
};

/// How long a new connection waits before it looks for room again: while others close, and when none can.
const RETRY_WHILE_CLOSING: Duration = Duration::from_millis(1);
const RETRY_WHEN_FULL: Duration = Duration::from_millis(20);

/// A connection that waits keeps all behind it waiting. So once no room has come for this long, a
/// client that holds it all is turned away, and others can be reached.
pub const MAX_WAIT: Duration = Duration::from_secs(2);

pub struct ConnectionLimits {
    capacity: Arc<Capacity>,
    by_client: Arc<ClientCounts>,
    /// Since when new connections have waited with none getting in.
    full_since: Mutex<Option<Instant>>,
    draining: AtomicBool,
    /// Connections' timers are rounded by it.
    pub(super) clock: Clock,
}

/// What a connection is counted by.
pub struct Admitted {
    pub account: Rc<Account>,
    /// Lasts as long as the socket.
    pub descriptor: Allocation,
    /// Lasts until the connection's last request has ended.
    pub count: ConnectionCount,
}

pub struct ConnectionCount {
    _in_all: Allocation,
    _for_client: Option<ClientCountGuard>,
}

#[derive(Debug, PartialEq)]
pub enum TurnedAway {
    /// Its client has `max_connections_per_ip`, and four fifths of all are in use.
    TooManyForClient,
    NoRoom,
}

impl ConnectionLimits {
    pub fn new(capacity: Arc<Capacity>) -> Self {
        Self {
            capacity,
            by_client: Arc::default(),
            full_since: Mutex::new(None),
            draining: false.into(),
            clock: Clock::start(),
        }
    }

    pub fn limit(&self) -> usize {
        self.capacity.limit(Resource::Connections)
    }

    pub fn open(&self) -> usize {
        self.capacity.used(Resource::Connections)
    }

    /// Closes the idle connections, and from now on each that becomes idle.
    pub fn drain(&self) {
        self.draining.store(true, Relaxed);
        self.capacity.wake_all();
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// Counts a connection on `account`, once there is room. A `client` of `None` has no bound of its
    /// own, and waits for as long as it takes.
    pub(super) async fn acquire(
        &self,
        account: Rc<Account>,
        client: Option<IpNet>,
        max_for_client: usize,
    ) -> Result<Admitted, TurnedAway> {
        let admitted = async {
            let is_scarce = self.open() * 5 >= self.limit() * 4;
            if is_scarce && client.is_some_and(|client| self.by_client.of(client) >= max_for_client) {
                return Err(TurnedAway::TooManyForClient);
            }
            let in_all = self.take_one(&account, Resource::Connections, client).await?;
            let descriptor = self.take_one(&account, Resource::Descriptors, client).await?;
            let for_client = client.and_then(|client| self.by_client.try_add(Some(client), usize::MAX, usize::MAX));
            Ok(Admitted { account, descriptor, count: ConnectionCount { _in_all: in_all, _for_client: for_client } })
        };
        let admitted = admitted.await;
        if admitted.is_err() {
            self.capacity.connections_turned_away.fetch_add(1, Relaxed);
        }
        admitted
    }

    async fn take_one(
        &self,
        account: &Rc<Account>,
        resource: Resource,
        client: Option<IpNet>,
    ) -> Result<Allocation, TurnedAway> {
        loop {
            let limit = self.capacity.limit(resource);
            if let Some(allocation) = account.try_take_one(resource, limit) {
                if resource == Resource::Descriptors {
                    *self.full_since.lock() = None;
                }
                return Ok(allocation);
            }
            match self.capacity.make_room(resource, limit, Claimant::NewConnection(client)) {
                Room::Coming => sleep(RETRY_WHILE_CLOSING).await,
                Room::Unavailable if client.is_none() || self.full_for() < MAX_WAIT => sleep(RETRY_WHEN_FULL).await,
                Room::Unavailable | Room::Denied => return Err(TurnedAway::NoRoom),
            }
        }
    }

    fn full_for(&self) -> Duration {
        self.full_since.lock().get_or_insert_with(Instant::now).elapsed()
    }
}
