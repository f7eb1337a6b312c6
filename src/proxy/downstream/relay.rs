//! Carrying a WebSocket's bytes.

use std::{
    future::poll_fn,
    io,
    mem::MaybeUninit,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::socket::Socket;
use crate::proxy::{
    capacity::{Account, Allocation, sizes},
    transport::Upgraded,
};

const LARGEST_READ: usize = 16 * 1024;

/// Carries bytes both ways until either side closes.
pub async fn relay(mut client: Socket, app: Upgraded, account: &Rc<Account>) {
    let Upgraded { stream: mut app, unread, _allocations } = app;
    let _memory = account.memory(sizes::TUNNEL);
    let mut to_app = Direction { unwritten: Bytes::new(), has_ended: false, memory: account.memory(0) };
    let mut to_client = Direction { unwritten: unread.into(), has_ended: false, memory: account.memory(0) };
    poll_fn(|cx| {
        let has_ended = to_app.poll_copy(cx, &mut client, &mut app).is_ready()
            || to_client.poll_copy(cx, &mut app, &mut client).is_ready();
        if has_ended { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// It reads onto the stack, so an idle WebSocket has no buffer, which `tokio::io::copy` would keep.
struct Direction {
    /// What was read, and the other side has not taken.
    unwritten: Bytes,
    has_ended: bool,
    memory: Allocation,
}

impl Direction {
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        let mut to = Pin::new(to);
        loop {
            while !self.unwritten.is_empty() {
                match ready!(to.as_mut().poll_write(cx, &self.unwritten))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    written => self.unwritten.advance(written),
                }
            }
            self.keep(&[]);
            ready!(to.as_mut().poll_flush(cx))?;
            if self.has_ended {
                return Poll::Ready(Ok(()));
            }
            let mut space = [MaybeUninit::uninit(); LARGEST_READ];
            let mut buffer = ReadBuf::uninit(&mut space);
            ready!(Pin::new(&mut *from).poll_read(cx, &mut buffer))?;
            let read = buffer.filled();
            self.has_ended = read.is_empty();
            if !self.has_ended {
                let written = match to.as_mut().poll_write(cx, read)? {
                    Poll::Ready(written) => written,
                    Poll::Pending => 0,
                };
                self.keep(&read[written..]);
            }
        }
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.unwritten = Bytes::copy_from_slice(bytes);
        self.memory.resize(bytes.len());
    }
}
