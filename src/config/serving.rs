//! The settings of the server itself: ports, `[timeouts]`, `[admin]` and `[log]`.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    str::FromStr,
    time::Duration,
};

use tracing::Level;

use super::{
    fields,
    node::{Node, Section},
    size,
};

/// Where a proxy listens: all that commands need in order to find it.
#[derive(Clone, Debug, PartialEq)]
pub struct Ports {
    pub listen: Vec<Listen>,
    pub admin: Option<Admin>,
}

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
    /// What stands for `idle` where the peer is a trusted proxy.
    pub proxy_idle: Duration,
    pub stall: Duration,
    pub connect: Duration,
    pub shutdown: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        let [header, idle, stall, connect, shutdown] = [10, 75, 60, 5, 8].map(Duration::from_secs);
        // A balancer must be the one that closes, or its request can meet the close and get 502.
        // Google's keep a connection for 10 minutes, and Cloudflare's for 15.
        let proxy_idle = Duration::from_mins(16);
        Self { header, idle, proxy_idle, stall, connect, shutdown }
    }
}

#[derive(Clone, Debug)]
pub struct Log {
    pub level: Level,
    pub json: bool,
    pub access: Option<AccessLogTarget>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AccessLogTarget {
    Stdout,
    File(PathBuf),
}

impl Default for Log {
    fn default() -> Self {
        Self { level: Level::INFO, json: false, access: None }
    }
}

/// A number of bytes above zero.
pub(super) fn max_memory(node: Node<'_>) -> Option<usize> {
    const LEAST: u64 = 32_000_000;
    let bytes = node.with(|text| size::parse(text).ok_or("a size is written as \"256MB\" or \"1GiB\""))?;
    node.require(bytes >= LEAST, format!("this is {bytes} bytes, and `max_memory` is at least \"32MB\""))?;
    Some(bytes.try_into().unwrap_or(usize::MAX))
}

pub(super) fn ports(file: &Section<'_>, overriding: &[Listen]) -> Ports {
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

pub(super) fn timeouts(node: Node<'_>) -> Option<Timeouts> {
    let (table, default) = (node.table(fields::TIMEOUTS)?, Timeouts::default());
    let written = |name| table.read(name, |node| node.positive_span()).map(Duration::from);
    let read = |name, default| written(name).unwrap_or(default);
    let idle = written("idle");
    Some(Timeouts {
        header: read("header", default.header),
        idle: idle.unwrap_or(default.idle),
        proxy_idle: idle.unwrap_or(default.proxy_idle),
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
            "stdout" | "true" | "-" => Some(AccessLogTarget::Stdout),
            "false" | "off" | "none" | "" => None,
            "stderr" => Some(AccessLogTarget::File("/dev/stderr".into())),
            _ => {
                let path = node.path()?;
                let has_folder = path.parent().is_none_or(|folder| folder.as_os_str().is_empty() || folder.is_dir());
                node.require(has_folder, "the folder for this log does not exist").map(|()| AccessLogTarget::File(path))
            }
        }),
    })
}
