//! Server-sent events that arrive in pieces, each with JSON as its data.

use std::ops::ControlFlow;

use memchr::memchr;
use smallvec::SmallVec;

use super::{
    fields::{FieldTree, Numbers},
    json::JsonScanner,
    tally::Tally,
};

const DATA: &[u8] = b"data:";

/// The data of OpenAI's last event. Its SDK hangs up on reading it, without waiting for the body's end.
const DONE: &[u8] = b"[DONE]";

/// Enough of an event's data to tell whether it is [`DONE`], with a space before it.
const DATA_START: usize = DONE.len() + 1;

pub struct EventStream {
    line: Line,
    /// `None` until the event has a line of data.
    data: Option<Data>,
}

#[derive(Clone, Copy)]
enum Line {
    /// So many bytes of it have come, and they are the start of [`DATA`].
    Start(usize),
    Data,
    Other,
}

struct Data {
    start: SmallVec<[u8; DATA_START]>,
    /// `None` once it has turned out not to be JSON.
    scanner: Option<JsonScanner>,
    numbers: Numbers,
}

impl EventStream {
    pub fn new() -> Self {
        Self { line: Line::Start(0), data: None }
    }

    /// Breaks at the event that says that it is the last.
    pub fn scan(&mut self, fields: &FieldTree, mut bytes: &[u8], tally: &mut Tally) -> ControlFlow<()> {
        while let Some(&byte) = bytes.first() {
            let used = match self.line {
                Line::Start(0) if let Some(length) = self.silent_event(fields, bytes) => {
                    tally.add_event(&[]);
                    length
                }
                Line::Start(matched) => {
                    if (matched, byte) == (0, b'\n') {
                        self.end_event(tally)?;
                    }
                    self.line = match byte {
                        b'\n' => Line::Start(0),
                        b'\r' if matched == 0 => Line::Start(0),
                        _ if byte != DATA[matched] => Line::Other,
                        _ if matched + 1 == DATA.len() => Line::Data,
                        _ => Line::Start(matched + 1),
                    };
                    1
                }
                Line::Data | Line::Other => {
                    let end = memchr(b'\n', bytes).map(|newline| newline + 1);
                    let part = &bytes[..end.unwrap_or(bytes.len())];
                    if let Line::Data = self.line {
                        self.data.get_or_insert_with(|| Data::new(fields)).add(fields, part);
                    }
                    if end.is_some() {
                        self.line = Line::Start(0);
                    }
                    part.len()
                }
            };
            bytes = &bytes[used..];
        }
        ControlFlow::Continue(())
    }

    /// The length of the event that `bytes` start with, if it is one whole line of data that has no field.
    /// Nearly all are, and they need no parsing.
    fn silent_event(&self, fields: &FieldTree, bytes: &[u8]) -> Option<usize> {
        if self.data.is_some() || !bytes.starts_with(DATA) {
            return None;
        }
        let (line, rest) = bytes.split_at(memchr(b'\n', bytes)? + 1);
        let blank_line = [&b"\n"[..], b"\r\n"].into_iter().find(|blank| rest.starts_with(blank))?;
        let is_silent = !is_done(&line[DATA.len()..]) && !fields.may_be_in(line);
        is_silent.then_some(line.len() + blank_line.len())
    }

    fn end_event(&mut self, tally: &mut Tally) -> ControlFlow<()> {
        match self.data.take() {
            Some(data) if is_done(&data.start) => return ControlFlow::Break(()),
            Some(data) => tally.add_event(&data.numbers),
            None => {}
        }
        ControlFlow::Continue(())
    }

    /// Takes a last event that has no blank line after it. False if that stops in the middle of its JSON.
    pub fn finish(mut self, tally: &mut Tally) -> bool {
        let scanner = self.data.as_ref().and_then(|data| data.scanner.as_ref());
        let is_whole = scanner.is_none_or(JsonScanner::is_between_values);
        let _ = self.end_event(tally);
        is_whole
    }
}

impl Data {
    fn new(fields: &FieldTree) -> Self {
        Self { start: SmallVec::new(), scanner: Some(JsonScanner::new(fields)), numbers: fields.no_numbers() }
    }

    fn add(&mut self, fields: &FieldTree, bytes: &[u8]) {
        self.start.extend_from_slice(&bytes[..bytes.len().min(DATA_START - self.start.len())]);
        if let Some(scanner) = &mut self.scanner
            && scanner.scan(fields, bytes, |numbers| self.numbers.copy_from_slice(numbers)).is_err()
        {
            self.scanner = None;
        }
    }
}

fn is_done(data: &[u8]) -> bool {
    data.strip_prefix(b" ").unwrap_or(data).starts_with(DONE)
}
