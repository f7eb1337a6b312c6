//! An access log entry as a line: the combined format with more fields, or JSON.

use std::{
    borrow::Cow,
    cell::RefCell,
    io::{self, Write},
};

use http::HeaderValue;
use jiff::Timestamp;

use super::{AccessLog, Entry};
use crate::{
    algorithm::{MILLISECOND, Micros, SECOND},
    request::same_parameter,
};

fn timestamp(time: Micros) -> Timestamp {
    Timestamp::from_microsecond(time as i64).unwrap_or_default()
}

fn text(value: &Option<HeaderValue>) -> Option<Cow<'_, str>> {
    value.as_ref().map(|value| String::from_utf8_lossy(value.as_bytes()))
}

impl AccessLog {
    /// A target or URL, with the values of key parameters starred out.
    fn mask<'a>(&self, url: Cow<'a, str>) -> Cow<'a, str> {
        let Some((path, query)) = url.split_once('?').filter(|_| !self.secrets.is_empty()) else {
            return url;
        };
        let mask = |pair: &str| {
            let secret = |(found, _): (Cow<'_, str>, _)| self.secrets.iter().any(|name| same_parameter(&found, name));
            match pair.split_once('=') {
                Some((name, _)) if form_urlencoded::parse(pair.as_bytes()).any(secret) => {
                    format!("{name}=***")
                }
                _ => pair.into(),
            }
        };
        format!("{path}?{}", query.split('&').map(mask).collect::<Vec<_>>().join("&")).into()
    }
}

impl Entry {
    fn target(&self, log: &AccessLog) -> Cow<'_, str> {
        log.mask(self.uri.path_and_query().map_or("", |target| target.as_str()).into())
    }

    /// Time held or queued, in the app, and in all.
    fn spans(&self, ended: Micros) -> [Option<Micros>; 3] {
        let (held, upstream) =
            self.forwarded.map(|(left, back)| (left.saturating_sub(self.arrived), back.saturating_sub(left))).unzip();
        [held, upstream, Some(ended.saturating_sub(self.arrived))]
    }

    pub(super) fn write_text(&self, line: &mut Vec<u8>, log: &AccessLog, ended: Micros) -> io::Result<()> {
        thread_local!(static STAMP: RefCell<(Micros, String)> = RefCell::default());
        let mut number = itoa::Buffer::new();
        write!(line, "{}", self.client)?;
        STAMP.with_borrow_mut(|(second, stamp)| {
            if std::mem::replace(second, self.arrived / SECOND) != self.arrived / SECOND {
                *stamp = timestamp(self.arrived).strftime(" - - [%d/%b/%Y:%H:%M:%S +0000] \"").to_string();
            }
            line.extend_from_slice(stamp.as_bytes());
        });
        line.extend_from_slice(self.method.as_str().as_bytes());
        line.push(b' ');
        escape(line, &self.target(log))?;
        write!(line, " {:?}\" {} {}", self.version, self.status, self.bytes)?;
        for field in [text(&self.referer).map(|referer| log.mask(referer)), text(&self.user_agent)] {
            line.extend_from_slice(b" \"");
            escape(line, field.as_deref().unwrap_or("-"))?;
            line.push(b'"');
        }
        for part in [" rule=", self.rule.as_deref().unwrap_or("-"), " outcome=", self.outcome] {
            line.extend_from_slice(part.as_bytes());
        }
        for (name, span) in [" held_ms=", " upstream_ms=", " total_ms="].into_iter().zip(self.spans(ended)) {
            line.extend_from_slice(name.as_bytes());
            line.extend_from_slice(span.map_or("-", |span| number.format(span / MILLISECOND)).as_bytes());
        }
        Ok(())
    }

    pub(super) fn write_json(&self, line: &mut Vec<u8>, log: &AccessLog, ended: Micros) -> io::Result<()> {
        let [held, upstream, total] = self.spans(ended);
        let entry = serde_json::json!({
            "time": format!("{:.6}", timestamp(self.decided)),
            "client": self.client,
            "method": self.method.as_str(),
            "method_override": text(&self.method_override),
            "host": self.uri.authority().map(|authority| authority.as_str().into()).or(text(&self.host)),
            "target": self.target(log),
            "protocol": format!("{:?}", self.version),
            "status": self.status,
            "bytes": self.bytes,
            "referer": text(&self.referer).map(|referer| log.mask(referer)),
            "user_agent": text(&self.user_agent),
            "route": self.route.map(|route| &self.local.site.config.routes[route].name),
            "rule": self.rule,
            "outcome": self.outcome,
            "held_us": held,
            "upstream_us": upstream,
            "total_us": total,
            "unanswered": self.unanswered,
            "claims": self.claims,
        });
        // JSON leaves DEL and the C1 controls as they are, and terminals act on them.
        for piece in entry.to_string().split_inclusive(char::is_control) {
            match piece.char_indices().next_back().filter(|(_, last)| last.is_control()) {
                Some((at, control)) => write!(line, "{}\\u{:04x}", &piece[..at], u32::from(control))?,
                None => line.extend_from_slice(piece.as_bytes()),
            }
        }
        Ok(())
    }
}

/// Appends text as nginx logs it: quotes, backslashes and all but printable ASCII as `\xHH`.
fn escape(line: &mut Vec<u8>, text: &str) -> io::Result<()> {
    let unsafe_byte = |byte: &u8| !matches!(byte, b' '..=b'~') || matches!(byte, b'"' | b'\\');
    for piece in text.as_bytes().split_inclusive(unsafe_byte) {
        match piece.split_last().filter(|(last, _)| unsafe_byte(last)) {
            Some((last, before)) => line.write_all(before).and_then(|()| write!(line, "\\x{last:02X}"))?,
            None => line.extend_from_slice(piece),
        }
    }
    Ok(())
}
