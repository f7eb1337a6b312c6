//! The form in which a request wants Penstock's own responses.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response, header, request::Parts};

use super::error::ProxyError;
use crate::limiter::Limiter;

/// The parts of a request that shape an error response. They are copied, because the request may
/// have gone to the app by the time that an error is known.
pub struct ErrorFormat {
    is_head: bool,
    accept: Option<HeaderValue>,
    origin: Option<HeaderValue>,
}

impl ErrorFormat {
    pub fn of(head: &Parts) -> Self {
        Self {
            is_head: head.method == Method::HEAD,
            accept: head.headers.get(header::ACCEPT).cloned(),
            origin: head.headers.get(header::ORIGIN).cloned(),
        }
    }

    pub fn render(&self, error: &ProxyError, limiter: &Limiter) -> Response<Bytes> {
        let mut request = HeaderMap::new();
        if let Some(accept) = &self.accept {
            request.insert(header::ACCEPT, accept.clone());
        }
        if let Some(origin) = &self.origin {
            request.insert(header::ORIGIN, origin.clone());
        }
        if let Some((cause, wait)) = error.as_refusal() {
            return limiter.refusal_response(cause, wait, &request);
        }
        let mut response = limiter.error_response(error.status(), Some(&error.to_string()), &request);
        if let Some(allowed) = error.allowed_methods() {
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static(allowed));
        }
        response
    }

    /// Leaves only the length of the body if the request was a HEAD. On HTTP/2, hyper would send it.
    pub fn fit_to_method(&self, response: &mut Response<Bytes>) {
        if self.is_head {
            let length = std::mem::take(response.body_mut()).len();
            response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
        }
    }
}
