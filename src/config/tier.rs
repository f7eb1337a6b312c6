//! `[rule.NAME.tier.NAME]`: other numbers for listed keys.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
};

use foldhash::HashMap;
use hex::FromHex;
use http::header::{AUTHORIZATION, USER_AGENT};

use super::{
    budget::Tier,
    fields,
    lists::{self, Entry, Owner},
    node::Node,
    shape::Shape,
};
use crate::request::{AddressSet, KeyPart, KeySpec, digest, parse_ranges};

/// The keys of the tiers so far, for finding one that is listed twice.
#[derive(Default)]
struct Listed<'a> {
    values: HashMap<[u8; 32], &'a str>,
    /// Each range's last address and its tier, by its first address.
    ranges: BTreeMap<IpAddr, (IpAddr, &'a str)>,
}

pub(super) fn read_all(node: Node<'_>, rule: &str, shape: &Shape, key: &KeySpec) -> Vec<Tier> {
    node.require(key.tells_clients_apart(), "tiers list clients, and this rule's key does not tell clients apart");
    let mut listed = Listed::default();
    node.entries().into_iter().filter_map(|entry| read(entry, rule, shape, key, &mut listed)).collect()
}

fn read<'a>(node: Node<'a>, rule: &str, shape: &Shape, key: &KeySpec, listed: &mut Listed<'a>) -> Option<Tier> {
    let table = node.table(fields::TIER)?;
    let (keys, limit) = (table.need("keys")?, table.need("limit")?);
    let twice = |what: &str, other: &str| format!("{what} is in the tier `{other}` too: a key has one tier");
    let (mut ranges, mut values) = (Vec::new(), HashSet::default());
    let owner = Owner::Tier { rule: rule.into(), tier: node.name.into() };
    lists::for_each(keys, owner, |entry| {
        let digest = match (parse_ranges(entry), entry.to_ascii_lowercase().strip_prefix("sha256:")) {
            (Ok(more), _) => {
                ranges.extend(more);
                return Ok(Entry::Usual);
            }
            _ if !key.0.iter().any(KeyPart::is_value) => {
                return Err("this rule is keyed by address, so its tiers list addresses".into());
            }
            (_, Some(hex)) => {
                <[u8; 32]>::from_hex(hex.trim()).map_err(|_| "`sha256:` is followed by 64 hexadecimal digits")?
            }
            _ => digest(entry.as_bytes()),
        };
        values.insert(digest);
        match listed.values.insert(digest, node.name) {
            Some(other) if other != node.name => Err(twice("this key", other)),
            _ => Ok(oddity(entry, key).map_or(Entry::Usual, Entry::Odd)),
        }
    });
    let addresses: AddressSet = ranges.into_iter().collect();
    for &(first, last) in addresses.spans() {
        if let Some((_, &(other_last, other))) = listed.ranges.range(..=last).next_back()
            && other_last >= first
        {
            keys.reject(twice(&first.to_string(), other));
            break;
        }
        listed.ranges.insert(first, (last, node.name));
    }
    let allowance = if limit.text()?.trim().eq_ignore_ascii_case("unlimited") {
        table.forbid(&["burst"], "the tier is unlimited");
        None
    } else {
        Some(shape.allowance(&table, limit, limit.parse()?)?)
    };
    Some(Tier { name: node.label()?, allowance, addresses, values: values.into() })
}

/// What a listed value has that a key seldom does, and a line from a spreadsheet or a mistyped range often.
fn oddity(entry: &str, key: &KeySpec) -> Option<&'static str> {
    let header = match key.tier_part().map(|part| &key.0[part]) {
        Some(KeyPart::Header(name)) => Some(name),
        _ => None,
    };
    let is_range = |(address, _): (&str, &str)| address.parse::<IpAddr>().is_ok();
    if header == Some(&USER_AGENT) {
        None
    } else if entry.contains([',', ';']) {
        Some("a comma or semicolon")
    } else if entry.contains(['"', '\'', '“', '”']) {
        Some("a quote")
    } else if entry.contains(|letter: char| {
        letter.is_control() || matches!(letter, '\u{a0}' | '\u{200b}'..='\u{200f}' | '\u{feff}')
    }) {
        Some("a tab or an invisible character")
    } else if entry.matches(' ').count() > usize::from(header == Some(&AUTHORIZATION) || entry.starts_with("sha256:")) {
        Some("a space")
    } else if entry.split_once(['/', '-']).is_some_and(is_range) {
        Some("the look of a range that is not valid")
    } else {
        None
    }
}
