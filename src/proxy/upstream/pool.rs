//! One thread's connections to one upstream.

use std::{
    cell::{Cell, RefCell},
    io,
    rc::Rc,
    sync::Arc,
};

use super::{active::ActiveUpstream, connection::UpstreamConnection, socket::SocketState};
use crate::{
    algorithm::{SECOND, Span, Timestamp},
    proxy::{capacity::Account, error::ProxyError, transport::shrink_buffers},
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
    /// Holds the connections while they are idle.
    account: Rc<Account>,
    /// A reload has replaced it, so no new request will take a connection from it.
    is_retired: Cell<bool>,
}

impl Pool {
    pub fn new(upstream: Arc<ActiveUpstream>, account: Rc<Account>) -> Self {
        let idle = (0..upstream.member_count()).map(|_| Vec::new()).collect();
        Self { upstream, idle: RefCell::new(idle), current_member: Cell::new(0), account, is_retired: Cell::new(false) }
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
    pub(super) async fn connect(&self, account: &Rc<Account>) -> Result<UpstreamConnection, ProxyError> {
        let descriptor = account.room_for_app_connection().await?;
        let socket = SocketState::new(account, descriptor, self.upstream.settings().tls.is_some());
        let now = self.upstream.clock.now();
        let mut order: Vec<usize> = self.members_from(self.current_member.get()).collect();
        order.sort_by_key(|&member| !self.upstream.is_up(member, now));
        let mut failure = io::ErrorKind::NotFound.into();
        for member in order {
            match self.upstream.connect(member).await {
                Ok(stream) => {
                    if account.sockets_are_tight()
                        && let Some(tcp) = stream.tcp()
                    {
                        shrink_buffers(tcp);
                    }
                    let started = UpstreamConnection::start(stream, socket, member, self.upstream.clock.now()).await;
                    return started.map_err(|error| ProxyError::Unreachable(io::Error::other(error)));
                }
                Err(error) => failure = error,
            }
        }
        Err(ProxyError::Unreachable(failure))
    }

    /// Every member once, going round from `first`.
    fn members_from(&self, first: usize) -> impl Iterator<Item = usize> + use<> {
        let count = self.upstream.member_count();
        (first..first + count).map(move |member| member % count)
    }

    /// Keeps a connection for another request, unless it is old or there are enough.
    pub(super) fn put_idle(&self, mut connection: UpstreamConnection, idle_since: Timestamp) {
        let idle = &mut self.idle.borrow_mut()[connection.member];
        if !self.is_retired.get() && idle.len() < MAX_IDLE && idle_since < connection.opened + MAX_AGE {
            connection.idle_since = idle_since;
            connection.socket.move_to(&self.account);
            idle.push(connection);
        }
    }

    /// It lives on for as long as its last response, and must not keep connections that nothing would close.
    pub fn retire(&self) {
        self.is_retired.set(true);
        self.close_all_idle();
    }

    pub fn close_all_idle(&self) {
        self.idle.borrow_mut().iter_mut().for_each(Vec::clear);
    }

    /// Closes the connections that have long been idle, and forgets those that the app has closed.
    pub fn close_idle(&self, now: Timestamp) {
        for idle in self.idle.borrow_mut().iter_mut() {
            idle.retain(|connection| now < connection.idle_since + IDLE_TIMEOUT && !connection.sender.is_closed());
        }
    }
}
