//! `[rule.NAME.tier.NAME]`: other numbers for listed keys.

use std::collections::HashSet;

use hex::FromHex;

use super::{budget::Tier, fields, lists, node::Node, shape::Shape};
use crate::request::{AddressSet, KeyPart, KeySpec, digest, parse_ranges};

pub(super) fn read_all(node: Node<'_>, shape: &Shape, key: &KeySpec) -> Vec<Tier> {
    let mut tiers = Vec::new();
    node.require(key.tells_clients_apart(), "tiers list clients, and this rule's key does not tell clients apart");
    for entry in node.entries() {
        tiers.extend(read(entry, shape, key, &tiers));
    }
    tiers
}

fn read(node: Node<'_>, shape: &Shape, key: &KeySpec, earlier: &[Tier]) -> Option<Tier> {
    let table = node.table(fields::TIER)?;
    let (keys, limit) = (table.need("keys")?, table.need("limit")?);
    let twice = |what: &str, other: &Tier| format!("{what} is in the tier `{}` too: a key has one tier", other.name);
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
        earlier
            .iter()
            .find(|other| other.values.contains(&digest))
            .map_or(Ok(()), |other| Err(twice("this key", other)))
    });
    let addresses: AddressSet = ranges.into_iter().collect();
    for other in earlier {
        if let Some(address) = other.addresses.overlap(&addresses) {
            keys.reject(twice(&address.to_string(), other));
        }
    }
    let allowance = if limit.text()?.trim().eq_ignore_ascii_case("unlimited") {
        table.forbid(&["burst"], "the tier is unlimited");
        None
    } else {
        Some(shape.allowance(&table, limit, limit.parse()?)?)
    };
    Some(Tier { name: node.label()?, allowance, addresses, values: values.into() })
}
