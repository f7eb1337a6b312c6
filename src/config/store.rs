//! `[store]`.

use std::{fmt, path::PathBuf};

use super::{fields, node::Node};
use crate::algorithm::{MILLISECOND, Span};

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
    Redis(RedisConfig),
}

#[derive(Clone, PartialEq)]
pub struct RedisConfig {
    pub topology: Topology,
    /// `host:port` of the server, of some cluster nodes, or of the sentinels.
    pub nodes: Vec<String>,
    pub prefix: String,
    pub timeout: Span,
    pub on_error: OnError,
    secure: bool,
    /// `user:password@`, or empty.
    credentials: String,
    database: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Topology {
    Single,
    Cluster,
    Sentinel { primary: String },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnError {
    Local,
    Allow,
    Refuse,
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self { max_keys: None, location: Location::Default }
    }
}

impl RedisConfig {
    /// The URL of a server that holds data. It contains the password.
    pub fn url(&self, node: &str) -> String {
        format!("{}://{}{node}/{}", self.scheme(), self.credentials, self.database)
    }

    /// The URLs to try for a sentinel, which may have no password or the same one.
    pub fn sentinel_urls(&self, node: &str) -> [String; 2] {
        ["", &self.credentials].map(|credentials| format!("{}://{credentials}{node}", self.scheme()))
    }

    fn scheme(&self) -> &'static str {
        if self.secure { "rediss" } else { "redis" }
    }
}

/// Only the addresses, never the password.
impl fmt::Debug for RedisConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Redis at {}", self.nodes.join(", "))
    }
}

pub(super) fn read(node: Node<'_>) -> Option<StoreConfig> {
    let table = node.table(fields::STORE)?;
    let max_keys = table.read("max_keys", |node| node.integer(1..=4_000_000_000));
    let Some(url) = table.get("redis") else {
        table.forbid(&["prefix", "timeout", "on_error"], "it is a setting for `redis`");
        let file = table.read("file", |node| match node.text()?.to_ascii_lowercase().as_str() {
            "false" | "off" | "none" => Some(Location::Nowhere),
            "true" => None,
            _ => node.path().map(Location::File),
        });
        return Some(StoreConfig { max_keys, location: file.unwrap_or(Location::Default) });
    };
    if !cfg!(feature = "redis") {
        table.forbid(&["redis"], "this build of Penstock has no Redis; turn on its `redis` feature");
    }
    table.forbid(&["file"], "with `redis`, the state is kept there");
    let prefix = table.read("prefix", |node| {
        node.text().filter(|text| {
            node.require(!text.contains(['{', '}']), "a prefix has no braces: a cluster shards by them").is_some()
        })
    });
    let timeout = table.read("timeout", |node| node.positive_span());
    let on_error = table.read("on_error", |node| {
        node.choice(&[("local", OnError::Local), ("allow", OnError::Allow), ("refuse", OnError::Refuse)])
    });
    let defaults = url.with(redis_url)?;
    let redis = RedisConfig {
        prefix: prefix.unwrap_or(defaults.prefix.clone()),
        timeout: timeout.unwrap_or(defaults.timeout),
        on_error: on_error.unwrap_or(defaults.on_error),
        ..defaults
    };
    Some(StoreConfig { max_keys, location: Location::Redis(redis) })
}

/// No message quotes the URL, which may hold a password.
fn redis_url(text: &str) -> Result<RedisConfig, &'static str> {
    const FORMS: &str =
        "write redis://host:6379, rediss://host, redis+cluster://a:1,b:2 or redis+sentinel://a:1,b:2/name";
    let (scheme, rest) = text.split_once("://").ok_or(FORMS)?;
    let scheme = scheme.to_ascii_lowercase();
    let (transport, topology) = scheme.split_once('+').unwrap_or((&scheme, ""));
    let (credentials, rest) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
    let (nodes, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (topology, database, default_port) = match (topology, path.split_once('/').unwrap_or((path, ""))) {
        ("", _) if !nodes.contains(',') => (Topology::Single, path, 6379),
        ("cluster", ("", _)) => (Topology::Cluster, "", 6379),
        ("sentinel", (name, database)) if !name.is_empty() => {
            (Topology::Sentinel { primary: name.into() }, database, 26379)
        }
        _ => return Err(FORMS),
    };
    let node = |node: &str| {
        let authority = node.trim().parse::<http::uri::Authority>().ok()?;
        let port = authority.port_u16().or((authority.as_str() == authority.host()).then_some(default_port))?;
        Some(format!("{}:{port}", authority.host()))
    };
    // People paste passwords as they are, so what a URL reserves is escaped for them.
    const RESERVED: &percent_encoding::AsciiSet = &percent_encoding::NON_ALPHANUMERIC.remove(b':').remove(b'%');
    let escape = |credentials| format!("{}@", percent_encoding::utf8_percent_encode(credentials, RESERVED));
    Ok(RedisConfig {
        topology,
        nodes: nodes.split(',').map(node).collect::<Option<_>>().ok_or(FORMS)?,
        prefix: "penstock".into(),
        timeout: 100 * MILLISECOND,
        on_error: OnError::Local,
        secure: ["redis", "rediss"].iter().position(|known| *known == transport).ok_or(FORMS)? == 1,
        credentials: credentials.strip_suffix('@').map(escape).unwrap_or_default(),
        database: if database.is_empty() { 0 } else { database.parse().map_err(|_| FORMS)? },
    })
}
