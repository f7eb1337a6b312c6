//! Deciding how large hyper's read buffer gets.
//!
//! Hyper doubles that buffer whenever a read fills it. Its own bound is also the bound on a head, and
//! so too high for bodies. Reading one byte less than the buffer has room for keeps it as it is.

use std::{
    io,
    pin::pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

/// The buffer that hyper starts with.
pub const FIRST_BUFFER: usize = 8 * 1024;

/// The buffer stays at this size until [`PROVEN`] bytes have passed. The kernel takes nearly that many
/// for a peer that reads nothing, so such a peer is never given a large buffer.
const SMALL_BUFFER: usize = 16 * 1024;
const PROVEN: usize = 320 * 1024;

pub struct ReadLimit {
    /// The size that hyper's buffer may have.
    buffer: usize,
    bytes_read: usize,
}

impl Default for ReadLimit {
    fn default() -> Self {
        Self { buffer: FIRST_BUFFER, bytes_read: 0 }
    }
}

impl ReadLimit {
    /// Reads at most `largest` bytes. True if a larger buffer would be worth having.
    pub fn poll_read(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
        largest: usize,
    ) -> Poll<io::Result<bool>> {
        let limit = largest.min(self.buffer - 1);
        let before = buffer.filled().len();
        ready!(pin!(stream.take(limit as u64)).poll_read(cx, buffer))?;
        let length = buffer.filled().len() - before;
        self.bytes_read = self.bytes_read.saturating_add(length);
        Poll::Ready(Ok(length == limit && limit < largest && (self.buffer < SMALL_BUFFER || self.bytes_read > PROVEN)))
    }

    /// Lets the buffer double.
    pub fn raise(&mut self) {
        self.buffer *= 2;
    }

    /// How much larger than at first the buffer may be.
    pub fn growth(&self) -> usize {
        self.buffer - FIRST_BUFFER
    }
}
