//! The changes that HTTP requires of a gateway, in both directions.

use std::{collections::HashSet, net::IpAddr};

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version,
    header::{self, CONNECTION, CONTENT_LENGTH, TRAILER, TRANSFER_ENCODING, UPGRADE},
};
use http_body::Body;
use smallvec::SmallVec;

use super::location::{rewrite_location, rewrite_refresh};
use crate::{
    config::{Policy, Route, Rule, Upstream},
    proxy::{error::ProxyError, request_body::RequestBody},
    request::{
        Input, METHOD_OVERRIDES, SCRIPT_NAME, X_FORWARDED_FOR, X_FORWARDED_PROTO, is_hop_by_hop, is_usual_header,
        remove_header, same_header,
    },
};

static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static X_REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

/// How a request reached Penstock.
pub struct ClientHop<'a> {
    pub client: IpAddr,
    pub peer: IpAddr,
    /// [`address_value`] of the peer.
    pub peer_value: &'a HeaderValue,
    /// The client's `Host`.
    pub host: Option<&'a HeaderValue>,
    /// The peer is a trusted proxy.
    pub is_trusted: bool,
    /// The client speaks TLS.
    pub is_secure: bool,
}

/// The headers that Penstock relies on, and so must reach the app only as Penstock read them.
pub struct HeaderPolicy {
    ip_header: HeaderName,
    /// That header, and those that carry a key.
    guarded: Vec<HeaderName>,
    /// Those, and all others that a rule reads.
    read: Vec<HeaderName>,
}

impl HeaderPolicy {
    pub fn new(policy: &Policy) -> Self {
        let ip_header = policy.client.ip_header.clone();
        let mut guarded = HashSet::from([ip_header.clone()]);
        for input in policy.key_inputs() {
            if let Input::Header(name) = input {
                guarded.insert(name);
            }
        }
        let mut read = guarded.clone();
        read.insert(SCRIPT_NAME.clone());
        for matcher in policy.rules.iter().flat_map(Rule::matchers) {
            read.extend(matcher.headers.iter().map(|(name, _)| name.clone()));
            if !matcher.methods.is_empty() {
                read.extend(METHOD_OVERRIDES.clone());
            }
        }
        Self { ip_header, guarded: guarded.into_iter().collect(), read: read.into_iter().collect() }
    }

    /// Whether the header may have had a part in deciding the request, or says where it is from.
    fn is_relied_on(&self, name: &str) -> bool {
        is_forwarding(name, same_header) || self.read.iter().any(|read| same_header(name, read.as_str()))
    }

    /// Whether PHP would read this header as another one, which we set or key on.
    fn is_disguised(&self, name: &str) -> bool {
        let passes_for = |guarded: &HeaderName| same_header(name, guarded.as_str()) && guarded != name;
        let passes_for_forwarding = name.starts_with('x') && !is_usual_header(name) && is_forwarding(name, same_header);
        passes_for_forwarding || self.guarded.iter().any(passes_for)
    }
}

/// Makes the request the one that the app gets. True if it asks for a WebSocket.
pub fn prepare_request(
    request: &mut Request<RequestBody>,
    hop: &ClientHop<'_>,
    route: &Route,
    policy: &HeaderPolicy,
) -> bool {
    let version = std::mem::replace(request.version_mut(), Version::HTTP_11);
    let has_body = !request.body().is_end_stream();
    let has_unsized_body = has_body && request.body().size_hint().exact().is_none();
    let may_upgrade = version == Version::HTTP_11 && request.method() == Method::GET && !has_body;
    let needs_length = matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH);
    let headers = request.headers_mut();

    let sets_forwarding = route.upstream.forwarded_headers;
    let keeps_forwarding = sets_forwarding && hop.is_trusted;
    // One pass over the names is quicker than looking each of these up.
    let mut has_trailers = false;
    let mut has_upgrade = false;
    let mut unwanted = SmallVec::new();
    for name in headers.keys() {
        has_trailers |= name == TRAILER;
        has_upgrade |= name == UPGRADE;
        let text = name.as_str();
        // We answer the expectation ourselves, as the body is first read.
        if is_hop_by_hop(text)
            || name == header::EXPECT
            || (!keeps_forwarding && (is_forwarding(text, str::eq) || policy.ip_header == name))
            || (!hop.is_trusted && text == SCRIPT_NAME.as_str())
            || policy.is_disguised(text)
        {
            unwanted.push(name.clone());
        }
    }
    let is_websocket = may_upgrade && has_upgrade && names_websocket(headers);
    remove_with_connection_options(headers, unwanted, |name| policy.is_relied_on(name));
    if has_trailers {
        remove_guarded_trailers(headers, policy, &route.upstream);
    }

    if is_websocket {
        offer_websocket(headers);
    } else if has_unsized_body {
        // Said outright, or hyper would drop such a body from a GET.
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    } else if !has_body && needs_length && version == Version::HTTP_2 {
        headers.insert(CONTENT_LENGTH, 0.into());
    }
    if sets_forwarding {
        set_forwarding_headers(headers, hop);
    }
    set_own_headers(request, &route.upstream);
    is_websocket
}

fn set_own_headers(request: &mut Request<RequestBody>, upstream: &Upstream) {
    for (name, value) in &upstream.headers {
        remove_header(request.headers_mut(), name);
        // The answer to these is the request itself, which would show the secrets to the client.
        let is_echoed = ["TRACE", "TRACK"].iter().any(|echoed| request.method().as_str().eq_ignore_ascii_case(echoed));
        if !value.is_empty() && !is_echoed {
            request.headers_mut().insert(name, value.clone());
        }
    }
}

/// Hyper sends only the trailers that `Trailer` names. Penstock has read none of them, so none may
/// be one that it relies on or sets, whoever the peer is.
fn remove_guarded_trailers(headers: &mut HeaderMap, policy: &HeaderPolicy, upstream: &Upstream) {
    let is_set = |name: &str| upstream.headers.iter().any(|(own, _)| same_header(name, own.as_str()));
    let is_allowed = |name: &str| !is_hop_by_hop(name) && !policy.is_relied_on(name) && !is_set(name);
    let is_allowed = |name: &&[u8]| HeaderName::from_bytes(name).is_ok_and(|name| is_allowed(name.as_str()));
    let allowed = tokens(headers, &TRAILER).filter(is_allowed).collect::<Vec<_>>().join(&b", "[..]);
    match HeaderValue::try_from(allowed) {
        Ok(allowed) if !allowed.is_empty() => headers.insert(TRAILER, allowed),
        _ => headers.remove(TRAILER),
    };
}

/// Makes the app's answer the one that the client gets. `host` is the client's `Host`.
pub fn prepare_response<B>(
    response: &mut Response<B>,
    websocket: bool,
    upstream: &Upstream,
    host: Option<&HeaderValue>,
) -> Result<(), ProxyError> {
    *response.version_mut() = Version::HTTP_11;
    let status = response.status();
    let switches = status == StatusCode::SWITCHING_PROTOCOLS;
    let headers = response.headers_mut();
    if switches && !(websocket && names_websocket(headers)) {
        return Err(ProxyError::BadResponse("it switched to a protocol that was not asked for".into()));
    }

    let mut length: Option<&HeaderValue> = None;
    let mut has_several_lengths = false;
    let mut has_no_length = status == StatusCode::NO_CONTENT;
    let mut unwanted = SmallVec::new();
    for (name, value) in headers.iter_mut() {
        match name.as_str() {
            "content-length" => {
                has_several_lengths |= length.is_some() || value.as_bytes().contains(&b',');
                length = Some(value);
            }
            "transfer-encoding" => {
                if !split_tokens(value).all(|coding| coding.eq_ignore_ascii_case(b"chunked")) {
                    return Err(ProxyError::BadResponse("it uses a transfer coding other than chunked".into()));
                }
                has_no_length = true;
                unwanted.push(TRANSFER_ENCODING);
            }
            "location" => replace_with(value, |value| rewrite_location(value, upstream, host)),
            "refresh" => replace_with(value, |value| rewrite_refresh(value, upstream, host)),
            other if is_hop_by_hop(other) => unwanted.push(name.clone()),
            _ => {}
        }
    }
    // Hyper has seen that they agree, if there is a body. HTTP/2 allows only one.
    if has_several_lengths {
        let length = length.and_then(|length| split_tokens(length).next()).map(HeaderValue::from_bytes);
        if let Some(Ok(length)) = length {
            headers.insert(CONTENT_LENGTH, length);
        }
    }

    // A 426 must say what to upgrade to (RFC 9110, 15.5.22).
    let required: Vec<HeaderValue> = match status {
        StatusCode::UPGRADE_REQUIRED => headers.get_all(UPGRADE).iter().cloned().collect(),
        _ => Vec::new(),
    };
    if has_no_length {
        unwanted.push(CONTENT_LENGTH);
    }
    remove_with_connection_options(headers, unwanted, |name| is_forwarding(name, str::eq));
    if switches {
        offer_websocket(headers);
    }
    for protocols in required {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.append(UPGRADE, protocols);
    }
    Ok(())
}

fn replace_with(value: &mut HeaderValue, rewrite: impl FnOnce(&HeaderValue) -> Option<HeaderValue>) {
    if let Some(rewritten) = rewrite(value) {
        *value = rewritten;
    }
}

fn split_tokens(line: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    line.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii)
}

fn tokens<'a>(headers: &'a HeaderMap, name: &'a HeaderName) -> impl Iterator<Item = &'a [u8]> {
    headers.get_all(name).into_iter().flat_map(split_tokens)
}

/// WebSocket is the only upgrade passed on: an h2c tunnel would carry uncounted requests.
fn names_websocket(headers: &HeaderMap) -> bool {
    tokens(headers, &UPGRADE).any(|protocol| protocol.eq_ignore_ascii_case(b"websocket"))
        && tokens(headers, &CONNECTION).any(|option| option.eq_ignore_ascii_case(b"upgrade"))
}

fn offer_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Removes `unwanted`, and the headers that `Connection` names. That is among them if it is there.
fn remove_with_connection_options(
    headers: &mut HeaderMap,
    mut unwanted: SmallVec<[HeaderName; 4]>,
    must_stay: impl Fn(&str) -> bool,
) {
    if unwanted.is_empty() {
        return;
    }
    for option in tokens(headers, &CONNECTION) {
        // `Connection` may not take away what frames the message, or what Penstock relies on.
        if !option.eq_ignore_ascii_case(b"keep-alive")
            && let Ok(name) = HeaderName::from_bytes(option)
            && name != header::HOST
            && name != CONTENT_LENGTH
            && !must_stay(name.as_str())
        {
            unwanted.push(name);
        }
    }
    for name in unwanted {
        headers.remove(name);
    }
}

/// Whether the header says where a request came from, if names are compared by `same`.
fn is_forwarding(name: &str, same: impl Fn(&str, &str) -> bool) -> bool {
    const PREFIX: &str = "x-forwarded-";
    name.get(..PREFIX.len()).is_some_and(|start| same(start, PREFIX))
        || same(name, "forwarded")
        || same(name, "x-real-ip")
}

/// Sets the forwarding headers. Any that the request still has came from a trusted proxy.
fn set_forwarding_headers(headers: &mut HeaderMap, hop: &ClientHop<'_>) {
    let mut chain = Vec::new();
    if hop.is_trusted {
        for line in headers.get_all(&X_FORWARDED_FOR) {
            chain.extend_from_slice(line.as_bytes());
            chain.extend_from_slice(b", ");
        }
    }
    let forwarded_for = if chain.is_empty() {
        hop.peer_value.clone()
    } else {
        chain.extend_from_slice(hop.peer_value.as_bytes());
        HeaderValue::try_from(chain).unwrap_or_else(|_| hop.peer_value.clone())
    };
    headers.insert(&X_FORWARDED_FOR, forwarded_for);

    let proto = if hop.is_secure {
        const { HeaderValue::from_static("https") }
    } else {
        const { HeaderValue::from_static("http") }
    };
    headers.entry(&X_FORWARDED_PROTO).or_insert(proto);
    if let Some(host) = hop.host {
        headers.entry(&X_FORWARDED_HOST).or_insert_with(|| host.clone());
    }
    let real_ip = if hop.client == hop.peer { hop.peer_value.clone() } else { address_value(hop.client) };
    headers.insert(&X_REAL_IP, real_ip);
}

/// An address as a header's value.
pub fn address_value(address: IpAddr) -> HeaderValue {
    HeaderValue::try_from(address.to_string()).unwrap_or(HeaderValue::from_static("unknown"))
}

/// Whether the request logs in its connection, as NTLM and Negotiate do, and not just itself.
pub fn logs_in_connection(headers: &HeaderMap) -> bool {
    headers.get_all(header::AUTHORIZATION).iter().any(|credentials| {
        let scheme = credentials.as_bytes().split(u8::is_ascii_whitespace).next().unwrap_or_default();
        scheme.eq_ignore_ascii_case(b"ntlm") || scheme.eq_ignore_ascii_case(b"negotiate")
    })
}
