//! Telling a client when to come back: `Retry-After` and `X-Retry-In`.

use http::{HeaderMap, HeaderName, HeaderValue, header};

use crate::algorithm::{HOUR, MILLISECOND, MINUTE, SECOND, Span};

/// The wait that is given where the true one cannot be known, as when it depends on other requests.
pub const RETRY_HINT: Span = SECOND;

static X_RETRY_IN: HeaderName = HeaderName::from_static("x-retry-in");

pub fn write_retry_headers(headers: &mut HeaderMap, wait: Span) {
    headers.insert(header::RETRY_AFTER, whole_seconds(wait).into());
    if let Ok(exact) = HeaderValue::try_from(go_duration(wait)) {
        headers.insert(&X_RETRY_IN, exact);
    }
}

/// A wait rounded up to seconds, and at least one.
pub fn whole_seconds(wait: Span) -> u64 {
    wait.div_ceil(SECOND).max(1)
}

/// A wait as Go writes a duration. It is never below `1ms`, where Go would write `µs`.
pub fn go_duration(wait: Span) -> String {
    let wait = wait.max(MILLISECOND);
    let mut text = String::with_capacity(24);
    let mut number = itoa::Buffer::new();
    if wait >= HOUR {
        text.push_str(number.format(wait / HOUR));
        text.push('h');
    }
    if wait >= MINUTE {
        text.push_str(number.format(wait % HOUR / MINUTE));
        text.push('m');
    }
    let (unit, unit_name) = if wait < SECOND { (MILLISECOND, "ms") } else { (SECOND, "s") };
    text.push_str(number.format(wait % MINUTE / unit));
    let fraction = wait % unit;
    if !fraction.is_zero() {
        // Adding the unit keeps the fraction's leading zeros, behind a 1 that is cut off.
        let digits = &number.format((unit + fraction).as_micros())[1..];
        text.push('.');
        text.push_str(digits.trim_end_matches('0'));
    }
    text + unit_name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_are_written_as_go_writes_them_and_rounded_up() {
        for (wait, exact, seconds) in [
            (Span::ZERO, "1ms", 1),
            (Span::from_micros(105_849), "105.849ms", 1),
            (200 * MILLISECOND, "200ms", 1),
            (1_400 * MILLISECOND, "1.4s", 2),
            (Span::from_micros(9_004_512), "9.004512s", 10),
            (MINUTE, "1m0s", 60),
            (72 * HOUR + 3 * MINUTE + 500 * MILLISECOND, "72h3m0.5s", 259_381),
        ] {
            assert_eq!(go_duration(wait), exact);
            assert_eq!(whole_seconds(wait), seconds);
        }
    }
}
