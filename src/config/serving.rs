//! The settings of the server itself: ports, `[client]`, `[timeouts]`, `[admin]` and `[log]`.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    str::FromStr,
    time::Duration,
};

use tracing::Level;

use super::{
    Ports, fields, lists,
    matcher::header_name,
    node::{Node, Table},
};
use crate::request::ClientPolicy;

/// An address to listen on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listen {
    /// `None` is every interface, on IPv4 and IPv6.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Listen {
    pub fn everywhere(port: u16) -> Self {
        Self { address: None, port }
    }

    /// Where a client on this machine finds it.
    pub fn local(self) -> SocketAddr {
        (self.address.filter(|address| !address.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into()), self.port)
            .into()
    }

    pub(super) fn is_reached_by(self, address: IpAddr, port: u16) -> bool {
        let everywhere = self.address.is_none_or(|own| own.is_unspecified());
        port == self.port
            && (self.address == Some(address) || address.is_unspecified() || (everywhere && address.is_loopback()))
    }
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().replace("localhost:", "127.0.0.1:");
        let port = text.trim_start_matches('*').trim_start_matches(':').parse().map(Self::everywhere);
        let socket =
            |_| text.parse().map(|socket: SocketAddr| Self { address: Some(socket.ip()), port: socket.port() });
        port.or_else(socket).map_err(|_| "an address to listen on is \":8080\", \"127.0.0.1:8080\" or \"[::1]:8080\"")
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => SocketAddr::new(address, self.port).fmt(f),
            None => write!(f, ":{}", self.port),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Admin {
    pub listen: Listen,
    pub token: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub header: Duration,
    pub idle: Duration,
    pub stall: Duration,
    pub connect: Duration,
    pub shutdown: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        let [header, idle, stall, connect, shutdown] = [10, 75, 60, 5, 8].map(Duration::from_secs);
        Self { header, idle, stall, connect, shutdown }
    }
}

#[derive(Clone, Debug)]
pub struct Log {
    pub level: Level,
    pub json: bool,
    pub access: Option<AccessLog>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AccessLog {
    Stdout,
    File(PathBuf),
}

impl Default for Log {
    fn default() -> Self {
        Self { level: Level::INFO, json: false, access: None }
    }
}

pub(super) fn ports(file: &Table<'_>, overriding: &[Listen]) -> Ports {
    let listed = file.read("listen", |node| node.each(|item| item.parse())).unwrap_or(vec![Listen::everywhere(8080)]);
    Ports { listen: if overriding.is_empty() { listed } else { overriding.into() }, admin: file.read("admin", admin) }
}

fn admin(node: Node<'_>) -> Option<Admin> {
    let table = node.table(fields::ADMIN)?;
    let token = |text: &str| match text {
        "" => Err("the token is empty: give a long random one, or leave `token` out"),
        _ if text.starts_with('$') => Err("to take the token from a variable, write it with braces: \"${NAME}\""),
        _ if !text.bytes().all(|byte| byte.is_ascii_graphic()) => Err("a token is printable ASCII with no spaces"),
        _ => Ok(text.to_owned()),
    };
    Some(Admin {
        listen: table
            .read("listen", |node| node.parse())
            .unwrap_or(Listen { address: Some(Ipv4Addr::LOCALHOST.into()), port: 9090 }),
        token: table.read("token", |node| node.with(token)),
    })
}

/// `[client]`, and whether it turns on the PROXY protocol.
pub(super) fn client(file: &Table<'_>) -> (ClientPolicy, bool) {
    let default = ClientPolicy::default();
    let Some(table) = file.read("client", |node| node.table(fields::CLIENT)) else {
        return (default, false);
    };
    let policy = ClientPolicy {
        trusted_proxies: table.read("trusted_proxies", lists::addresses).unwrap_or_default(),
        ip_header: table.read("ip_header", |node| node.with(header_name)).unwrap_or(default.ip_header.clone()),
        ipv6_prefix: table.read("ipv6_prefix", |node| node.integer(1..=128)).unwrap_or(default.ipv6_prefix),
        exempt: table.read("exempt", lists::addresses).unwrap_or_default(),
    };
    let proxy_protocol = table.read("proxy_protocol", |node| node.boolean()).unwrap_or(false);
    for (name, set) in [("proxy_protocol", proxy_protocol), ("ip_header", policy.ip_header != default.ip_header)] {
        if set && !table.has("trusted_proxies") {
            table.forbid(&[name], "it is believed from `trusted_proxies` only, and there are none");
        }
    }
    (policy, proxy_protocol)
}

pub(super) fn timeouts(node: Node<'_>) -> Option<Timeouts> {
    let (table, default) = (node.table(fields::TIMEOUTS)?, Timeouts::default());
    let read = |name, default| table.read(name, |node| node.positive_span()).map_or(default, Duration::from_micros);
    Some(Timeouts {
        header: read("header", default.header),
        idle: read("idle", default.idle),
        stall: read("stall", default.stall),
        connect: read("connect", default.connect),
        shutdown: read("shutdown", default.shutdown),
    })
}

pub(super) fn log(node: Node<'_>) -> Option<Log> {
    let table = node.table(fields::LOG)?;
    let levels = [("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];
    Some(Log {
        level: table.read("level", |node| node.choice(&levels)).unwrap_or(Level::INFO),
        json: table.read("format", |node| node.choice(&[("text", false), ("json", true)])).unwrap_or(false),
        access: table.read("access", |node| match node.text()?.to_ascii_lowercase().as_str() {
            "stdout" | "true" | "-" => Some(AccessLog::Stdout),
            "false" | "off" | "none" | "" => None,
            "stderr" => Some(AccessLog::File("/dev/stderr".into())),
            _ => {
                let path = node.path()?;
                let has_folder = path.parent().is_none_or(|folder| folder.as_os_str().is_empty() || folder.is_dir());
                node.require(has_folder, "the folder for this log does not exist").map(|()| AccessLog::File(path))
            }
        }),
    })
}
