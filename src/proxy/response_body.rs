//! A response's body on its way to the client: Penstock's own, or an app's.

use std::{
    cell::RefCell,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::{
    access::AccessEntry,
    download::Download,
    open_streams::{Listed, OpenStreams, Stream},
};
use crate::{
    algorithm::{Span, Timestamp},
    request::Client,
};

pub struct ResponseBody(Content);

enum Content {
    /// The bytes are empty once they have been sent. The request's log line is written when the entry is dropped.
    Own(Bytes, AccessEntry),
    Forwarded {
        shared: Rc<RefCell<Forwarded>>,
        _listed: Listed,
    },
}

/// It is shared with the thread's open streams, which act on it while hyper is not polling it.
struct Forwarded {
    /// Taken when the client leaves or is banned.
    download: Option<Download>,
    on_abandoned: Option<OnAbandoned>,
    /// The task that polled it last.
    task: Waker,
}

/// Is given a download whose client has gone while the app is still working on it.
pub type OnAbandoned = Box<dyn FnOnce(Download)>;

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error(transparent)]
    App(hyper::Error),
    #[error("the address is banned")]
    Banned,
}

impl ResponseBody {
    pub fn own(body: Bytes, entry: AccessEntry) -> Self {
        Self(Content::Own(body, entry))
    }

    pub fn forwarded(
        download: Download,
        on_abandoned: Option<OnAbandoned>,
        client: Client,
        streams: &Rc<OpenStreams>,
    ) -> Self {
        let shared =
            Rc::new(RefCell::new(Forwarded { download: Some(download), on_abandoned, task: Waker::noop().clone() }));
        Self(Content::Forwarded { _listed: streams.add(client, shared.clone()), shared })
    }
}

impl Forwarded {
    fn abandon(&mut self) {
        if let Some(on_abandoned) = self.on_abandoned.take()
            && self.download.as_mut().is_some_and(Download::is_app_working)
            && let Some(download) = self.download.take()
        {
            on_abandoned(download);
        }
    }
}

impl Drop for Forwarded {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl Stream for RefCell<Forwarded> {
    fn on_ban(&self, _: Span) {
        let mut forwarded = self.borrow_mut();
        forwarded.abandon();
        forwarded.download = None;
        forwarded.task.wake_by_ref();
    }

    fn on_check(&self, now: Timestamp) {
        if let Some(download) = &mut self.borrow_mut().download {
            download.check_work(now);
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        match &mut self.get_mut().0 {
            Content::Own(body, _) if body.is_empty() => Poll::Ready(None),
            Content::Own(body, entry) => {
                entry.add_body_bytes(body.len());
                Poll::Ready(Some(Ok(Frame::data(std::mem::take(body)))))
            }
            Content::Forwarded { shared, .. } => {
                let Forwarded { download, task, .. } = &mut *shared.borrow_mut();
                let Some(download) = download else { return Poll::Ready(Some(Err(BodyError::Banned))) };
                let polled = download.poll_frame(cx);
                if polled.is_pending() {
                    task.clone_from(cx.waker());
                }
                polled.map_err(BodyError::App)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Content::Own(body, _) => body.is_empty(),
            Content::Forwarded { shared, .. } => shared.borrow().download.as_ref().is_some_and(Download::is_end_stream),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Content::Own(body, _) => SizeHint::with_exact(body.len() as u64),
            Content::Forwarded { shared, .. } => {
                shared.borrow().download.as_ref().map(Download::size_hint).unwrap_or_default()
            }
        }
    }
}
