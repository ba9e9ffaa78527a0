//! Which addresses are on the public internet.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

/// Networks that egress refuses unless a grant lists them. IPv4 inside IPv6 is checked as IPv4.
pub const CLOSED_NETWORKS: [(&str, &str); 22] = [
    ("0.0.0.0/8", "this host"),
    ("10.0.0.0/8", "private"),
    ("100.64.0.0/10", "shared, and some clouds' metadata"),
    ("127.0.0.0/8", "loopback"),
    ("168.63.129.16/32", "Azure's host"),
    ("169.254.0.0/16", "link-local, and metadata"),
    ("172.16.0.0/12", "private"),
    ("192.0.0.0/24", "protocols"),
    ("192.0.2.0/24", "documentation"),
    ("192.88.99.0/24", "6to4 relays"),
    ("192.168.0.0/16", "private"),
    ("198.18.0.0/15", "benchmarks"),
    ("198.51.100.0/24", "documentation"),
    ("203.0.113.0/24", "documentation"),
    ("224.0.0.0/3", "multicast, reserved and broadcast"),
    ("::/3", "loopback, and reserved"),
    ("2001::/23", "protocols, Teredo among them"),
    ("2001:db8::/32", "documentation"),
    ("2002::/16", "6to4"),
    ("3fff::/20", "documentation"),
    ("4000::/2", "reserved"),
    ("8000::/1", "private, link-local, multicast and reserved"),
];

/// Converts an IPv4-mapped or NAT64 address to IPv4.
pub(super) fn canonical(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(long) if matches!(long.segments(), [0x64, 0xff9b, 0, 0, 0, 0, _, _]) => {
            Ipv4Addr::from_bits(long.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

pub(super) fn is_public(address: IpAddr) -> bool {
    static CLOSED: LazyLock<[Option<IpNet>; CLOSED_NETWORKS.len()]> =
        LazyLock::new(|| CLOSED_NETWORKS.map(|(network, _)| network.parse().ok()));
    CLOSED.iter().all(|network| network.is_some_and(|network| !network.contains(&address)))
}

/// Whether a name that the host does not resolve could be a public one. Resolvers read a name that
/// ends in a number as an address, and complete one without a dot with their own domain.
pub(crate) fn is_public_name(name: &str) -> bool {
    const LOCAL: [&str; 8] =
        ["arpa", "corp", "home", "internal", "lan", "local", "localdomain", "localhost"];
    name.rsplit_once('.').is_some_and(|(_, last)| {
        last.starts_with(|c: char| c.is_ascii_alphabetic()) && !LOCAL.contains(&last)
    })
}
