//! What a client connection's requests share, and who answers them.

use std::{cell::Cell, convert::Infallible, error::Error, io, net::IpAddr, rc::Rc, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, Version, header, request::Parts};
use http_body::Body;
use hyper::body::Incoming;
use tokio::sync::Notify;

use super::{
    handshake::Peer,
    limits::{ConnectionCount, ConnectionLimits},
    relay::Tunnel,
    state::{Busy, ConnectionState},
    tracked_body::TrackedBody,
};
use crate::{
    config::Config,
    proxy::{
        capacity::{Account, Allocation, ThreadCapacity, sizes},
        error::ProxyError,
        request_body::RequestBody,
    },
};

/// The most requests that one connection has open at once.
pub const MAX_STREAMS: u32 = 100;

/// Answers the requests of one thread's connections.
pub trait Handler: Sized + 'static {
    /// What it keeps with each connection.
    type PerConnection: Default;
    type Body: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Unpin + 'static;

    /// Answers one request, which ends with [`Connection::respond`].
    /// The future is dropped if the client leaves.
    fn handle(
        connection: Rc<Connection<Self>>,
        request: Request<Incoming>,
        open_request: OpenRequest,
    ) -> impl Future<Output = Result<Response<TrackedBody<Self::Body>>, Infallible>> + 'static;

    /// The settings for a connection that opens now.
    fn config(&self) -> Arc<Config>;

    fn connection_limits(&self) -> &Arc<ConnectionLimits>;

    fn capacity(&self) -> &Rc<ThreadCapacity>;

    /// A peer began with a PROXY header, which it is not set up to send.
    fn on_unexpected_proxy_header(&self, peer: IpAddr);

    /// A head was malformed, too large or too late, and got a 4xx without becoming a request.
    fn on_unreadable_head(&self);

    fn on_accept_error(&self, error: &io::Error);
}

pub struct Connection<H: Handler> {
    pub handler: Rc<H>,
    pub per_connection: H::PerConnection,
    pub peer: Peer,
    pub account: Rc<Account>,
    pub(super) state: Rc<ConnectionState>,
    tunnel: Cell<Option<Box<Tunnel>>>,
    /// Requests that are followed to their response whether or not the client stays.
    followed: Cell<u32>,
    abandon: Notify,
    _count: ConnectionCount,
}

/// A request that has not been given its response.
pub struct OpenRequest {
    busy: Busy,
    version: Version,
    memory: Allocation,
}

/// Counts a followed request until it is dropped.
pub struct Followed<H: Handler>(Rc<Connection<H>>);

impl<H: Handler> Connection<H> {
    pub(super) fn new(
        handler: Rc<H>,
        peer: Peer,
        account: Rc<Account>,
        state: Rc<ConnectionState>,
        count: ConnectionCount,
    ) -> Self {
        Self {
            handler,
            per_connection: H::PerConnection::default(),
            peer,
            account,
            state,
            tunnel: Cell::new(None),
            followed: Cell::new(0),
            abandon: Notify::new(),
            _count: count,
        }
    }

    /// Counts a request at once, which the future that answers it would do only when it first runs.
    pub(super) fn serve_request(
        self: &Rc<Self>,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response<TrackedBody<H::Body>>, Infallible>> + use<H> {
        let version = request.version();
        let mut bytes = sizes::REQUEST + sizes::FIELD * request.headers().len();
        // On HTTP/1, the head's text is in the connection's buffer.
        if version == Version::HTTP_2 {
            bytes += request.uri().path_and_query().map_or(0, |target| target.as_str().len());
            bytes += request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>();
        }
        if self.state.requests() == 0 {
            self.account.on_first_request();
        }
        let busy = self.state.on_request(!request.body().is_end_stream());
        H::handle(self.clone(), request, OpenRequest { busy, version, memory: self.account.memory(bytes) })
    }

    pub fn request_body(&self, head: &Parts, body: Incoming, stall_timeout: Duration) -> RequestBody {
        let mut body = RequestBody::new(body, head, stall_timeout, &self.account);
        if !body.is_end_stream() {
            // An app may answer early and go on reading, so the body keeps the connection busy too.
            let busy = self.state.busy();
            body.on_received(move || busy.state().on_request_body_received());
        }
        body
    }

    /// The response as hyper is to send it. `body_is_read` is whether anyone reads the rest of the
    /// request's body.
    pub fn respond(
        &self,
        mut request: OpenRequest,
        mut response: Response<H::Body>,
        body_is_read: bool,
    ) -> Response<TrackedBody<H::Body>> {
        if request.version != Version::HTTP_2 && response.status() != StatusCode::SWITCHING_PROTOCOLS {
            // A body that is left unread cannot be told from the next request.
            let leaves_body = !body_is_read && self.state.has_unread_body();
            // HTTP/1.0 has no chunks, so closing is the only end that such a body can have.
            let ends_by_closing = request.version == Version::HTTP_10 && response.body().size_hint().exact().is_none();
            if leaves_body || ends_by_closing || self.handler.connection_limits().is_draining() {
                response.headers_mut().append(header::CONNECTION, HeaderValue::from_static("close"));
                // To an HTTP/1.0 client, hyper would otherwise add `keep-alive`.
                *response.version_mut() = request.version;
            }
        }
        request.memory.resize(sizes::RESPONSE);
        response.map(|body| TrackedBody::new(body, request.busy, request.memory))
    }

    /// Has the connection carry a WebSocket, once the 101 is sent.
    pub fn switch_to(&self, tunnel: Tunnel) {
        self.tunnel.set(Some(tunnel.into()));
    }

    pub(super) fn take_tunnel(&self) -> Option<Box<Tunnel>> {
        self.tunnel.take()
    }

    /// Resetting a stream frees it at once, so followed requests need the same bound of their own.
    pub fn check_room_to_follow(&self) -> Result<(), ProxyError> {
        if self.followed.get() < MAX_STREAMS { Ok(()) } else { Err(ProxyError::Overloaded) }
    }

    pub fn follow_request(self: &Rc<Self>) -> Followed<H> {
        self.followed.update(|count| count + 1);
        Followed(self.clone())
    }

    pub(super) fn is_following(&self) -> bool {
        self.followed.get() > 0
    }

    pub(super) fn abandon_followed_requests(&self) {
        self.abandon.notify_waiters();
    }
}

impl<H: Handler> Followed<H> {
    /// Waits until the connection has closed, and the room that its followed requests take is needed.
    pub async fn evicted(&self) {
        self.0.abandon.notified().await;
    }
}

impl<H: Handler> Drop for Followed<H> {
    fn drop(&mut self) {
        self.0.followed.update(|count| count - 1);
    }
}
