//! The cost that an answer states, in a header or in its body.

mod events;
mod fields;
mod json;
mod tally;
#[cfg(test)]
mod tests;

use http::{HeaderMap, header};

pub use self::fields::FieldTree;
use self::{events::EventStream, json::JsonScanner, tally::Tally};
use super::app_work::{EVENT_STREAM, media_type};

/// The longest event or JSON value. An answer is not read beyond one that is longer.
const MAX_EVENT: usize = 64_000_000;

/// Reads `cost_field` from a body as its bytes pass, in a fixed amount of memory.
pub struct CostReader {
    /// `None` once there is no more to read.
    format: Option<Format>,
    tally: Tally,
    /// About how many bytes the unfinished event has.
    event_length: usize,
    /// It has been read to its end, so what it has stated is all of its cost.
    is_whole: bool,
}

enum Format {
    /// One value, or one on each line.
    Json(JsonScanner),
    Events(EventStream),
}

impl CostReader {
    /// The answer's type decides whether it is read. A text that echoes a client could otherwise state any cost.
    pub fn new(fields: &FieldTree, headers: &HeaderMap) -> Self {
        let media_type = media_type(headers).to_ascii_lowercase();
        let format = if headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            None
        } else if media_type == EVENT_STREAM {
            Some(Format::Events(EventStream::new()))
        } else if media_type.contains("json") {
            Some(Format::Json(JsonScanner::new(fields)))
        } else {
            None
        };
        Self { format, tally: Tally::new(fields), event_length: 0, is_whole: false }
    }

    pub fn read(&mut self, fields: &FieldTree, bytes: &[u8]) {
        let events_before = self.tally.events();
        let tally = &mut self.tally;
        let mut is_readable = true;
        match &mut self.format {
            Some(Format::Json(scanner)) => {
                is_readable = scanner.scan(fields, bytes, |numbers| tally.add_event(numbers)).is_ok();
            }
            Some(Format::Events(stream)) => self.is_whole = stream.scan(fields, bytes, tally).is_break(),
            None => {}
        }
        self.event_length = if tally.events() == events_before { self.event_length + bytes.len() } else { 0 };
        if self.is_whole || !is_readable || self.event_length > MAX_EVENT {
            self.format = None;
            self.event_length = 0;
        }
    }

    /// The body has ended where the app meant it to.
    pub fn finish(&mut self) {
        self.is_whole |= match self.format.take() {
            Some(Format::Json(scanner)) => scanner.is_between_values(),
            Some(Format::Events(stream)) => stream.finish(&mut self.tally),
            None => false,
        };
    }

    /// Whether nothing more can change its cost. A stream can say so before its body ends.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// The sum of the fields' last values. `None` if it has stated none, or one that is negative.
    pub fn stated(&self) -> Option<u64> {
        self.tally.sum()
    }

    /// What the answer is charged if `reserved` was set aside for it.
    ///
    /// A client can choose not to ask for usage, or hang up before it comes. An event then counts as one token.
    pub fn cost(&self, reserved: u64, has_client_left: bool) -> u64 {
        match self.stated() {
            Some(stated) if self.is_whole && !has_client_left => stated,
            stated => reserved.max(stated.unwrap_or(0).saturating_add(self.tally.uncounted_events())),
        }
    }
}

/// A header's decimal number, rounded up. One too large to read is as large as can be, not invalid and so cheap.
pub fn cost_in_header(value: &[u8]) -> Option<u64> {
    let text = str::from_utf8(value).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut digits = whole.bytes().chain(fraction.bytes()).peekable();
    if digits.peek().is_none() || !digits.all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let whole: u64 = if whole.is_empty() { 0 } else { whole.parse().unwrap_or(u64::MAX) };
    Some(whole.saturating_add(fraction.bytes().any(|digit| digit != b'0').into()))
}
