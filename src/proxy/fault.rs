//! What can go wrong with a request, and the status and log line that each gets.

use std::{error::Error, io};

use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header, request::Parts};

use super::{Backend, Hub, Site, download::Download};
use crate::{
    limiter::{Answer, own_answer},
    request::{RouteFault, TooTangled},
};

/// The messages are for the client, and name nothing internal. Sources are for the log.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Malformed(&'static str),
    #[error(transparent)]
    Route(#[from] RouteFault),
    #[error("this is not a forward proxy")]
    Connect,
    #[error("the path is too long for how it is spelled")]
    Tangled,
    #[error("a request may have 256 header fields")]
    TooManyFields,
    #[error("chunked is the only transfer coding that is supported")]
    Coding,
    #[error("the only expectation that is supported is 100-continue")]
    Expectation,
    #[error("the request's body is too large")]
    BodyTooLarge,
    #[error("the request's body stopped arriving")]
    BodyStalled,
    #[error("the request's body is incomplete")]
    BodyBroken,
    #[error("the app is busy")]
    Busy,
    #[error("the app cannot be reached")]
    Unreachable(#[source] io::Error),
    #[error("the app did not give a valid answer")]
    BadAnswer(#[source] Box<dyn Error + Send + Sync>),
    #[error("the app did not answer in time")]
    Late,
}

impl From<TooTangled> for Fault {
    fn from(_: TooTangled) -> Self {
        Self::Tangled
    }
}

impl Fault {
    fn status(&self) -> StatusCode {
        match self {
            Self::Route(RouteFault::NotFound) => StatusCode::NOT_FOUND,
            Self::Malformed(_) | Self::Route(_) | Self::BodyBroken => StatusCode::BAD_REQUEST,
            Self::Connect => StatusCode::METHOD_NOT_ALLOWED,
            Self::Tangled => StatusCode::URI_TOO_LONG,
            Self::TooManyFields => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::Coding => StatusCode::NOT_IMPLEMENTED,
            Self::Expectation => StatusCode::EXPECTATION_FAILED,
            Self::BodyTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::BodyStalled => StatusCode::REQUEST_TIMEOUT,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
            Self::Unreachable(error) if error.kind() == io::ErrorKind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            Self::Unreachable(_) | Self::BadAnswer(_) => StatusCode::BAD_GATEWAY,
            Self::Late => StatusCode::GATEWAY_TIMEOUT,
        }
    }

    /// Logs the cause, and gives the answer.
    pub(super) fn answer(&self, asker: &Asker, backend: Option<&Backend>, site: &Site, hub: &Hub) -> Answer {
        let (status, route) =
            (self.status().as_u16(), backend.map(|backend| tracing::field::display(&backend.route.name)));
        if status < 502 {
            tracing::debug!(status, route, "{self}");
        } else if hub.fault_lines.allows(site.limiter.shared.clock.now()) {
            let causes: Vec<_> = std::iter::successors(Some(self as &dyn Error), |&error| error.source())
                .map(ToString::to_string)
                .collect();
            tracing::warn!(status, route, "{}", causes.join(": "));
        }
        own_answer(self.status(), Some(&self.to_string()), &asker.headers(), &site.limiter.refusal.cors)
    }
}

/// What shapes an answer of our own. It is kept because the request itself goes to the app.
pub struct Asker {
    is_head: bool,
    accept: Option<HeaderValue>,
    origin: Option<HeaderValue>,
}

impl Asker {
    pub fn of(head: &Parts) -> Self {
        let value = |name| head.headers.get(name).cloned();
        Self { is_head: head.method == Method::HEAD, accept: value(header::ACCEPT), origin: value(header::ORIGIN) }
    }

    fn headers(&self) -> HeaderMap {
        [(header::ACCEPT, &self.accept), (header::ORIGIN, &self.origin)]
            .into_iter()
            .filter_map(|(name, value)| Some((name, value.clone()?)))
            .collect()
    }

    /// The answer as it is sent. On HTTP/2, hyper would send a HEAD request the body.
    pub fn shape(&self, mut answer: Answer) -> Response<Download> {
        if self.is_head {
            let length = std::mem::take(answer.body_mut()).len();
            answer.headers_mut().insert(header::CONTENT_LENGTH, length.into());
        }
        answer.map(Download::own)
    }
}
