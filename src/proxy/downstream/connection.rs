//! What a client connection's requests share, and who answers them.

use std::{cell::Cell, convert::Infallible, error::Error, io, rc::Rc, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, Version, header, request::Parts};
use http_body::Body;
use hyper::{body::Incoming, upgrade::Upgraded};

use super::{
    handshake::Peer,
    limits::ConnectionLimits,
    state::{Busy, ConnectionState},
    tracked_body::TrackedBody,
};
use crate::{
    config::Config,
    limiter::{ClientCountGuard, Ticket},
    proxy::{error::ProxyError, request_body::RequestBody},
};

/// The most requests that one connection has open at once.
pub const MAX_STREAMS: u32 = 100;

/// Answers the requests of one thread's connections.
pub trait Handler: Sized + 'static {
    /// What it keeps with each connection.
    type PerConnection: Default;
    type Body: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Unpin + 'static;

    /// Answers one request, between [`Connection::begin_request`] and [`Connection::respond`].
    /// The future is dropped if the client leaves.
    fn handle(
        connection: Rc<Connection<Self>>,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response<TrackedBody<Self::Body>>, Infallible>> + 'static;

    /// The settings for a connection that opens now.
    fn config(&self) -> Arc<Config>;

    fn connection_limits(&self) -> &Arc<ConnectionLimits>;

    /// A head was malformed, too large or too late, and got a 4xx without becoming a request.
    fn on_unreadable_head(&self);

    fn on_accept_error(&self, error: &io::Error);
}

pub struct Connection<H: Handler> {
    pub handler: Rc<H>,
    pub per_connection: H::PerConnection,
    pub peer: Peer,
    pub(super) state: Rc<ConnectionState>,
    tunnel: Cell<Option<Box<Tunnel>>>,
    /// Requests that are followed to their response whether or not the client stays.
    followed: Cell<u32>,
    _counted: ClientCountGuard,
}

/// The app's side of a WebSocket, and the ticket of the request that opened it.
pub struct Tunnel {
    pub app: Upgraded,
    pub ticket: Ticket,
}

/// A request that has not been given its response.
pub struct OpenRequest {
    busy: Busy,
    is_http2: bool,
}

/// Counts a followed request until it is dropped.
pub struct Followed<'a>(&'a Cell<u32>);

impl<H: Handler> Connection<H> {
    pub(super) fn new(handler: Rc<H>, peer: Peer, state: Rc<ConnectionState>, counted: ClientCountGuard) -> Self {
        Self {
            handler,
            per_connection: H::PerConnection::default(),
            peer,
            state,
            tunnel: Cell::new(None),
            followed: Cell::new(0),
            _counted: counted,
        }
    }

    pub fn begin_request(&self, head: &Parts, body: Incoming, stall_timeout: Duration) -> (RequestBody, OpenRequest) {
        let has_body = !body.is_end_stream();
        let busy = self.state.on_request(has_body);
        let mut body = RequestBody::new(body, head, stall_timeout);
        if has_body {
            // An app may answer early and go on reading, so the body keeps the connection busy too.
            let busy = self.state.busy();
            body.on_received(move || busy.state().on_request_body_received());
        }
        (body, OpenRequest { busy, is_http2: head.version == Version::HTTP_2 })
    }

    /// The response as hyper is to send it. `body_is_read` is whether anyone reads the rest of the
    /// request's body.
    pub fn respond(
        &self,
        request: OpenRequest,
        mut response: Response<H::Body>,
        body_is_read: bool,
    ) -> Response<TrackedBody<H::Body>> {
        // A body that is left unread cannot be told from the next request.
        let closes = self.handler.connection_limits().is_draining() || (!body_is_read && self.state.has_unread_body());
        if closes && !request.is_http2 && response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response.map(|body| TrackedBody::new(body, request.busy))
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

    pub fn follow_request(&self) -> Followed<'_> {
        self.followed.update(|count| count + 1);
        Followed(&self.followed)
    }
}

impl Drop for Followed<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}
