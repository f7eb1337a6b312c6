//! Keeping the headers that frame a response strict.
//!
//! Hyper is told to mend a response's header lines, and to drop those that it cannot. It does so for
//! every header alike. But a length that was guessed at could hand one client the end of another's
//! response, so the raw head is checked here.

use std::io;

use memchr::memchr;

/// Reads one connection's response heads, as their bytes pass.
#[derive(Default)]
pub struct FramingCheck {
    stage: Stage,
    /// The start of a line whose end has not come.
    partial: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Body,
    StatusLine,
    Fields {
        /// Another head follows this one.
        is_interim: bool,
        last_was_framing: bool,
    },
}

impl FramingCheck {
    /// The next bytes are a response's first.
    pub fn expect_head(&mut self) {
        self.stage = Stage::StatusLine;
    }

    pub fn check(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while self.stage != Stage::Body {
            let Some(end) = memchr(b'\n', bytes) else {
                self.partial.extend_from_slice(bytes);
                break;
            };
            let line = &bytes[..end];
            bytes = &bytes[end + 1..];
            if !self.partial.is_empty() {
                let whole = [&std::mem::take(&mut self.partial), line].concat();
                self.check_line(&whole)?;
            } else if let Stage::Fields { last_was_framing, .. } = &mut self.stage
                && is_plainly_another_field(line)
            {
                *last_was_framing = false;
            } else {
                self.check_line(line)?;
            }
        }
        Ok(())
    }

    fn check_line(&mut self, line: &[u8]) -> io::Result<()> {
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        self.stage = match self.stage {
            Stage::StatusLine if !line.is_empty() => {
                let status = line.get("HTTP/1.1 ".len()..).unwrap_or_default();
                let is_interim = status.starts_with(b"1") && !status.starts_with(b"101");
                Stage::Fields { is_interim, last_was_framing: false }
            }
            Stage::Fields { is_interim: true, .. } if line.is_empty() => Stage::StatusLine,
            Stage::Fields { .. } if line.is_empty() => Stage::Body,
            Stage::Fields { is_interim, last_was_framing } => {
                let unindented = line.trim_ascii_start();
                let is_folded = unindented.len() < line.len();
                let rest = after_framing_name(unindented);
                if (is_folded && (last_was_framing || rest.is_some())) || rest.is_some_and(|rest| !is_clean(rest)) {
                    return Err(io::Error::new(
                        io::ErrorKind::InvalidData,
                        "a header that frames the body is malformed",
                    ));
                }
                Stage::Fields { is_interim, last_was_framing: rest.is_some() }
            }
            unchanged => unchanged,
        };
        Ok(())
    }
}

/// A quick test that most lines pass. `Content-Length` has an L as its ninth letter.
fn is_plainly_another_field(line: &[u8]) -> bool {
    match line {
        [b'C' | b'c', _, _, _, _, _, _, _, ninth, ..] => !matches!(ninth, b'L' | b'l'),
        [first, ..] => first.is_ascii_alphabetic() && !matches!(first, b'T' | b't'),
        [] => false,
    }
}

/// The rest of the line, if it starts with the whole name of a framing header.
fn after_framing_name(line: &[u8]) -> Option<&[u8]> {
    let name: &[u8] = match line.first()?.to_ascii_lowercase() {
        b'c' => b"content-length",
        b't' => b"transfer-encoding",
        _ => return None,
    };
    let (start, rest) = line.split_at_checked(name.len())?;
    let goes_on = rest.first().is_some_and(|next| next.is_ascii_alphanumeric() || b"-_.".contains(next));
    (!goes_on && start.eq_ignore_ascii_case(name)).then_some(rest)
}

fn is_clean(after_name: &[u8]) -> bool {
    after_name.starts_with(b":") && after_name.iter().all(|byte| matches!(byte, b' '..=b'~' | b'\t'))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it passes, which must be the same wherever the bytes are cut.
    fn passes(response: &str) -> bool {
        let cut_at = |cut| {
            let mut framing = FramingCheck::default();
            framing.expect_head();
            let (first, second) = response.as_bytes().split_at(cut);
            framing.check(first).and_then(|()| framing.check(second)).is_ok()
        };
        assert!((0..response.len()).all(|cut| cut_at(cut) == cut_at(0)), "{response:?}");
        cut_at(0)
    }

    #[test]
    fn only_a_framing_header_must_be_well_formed() {
        for (fields, expected) in [
            ("Content-Length: 2\r\nA : b\r\n c\r\nContent-Length-X : \x01", true),
            ("transfer-encoding:\tchunked", true),
            ("Content-Length : 2", false),
            ("Content-Length\x01: 2", false),
            ("Content-Length: 2\x01", false),
            ("Content-Length:\r\n 2", false),
            ("A: b\r\n Content-Length: 2", false),
            ("TRANSFER-ENCODING\t: chunked", false),
        ] {
            assert_eq!(passes(&format!("HTTP/1.1 200 OK\r\n{fields}\r\n\r\n")), expected, "{fields:?}");
            assert_eq!(
                passes(&format!("HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200\n{fields}\n\n")),
                expected,
                "{fields:?}"
            );
            assert!(passes(&format!("HTTP/1.1 200 OK\r\n\r\n{fields}\r\n")), "a body is not looked at");
        }
    }
}
