//! `[rule.NAME.tier.NAME]`: other numbers for listed keys.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
};

use foldhash::HashMap;
use hex::FromHex;

use super::{budget::Tier, fields, lists, node::Node, shape::Shape};
use crate::request::{AddressSet, KeyPart, KeySpec, digest, parse_ranges};

/// The keys of the tiers so far, for finding one that is listed twice.
#[derive(Default)]
struct Listed<'a> {
    values: HashMap<[u8; 32], &'a str>,
    /// Each range's last address and its tier, by its first address.
    ranges: BTreeMap<IpAddr, (IpAddr, &'a str)>,
}

pub(super) fn read_all(node: Node<'_>, shape: &Shape, key: &KeySpec) -> Vec<Tier> {
    node.require(key.tells_clients_apart(), "tiers list clients, and this rule's key does not tell clients apart");
    let mut listed = Listed::default();
    node.entries().into_iter().filter_map(|entry| read(entry, shape, key, &mut listed)).collect()
}

fn read<'a>(node: Node<'a>, shape: &Shape, key: &KeySpec, listed: &mut Listed<'a>) -> Option<Tier> {
    let table = node.table(fields::TIER)?;
    let (keys, limit) = (table.need("keys")?, table.need("limit")?);
    let twice = |what: &str, other: &str| format!("{what} is in the tier `{other}` too: a key has one tier");
    let (mut ranges, mut values) = (Vec::new(), HashSet::default());
    lists::for_each(keys, |entry| {
        let digest = match (parse_ranges(entry), entry.to_ascii_lowercase().strip_prefix("sha256:")) {
            (Ok(more), _) => {
                ranges.extend(more);
                return Ok(());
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
            _ => Ok(()),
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
