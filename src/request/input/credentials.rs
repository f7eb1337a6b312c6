//! `Authorization` values and tokens, whose Base64 has many spellings.

use std::borrow::Cow;

use base64::{
    Engine, alphabet,
    engine::{
        DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig,
        general_purpose::{STANDARD, URL_SAFE_NO_PAD},
    },
};
use memchr::{memchr_iter, memmem};

use super::{MAX_VALUES, TooManyValues, Values};

/// A decoder that ignores unused bits, as apps' decoders do.
const LENIENT: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::RequireNone),
);

/// What a decoder makes of `-` and `_`.
#[derive(Clone, Copy)]
enum UrlSafe {
    Read,
    Skipped,
}

/// The readings of a value that may be a JWT.
pub fn token(value: Cow<'_, [u8]>) -> Result<Values<'_>, TooManyValues> {
    let mut values = Values::default();
    add_token(&mut values, value.clone(), &value)?;
    Ok(values)
}

/// The readings of the token in an `Authorization` value. There are none unless its scheme is `Bearer`.
pub fn bearer(line: &[u8]) -> Result<Values<'_>, TooManyValues> {
    match scheme_and_token(line) {
        Some((scheme, value)) if scheme.eq_ignore_ascii_case(b"bearer") => token(value.into()),
        _ => Ok(Values::default()),
    }
}

/// The readings of a whole `Authorization` value: `Bearer k` for `bEARER   k`.
pub fn authorization(line: &[u8]) -> Result<Values<'_>, TooManyValues> {
    let Some((scheme, value)) = scheme_and_token(line) else { return token(line.into()) };
    let mut lead = [&scheme.to_ascii_lowercase(), &b" "[..]].concat();
    lead[0].make_ascii_uppercase();
    let readings = if lead == b"Basic " { basic(value)? } else { token(value.into())? };
    let as_sent = [&lead, value].concat();
    let mut values = Values::default();
    for reading in readings.0 {
        values.add([&lead, &*reading.bytes].concat().into(), &as_sent);
    }
    Ok(values)
}

fn scheme_and_token(line: &[u8]) -> Option<(&[u8], &[u8])> {
    // Python reads a header as Latin-1, which has two more kinds of space.
    let is_space = |byte: &u8| byte.is_ascii_whitespace() || matches!(byte, 0x85 | 0xa0);
    let (scheme, rest) = line.split_at(line.iter().position(is_space)?);
    let start = rest.iter().position(|byte| !is_space(byte))?;
    let end = rest.iter().rposition(|byte| !is_space(byte))?;
    Some((scheme, &rest[start..=end]))
}

/// Adds a value as it is or, if it is a JWT, with its signature in the usual spelling. The rest of a
/// JWT is signed as text, and so has no other.
pub(super) fn add_token<'a>(
    values: &mut Values<'a>,
    value: Cow<'a, [u8]>,
    listed_as: &[u8],
) -> Result<(), TooManyValues> {
    match signature_start(&value) {
        Some(start) if URL_SAFE_NO_PAD.decode(&value[start..]).is_err() && has_jwt_header(&value) => {
            let (signed, signature) = value.split_at(start);
            for decoded in decodings(signature, UrlSafe::Read)? {
                values.add([signed, URL_SAFE_NO_PAD.encode(decoded).as_bytes()].concat().into(), listed_as);
            }
        }
        _ => values.add(value, listed_as),
    }
    Ok(())
}

/// `None` unless the value has the shape of a JWT.
fn signature_start(value: &[u8]) -> Option<usize> {
    // These are how `{` and the next character of a JSON object begin in Base64.
    if !value.starts_with(b"ey") && !value.starts_with(b"ew") {
        return None;
    }
    let mut dots = memchr_iter(b'.', value);
    match [dots.next(), dots.next(), dots.next()] {
        [Some(_), Some(second), None] => Some(second + 1),
        _ => None,
    }
}

/// Tells a JWT from a name such as `ewa.k.01`.
fn has_jwt_header(value: &[u8]) -> bool {
    let header = value.split(|&byte| byte == b'.').next().unwrap_or_default();
    decodings(header, UrlSafe::Read).is_ok_and(|all| all.iter().any(|json| memmem::find(json, br#""alg""#).is_some()))
}

/// A user and password in the usual spelling. Some APIs take a key of their own here, which stays as it is.
fn basic(value: &[u8]) -> Result<Values<'_>, TooManyValues> {
    let mut values = Values::default();
    for url_safe in [UrlSafe::Skipped, UrlSafe::Read] {
        for decoded in decodings(value, url_safe)? {
            if decoded.contains(&b':') && !decoded.iter().any(u8::is_ascii_control) {
                values.add(STANDARD.encode(decoded).into_bytes().into(), value);
            }
        }
    }
    if values.0.is_empty() {
        values.add(value.into(), value);
    }
    Ok(values)
}

/// What lenient decoders make of Base64. They skip what is not in their alphabet. At padding some stop, and others go on.
fn decodings(text: &[u8], url_safe: UrlSafe) -> Result<Vec<Vec<u8>>, TooManyValues> {
    let mut symbols = Vec::with_capacity(text.len());
    let mut decodings = Vec::new();
    for part in text.split(|&byte| byte == b'=') {
        let before = symbols.len();
        symbols.extend(part.iter().filter_map(|&byte| match (byte, url_safe) {
            (b'-', UrlSafe::Read) => Some(b'+'),
            (b'_', UrlSafe::Read) => Some(b'/'),
            _ => (byte.is_ascii_alphanumeric() || byte == b'+' || byte == b'/').then_some(byte),
        }));
        if symbols.len() == before && !decodings.is_empty() {
            continue;
        }
        if decodings.len() == MAX_VALUES {
            return Err(TooManyValues);
        }
        // One symbol alone does not make a byte.
        let whole = symbols.len() - usize::from(symbols.len() % 4 == 1);
        decodings.extend(LENIENT.decode(&symbols[..whole]));
    }
    Ok(decodings)
}
