//! A connection to an app as hyper reads and writes it, with what hyper does not do itself.

use std::{
    cell::{Cell, RefCell},
    io,
    pin::Pin,
    rc::{Rc, Weak},
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::framing::FramingCheck;
use crate::proxy::{
    capacity::{Account, Allocation, sizes},
    read_limit::{FIRST_BUFFER, ReadLimit},
    request_body::BodyProgress,
    transport::{Io, Upgraded},
};

/// The most of a response that is read at once, and so the most of it that a stalled download holds.
/// A little less makes large downloads take far more CPU: see `docs/performance.md`.
const LARGEST_READ: usize = 56 * 1024;

pub struct AppSocket {
    stream: Box<dyn Io>,
    state: Rc<SocketState>,
    read_limit: ReadLimit,
    /// How much larger than at first hyper's write buffer has become.
    write_growth: usize,
    /// A write has failed, so the app reads no more.
    is_broken: bool,
    /// The app has been told that nothing more comes.
    is_half_closed: bool,
    is_shut_down: bool,
}

/// What a socket shares with the exchange that uses it. The socket itself is hyper's.
pub struct SocketState {
    /// For the socket without hyper.
    base_memory: usize,
    memory: RefCell<Allocation>,
    descriptor: RefCell<Allocation>,
    framing: RefCell<FramingCheck>,
    /// Alive while the request's body is being sent.
    request_body: RefCell<Weak<BodyProgress>>,
    has_bad_framing: Cell<bool>,
    /// The response's client has left.
    is_abandoned: Cell<bool>,
}

impl SocketState {
    pub fn new(account: &Rc<Account>, descriptor: Allocation, is_tls: bool) -> Rc<Self> {
        let base_memory = if is_tls { sizes::TLS } else { 0 };
        Rc::new(Self {
            base_memory,
            memory: account.memory(base_memory + sizes::APP_CONNECTION).into(),
            descriptor: descriptor.into(),
            framing: RefCell::default(),
            request_body: RefCell::default(),
            has_bad_framing: Cell::new(false),
            is_abandoned: Cell::new(false),
        })
    }

    /// A request is about to be sent.
    pub fn on_request(&self, body: Option<&Rc<BodyProgress>>) {
        self.framing.borrow_mut().expect_head();
        self.request_body.replace(body.map(Rc::downgrade).unwrap_or_default());
    }

    pub fn request_body(&self) -> Option<Rc<BodyProgress>> {
        self.request_body.borrow().upgrade()
    }

    pub fn has_bad_framing(&self) -> bool {
        self.has_bad_framing.get()
    }

    /// Has the socket closed for sending when hyper next runs.
    pub fn abandon(&self) {
        self.is_abandoned.set(true);
    }

    /// Counts the connection on another account.
    pub fn move_to(&self, account: &Rc<Account>) {
        self.memory.borrow_mut().move_to(account);
        self.descriptor.borrow_mut().move_to(account);
    }
}

impl AppSocket {
    pub fn new(stream: Box<dyn Io>, state: Rc<SocketState>) -> Self {
        Self {
            stream,
            state,
            read_limit: ReadLimit::default(),
            write_growth: 0,
            is_broken: false,
            is_half_closed: false,
            is_shut_down: false,
        }
    }

    /// The stream of a connection that hyper has left open, which it does only after a 101.
    pub fn into_upgraded(self, unread: &[u8]) -> Option<Upgraded> {
        if self.is_shut_down {
            return None;
        }
        let mut memory = self.state.memory.borrow_mut().split_off();
        memory.resize(self.state.base_memory);
        let descriptor = self.state.descriptor.borrow_mut().split_off();
        Some(Upgraded { stream: self.stream, unread: unread.into(), _allocations: [memory, descriptor] })
    }

    fn count_memory(&self) {
        let buffers = sizes::APP_CONNECTION + self.read_limit.growth() + self.write_growth;
        self.state.memory.borrow_mut().resize(self.state.base_memory + buffers);
    }

    /// An app may answer and close without reading all of the request. Hyper gives up at the first
    /// write that fails, and the answer would be lost. So the rest is discarded, and reading finds
    /// either the answer or the failure.
    fn discarding_on_error<T>(&mut self, polled: Poll<io::Result<T>>, discarded: T) -> Poll<io::Result<T>> {
        if let Some(body) = self.state.request_body() {
            body.app_is_behind.set(polled.is_pending());
        }
        Poll::Ready(Ok(ready!(polled).unwrap_or_else(|_| {
            self.is_broken = true;
            discarded
        })))
    }
}

impl AsyncRead for AppSocket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let state = &this.state;
        let before = buffer.filled().len();
        let wants_more = ready!(this.read_limit.poll_read(&mut this.stream, cx, buffer, LARGEST_READ))?;
        let checked = state.framing.borrow_mut().check(&buffer.filled()[before..]);
        checked.inspect_err(|_| state.has_bad_framing.set(true))?;
        if wants_more && state.memory.borrow().is_plentiful() {
            this.read_limit.raise();
            this.count_memory();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for AppSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // Hyper's buffer grows by doubling, to fit the most that it has had to write at once.
        if bytes.len() > FIRST_BUFFER + self.write_growth {
            self.write_growth = bytes.len().next_power_of_two() - FIRST_BUFFER;
            self.count_memory();
        }
        if self.is_broken {
            return Poll::Ready(Ok(bytes.len()));
        }
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.discarding_on_error(written, bytes.len())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_broken || self.is_half_closed {
            return Poll::Ready(Ok(()));
        }
        // Hyper flushes whenever the body has nothing for it, and has written all that came before.
        if self.state.is_abandoned.get() || self.state.request_body().is_some_and(|body| body.has_failed()) {
            let _ = ready!(Pin::new(&mut self.stream).poll_shutdown(cx));
            self.is_half_closed = true;
            return Poll::Ready(Ok(()));
        }
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        self.discarding_on_error(flushed, ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shut_down = true;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
