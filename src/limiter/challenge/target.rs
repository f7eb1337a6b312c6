//! Which requests can get the check page, and where their browsers are sent after it.

use std::borrow::Cow;

use http::{HeaderMap, HeaderValue, Method, Uri, header};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::{limiter::response::accepts_html, request::Client};

/// A longer target loses its query, or becomes `/`.
const MAX_TARGET: usize = 4096;

/// With these and all that is not ASCII escaped, a target is safe in a header and in a quoted attribute.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>');

/// A request for a page, by a browser that could go through the check page.
pub struct PageRequest<'a> {
    pub(super) client: Client,
    pub is_get: bool,
    uri: &'a Uri,
    headers: &'a HeaderMap,
}

/// A path and query on this site.
pub struct Target<'a>(Cow<'a, str>);

impl<'a> PageRequest<'a> {
    /// `None` unless it is a GET or POST that accepts HTML.
    pub fn new(method: &Method, uri: &'a Uri, headers: &'a HeaderMap, client: Client) -> Option<Self> {
        let is_get = method == Method::GET;
        ((is_get || method == Method::POST) && accepts_html(headers)).then_some(Self { client, is_get, uri, headers })
    }

    /// A redirect cannot repeat a POST, so that leads back to the page that it came from.
    pub(super) fn target(&self) -> Target<'a> {
        let text =
            if self.is_get { self.uri.path_and_query().map(|target| target.as_str()) } else { self.own_referer() };
        Target::new(text.unwrap_or_default())
    }

    /// The path and query of a `Referer` that is on this host.
    fn own_referer(&self) -> Option<&'a str> {
        let text = |name| self.headers.get(name)?.to_str().ok();
        let (_, address) = text(header::REFERER)?.split_once("://")?;
        let (host, target) = address.split_at(address.find('/')?);
        host.eq_ignore_ascii_case(text(header::HOST)?).then_some(target)
    }
}

impl<'a> Target<'a> {
    /// Makes a target of any text. One that is a target already stays as it is.
    pub fn new(text: &'a str) -> Self {
        let escaped =
            |text: &'a str| Some(Cow::from(utf8_percent_encode(text, ESCAPED))).filter(|text| text.len() <= MAX_TARGET);
        let target = escaped(text).or_else(|| escaped(text.split_once('?')?.0)).unwrap_or_default();
        // A browser takes what follows two slashes of either kind as another site's name.
        match target.strip_prefix('/') {
            Some(rest) if rest.starts_with(['/', '\\']) => {
                Self(format!("/{}", rest.trim_start_matches(['/', '\\'])).into())
            }
            Some(_) => Self(target),
            None => Self("/".into()),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn to_header(&self) -> HeaderValue {
        HeaderValue::from_str(&self.0).unwrap_or(HeaderValue::from_static("/"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::ClientPolicy;

    #[test]
    fn a_target_is_text_and_stays_on_the_site() {
        let long_query = format!("/a?{}", "q".repeat(MAX_TARGET));
        let long_path = "/a".repeat(MAX_TARGET);
        for (text, expected) in [
            ("/a/b?c=d&e=%20'", "/a/b?c=d&e=%20'"),
            ("//example.com/a", "/example.com/a"),
            ("/\\/example.com", "/example.com"),
            ("/\t/example.com", "/%09/example.com"),
            ("https://example.com/", "/"),
            ("\\\\example.com", "/"),
            ("javascript:alert(1)", "/"),
            ("", "/"),
            ("/\"><script>\r\nü", "/%22%3E%3Cscript%3E%0D%0A%C3%BC"),
            (&long_query, "/a"),
            (&long_path, "/"),
        ] {
            assert_eq!(Target::new(text).as_str(), expected);
            assert_eq!(Target::new(expected).as_str(), expected);
        }
    }

    #[test]
    fn a_post_leads_back_to_its_own_sites_referer() {
        let client = ClientPolicy::default().client([192, 0, 2, 1].into());
        let uri = Uri::from_static("/comment");
        for (referer, expected) in [
            ("https://Site.example:8443/post?id=1", "/post?id=1"),
            ("https://site.example:8443//other.example", "/other.example"),
            ("https://other.example/post", "/"),
            ("https://site.example:8443@other.example/post", "/"),
            ("nonsense", "/"),
        ] {
            let headers =
                [(header::HOST, "site.example:8443"), (header::ACCEPT, "text/html"), (header::REFERER, referer)];
            let headers = headers.into_iter().map(|(name, value)| (name, HeaderValue::from_static(value))).collect();
            assert_eq!(PageRequest::new(&Method::POST, &uri, &headers, client).unwrap().target().as_str(), expected);
        }
    }
}
