//! Mending a request's target, where it has bytes that other servers pass on and hyper refuses.

use percent_encoding::percent_encode_byte;

/// What one read says about the request line that it begins or goes on with.
#[derive(Debug, PartialEq)]
pub enum Scan {
    /// The line ends in it, and has nothing to mend there.
    Clean,
    /// It has nothing to mend, and the line goes on.
    Unfinished,
    /// It may need [`mend`].
    Odd,
}

pub fn scan(bytes: &[u8]) -> Scan {
    let bytes = skip_line_ends(bytes);
    let end = memchr::memchr(b'\n', bytes);
    // With no early exit, the compiler looks at many bytes at once.
    let is_odd = |odd, byte: &u8| odd | matches!(byte, b'"' | b'<' | b'>' | b'`' | 0x80..);
    match end {
        _ if bytes[..end.unwrap_or(bytes.len())].iter().fold(false, is_odd) => Scan::Odd,
        Some(_) => Scan::Clean,
        None => Scan::Unfinished,
    }
}

/// `input` with what hyper refuses in its first target percent-encoded. It must start where a
/// request does, and may end anywhere. Only bytes between the line's first two spaces are changed.
pub fn mend(input: &[u8]) -> Vec<u8> {
    let line_start = input.len() - skip_line_ends(input).len();
    let ends_word = |byte: &u8| matches!(byte, b' ' | b'\r' | b'\n');
    let end_of_word = |start: usize| input[start..].iter().position(ends_word).map_or(input.len(), |end| start + end);
    let method_end = end_of_word(line_start);
    if input.get(method_end) != Some(&b' ') {
        return input.into();
    }
    let (start, end) = (method_end + 1, end_of_word(method_end + 1));

    let mut mended = input[..start].to_vec();
    let mut in_query = false;
    for piece in input[start..end].utf8_chunks() {
        for byte in piece.valid().bytes() {
            in_query |= byte == b'?';
            if matches!(byte, b'<' | b'>') || byte == if in_query { b'"' } else { b'`' } {
                mended.extend_from_slice(percent_encode_byte(byte).as_bytes());
            } else {
                mended.push(byte);
            }
        }
        for &byte in piece.invalid() {
            mended.extend_from_slice(percent_encode_byte(byte).as_bytes());
        }
    }
    mended.extend_from_slice(&input[end..]);
    mended
}

/// A request may come after empty lines.
fn skip_line_ends(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count()..]
}

#[cfg(test)]
mod tests {
    use http::Uri;

    use super::*;

    #[test]
    fn a_byte_is_encoded_exactly_if_hyper_refuses_it() {
        for lead in ["/a", "/a?"] {
            for byte in (b'!'..=u8::MAX).filter(|&byte| byte != 0x7f) {
                let target = [lead.as_bytes(), &[byte]].concat();
                let line = [b"GET ", &target[..], b" HTTP/1.1\r\n"].concat();
                let mended = mend(&line);
                assert_eq!(mended == line, Uri::try_from(&target[..]).is_ok(), "{}", line.escape_ascii());
                assert!(mended == line || scan(&line) == Scan::Odd, "{}", line.escape_ascii());
                assert!(Uri::try_from(mended.split(|&byte| byte == b' ').nth(1).unwrap()).is_ok());
            }
        }
    }

    #[test]
    fn only_the_first_target_is_changed() {
        for (input, expected) in [
            ("\r\nGET /é<?\"` HTTP/1.1\r\nA: <\r\n\r\nGET /< ", "\r\nGET /é%3C?%22` HTTP/1.1\r\nA: <\r\n\r\nGET /< "),
            ("GET /<", "GET /%3C"),
            ("GET /<\nA: <", "GET /%3C\nA: <"),
            ("<GET\r\nA: <", "<GET\r\nA: <"),
            ("GET  /<", "GET  /<"),
        ] {
            assert_eq!(mend(input.as_bytes()), expected.as_bytes(), "{input}");
        }
    }
}
