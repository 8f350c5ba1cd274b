//! The key of the kernel's maps.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};

/// The scope of a circuit that is not one pod's or one network namespace's.
pub const EVERYONE: u64 = 0;
/// This bit marks a scope as the cookie of a network namespace. No cgroup id has it.
pub const NAMESPACE: u64 = 1 << 63;

/// The third word of an IPv4-mapped address.
const MAPPED: u32 = 0xffff_u32.to_be();

/// Scope, address and port. IPv4 is held as IPv4-mapped IPv6, so both families share one path.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Key {
    /// [`EVERYONE`], the id of a pod's cgroup, or a cookie with [`NAMESPACE`].
    pub scope: u64,
    /// In network byte order. Whole words, for the same reason as in [`crate::Attempt`].
    ip: [u64; 2],
    /// In host byte order, and wide so that the key has no padding.
    port: u64,
}

impl Key {
    pub fn new(scope: u64, address: SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self::from_wire6(bytemuck::cast(ip.octets()), address.port().to_be()).in_scope(scope)
    }

    pub const NONE: Self = Self { scope: EVERYONE, ip: [0; 2], port: 0 };

    /// From an address and port in network byte order, as packets and `sockaddr` hold them.
    #[inline(always)]
    pub fn from_wire4(ip: u32, port: u16) -> Self {
        Self::from_wire6([0, 0, MAPPED, ip], port)
    }

    /// Like [`Key::from_wire4`]. `0.0.0.0` and `::` become loopback, as the kernel will make them.
    #[inline(always)]
    pub fn from_wire6(mut ip: [u32; 4], port: u16) -> Self {
        if ip[0] | ip[1] | ip[3] == 0 {
            if ip[2] == MAPPED {
                ip[3] = 0x7f00_0001_u32.to_be();
            } else if ip[2] == 0 {
                ip[3] = 1_u32.to_be();
            }
        }
        let pair = |first: u32, second: u32| {
            (u64::from(first.to_le()) | u64::from(second.to_le()) << 32).to_le()
        };
        Self {
            scope: EVERYONE,
            ip: [pair(ip[0], ip[1]), pair(ip[2], ip[3])],
            port: u16::from_be(port).into(),
        }
    }

    /// The inverse of [`Key::from_wire6`].
    #[inline(always)]
    pub fn to_wire(&self) -> ([u32; 4], u16) {
        let half = |word: u64, shift: u32| u32::from_le((u64::from_le(word) >> shift) as u32);
        let [high, low] = self.ip;
        ([half(high, 0), half(high, 32), half(low, 0), half(low, 32)], self.port().to_be())
    }

    /// Like `==`, which would call `memcmp` and so could not be used in a hook.
    #[inline(always)]
    pub fn is(&self, other: &Self) -> bool {
        let ip = (self.ip[0] ^ other.ip[0]) | (self.ip[1] ^ other.ip[1]);
        ip | (self.scope ^ other.scope) | (self.port ^ other.port) == 0
    }

    #[inline(always)]
    pub fn in_scope(&self, scope: u64) -> Self {
        Self { scope, ..*self }
    }

    #[inline(always)]
    pub fn is_in_namespace(&self) -> bool {
        self.scope & NAMESPACE != 0
    }

    #[inline(always)]
    pub fn is_in_pod(&self) -> bool {
        self.scope != EVERYONE && !self.is_in_namespace()
    }

    /// Port 0 of `0.0.0.0` or `::`, whichever is of this key's family, in a network namespace.
    #[inline(always)]
    pub fn loopback_beside(&self, netns: u64) -> Self {
        let is_v4 = self.ip[0] == 0 && u64::from_le(self.ip[1]) as u32 == MAPPED.to_le();
        let low = if is_v4 { u64::from(MAPPED.to_le()).to_le() } else { 0 };
        Self { scope: netns, ip: [0, low], port: 0 }
    }

    /// The `bpf_sock_tuple` that finds a listener on this address, and its length. Its source is 0.
    #[inline(always)]
    pub fn listener_tuple(&self) -> ([u64; 5], u32) {
        let ports = (u64::from(self.port().swap_bytes()) << 16).to_le();
        let low = u64::from_le(self.ip[1]);
        if self.ip[0] == 0 && low as u32 == MAPPED.to_le() {
            ([(low >> 32 << 32).to_le(), ports, 0, 0, 0], 12)
        } else {
            ([0, 0, self.ip[0], self.ip[1], ports], 36)
        }
    }

    #[inline(always)]
    pub fn is_loopback(&self) -> bool {
        let low = u64::from_be(self.ip[1]);
        self.ip[0] == 0 && (low >> 24 == 0xff_ff7f || low == 1)
    }

    #[inline(always)]
    pub fn port(&self) -> u16 {
        self.port as u16
    }

    pub fn address(&self) -> SocketAddr {
        let ip = Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(self.ip));
        SocketAddr::new(ip.to_canonical(), self.port())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(address: &str) -> Key {
        Key::new(EVERYONE, address.parse().unwrap())
    }

    #[test]
    fn every_spelling_of_an_address_has_one_key() {
        let wire = Key::from_wire4(u32::from_ne_bytes([192, 0, 2, 7]), 443_u16.to_be());
        assert_eq!(key("192.0.2.7:443"), wire);
        assert_eq!(key("[::ffff:192.0.2.7]:443"), wire);
        assert_eq!(wire.address(), "192.0.2.7:443".parse().unwrap());
        assert_eq!(key("0.0.0.0:80"), key("127.0.0.1:80"));
        assert_eq!(key("[::]:80"), key("[::1]:80"));
    }

    #[test]
    fn loopback_is_known_in_both_families() {
        assert!(key("127.9.9.9:1").is_loopback() && key("[::1]:1").is_loopback());
        assert!(!key("128.0.0.1:1").is_loopback() && !key("[2001:db8::1]:1").is_loopback());
    }
}
