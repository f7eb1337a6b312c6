//! What a client's connection is doing.
//!
//! Its socket, requests and bodies report events here, which only set flags and counts. The connection's timer
//! reads the [`Phase`] that follows from them, so a request costs no clock reading and no timer.

use std::{
    cell::{Cell, RefCell},
    io,
    rc::Rc,
    task::Poll,
};

use crate::proxy::{
    capacity::{Account, Allocation},
    read_limit::FIRST_BUFFER,
    transport::MAX_HEAD_BYTES,
};

/// A write up to this size on HTTP/2 may only answer a ping, which is no progress.
const MAX_ACKNOWLEDGEMENT: usize = 64;

/// The longest that rustls takes.
const MAX_TLS_MESSAGE: usize = 64 * 1024;

pub struct ConnectionState {
    is_http2: Cell<bool>,
    /// Requests and bodies that have not ended.
    busy: Cell<u32>,
    /// Parts of responses that hyper has been given, and has not written.
    unsent: Cell<u32>,
    /// Requests so far. It wraps round to one.
    requests: Cell<u32>,
    /// The bytes of all writes that were more than an acknowledgement.
    written: Cell<u64>,
    /// The bytes of all reads while a request's body was due.
    uploaded: Cell<u64>,
    /// The bytes that have come since the last request, other than its body.
    head_bytes: Cell<usize>,
    /// For the buffer that the longest head so far has left behind.
    head_memory: RefCell<Allocation>,
    /// For what TLS has read since it last gave any bytes on.
    encrypted_memory: RefCell<Allocation>,
    /// The length of the last write.
    last_written: Cell<usize>,
    /// For what TLS has taken of that, while it cannot write it.
    unflushed_memory: RefCell<Allocation>,
    /// False during a turn in which the client's input is to stay with the kernel.
    may_read: Cell<bool>,
    /// In such a turn, a read has found that there is some.
    has_input_waiting: Cell<bool>,
    is_closed: Cell<bool>,
    /// The last read had to wait.
    read_is_blocked: Cell<bool>,
    /// The last write had to wait.
    write_is_blocked: Cell<bool>,
    /// TLS holds bytes that it could not write.
    flush_is_blocked: Cell<bool>,
    /// The client may still be sending the latest request's body.
    body_is_unread: Cell<bool>,
    /// The latest request has no response yet.
    is_unanswered: Cell<bool>,
    /// Set by the response body that was polled last.
    response_waits_for: Cell<Option<WaitsFor>>,
}

/// What the connection is waiting for. Each count changes whenever it has made progress.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// For a handshake, or the rest of a request's head.
    Head { requests: u32 },
    /// For the app.
    Busy,
    /// For the client to send a body, or to open a stream's window. Those have timeouts of their own.
    Transferring { bytes: u64 },
    /// For the client to take what is written to it.
    Stalled { written: u64 },
    /// For another request.
    Idle { requests: u32 },
}

/// Who must act next for a response to go on.
#[derive(Clone, Copy)]
pub enum WaitsFor {
    /// Hyper has a part to send, and is given the next only once the client has taken it.
    Client,
    App,
}

/// Keeps a connection from counting as idle.
pub struct Busy(Rc<ConnectionState>);

/// Counts a part of a response until it has been written.
pub struct Unsent(Rc<ConnectionState>);

impl ConnectionState {
    pub fn new(account: &Rc<Account>) -> Self {
        Self {
            is_http2: Cell::new(false),
            busy: Cell::new(0),
            unsent: Cell::new(0),
            requests: Cell::new(0),
            written: Cell::new(0),
            uploaded: Cell::new(0),
            head_bytes: Cell::new(0),
            head_memory: account.memory(0).into(),
            encrypted_memory: account.memory(0).into(),
            last_written: Cell::new(0),
            unflushed_memory: account.memory(0).into(),
            may_read: Cell::new(true),
            has_input_waiting: Cell::new(false),
            is_closed: Cell::new(false),
            read_is_blocked: Cell::new(false),
            write_is_blocked: Cell::new(false),
            flush_is_blocked: Cell::new(false),
            body_is_unread: Cell::new(false),
            is_unanswered: Cell::new(false),
            response_waits_for: Cell::new(None),
        }
    }

    pub fn on_http2(&self) {
        self.is_http2.set(true);
    }

    pub fn set_may_read(&self, may_read: bool) {
        self.may_read.set(may_read);
        self.has_input_waiting.set(false);
    }

    /// If not, the task has been woken already, so a read can be left pending.
    pub fn may_read(&self) -> bool {
        self.may_read.get()
    }

    pub fn on_input_waiting(&self) {
        self.has_input_waiting.set(true);
    }

    pub fn has_input_waiting(&self) -> bool {
        self.has_input_waiting.get()
    }

    pub fn on_closed(&self) {
        self.is_closed.set(true);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.get()
    }

    pub fn on_encrypted_read(&self, length: usize) {
        let mut memory = self.encrypted_memory.borrow_mut();
        // Its buffer grows by doubling.
        let amount = memory.amount() + 2 * length;
        memory.resize(amount.min(2 * MAX_TLS_MESSAGE));
    }

    pub fn on_read(&self, length: usize) {
        self.encrypted_memory.borrow_mut().resize(0);
        self.read_is_blocked.set(false);
        if self.body_is_unread.get() && self.busy.get() > 0 {
            self.uploaded.update(|bytes| bytes + length as u64);
        } else if self.is_http2.get() || self.busy.get() == 0 {
            self.head_bytes.update(|bytes| MAX_HEAD_BYTES.min(bytes + length));
            if self.head_bytes.get() > FIRST_BUFFER / 2 {
                // The buffer grows by doubling.
                self.head_memory.borrow_mut().raise_to(2 * self.head_bytes.get());
            }
        }
    }

    pub fn on_read_blocked(&self) {
        self.read_is_blocked.set(true);
    }

    /// Hyper's buffers have been freed. What they held of a head will be read again.
    pub fn on_buffers_freed(&self) {
        self.head_bytes.set(0);
        self.head_memory.borrow_mut().resize(0);
    }

    pub fn on_write(&self, result: &Poll<io::Result<usize>>) {
        self.write_is_blocked.set(result.is_pending());
        if let Poll::Ready(Ok(length)) = *result
            && (length > MAX_ACKNOWLEDGEMENT || !self.is_http2.get())
        {
            self.written.update(|bytes| bytes + length as u64);
            self.last_written.set(length);
        }
    }

    pub fn on_flush(&self, result: &Poll<io::Result<()>>) {
        if self.flush_is_blocked.replace(result.is_pending()) != result.is_pending() {
            self.unflushed_memory.borrow_mut().resize(if result.is_pending() { self.last_written.get() } else { 0 });
        }
    }

    /// A request's head has come. The request lasts until the guard is dropped.
    pub fn on_request(self: &Rc<Self>, has_body: bool) -> Busy {
        self.requests.update(|count| count.wrapping_add(1).max(1));
        self.head_bytes.set(0);
        self.body_is_unread.set(has_body);
        self.is_unanswered.set(true);
        self.busy()
    }

    pub fn on_request_body_received(&self) {
        self.body_is_unread.set(false);
    }

    pub fn on_response(&self) {
        self.is_unanswered.set(false);
        // Hyper has the head to send.
        self.on_response_progress(WaitsFor::Client);
    }

    pub fn on_response_progress(&self, waits_for: WaitsFor) {
        self.response_waits_for.set(Some(waits_for));
    }

    /// For something other than a request that keeps the connection in use.
    pub fn busy(self: &Rc<Self>) -> Busy {
        self.busy.update(|count| count + 1);
        Busy(self.clone())
    }

    pub fn phase(&self) -> Phase {
        let requests = self.requests.get();
        let written = self.written.get();
        let is_busy = self.busy.get() > 0;
        let has_unsent = self.unsent.get() > 0;
        if self.is_write_blocked() || (has_unsent && !is_busy) {
            Phase::Stalled { written }
        } else if is_busy && (has_unsent || (self.body_is_unread.get() && self.read_is_blocked.get())) {
            Phase::Transferring { bytes: written + self.uploaded.get() }
        } else if is_busy {
            Phase::Busy
        } else if requests == 0 || (self.head_bytes.get() > 0 && !self.is_http2.get()) {
            // On HTTP/2, bytes between requests are not the start of one.
            Phase::Head { requests }
        } else {
            Phase::Idle { requests }
        }
    }

    pub fn is_write_blocked(&self) -> bool {
        self.write_is_blocked.get() || self.flush_is_blocked.get()
    }

    pub fn is_flush_blocked(&self) -> bool {
        self.flush_is_blocked.get()
    }

    pub fn is_read_blocked(&self) -> bool {
        self.read_is_blocked.get()
    }

    pub fn is_unanswered(&self) -> bool {
        self.is_unanswered.get()
    }

    pub fn requests(&self) -> u32 {
        self.requests.get()
    }

    /// Requests and bodies that have not ended.
    pub fn open(&self) -> u32 {
        self.busy.get()
    }

    pub fn written(&self) -> u64 {
        self.written.get()
    }

    pub fn has_unread_body(&self) -> bool {
        self.body_is_unread.get()
    }

    /// Whether the next bytes from an HTTP/1 client can only belong to a head.
    pub fn is_between_requests(&self) -> bool {
        self.busy.get() == 0 && !self.body_is_unread.get()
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

    pub fn unsent(&self) -> Unsent {
        self.0.unsent.update(|count| count + 1);
        Unsent(self.0.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.busy.update(|count| count - 1);
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.0.unsent.update(|count| count - 1);
    }
}
