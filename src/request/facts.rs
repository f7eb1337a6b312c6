//! All that rules can know about a request.

use std::borrow::Cow;

use http::{HeaderMap, HeaderValue, Method, Uri, header};

use super::{
    Client, Geo, Needs, PassId, PathTooComplex, Readings, RouteError, RouteId, Router,
    input::{self, Likeness, SCRIPT_NAME},
};
use crate::algorithm::Span;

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
    /// Set by a caller that knows of a body which the head does not announce, as HTTP/2 allows.
    pub has_body: bool,
    /// Empty unless a rule or a queue reads it.
    pub geo: Geo,
    /// The valid pass that it carries, if the file uses `challenge`.
    pub pass: Option<PassId>,
    /// Set by a caller whose upstream has `obey_retry_after`.
    pub pausing: Pausing,
}

/// What a pause of its upstream means for a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pausing {
    Never,
    /// A pause may still start before the request is sent, so all that it is charged must be refundable.
    Possible,
    /// The same, and one ended this long ago. Buckets have filled during it, and must not let a burst through.
    Ended(Span),
    /// A pause lasts this much longer, and the request cannot wait for that.
    TooLong(Span),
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
        let mut path = if needs.path { Readings::of(uri.path())? } else { Readings::unread(uri.path()) };
        let host = if needs.host { host(uri, headers) } else { Cow::from("") };
        let route = router.choose(&host, &path);
        // Routes go by the whole path. The header reaches the app only from a trusted proxy.
        if needs.path
            && client.is_some_and(|client| client.is_relayed)
            && let Some(rest) = path_after_script_name(uri.path(), headers)
        {
            path.add(Readings::of(&rest)?);
        }
        Ok(Self {
            method,
            uri,
            headers,
            client,
            path,
            host,
            route,
            has_body: false,
            geo: Geo::default(),
            pass: None,
            pausing: Pausing::Never,
        })
    }

    /// The decoded values of the query parameter `name`.
    pub(super) fn query(&self, name: &str) -> impl Iterator<Item = (Likeness, Cow<'a, str>)> {
        input::parameter(self.uri.query().unwrap_or_default(), name)
    }

    /// The methods that the request asks the app to take instead of its own.
    pub(super) fn method_overrides(&self) -> impl Iterator<Item = Cow<'a, str>> {
        let in_headers = input::method_overrides(self.headers).map(|line| String::from_utf8_lossy(line.as_bytes()));
        in_headers.chain(self.query("_method").map(|(_, method)| method))
    }

    /// Whether a page may have made a browser send it, as an image or a link does.
    ///
    /// A page can have the `Referer` left out, and over plain HTTP there is no `Sec-Fetch-Site`. An image
    /// or a stylesheet then still shows in `Accept`.
    pub fn is_caused_by_page(&self) -> bool {
        let accept = self.headers.get(header::ACCEPT).map_or(&[][..], HeaderValue::as_bytes);
        self.headers.contains_key(header::REFERER)
            || self.headers.get("sec-fetch-site").is_some_and(|site| site != "none")
            || accept.starts_with(b"image/")
            || accept.starts_with(b"text/css")
    }

    /// Whether this is a browser's CORS preflight, which carries no credentials and can do nothing.
    pub fn is_preflight(&self) -> bool {
        self.method == Method::OPTIONS
            && self.headers.contains_key(header::ORIGIN)
            && self.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
            && !self.has_body
            && !self.headers.contains_key(header::TRANSFER_ENCODING)
            && self.headers.get_all(header::CONTENT_LENGTH).iter().all(|length| length == "0")
            && self.method_overrides().next().is_none()
    }
}

/// The path as gunicorn gives it to the app. It takes the last such header, and older versions look for it anywhere.
fn path_after_script_name(path: &str, headers: &HeaderMap) -> Option<String> {
    let script_name = str::from_utf8(headers.get_all(&SCRIPT_NAME).iter().next_back()?.as_bytes()).ok()?;
    let (_, rest) = path.split_once(script_name)?;
    Some(format!("/{}", rest.strip_prefix('/').unwrap_or(rest)))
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
