//! What a client's connection is doing.
//!
//! Its socket, requests and bodies report events here, which only set flags. The connection's timer
//! reads the [`Phase`] that follows from them, so a request costs no clock reading and no timer.

use std::{cell::Cell, io, rc::Rc, task::Poll};

/// A write up to this size on HTTP/2 may only answer a ping, which is no progress.
const MAX_ACKNOWLEDGEMENT: usize = 64;

#[derive(Default)]
pub struct ConnectionState {
    is_http2: Cell<bool>,
    /// Requests and bodies that have not ended.
    busy: Cell<u32>,
    /// Requests so far. It wraps round to one.
    requests: Cell<u32>,
    /// Writes so far that were more than an acknowledgement. It wraps.
    writes: Cell<u32>,
    /// The last write had to wait.
    write_is_blocked: Cell<bool>,
    /// TLS holds bytes that it could not write.
    flush_is_blocked: Cell<bool>,
    /// Bytes of a head have come since the last request ended.
    head_has_begun: Cell<bool>,
    /// The client may still be sending the latest request's body.
    body_is_unread: Cell<bool>,
    /// The client has been told to go. All that is left is to send what HTTP/2 has buffered.
    is_going_away: Cell<bool>,
    /// Set by the response body that was polled last.
    response_waits_for: Cell<Option<WaitsFor>>,
}

/// What the connection is waiting for. Each count changes whenever it has made progress.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// For a handshake, or the rest of a request's head.
    Head { requests: u32 },
    /// For a request or a body, which have timeouts of their own.
    Busy,
    /// For the client to take what is written to it.
    Stalled { writes: u32 },
    /// For another request.
    Idle { requests: u32 },
}

/// Who must act next for a response to go on.
#[derive(Clone, Copy)]
pub enum WaitsFor {
    /// Hyper has a part to send, and asks for the next only once the client has taken it.
    Client,
    App,
}

/// Keeps a connection from counting as idle.
pub struct Busy(Rc<ConnectionState>);

impl ConnectionState {
    pub fn on_http2(&self) {
        self.is_http2.set(true);
    }

    pub fn on_read(&self) {
        // On HTTP/2, bytes between requests are not the start of one.
        self.head_has_begun.set(self.is_between_http1_requests());
    }

    pub fn on_write(&self, result: &Poll<io::Result<usize>>) {
        self.write_is_blocked.set(result.is_pending());
        if let Poll::Ready(Ok(length)) = *result
            && (length > MAX_ACKNOWLEDGEMENT || !self.is_http2.get())
        {
            self.writes.update(|count| count.wrapping_add(1));
        }
    }

    pub fn on_flush(&self, result: &Poll<io::Result<()>>) {
        self.flush_is_blocked.set(result.is_pending());
    }

    /// A request's head has come. The request lasts until the guard is dropped.
    pub fn on_request(self: &Rc<Self>, has_body: bool) -> Busy {
        self.requests.update(|count| count.wrapping_add(1).max(1));
        self.head_has_begun.set(false);
        self.body_is_unread.set(has_body);
        self.busy()
    }

    pub fn on_request_body_received(&self) {
        self.body_is_unread.set(false);
    }

    pub fn on_response_progress(&self, waits_for: WaitsFor) {
        self.response_waits_for.set(Some(waits_for));
    }

    pub fn on_go_away(&self) {
        // Before its first request, a connection stays under the timeout for a head.
        self.is_going_away.set(self.has_had_a_request());
    }

    /// For something other than a request that keeps the connection in use.
    pub fn busy(self: &Rc<Self>) -> Busy {
        self.busy.update(|count| count + 1);
        Busy(self.clone())
    }

    pub fn phase(&self) -> Phase {
        let requests = self.requests.get();
        let writes = self.writes.get();
        if self.write_is_blocked.get() || self.flush_is_blocked.get() {
            Phase::Stalled { writes }
        } else if self.busy.get() > 0 {
            Phase::Busy
        } else if self.is_going_away.get() {
            Phase::Stalled { writes }
        } else if requests == 0 || self.head_has_begun.get() {
            Phase::Head { requests }
        } else {
            Phase::Idle { requests }
        }
    }

    pub fn has_had_a_request(&self) -> bool {
        self.requests.get() > 0
    }

    pub fn has_unread_body(&self) -> bool {
        self.body_is_unread.get()
    }

    pub fn is_between_http1_requests(&self) -> bool {
        self.busy.get() == 0 && !self.is_http2.get()
    }

    /// What a response has reported since this was last asked, if any has.
    pub fn take_response_progress(&self) -> Option<WaitsFor> {
        self.response_waits_for.take()
    }
}

impl Busy {
    pub fn state(&self) -> &ConnectionState {
        &self.0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.busy.update(|count| count - 1);
    }
}
