//! One client connection, from its first byte to its close.

mod http1;
mod http2;

use std::{
    cell::{Cell, OnceCell},
    net::IpAddr,
    rc::{Rc, Weak},
};

use http::HeaderValue;
use hyper::upgrade::Upgraded;
use tokio::net::TcpStream;

use super::{
    Local, Worker,
    activity::{Activity, Watch},
    census::Slot,
    fault::Fault,
    headers::address_value,
    opening::open,
    pool::Link,
    socket::Socket,
};
use crate::limiter::Ticket;

/// What a connection's requests share.
pub struct Connection {
    pub worker: Rc<Worker>,
    /// As the PROXY header gives it, if there was one.
    pub peer: IpAddr,
    pub secure: bool,
    pub activity: Rc<Activity>,
    /// The app's side of a WebSocket, left here by the request that opened it.
    pub tunnel: Cell<Option<Box<(Upgraded, Ticket)>>>,
    peer_text: OnceCell<HeaderValue>,
    own_link: Cell<Option<Box<OwnLink>>>,
    /// Requests that are followed to their answer whether or not the client stays.
    followed: Cell<u32>,
    _slot: Slot,
}

/// A link that this connection's client has logged in, and the route that it leads to.
struct OwnLink {
    link: Link,
    local: Weak<Local>,
    route: usize,
}

/// Keeps a connection from counting as idle.
pub struct Busy(Rc<Activity>);

impl Busy {
    pub fn activity(&self) -> &Activity {
        &self.0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.busy.update(|count| count - 1);
    }
}

struct Followed(Rc<Connection>);

impl Drop for Followed {
    fn drop(&mut self) {
        self.0.followed.update(|count| count - 1);
    }
}

impl Connection {
    pub fn busy(&self) -> Busy {
        self.activity.busy.update(|count| count + 1);
        Busy(self.activity.clone())
    }

    pub fn begin_request(&self) -> Busy {
        self.activity.requests.update(|count| count.wrapping_add(1).max(1));
        self.activity.head_begun.set(false);
        self.busy()
    }

    /// Counts a followed request until the guard is dropped. The connection keeps its slot that long.
    pub fn follow_request(self: &Rc<Self>) -> impl Drop + use<> {
        self.followed.update(|count| count + 1);
        Followed(self.clone())
    }

    /// Resetting a stream frees it at once, so followed requests need the same bound of their own.
    pub fn check_room(&self) -> Result<(), Fault> {
        if self.followed.get() < http2::MAX_STREAMS { Ok(()) } else { Err(Fault::Busy) }
    }

    pub fn peer_text(&self) -> &HeaderValue {
        self.peer_text.get_or_init(|| address_value(self.peer))
    }

    pub fn keep_own_link(&self, link: Link, local: &Rc<Local>, route: usize) {
        self.own_link.set(Some(Box::new(OwnLink { link, local: Rc::downgrade(local), route })));
    }

    /// The logged-in link, if it is this client's. A proxy in front may carry many on one connection.
    pub fn take_own_link(&self, local: &Rc<Local>, route: usize, client: IpAddr) -> Option<Link> {
        let own = self.own_link.take()?;
        if (own.local.as_ptr(), own.route, own.link.owner) == (Rc::as_ptr(local), route, Some(client)) {
            return Some(own.link);
        }
        self.own_link.set(Some(own));
        None
    }
}

pub async fn serve(worker: Rc<Worker>, stream: TcpStream, peer: IpAddr, tls: bool, slot: Slot) {
    let (local, activity) = (worker.local(), Rc::<Activity>::default());
    let mut watch = Watch::new(activity.clone(), worker.hub.census.clone(), local.site.config.timeouts);
    let opened = tokio::select! {
        biased;
        opened = open(stream, peer, tls, &local.site) => opened,
        _ = watch.end() => return,
    };
    drop(local);
    let Ok(opened) = opened.inspect_err(|error| tracing::debug!(%peer, "the connection did not open: {error}")) else {
        return;
    };
    let socket = Socket::new(opened.stream, activity.clone());
    let (tunnel, peer_text, own_link, followed) = Default::default();
    let connection = Rc::new(Connection {
        worker,
        peer: opened.peer,
        secure: opened.secure,
        activity,
        tunnel,
        peer_text,
        own_link,
        followed,
        _slot: slot,
    });
    if opened.http2 {
        Box::pin(http2::serve(socket, connection, &mut watch)).await;
    } else {
        http1::serve(socket, connection, &mut watch).await;
    }
}
