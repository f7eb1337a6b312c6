//! Rates and spans of time, as people type them.

use std::{fmt, str::FromStr};

use super::{DAY, HOUR, MILLISECOND, MINUTE, SECOND, Span};

/// The longest span that a file may name.
const MAX_SPAN: Span = Span::from_days(3660);

/// The highest rate: one a nanosecond, the finest that a bucket's clock counts.
const MAX_PER_MICROSECOND: u128 = 1000;

/// The highest count, which keeps sums of counts exact in a double.
const MAX_COUNT: u128 = 1 << 48;

/// `count` in every `period`. Neither is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: u64,
    pub period: Span,
}

impl Rate {
    /// Checks that the rate is within what meters can count.
    pub fn new(count: u128, period: u128) -> Result<Self, String> {
        if count == 0 {
            Err("a count of 0 would refuse everything: write `deny = true` for that".into())
        } else if period == 0 || period > MAX_SPAN.as_micros().into() {
            Err("the period must be more than zero and at most ten years".into())
        } else if count > MAX_COUNT || count > period * MAX_PER_MICROSECOND {
            Err("this rate is too high to count: the most is 1_000_000_000/s".into())
        } else {
            Ok(Self { count: count as u64, period: Span::from_micros(period as u64) })
        }
    }

    /// Splits `COUNT/PERIOD` or `COUNT per PERIOD`, and reads the period.
    pub fn split(text: &str) -> Result<(&str, Span), String> {
        let per = || text.to_ascii_lowercase().find(" per ").map(|at| (&text[..at], &text[at + 5..]));
        let (count, period) =
            text.split_once('/').or_else(per).ok_or("a rate is COUNT/PERIOD, such as \"100/min\" or \"5/15min\"")?;
        let period = period.trim();
        let counted = period.starts_with(|c: char| c.is_ascii_digit());
        Ok((count.trim(), parse_span(&format!("{}{period}", if counted { "" } else { "1" }))?))
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (count, period) = Self::split(text)?;
        let count = count.to_ascii_lowercase();
        let count = ["requests", "request", "reqs", "req", "r"]
            .iter()
            .find_map(|unit| count.strip_suffix(unit))
            .unwrap_or(&count)
            .trim()
            .replace('_', "");
        let (whole, fraction) = count.split_once('.').unwrap_or((&count, ""));
        let digits = format!("{whole}{fraction}");
        if count.contains(',') || (fraction.len() == 3 && !whole.trim_start_matches('0').is_empty()) {
            return Err(format!(
                "`{count}` means different numbers in different countries: write thousands as 1000 or 1_000, \
                 and fractions as 1.5"
            ));
        }
        let number = digits.parse::<u64>().ok().filter(|_| fraction.len() <= 9);
        let number =
            u128::from(number.ok_or_else(|| format!("`{count}` is not a count: write a rate such as \"100/min\""))?);
        let (scale, period) = (10_u128.pow(fraction.len() as u32), u128::from(period.as_micros()));
        // A fraction becomes the whole count below it, at least 1, over a period that keeps the rate.
        let count = (number / scale).max(number.min(1));
        Self::new(count, (period * count * scale).div_ceil(number.max(1)))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let period = in_words(self.period);
        write!(f, "{} every {}", self.count, period.strip_prefix("1 ").unwrap_or(&period))
    }
}

/// Reads a span such as `500ms`, `15 minutes` or `1h30m`.
pub fn parse_span(text: &str) -> Result<Span, String> {
    let text = text.trim();
    let lower = text.to_lowercase();
    let mut units = text.split(|c: char| !c.is_alphabetic());
    if units.any(|unit| unit == "M" || unit.to_lowercase().starts_with("mo")) {
        return Err("months differ in length, and `M` could be either: write `min` for minutes, or `30day`".into());
    }
    let span = humantime::parse_duration(&lower).map_err(|_| {
        format!("`{}` is not a span of time: write one such as 500ms, 10s, 15min, 1h or 2day", text.escape_debug())
    })?;
    let span = Span::from(span);
    if span <= MAX_SPAN { Ok(span) } else { Err("the longest span is ten years".into()) }
}

/// A span in the largest unit that divides it: `15 minutes`.
pub fn in_words(span: Span) -> String {
    let units = [(DAY, "day"), (HOUR, "hour"), (MINUTE, "minute"), (SECOND, "second"), (MILLISECOND, "millisecond")];
    let whole = units.into_iter().find(|&(unit, _)| span >= unit && (span % unit).is_zero());
    match whole {
        Some((unit, name)) if span == unit => format!("1 {name}"),
        Some((unit, name)) => format!("{} {name}s", span / unit),
        None => format!("{} seconds", span.as_secs_f64()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_read_as_people_type_them() {
        for (text, count, period) in [
            ("10/s", 10, SECOND),
            ("5/15min", 5, 15 * MINUTE),
            ("2400/day", 2400, DAY),
            ("1/200ms", 1, 200 * MILLISECOND),
            ("0.5/s", 1, 2 * SECOND),
            ("0.001/s", 1, 1000 * SECOND),
            ("2.5/s", 2, 800 * MILLISECOND),
            (" 100 / minute ", 100, MINUTE),
            ("100 Per Minute", 100, MINUTE),
            ("100 requests per 2 hours", 100, 2 * HOUR),
            ("10r/s", 10, SECOND),
            ("60r/m", 60, MINUTE),
            ("1_000/HOUR", 1000, HOUR),
        ] {
            assert_eq!(text.parse(), Ok(Rate { count, period }), "{text}");
        }
    }

    #[test]
    fn an_ambiguous_or_impossible_rate_says_what_to_write() {
        for (text, fix) in [
            ("1,000/h", "1_000"),
            ("1.000/h", "1_000"),
            ("1/M", "`min`"),
            ("10/month", "30day"),
            ("0/s", "deny = true"),
            ("100", "COUNT/PERIOD"),
            ("-1/s", "not a count"),
            ("1/0s", "more than zero"),
            ("1/fortnight", "15min"),
            ("2_000_000_000/s", "too high"),
            ("1/100years", "ten years"),
        ] {
            let error = text.parse::<Rate>().unwrap_err();
            assert!(error.contains(fix), "{text}: {error}");
        }
    }
}
