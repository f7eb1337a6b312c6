//! The settings of `[store]` that are about Redis.

use std::{fmt, sync::Arc};

use percent_encoding::percent_decode_str;
use rustls::{ClientConfig, pki_types::CertificateDer};

use super::{
    node::{Node, Section},
    pem::certified_key,
    trust::Trust,
};
use crate::algorithm::{MILLISECOND, Span};

#[derive(Clone, PartialEq)]
pub struct RedisConfig {
    pub topology: Topology,
    /// `host:port` of the server, of some cluster nodes, or of the sentinels.
    pub nodes: Vec<String>,
    pub prefix: String,
    pub timeout: Span,
    pub on_error: OnError,
    pub tls: Option<RedisTls>,
    /// What the URL's credentials can mean, to be tried in this order. There is at least one.
    pub logins: Vec<Option<Login>>,
    pub database: u32,
}

#[derive(Clone, PartialEq)]
pub struct Login {
    pub user: Option<String>,
    pub password: String,
}

#[derive(Clone)]
pub struct RedisTls {
    pub client: Arc<ClientConfig>,
    /// The chain in `cert`, which may be empty.
    pub own_chain: Vec<CertificateDer<'static>>,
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

/// Enough for a reload to say that a renewed certificate needs a restart.
impl PartialEq for RedisTls {
    fn eq(&self, other: &Self) -> bool {
        self.own_chain == other.own_chain
    }
}

/// Only the addresses, never the password.
impl fmt::Debug for RedisConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Redis at {}", self.nodes.join(", "))
    }
}

pub(super) fn read(table: &Section<'_>, url: Node<'_>) -> Option<RedisConfig> {
    let prefix = table.read("prefix", |node| {
        node.text().filter(|text| {
            node.require(!text.contains(['{', '}']), "a prefix has no braces: a cluster shards by them").is_some()
        })
    });
    let timeout = table.read("timeout", |node| node.positive_span());
    let on_error = table.read("on_error", |node| {
        node.choice(&[("local", OnError::Local), ("allow", OnError::Allow), ("refuse", OnError::Refuse)])
    });
    let (defaults, is_secure) = url.with(read_url)?;
    let mut tls = None;
    if is_secure {
        tls = Some(read_tls(table, url)?);
    } else {
        table.forbid(&["ca", "cert", "key"], "it is for TLS, and the URL does not start with rediss");
    }
    Some(RedisConfig {
        prefix: prefix.unwrap_or(defaults.prefix.clone()),
        timeout: timeout.unwrap_or(defaults.timeout),
        on_error: on_error.unwrap_or(defaults.on_error),
        tls,
        ..defaults
    })
}

fn read_tls(table: &Section<'_>, url: Node<'_>) -> Option<RedisTls> {
    let mut own = None;
    match table.get("cert") {
        Some(cert) => own = Some(certified_key(cert, table.get("key"))?),
        None => table.forbid(&["key"], "it is the key of `cert`, and there is none"),
    }
    let own_chain = own.as_ref().map(|own| own.cert.clone()).unwrap_or_default();
    Some(RedisTls { client: Trust::default().client(url, table.get("ca"), own)?, own_chain })
}

/// People paste passwords as they are, so a `%` may be an escape or itself. One word alone is a
/// password, as it is to `redis-cli`, or else a user who needs none.
fn logins(credentials: &str) -> Vec<Option<Login>> {
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (user, password) = credentials.split_once(':').unwrap_or(("", credentials));
    let mut logins = Vec::new();
    if !password.is_empty() {
        let user = if user.is_empty() { None } else { Some(decoded(user)) };
        for password in [decoded(password), password.into()] {
            logins.push(Some(Login { user: user.clone(), password }));
        }
    }
    if password.is_empty() || password == credentials {
        logins.push(None);
    }
    logins.dedup();
    logins
}

/// The settings that a URL gives, and whether it asks for TLS. No message quotes it, since it may hold a password.
fn read_url(text: &str) -> Result<(RedisConfig, bool), &'static str> {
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
    let is_secure = match transport {
        "redis" => false,
        "rediss" => true,
        _ => return Err(FORMS),
    };
    let config = RedisConfig {
        topology,
        nodes: nodes.split(',').map(node).collect::<Option<_>>().ok_or(FORMS)?,
        prefix: "penstock".into(),
        timeout: 100 * MILLISECOND,
        on_error: OnError::Local,
        tls: None,
        logins: logins(credentials.strip_suffix('@').unwrap_or_default()),
        database: if database.is_empty() { 0 } else { database.parse().map_err(|_| FORMS)? },
    };
    Ok((config, is_secure))
}
