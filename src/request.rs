//! What a request says about itself: its client, its path as apps read it, its route and its keys.

mod address;
mod client;
mod facts;
mod geo;
mod glob;
mod identity;
mod input;
mod key;
mod matcher;
mod needs;
mod path;
mod pattern;
mod routing;

pub use address::{
    AddressSet, canonical, counted_as, format_network, is_private, network, parse_address, parse_ranges,
};
pub use client::{Client, ClientPolicy, X_FORWARDED_FOR, X_FORWARDED_PROTO, forwarded_proto_is};
pub use facts::{Facts, Pausing};
pub use geo::{Asn, Country, Database, Databases, Geo};
pub use identity::{Identity, Key, PassId, digest};
pub use input::{
    METHOD_OVERRIDES, SCRIPT_NAME, is_hop_by_hop, is_usual_header, method_overrides, parameter, remove_header,
    same_header,
};
pub use key::{Input, KEY_KINDS, KeyError, KeyPart, KeySpec, OnMissingKey};
pub use matcher::{Matcher, Quantifier};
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
