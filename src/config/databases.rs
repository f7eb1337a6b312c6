//! `databases` in `[client]`, and the keys and matchers that need them.

use std::sync::Arc;

use super::node::{Node, Section};
use crate::request::{Database, Databases, KeyPart, KeySpec};

/// Which of `asn` and `country` the file may use.
#[derive(Clone, Copy, Default)]
pub(super) struct GeoFields {
    asn: bool,
    country: bool,
    has_databases: bool,
}

/// It comes before anything that calls [`key`] or [`require`].
pub(super) fn read(file: &Section<'_>) -> Databases {
    let Some(list) = file.get("client").and_then(|client| client.child("databases")) else {
        return Databases::default();
    };
    let databases = list.each(database);
    // A database that is broken is mistake enough, so it is taken to have both.
    let any = |has: fn(&Database) -> bool| databases.as_ref().is_none_or(|all| all.iter().any(|one| has(one)));
    let fields = GeoFields { asn: any(Database::has_asns), country: any(Database::has_countries), has_databases: true };
    list.source.geo_fields.set(fields);
    Databases(databases.unwrap_or_default())
}

fn database(node: Node<'_>) -> Option<Arc<Database>> {
    let path = node.path()?;
    let name = path.display();
    let database = node.check(Database::new(node.check(node.source.bytes_of(&path))?).map_err(|error| {
        format!("{name} is broken, or is no .mmdb database ({error}). If it is an archive, unpack it")
    }))?;
    node.require(
        database.has_asns() || database.has_countries(),
        format!("{name} has no `asn` and no `country` for any address: use an ASN, country or city database"),
    )?;
    Some(database.into())
}

/// Reads a key, all of whose parts the databases must be able to give.
pub(super) fn key(node: Node<'_>) -> Option<KeySpec> {
    let part = |item: Node<'_>| {
        let part = item.parse()?;
        require(item, &part)?;
        Some(part)
    };
    node.each(part).map(KeySpec)
}

/// Records a mistake if `part` needs a database that the file lacks.
pub(super) fn require(node: Node<'_>, part: &KeyPart) -> Option<()> {
    let fields = node.source.geo_fields.get();
    let is_known = match part {
        KeyPart::Asn => fields.asn,
        KeyPart::Country => fields.country,
        _ => true,
    };
    if fields.has_databases {
        node.require(is_known, format_args!("none of the `databases` has the field `{part}`: add one that does"))
    } else {
        node.require(
            is_known,
            format_args!("`{part}` needs a database: add databases = [\"{part}.mmdb\"] under [client]"),
        )
    }
}
