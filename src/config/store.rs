//! `[store]`.

use std::path::PathBuf;

use super::{
    fields,
    node::{Node, Section},
};

/// The most keys for a rule, where the file does not say and memory allows.
pub const DEFAULT_MAX_KEYS: usize = 1_000_000;

#[derive(Clone, Debug, PartialEq)]
pub struct StoreConfig {
    /// `None` unless it is written.
    pub max_keys: Option<usize>,
    pub location: Location,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    /// A file in the user's or the service's state folder.
    Default,
    File(PathBuf),
    Nowhere,
    #[cfg(feature = "redis")]
    Redis(Box<super::RedisConfig>),
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self { max_keys: None, location: Location::Default }
    }
}

impl Location {
    pub fn is_redis(&self) -> bool {
        !matches!(self, Self::Default | Self::File(_) | Self::Nowhere)
    }
}

pub(super) fn read(node: Node<'_>) -> Option<StoreConfig> {
    let table = node.table(fields::STORE)?;
    let max_keys = table.read("max_keys", |node| node.integer(1..=4_000_000_000));
    let Some(url) = table.get("redis") else {
        table.forbid(&["prefix", "timeout", "on_error", "ca", "cert", "key"], "it is a setting for `redis`");
        let file = table.read("file", |node| match node.text()?.to_ascii_lowercase().as_str() {
            "false" | "off" | "none" => Some(Location::Nowhere),
            "true" => None,
            _ => node.path().map(Location::File),
        });
        return Some(StoreConfig { max_keys, location: file.unwrap_or(Location::Default) });
    };
    table.forbid(&["file"], "with `redis`, the state is kept there");
    Some(StoreConfig { max_keys, location: read_redis(&table, url)? })
}

#[cfg(feature = "redis")]
fn read_redis(table: &Section<'_>, url: Node<'_>) -> Option<Location> {
    Some(Location::Redis(super::redis::read(table, url)?.into()))
}

#[cfg(not(feature = "redis"))]
fn read_redis(table: &Section<'_>, _: Node<'_>) -> Option<Location> {
    table.forbid(&["redis"], "this build of Penstock has no Redis; turn on its `redis` feature");
    None
}
