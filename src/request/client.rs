//! Whose request this is, behind any number of trusted proxies.

use std::net::IpAddr;

use http::{HeaderMap, HeaderName, header::FORWARDED};
use ipnet::IpNet;

use super::{
    AddressSet,
    address::{counted_as, parse_address_with_port},
    canonical, network, parse_address,
};

pub static X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// It always has a port and never brackets, so that `2001:db8::1:443` would read as an address.
const CLOUDFRONT_HEADER: &str = "cloudfront-viewer-address";

/// Whether `X-Forwarded-Proto` names this scheme. It is for the caller to know if the sender is trusted.
pub fn forwarded_proto_is(headers: &HeaderMap, scheme: &str) -> bool {
    headers.get(&X_FORWARDED_PROTO).is_some_and(|said| said.as_bytes().eq_ignore_ascii_case(scheme.as_bytes()))
}

/// How to find a request's client.
#[derive(Clone, Debug, PartialEq)]
pub struct ClientPolicy {
    pub trusted_proxies: AddressSet,
    pub ip_header: HeaderName,
    pub ipv6_prefix: u8,
    pub exempt: AddressSet,
}

/// The party that a request is counted against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Client {
    pub address: IpAddr,
    /// What one party is taken to control: an IPv4 address, or an IPv6 prefix.
    pub network: IpNet,
    /// No rule applies to it.
    pub exempt: bool,
    /// `address` is only a trusted hop, behind which stood something that is no address.
    pub obscured: bool,
    /// The peer is a trusted proxy.
    pub is_relayed: bool,
    /// The header names earlier hops too, which are not believed.
    pub has_earlier_hops: bool,
}

impl Client {
    /// The address that it is counted by, which for a 6to4 or Teredo client is its IPv4 one.
    pub fn counted_address(&self) -> IpAddr {
        counted_as(self.address)
    }
}

impl Default for ClientPolicy {
    fn default() -> Self {
        let none = AddressSet::default;
        Self { trusted_proxies: none(), ip_header: X_FORWARDED_FOR.clone(), ipv6_prefix: 64, exempt: none() }
    }
}

impl ClientPolicy {
    /// Walks from `peer` back through the header, for as long as each hop is trusted.
    pub fn identify(&self, peer: IpAddr, headers: &HeaderMap) -> Client {
        let mut address = canonical(peer);
        if !self.trusted_proxies.contains(address) {
            return self.client(address);
        }
        let relayed = |address| Client { is_relayed: true, ..self.client(address) };
        let obscured = |address| Client { exempt: false, obscured: true, ..relayed(address) };
        // Every comma splits, quoted or not: a quote that the client leaves open must not
        // swallow the entries that our proxies append.
        let lines = headers.get_all(&self.ip_header).into_iter().rev();
        let entries = lines.flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b','));
        let mut entries = entries.map(<[u8]>::trim_ascii).filter(|entry| !entry.is_empty());
        let mut is_blank = true;
        while let Some(entry) = entries.next() {
            is_blank = false;
            match self.read_entry(entry) {
                Some(hop) if self.trusted_proxies.contains(hop) => address = hop,
                Some(client) => return Client { has_earlier_hops: entries.next().is_some(), ..relayed(client) },
                None => return obscured(address),
            }
        }
        if is_blank && headers.contains_key(&self.ip_header) { obscured(address) } else { relayed(address) }
    }

    /// The client at a canonical address.
    pub fn client(&self, address: IpAddr) -> Client {
        Client {
            address,
            network: network(counted_as(address), 32, self.ipv6_prefix),
            exempt: self.exempt.contains(address),
            obscured: false,
            is_relayed: false,
            has_earlier_hops: false,
        }
    }

    fn read_entry(&self, entry: &[u8]) -> Option<IpAddr> {
        let entry = str::from_utf8(entry).ok()?;
        if self.ip_header.as_str() == CLOUDFRONT_HEADER {
            return parse_address_with_port(entry).or_else(|| parse_address(entry));
        }
        if self.ip_header != FORWARDED {
            return parse_address(entry);
        }
        let mut pairs = entry.split(';').filter_map(|pair| pair.trim().split_once('='));
        parse_address(pairs.find(|(name, _)| name.eq_ignore_ascii_case("for"))?.1.trim_matches('"'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::parse_ranges;

    fn identify(header: &'static str, peer: &str, lines: &[&str]) -> Client {
        let private: AddressSet = parse_ranges("private").unwrap().into_iter().collect();
        let ip_header = HeaderName::from_static(header);
        let headers = lines.iter().map(|line| (ip_header.clone(), line.parse().unwrap())).collect();
        ClientPolicy { trusted_proxies: private.clone(), exempt: private, ip_header, ipv6_prefix: 64 }
            .identify(peer.parse().unwrap(), &headers)
    }

    #[test]
    fn the_client_is_the_first_untrusted_hop_from_the_right() {
        let rows: [(&str, &[&str], &str); 15] = [
            ("203.0.113.5", &["1.1.1.1"], "203.0.113.5/32"),
            ("10.0.0.1", &["1.1.1.1, 198.51.100.1"], "198.51.100.1/32"),
            ("10.0.0.1", &["198.51.100.2, 10.0.0.2"], "198.51.100.2/32"),
            ("10.0.0.1", &["198.51.100.1:50001"], "198.51.100.1/32"),
            ("10.0.0.1", &["[2001:db8::1]:443"], "2001:db8::/64"),
            ("10.0.0.1", &["1.1.1.1", "198.51.100.1"], "198.51.100.1/32"),
            ("10.0.0.1", &["10.0.0.3, 10.0.0.2"], "10.0.0.3/32"),
            ("10.0.0.1", &[], "10.0.0.1/32"),
            ("::ffff:192.0.2.1", &[], "192.0.2.1/32"),
            ("2001:db8::aaaa:1", &[], "2001:db8::/64"),
            ("2002:c000:201:77::1", &[], "192.0.2.1/32"),
            ("2001:0:4136:e378:8000:63bf:3fff:fdd2", &[], "192.0.2.45/32"),
            ("10.0.0.1", &["2001:db8:1:2:3:4:5:6:443"], "2001:db8:1:2::/64"),
            ("10.0.0.1", &["2001:db8::1:46532"], "2001:db8::/64"),
            ("10.0.0.1", &["1.1.1.1, 198.51.100.1, , 10.0.0.2,", ""], "198.51.100.1/32"),
        ];
        for (peer, lines, expected) in rows {
            assert_eq!(identify("x-forwarded-for", peer, lines).network.to_string(), expected, "{peer} {lines:?}");
        }
    }

    #[test]
    fn an_entry_that_is_no_address_ends_the_walk_and_the_exemption() {
        let client = identify("x-forwarded-for", "10.0.0.1", &["1.1.1.1, unknown, 10.0.0.2"]);
        assert_eq!((client.address.to_string().as_str(), client.exempt), ("10.0.0.2", false));
        assert!(identify("x-forwarded-for", "10.0.0.1", &["10.0.0.2"]).exempt);
        assert!(!identify("x-forwarded-for", "10.0.0.1", &[""]).exempt);
    }

    #[test]
    fn cloudfronts_port_is_never_part_of_the_address() {
        let client = identify("cloudfront-viewer-address", "10.0.0.1", &["2001:db8::4:5:6:7:443"]);
        assert_eq!(client.address.to_string(), "2001:db8::4:5:6:7");
    }

    #[test]
    fn an_embedded_address_is_neither_trusted_nor_exempt() {
        for peer in ["2002:a00:1::1", "2001:0:1:2:3:4:f5ff:fffe", "64:ff9b::a00:1"] {
            let client = identify("x-forwarded-for", peer, &["198.51.100.1"]);
            assert_eq!((client.network.to_string().as_str(), client.exempt), ("10.0.0.1/32", false), "{peer}");
        }
    }

    #[test]
    fn an_open_quote_in_forwarded_hides_nothing() {
        let client = identify("forwarded", "10.0.0.1", &[r#"for="1.1.1.1, proto=https;For="[2001:db8::7]:80""#]);
        assert_eq!(client.address.to_string(), "2001:db8::7");
    }
}
