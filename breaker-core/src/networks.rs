//! Kinds of address: those that are never refused, and those that strangers may share.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

const DNS_PORT: u16 = 53;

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
    pub fn matches(&self, name: &str, port: u16) -> bool {
        let below = |domain| name.ends_with(domain);
        self.port.is_none_or(|own| own == port)
            && self.name.strip_prefix('*').map_or(self.name == name, below)
    }
}

/// Addresses whose refusal would hurt more than any stall: DNS, link-local services such as cloud
/// metadata, and those that are listed here.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NeverRefuse {
    pub ranges: Vec<Range>,
    pub names: Vec<NamePattern>,
}

impl NeverRefuse {
    /// Whatever names it has.
    pub fn covers(&self, address: SocketAddr) -> bool {
        let link_local = match address.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        link_local
            || address.port() == DNS_PORT
            || self.ranges.iter().any(|range| {
                range.network.contains(&address.ip())
                    && range.port.is_none_or(|port| port == address.port())
            })
    }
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
