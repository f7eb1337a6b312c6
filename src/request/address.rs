//! Addresses in one spelling, and sets of them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;

/// What `private` stands for: loopback, RFC 1918, link-local and unique local addresses.
const PRIVATE: [&str; 8] = [
    "127.0.0.0/8",
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "169.254.0.0/16",
    "::1/128",
    "fc00::/7",
    "fe80::/10",
];

/// The first 96 bits of the NAT64 prefix, `64:ff9b::/96` (RFC 6052).
const NAT64: u128 = 0x0064_ff9b << 64;

/// The first 16 bits of a 6to4 address (RFC 3056), and the first 32 of a Teredo one (RFC 4380).
const SIX_TO_FOUR: u128 = 0x2002;
const TEREDO: u128 = 0x2001_0000;

/// The address itself, or the IPv4 address that an IPv4-mapped or NAT64 one stands for.
///
/// NAT64's prefix never stands for a private address (RFC 6052, 3.1), so it cannot be used to pass for one.
pub fn canonical(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.to_bits() >> 32 == NAT64 && !is_private(counted_as(address)) => counted_as(address),
        other => other.to_canonical(),
    }
}

/// The address itself, or the IPv4 address whose holder has it. That is for counting, and proves nothing.
pub fn counted_as(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    let embedded = match v6.to_bits() {
        bits if bits >> 32 == NAT64 => bits,
        bits if bits >> 112 == SIX_TO_FOUR => bits >> 80,
        bits if bits >> 96 == TEREDO => !bits,
        _ => return address,
    };
    Ipv4Addr::from_bits(embedded as u32).into()
}

/// Reads an address as proxies write it: bare, in brackets, or with a port.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    bare.parse().ok().map(canonical).or_else(|| parse_address_with_port(text))
}

/// Reads an address that has a port, in brackets or not.
pub fn parse_address_with_port(text: &str) -> Option<IpAddr> {
    if let Ok(socket) = text.parse::<SocketAddr>() {
        return Some(canonical(socket.ip()));
    }
    let (address, port) = text.rsplit_once(':')?;
    port.parse::<u16>().ok()?;
    address.parse().ok().map(canonical)
}

/// The network that `address` lies in, by the prefix length for its family.
pub fn network(address: IpAddr, v4_prefix: u8, v6_prefix: u8) -> IpNet {
    let prefix = if address.is_ipv4() { v4_prefix } else { v6_prefix };
    IpNet::new(address, prefix).map_or(address.into(), |network| network.trunc())
}

/// A network as people write it: one address has no prefix length.
pub fn format_network(network: IpNet) -> String {
    if network.prefix_len() == network.max_prefix_len() { network.addr().to_string() } else { network.to_string() }
}

/// Whether `private` covers the address.
pub fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.is_loopback() || v4.is_private() || v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}

/// Reads one entry of an address list: an address, a range or `private`.
pub fn parse_ranges(text: &str) -> Result<Vec<IpNet>, String> {
    if text.eq_ignore_ascii_case("private") {
        return Ok(PRIVATE.iter().filter_map(|range| range.parse().ok()).collect());
    }
    let range = text.parse::<IpNet>().ok().or_else(|| text.parse().ok().map(|one| canonical(one).into()));
    range.map(|range| vec![range]).ok_or_else(|| {
        format!("`{}` is not an address: write 192.0.2.1, 10.0.0.0/8, 2001:db8::/32 or private", text.escape_debug())
    })
}

/// Any number of ranges, searched by bisection.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddressSet {
    /// Disjoint (first, last) pairs in order. IPv4 sorts before IPv6.
    spans: Vec<(IpAddr, IpAddr)>,
}

impl AddressSet {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.spans.get(self.spans.partition_point(|span| span.1 < address)).is_some_and(|span| span.0 <= address)
    }

    /// The first and last address of each run, in order.
    pub fn spans(&self) -> &[(IpAddr, IpAddr)] {
        &self.spans
    }
}

impl FromIterator<IpNet> for AddressSet {
    fn from_iter<I: IntoIterator<Item = IpNet>>(ranges: I) -> Self {
        let ends = |range: IpNet| match (canonical(range.network()), canonical(range.broadcast())) {
            both @ (IpAddr::V4(_), IpAddr::V4(_)) => both,
            _ => (range.network(), range.broadcast()),
        };
        let mut spans: Vec<_> = ranges.into_iter().map(ends).collect();
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1;
            kept.1 = if joins { kept.1.max(next.1) } else { kept.1 };
            joins
        });
        Self { spans }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_holds_nested_ranges_and_both_families() {
        let entries = ["10.0.0.0/8", "10.1.0.0/16", "192.0.2.7", "2001:db8::/32", "::ffff:198.51.100.0/120"];
        let set: AddressSet = entries.iter().flat_map(|entry| parse_ranges(entry).unwrap()).collect();
        for (address, inside) in [
            ("10.255.0.1", true),
            ("11.0.0.0", false),
            ("64:ff9b::c000:207", true),
            ("192.0.2.8", false),
            ("198.51.100.9", true),
            ("[2001:db8::1]:443", true),
            ("2001:db9::", false),
        ] {
            assert_eq!(set.contains(parse_address(address).unwrap()), inside, "{address}");
        }
    }
}
