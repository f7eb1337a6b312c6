//! How long an app's answer asks to be left alone for.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderValue, StatusCode, header};

use crate::algorithm::Span;

/// `None` unless the answer is a 429 or 503 that says so in a form that can be read.
pub fn requested_pause(status: StatusCode, headers: &HeaderMap) -> Option<Span> {
    if status != StatusCode::TOO_MANY_REQUESTS && status != StatusCode::SERVICE_UNAVAILABLE {
        return None;
    }
    let milliseconds = headers.get_all("retry-after-ms").iter().filter_map(|value| count_of(value, 1e3)).max();
    let seconds_or_date = |value| count_of(value, 1e6).or_else(|| time_until(value, headers));
    milliseconds.or_else(|| headers.get_all(header::RETRY_AFTER).iter().filter_map(seconds_or_date).max())
}

/// A number of units that each have so many microseconds. Some apps write fractions.
fn count_of(value: &HeaderValue, micros: f64) -> Option<Span> {
    let text = value.to_str().ok().filter(|text| text.starts_with(|first: char| first.is_ascii_digit()))?;
    Some(Span::from_micros((text.parse::<f64>().ok()? * micros).ceil() as u64))
}

/// The date is on the app's clock, so it is compared with the answer's own `Date` if there is one.
fn time_until(value: &HeaderValue, headers: &HeaderMap) -> Option<Span> {
    let date = |value: &HeaderValue| httpdate::parse_http_date(value.to_str().ok()?).ok();
    let now = headers.get(header::DATE).and_then(date).unwrap_or_else(SystemTime::now);
    Some(date(value)?.duration_since(now).unwrap_or(Duration::ZERO).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::{MILLISECOND, SECOND};

    fn pause(status: u16, lines: &str) -> Option<Span> {
        let fields = lines.split("; ").filter_map(|line| line.split_once(": "));
        let headers = fields.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        requested_pause(StatusCode::from_u16(status).unwrap(), &headers)
    }

    #[test]
    fn a_pause_is_read_in_every_form() {
        let date = "Date: Sun, 06 Nov 1994 08:49:30 GMT";
        for (lines, milliseconds) in [
            ("Retry-After: 7".into(), 7000),
            ("Retry-After: 0.25".into(), 250),
            ("Retry-After: 2; Retry-After: 3".into(), 3000),
            ("Retry-After: 2; Retry-After-Ms: 1500".into(), 1500),
            ("Retry-After: 2; Retry-After-Ms: soon".into(), 2000),
            (format!("{date}; Retry-After: Sun, 06 Nov 1994 08:49:37 GMT"), 7000),
            (format!("{date}; Retry-After: Sunday, 06-Nov-94 08:49:37 GMT"), 7000),
            (format!("{date}; Retry-After: Sun Nov  6 08:49:37 1994"), 7000),
            ("Retry-After: Sun, 06 Nov 1994 08:49:37 GMT".into(), 0),
        ] {
            assert_eq!(pause(429, &lines), Some(milliseconds * MILLISECOND), "{lines}");
        }
        assert_eq!(pause(503, "Retry-After: 1"), Some(SECOND));
        assert!(pause(429, "Retry-After: 99999999999999999999999").unwrap() > Span::from_days(1));
    }

    #[test]
    fn a_pause_is_never_invented() {
        for lines in ["", "Retry-After: soon", "Retry-After: -1", "Retry-After: inf", "Retry-After: 5 minutes"] {
            assert_eq!(pause(429, lines), None, "{lines}");
        }
        for status in [200, 301, 413, 500] {
            assert_eq!(pause(status, "Retry-After: 5"), None, "{status}");
        }
    }
}
