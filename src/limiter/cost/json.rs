//! Finding a few numbers in JSON that arrives in pieces.
//!
//! It keeps only the name or number that it is in, where a parser would keep the whole value. It follows
//! strings and brackets exactly, so no text in a string is taken for a field. It checks nothing else.

use memchr::{memchr2, memchr3};

use super::fields::{FieldTree, NodeId, Numbers};

/// The most that is kept of a name or a number. A longer name is no field's, and a longer number is invalid.
const MAX_TEXT: usize = 256;

pub struct JsonScanner {
    /// The innermost open object that lies on a field's path. `None` between values.
    object: Option<NodeId>,
    /// The brackets of the value that is being skipped inside it. Those of the other kind cannot end that value.
    skipped_brackets: [u8; 2],
    /// How many of them are open.
    skipped_depth: usize,
    member: Member,
    token: Token,
    text: Vec<u8>,
    /// What the unfinished value has stated.
    numbers: Numbers,
}

/// The part of an object's member that comes next.
#[derive(Clone, Copy, PartialEq)]
enum Member {
    Name,
    /// Of a name that is on a field's path, or of another.
    Value(Option<NodeId>),
}

/// What the last byte was inside of.
#[derive(Clone, Copy)]
enum Token {
    None,
    String { is_name: bool, is_escaped: bool },
    Number { field: usize },
}

/// A value is not an object.
pub struct NotAnObject;

impl JsonScanner {
    pub fn new(fields: &FieldTree) -> Self {
        Self {
            object: None,
            skipped_brackets: *b"{}",
            skipped_depth: 0,
            member: Member::Name,
            token: Token::None,
            text: Vec::new(),
            numbers: fields.no_numbers(),
        }
    }

    pub fn is_between_values(&self) -> bool {
        self.object.is_none()
    }

    /// Calls `on_value` at the end of each outermost object, with what that states for each field.
    pub fn scan(
        &mut self,
        fields: &FieldTree,
        mut bytes: &[u8],
        mut on_value: impl FnMut(&[Option<f64>]),
    ) -> Result<(), NotAnObject> {
        while let Some(&byte) = bytes.first() {
            let used = match (self.token, self.object) {
                (Token::String { is_name, is_escaped }, _) => self.scan_string(fields, bytes, is_name, is_escaped),
                (Token::Number { field }, _) => self.scan_number(bytes, field),
                (Token::None, Some(_)) if self.skipped_depth > 0 => self.skip(bytes),
                (Token::None, Some(FieldTree::ROOT)) if byte == b'}' => {
                    on_value(&self.numbers);
                    self.numbers.fill(None);
                    self.object = None;
                    1
                }
                (Token::None, Some(object)) => self.scan_member(fields, object, byte),
                (Token::None, None) if byte == b'{' => {
                    self.open(FieldTree::ROOT);
                    1
                }
                // Spaces, a byte-order mark or a record separator.
                (Token::None, None) if !byte.is_ascii_graphic() => 1,
                (Token::None, None) => return Err(NotAnObject),
            };
            bytes = &bytes[used..];
        }
        Ok(())
    }

    fn open(&mut self, object: NodeId) {
        self.object = Some(object);
        self.member = Member::Name;
    }

    fn start_skipping(&mut self, brackets: [u8; 2]) {
        self.skipped_brackets = brackets;
        self.skipped_depth = 1;
    }

    // Each of the rest gives how many bytes it has used.

    fn scan_member(&mut self, fields: &FieldTree, object: NodeId, byte: u8) -> usize {
        match (byte, self.member) {
            (b'"', member) => self.token = Token::String { is_name: member == Member::Name, is_escaped: false },
            (b',', _) => self.member = Member::Name,
            (b'{', Member::Value(Some(inner))) => self.open(inner),
            (b'{', _) => self.start_skipping(*b"{}"),
            (b'[', _) => self.start_skipping(*b"[]"),
            (b'}', _) => {
                self.object = Some(fields.parent(object));
                self.member = Member::Value(None);
            }
            (b'-' | b'0'..=b'9', Member::Value(Some(node))) if let Some(field) = fields.field(node) => {
                self.token = Token::Number { field };
                return 0;
            }
            _ => {}
        }
        1
    }

    fn scan_string(&mut self, fields: &FieldTree, bytes: &[u8], is_name: bool, is_escaped: bool) -> usize {
        if is_escaped {
            self.token = Token::String { is_name, is_escaped: false };
            return 1;
        }
        let end = memchr2(b'"', b'\\', bytes);
        let used = end.map_or(bytes.len(), |end| end + 1);
        let is_closed = end.is_some_and(|end| bytes[end] == b'"');
        if is_name {
            // A backslash is kept, so a name with an escape is no field's.
            self.keep(&bytes[..used - usize::from(is_closed)]);
        }
        self.token = if is_closed { Token::None } else { Token::String { is_name, is_escaped: end.is_some() } };
        if is_closed && is_name {
            self.member = Member::Value(self.object.and_then(|object| fields.child(object, &self.text)));
            self.text.clear();
        }
        used
    }

    fn scan_number(&mut self, bytes: &[u8], field: usize) -> usize {
        let end = bytes.iter().position(|byte| !matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E'));
        let used = end.unwrap_or(bytes.len());
        self.keep(&bytes[..used]);
        if end.is_some() {
            let text = str::from_utf8(&self.text).ok().filter(|text| text.len() < MAX_TEXT);
            self.numbers[field] = Some(text.and_then(|text| text.parse().ok()).unwrap_or(f64::NAN));
            self.text.clear();
            self.token = Token::None;
        }
        used
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.text.extend_from_slice(&bytes[..bytes.len().min(MAX_TEXT - self.text.len())]);
    }

    /// Goes to the next quote or bracket, inside a value that has no field.
    fn skip(&mut self, bytes: &[u8]) -> usize {
        let [open, close] = self.skipped_brackets;
        let Some(found) = memchr3(b'"', open, close, bytes) else { return bytes.len() };
        match bytes[found] {
            b'"' => self.token = Token::String { is_name: false, is_escaped: false },
            byte if byte == open => self.skipped_depth += 1,
            _ => self.skipped_depth -= 1,
        }
        found + 1
    }
}
