//! Kinds of address: those that are never refused, and those that strangers may share.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
};

use ipnet::IpNet;

const DNS_PORT: u16 = 53;
/// The clouds' metadata and host services that are not link-local: Azure's, Alibaba's, Google's,
/// Oracle's, Akamai's and Scaleway's.
const CLOUD_SERVICES: [IpAddr; 6] = [
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42)),
];
/// The first 32 bits of AWS's metadata, pod identity, DNS and time services.
const AWS_SERVICES: [u16; 2] = [0xfd00, 0xec2];
/// Ceph's monitors, and then the range that its other daemons bind. Ceph takes `ECONNREFUSED` for
/// proof that an OSD is dead, and marks it down for the whole cluster at once.
const CEPH_PORTS: [RangeInclusive<u16>; 3] = [3300..=3300, 6789..=6789, 6800..=7568];

/// A network, on one port or on all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub network: IpNet,
    pub port: Option<u16>,
}

/// A host name in lower case, or `*.` and a domain for all names below that, on one port or on all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamePattern {
    pub name: String,
    pub port: Option<u16>,
}

impl NamePattern {
    /// Whether it covers the name, on any port.
    pub fn matches(&self, name: &str) -> bool {
        let below = |domain| name.ends_with(domain);
        self.name.strip_prefix('*').map_or(self.name == name, below)
    }
}

/// Some addresses, as a user names them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostPattern {
    Range(Range),
    Name(NamePattern),
}

/// The addresses that the user has exempted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NeverRefuse {
    pub ranges: Vec<Range>,
    pub names: Vec<NamePattern>,
}

impl Range {
    /// Whether the address is in the network, and on the port.
    pub fn contains(&self, address: SocketAddr) -> bool {
        self.network.contains(&address.ip()) && self.port.is_none_or(|port| port == address.port())
    }
}

impl NeverRefuse {
    /// Whether the address is exempt whatever names it has. DNS and the clouds' metadata services
    /// always are, since their refusal would hurt more than any stall.
    pub fn covers(&self, address: SocketAddr) -> bool {
        let is_local_service = match address.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.segments()[..2] == AWS_SERVICES,
        };
        is_local_service
            || CLOUD_SERVICES.contains(&address.ip())
            || address.port() == DNS_PORT
            || self.ranges.iter().any(|range| range.contains(address))
    }
}

/// Whether an address may be guarded although nobody has listed it. A server on loopback is the
/// job's own, and a test may be meant to time out on it.
pub fn is_discoverable(address: SocketAddr) -> bool {
    !address.ip().is_loopback() && !CEPH_PORTS.iter().any(|ports| ports.contains(&address.port()))
}

/// Whether the address is routed on the Internet, where one CDN address serves many names.
pub fn is_public(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => {
            let [a, b, ..] = ip.octets();
            let carrier_nat = a == 100 && b & 0xc0 == 64;
            let benchmarking = a == 198 && b & 0xfe == 18;
            let reserved = a == 0 || a >= 240;
            !(ip.is_private()
                || ip.is_loopback()
                || ip.is_link_local()
                || ip.is_documentation()
                || carrier_nat
                || benchmarking
                || reserved)
        }
        IpAddr::V6(ip) => {
            let [a, b, ..] = ip.segments();
            a & 0xe000 == 0x2000 && (a, b) != (0x2001, 0x0db8)
        }
    }
}
