//! One connection to an app, and the task that drives it.

use std::{
    cell::{Cell, OnceCell},
    future::poll_fn,
    net::IpAddr,
    rc::Rc,
    task::{Poll, Waker},
};

use bytes::Bytes;
use futures_util::FutureExt;
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::task::{JoinHandle, spawn_local};

use super::socket::{AppSocket, SocketState};
use crate::{
    algorithm::Timestamp,
    proxy::{
        request_body::RequestBody,
        transport::{Io, MAX_BUFFER, MAX_FIELDS, Upgraded},
    },
};

/// A connection to a member. Dropping it closes it.
pub struct UpstreamConnection {
    pub sender: SendRequest<RequestBody>,
    pub socket: Rc<SocketState>,
    pub member: usize,
    /// The client that has logged this connection in. It serves nobody else.
    pub owner: Option<IpAddr>,
    pub opened: Timestamp,
    pub idle_since: Timestamp,
    gate: Rc<ReadGate>,
    driver: JoinHandle<Option<Upgraded>>,
}

/// Keeps hyper from reading the next part of a response while the client has not taken the last. A
/// download then has one buffer, and not two.
#[derive(Default)]
struct ReadGate {
    is_paused: Cell<bool>,
    driver: OnceCell<Waker>,
    /// The driver had something to do during the pause.
    has_missed_wake: Cell<bool>,
    /// The last part, until hyper has read the next. Hyper then cannot reuse that buffer, and makes
    /// one of just the size that it needs. One that it grows in place ends up twice as large.
    last_part: Cell<Bytes>,
}

impl UpstreamConnection {
    pub async fn start(
        stream: Box<dyn Io>,
        socket: Rc<SocketState>,
        member: usize,
        now: Timestamp,
    ) -> hyper::Result<Self> {
        let mut builder = Builder::new();
        builder.title_case_headers(true).writev(false).max_headers(MAX_FIELDS).max_buf_size(MAX_BUFFER);
        builder.allow_spaces_after_header_name_in_responses(true).allow_obsolete_multiline_headers_in_responses(true);
        builder.ignore_invalid_headers_in_responses(true);
        let (sender, connection) = builder.handshake(TokioIo::new(AppSocket::new(stream, socket.clone()))).await?;
        let gate = Rc::<ReadGate>::default();
        let driver = spawn_local(drive(connection, gate.clone()));
        Ok(Self { sender, socket, member, owner: None, opened: now, idle_since: now, gate, driver })
    }

    /// Stops reading, since `part` is on its way to the client.
    pub fn pause(&self, part: &Bytes) {
        // An app that answers as it reads would wait for the rest of the request meanwhile.
        if self.socket.request_body().is_none() {
            self.gate.is_paused.set(true);
            self.gate.last_part.set(part.clone());
        }
    }

    pub fn resume(&self) {
        self.gate.is_paused.set(false);
        if self.gate.has_missed_wake.take() {
            self.wake_driver();
        }
    }

    /// Tells the app that the client has left. Its response can still be read.
    pub fn close_sending(&self) {
        self.socket.abandon();
        self.wake_driver();
    }

    fn wake_driver(&self) {
        if let Some(driver) = self.gate.driver.get() {
            driver.wake_by_ref();
        }
    }

    /// The stream, after a 101.
    pub async fn upgrade(mut self) -> Option<Upgraded> {
        (&mut self.driver).await.ok()?
    }
}

/// Left alone, hyper would wait for ever to write to an app that has stopped reading.
impl Drop for UpstreamConnection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

async fn drive(mut connection: Connection<TokioIo<AppSocket>, RequestBody>, gate: Rc<ReadGate>) -> Option<Upgraded> {
    let result = poll_fn(|cx| {
        gate.driver.get_or_init(|| cx.waker().clone());
        if gate.is_paused.get() {
            gate.has_missed_wake.set(true);
            return Poll::Pending;
        }
        let _last_part = gate.last_part.take();
        connection.poll_unpin(cx)
    });
    result.await.ok()?;
    let parts = connection.into_parts();
    parts.io.into_inner().into_upgraded(&parts.read_buf)
}
