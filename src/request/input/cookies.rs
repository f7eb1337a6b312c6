//! Where a cookie's value ends, and how it is decoded.

use std::borrow::Cow;

use http::{HeaderMap, header::COOKIE};
use memchr::{memchr, memmem};
use percent_encoding::percent_decode;
use smallvec::SmallVec;

use super::{Likeness, MAX_VALUES, TooManyValues, Values, credentials::add_token, parameter_likeness, plain_values};

/// The readings of every value of the cookie `name`. Apps differ on which value they take.
pub fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Result<Values<'a>, TooManyValues> {
    let mut spellings = SmallVec::<[&[u8]; MAX_VALUES]>::new();
    for line in headers.get_all(COOKIE) {
        let line = line.as_bytes().trim_ascii();
        for spelling in plain_values(between_semicolons(line, name)).chain(between_spaces(line, name)) {
            if spelling.is_empty() || spellings.contains(&spelling) {
                continue;
            }
            if spellings.len() == MAX_VALUES {
                return Err(TooManyValues);
            }
            spellings.push(spelling);
        }
    }
    let mut values = Values::default();
    for spelling in spellings {
        add_decodings(&mut values, spelling)?;
    }
    Ok(values)
}

/// The readings of one value.
pub fn cookie_value(spelling: &[u8]) -> Result<Values<'_>, TooManyValues> {
    let mut values = Values::default();
    add_decodings(&mut values, spelling)?;
    Ok(values)
}

fn add_decodings<'a>(values: &mut Values<'a>, spelling: &'a [u8]) -> Result<(), TooManyValues> {
    let usual = as_python_decodes(spelling);
    let other = as_php_decodes(spelling);
    add_token(values, usual.clone(), &usual)?;
    if other != usual {
        add_token(values, other, &usual)?;
    }
    Ok(())
}

/// The values as nearly all apps find them. Older ones also decode the names.
fn between_semicolons<'a>(line: &'a [u8], name: &str) -> impl Iterator<Item = (Likeness, &'a [u8])> {
    line.split(|&byte| byte == b';').filter_map(|pair| {
        let (found, value) = pair.split_at(memchr(b'=', pair)?);
        let likeness = parameter_likeness(trim(found), name)
            .or_else(|| parameter_likeness(found.trim_ascii_start(), name))
            .or_else(|| parameter_likeness(&Cow::from(percent_decode(trim(found))), name))?;
        Some((likeness, &value[1..]))
    })
}

/// The values as Python's `SimpleCookie` finds them: a space ends one too, and a quoted one may hold a semicolon.
fn between_spaces<'a>(line: &'a [u8], name: &str) -> impl Iterator<Item = &'a [u8]> {
    memmem::find_iter(line, name).filter_map(|at| {
        if !line[..at].last().is_none_or(is_separator) {
            return None;
        }
        let rest = line[at + name.len()..].trim_ascii_start().strip_prefix(b"=")?.trim_ascii_start();
        let length = quoted_length(rest)
            .unwrap_or_else(|| rest.iter().take_while(|&&byte| is_word_byte(byte) || b"=[]".contains(&byte)).count());
        let (value, after) = rest.split_at(length);
        // Scripts store `Basic dXNlcg==` as it is. Its first word is nobody's session, and would be everybody's key.
        let is_scheme = value.eq_ignore_ascii_case(b"basic") || value.eq_ignore_ascii_case(b"bearer");
        (after.first().is_none_or(is_separator) && !starts_with_bare_word(after) && !is_scheme).then_some(value)
    })
}

/// Whether `SimpleCookie` takes it in a name, or in a value without quotes.
fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_graphic() && !br#""\;=[]"#.contains(&byte)
}

fn is_separator(byte: &u8) -> bool {
    *byte == b';' || byte.is_ascii_whitespace()
}

/// The length of the quoted string that `text` starts with.
fn quoted_length(text: &[u8]) -> Option<usize> {
    let mut bytes = text.strip_prefix(b"\"")?.iter();
    loop {
        match bytes.next()? {
            b'"' => return Some(text.len() - bytes.len()),
            b'\\' => drop(bytes.next()),
            _ => {}
        }
    }
}

/// At such a word `SimpleCookie` gives up. So `Ann Lee` and `Ann Wu` do not share the reading `Ann`.
fn starts_with_bare_word(text: &[u8]) -> bool {
    const FLAGS: [&[u8]; 3] = [b"secure", b"httponly", b"partitioned"];
    let text = text.trim_ascii_start();
    let (word, after) = text.split_at(text.iter().position(is_separator).unwrap_or(text.len()));
    word.first().is_some_and(|&first| first != b'$')
        && word.iter().copied().all(is_word_byte)
        && !after.trim_ascii_start().starts_with(b"=")
        && !FLAGS.iter().any(|flag| word.eq_ignore_ascii_case(flag))
}

/// Without white space at its ends, Unicode's included.
fn trim(bytes: &[u8]) -> &[u8] {
    str::from_utf8(bytes).map_or(bytes.trim_ascii(), |text| text.trim().as_bytes())
}

fn inside_quotes(value: &[u8]) -> Option<&[u8]> {
    value.strip_prefix(b"\"")?.strip_suffix(b"\"")
}

/// Python unquotes a value. Percent-decoding that result makes it the same as PHP's, but for odd values.
fn as_python_decodes(spelling: &[u8]) -> Cow<'_, [u8]> {
    let value = trim(spelling);
    match inside_quotes(value) {
        Some(inside) => percent_decode(&unescape(inside)).collect(),
        None => percent_decode(value).into(),
    }
}

/// Resolves `\141` and `\a`.
fn unescape(mut text: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    loop {
        let (byte, rest) = match text {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => (*byte, rest),
            [] => return bytes,
        };
        bytes.push(byte);
        text = rest;
    }
}

/// PHP percent-decodes a value. Unquoting that result makes it the same as Python's, but for odd values.
/// A space becomes `+`, since Rack and older PHP read the two alike.
fn as_php_decodes(spelling: &[u8]) -> Cow<'_, [u8]> {
    let decoded = Cow::from(percent_decode(spelling));
    if !decoded.starts_with(b"\"") && !decoded.contains(&b' ') {
        return decoded;
    }
    let unquoted = inside_quotes(&decoded).unwrap_or(&decoded);
    unquoted.iter().map(|&byte| if byte == b' ' { b'+' } else { byte }).collect()
}
