//! What a request says about itself: its client, its path as apps read it, its route and its keys.

mod address;
mod client;
mod facts;
mod glob;
mod key;
mod matcher;
mod names;
mod needs;
mod path;
mod pattern;
mod routing;

pub use address::{AddressSet, canonical, format_network, is_private, network, parse_address, parse_ranges};
pub use client::{Client, ClientPolicy, X_FORWARDED_FOR, X_FORWARDED_PROTO};
pub use facts::Facts;
pub use key::{Identity, Input, KEY_KINDS, Key, KeyError, KeyPart, KeySpec, OnMissingKey, digest};
pub use matcher::{Matcher, Quantifier, method_overrides};
pub use names::{is_usual_header, same_header, same_parameter};
pub use needs::Needs;
pub use path::{PathTooComplex, Readings};
pub use pattern::{HostPattern, PathPattern, ValuePatterns};
pub use routing::{DEFAULT_ROUTE, RouteError, RouteId, Router, Selector};

/// A client's bytes as one short line that is safe in a log, a terminal or a page's text.
pub fn printable(bytes: &[u8]) -> String {
    const LONGEST: usize = 120;
    let mut text = bytes[..bytes.len().min(LONGEST)].escape_ascii().to_string();
    if bytes.len() > LONGEST {
        text.push('…');
    }
    text
}
