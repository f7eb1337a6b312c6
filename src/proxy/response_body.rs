//! A response's body on its way to the client, and all that must last until it ends.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::{access::AccessEntry, upstream::LeasedBody};
use crate::limiter::Ticket;

pub struct ResponseBody {
    content: Content,
    entry: AccessEntry,
}

enum Content {
    /// Penstock's own. It is empty once it has been sent.
    Own(Bytes),
    Forwarded(Box<Forwarded>),
}

struct Forwarded {
    body: LeasedBody,
    ticket: Ticket,
}

impl ResponseBody {
    pub fn own(body: Bytes) -> Self {
        Self { content: Content::Own(body), entry: AccessEntry::default() }
    }

    pub fn forwarded(body: LeasedBody, ticket: Ticket) -> Self {
        Self { content: Content::Forwarded(Box::new(Forwarded { body, ticket })), entry: AccessEntry::default() }
    }

    /// Keeps the request's log line unwritten for as long as the body lasts.
    pub fn log_when_dropped(&mut self, entry: AccessEntry) {
        self.entry = entry;
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let Self { content, entry } = self.get_mut();
        match content {
            Content::Own(body) if body.is_empty() => Poll::Ready(None),
            Content::Own(body) => {
                entry.set_body_bytes(body.len() as u64);
                Poll::Ready(Some(Ok(Frame::data(std::mem::take(body)))))
            }
            Content::Forwarded(forwarded) => {
                let next = ready!(Pin::new(&mut forwarded.body).poll_frame(cx));
                forwarded.ticket.on_frame(&next);
                entry.set_body_bytes(forwarded.ticket.body_bytes());
                Poll::Ready(next)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Own(body) => body.is_empty(),
            Content::Forwarded(forwarded) => forwarded.body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Own(body) => SizeHint::with_exact(body.len() as u64),
            Content::Forwarded(forwarded) => forwarded.body.size_hint(),
        }
    }
}
