//! The JSON lines of Caddy, Traefik and Penstock.

use http::header;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::line::{Line, Logged};
use crate::algorithm::{Micros, SECOND};

pub fn read(text: &[u8]) -> Option<Line> {
    let entry: Value = serde_json::from_str(&String::from_utf8_lossy(text)).ok()?;
    penstock(&entry).or_else(|| caddy(&entry)).or_else(|| traefik(&entry))
}

fn time(value: &Value) -> Option<Micros> {
    let written = || value.as_str()?.parse::<Timestamp>().ok()?.as_microsecond().try_into().ok();
    value.as_f64().map(|seconds| (seconds * SECOND as f64) as Micros).or_else(written)
}

fn start(time: Micros, [peer, method, target, host, status]: [&Value; 5]) -> Option<Line> {
    let status = status.as_u64()?.try_into().ok()?;
    let mut line = Line::new(time, peer.as_str()?, method.as_str()?.as_bytes(), target.as_str()?.as_bytes(), status)?;
    add(&mut line, header::HOST.as_str(), host);
    Some(line)
}

fn add(line: &mut Line, name: &str, value: &Value) {
    if let Some((name, value)) = name.parse().ok().zip(value.as_str()) {
        line.add(name, value.as_bytes());
    }
}

fn penstock(entry: &Value) -> Option<Line> {
    let outcome = entry["outcome"].as_str()?;
    let mut line =
        start(time(&entry["time"])?, ["client", "method", "target", "host", "status"].map(|name| &entry[name]))?;
    add(&mut line, "referer", &entry["referer"]);
    add(&mut line, "user-agent", &entry["user_agent"]);
    let [held, upstream, total] = ["held_us", "upstream_us", "total_us"].map(|name| entry[name].as_u64());
    line.logged = Logged::Combined;
    line.claims = Some(Vec::deserialize(&entry["claims"]).ok()?);
    line.duration = upstream.or(Some(0));
    line.sending = held
        .zip(upstream)
        .zip(total)
        .map_or(0, |((held, upstream), total)| total.saturating_sub(held).saturating_sub(upstream));
    line.left_after = total.filter(|_| upstream.is_none() && line.status == 499);
    line.unanswered = entry["unanswered"] == true;
    line.unsent = upstream.is_none() && outcome != "refused";
    add(&mut line, "x-http-method-override", &entry["method_override"]);
    line.was_refused = outcome == "refused";
    line.reached_the_rules = !["undecided", "banned", "unavailable"].contains(&outcome);
    Some(line)
}

fn caddy(entry: &Value) -> Option<Line> {
    let (request, duration) = (entry.get("request")?, time(&entry["duration"]));
    let peer = ["client_ip", "remote_ip", "remote_addr"].iter().find_map(|name| request.get(name))?;
    // Caddy stamps a line when the request ends.
    let began = time(&entry["ts"])?.saturating_sub(duration.unwrap_or(0));
    let mut line = start(began, [peer, &request["method"], &request["uri"], &request["host"], &entry["status"]])?;
    for (name, values) in request["headers"].as_object().into_iter().flatten() {
        line.logged = Logged::AllButCredentials;
        values.as_array().into_iter().flatten().for_each(|value| add(&mut line, name, value));
    }
    Some(Line { duration, ..line })
}

fn traefik(entry: &Value) -> Option<Line> {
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
        name.strip_prefix("request_").inspect(|name| add(&mut line, name, value));
    }
    Some(Line { duration: entry["Duration"].as_u64().map(|nanoseconds| nanoseconds / 1000), ..line })
}
