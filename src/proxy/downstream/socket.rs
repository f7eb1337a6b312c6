//! A client's stream, which reports what moves through it to the connection's state.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use super::state::ConnectionState;
use crate::proxy::transport::Io;

/// After reading so much without waiting, a connection lets the thread's others run. Tokio would
/// allow megabytes, which as tiny HTTP/2 frames take tens of milliseconds.
const BYTES_IN_A_TURN: usize = 64 * 1024;

pub struct Socket {
    stream: Box<dyn Io>,
    /// Bytes that were read, and are to be read again.
    pub unread: Bytes,
    pub state: Rc<ConnectionState>,
    read_in_turn: usize,
}

impl Socket {
    pub fn new(stream: Box<dyn Io>, state: Rc<ConnectionState>) -> Self {
        Self { stream, unread: Bytes::new(), state, read_in_turn: 0 }
    }

    /// Has it close with a reset. To an HTTP/1.0 client, a plain close is the end of a whole body.
    /// It also frees what the kernel has not sent.
    pub fn reset_on_close(&self) {
        if let Some(tcp) = self.stream.tcp() {
            let _ = tcp.set_zero_linger();
        }
    }

    /// Puts bytes back. They are copied, so that the buffer they are part of can be freed.
    pub fn put_back(&mut self, bytes: &[u8]) {
        self.unread = [bytes, &self.unread].concat().into();
    }

    /// Waits for input, holding no buffer meanwhile. False if the client has closed.
    pub async fn wait_for_input(&mut self) -> bool {
        if self.unread.is_empty() && poll_fn(|cx| self.poll_into_unread(cx)).await.is_err() {
            return false;
        }
        !self.unread.is_empty()
    }

    /// In a turn without reading, it only notes whether the kernel holds any input.
    fn poll_may_read(&self) -> Poll<()> {
        if self.state.may_read() {
            return Poll::Ready(());
        }
        let peek = |tcp| SockRef::from(tcp).peek(&mut [MaybeUninit::uninit()]);
        if let Some(Ok(1..)) = self.stream.tcp().map(peek) {
            self.state.on_input_waiting();
        }
        Poll::Pending
    }

    fn poll_into_unread(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_may_read());
        let mut space = [MaybeUninit::uninit(); 4096];
        let mut buffer = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut buffer))?;
        self.put_back(buffer.filled());
        Poll::Ready(Ok(()))
    }

    /// TLS is given more only when it has written what it has. It would encrypt up to 64 KB ahead.
    fn poll_unflushed(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.state.is_flush_blocked() { self.poll_flush(cx) } else { Poll::Ready(Ok(())) }
    }

    /// Whether the client has closed, however much of what it sent is still to be read.
    pub fn has_client_left(&self, cx: &mut Context<'_>) -> bool {
        let Some(tcp) = self.stream.tcp() else { return false };
        // The first has the task woken when more comes, and the second tells what has come.
        tcp.poll_read_ready(cx).is_ready()
            && matches!(pin!(tcp.ready(Interest::READABLE)).poll(cx), Poll::Ready(Ok(ready)) if ready.is_read_closed())
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_may_read());
        if self.read_in_turn >= BYTES_IN_A_TURN {
            self.read_in_turn = 0;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        if !self.unread.is_empty() {
            let length = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..length]);
            self.unread.advance(length);
            if self.unread.is_empty() {
                self.unread = Bytes::new();
            }
        } else if Pin::new(&mut self.stream).poll_read(cx, buffer)?.is_pending() {
            self.read_in_turn = 0;
            self.state.on_read_blocked();
            return Poll::Pending;
        }
        let length = buffer.filled().len() - before;
        self.read_in_turn += length;
        self.state.on_read(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_unflushed(cx))?;
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.state.on_write(&written);
        written
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_unflushed(cx))?;
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        self.state.on_write(&written);
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        self.state.on_flush(&flushed);
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.state.on_closed();
        // A client that was not taking what it was sent must not leave that with the kernel for minutes.
        if self.state.is_write_blocked() {
            self.reset_on_close();
        }
    }
}
