//! A request's body on its way to the app: bounded in size and in silence.

use std::{
    cell::Cell,
    collections::VecDeque,
    future::{pending, poll_fn},
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Version, header, request::Parts};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::time::{Instant, Sleep, sleep};

use super::{
    connection::{Busy, Connection},
    fault::Fault,
};
use crate::limiter::Unfinished;

/// How much is read before the request has anywhere to go.
const AHEAD: u64 = 64 * 1024;

/// The default has no body.
#[derive(Default)]
pub struct Upload(Option<Box<Stream>>);

struct Stream {
    body: Incoming,
    /// Read, and not yet passed on. It is one buffer, so that tiny chunks cost no more than their bytes.
    ahead: Vec<u8>,
    trailers: VecDeque<Frame<Bytes>>,
    ended: bool,
    /// The bytes that may still come.
    allowed: u64,
    /// Reading it would send `100 Continue`.
    expects: bool,
    is_http2: bool,
    stall: Duration,
    silence: Option<Pin<Box<Sleep>>>,
    progress: Rc<Progress>,
    busy: Busy,
    unfinished: Option<Unfinished>,
}

/// What the sender of a request knows of its body, which hyper has taken.
pub struct Progress {
    /// When a part was last handed to the app. `None` while we wait for the client.
    handed_over: Cell<Option<Instant>>,
    fault: Cell<Option<Fault>>,
}

impl Progress {
    /// Since when we have been waiting for the app, and not for the client.
    pub fn apps_turn_since(&self) -> Instant {
        self.handed_over.get().unwrap_or_else(Instant::now)
    }

    /// What the client did wrong, if it is why sending failed.
    pub fn take_fault(&self) -> Option<Fault> {
        self.fault.take()
    }
}

impl Upload {
    pub fn new(body: Incoming, head: &Parts, connection: &Rc<Connection>, stall: Duration) -> Self {
        connection.activity.unread.set(!body.is_end_stream());
        Self((!body.is_end_stream()).then(|| {
            Box::new(Stream {
                body,
                ahead: Vec::new(),
                trailers: VecDeque::new(),
                ended: false,
                allowed: u64::MAX,
                expects: head.headers.contains_key(header::EXPECT),
                is_http2: head.version == Version::HTTP_2,
                stall,
                silence: None,
                progress: Rc::new(Progress { handed_over: Some(Instant::now()).into(), fault: None.into() }),
                busy: connection.busy(),
                unfinished: None,
            })
        }))
    }

    pub fn limit_to(&mut self, max_body: Option<u64>) -> Result<(), Fault> {
        let Some((stream, max_body)) = self.0.as_mut().zip(max_body) else { return Ok(()) };
        stream.allowed = max_body;
        if stream.body.size_hint().lower() > max_body { Err(Fault::BodyTooLarge) } else { Ok(()) }
    }

    /// Keeps `unfinished` until the last of the body has come from the client.
    pub fn keep(&mut self, unfinished: Unfinished) {
        if let Some(stream) = &mut self.0 {
            stream.unfinished = Some(unfinished);
        }
    }

    pub fn progress(&self) -> Option<Rc<Progress>> {
        self.0.as_ref().map(|stream| stream.progress.clone())
    }

    /// Reads the body, or its first 64 KB. True if that was all of it.
    pub async fn read_ahead(&mut self) -> Result<bool, Fault> {
        let Some(stream) = &mut self.0 else { return Ok(true) };
        while !stream.ended && (stream.ahead.len() as u64) < AHEAD {
            match poll_fn(|cx| stream.poll_client(cx)).await?.map(Frame::into_data) {
                Some(Ok(data)) => stream.ahead.extend_from_slice(&data),
                Some(Err(trailers)) => stream.trailers.push_back(trailers),
                None => {}
            }
        }
        Ok(stream.ended)
    }

    /// Awaits `work`, reading ahead if it has to wait and the client is sending anyway.
    pub async fn beside<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Fault> {
        let reading = pin!(async {
            if self.0.as_ref().is_some_and(|stream| !stream.expects) {
                self.read_ahead().await?;
            }
            pending().await
        });
        tokio::select! {
            biased;
            result = work => Ok(result),
            fault = reading => fault,
        }
    }
}

impl Stream {
    fn poll_client(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Fault>> {
        let Poll::Ready(next) = Pin::new(&mut self.body).poll_frame(cx) else {
            self.progress.handed_over.set(None);
            ready!(self.silence.get_or_insert_with(|| Box::pin(sleep(self.stall))).as_mut().poll(cx));
            return Poll::Ready(Err(Fault::BodyStalled));
        };
        self.silence = None;
        self.progress.handed_over.set(Some(Instant::now()));
        let frame = next.transpose().map_err(|_| Fault::BodyBroken)?;
        // A stream that is reset with NO_ERROR reads as a clean end, and only this tells them apart.
        if frame.is_none() && self.is_http2 && !self.body.is_end_stream() {
            return Poll::Ready(Err(Fault::BodyBroken));
        }
        let length = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        self.allowed = self.allowed.checked_sub(length as u64).ok_or(Fault::BodyTooLarge)?;
        self.ended = frame.is_none() || self.body.is_end_stream();
        self.busy.activity().unread.set(!self.ended);
        self.unfinished.take_if(|_| self.ended);
        Poll::Ready(Ok(frame))
    }
}

/// The client's body failed. [`Progress::take_fault`] says how.
#[derive(Debug, thiserror::Error)]
#[error("the client's body failed")]
pub struct Failed;

impl Body for Upload {
    type Data = Bytes;
    type Error = Failed;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failed>>> {
        let Some(stream) = &mut self.0 else { return Poll::Ready(None) };
        if !stream.ahead.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut stream.ahead).into()))));
        } else if stream.ended || !stream.trailers.is_empty() {
            return Poll::Ready(stream.trailers.pop_front().map(Ok));
        }
        let next = ready!(stream.poll_client(cx)).map_err(|fault| {
            stream.progress.fault.set(Some(fault));
            Failed
        });
        Poll::Ready(next.transpose())
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let Some(stream) = &self.0 else { return SizeHint::with_exact(0) };
        stream
            .body
            .size_hint()
            .exact()
            .map_or_else(SizeHint::new, |rest| SizeHint::with_exact(rest + stream.ahead.len() as u64))
    }
}
