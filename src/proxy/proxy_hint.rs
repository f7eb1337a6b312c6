//! Noticing a proxy in front of Penstock that is not trusted, and so hides who the clients are.

use std::{
    cell::Cell,
    fs,
    net::{IpAddr, Ipv4Addr},
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use http::HeaderMap;

use crate::{config::Policy, request::is_private};

/// How far one peer must lead before we warn.
const LEAD: u32 = 100;

/// What a request from any other peer takes off the lead. So it grows only above 90% of requests.
const SETBACK: u32 = 9;

/// Follows the peer that sends nearly all of this thread's requests, if one does.
#[derive(Default)]
pub struct ProxyHint {
    leader: Cell<Option<(IpAddr, u32)>>,
}

impl ProxyHint {
    /// Notes a request, and gives the warning unless `warned` says that some thread has.
    pub fn observe(&self, peer: IpAddr, headers: &HeaderMap, policy: &Policy, warned: &AtomicBool) {
        if self.reaches_the_lead(peer)
            && !warned.load(Relaxed)
            && hides_clients(peer, headers, policy)
            && !warned.swap(true, Relaxed)
        {
            tracing::warn!("{}", advice(peer, container_gateway()));
        }
    }

    /// Counts a request from `peer`. If that gives it the whole lead, counting starts again.
    fn reaches_the_lead(&self, peer: IpAddr) -> bool {
        let (leader, lead) = match self.leader.get() {
            Some((leader, lead)) if leader == peer => (leader, lead + 1),
            Some((leader, lead)) if lead > SETBACK => (leader, lead - SETBACK),
            _ => (peer, 1),
        };
        self.leader.set(if lead < LEAD { Some((leader, lead)) } else { None });
        lead >= LEAD
    }
}

fn hides_clients(peer: IpAddr, headers: &HeaderMap, policy: &Policy) -> bool {
    let clients = &policy.client;
    let matters = policy.rules.iter().any(|rule| rule.key.tells_clients_apart());
    // Loopback with no forwarding header is somebody trying Penstock out.
    let relays = is_private(peer) && (!peer.is_loopback() || headers.contains_key(&clients.ip_header));
    let is_known = clients.trusted_proxies.contains(peer) || clients.exempt.contains(peer);
    matters && relays && !is_known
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
