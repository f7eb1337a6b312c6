//! The responses that Penstock gives itself.

mod body;
mod cors;
mod retry;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};

pub use body::accepts_html;
pub use cors::preflight_response;
use cors::write_cors;
pub use retry::{RETRY_HINT, go_duration};

use crate::{
    algorithm::Span,
    config::{Cors, Refusal},
};

/// The response to a request that `rule` refused. A `check_page` takes the place of the usual body.
pub fn refusal_response(
    refusal: &Refusal,
    rule: &str,
    wait: Option<Span>,
    check_page: Option<Bytes>,
    request: &HeaderMap,
) -> Response<Bytes> {
    let status = refusal.status;
    let mut response = match (check_page, &refusal.body) {
        (Some(page), _) => check_page_response(status, page, wait),
        (None, Some(template)) => {
            response(status, refusal.content_type.clone(), body::from_template(template, rule, wait), wait)
        }
        (None, None) => {
            let (content_type, body) = body::negotiated(status, None, wait, request);
            response(status, content_type, body, wait)
        }
    };
    let headers = response.headers_mut();
    if !refusal.headers.is_empty() {
        headers.extend(refusal.headers.clone());
    }
    write_cors(&refusal.cors, request, headers);
    response
}

pub fn check_page_response(status: StatusCode, page: Bytes, wait: Option<Span>) -> Response<Bytes> {
    static X_ROBOTS_TAG: HeaderName = HeaderName::from_static("x-robots-tag");
    let mut response = response(status, const { HeaderValue::from_static(body::HTML) }, page, wait);
    response.headers_mut().insert(&X_ROBOTS_TAG, const { HeaderValue::from_static("noindex") });
    // The app must not take the page that follows for one that a link of its own has led to.
    response.headers_mut().insert(header::REFERRER_POLICY, const { HeaderValue::from_static("no-referrer") });
    response
}

pub fn redirect_response(location: HeaderValue) -> Response<Bytes> {
    let mut response = response(StatusCode::SEE_OTHER, HeaderValue::from_static(body::HTML), Bytes::new(), None);
    response.headers_mut().insert(header::LOCATION, location);
    response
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
