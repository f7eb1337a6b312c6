//! The bodies of Penstock's own responses: text, JSON, a page, or the user's template.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use serde::Serialize;

use super::retry::{go_duration, whole_seconds};
use crate::algorithm::Span;

pub const HTML: &str = "text/html; charset=utf-8";

/// A content type and a body, in the format that the request prefers.
pub fn negotiated(
    status: StatusCode,
    detail: Option<&str>,
    wait: Option<Span>,
    request: &HeaderMap,
) -> (HeaderValue, Bytes) {
    let title = status.canonical_reason().unwrap_or("Refused");
    match preferred(request) {
        Format::Text => (const { HeaderValue::from_static("text/plain; charset=utf-8") }, text(title, detail)),
        Format::Json => {
            let retry_after = wait.map(whole_seconds);
            let problem = Problem { r#type: "about:blank", title, status: status.as_u16(), detail, retry_after };
            let json = serde_json::to_string(&problem).unwrap_or_default();
            (const { HeaderValue::from_static("application/problem+json") }, json.into())
        }
        Format::Html => (const { HeaderValue::from_static(HTML) }, page(title, detail, wait).into()),
    }
}

pub fn from_template(template: &str, rule: &str, wait: Option<Span>) -> Bytes {
    let seconds = wait.map(|wait| whole_seconds(wait).to_string()).unwrap_or_default();
    let exact = wait.map(go_duration).unwrap_or_default();
    template.replace("{retry_after}", &seconds).replace("{retry_in}", &exact).replace("{rule}", rule).into()
}

/// Problem details, as in RFC 9457.
#[derive(Serialize)]
struct Problem<'a> {
    r#type: &'a str,
    title: &'a str,
    status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after: Option<u64>,
}

#[derive(Clone, Copy)]
enum Format {
    Text,
    Json,
    Html,
}

/// Each format that `Accept` names, with its weight.
fn accepted(request: &HeaderMap) -> impl Iterator<Item = (Format, f32)> {
    let accept = request.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    accept.split(',').filter_map(|range| {
        let (kind, parameters) = range.split_once(';').unwrap_or((range, ""));
        let format = match kind.trim() {
            "text/html" => Format::Html,
            "text/plain" => Format::Text,
            kind if kind.ends_with("json") => Format::Json,
            _ => return None,
        };
        Some((format, parameters.split_once("q=").and_then(|(_, weight)| weight.trim().parse().ok()).unwrap_or(1.0)))
    })
}

/// Whether `Accept` names HTML itself, as a browser's does when it asks for a page.
pub fn accepts_html(request: &HeaderMap) -> bool {
    accepted(request).any(|(format, weight)| matches!(format, Format::Html) && weight > 0.0)
}

/// The format with the highest weight in `Accept`, or the first of equals.
fn preferred(request: &HeaderMap) -> Format {
    let mut best = (0.0, Format::Text);
    for (format, weight) in accepted(request) {
        if weight >= 1.0 {
            return format;
        } else if weight > best.0 {
            best = (weight, format);
        }
    }
    best.1
}

fn text(title: &'static str, detail: Option<&str>) -> Bytes {
    match detail {
        Some(detail) => format!("{title}: {detail}").into(),
        None => title.into(),
    }
}

fn page(title: &str, detail: Option<&str>, wait: Option<Span>) -> String {
    const HEAD: &str = "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>\
        <style>:root{color-scheme:light dark}body{font:1.1em system-ui;margin:20vh 1em;text-align:center}</style><title>";
    const COUNTDOWN: &str = "</b> s.</p><script>let end=Date.now()+s.textContent*1e3;setInterval(()=>{\
        let left=Math.ceil((end-Date.now())/1e3);left>0?s.textContent=left:p.textContent='You can try again now.'},250)</script>";
    let mut page = String::with_capacity(640);
    page.extend([HEAD, title, "</title><h1>", title, "</h1>"]);
    if let Some(detail) = detail {
        page.extend(["<p>", &detail.replace('&', "&amp;").replace('<', "&lt;")]);
    }
    if let Some(wait) = wait {
        page.extend([
            "<p id=p>Please try again in <b id=s>",
            itoa::Buffer::new().format(whole_seconds(wait)),
            COUNTDOWN,
        ]);
    }
    page
}
