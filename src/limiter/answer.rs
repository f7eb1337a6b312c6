//! The answers that Penstock gives itself.

use std::fmt::Write;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};

use super::{BadKey, Cause, Claim, Enforcer, Limiter, Refused};
use crate::{
    algorithm::{HOUR, MILLISECOND, MINUTE, Micros, SECOND},
    config::{Cors, Refusal},
    request::{Key, KeyFault, View},
};

pub type Answer = Response<Bytes>;

static X_RETRY_IN: HeaderName = HeaderName::from_static("x-retry-in");
static QUOTA: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
];

impl Limiter {
    /// The answer to a refused request.
    pub fn refuse(&self, view: &View<'_>, claims: &[Claim<'_>], refused: Refused, now: Micros) -> Answer {
        let (refusal, rule) = match refused.cause {
            Cause::Claim(index) => (&claims[index].enforcer.rule.refusal, claims[index].enforcer.rule.name.as_str()),
            Cause::Ban => (&self.refusal, "ban"),
            Cause::Unavailable => {
                return own_answer(StatusCode::SERVICE_UNAVAILABLE, None, view.headers, &self.refusal.cors);
            }
        };
        if let Some(answer) = refused.wait.and_then(|_| allow_preflight(view, &refusal.cors)) {
            return answer;
        }
        let mut answer = match &refusal.body {
            Some(template) => {
                with_body(refusal.status, refusal.content_type.clone(), fill(template, rule, refused.wait).into())
            }
            None => negotiated(refusal.status, None, refused.wait, view.headers),
        };
        let headers = answer.headers_mut();
        refused.wait.inspect(|&wait| write_wait(headers, wait));
        write_quota(claims.iter().map(|claim| (&**claim.enforcer, claim.tier, claim.key)), headers, now);
        write_extra(refusal, view.headers, headers);
        answer
    }
}

impl BadKey<'_> {
    pub fn answer(&self, request: &HeaderMap) -> Answer {
        let status =
            if self.fault == KeyFault::NoAddress { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::BAD_REQUEST };
        own_answer(status, Some(&self.fault.to_string()), request, &self.enforcer.rule.refusal.cors)
    }
}

/// An answer that is no rule's refusal, in the type that the request accepts.
pub fn own_answer(status: StatusCode, detail: Option<&str>, request: &HeaderMap, cors: &Cors) -> Answer {
    let wait = (status == StatusCode::SERVICE_UNAVAILABLE).then_some(super::decide::HINT);
    let mut answer = negotiated(status, detail, wait, request);
    wait.inspect(|&wait| write_wait(answer.headers_mut(), wait));
    write_cors(cors, request, answer.headers_mut());
    answer
}

fn with_body(status: StatusCode, content_type: HeaderValue, body: Bytes) -> Answer {
    let mut answer = Response::new(body);
    *answer.status_mut() = status;
    // Hyper parses the next request into this map, so it has room for a browser's headers too.
    *answer.headers_mut() = HeaderMap::with_capacity(12);
    answer.headers_mut().insert(header::CONTENT_TYPE, content_type);
    answer.headers_mut().insert(header::CACHE_CONTROL, const { HeaderValue::from_static("no-store") });
    answer
}

fn negotiated(status: StatusCode, detail: Option<&str>, wait: Option<Micros>, request: &HeaderMap) -> Answer {
    let title = status.canonical_reason().unwrap_or("Refused");
    let (content_type, body) = match preferred(request) {
        Format::Text => {
            let body = detail.map_or(Bytes::from(title), |detail| format!("{title}: {detail}").into());
            (const { HeaderValue::from_static("text/plain; charset=utf-8") }, body)
        }
        Format::Json => {
            let mut problem = serde_json::json!({ "type": "about:blank", "title": title, "status": status.as_u16() });
            detail.inspect(|&detail| problem["detail"] = detail.into());
            wait.inspect(|&wait| problem["retry_after"] = whole_seconds(wait).into());
            (const { HeaderValue::from_static("application/problem+json") }, problem.to_string().into())
        }
        Format::Html => {
            (const { HeaderValue::from_static("text/html; charset=utf-8") }, page(title, detail, wait).into())
        }
    };
    with_body(status, content_type, body)
}

#[derive(Clone, Copy)]
enum Format {
    Text,
    Json,
    Html,
}

/// The format with the highest weight in `Accept`, or the first of equals.
fn preferred(request: &HeaderMap) -> Format {
    let accept = request.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let mut best = (0.0, Format::Text);
    for range in accept.split(',') {
        let (kind, parameters) = range.split_once(';').unwrap_or((range, ""));
        let format = match kind.trim() {
            "text/html" => Format::Html,
            "text/plain" => Format::Text,
            kind if kind.ends_with("json") => Format::Json,
            _ => continue,
        };
        let weight = parameters.split_once("q=").and_then(|(_, weight)| weight.trim().parse().ok()).unwrap_or(1.0);
        if weight >= 1.0 {
            return format;
        } else if weight > best.0 {
            best = (weight, format);
        }
    }
    best.1
}

fn page(title: &str, detail: Option<&str>, wait: Option<Micros>) -> String {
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

fn fill(template: &str, rule: &str, wait: Option<Micros>) -> String {
    let (seconds, exact) = wait.map(|wait| (whole_seconds(wait).to_string(), go_duration(wait))).unwrap_or_default();
    template.replace("{retry_after}", &seconds).replace("{retry_in}", &exact).replace("{rule}", rule)
}

fn whole_seconds(wait: Micros) -> u64 {
    wait.div_ceil(SECOND).max(1)
}

fn write_wait(headers: &mut HeaderMap, wait: Micros) {
    headers.insert(header::RETRY_AFTER, whole_seconds(wait).into());
    if let Ok(exact) = HeaderValue::try_from(go_duration(wait)) {
        headers.insert(&X_RETRY_IN, exact);
    }
}

/// A wait as Go writes a duration. It is never below `1ms`, where Go would write `µs`.
pub fn go_duration(wait: Micros) -> String {
    let (wait, mut text) = (wait.max(MILLISECOND), String::with_capacity(24));
    let mut number = itoa::Buffer::new();
    if wait >= HOUR {
        text.extend([number.format(wait / HOUR), "h"]);
    }
    if wait >= MINUTE {
        text.extend([number.format(wait % HOUR / MINUTE), "m"]);
    }
    let (unit, name) = if wait < SECOND { (MILLISECOND, "ms") } else { (SECOND, "s") };
    text.push_str(number.format(wait % MINUTE / unit));
    if wait % unit > 0 {
        // Adding the unit keeps the fraction's leading zeros, behind a 1 that is cut off.
        text.extend([".", number.format(unit + wait % unit)[1..].trim_end_matches('0')]);
    }
    text + name
}

/// Sets the quota headers for whichever rule that asks for them has the fewest remaining.
pub(super) fn write_quota<'a>(
    claims: impl Iterator<Item = (&'a Enforcer, Option<usize>, Key)>,
    headers: &mut HeaderMap,
    now: Micros,
) {
    let quota = |(enforcer, tier, key): (&Enforcer, _, _)| {
        let budget = enforcer.rule.budget().filter(|budget| budget.quota_headers && !enforcer.rule.dry_run)?;
        Some((budget.allowance_in(tier)?.rate.count, enforcer.shared.store.balance(enforcer.gauge(tier)?, key, now)))
    };
    if let Some((limit, balance)) = claims.filter_map(quota).min_by_key(|(_, balance)| balance.remaining) {
        for (name, number) in
            QUOTA.iter().zip([limit.max(balance.size), balance.remaining, balance.reset.div_ceil(SECOND)])
        {
            headers.insert(name, number.into());
        }
    }
}

fn write_extra(refusal: &Refusal, request: &HeaderMap, headers: &mut HeaderMap) {
    if !refusal.headers.is_empty() {
        headers.extend(refusal.headers.clone());
    }
    write_cors(&refusal.cors, request, headers);
}

/// Lets a listed origin read the answer and all its headers. False if the origin is not listed.
fn write_cors(cors: &Cors, request: &HeaderMap, headers: &mut HeaderMap) -> bool {
    if cors.origins.is_empty() {
        return false;
    }
    let Some(origin) = request.get(header::ORIGIN) else { return false };
    let listed =
        cors.origins.iter().any(|listed| listed != "*" && listed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()));
    if !listed && !cors.any {
        return false;
    }
    let mut names = String::new();
    for name in headers.keys() {
        let _ = write!(names, "{}{name}", if names.is_empty() { "" } else { ", " });
    }
    headers.extend(HeaderValue::try_from(names).map(|names| (header::ACCESS_CONTROL_EXPOSE_HEADERS, names)));
    headers.insert(
        header::ACCESS_CONTROL_ALLOW_ORIGIN,
        if listed { origin.clone() } else { HeaderValue::from_static("*") },
    );
    headers.extend(listed.then_some((header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"))));
    headers.append(header::VARY, HeaderValue::from_static("Origin"));
    true
}

/// A browser hides a refused preflight from its script. So a listed origin's is granted, uncached,
/// and the request that follows gets the refusal, which the script can read.
fn allow_preflight(view: &View<'_>, cors: &Cors) -> Option<Answer> {
    if !view.is_preflight() {
        return None;
    }
    let mut answer = Answer::default();
    *answer.status_mut() = StatusCode::NO_CONTENT;
    let headers = answer.headers_mut();
    for (asked, granted) in [
        (header::ACCESS_CONTROL_REQUEST_METHOD, header::ACCESS_CONTROL_ALLOW_METHODS),
        (header::ACCESS_CONTROL_REQUEST_HEADERS, header::ACCESS_CONTROL_ALLOW_HEADERS),
    ] {
        headers.extend(view.headers.get(asked).map(|value| (granted, value.clone())));
    }
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, 0.into());
    write_cors(cors, view.headers, headers).then_some(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_are_written_as_go_writes_them_and_rounded_up() {
        for (wait, exact, seconds) in [
            (0, "1ms", 1),
            (105_849, "105.849ms", 1),
            (200_000, "200ms", 1),
            (1_400_000, "1.4s", 2),
            (9_004_512, "9.004512s", 10),
            (MINUTE, "1m0s", 60),
            (72 * HOUR + 3 * MINUTE + 500_000, "72h3m0.5s", 259_381),
        ] {
            assert_eq!((go_duration(wait).as_str(), whole_seconds(wait)), (exact, seconds));
        }
    }
}
