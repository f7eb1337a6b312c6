//! A response's body, as its connection sees it.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use http_body::{Body, Frame, SizeHint};

use super::state::{Busy, WaitsFor};

/// Keeps the connection busy until it is dropped, and tells it whom the response is waiting for.
/// On HTTP/2, that is the only sign of a client that opens no window for a stream.
pub struct TrackedBody<B> {
    body: B,
    busy: Busy,
}

impl<B> TrackedBody<B> {
    pub(super) fn new(body: B, busy: Busy) -> Self {
        // Hyper has the head to send.
        busy.state().on_response_progress(WaitsFor::Client);
        Self { body, busy }
    }
}

impl<B: Body + Unpin> Body for TrackedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let next = Pin::new(&mut self.body).poll_frame(cx);
        self.busy.state().on_response_progress(if next.is_ready() { WaitsFor::Client } else { WaitsFor::App });
        next
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
