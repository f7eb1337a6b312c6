//! The JSON lines of Caddy, Traefik and Penstock.

use http::{HeaderName, header};
use serde::Deserialize;
use serde_json::Value;

use super::logged::{LoggedHeaders, LoggedRequest};
use crate::{
    algorithm::{SECOND, Span, Timestamp},
    limiter::Outcome,
    log::{CLIENT_LEFT, JsonLine},
};

pub fn read(text: &[u8]) -> Option<LoggedRequest> {
    let entry: Value = serde_json::from_str(&String::from_utf8_lossy(text)).ok()?;
    let own = JsonLine::deserialize(&entry).ok();
    own.and_then(penstock).or_else(|| caddy(&entry)).or_else(|| traefik(&entry))
}

fn rfc3339(text: &str) -> Option<Timestamp> {
    let micros = text.parse::<jiff::Timestamp>().ok()?.as_microsecond();
    Some(Timestamp::from_micros(micros.try_into().ok()?))
}

fn seconds(value: &Value) -> Option<Span> {
    value.as_f64().map(|seconds| SECOND.mul_f64(seconds))
}

/// A time in seconds since 1970, or as text.
fn time(value: &Value) -> Option<Timestamp> {
    seconds(value).map(Timestamp::after_epoch).or_else(|| rfc3339(value.as_str()?))
}

fn start(time: Timestamp, [peer, method, target, host, status]: [&Value; 5]) -> Option<LoggedRequest> {
    let status = status.as_u64()?.try_into().ok()?;
    let mut line =
        LoggedRequest::new(time, peer.as_str()?, method.as_str()?.as_bytes(), target.as_str()?.as_bytes(), status)?;
    add(&mut line, header::HOST.as_str(), host);
    Some(line)
}

fn add(line: &mut LoggedRequest, name: &str, value: &Value) {
    if let Some((name, value)) = name.parse().ok().zip(value.as_str()) {
        line.add(name, value.as_bytes());
    }
}

fn penstock(json: JsonLine<'_>) -> Option<LoggedRequest> {
    let time = rfc3339(&json.time)?;
    let mut line = LoggedRequest::new(
        time,
        &json.client.to_string(),
        json.method.as_bytes(),
        json.target.as_bytes(),
        json.status,
    )?;
    for (name, value) in [
        (header::HOST, &json.host),
        (header::REFERER, &json.referer),
        (header::USER_AGENT, &json.user_agent),
        (HeaderName::from_static("x-http-method-override"), &json.method_override),
    ] {
        if let Some(value) = value {
            line.add(name, value.as_bytes());
        }
    }
    line.logged_headers = LoggedHeaders::Combined;
    line.duration = Some(json.upstream.unwrap_or_default());
    if let (Some(held), Some(upstream), Some(total)) = (json.held, json.upstream, json.total) {
        line.working = json.app_time.unwrap_or_default() - upstream;
        line.sending = total - held - upstream - line.working;
    }
    if json.upstream.is_none() && line.status == CLIENT_LEFT {
        line.left_after = json.total;
    }
    let had = |outcome: Outcome| json.outcome == outcome.name();
    // Where no rule is named, it was a queue that gave the check page, or an operator who banned.
    let by_rule = json.rule.is_some();
    line.was_refused = had(Outcome::Refused) || (by_rule && (had(Outcome::Challenged) || had(Outcome::Banned)));
    let was_stopped_otherwise = [Outcome::Undecided, Outcome::Unavailable, Outcome::Paused].into_iter().any(had);
    line.reached_the_rules = !was_stopped_otherwise && (by_rule || !had(Outcome::Banned));
    line.unanswered = json.unanswered;
    line.unsent = json.upstream.is_none() && !line.was_refused;
    line.claims = Some(json.claims.into_owned());
    Some(line)
}

fn caddy(entry: &Value) -> Option<LoggedRequest> {
    let (request, duration) = (entry.get("request")?, seconds(&entry["duration"]));
    let peer = ["client_ip", "remote_ip", "remote_addr"].iter().find_map(|name| request.get(name))?;
    // Caddy stamps a line when the request ends.
    let began = time(&entry["ts"])? - duration.unwrap_or_default();
    let mut line = start(began, [peer, &request["method"], &request["uri"], &request["host"], &entry["status"]])?;
    for (name, values) in request["headers"].as_object().into_iter().flatten() {
        line.logged_headers = LoggedHeaders::AllButCredentials;
        values.as_array().into_iter().flatten().for_each(|value| add(&mut line, name, value));
    }
    Some(LoggedRequest { duration, ..line })
}

fn traefik(entry: &Value) -> Option<LoggedRequest> {
    let began = ["StartUTC", "StartLocal", "time"].iter().find_map(|name| time(&entry[name]))?;
    let mut line = start(
        began,
        [
            &entry["ClientHost"],
            &entry["RequestMethod"],
            &entry["RequestPath"],
            &entry["RequestHost"],
            &entry["DownstreamStatus"],
        ],
    )?;
    for (name, value) in entry.as_object()?.iter().filter(|(_, value)| *value != "REDACTED") {
        if let Some(name) = name.strip_prefix("request_") {
            add(&mut line, name, value);
        }
    }
    Some(LoggedRequest {
        duration: entry["Duration"].as_u64().map(|nanoseconds| Span::from_micros(nanoseconds / 1000)),
        ..line
    })
}
