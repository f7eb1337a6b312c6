//! For how long the app counts as working on an answer whose head has come.
//!
//! It works until the end of the answer. But unless the upstream has `streams = "hold"`, the time of a
//! stream or of a slow reader is not the app's: such clients must not be able to take all its places.

use http::{HeaderMap, Response, StatusCode, header};

use crate::{
    algorithm::{SECOND, Span, Timestamp},
    config::Streams,
    store::Clock,
};

/// How long, in all, an answer may wait for its client.
const MAX_CLIENT_WAIT: Span = SECOND;

pub const EVENT_STREAM: &str = "text/event-stream";

pub struct AppWork {
    clock: Clock,
    /// How long it may wait for its client. `None` is without end.
    max_wait: Option<Span>,
    /// How long it has, before the present wait.
    pub(super) waited: Span,
    /// `None` while it waits for the app.
    waiting_since: Option<Timestamp>,
}

impl AppWork {
    pub fn new<B>(response: &Response<B>, streams: Streams, clock: Clock, now: Timestamp) -> Self {
        let is_stream = response.status() == StatusCode::SWITCHING_PROTOCOLS
            || media_type(response.headers()).eq_ignore_ascii_case(EVENT_STREAM);
        let max_wait = match streams {
            Streams::Hold => None,
            Streams::Release if is_stream => Some(Span::ZERO),
            Streams::Release => Some(MAX_CLIENT_WAIT),
        };
        Self { clock, max_wait, waited: Span::ZERO, waiting_since: Some(now) }
    }

    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    /// When it stopped counting as the app's work, if it has by `now`.
    pub fn released_at(&self, now: Timestamp) -> Option<Timestamp> {
        Some(self.waiting_since? + (self.max_wait? - self.waited)).filter(|&released_at| released_at <= now)
    }

    /// The client has taken all that came so far.
    pub fn wait_for_app(&mut self, now: Timestamp) {
        if let Some(since) = self.waiting_since.take() {
            self.waited = self.waited + (now - since);
        }
    }

    /// The app has given a part, which is now the client's to take.
    pub fn wait_for_client(&mut self, now: Timestamp) {
        self.waiting_since.get_or_insert(now);
    }
}

/// A message's `Content-Type` without its parameters. Empty if it has none.
pub fn media_type(headers: &HeaderMap) -> &str {
    let value = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    value.split(';').next().unwrap_or_default().trim()
}
