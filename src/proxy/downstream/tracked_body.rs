//! A response's body, as its connection sees it.

use std::{
    cell::Cell,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};

use super::state::{Busy, Unsent, WaitsFor};
use crate::proxy::capacity::Allocation;

/// Gives hyper one part at a time, and the next only when that has been written. So a client that
/// stops reading leaves one part in memory, where hyper would buffer several.
///
/// It keeps the connection busy until it is dropped, and tells it whom the response is waiting for.
/// On HTTP/2, that is the only sign of a client that opens no window for a stream.
pub struct TrackedBody<B> {
    body: B,
    busy: Busy,
    /// The request's. It moves into the last part, which can outlast the body.
    memory: Option<Allocation>,
    /// Shared with the part that is being written. Most bodies have one part, and never make it.
    waiter: Option<Waiter>,
}

/// The task that waits for a part to be written.
type Waiter = Rc<Cell<Option<Waker>>>;

/// A part of a response, which hyper drops when it has written it.
pub struct Chunk {
    bytes: Bytes,
    waiter: Option<Waiter>,
    _memory: Option<Allocation>,
    _unsent: Unsent,
}

impl<B: Body> TrackedBody<B> {
    pub(super) fn new(body: B, busy: Busy, memory: Allocation) -> Self {
        busy.state().on_response();
        Self { body, busy, memory: Some(memory), waiter: None }
    }

    fn chunk(&mut self, bytes: Bytes) -> Chunk {
        let mut waiter = None;
        let mut memory = None;
        if self.body.is_end_stream() {
            memory = self.memory.take();
            // Until now the bytes were counted as the buffer of a connection to the app, or not at all.
            if let Some(memory) = &mut memory {
                memory.resize(memory.amount() + bytes.len());
            }
        } else {
            waiter = Some(self.waiter.get_or_insert_default().clone());
        }
        Chunk { bytes, waiter, _memory: memory, _unsent: self.busy.unsent() }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for TrackedBody<B> {
    type Data = Chunk;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Chunk>, B::Error>>> {
        if let Some(waiter) = &self.waiter
            && Rc::strong_count(waiter) > 1
        {
            waiter.set(Some(cx.waker().clone()));
            return Poll::Pending;
        }
        let next = Pin::new(&mut self.body).poll_frame(cx);
        self.busy.state().on_response_progress(if next.is_ready() { WaitsFor::Client } else { WaitsFor::App });
        next.map_ok(|frame| frame.map_data(|bytes| self.chunk(bytes)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let Some(task) = self.waiter.as_ref().and_then(|waiter| waiter.take()) {
            task.wake();
        }
    }
}
