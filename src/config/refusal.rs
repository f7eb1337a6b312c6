//! `[refusal]`, and a rule's own.

use http::{HeaderMap, HeaderValue, StatusCode, Uri, header};

use super::{fields, matcher::header_name, node::Node};

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub status: StatusCode,
    /// `None` is a body that follows `Accept`.
    pub body: Option<String>,
    pub content_type: HeaderValue,
    pub headers: HeaderMap,
    pub cors: Cors,
}

/// The origins whose scripts may read Penstock's own answers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cors {
    pub origins: Vec<String>,
    pub any: bool,
}

const PLAIN: &str = "text/plain; charset=utf-8";

impl Default for Refusal {
    fn default() -> Self {
        Self {
            status: StatusCode::TOO_MANY_REQUESTS,
            body: None,
            content_type: HeaderValue::from_static(PLAIN),
            headers: HeaderMap::new(),
            cors: Cors::default(),
        }
    }
}

impl Refusal {
    /// What a `deny` rule inherits. The shared status and body are about waiting, so it has neither.
    pub(super) fn for_denial(&self) -> Self {
        Self {
            status: StatusCode::FORBIDDEN,
            headers: self.headers.clone(),
            cors: self.cors.clone(),
            ..Self::default()
        }
    }
}

/// Overrides `refusal` with the fields that `node` has.
pub(super) fn read(node: Node<'_>, mut refusal: Refusal) -> Option<Refusal> {
    let table = node.table(fields::REFUSAL)?;
    if let Some(status) = table.read("status", |node| StatusCode::from_u16(node.integer(400..=599)?).ok()) {
        refusal.status = status;
    }
    if let Some(body) = table.get("body") {
        table.forbid(&["body_file"], "there is a `body` already; keep one of them");
        refusal.body = body.text();
    } else if let Some(file) = table.get("body_file") {
        refusal.body = file.file();
        refusal.content_type =
            HeaderValue::from_static(match file.path()?.extension().and_then(|ending| ending.to_str()) {
                Some("html" | "htm") => "text/html; charset=utf-8",
                Some("json") => "application/json",
                _ => PLAIN,
            });
    } else if refusal.body.is_none() {
        table.forbid(&["content_type"], "it is the type of a `body` or `body_file`, and there is none");
    }
    if let Some(content_type) = table.read("content_type", header_value) {
        refusal.content_type = content_type;
    }
    if let Some(headers) = table.get("headers") {
        refusal.headers = headers
            .entries()
            .into_iter()
            .filter_map(|entry| Some((extra_header(entry)?, header_value(entry)?)))
            .collect();
    }
    if let Some(origins) = table.get("cors_origins") {
        let origins: Vec<String> = origins.items().into_iter().filter_map(|item| item.with(origin)).collect();
        refusal.cors = Cors { any: origins.iter().any(|origin| origin == "*"), origins };
    }
    Some(refusal)
}

fn extra_header(entry: Node<'_>) -> Option<http::HeaderName> {
    let name = entry.check(header_name(entry.name))?;
    let ours = [
        header::CONTENT_LENGTH,
        header::CONTENT_TYPE,
        header::TRANSFER_ENCODING,
        header::CONNECTION,
        header::RETRY_AFTER,
    ];
    entry.require(!ours.contains(&name) && name != "x-retry-in", "Penstock writes this header itself").map(|()| name)
}

/// A secret that comes from a file often ends in a newline, so the value is trimmed.
pub(super) fn header_value(node: Node<'_>) -> Option<HeaderValue> {
    node.with(|text| text.trim().parse().map_err(|_| "a header's value is one line of printable text"))
}

/// An origin as browsers send it.
fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.trim_end_matches('/').to_ascii_lowercase();
    let whole = text.parse::<Uri>().is_ok_and(|uri| uri.scheme().is_some() && uri.path() == "/") && !text.contains('*');
    let default_port = if text.starts_with("https:") { ":443" } else { ":80" };
    let origin = (whole || text == "*").then(|| text.strip_suffix(default_port).unwrap_or(&text).into());
    origin.ok_or("an origin is a scheme and a host, such as \"https://app.example.com\", or \"*\" alone")
}
