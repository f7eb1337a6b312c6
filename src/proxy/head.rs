//! Checks on a request's head that hyper leaves to us, and one form for all HTTP versions.

use http::{HeaderValue, Method, StatusCode, Uri, Version, header, request::Parts};
use http_body::Body;

use super::{Site, connection::Connection, fault::Fault, headers::X_FORWARDED_PROTO, upload::Upload};
use crate::limiter::Answer;

pub const MAX_FIELDS: usize = 256;
pub const MAX_BYTES: usize = 64 * 1024;

/// Leaves the head with a target that is a path, at most one `Host`, and one `Cookie` line.
pub fn normalise(head: &mut Parts, body: &Upload) -> Result<(), Fault> {
    if head.method == Method::CONNECT {
        return Err(Fault::Connect);
    } else if head.headers.len() > MAX_FIELDS {
        return Err(Fault::TooManyFields);
    }
    settle_host(head)?;
    let path = head.uri.path();
    if !(path.starts_with('/') || (path == "*" && head.method == Method::OPTIONS)) {
        return Err(Fault::Malformed("the target is not a path"));
    }
    if head.version == Version::HTTP_2 {
        join_cookies(head);
    }
    if body.is_end_stream() {
        return Ok(());
    }
    let mut codings = head.headers.get_all(header::TRANSFER_ENCODING).into_iter();
    match (codings.next(), codings.next()) {
        (None, _) => {}
        (Some(_), _) if head.headers.contains_key(header::CONTENT_LENGTH) => {
            return Err(Fault::Malformed("the body has two lengths"));
        }
        (Some(coding), None) if coding.as_bytes().eq_ignore_ascii_case(b"chunked") => {}
        _ => return Err(Fault::Coding),
    }
    match head.headers.get(header::EXPECT) {
        Some(expectation) if !expectation.as_bytes().eq_ignore_ascii_case(b"100-continue") => Err(Fault::Expectation),
        _ => Ok(()),
    }
}

fn settle_host(head: &mut Parts) -> Result<(), Fault> {
    const BAD_HOST: Fault = Fault::Malformed("the request needs exactly one valid Host");
    let mut hosts = head.headers.get_all(header::HOST).into_iter();
    let (host, None) = (hosts.next(), hosts.next()) else { return Err(BAD_HOST) };
    let Some(authority) = head.uri.authority() else {
        let valid = host.map_or(head.version == Version::HTTP_10, |host| is_host(host.as_bytes()));
        return if valid { Ok(()) } else { Err(BAD_HOST) };
    };
    // An absolute target replaces Host (RFC 9112, 3.2.2). On HTTP/2 they must agree (RFC 9113, 8.3.1).
    let named = authority.as_str().as_bytes();
    let agrees = host.map_or(head.version != Version::HTTP_11, |host| {
        head.version != Version::HTTP_2 || host.as_bytes().eq_ignore_ascii_case(named)
    });
    let named = HeaderValue::from_bytes(named).ok().filter(|_| agrees && is_host(named)).ok_or(BAD_HOST)?;
    head.headers.insert(header::HOST, named);
    head.uri = head.uri.path_and_query().cloned().map(Uri::from).ok_or(Fault::Malformed("the target is not a path"))?;
    Ok(())
}

/// A name or an address in brackets, and perhaps a port.
fn is_host(host: &[u8]) -> bool {
    let (name, rest, in_name): (_, _, fn(&u8) -> bool) = match host {
        [b'[', rest @ ..] => {
            let Some(end) = rest.iter().position(|&byte| byte == b']') else { return false };
            (&rest[..end], &rest[end + 1..], |byte| byte.is_ascii_hexdigit() || matches!(byte, b':' | b'.'))
        }
        _ => {
            let (name, rest) = host.split_at(host.iter().position(|&byte| byte == b':').unwrap_or(host.len()));
            (name, rest, |byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_'))
        }
    };
    let port_is_valid =
        rest.is_empty() || rest.strip_prefix(b":").is_some_and(|port| port.iter().all(u8::is_ascii_digit));
    !name.is_empty() && name.iter().all(in_name) && port_is_valid
}

fn join_cookies(head: &mut Parts) {
    let lines = head.headers.get_all(header::COOKIE);
    if lines.iter().nth(1).is_some()
        && let Ok(joined) =
            HeaderValue::try_from(lines.iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]))
    {
        head.headers.insert(header::COOKIE, joined);
    }
}

/// The redirect to HTTPS, if this request is to get one.
pub fn redirect(head: &Parts, connection: &Connection, site: &Site) -> Option<Answer> {
    let port = site.config.tls.as_ref()?.redirect.filter(|_| !connection.secure)?;
    // A trusted balancer may have ended TLS itself, and then we would loop. Behind the PROXY protocol
    // it has to say so, because a balancer that passes bytes on says nothing.
    let says = |proto: &[u8]| {
        head.headers.get(&X_FORWARDED_PROTO).is_some_and(|said| said.as_bytes().eq_ignore_ascii_case(proto))
    };
    let trusted = site.limiter.client.trusted_proxies.contains(connection.peer);
    if (trusted && !says(b"http")) || (site.config.proxy_protocol && says(b"https")) {
        return None;
    }
    let host = head.headers.get(header::HOST).map_or(Some("localhost"), |host| host.to_str().ok())?;
    let host = host.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map_or(host, |(name, _)| name);
    let port = if port == 443 { String::new() } else { format!(":{port}") };
    let target =
        head.uri.path_and_query().map(|target| target.as_str()).filter(|target| target.starts_with('/')).unwrap_or("/");
    let answer = http::Response::builder().status(StatusCode::PERMANENT_REDIRECT);
    answer.header(header::LOCATION, format!("https://{host}{port}{target}")).body(Default::default()).ok()
}
