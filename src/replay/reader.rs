//! From a line of any known format to its request.

use super::{combined, json, logged::LoggedRequest};
use crate::algorithm::{Span, Timestamp};

/// Times past the year 2200, and requests longer than a week, are taken for damage.
const LATEST: Timestamp = Timestamp::after_epoch(Span::from_days(230 * 365));
const LONGEST: Span = Span::from_days(7);

/// Reads lines of any known format.
#[derive(Default)]
pub struct LineReader(combined::Times);

impl LineReader {
    /// `None` if the line holds no request.
    pub fn read(&mut self, text: &[u8]) -> Option<LoggedRequest> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
        // Many lines that end in a carriage return alone must not pass for one.
        if memchr::memchr(b'\r', text).is_some() {
            return None;
        }
        let line = if text.starts_with(b"{") { json::read(text) } else { combined::read(text, &mut self.0) }?;
        let longest = line.duration.max(line.left_after).unwrap_or_default().max(line.sending);
        (line.time < LATEST && longest < LONGEST).then_some(line)
    }
}
