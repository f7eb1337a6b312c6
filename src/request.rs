//! What a request says about itself: its client, its path as apps read it, and its keys.

mod address;
mod client;
mod key;
mod matcher;
mod path;
mod pattern;
mod routing;

use std::borrow::Cow;

use http::{HeaderMap, Method, Uri, header};

pub use address::{AddressSet, canonical, is_private, network, parse_address, parse_ranges, spelled};
pub use client::{Client, ClientPolicy, X_FORWARDED_FOR};
pub use key::{Identity, Key, KeyFault, KeySpec, OnMissingKey, Part, digest};
pub use matcher::{METHOD_OVERRIDES, Matcher, Quantifier};
pub use path::Readings;
pub use pattern::{HostPattern, PathPattern, ValuePattern};
pub use routing::{Destination, RouteFault, Selector, choose_route};

/// A request's head, as rules see it.
pub struct View<'a> {
    pub method: &'a Method,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    /// Unknown only in the tower layer, when the server does not supply the peer's address.
    pub client: Option<Client>,
    pub path: Readings<'a>,
    /// The name of the route that serves it.
    pub route: &'a str,
}

/// The path has more readings than are worth working through.
#[derive(Debug)]
pub struct TooTangled;

impl<'a> View<'a> {
    pub fn new(
        method: &'a Method,
        uri: &'a Uri,
        headers: &'a HeaderMap,
        client: Option<Client>,
    ) -> Result<Self, TooTangled> {
        Ok(Self { method, uri, headers, client, path: Readings::of(uri.path())?, route: "default" })
    }

    /// The host in lower case, without a port or a final dot. Empty if the request names none.
    pub fn host(&self) -> Cow<'a, str> {
        let named = || self.headers.get(header::HOST)?.to_str().ok();
        let authority = self.uri.host().or_else(named).unwrap_or_default();
        let end = match authority.find(']') {
            Some(bracket) => bracket + 1,
            None => authority.find(':').unwrap_or(authority.len()),
        };
        let host = authority[..end].trim_end_matches('.');
        if host.bytes().any(|b| b.is_ascii_uppercase()) { host.to_ascii_lowercase().into() } else { host.into() }
    }

    /// The decoded values of the query parameter `name`.
    fn query<'n>(&self, name: &'n str) -> impl Iterator<Item = Cow<'a, str>> + use<'a, 'n> {
        form_urlencoded::parse(self.uri.query().unwrap_or_default().as_bytes())
            .filter(move |(found, _)| same_parameter(found, name))
            .map(|(_, value)| value)
    }

    /// Whether this is a browser's CORS preflight, which carries no credentials and no body.
    pub fn is_preflight(&self) -> bool {
        self.method == Method::OPTIONS
            && self.headers.contains_key(header::ORIGIN)
            && self.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
    }
}

/// Whether an app may read the query or cookie name `found` as `name`. PHP drops leading spaces,
/// and turns dots, spaces and an open bracket into underscores.
pub fn same_parameter(found: &str, name: &str) -> bool {
    let fold = |byte| if matches!(byte, b'.' | b' ' | b'[') { b'_' } else { byte };
    found.trim_start_matches(' ').bytes().map(fold).eq(name.bytes().map(fold))
}

/// A client's bytes as one short line that is safe in a log, a terminal or a page's text.
pub fn printable(bytes: &[u8]) -> String {
    const LONGEST: usize = 120;
    let mut text = bytes[..bytes.len().min(LONGEST)].escape_ascii().to_string();
    text.extend((bytes.len() > LONGEST).then_some('…'));
    text
}
