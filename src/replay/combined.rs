//! The common and combined log formats, with what nginx, Apache, Traefik and Penstock add to them.

use std::borrow::Cow;

use http::header;
use memchr::{memchr, memchr2, memmem};

use super::logged::{LoggedHeaders, LoggedRequest};
use crate::{
    algorithm::{MILLISECOND, SECOND, Span, Timestamp},
    request::{X_FORWARDED_FOR, parse_address},
};

/// The last timestamp and what it meant. Most lines repeat it.
#[derive(Default)]
pub struct Times(Vec<u8>, Option<Timestamp>);

impl Times {
    fn read(&mut self, stamp: &[u8]) -> Option<Timestamp> {
        if self.0 != stamp {
            let usual =
                jiff::fmt::strtime::parse("%d/%b/%Y:%H:%M:%S%.f %z", stamp).and_then(|time| time.to_timestamp());
            let time = usual.ok().or_else(|| str::from_utf8(stamp).ok()?.parse().ok());
            *self = Self(
                stamp.into(),
                time.and_then(|time| time.as_microsecond().try_into().ok()).map(Timestamp::from_micros),
            );
        }
        self.1
    }
}

/// Words and quoted strings, each with whether it was quoted. It ends at an open quote.
struct Fields<'a>(&'a [u8]);

impl<'a> Iterator for Fields<'a> {
    type Item = (Cow<'a, [u8]>, bool);

    fn next(&mut self) -> Option<Self::Item> {
        let rest = self.0.trim_ascii_start();
        let Some(inside) = rest.strip_prefix(b"\"") else {
            let word;
            (word, self.0) = rest.split_at(memchr(b' ', rest).unwrap_or(rest.len()));
            return (!word.is_empty()).then_some((word.into(), false));
        };
        let mut end = memchr2(b'"', b'\\', inside)?;
        while inside[end] == b'\\' {
            end += 2 + memchr2(b'"', b'\\', inside.get(end + 2..)?)?;
        }
        self.0 = &inside[end + 1..];
        Some((unescape(&inside[..end]), true))
    }
}

/// Undoes `\xHH`, `\"` and `\\`.
fn unescape(mut text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'\\') {
        return text.into();
    }
    let mut plain = Vec::with_capacity(text.len());
    while let Some((&first, after)) = text.split_first() {
        let mut coded = [0];
        let byte;
        (byte, text) = match text {
            [b'\\', b'x', high, low, rest @ ..] if hex::decode_to_slice([*high, *low], &mut coded).is_ok() => {
                (coded[0], rest)
            }
            [b'\\', escaped @ (b'"' | b'\\'), rest @ ..] => (*escaped, rest),
            _ => (first, after),
        };
        plain.push(byte);
    }
    plain.into()
}

pub fn read(text: &[u8], times: &mut Times) -> Option<LoggedRequest> {
    let close = memmem::find(text, b"] \"")?;
    let open = memchr::memrchr(b'[', &text[..close])?;
    let time = times.read(&text[open + 1..close])?;

    // `[host] client ident user`, where the client may be a whole X-Forwarded-For list.
    let lead = String::from_utf8_lossy(&text[..open]);
    let lead = if lead.contains(", ") { lead.replace(", ", ",").into() } else { lead };
    let words: smallvec::SmallVec<[&str; 4]> = lead.split_ascii_whitespace().collect();
    let has_host = words.len() > 3 && words[1].rsplit(',').next().and_then(parse_address).is_some();

    let mut fields = Fields(&text[close + 1..]);
    let (request, status, _bytes) = (fields.next()?.0, fields.next()?.0, fields.next()?);
    let (method, rest) = request.split_at(memchr(b' ', &request)?);
    let target = memmem::rfind(rest, b" HTTP/").map_or(rest, |end| &rest[..end]).trim_ascii();
    let is_target = target.starts_with(b"/") || rest.len() > target.len() + 1;
    let status =
        str::from_utf8(&status).ok().and_then(|status| if status == "-" { Some(0) } else { status.parse().ok() })?;
    let mut line =
        LoggedRequest::new(time, words.get(usize::from(has_host))?, method, target, status).filter(|_| is_target)?;
    line.coarse = (time.since_epoch() % SECOND).is_zero();
    if has_host {
        line.add(header::HOST, words[0].as_bytes());
    }
    for (index, (field, quoted)) in fields.enumerate() {
        match index {
            0 if quoted && !is_chain(str::from_utf8(&field).unwrap_or_default()) => line.add(header::REFERER, &field),
            1 if quoted => {
                line.add(header::USER_AGENT, &field);
                line.logged_headers = LoggedHeaders::Combined;
            }
            _ => read_extra(&mut line, str::from_utf8(&field).unwrap_or_default(), quoted, index),
        }
    }
    Some(line)
}

fn is_chain(field: &str) -> bool {
    field.rsplit(',').next().is_some_and(|last| last.trim().parse::<std::net::IpAddr>().is_ok())
}

fn read_extra(line: &mut LoggedRequest, field: &str, quoted: bool, index: usize) {
    let in_unit =
        |number: &str, unit: Span| number.trim_matches('"').parse::<f64>().ok().map(|number| unit.mul_f64(number));
    let duration = match field.split_once('=') {
        // nginx stamps a line when the request ends.
        Some(("rt" | "request_time", seconds)) => {
            let took = in_unit(seconds, SECOND);
            line.time = line.time - took.unwrap_or_default();
            took
        }
        Some(("upstream_ms", milliseconds)) => in_unit(milliseconds, MILLISECOND).or(Some(Span::ZERO)),
        _ => field.strip_suffix("ms").and_then(|milliseconds| in_unit(milliseconds, MILLISECOND)),
    };
    line.duration = duration.or(line.duration);
    // Further along, an address with a port is the upstream's, not a client's.
    let is_client = is_chain(field)
        || (index == 2 && quoted && field.rsplit(',').next().map(str::trim).and_then(parse_address).is_some());
    if is_client && !line.headers.contains_key(&X_FORWARDED_FOR) {
        line.add(X_FORWARDED_FOR.clone(), field.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &[u8]) -> Option<LoggedRequest> {
        super::read(text, &mut Times::default())
    }

    #[test]
    fn the_usual_variations_give_the_same_request() {
        let rows: [&[u8]; 6] = [
            br#"192.0.2.1 - - [01/Feb/2025:12:00:00 +0000] "GET /a?b HTTP/1.1" 200 5"#,
            br#"192.0.2.1 - a user [01/Feb/2025:14:00:00 +0200] "GET /a?b HTTP/1.0" 200 - "-" "curl \"8\"""#,
            br#"example.com:443 192.0.2.1 - - [01/Feb/2025:12:00:00 +0000] "GET /a?b HTTP/2.0" 200 5 "-" "curl""#,
            br#"192.0.2.1 - - [2025-02-01T07:00:00-05:00] "GET /\x61?b HTTP/1.1" 200 5 "-" "cut"#,
            br#"192.0.2.1 - - [01/Feb/2025:12:00:00 +0000] "GET /a?b HTTP/1.1" 200 5 "-" "-" 7 "web@file" "http://10.0.0.2" 3ms"#,
            b"192.0.2.1 - \xff [01/Feb/2025:12:00:00 +0000] \"GET /a?b\" 200 5 \"-\" \"\xfe\"",
        ];
        for row in rows {
            let line = read(row).unwrap();
            let found =
                (line.time, line.peer.to_string(), line.uri.to_string(), line.headers.contains_key(&X_FORWARDED_FOR));
            assert_eq!(
                found,
                (Timestamp::after_epoch(1_738_411_200 * SECOND), "192.0.2.1".into(), "/a?b".into(), false),
                "{}",
                row.escape_ascii()
            );
        }
        assert_eq!(read(rows[2]).unwrap().headers["host"], "example.com:443");
        assert_eq!(read(rows[4]).unwrap().duration, Some(3 * MILLISECOND));
    }

    #[test]
    fn a_forwarded_list_is_found_first_or_last() {
        let request = r#"- - [01/Feb/2025:12:00:00 +0000] "GET / HTTP/1.1" 200 5"#;
        for (before, after) in
            [("192.0.2.1, ", ""), ("192.0.2.1,", ""), ("", r#" "192.0.2.1""#), ("", r#" "-" "-" "192.0.2.1""#)]
        {
            let line = read(format!("{before}10.0.0.1 {request}{after}").as_bytes()).unwrap();
            assert!(line.peer.to_string() == "10.0.0.1");
            assert!(line.headers[&X_FORWARDED_FOR] == "192.0.2.1");
        }
    }

    #[test]
    fn a_line_with_no_request_is_none() {
        for request in ["-", "\\n", "\\x16\\x03\\x01 \\x00", "t3 12.1.2\\n", ""] {
            assert!(
                read(format!("192.0.2.1 - - [01/Feb/2025:12:00:00 +0000] \"{request}\" 400 0").as_bytes()).is_none(),
                "{request}"
            );
        }
    }
}
