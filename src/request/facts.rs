//! All that rules can know about a request.

use std::borrow::Cow;

use http::{HeaderMap, Method, Uri, header};

use super::{Client, Needs, PathTooComplex, Readings, RouteError, RouteId, Router, same_parameter};

/// A request's head, with its client, the readings of its path and its route.
pub struct Facts<'a> {
    pub method: &'a Method,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    /// Unknown only in the tower layer, when the server does not supply the peer's address.
    pub client: Option<Client>,
    pub path: Readings<'a>,
    /// In lower case, without a port or a final dot. Empty if the request names none.
    pub host: Cow<'a, str>,
    /// Rules can decide a request that has no route. It is for whoever forwards it to reject it.
    pub route: Result<RouteId<'a>, RouteError>,
}

impl<'a> Facts<'a> {
    pub fn new(
        method: &'a Method,
        uri: &'a Uri,
        headers: &'a HeaderMap,
        client: Option<Client>,
        router: &'a Router,
        needs: Needs,
    ) -> Result<Self, PathTooComplex> {
        let path = if needs.path { Readings::of(uri.path())? } else { Readings::unread(uri.path()) };
        let host = if needs.host { host(uri, headers) } else { Cow::from("") };
        let route = router.choose(&host, &path);
        Ok(Self { method, uri, headers, client, path, host, route })
    }

    /// The decoded values of the query parameter `name`.
    pub(super) fn query<'n>(&self, name: &'n str) -> impl Iterator<Item = Cow<'a, str>> + use<'a, 'n> {
        // A pair that is shorter than the name need not be decoded.
        let pairs = self.uri.query().unwrap_or_default().split('&').filter(|pair| pair.len() >= name.len());
        pairs.filter_map(move |pair| {
            let (found, value) = form_urlencoded::parse(pair.as_bytes()).next()?;
            same_parameter(&found, name).then_some(value)
        })
    }

    /// Whether this is a browser's CORS preflight, which carries no credentials and no body.
    pub fn is_preflight(&self) -> bool {
        self.method == Method::OPTIONS
            && self.headers.contains_key(header::ORIGIN)
            && self.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
    }
}

fn host<'a>(uri: &'a Uri, headers: &'a HeaderMap) -> Cow<'a, str> {
    let named = || headers.get(header::HOST)?.to_str().ok();
    let authority = uri.host().or_else(named).unwrap_or_default();
    let end = match authority.find(']') {
        Some(bracket) => bracket + 1,
        None => authority.find(':').unwrap_or(authority.len()),
    };
    let host = authority[..end].trim_end_matches('.');
    if host.bytes().any(|b| b.is_ascii_uppercase()) { host.to_ascii_lowercase().into() } else { host.into() }
}
