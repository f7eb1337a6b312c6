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

pub struct ReadLimit {
    /// The size that hyper's buffer may have.
    buffer: usize,
}

impl Default for ReadLimit {
    fn default() -> Self {
        Self { buffer: FIRST_BUFFER }
    }
}

impl ReadLimit {
    /// Reads at most `largest` bytes. True if a larger buffer would have let it read more.
    pub fn poll_read(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
        largest: usize,
    ) -> Poll<io::Result<bool>> {
        let limit = largest.min(self.buffer - 1);
        let before = buffer.filled().len();
        ready!(pin!(stream.take(limit as u64)).poll_read(cx, buffer))?;
        Poll::Ready(Ok(buffer.filled().len() - before == limit && limit < largest))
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
