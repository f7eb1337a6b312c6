//! A client's socket for as long as hyper speaks HTTP/1 on it, with what hyper does not do itself.

use std::{
    cell::Cell,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    socket::Socket,
    target::{self, Scan},
};
use crate::proxy::{
    capacity::{Allocation, sizes},
    read_limit::ReadLimit,
};

/// The most of an upload that is read at once.
const LARGEST_READ: usize = 64 * 1024 - 1;

/// The most reads of one request line that are looked at. Mending copies all of the line so far, so
/// one that trickles in must not be mended at every byte.
const MAX_LINE_READS: u8 = 16;

pub struct Http1Socket<'a> {
    socket: Socket,
    read_limit: ReadLimit,
    /// For hyper's state and buffers.
    memory: Allocation,
    watch: &'a LineWatch,
}

/// Looks at request lines as they are read, for a target that needs mending.
///
/// It frames nothing. When it sees such a line it withholds the read, and hyper is stopped. What
/// hyper then hands back starts where a request does, and is mended before a new hyper reads it.
#[derive(Default)]
pub struct LineWatch {
    /// How many requests came before the line that is being read.
    request: Cell<u32>,
    reads: Cell<u8>,
    has_withheld: Cell<bool>,
}

impl LineWatch {
    pub fn has_withheld(&self) -> bool {
        self.has_withheld.get()
    }

    /// Mends the request line at the start of the socket's unread bytes, if it was withheld or has not been looked at.
    pub fn mend(&self, socket: &mut Socket) {
        self.has_withheld.set(false);
        if !socket.unread.is_empty() {
            socket.unread = target::mend(&socket.unread).into();
            self.begin(socket.state.requests());
            if socket.unread.trim_ascii_start().contains(&b'\n') {
                self.reads.set(MAX_LINE_READS);
            }
        }
    }

    fn begin(&self, request: u32) {
        if self.request.replace(request) != request {
            self.reads.set(0);
        }
    }

    /// Takes a read between requests. True if it is to be withheld.
    fn withholds(&self, request: u32, read: &[u8]) -> bool {
        self.begin(request);
        if self.reads.get() >= MAX_LINE_READS {
            return false;
        }
        let scan = target::scan(read);
        self.reads.update(|reads| if scan == Scan::Clean { MAX_LINE_READS } else { reads + 1 });
        self.has_withheld.set(scan == Scan::Odd);
        self.has_withheld()
    }
}

impl<'a> Http1Socket<'a> {
    pub fn new(socket: Socket, memory: Allocation, watch: &'a LineWatch) -> Self {
        Self { socket, read_limit: ReadLimit::default(), memory, watch }
    }

    pub fn into_inner(self) -> Socket {
        self.socket.state.on_buffers_freed();
        self.socket
    }
}

impl AsyncRead for Http1Socket<'_> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { socket, read_limit, memory, watch } = self.get_mut();
        if watch.has_withheld() {
            // This task is about to stop hyper, so nothing need wake it.
            return Poll::Pending;
        }
        let is_new_head = socket.unread.is_empty() && socket.state.is_between_requests();
        let before = buffer.filled().len();
        let wants_more = ready!(read_limit.poll_read(socket, cx, buffer, LARGEST_READ))?;
        if is_new_head && watch.withholds(socket.state.requests(), &buffer.filled()[before..]) {
            socket.put_back(&buffer.filled()[before..]);
            buffer.set_filled(before);
            return Poll::Pending;
        }
        if wants_more && socket.state.has_unread_body() && memory.is_plentiful() {
            read_limit.raise();
            // Hyper grows this buffer in place, which leaves it twice the size that it reads.
            memory.resize(sizes::HTTP1 + 2 * read_limit.growth());
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Http1Socket<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    /// Hyper flushes each time that it runs, so this is also where a client's leaving is noticed.
    /// Hyper sees that only by reading, which it stops once it has any byte that it cannot yet use.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let state = &self.socket.state;
        if state.is_unanswered() && !state.is_read_blocked() && self.socket.has_client_left(cx) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
