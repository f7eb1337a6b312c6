//! Names that apps read as the same.
//!
//! PHP makes a variable's name from a query parameter's or a cookie's by dropping leading spaces,
//! ending it at a NUL, and turning dots, spaces and an open bracket into underscores. It reads `a[b]`
//! as a part of `a`, as Rails and Express do. ASP.NET ignores case. A CGI server turns the dashes in
//! a header's name into underscores, and some do that to all but letters and digits.

use memchr::memchr;

/// How sure it is that an app reads one name as another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Likeness {
    /// It is what the author of a rule means by that name.
    Same,
    /// Some apps do. That is enough to count a request, and never to except one.
    Possible,
    /// As the last, but it is read as a part of a list or table of that name.
    Subscript,
}

/// `None` if no app reads the query parameter or cookie `found` as `name`.
pub fn parameter_likeness(found: &[u8], name: &str) -> Option<Likeness> {
    let found = &found[found.iter().take_while(|&&byte| byte == b' ').count()..];
    let (start, rest) = found.split_at_checked(name.len())?;
    let pairs = || start.iter().zip(name.bytes()).map(|(&found, name)| (fold_variable(found), fold_variable(name)));
    if !pairs().all(|(found, name)| found.eq_ignore_ascii_case(&name)) {
        return None;
    }
    if rest.is_empty() && pairs().all(|(found, name)| found == name) {
        return Some(Likeness::Same);
    }
    let rest = &rest[..memchr(0, rest).unwrap_or(rest.len())];
    if rest.starts_with(b"[") && rest.contains(&b']') {
        return Some(Likeness::Subscript);
    }
    // PHP ignores what follows the last subscript.
    (rest.is_empty() || name.ends_with(']')).then_some(Likeness::Possible)
}

/// Whether an app may read the header `found` as `name`. Both are in lower case.
pub fn same_header(found: &str, name: &str) -> bool {
    found.len() == name.len() && found.bytes().map(fold_header).eq(name.bytes().map(fold_header))
}

/// Whether a header's name has dashes, and nothing else that an app may read as one.
pub fn is_usual_header(name: &str) -> bool {
    name.bytes().all(|byte| fold_header(byte) == byte)
}

fn fold_variable(byte: u8) -> u8 {
    match byte {
        b'.' | b' ' | b'[' => b'_',
        other => other,
    }
}

fn fold_header(byte: u8) -> u8 {
    if byte.is_ascii_alphanumeric() { byte } else { b'-' }
}

/// Whether a header, named in lower case, is about one connection and so is never forwarded.
pub fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}
