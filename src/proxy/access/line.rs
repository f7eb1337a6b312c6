//! A line of the access log: the combined format with more fields, or JSON.

use std::{
    borrow::Cow,
    cell::RefCell,
    io::{self, Write},
    net::IpAddr,
};

use http::{HeaderValue, Method, Uri, Version};

use super::log::AccessLog;
use crate::{
    algorithm::{MILLISECOND, Offset, SECOND, Span, Timestamp},
    limiter::Outcome,
    log::{JsonLine, LoggedClaim},
};

pub struct AccessLine {
    pub arrived: Timestamp,
    pub decided: Timestamp,
    pub client: IpAddr,
    pub method: Method,
    pub uri: Uri,
    pub version: Version,
    pub host: Option<HeaderValue>,
    pub referer: Option<HeaderValue>,
    pub user_agent: Option<HeaderValue>,
    pub outcome: Outcome,
    /// The rule that the outcome is down to.
    pub rule: Option<String>,
    /// `None` if the app never got the request.
    pub forwarding: Option<Forwarding>,
    pub status: u16,
    pub bytes: u64,

    // The rest is only for JSON.
    pub method_override: Option<HeaderValue>,
    pub route: Option<String>,
    pub claims: Vec<LoggedClaim>,
    pub app_time: Option<Span>,
}

#[derive(Clone, Copy)]
pub struct Forwarding {
    pub sent: Timestamp,
    /// When the response head came, or the failure.
    pub replied: Timestamp,
    pub unanswered: bool,
}

impl AccessLine {
    /// `step` is how far the wall clock, which the line shows, is from the one that its times are on.
    pub fn write_to(&self, log: &AccessLog, ended: Timestamp, step: Offset) {
        let mut line = Vec::with_capacity(512);
        // Writing to a vector cannot fail.
        let _ = if log.is_json {
            self.write_json(&mut line, log, ended, step)
        } else {
            self.write_text(&mut line, log, ended, step)
        };
        line.push(b'\n');
        log.write(&line);
    }

    fn target(&self, log: &AccessLog) -> Cow<'_, str> {
        log.mask(self.uri.path_and_query().map_or("", |target| target.as_str()).into())
    }

    fn referer(&self, log: &AccessLog) -> Option<Cow<'_, str>> {
        text(&self.referer).map(|referer| log.mask(referer))
    }

    /// The time that it was held or queued.
    fn held(&self) -> Option<Span> {
        self.forwarding.map(|forwarding| forwarding.sent - self.arrived)
    }

    fn in_app(&self) -> Option<Span> {
        self.forwarding.map(|forwarding| forwarding.replied - forwarding.sent)
    }

    fn write_text(&self, line: &mut Vec<u8>, log: &AccessLog, ended: Timestamp, step: Offset) -> io::Result<()> {
        write!(line, "{}", self.client)?;
        write_time(line, self.arrived + step);
        line.extend_from_slice(self.method.as_str().as_bytes());
        line.push(b' ');
        write_escaped(line, &self.target(log))?;
        write!(line, " {:?}\" {} {}", self.version, self.status, self.bytes)?;
        for field in [self.referer(log), text(&self.user_agent)] {
            line.extend_from_slice(b" \"");
            write_escaped(line, field.as_deref().unwrap_or("-"))?;
            line.push(b'"');
        }
        for part in [" rule=", self.rule.as_deref().unwrap_or("-"), " outcome=", self.outcome.name()] {
            line.extend_from_slice(part.as_bytes());
        }
        let mut number = itoa::Buffer::new();
        let spans =
            [(" held_ms=", self.held()), (" upstream_ms=", self.in_app()), (" total_ms=", Some(ended - self.arrived))];
        for (name, span) in spans {
            line.extend_from_slice(name.as_bytes());
            line.extend_from_slice(span.map_or("-", |span| number.format(span / MILLISECOND)).as_bytes());
        }
        Ok(())
    }

    fn write_json(&self, line: &mut Vec<u8>, log: &AccessLog, ended: Timestamp, step: Offset) -> io::Result<()> {
        let json = serde_json::to_string(&JsonLine {
            time: format!("{:.6}", civil(self.decided + step)),
            client: self.client,
            method: self.method.as_str().into(),
            method_override: text(&self.method_override),
            host: self.uri.authority().map(|authority| authority.as_str().into()).or(text(&self.host)),
            target: self.target(log),
            protocol: format!("{:?}", self.version),
            status: self.status,
            bytes: self.bytes,
            referer: self.referer(log),
            user_agent: text(&self.user_agent),
            route: self.route.as_deref().map(Cow::from),
            rule: self.rule.as_deref().map(Cow::from),
            outcome: self.outcome.name().into(),
            held: self.held(),
            upstream: self.in_app(),
            total: Some(ended - self.arrived),
            unanswered: self.forwarding.is_some_and(|forwarding| forwarding.unanswered),
            claims: Cow::from(&self.claims),
            app_time: self.app_time,
        })?;
        // JSON leaves DEL and the C1 controls as they are, and terminals act on them.
        for piece in json.split_inclusive(char::is_control) {
            match piece.char_indices().next_back() {
                Some((at, last)) if last.is_control() => write!(line, "{}\\u{:04x}", &piece[..at], u32::from(last))?,
                _ => line.extend_from_slice(piece.as_bytes()),
            }
        }
        Ok(())
    }
}

fn civil(time: Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_microsecond(time.as_micros() as i64).unwrap_or_default()
}

fn text(value: &Option<HeaderValue>) -> Option<Cow<'_, str>> {
    value.as_ref().map(|value| String::from_utf8_lossy(value.as_bytes()))
}

/// Appends all that stands between the client and the method. It is formatted once for each second.
fn write_time(line: &mut Vec<u8>, time: Timestamp) {
    thread_local!(static LATEST: RefCell<(Option<u64>, String)> = RefCell::default());
    let second = Some(time.since_epoch() / SECOND);
    LATEST.with_borrow_mut(|(formatted_second, formatted)| {
        if *formatted_second != second {
            *formatted_second = second;
            *formatted = civil(time).strftime(" - - [%d/%b/%Y:%H:%M:%S +0000] \"").to_string();
        }
        line.extend_from_slice(formatted.as_bytes());
    });
}

/// Appends text as nginx logs it: quotes, backslashes and all but printable ASCII as `\xHH`.
fn write_escaped(line: &mut Vec<u8>, text: &str) -> io::Result<()> {
    let needs_escape = |byte: &u8| !matches!(byte, b' '..=b'~') || matches!(byte, b'"' | b'\\');
    for piece in text.as_bytes().split_inclusive(needs_escape) {
        match piece.split_last() {
            Some((last, before)) if needs_escape(last) => {
                line.extend_from_slice(before);
                write!(line, "\\x{last:02X}")?;
            }
            _ => line.extend_from_slice(piece),
        }
    }
    Ok(())
}
