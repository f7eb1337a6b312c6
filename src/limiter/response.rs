//! The responses that Penstock gives itself.

mod body;
mod cors;
mod retry;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};

pub use cors::{preflight_response, write_cors};
pub use retry::{RETRY_HINT, go_duration};

use crate::{
    algorithm::Span,
    config::{Cors, Refusal},
};

/// The response to a request that `rule` refused, with the status, body and retry headers.
pub fn refusal_response(refusal: &Refusal, rule: &str, wait: Option<Span>, request: &HeaderMap) -> Response<Bytes> {
    let (content_type, body) = match &refusal.body {
        Some(template) => (refusal.content_type.clone(), body::from_template(template, rule, wait)),
        None => body::negotiated(refusal.status, None, wait, request),
    };
    response(refusal.status, content_type, body, wait)
}

/// A whole response that is no refusal, in a type that the request accepts.
pub fn error_response(status: StatusCode, detail: Option<&str>, request: &HeaderMap, cors: &Cors) -> Response<Bytes> {
    let wait = (status == StatusCode::SERVICE_UNAVAILABLE).then_some(RETRY_HINT);
    let (content_type, body) = body::negotiated(status, detail, wait, request);
    let mut response = response(status, content_type, body, wait);
    write_cors(cors, request, response.headers_mut());
    response
}

fn response(status: StatusCode, content_type: HeaderValue, body: Bytes, wait: Option<Span>) -> Response<Bytes> {
    // Hyper parses the next request into this map, so it has room for a browser's headers too.
    let mut headers = HeaderMap::with_capacity(12);
    headers.insert(header::CONTENT_TYPE, content_type);
    headers.insert(header::CACHE_CONTROL, const { HeaderValue::from_static("no-store") });
    if let Some(wait) = wait {
        retry::write_retry_headers(&mut headers, wait);
    }
    let mut response = Response::new(body);
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}
