//! What can go wrong with a request, and the status that each gets.

use std::{error::Error, io};

use http::StatusCode;

use super::capacity::NoRoom;
use crate::{
    algorithm::Span,
    limiter::{BAN, PAUSE},
    request::{PathTooComplex, RouteError},
};

/// The messages are for the client, and name nothing internal. Sources are for the log.
#[derive(Debug, thiserror::Error)]
pub enum ProxyError {
    #[error("{0}")]
    Malformed(&'static str),
    #[error(transparent)]
    Route(#[from] RouteError),
    #[error("this is not a forward proxy")]
    Connect,
    #[error("this path takes only the check page's form")]
    OnlyPost,
    #[error("the path is too long for how it is spelled")]
    PathTooLong,
    #[error("a request may have 256 header fields")]
    TooManyFields,
    #[error("chunked is the only transfer coding that is supported")]
    UnsupportedCoding,
    #[error("the only expectation that is supported is 100-continue")]
    UnsupportedExpectation,
    #[error("the request's body is too large")]
    BodyTooLarge,
    #[error("the request's body stopped arriving")]
    BodyStalled,
    #[error("the request's body is incomplete")]
    BodyBroken,
    /// A ban that began while the request's body was arriving, and how much longer it lasts.
    #[error("the address is banned")]
    Banned(Span),
    /// A pause that began while the request's connection was being made, and how much longer it lasts.
    #[error("the app has asked for a pause")]
    Paused(Span),
    #[error("the app is busy")]
    Overloaded,
    #[error("the server has no room for this request")]
    NoRoom,
    #[error("the app cannot be reached")]
    Unreachable(#[source] io::Error),
    #[error("the app did not give a valid answer")]
    BadResponse(#[source] Box<dyn Error + Send + Sync>),
    #[error("the app did not answer in time")]
    ResponseTimeout,
}

impl From<PathTooComplex> for ProxyError {
    fn from(_: PathTooComplex) -> Self {
        Self::PathTooLong
    }
}

impl From<NoRoom> for ProxyError {
    fn from(_: NoRoom) -> Self {
        Self::NoRoom
    }
}

impl ProxyError {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Route(RouteError::NotFound) => StatusCode::NOT_FOUND,
            Self::Malformed(_) | Self::Route(_) | Self::BodyBroken => StatusCode::BAD_REQUEST,
            Self::Connect | Self::OnlyPost => StatusCode::METHOD_NOT_ALLOWED,
            Self::PathTooLong => StatusCode::URI_TOO_LONG,
            Self::TooManyFields => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::UnsupportedCoding => StatusCode::NOT_IMPLEMENTED,
            Self::UnsupportedExpectation => StatusCode::EXPECTATION_FAILED,
            Self::BodyTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::BodyStalled => StatusCode::REQUEST_TIMEOUT,
            Self::Banned(_) | Self::Paused(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::Overloaded | Self::NoRoom => StatusCode::SERVICE_UNAVAILABLE,
            Self::Unreachable(error) if error.kind() == io::ErrorKind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            Self::Unreachable(_) | Self::BadResponse(_) => StatusCode::BAD_GATEWAY,
            Self::ResponseTimeout => StatusCode::GATEWAY_TIMEOUT,
        }
    }

    /// Its cause and the wait, if it is to be answered as a rule's refusal is.
    pub fn as_refusal(&self) -> Option<(&'static str, Span)> {
        match *self {
            Self::Banned(wait) => Some((BAN, wait)),
            Self::Paused(wait) => Some((PAUSE, wait)),
            _ => None,
        }
    }

    /// The value of `Allow`, for a 405.
    pub fn allowed_methods(&self) -> Option<&'static str> {
        match self {
            Self::Connect => Some("GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS"),
            Self::OnlyPost => Some("POST"),
            _ => None,
        }
    }

    /// Whether it is down to the request, and not to the app or to load.
    pub fn is_clients_doing(&self) -> bool {
        self.status() < StatusCode::BAD_GATEWAY
    }

    /// The message, followed by those of its sources. It is for the log alone.
    pub fn with_causes(&self) -> String {
        let chain = std::iter::successors(Some(self as &dyn Error), |&error| error.source());
        chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
    }
}
