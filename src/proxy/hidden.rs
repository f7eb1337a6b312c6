//! Noticing that something in front of Penstock hides who the clients are.

use std::{
    cell::Cell,
    fs,
    net::{IpAddr, Ipv4Addr},
    path::Path,
    sync::atomic::Ordering::Relaxed,
};

use http::HeaderMap;

use super::{Hub, Site};
use crate::request::is_private;

/// How far one peer must lead before we warn.
const LEAD: u32 = 100;

/// What a request from any other peer takes off the lead. So it grows only above 90% of requests.
const SETBACK: u32 = 9;

/// The peer that sends nearly all of this thread's requests, if one does, and its lead.
#[derive(Default)]
pub struct HiddenClients(Cell<Option<(IpAddr, u32)>>);

impl HiddenClients {
    pub fn observe(&self, peer: IpAddr, headers: &HeaderMap, site: &Site, hub: &Hub) {
        let (leader, lead) = match self.0.get() {
            Some((leader, lead)) if leader == peer => (leader, lead + 1),
            Some((leader, lead)) if lead > SETBACK => (leader, lead - SETBACK),
            _ => (peer, 1),
        };
        self.0.set((lead < LEAD).then_some((leader, lead)));
        if lead < LEAD || hub.warned_of_hidden_clients.load(Relaxed) {
            return;
        }
        let policy = &site.limiter.client;
        let matters = site.config.policy.rules.iter().any(|rule| rule.key.tells_clients_apart());
        // Loopback with no forwarding header is somebody trying Penstock out.
        let relays = is_private(peer) && (!peer.is_loopback() || headers.contains_key(&policy.ip_header));
        let known = policy.trusted_proxies.contains(peer) || policy.exempt.contains(peer);
        if matters && relays && !known && !hub.warned_of_hidden_clients.swap(true, Relaxed) {
            tracing::warn!("{}", advice(peer, container_gateway()));
        }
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

fn container_gateway() -> Option<IpAddr> {
    let contained = ["/.dockerenv", "/run/.containerenv"].iter().any(|marker| Path::new(marker).exists());
    default_gateway(&fs::read_to_string("/proc/net/route").ok().filter(|_| contained)?)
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
        assert!(about("172.17.0.1").contains("Docker is hiding") && !about("172.17.0.1").contains("trusted_proxies"));
        assert!(about("172.17.0.9").contains(r#"trusted_proxies = ["172.17.0.9"]"#));
    }
}
