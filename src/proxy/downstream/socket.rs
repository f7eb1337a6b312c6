//! A client's stream, which reports what moves through it to the connection's state.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::state::ConnectionState;
use crate::proxy::transport::Io;

pub struct Socket {
    stream: Box<dyn Io>,
    /// Bytes that were read, and are to be read again.
    unread: Bytes,
    /// The end of a response, taken from hyper and not yet written.
    unwritten: Bytes,
    state: Rc<ConnectionState>,
}

impl Socket {
    pub fn new(stream: Box<dyn Io>, state: Rc<ConnectionState>) -> Self {
        Self { stream, unread: Bytes::new(), unwritten: Bytes::new(), state }
    }

    /// Closes with a reset. To an HTTP/1.0 client, a plain close is the end of a whole body.
    pub fn reset(self) {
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

    fn poll_into_unread(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut space = [MaybeUninit::uninit(); 4096];
        let mut buffer = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut buffer))?;
        self.put_back(buffer.filled());
        Poll::Ready(Ok(()))
    }

    fn poll_unwritten(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unwritten.is_empty() {
            let written = Pin::new(&mut self.stream).poll_write(cx, &self.unwritten);
            self.state.on_write(&written);
            self.unwritten.advance(ready!(written)?);
        }
        Poll::Ready(Ok(()))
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
        self.state.on_read();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_unwritten(cx))?;
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        // If a request offered an upgrade, even one that was declined, hyper ends the connection
        // without waiting for its last write. So the end of a response is taken off its hands.
        if written.is_pending() && self.state.is_between_http1_requests() {
            self.unwritten = Bytes::copy_from_slice(bytes);
            return Poll::Ready(Ok(bytes.len()));
        }
        self.state.on_write(&written);
        written
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_unwritten(cx))?;
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        self.state.on_write(&written);
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_unwritten(cx))?;
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        self.state.on_flush(&flushed);
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
