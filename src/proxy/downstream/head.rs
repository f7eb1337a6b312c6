//! Checks on a request's head that hyper leaves to us, and one form for all HTTP versions.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, Uri, Version, header, request::Parts};
use http_body::Body;

use super::handshake::Peer;
use crate::{
    config::Config,
    proxy::{error::ProxyError, request_body::RequestBody, transport::MAX_FIELDS},
    request::forwarded_proto_is,
};

const BAD_HOST: ProxyError = ProxyError::Malformed("the request needs exactly one valid Host");
const BAD_TARGET: ProxyError = ProxyError::Malformed("the target is not a path");

/// Leaves the head with a target that is a path, at most one `Host`, and one `Cookie` line.
pub fn normalise(head: &mut Parts, body: &RequestBody) -> Result<(), ProxyError> {
    if head.method == Method::CONNECT {
        return Err(ProxyError::Connect);
    }
    if head.headers.len() > MAX_FIELDS {
        return Err(ProxyError::TooManyFields);
    }
    normalise_host(head)?;
    let path = head.uri.path();
    if !(path.starts_with('/') || (path == "*" && head.method == Method::OPTIONS)) {
        return Err(BAD_TARGET);
    }
    if head.version == Version::HTTP_2 {
        join_cookies(&mut head.headers);
    }
    if body.is_end_stream() { Ok(()) } else { check_body_headers(&head.headers) }
}

fn check_body_headers(headers: &HeaderMap) -> Result<(), ProxyError> {
    let mut codings = headers.get_all(header::TRANSFER_ENCODING).into_iter();
    if let Some(coding) = codings.next() {
        if headers.contains_key(header::CONTENT_LENGTH) {
            return Err(ProxyError::Malformed("the body has two lengths"));
        }
        if !coding.as_bytes().eq_ignore_ascii_case(b"chunked") || codings.next().is_some() {
            return Err(ProxyError::UnsupportedCoding);
        }
    }
    match headers.get(header::EXPECT) {
        Some(expected) if !expected.as_bytes().eq_ignore_ascii_case(b"100-continue") => {
            Err(ProxyError::UnsupportedExpectation)
        }
        _ => Ok(()),
    }
}

/// Checks `Host`, and moves the host of an absolute target into it.
fn normalise_host(head: &mut Parts) -> Result<(), ProxyError> {
    let mut hosts = head.headers.get_all(header::HOST).into_iter();
    let host = hosts.next();
    if hosts.next().is_some() {
        return Err(BAD_HOST);
    }
    let Some(authority) = head.uri.authority() else {
        let is_valid = host.map_or(head.version == Version::HTTP_10, |host| is_host(host.as_bytes()));
        return if is_valid { Ok(()) } else { Err(BAD_HOST) };
    };
    // An absolute target replaces Host (RFC 9112, 3.2.2). On HTTP/2 they must agree (RFC 9113, 8.3.1).
    let named = authority.as_str().as_bytes();
    let agrees = match host {
        Some(host) => head.version != Version::HTTP_2 || host.as_bytes().eq_ignore_ascii_case(named),
        None => head.version != Version::HTTP_11,
    };
    if !agrees || !is_host(named) {
        return Err(BAD_HOST);
    }
    head.headers.insert(header::HOST, HeaderValue::from_bytes(named).map_err(|_| BAD_HOST)?);
    head.uri = head.uri.path_and_query().cloned().map(Uri::from).ok_or(BAD_TARGET)?;
    Ok(())
}

/// A name or an address in brackets, and perhaps a port.
fn is_host(host: &[u8]) -> bool {
    if let Some(rest) = host.strip_prefix(b"[") {
        let Some(end) = rest.iter().position(|&byte| byte == b']') else { return false };
        let is_address = rest[..end].iter().all(|byte| byte.is_ascii_hexdigit() || matches!(byte, b':' | b'.'));
        return end > 0 && is_address && is_port_or_nothing(&rest[end + 1..]);
    }
    // RFC 3986 also allows `,`, `;` and `%`. Apps split or decode at those, and would see another host than rules do.
    let in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"-._~!$&'()*+=".contains(byte);
    let end = host.iter().position(|byte| !in_name(byte)).unwrap_or(host.len());
    end > 0 && is_port_or_nothing(&host[end..])
}

fn is_port_or_nothing(rest: &[u8]) -> bool {
    rest.is_empty() || rest.strip_prefix(b":").is_some_and(|port| port.iter().all(u8::is_ascii_digit))
}

fn join_cookies(headers: &mut HeaderMap) {
    let lines = headers.get_all(header::COOKIE);
    if lines.iter().nth(1).is_none() {
        return;
    }
    let joined = lines.iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
    if let Ok(joined) = HeaderValue::try_from(joined) {
        headers.insert(header::COOKIE, joined);
    }
}

/// The redirect to HTTPS, if this request is to get one.
pub fn https_redirect(head: &Parts, peer: Peer, config: &Config) -> Option<Response<Bytes>> {
    let port = config.tls.as_ref()?.redirect?;
    if peer.is_secure || tls_may_have_ended_earlier(&head.headers, peer, config) {
        return None;
    }
    let host = head.headers.get(header::HOST).map_or(Some("localhost"), |host| host.to_str().ok())?;
    let name = match host.rsplit_once(':') {
        Some((name, port)) if !port.contains(']') => name,
        _ => host,
    };
    let port = if port == 443 { String::new() } else { format!(":{port}") };
    let target = match head.uri.path_and_query() {
        Some(target) if target.as_str().starts_with('/') => target.as_str(),
        _ => "/",
    };
    let response = Response::builder().status(StatusCode::PERMANENT_REDIRECT);
    response.header(header::LOCATION, format!("https://{name}{port}{target}")).body(Bytes::new()).ok()
}

/// A trusted balancer may have ended TLS itself, and then a redirect would loop. Behind the PROXY
/// protocol it has to say so, because a balancer that passes bytes on says nothing.
fn tls_may_have_ended_earlier(headers: &HeaderMap, peer: Peer, config: &Config) -> bool {
    let is_trusted = config.policy.client.trusted_proxies.contains(peer.address);
    (is_trusted && !forwarded_proto_is(headers, "http"))
        || (config.proxy_protocol && forwarded_proto_is(headers, "https"))
}
