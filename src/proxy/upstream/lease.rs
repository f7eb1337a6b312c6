//! A connection that is carrying a response, and where it goes when that ends.

use std::{
    cell::{Cell, OnceCell},
    net::IpAddr,
    pin::Pin,
    rc::{Rc, Weak},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::{task::spawn_local, time::sleep};

use super::{connection::UpstreamConnection, pool::Pool};
use crate::{algorithm::Timestamp, proxy::transport::Upgraded};

/// Where a client's connection keeps an upstream connection that its client has logged in, as NTLM
/// does. It takes no allocation until there is one.
#[derive(Default)]
pub struct Affinity(OnceCell<Rc<Cell<Option<LoggedIn>>>>);

struct LoggedIn {
    connection: UpstreamConnection,
    /// It leads to this pool's upstream, so it is of no use after a reload or on another route.
    pool: Weak<Pool>,
}

/// Dropping a lease closes its connection.
pub struct Lease {
    connection: UpstreamConnection,
    pool: Rc<Pool>,
    /// Present if the connection has an owner, and so must not go back to the pool.
    affinity: Option<Rc<Cell<Option<LoggedIn>>>>,
    is_reusable: bool,
}

/// An app's response body. Its connection is kept for another request if it is read to the end.
pub struct LeasedBody {
    body: Incoming,
    lease: Option<Lease>,
    /// When the head came. The connection counts as idle from then, which saves reading the clock.
    head_at: Timestamp,
}

impl Affinity {
    /// The logged-in connection, if it is this client's. A proxy in front may carry many clients on one.
    pub(super) fn take(&self, pool: &Rc<Pool>, client: IpAddr) -> Option<UpstreamConnection> {
        let kept = self.0.get()?;
        let logged_in = kept.take()?;
        if logged_in.pool.as_ptr() == Rc::as_ptr(pool) && logged_in.connection.owner == Some(client) {
            return Some(logged_in.connection);
        }
        kept.set(Some(logged_in));
        None
    }
}

impl Lease {
    pub(super) fn new(connection: UpstreamConnection, pool: Rc<Pool>, affinity: &Affinity, is_reusable: bool) -> Self {
        let affinity = connection.owner.is_some().then(|| affinity.0.get_or_init(Rc::default).clone());
        Self { connection, pool, affinity, is_reusable }
    }

    /// Ties the lease to the body of the response whose head came at `head_at`.
    pub fn carry(self, body: Incoming, head_at: Timestamp) -> LeasedBody {
        LeasedBody { body, lease: Some(self), head_at }
    }

    /// The app's side of a WebSocket, after its 101.
    pub async fn upgrade(self) -> Option<Upgraded> {
        self.connection.upgrade().await
    }

    fn end(self, idle_since: Timestamp) {
        self.connection.resume();
        if self.connection.socket.request_body().is_some() {
            spawn_local(finish_sending(self.connection, self.pool.upstream.timeouts.stall));
        } else if !self.is_reusable {
            drop(self.connection);
        } else if let Some(affinity) = self.affinity {
            affinity.set(Some(LoggedIn { connection: self.connection, pool: Rc::downgrade(&self.pool) }));
        } else {
            self.pool.put_idle(self.connection, idle_since);
        }
    }
}

/// Keeps a connection whose app answered early, for as long as the app goes on reading the request.
async fn finish_sending(connection: UpstreamConnection, stall_timeout: Duration) {
    const CHECK_EVERY: Duration = Duration::from_millis(250);
    while connection
        .socket
        .request_body()
        .is_some_and(|progress| !progress.has_failed() && progress.waiting_for_app_since().elapsed() < stall_timeout)
    {
        sleep(CHECK_EVERY).await;
    }
    // For what hyper has taken and not yet written.
    sleep(CHECK_EVERY).await;
}

impl LeasedBody {
    /// Tells the app that the client has left.
    pub fn close_sending(&mut self) {
        if let Some(lease) = &mut self.lease {
            lease.is_reusable = false;
            lease.connection.close_sending();
        }
    }

    fn end_lease(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.end(self.head_at);
        }
    }
}

impl Body for LeasedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        if let Some(lease) = &self.lease {
            lease.connection.resume();
        }
        let next = Pin::new(&mut self.body).poll_frame(cx);
        match (&next, &self.lease) {
            (Poll::Ready(None), _) => self.end_lease(),
            (Poll::Ready(Some(Ok(frame))), Some(lease)) if !self.body.is_end_stream() => {
                if let Some(part) = frame.data_ref() {
                    lease.connection.pause(part);
                }
            }
            _ => {}
        }
        next
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for LeasedBody {
    fn drop(&mut self) {
        // Hyper does not poll a body that has said that it is at its end.
        if self.body.is_end_stream() {
            self.end_lease();
        }
    }
}
