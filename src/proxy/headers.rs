//! The changes that HTTP requires of a gateway, in both directions.

use std::net::IpAddr;

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version,
    header::{self, CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE},
};
use http_body::Body;
use smallvec::SmallVec;

use super::{Site, connection::Connection, fault::Fault, upload::Upload};
use crate::request::{Client, X_FORWARDED_FOR};

pub static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static X_REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

/// Makes the request the one that the app gets. True if it asks for a WebSocket.
pub fn prepare_request(
    request: &mut Request<Upload>,
    connection: &Connection,
    client: Client,
    site: &Site,
    route: usize,
) -> bool {
    let (version, empty) = (std::mem::replace(request.version_mut(), Version::HTTP_11), request.body().is_end_stream());
    let unsized_body = !empty && request.body().size_hint().exact().is_none();
    let method = request.method().clone();
    let headers = request.headers_mut();
    let websocket = version == Version::HTTP_11 && method == Method::GET && empty && names_websocket(headers);

    let announces = site.backends[route].route.upstream.forwarded_headers;
    let believed = announces && site.limiter.client.trusted_proxies.contains(connection.peer);
    remove_hop_by_hop(headers, |name| {
        // We answer the expectation ourselves, as the body is first read.
        name == "expect"
            || (!believed && (is_forwarding(name) || site.limiter.client.ip_header == name))
            || is_disguised(name, site)
    });

    if websocket {
        offer_websocket(headers);
    } else if unsized_body {
        // Said outright, or hyper would drop such a body from a GET.
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    } else if empty && version == Version::HTTP_2 && [Method::POST, Method::PUT, Method::PATCH].contains(&method) {
        headers.insert(CONTENT_LENGTH, 0.into());
    }
    if announces {
        announce(headers, connection, client);
    }
    websocket
}

/// Makes the app's answer the one that the client gets.
pub fn prepare_response<B>(response: &mut Response<B>, websocket: bool) -> Result<(), Fault> {
    *response.version_mut() = Version::HTTP_11;
    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    let headers = response.headers_mut();
    if switches && !(websocket && names_websocket(headers)) {
        return Err(Fault::BadAnswer("it switched to a protocol that was not asked for".into()));
    }
    let mut codings = tokens(headers, &TRANSFER_ENCODING).peekable();
    let chunked = codings.peek().is_some();
    if codings.any(|coding| !coding.eq_ignore_ascii_case(b"chunked")) {
        return Err(Fault::BadAnswer("it uses a transfer coding other than chunked".into()));
    }
    drop(codings);
    remove_hop_by_hop(headers, |name| chunked && name == "content-length");
    if switches {
        offer_websocket(headers);
    }
    Ok(())
}

fn tokens<'a>(headers: &'a HeaderMap, name: &'a HeaderName) -> impl Iterator<Item = &'a [u8]> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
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

/// Removes the headers that are about one connection, and those that `also` picks.
fn remove_hop_by_hop(headers: &mut HeaderMap, also: impl Fn(&str) -> bool) {
    let always = |name: &str| {
        matches!(
            name,
            "connection"
                | "keep-alive"
                | "proxy-connection"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "te"
                | "transfer-encoding"
                | "upgrade"
        )
    };
    let mut unwanted: SmallVec<[HeaderName; 4]> =
        headers.keys().filter(|name| always(name.as_str()) || also(name.as_str())).cloned().collect();
    if !unwanted.is_empty() {
        let named = tokens(headers, &CONNECTION).filter(|option| !option.eq_ignore_ascii_case(b"keep-alive"));
        // `Connection` may not take away what frames the message or says where it is from.
        let removable =
            |name: &HeaderName| name != header::HOST && name != CONTENT_LENGTH && !is_forwarding(name.as_str());
        unwanted.extend(named.filter_map(|option| HeaderName::from_bytes(option).ok()).filter(removable));
    }
    for name in unwanted {
        headers.remove(name);
    }
}

fn is_forwarding(name: &str) -> bool {
    name.starts_with("x-forwarded-") || name == "forwarded" || name == "x-real-ip"
}

/// Whether PHP would read this header as another one, which we set or key on.
fn is_disguised(name: &str, site: &Site) -> bool {
    let fold = |name: &str| name.replace(['_', '.'], "-");
    let folds = |name: &str| name.bytes().any(|byte| matches!(byte, b'_' | b'.'));
    let alike = |guarded: &HeaderName| {
        let guarded = guarded.as_str();
        guarded.len() == name.len() && guarded != name && (folds(name) || folds(guarded)) && fold(guarded) == fold(name)
    };
    (name.starts_with('x') && folds(name) && is_forwarding(&fold(name))) || site.guarded_headers.iter().any(alike)
}

/// Sets the forwarding headers. Those still there came from a trusted proxy.
fn announce(headers: &mut HeaderMap, connection: &Connection, client: Client) {
    let peer = connection.peer_text();
    let mut chain: SmallVec<[&[u8]; 2]> = headers.get_all(&X_FORWARDED_FOR).iter().map(HeaderValue::as_bytes).collect();
    let extended = (!chain.is_empty()).then(|| {
        chain.push(peer.as_bytes());
        HeaderValue::try_from(chain.join(&b", "[..])).ok()
    });
    drop(chain);
    headers.insert(&X_FORWARDED_FOR, extended.flatten().unwrap_or_else(|| peer.clone()));
    let proto = if connection.secure {
        const { HeaderValue::from_static("https") }
    } else {
        const { HeaderValue::from_static("http") }
    };
    headers.entry(&X_FORWARDED_PROTO).or_insert(proto);
    if let Some(host) = headers.get(header::HOST).cloned() {
        headers.entry(&X_FORWARDED_HOST).or_insert(host);
    }
    headers.insert(
        &X_REAL_IP,
        if client.address == connection.peer { peer.clone() } else { address_value(client.address) },
    );
}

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
