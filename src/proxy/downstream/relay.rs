//! Carrying a WebSocket's bytes.

use std::{
    any::Any,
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
use crate::{
    limiter::Pacer,
    proxy::{
        capacity::{Account, Allocation, sizes},
        open_streams::BanWatch,
        transport::Upgraded,
    },
};

const LARGEST_READ: usize = 16 * 1024;

/// The app's side of a WebSocket, and what applies to it.
pub struct Tunnel {
    pub app: Upgraded,
    pub to_app: Option<Box<Pacer>>,
    pub to_client: Option<Box<Pacer>>,
    pub ban: BanWatch,
    /// The places that last as long as it does.
    pub held: Box<dyn Any>,
}

/// Carries bytes both ways until either side closes, or the client is banned.
pub async fn relay(mut client: Socket, tunnel: Tunnel, account: &Rc<Account>) {
    let Tunnel { app, to_app, to_client, ban, held: _held } = tunnel;
    let Upgraded { stream: mut app, unread, _allocations } = app;
    let _memory = account.memory(sizes::TUNNEL);
    let mut to_app = Direction::new(to_app, account);
    let mut to_client = Direction::new(to_client, account);
    to_client.keep(&unread);
    drop(unread);
    poll_fn(|cx| {
        let has_ended = ban.poll(cx).is_ready()
            || to_app.poll_copy(cx, &mut client, &mut app).is_ready()
            || to_client.poll_copy(cx, &mut app, &mut client).is_ready();
        if has_ended { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// It reads onto the stack, so an idle WebSocket has no buffer, which `tokio::io::copy` would keep.
struct Direction {
    /// What was read, and the other side has not taken.
    unwritten: Bytes,
    /// Holds what comes after that, if `bandwidth` applies.
    pacer: Option<Box<Pacer>>,
    has_ended: bool,
    /// A write has failed, so the rest is discarded. What that side sent before it closed is still to be
    /// carried the other way, and it is the end of that which ends the WebSocket.
    is_broken: bool,
    memory: Allocation,
}

impl Direction {
    fn new(pacer: Option<Box<Pacer>>, account: &Rc<Account>) -> Self {
        Self { unwritten: Bytes::new(), pacer, has_ended: false, is_broken: false, memory: account.memory(0) }
    }

    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        let mut to = Pin::new(to);
        loop {
            while !self.unwritten.is_empty() {
                let written = ready!(write_or_discard(cx, to.as_mut(), &self.unwritten, &mut self.is_broken));
                self.unwritten.advance(written);
            }
            self.unwritten = Bytes::new();
            if !self.is_broken && to.as_mut().poll_flush(cx).is_pending() {
                if let Some(pacer) = &mut self.pacer {
                    pacer.step_aside();
                }
                return Poll::Pending;
            }
            if let Some(pacer) = self.pacer.as_mut().filter(|pacer| !pacer.is_empty()) {
                self.unwritten = ready!(pacer.poll_part(cx));
                continue;
            }
            self.memory.resize(0);
            if self.has_ended {
                return Poll::Ready(Ok(()));
            }
            let mut space = [MaybeUninit::uninit(); LARGEST_READ];
            let mut buffer = ReadBuf::uninit(&mut space);
            ready!(Pin::new(&mut *from).poll_read(cx, &mut buffer))?;
            let read = buffer.filled();
            self.has_ended = read.is_empty();
            let mut written = 0;
            if !self.has_ended
                && self.pacer.is_none()
                && let Poll::Ready(length) = write_or_discard(cx, to.as_mut(), read, &mut self.is_broken)
            {
                written = length;
            }
            self.keep(&read[written..]);
        }
    }

    /// Keeps bytes that cannot be written yet. None are kept when it is called.
    fn keep(&mut self, bytes: &[u8]) {
        self.memory.resize(bytes.len());
        let bytes = Bytes::copy_from_slice(bytes);
        match &mut self.pacer {
            Some(pacer) => pacer.put(bytes),
            None => self.unwritten = bytes,
        }
    }
}

/// Gives how many of `bytes` have been written or discarded.
fn write_or_discard(
    cx: &mut Context<'_>,
    to: Pin<&mut impl AsyncWrite>,
    bytes: &[u8],
    is_broken: &mut bool,
) -> Poll<usize> {
    if !*is_broken && let Ok(written @ 1..) = ready!(to.poll_write(cx, bytes)) {
        return Poll::Ready(written);
    }
    *is_broken = true;
    Poll::Ready(bytes.len())
}
