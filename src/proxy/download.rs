//! A response's body on its way to the client, and all that must last until it ends.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::{access::Journal, connection::Busy, pool::Lease};
use crate::{algorithm::Micros, limiter::Ticket};

pub struct Download {
    source: Source,
    busy: Option<Busy>,
    journal: Journal,
}

enum Source {
    Own(Bytes),
    App(Box<Forwarded>),
}

struct Forwarded {
    body: Incoming,
    lease: Option<Lease>,
    answered: Micros,
    _ticket: Ticket,
}

impl Forwarded {
    fn finish(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.give_back(self.answered);
        }
    }
}

impl Download {
    pub fn own(body: Bytes) -> Self {
        Self::of(Source::Own(body))
    }

    pub fn forwarded(body: Incoming, lease: Lease, ticket: Ticket, answered: Micros) -> Self {
        Self::of(Source::App(Box::new(Forwarded { body, lease: Some(lease), answered, _ticket: ticket })))
    }

    fn of(source: Source) -> Self {
        Self { source, busy: None, journal: Journal::default() }
    }

    /// Keeps the connection busy, and the log line unwritten, until the body ends.
    pub fn attach(&mut self, busy: Busy, journal: Journal) {
        (self.busy, self.journal) = (Some(busy), journal);
        self.set_handed_over(true);
    }

    /// On HTTP/2, this is the only sign of a client that opens no window for a stream.
    fn set_handed_over(&self, handed_over: bool) {
        self.busy.iter().for_each(|busy| busy.activity().handed_over.set(Some(handed_over)));
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let next = match &mut self.source {
            Source::Own(body) => Poll::Ready((!body.is_empty()).then(|| Ok(Frame::data(std::mem::take(body))))),
            Source::App(forwarded) => {
                let next = Pin::new(&mut forwarded.body).poll_frame(cx);
                if let Poll::Ready(None) = next {
                    forwarded.finish();
                }
                next
            }
        };
        if let Poll::Ready(Some(Ok(frame))) = &next {
            self.journal.sent(frame.data_ref().map_or(0, Bytes::len));
        }
        self.set_handed_over(next.is_ready());
        next
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Own(body) => body.is_empty(),
            Source::App(forwarded) => forwarded.body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Own(body) => SizeHint::with_exact(body.len() as u64),
            Source::App(forwarded) => forwarded.body.size_hint(),
        }
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        // Hyper does not poll a body that has said that it is at its end.
        if let Source::App(forwarded) = &mut self.source
            && forwarded.body.is_end_stream()
        {
            forwarded.finish();
        }
    }
}
