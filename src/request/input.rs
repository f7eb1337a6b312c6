//! Names and values, read as apps read them. Matchers, keys, forwarding and the log all ask here.
//!
//! Apps differ, so one input can have several readings. The rule for values is that two inputs which
//! some app reads as one value have a reading in common, and so share a budget. A plain value has one
//! reading: itself.

mod cookies;
mod credentials;
mod names;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use self::names::parameter_likeness;
pub use self::{
    cookies::{cookie, cookie_value},
    credentials::{authorization, bearer, token},
    names::{Likeness, is_hop_by_hop, is_usual_header, same_header},
};

/// The most values that a request may give for one name, each of which is charged.
pub const MAX_VALUES: usize = 4;

/// Headers with which frameworks let a request stand for one with another method.
pub static METHOD_OVERRIDES: [HeaderName; 3] = [
    HeaderName::from_static("x-http-method-override"),
    HeaderName::from_static("x-http-method"),
    HeaderName::from_static("x-method-override"),
];

/// The header that tells gunicorn how much of the path is not the app's.
pub static SCRIPT_NAME: HeaderName = HeaderName::from_static("script_name");

/// One reading of a value.
#[derive(Clone, Debug)]
pub struct Value<'a> {
    pub bytes: Cow<'a, [u8]>,
    /// The spelling that an operator would list in a tier, if that is another.
    pub listed_as: Option<Box<[u8]>>,
}

/// Different readings, none of them empty.
#[derive(Debug, Default)]
pub struct Values<'a>(pub SmallVec<[Value<'a>; 1]>);

/// A name has more than [`MAX_VALUES`] values.
#[derive(Debug, PartialEq)]
pub struct TooManyValues;

impl PartialEq for Values<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().map(|value| &value.bytes).eq(other.0.iter().map(|value| &value.bytes))
    }
}

impl<'a> Values<'a> {
    fn add(&mut self, bytes: Cow<'a, [u8]>, listed_as: &[u8]) {
        if !bytes.is_empty() && self.0.iter().all(|known| known.bytes != bytes) {
            let listed_as = if *bytes == *listed_as { None } else { Some(listed_as.into()) };
            self.0.push(Value { bytes, listed_as });
        }
    }
}

/// The lines that an app may read as the header `name`.
pub fn header<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = (Likeness, &'a HeaderValue)> {
    headers.iter().filter_map(move |(found, line)| {
        if found == name {
            Some((Likeness::Same, line))
        } else {
            same_header(found.as_str(), name.as_str()).then_some((Likeness::Possible, line))
        }
    })
}

/// The decoded values of a query that an app may read as the parameter `name`.
pub fn parameter<'a>(query: &'a str, name: &str) -> impl Iterator<Item = (Likeness, Cow<'a, str>)> {
    // A pair that is shorter than the name need not be decoded.
    query.split('&').filter(|pair| pair.len() >= name.len()).filter_map(|pair| {
        let (found, value) = form_urlencoded::parse(pair.as_bytes()).next()?;
        Some((parameter_likeness(found.as_bytes(), name)?, value))
    })
}

/// Of the values found for a name, those that an app may take as its one value.
///
/// JavaScript uses a list of one as that one. A longer list, or one beside a plain value, is something else.
pub fn plain_values<T>(found: impl Iterator<Item = (Likeness, T)>) -> impl Iterator<Item = T> {
    let mut found = found.peekable();
    let first = found.next();
    let is_alone = found.peek().is_none();
    first
        .into_iter()
        .chain(found)
        .filter(move |(likeness, _)| is_alone || *likeness != Likeness::Subscript)
        .map(|(_, value)| value)
}

/// The methods that a request's headers ask the app to take instead of its own.
pub fn method_overrides(headers: &HeaderMap) -> impl Iterator<Item = &HeaderValue> {
    METHOD_OVERRIDES.iter().flat_map(|name| header(headers, name)).map(|(_, line)| line)
}

/// Removes a header in every spelling that an app may read as it.
pub fn remove_header(headers: &mut HeaderMap, name: &HeaderName) {
    let spellings: SmallVec<[HeaderName; 2]> =
        headers.keys().filter(|found| same_header(found.as_str(), name.as_str())).cloned().collect();
    for spelling in spellings {
        headers.remove(spelling);
    }
}
