//! A request's body on its way to the app, bounded in size and in silence.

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

use super::error::ProxyError;

/// How much is read before the request has anywhere to go.
const READ_AHEAD: usize = 64 * 1024;

/// The default is no body, which takes no allocation.
#[derive(Default)]
pub struct RequestBody(Option<Box<BodyReader>>);

struct BodyReader {
    incoming: Incoming,
    /// Read, and not yet passed on. It is one buffer, so that tiny chunks cost no more than their bytes.
    ahead: Vec<u8>,
    trailers: VecDeque<Frame<Bytes>>,
    has_ended: bool,
    /// The bytes that may still come, if there is a bound.
    bytes_allowed: Option<u64>,
    /// Reading it would send `100 Continue`.
    expects_continue: bool,
    is_http2: bool,
    stall_timeout: Duration,
    /// Runs while the client is being waited for.
    stall_timer: Option<Pin<Box<Sleep>>>,
    progress: Rc<BodyProgress>,
    on_received: Vec<Box<dyn FnMut()>>,
}

/// What the sender of a request can know of its body, which hyper has taken.
pub struct BodyProgress {
    /// When a part was last handed to the app. `None` while the client is being waited for.
    handed_over: Cell<Option<Instant>>,
    error: Cell<Option<ProxyError>>,
}

/// The client's body failed. [`BodyProgress::take_error`] says how.
#[derive(Debug, thiserror::Error)]
#[error("the client's body failed")]
pub struct BodyFailed;

impl BodyProgress {
    /// Since when we have been waiting for the app, and not for the client.
    pub fn waiting_for_app_since(&self) -> Instant {
        self.handed_over.get().unwrap_or_else(Instant::now)
    }

    /// What the client did wrong, if that is why sending failed.
    pub fn take_error(&self) -> Option<ProxyError> {
        self.error.take()
    }
}

impl RequestBody {
    pub fn new(incoming: Incoming, head: &Parts, stall_timeout: Duration) -> Self {
        if incoming.is_end_stream() {
            return Self(None);
        }
        Self(Some(Box::new(BodyReader {
            incoming,
            ahead: Vec::new(),
            trailers: VecDeque::new(),
            has_ended: false,
            bytes_allowed: None,
            expects_continue: head.headers.contains_key(header::EXPECT),
            is_http2: head.version == Version::HTTP_2,
            stall_timeout,
            stall_timer: None,
            progress: Rc::new(BodyProgress { handed_over: Some(Instant::now()).into(), error: None.into() }),
            on_received: Vec::new(),
        })))
    }

    /// Fails at once if the body says that it is larger, and otherwise when it turns out to be.
    pub fn limit_to(&mut self, max_body: Option<u64>) -> Result<(), ProxyError> {
        let Some(reader) = &mut self.0 else { return Ok(()) };
        reader.bytes_allowed = max_body;
        match max_body {
            Some(max_body) if reader.incoming.size_hint().lower() > max_body => Err(ProxyError::BodyTooLarge),
            _ => Ok(()),
        }
    }

    /// Calls `listener` when the last of the body comes from the client. It lives as long as the body.
    pub fn on_received(&mut self, listener: impl FnMut() + 'static) {
        if let Some(reader) = &mut self.0 {
            reader.on_received.push(Box::new(listener));
        }
    }

    pub fn progress(&self) -> Option<Rc<BodyProgress>> {
        self.0.as_ref().map(|reader| reader.progress.clone())
    }

    /// Reads the body, or its first 64 KB. True if that was all of it.
    pub async fn read_ahead(&mut self) -> Result<bool, ProxyError> {
        let Some(reader) = &mut self.0 else { return Ok(true) };
        while !reader.has_ended && reader.ahead.len() < READ_AHEAD {
            match poll_fn(|cx| reader.poll_client(cx)).await?.map(Frame::into_data) {
                Some(Ok(data)) => reader.ahead.extend_from_slice(&data),
                Some(Err(trailers)) => reader.trailers.push_back(trailers),
                None => {}
            }
        }
        Ok(reader.has_ended)
    }

    /// Awaits `work`, and reads ahead if that has to wait and the client is sending anyway.
    pub async fn read_ahead_during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, ProxyError> {
        let reading = pin!(async {
            if self.0.as_ref().is_some_and(|reader| !reader.expects_continue) {
                self.read_ahead().await?;
            }
            pending().await
        });
        tokio::select! {
            biased;
            result = work => Ok(result),
            error = reading => error,
        }
    }
}

impl BodyReader {
    fn poll_client(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, ProxyError>> {
        let Poll::Ready(next) = Pin::new(&mut self.incoming).poll_frame(cx) else {
            self.progress.handed_over.set(None);
            ready!(self.stall_timer.get_or_insert_with(|| Box::pin(sleep(self.stall_timeout))).as_mut().poll(cx));
            return Poll::Ready(Err(ProxyError::BodyStalled));
        };
        self.stall_timer = None;
        self.progress.handed_over.set(Some(Instant::now()));
        let frame = next.transpose().map_err(|_| ProxyError::BodyBroken)?;
        // A stream that is reset with NO_ERROR reads as a clean end, and only this tells them apart.
        if frame.is_none() && self.is_http2 && !self.incoming.is_end_stream() {
            return Poll::Ready(Err(ProxyError::BodyBroken));
        }
        if let Some(allowed) = &mut self.bytes_allowed {
            let length = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
            *allowed = allowed.checked_sub(length as u64).ok_or(ProxyError::BodyTooLarge)?;
        }
        if frame.is_none() || self.incoming.is_end_stream() {
            self.has_ended = true;
            for listener in &mut self.on_received {
                listener();
            }
        }
        Poll::Ready(Ok(frame))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BodyFailed;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyFailed>>> {
        let Some(reader) = &mut self.0 else { return Poll::Ready(None) };
        if !reader.ahead.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut reader.ahead).into()))));
        }
        if reader.has_ended || !reader.trailers.is_empty() {
            return Poll::Ready(reader.trailers.pop_front().map(Ok));
        }
        match ready!(reader.poll_client(cx)) {
            Ok(frame) => Poll::Ready(frame.map(Ok)),
            Err(error) => {
                reader.progress.error.set(Some(error));
                Poll::Ready(Some(Err(BodyFailed)))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let Some(reader) = &self.0 else { return SizeHint::with_exact(0) };
        match reader.incoming.size_hint().exact() {
            Some(rest) => SizeHint::with_exact(rest + reader.ahead.len() as u64),
            None => SizeHint::new(),
        }
    }
}
