//! A client's stream, noting what moves through it.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, UnixStream},
};

use super::activity::Activity;

/// The most that hyper buffers in each direction of a connection.
pub const MAX_BUFFER: usize = 128 * 1024;

/// A write up to this size on HTTP/2 may only answer a ping, which is no progress.
const MAX_ACKNOWLEDGEMENT: usize = 64;

/// TCP, TLS or a Unix socket.
pub trait Io: AsyncRead + AsyncWrite + Unpin + Send {
    fn tcp(&self) -> Option<&TcpStream> {
        None
    }
}

impl Io for TcpStream {
    fn tcp(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

impl Io for tokio_rustls::server::TlsStream<TcpStream> {
    fn tcp(&self) -> Option<&TcpStream> {
        Some(self.get_ref().0)
    }
}

impl Io for tokio_rustls::client::TlsStream<TcpStream> {}

impl Io for UnixStream {}

pub struct Socket {
    stream: Box<dyn Io>,
    /// Bytes that were read, and are to be read again.
    unread: Bytes,
    /// The end of a response, taken from hyper and not yet written.
    unwritten: Bytes,
    activity: Rc<Activity>,
}

impl Socket {
    pub fn new(stream: Box<dyn Io>, activity: Rc<Activity>) -> Self {
        Self { stream, unread: Bytes::new(), unwritten: Bytes::new(), activity }
    }

    /// Closes with a reset. To an HTTP/1.0 client, a plain close is the end of a whole body.
    pub fn reset(self) {
        let _ = self.stream.tcp().map(TcpStream::set_zero_linger);
    }

    /// Puts bytes back. They are copied, so that the buffer they are part of can be freed.
    pub fn unread(&mut self, bytes: &[u8]) {
        self.unread = [bytes, &self.unread].concat().into();
    }

    /// Waits for input, holding no buffer meanwhile. False if the client has closed.
    pub async fn has_input(&mut self) -> bool {
        !self.unread.is_empty()
            || poll_fn(|cx| {
                let mut space = [MaybeUninit::uninit(); 4096];
                let mut buffer = ReadBuf::uninit(&mut space);
                let read = ready!(Pin::new(&mut self.stream).poll_read(cx, &mut buffer));
                self.unread(buffer.filled());
                Poll::Ready(read.is_ok() && !self.unread.is_empty())
            })
            .await
    }

    fn poll_unwritten(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unwritten.is_empty() {
            let written = Pin::new(&mut self.stream).poll_write(cx, &self.unwritten);
            self.unwritten.advance(ready!(self.note_write(written))?);
        }
        Poll::Ready(Ok(()))
    }

    fn note_write(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        self.activity.blocked.set(written.is_pending());
        let moved = matches!(written, Poll::Ready(Ok(length)) if length > MAX_ACKNOWLEDGEMENT || !self.activity.multiplexed.get());
        self.activity.writes.update(|count| count.wrapping_add(moved.into()));
        written
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        } else {
            let length = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..length]);
            self.unread.advance(length);
        }
        self.activity.note_read();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_unwritten(cx))?;
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        // If a request offered an upgrade, even one that was declined, hyper ends the connection
        // without waiting for its last write. So the end of a response is taken off its hands.
        if written.is_pending() && self.activity.busy.get() == 0 && !self.activity.multiplexed.get() {
            self.unwritten = Bytes::copy_from_slice(bytes);
            return Poll::Ready(Ok(bytes.len()));
        }
        self.note_write(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_unwritten(cx))?;
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        self.note_write(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_unwritten(cx))?;
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        self.activity.unflushed.set(flushed.is_pending());
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
