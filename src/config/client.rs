//! `[client]`.

use super::{
    fields,
    lists::{self, Owner},
    matcher::header_name,
    node::Section,
};
use crate::request::ClientPolicy;

/// How clients are found, and whether the file turns on the PROXY protocol.
pub(super) fn read(file: &Section<'_>) -> (ClientPolicy, bool) {
    let default = ClientPolicy::default();
    let Some(table) = file.read("client", |node| node.table(fields::CLIENT)) else {
        return (default, false);
    };
    let policy = ClientPolicy {
        trusted_proxies: table
            .read("trusted_proxies", |node| lists::addresses(node, Owner::TrustedProxies))
            .unwrap_or_default(),
        ip_header: table.read("ip_header", |node| node.with(header_name)).unwrap_or(default.ip_header.clone()),
        ipv6_prefix: table.read("ipv6_prefix", |node| node.integer(1..=128)).unwrap_or(default.ipv6_prefix),
        exempt: table.read("exempt", |node| lists::addresses(node, Owner::Exempt)).unwrap_or_default(),
    };
    let proxy_protocol = table.read("proxy_protocol", |node| node.boolean()).unwrap_or(false);
    for (name, set) in [("proxy_protocol", proxy_protocol), ("ip_header", policy.ip_header != default.ip_header)] {
        if set && !table.has("trusted_proxies") {
            table.forbid(&[name], "it is believed from `trusted_proxies` only, and there are none");
        }
    }
    (policy, proxy_protocol)
}
