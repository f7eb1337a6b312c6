//! One thread's connections to one upstream.

use std::{
    cell::{Cell, RefCell},
    io,
    net::IpAddr,
    sync::Arc,
};

use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::task::{AbortHandle, spawn_local};

use super::active::ActiveUpstream;
use crate::{
    algorithm::{SECOND, Span, Timestamp},
    proxy::{
        request_body::RequestBody,
        transport::{Io, MAX_BUFFER, MAX_FIELDS},
    },
};

/// The most idle connections that a thread keeps to one member.
const MAX_IDLE: usize = 256;

const IDLE_TIMEOUT: Span = Span::from_secs(30);

/// Even a busy connection is replaced after this long, so that a change in DNS is followed.
const MAX_AGE: Span = Span::from_secs(300);

/// A request that cannot be sent twice takes only a connection used this recently. Apps close idle
/// ones after two seconds or more, and a request that meets the close is lost.
const SURELY_OPEN: Span = SECOND;

pub struct Pool {
    pub upstream: Arc<ActiveUpstream>,
    /// For each member, the most recently used last.
    idle: RefCell<Vec<Vec<UpstreamConnection>>>,
    /// The member that the latest request went to.
    current_member: Cell<usize>,
}

/// A connection to a member. Dropping it closes it.
pub struct UpstreamConnection {
    pub sender: SendRequest<RequestBody>,
    pub member: usize,
    /// The client that has logged this connection in. It serves nobody else.
    pub owner: Option<IpAddr>,
    opened: Timestamp,
    idle_since: Timestamp,
    driver: AbortHandle,
}

/// Left alone, hyper would wait for ever to write to an app that has stopped reading.
impl Drop for UpstreamConnection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Pool {
    pub fn new(upstream: Arc<ActiveUpstream>) -> Self {
        let idle = (0..upstream.member_count()).map(|_| Vec::new()).collect();
        Self { upstream, idle: RefCell::new(idle), current_member: Cell::new(0) }
    }

    /// Moves on to the next member that is up, and gives an idle connection to it if there is one.
    /// `is_repeatable` is whether the request could be sent again, should that turn out to be closed.
    pub(super) fn take_idle(&self, is_repeatable: bool, now: Timestamp) -> Option<UpstreamConnection> {
        let mut next = self.members_from(self.current_member.get() + 1);
        let member = next.find(|&member| self.upstream.is_up(member, now)).unwrap_or(0);
        self.current_member.set(member);
        let idle = &mut self.idle.borrow_mut()[member];
        while let Some(connection) = idle.pop_if(|latest| is_repeatable || now < latest.idle_since + SURELY_OPEN) {
            if connection.sender.is_ready() {
                return Some(connection);
            }
        }
        None
    }

    /// Connects to the current member or, failing that, to the others. Those that are up come first.
    pub(super) async fn connect(&self) -> io::Result<UpstreamConnection> {
        let now = self.upstream.clock.now();
        let mut order: Vec<usize> = self.members_from(self.current_member.get()).collect();
        order.sort_by_key(|&member| !self.upstream.is_up(member, now));
        let mut failure = io::ErrorKind::NotFound.into();
        for member in order {
            match self.upstream.connect(member).await {
                Ok(stream) => return self.start_http(stream, member).await.map_err(io::Error::other),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn start_http(&self, stream: Box<dyn Io>, member: usize) -> hyper::Result<UpstreamConnection> {
        let mut builder = Builder::new();
        builder.title_case_headers(true).writev(false).max_headers(MAX_FIELDS).max_buf_size(MAX_BUFFER);
        let (sender, driver) = builder.handshake(TokioIo::new(stream)).await?;
        let driver = spawn_local(driver.with_upgrades()).abort_handle();
        let now = self.upstream.clock.now();
        Ok(UpstreamConnection { sender, member, owner: None, opened: now, idle_since: now, driver })
    }

    /// Every member once, going round from `first`.
    fn members_from(&self, first: usize) -> impl Iterator<Item = usize> + use<> {
        let count = self.upstream.member_count();
        (first..first + count).map(move |member| member % count)
    }

    /// Keeps a connection for another request, unless it is old or there are enough.
    pub(super) fn put_idle(&self, mut connection: UpstreamConnection, idle_since: Timestamp) {
        let idle = &mut self.idle.borrow_mut()[connection.member];
        if idle.len() < MAX_IDLE && idle_since < connection.opened + MAX_AGE {
            connection.idle_since = idle_since;
            idle.push(connection);
        }
    }

    /// Closes the connections that have long been idle, and forgets those that the app has closed.
    pub fn close_idle(&self, now: Timestamp) {
        for idle in self.idle.borrow_mut().iter_mut() {
            idle.retain(|connection| now < connection.idle_since + IDLE_TIMEOUT && !connection.sender.is_closed());
        }
    }
}
