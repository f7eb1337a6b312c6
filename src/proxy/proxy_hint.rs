//! Noticing a proxy in front of Penstock that hides who the clients are, because `[client]` does not fit it.

use std::{
    cell::Cell,
    fs, mem,
    net::{IpAddr, Ipv4Addr},
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use http::HeaderMap;
use parking_lot::Mutex;

use crate::{
    config::Policy,
    request::{Client, ClientPolicy, is_private},
};

/// Requests are judged so many at a time, and so many of them must show the same sign.
const BATCH: usize = 100;
const ENOUGH: usize = 90;

/// A balancer may have an IPv4 and an IPv6 address, and one to spare.
const BALANCER_ADDRESSES: usize = 3;

/// A thread looks at so many requests, and after those at one in [`SAMPLE`], since looking takes a lock.
const FIRST_REQUESTS: u64 = 10_000;
const SAMPLE: u64 = 64;

/// Headers in which proxies name the client.
const IP_HEADERS: [&str; 7] = [
    "X-Forwarded-For",
    "X-Real-IP",
    "CF-Connecting-IP",
    "Fly-Client-IP",
    "True-Client-IP",
    "CloudFront-Viewer-Address",
    "Forwarded",
];

/// What all threads have seen. It warns once.
#[derive(Default)]
pub struct ProxyHint {
    batch: Mutex<Vec<Sign>>,
    has_warned: AtomicBool,
}

/// The requests that one thread has had under one configuration, but for those that say nothing.
#[derive(Default)]
pub struct RequestCount(Cell<u64>);

/// What one request suggests.
#[derive(Clone, Copy, PartialEq)]
enum Sign {
    AllIsWell,
    /// The peer may be a proxy, and is not trusted.
    UntrustedPeer(IpAddr),
    /// The address that a trusted proxy names follows others, as a balancer's own does.
    Appended(IpAddr),
    /// A trusted proxy names the client only in this header, which is not `ip_header`.
    OtherHeader(&'static str),
}

impl ProxyHint {
    pub fn observe(&self, count: &RequestCount, client: Client, headers: &HeaderMap, policy: &Policy) {
        let counted = count.0.get();
        if counted >= FIRST_REQUESTS && !counted.is_multiple_of(SAMPLE) {
            count.0.set(counted + 1);
            return;
        }
        if self.has_warned.load(Relaxed) {
            return;
        }
        let Some(sign) = Sign::of(client, headers, &policy.client) else { return };
        count.0.set(counted + 1);
        let mut batch = self.batch.lock();
        batch.push(sign);
        if batch.len() == BATCH
            && let Some(warning) = warning(&mem::take(&mut *batch), &policy.client)
            && policy.rules.iter().any(|rule| rule.key.tells_clients_apart())
            && !self.has_warned.swap(true, Relaxed)
        {
            tracing::warn!("{warning}");
        }
    }
}

impl Sign {
    /// `None` for a request that says nothing: a health check, or somebody trying Penstock out on loopback.
    fn of(client: Client, headers: &HeaderMap, policy: &ClientPolicy) -> Option<Self> {
        let has_ip_header = || headers.contains_key(&policy.ip_header);
        if client.is_relayed && !has_ip_header() {
            IP_HEADERS.into_iter().find(|name| headers.contains_key(*name)).map(Self::OtherHeader)
        } else if client.has_earlier_hops {
            Some(Self::Appended(client.address))
        } else if client.is_relayed || client.exempt || !is_private(client.address) {
            Some(Self::AllIsWell)
        } else {
            (!client.address.is_loopback() || has_ip_header()).then_some(Self::UntrustedPeer(client.address))
        }
    }
}

fn warning(batch: &[Sign], policy: &ClientPolicy) -> Option<String> {
    let mut counts: Vec<(Sign, usize)> = Vec::new();
    for &sign in batch {
        match counts.iter_mut().find(|(known, _)| *known == sign) {
            Some((_, count)) => *count += 1,
            None => counts.push((sign, 1)),
        }
    }
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    match *counts.first()? {
        (Sign::UntrustedPeer(peer), ENOUGH..) => Some(advice(peer, container_gateway())),
        (Sign::OtherHeader(name), ENOUGH..) => Some(format!(
            "the trusted proxy sends {name} and no {}, so all clients share one limit. If it sets that header itself, add \
             to [client]: ip_header = \"{name}\"",
            policy.ip_header
        )),
        (Sign::Appended(_), _) => {
            let mut addresses = Vec::new();
            let mut total = 0;
            for &(sign, count) in counts.iter().take(BALANCER_ADDRESSES) {
                if let Sign::Appended(address) = sign
                    && total < ENOUGH
                {
                    addresses.push(address.to_string());
                    total += count;
                }
            }
            (total >= ENOUGH).then(|| {
                format!(
                    "in nearly all requests, {} ends with {}, so they share one limit. If that is your balancer's own \
                     address, add it to the list in [client]: trusted_proxies = {addresses:?}",
                    policy.ip_header,
                    addresses.join(" or ")
                )
            })
        }
        _ => None,
    }
}

fn advice(peer: IpAddr, gateway: Option<IpAddr>) -> String {
    if gateway == Some(peer) {
        format!(
            "nearly all requests come from {peer}, this container's gateway: Docker is hiding client addresses, so all \
             clients share one limit. Publish the port on IPv4 only, or use host networking"
        )
    } else {
        format!(
            "nearly all requests come from {peer}, so they share one limit. If it is your load balancer, add to [client]: \
             trusted_proxies = [\"{peer}\"]"
        )
    }
}

/// What to do about a PROXY header from `peer` that was not expected.
pub fn proxy_header_advice(peer: IpAddr, policy: &Policy) -> String {
    if policy.client.trusted_proxies.contains(peer) {
        return format!(
            "the trusted proxy {peer} sent a PROXY header, so its requests fail. Add to [client]: proxy_protocol = true"
        );
    }
    format!(
        "{peer} sent a PROXY header and is not in `trusted_proxies`, so its requests fail. If that is your balancer's \
         own address, list it there and set `proxy_protocol = true`. If it is a client's, your balancer keeps \
         clients' addresses, as an AWS NLB can: turn the PROXY protocol off there, since it is not needed. Never \
         trust all addresses, or any client could name its own"
    )
}

fn container_gateway() -> Option<IpAddr> {
    let is_container = ["/.dockerenv", "/run/.containerenv"].iter().any(|marker| Path::new(marker).exists());
    if !is_container {
        return None;
    }
    default_gateway(&fs::read_to_string("/proc/net/route").ok()?)
}

fn default_gateway(routes: &str) -> Option<IpAddr> {
    routes.lines().find_map(|route| match route.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "00000000", gateway, ..] => {
            Some(Ipv4Addr::from(u32::from_str_radix(gateway, 16).ok()?.to_ne_bytes()).into())
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gateway_is_never_suggested_as_a_proxy() {
        let gateway =
            default_gateway("Iface\tDestination\tGateway\neth0\t000011AC\t00000000\neth0\t00000000\t010011AC\n");
        let about = |peer: &str| advice(peer.parse().unwrap(), gateway);
        assert!(about("172.17.0.1").contains("Docker is hiding"));
        assert!(!about("172.17.0.1").contains("trusted_proxies"));
        assert!(about("172.17.0.9").contains(r#"trusted_proxies = ["172.17.0.9"]"#));
    }
}
