//! A request's body on its way to the app, bounded in size, in silence and in speed.

use std::{
    cell::Cell,
    collections::VecDeque,
    convert::Infallible,
    future::{pending, poll_fn},
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Version, header, request::Parts};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::{
    task::spawn_local,
    time::{Instant, Sleep, sleep, timeout},
};

use super::{
    capacity::{Account, Allocation, sizes},
    error::ProxyError,
    open_streams::BanWatch,
    read_limit::FIRST_BUFFER,
};
use crate::limiter::Pacer;

/// How much is read before the request has anywhere to go.
const READ_AHEAD: usize = 64 * 1024;

/// What an HTTP/2 client may send on one stream before it is read.
pub const STREAM_WINDOW: u32 = 256 * 1024;

/// How long the rest of an unwanted body is taken on HTTP/2, before its stream is reset.
const LINGER: Duration = Duration::from_secs(2);

/// The default is no body, which takes no allocation.
#[derive(Default)]
pub struct RequestBody(Option<Box<BodyReader>>);

struct BodyReader {
    /// Taken once nothing more is to be read.
    incoming: Option<Incoming>,
    /// Read, and not yet passed on. It is one buffer, so that tiny chunks cost no more than their bytes.
    ahead: Vec<u8>,
    /// Holds what comes after that, if `bandwidth` applies.
    pacer: Option<Box<Pacer>>,
    trailers: VecDeque<Frame<Bytes>>,
    /// The client has sent all of it.
    has_ended: bool,
    /// Present from when the request has passed the rules until all of the body is read.
    ban: Option<BanWatch>,
    bytes_received: u64,
    max_body: Option<u64>,
    /// Reading it would send `100 Continue`.
    expects_continue: bool,
    is_http2: bool,
    stall_timeout: Duration,
    /// Runs while the client is being waited for.
    stall_timer: Option<Pin<Box<Sleep>>>,
    progress: Rc<BodyProgress>,
    on_received: Vec<Box<dyn FnMut()>>,
    account: Rc<Account>,
    /// For `ahead`, and for what HTTP/2 may have buffered.
    memory: Allocation,
}

/// What the sender of a request can know of its body, which hyper has taken.
pub struct BodyProgress {
    /// When a part was last handed to the app. `None` while the client is being waited for.
    handed_over: Cell<Option<Instant>>,
    has_failed: Cell<bool>,
    /// How it failed, until that is told to the task that `waker` wakes.
    error: Cell<Option<ProxyError>>,
    waker: Cell<Option<Waker>>,
    /// The app has not taken all of the last part. Hyper would go on to buffer several more.
    pub app_is_behind: Cell<bool>,
}

impl BodyProgress {
    /// Since when we have been waiting for the app, and not for the client.
    pub fn waiting_for_app_since(&self) -> Instant {
        self.handed_over.get().unwrap_or_else(Instant::now)
    }

    /// Whether the client broke the body off, stalled or sent too much. Nothing more of it comes.
    pub fn has_failed(&self) -> bool {
        self.has_failed.get()
    }

    /// Ready, once, with what the client did wrong.
    pub fn poll_failure(&self, cx: &mut Context<'_>) -> Poll<ProxyError> {
        self.waker.set(Some(cx.waker().clone()));
        self.error.take().map_or(Poll::Pending, Poll::Ready)
    }

    fn fail(&self, error: ProxyError) {
        self.handed_over.set(Some(Instant::now()));
        self.has_failed.set(true);
        self.error.set(Some(error));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl RequestBody {
    pub fn new(incoming: Incoming, head: &Parts, stall_timeout: Duration, account: &Rc<Account>) -> Self {
        if incoming.is_end_stream() {
            return Self(None);
        }
        let progress = BodyProgress {
            handed_over: Some(Instant::now()).into(),
            has_failed: false.into(),
            error: None.into(),
            waker: None.into(),
            app_is_behind: false.into(),
        };
        let mut reader = Box::new(BodyReader {
            incoming: Some(incoming),
            ahead: Vec::new(),
            trailers: VecDeque::new(),
            has_ended: false,
            pacer: None,
            ban: None,
            bytes_received: 0,
            max_body: None,
            expects_continue: head.headers.contains_key(header::EXPECT),
            is_http2: head.version == Version::HTTP_2,
            stall_timeout,
            stall_timer: None,
            progress: progress.into(),
            on_received: Vec::new(),
            account: account.clone(),
            memory: account.memory(0),
        });
        reader.count_memory();
        Self(Some(reader))
    }

    /// Fails at once if the body says that it is larger, and otherwise when it turns out to be.
    pub fn limit_to(&mut self, max_body: Option<u64>) -> Result<(), ProxyError> {
        let Some(reader) = &mut self.0 else { return Ok(()) };
        reader.max_body = max_body;
        match max_body {
            Some(max_body) if reader.bytes_received.saturating_add(reader.rest().lower()) > max_body => {
                Err(ProxyError::BodyTooLarge)
            }
            _ => Ok(()),
        }
    }

    /// The request has passed the rules. From now on `bandwidth` slows its body, and a ban ends it.
    pub fn on_admitted(&mut self, pacer: impl FnOnce() -> Option<Box<Pacer>>, ban: impl FnOnce() -> BanWatch) {
        let Some(reader) = &mut self.0 else { return };
        if reader.pacer.is_none()
            && let Some(mut pacer) = pacer()
        {
            // What was read during a hold has yet to be paid for.
            pacer.put(std::mem::take(&mut reader.ahead).into());
            reader.pacer = Some(pacer);
        }
        if !reader.is_read() {
            reader.ban = Some(ban());
        }
    }

    /// Calls `listener` when the last of the body has been read. It lives until the body fails or is dropped.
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
        while !reader.is_read() && reader.ahead.len() < READ_AHEAD {
            match poll_fn(|cx| reader.poll_client(cx)).await?.map(Frame::into_data) {
                Some(Ok(data)) => reader.keep(&data),
                Some(Err(trailers)) => reader.trailers.push_back(trailers),
                None => {}
            }
        }
        Ok(reader.is_read())
    }

    /// What has been read ahead.
    pub fn ahead(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], |reader| &reader.ahead)
    }

    /// Awaits `work`, and reads ahead if that has to wait and the client is sending anyway.
    pub async fn read_ahead_during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, ProxyError> {
        let reading = pin!(async {
            // A pacer must not be left in its queue when the work is done.
            if self.0.as_ref().is_some_and(|reader| !reader.expects_continue && reader.pacer.is_none()) {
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
    /// The size of what has not been read from the client.
    fn rest(&self) -> SizeHint {
        self.incoming.as_ref().map(Body::size_hint).unwrap_or_default()
    }

    fn is_received(&self) -> bool {
        self.incoming.as_ref().is_none_or(Body::is_end_stream)
    }

    /// The bytes that the client has sent, and `bandwidth` holds back.
    fn held_back(&self) -> usize {
        self.pacer.as_ref().map_or(0, |pacer| pacer.len())
    }

    fn is_read(&self) -> bool {
        self.has_ended && self.held_back() == 0
    }

    fn keep(&mut self, data: &[u8]) {
        // A body of some size gets its buffer in one step. Doubling would leave the allocator with gaps of every size.
        let needed = self.ahead.len() + data.len();
        if needed > self.ahead.capacity() && needed > FIRST_BUFFER {
            let rest = self.rest().upper().unwrap_or(u64::MAX).min(READ_AHEAD as u64) as usize;
            let capacity = (needed + rest).min(READ_AHEAD + 2 * FIRST_BUFFER).max(needed);
            self.ahead.reserve_exact(capacity - self.ahead.len());
        }
        self.ahead.extend_from_slice(data);
        self.count_memory();
    }

    /// While nobody waits for the client, HTTP/2 takes up to a stream's window from it unseen.
    fn count_memory(&mut self) {
        let mut unseen = 0;
        if self.is_http2 && !self.has_ended && self.stall_timer.is_none() {
            unseen = self.rest().upper().unwrap_or(u64::MAX).min(STREAM_WINDOW.into()) as usize;
        }
        self.memory.resize(self.ahead.capacity() + self.held_back() + unseen);
    }

    fn stop_waiting_for_client(&mut self) {
        if let Some(pacer) = &mut self.pacer {
            pacer.step_aside();
        }
        if self.progress.handed_over.get().is_none() {
            self.stall_timer = None;
            self.progress.handed_over.set(Some(Instant::now()));
            self.count_memory();
        }
    }

    /// Waiting for `bandwidth` is waiting for the client, except that it never times out.
    fn poll_client(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, ProxyError>> {
        if let Some(Poll::Ready(remaining)) = self.ban.as_ref().map(|ban| ban.poll(cx)) {
            return Poll::Ready(Err(ProxyError::Banned(remaining)));
        }
        let polled = self.poll_paced(cx);
        self.progress.handed_over.set(polled.is_ready().then(Instant::now));
        self.count_memory();
        if self.is_read() && matches!(polled, Poll::Ready(Ok(_))) {
            self.ban = None;
            for listener in &mut self.on_received {
                listener();
            }
        }
        polled
    }

    fn poll_paced(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, ProxyError>> {
        loop {
            if let Some(pacer) = self.pacer.as_mut().filter(|pacer| !pacer.is_empty()) {
                return pacer.poll_part(cx).map(|part| Ok(Some(Frame::data(part))));
            }
            if self.has_ended {
                return Poll::Ready(Ok(None));
            }
            match (ready!(self.poll_incoming(cx))?, &mut self.pacer) {
                (Some(frame), Some(pacer)) if frame.is_data() => pacer.put(frame.into_data().unwrap_or_default()),
                (next, _) => return Poll::Ready(Ok(next)),
            }
        }
    }

    fn poll_incoming(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, ProxyError>> {
        let Some(incoming) = &mut self.incoming else { return Poll::Ready(Ok(None)) };
        let Poll::Ready(next) = Pin::new(incoming).poll_frame(cx) else {
            ready!(self.stall_timer.get_or_insert_with(|| Box::pin(sleep(self.stall_timeout))).as_mut().poll(cx));
            return Poll::Ready(Err(ProxyError::BodyStalled));
        };
        self.stall_timer = None;
        let frame = next.transpose().map_err(|_| ProxyError::BodyBroken)?;
        // A stream that is reset with NO_ERROR reads as a clean end, and only this tells them apart.
        if frame.is_none() && self.is_http2 && !self.is_received() {
            return Poll::Ready(Err(ProxyError::BodyBroken));
        }
        self.bytes_received += frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len) as u64;
        if self.max_body.is_some_and(|max_body| self.bytes_received > max_body) {
            return Poll::Ready(Err(ProxyError::BodyTooLarge));
        }
        self.has_ended = frame.is_none() || self.is_received();
        Poll::Ready(Ok(frame))
    }

    /// Lets go of the client's side.
    ///
    /// Dropping an unfinished HTTP/2 body resets its stream. Some clients, curl among them, then lose the
    /// response that came just before, so the body is read for a moment longer.
    fn stop_reading(&mut self) {
        self.on_received.clear();
        self.pacer = None;
        self.ban = None;
        let lingers = self.is_http2 && !self.is_received();
        if let Some(mut incoming) = self.incoming.take()
            && lingers
        {
            let memory = self.account.memory(sizes::STREAM_SLOT);
            spawn_local(timeout(LINGER, async move {
                let _memory = memory;
                while let Some(Ok(_)) = incoming.frame().await {}
            }));
        }
    }
}

impl Drop for BodyReader {
    fn drop(&mut self) {
        self.stop_reading();
    }
}

/// A body that fails never ends. At an error hyper would close the connection, and with it the only
/// way to know when the app has finished. The app's socket closes its sending half instead.
impl Body for RequestBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Some(reader) = &mut self.0 else { return Poll::Ready(None) };
        if reader.progress.has_failed() {
            return Poll::Pending;
        }
        if !reader.ahead.is_empty() {
            let ahead = std::mem::take(&mut reader.ahead);
            reader.count_memory();
            return Poll::Ready(Some(Ok(Frame::data(ahead.into()))));
        }
        if reader.progress.app_is_behind.get() {
            reader.stop_waiting_for_client();
            // The app's socket wakes this task.
            return Poll::Pending;
        }
        if reader.held_back() == 0 && (reader.has_ended || !reader.trailers.is_empty()) {
            return Poll::Ready(reader.trailers.pop_front().map(Ok));
        }
        match ready!(reader.poll_client(cx)) {
            Ok(frame) => Poll::Ready(frame.map(Ok)),
            Err(error) => {
                reader.stop_reading();
                reader.memory.resize(0);
                reader.progress.fail(error);
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let Some(reader) = &self.0 else { return SizeHint::with_exact(0) };
        match reader.rest().exact() {
            Some(rest) => SizeHint::with_exact(rest + (reader.ahead.len() + reader.held_back()) as u64),
            None => SizeHint::new(),
        }
    }
}
