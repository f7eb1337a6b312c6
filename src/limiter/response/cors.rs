//! Letting the scripts of listed origins read Penstock's own responses.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};

use crate::config::Cors;

/// Lets the request's origin read the response and all its headers. False if it is not allowed to.
pub fn write_cors(cors: &Cors, request: &HeaderMap, headers: &mut HeaderMap) -> bool {
    if cors.origins.is_empty() {
        return false;
    }
    let Some(origin) = request.get(header::ORIGIN) else { return false };
    let is_listed =
        cors.origins.iter().any(|listed| listed != "*" && listed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()));
    if !is_listed && !cors.any {
        return false;
    }
    let names: Vec<&str> = headers.keys().map(HeaderName::as_str).collect();
    if let Ok(names) = HeaderValue::try_from(names.join(", ")) {
        headers.append(header::ACCESS_CONTROL_EXPOSE_HEADERS, names);
    }
    if is_listed {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.append(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    } else {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    }
    headers.append(header::VARY, HeaderValue::from_static("Origin"));
    true
}

/// The response to a preflight that a rule refused, if its origin is allowed.
///
/// A browser hides a refused preflight from its script. So it is granted, uncached, and the request
/// that follows gets the refusal, which the script can read.
pub fn preflight_response(request: &HeaderMap, cors: &Cors) -> Option<Response<Bytes>> {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    for (asked, granted) in [
        (header::ACCESS_CONTROL_REQUEST_METHOD, header::ACCESS_CONTROL_ALLOW_METHODS),
        (header::ACCESS_CONTROL_REQUEST_HEADERS, header::ACCESS_CONTROL_ALLOW_HEADERS),
    ] {
        if let Some(value) = request.get(asked) {
            headers.insert(granted, value.clone());
        }
    }
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, 0.into());
    let is_allowed = write_cors(cors, request, headers);
    is_allowed.then_some(response)
}
