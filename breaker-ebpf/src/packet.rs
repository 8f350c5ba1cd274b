//! Reads a TCP SYN from an Ethernet frame, and rewrites the frame into its reset.
//!
//! Headers are copied out and back, since without `CAP_PERFMON` the verifier allows no
//! variable offset on a packet pointer. Fields stay in network byte order: the Internet checksum
//! comes out the same in either.

use core::{mem::size_of, ptr};

use aya_ebpf::{
    helpers::generated::{
        bpf_xdp_adjust_tail, bpf_xdp_get_buff_len, bpf_xdp_load_bytes, bpf_xdp_store_bytes,
    },
    programs::XdpContext,
};
use breaker_common::Key;

use crate::maps;

const ETHER_IPV4: u16 = 0x0800;
const ETHER_IPV6: u16 = 0x86dd;
const ETHER_VLAN: u16 = 0x8100;
const ETHER_QINQ: u16 = 0x88a8;
const MAX_VLAN_TAGS: usize = 2;

const IPV4_FRAGMENT: u16 = 0x3fff;
const IPV4_DONT_FRAGMENT: u16 = 0x4000;
const IPV6_HOP_OPTIONS: u8 = 0;
const IPV6_DESTINATION_OPTIONS: u8 = 60;
const MAX_IPV6_OPTION_HEADERS: usize = 3;
const HOP_LIMIT: u8 = 64;

const TCP: u8 = 6;
const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

/// The destination's MAC address and the source's, as little-endian words. Without CAP_PERFMON, Linux
/// 6.1 rejects moving them byte by byte: "attempt to corrupt spilled pointer on stack".
type Macs = [u32; 3];

#[repr(C)]
#[derive(Default)]
struct Ipv4 {
    version_length: u8,
    service: u8,
    total_length: u16,
    id: u16,
    fragment: u16,
    hop_limit: u8,
    protocol: u8,
    checksum: u16,
    source: u32,
    destination: u32,
}

#[repr(C)]
#[derive(Default)]
struct Ipv6 {
    version_flow: u32,
    payload_length: u16,
    next_header: u8,
    hop_limit: u8,
    source: [u32; 4],
    destination: [u32; 4],
}

#[repr(C)]
#[derive(Default)]
struct Tcp {
    source: u16,
    destination: u16,
    sequence: u32,
    acknowledged: u32,
    length: u8,
    flags: u8,
    window: u16,
    checksum: u16,
    urgent: u16,
}

/// A frame from its EtherType to its TCP flags, if it has neither a VLAN tag nor IPv4 options.
#[repr(C)]
#[derive(Default)]
struct Usual {
    ether_type: u16,
    version_length: u8,
    up_to_destination: [u8; 15],
    destination: [u8; 4],
    source_port: u16,
    destination_port: u16,
    up_to_flags: [u8; 9],
    flags: u8,
}

/// The verifier wants a helper's buffer cleared in whole words.
#[repr(C, align(8))]
#[derive(Default)]
struct Aligned(Usual);

/// What the start of a frame says, before any header is checked.
pub enum Glance {
    NoSyn,
    /// If it is a SYN at all, it is one to this address.
    SynTo(Key),
    Unusual,
}

impl Glance {
    /// A helper's copy costs more than all the rest of a packet that passes. So with `perfmon` this
    /// reads the frame in place, which older kernels allow nobody else.
    #[inline(always)]
    pub fn at(ctx: &XdpContext, perfmon: bool) -> Self {
        let start = ctx.data() + size_of::<Macs>();
        if !perfmon {
            load::<Aligned>(ctx, size_of::<Macs>() as u32)
                .map_or(Self::Unusual, |it| Self::of(&it.0))
        } else if start + size_of::<Usual>() <= ctx.data_end() {
            // SAFETY: it lies within the frame, whose start is aligned, and any bytes are valid.
            Self::of(unsafe { &*(start as *const Usual) })
        } else {
            Self::Unusual
        }
    }

    #[inline(always)]
    fn of(frame: &Usual) -> Self {
        if frame.ether_type != ETHER_IPV4.to_be() || frame.version_length != 0x45 {
            Self::Unusual
        } else if frame.flags & (SYN | ACK) != SYN {
            Self::NoSyn
        } else {
            let ip = u32::from_ne_bytes(frame.destination);
            Self::SynTo(Key::from_wire4(ip, frame.destination_port))
        }
    }
}

/// A whole, unfragmented SYN.
#[derive(Default)]
pub struct Syn {
    ip_offset: u32,
    is_ipv6: bool,
    /// An IPv4 address is the first word.
    source: [u32; 4],
    destination: [u32; 4],
    tcp: Tcp,
    /// Bytes of Fast Open data.
    payload: u32,
}

/// Where the TCP segment lies in the frame.
struct Segment {
    start: u32,
    end: u32,
}

impl Syn {
    #[inline(always)]
    pub fn parse(ctx: &XdpContext) -> Option<Self> {
        let mut offset = size_of::<Macs>() as u32;
        let mut ether_type = u16::from_be(load(ctx, offset)?);
        for _ in 0..MAX_VLAN_TAGS {
            if ether_type == ETHER_VLAN || ether_type == ETHER_QINQ {
                offset += 4;
                ether_type = u16::from_be(load(ctx, offset)?);
            }
        }
        let mut syn = Self { ip_offset: offset + 2, ..Self::default() };
        let segment = match ether_type {
            ETHER_IPV4 => syn.parse_ipv4(ctx)?,
            ETHER_IPV6 => syn.parse_ipv6(ctx)?,
            _ => return None,
        };
        syn.tcp = load(ctx, segment.start)?;
        let header = u32::from(syn.tcp.length >> 4) * 4;
        if syn.tcp.flags & (SYN | ACK | RST | FIN) != SYN
            || header < size_of::<Tcp>() as u32
            || segment.end > frame_length(ctx)
        {
            return None;
        }
        syn.payload = segment.end.checked_sub(segment.start + header)?;
        Some(syn)
    }

    #[inline(always)]
    fn parse_ipv4(&mut self, ctx: &XdpContext) -> Option<Segment> {
        let ip: Ipv4 = load(ctx, self.ip_offset)?;
        let header = u32::from(ip.version_length & 0x0f) * 4;
        if ip.protocol != TCP
            || ip.version_length >> 4 != 4
            || header < size_of::<Ipv4>() as u32
            || u16::from_be(ip.fragment) & IPV4_FRAGMENT != 0
        {
            return None;
        }
        (self.source[0], self.destination[0]) = (ip.source, ip.destination);
        let end = self.ip_offset + u32::from(u16::from_be(ip.total_length));
        Some(Segment { start: self.ip_offset + header, end })
    }

    /// Only option headers are skipped. After a fragment header the segment is not whole, and after
    /// a routing header the destination is not the final one.
    #[inline(always)]
    fn parse_ipv6(&mut self, ctx: &XdpContext) -> Option<Segment> {
        let ip: Ipv6 = load(ctx, self.ip_offset)?;
        let mut start = self.ip_offset + size_of::<Ipv6>() as u32;
        let end = start + u32::from(u16::from_be(ip.payload_length));
        let mut next = ip.next_header;
        for _ in 0..MAX_IPV6_OPTION_HEADERS {
            if next == IPV6_HOP_OPTIONS || next == IPV6_DESTINATION_OPTIONS {
                let [following, length]: [u8; 2] = load(ctx, start)?;
                next = following;
                start += (u32::from(length) + 1) * 8;
            }
        }
        (self.is_ipv6, self.source, self.destination) = (true, ip.source, ip.destination);
        (next == TCP && u32::from_be(ip.version_flow) >> 28 == 6).then_some(Segment { start, end })
    }

    #[inline(always)]
    pub fn destination(&self) -> Key {
        if self.is_ipv6 {
            Key::from_wire6(self.destination, self.tcp.destination)
        } else {
            Key::from_wire4(self.destination[0], self.tcp.destination)
        }
    }

    /// The sender's address, with port 0.
    #[inline(always)]
    pub fn source(&self) -> Key {
        if self.is_ipv6 {
            Key::from_wire6(self.source, 0)
        } else {
            Key::from_wire4(self.source[0], 0)
        }
    }

    /// The `bpf_sock_tuple` of an answer to this SYN, and its length in bytes.
    #[inline(always)]
    pub fn reply_tuple(&self) -> ([u32; 9], u32) {
        let ([a, b], [c, d]) = (self.tcp.destination.to_ne_bytes(), self.tcp.source.to_ne_bytes());
        let ports = u32::from_ne_bytes([a, b, c, d]);
        let (from, to) = (&self.destination, &self.source);
        if self.is_ipv6 {
            ([from[0], from[1], from[2], from[3], to[0], to[1], to[2], to[3], ports], 36)
        } else {
            ([from[0], to[0], ports, 0, 0, 0, 0, 0, 0], 12)
        }
    }

    /// Makes the frame the reset of RFC 9293, section 3.10.7.1, keeping its VLAN tags. Whatever
    /// can fail is tried before the first byte changes, so `None` leaves the frame as it was.
    #[inline(always)]
    pub fn turn_into_reset(&self, ctx: &XdpContext) -> Option<()> {
        let [first, middle, last]: Macs = load(ctx, 0)?;
        if (first | middle >> 16) & 1 != 0 {
            // Multicast or broadcast.
            return None;
        }
        let ip_length = if self.is_ipv6 { size_of::<Ipv6>() } else { size_of::<Ipv4>() };
        let tcp_offset = self.ip_offset + ip_length as u32;
        let excess = frame_length(ctx).wrapping_sub(tcp_offset + size_of::<Tcp>() as u32);
        // SAFETY: the helper takes this program's context.
        if unsafe { bpf_xdp_adjust_tail(ctx.ctx, (excess as i32).wrapping_neg()) } != 0 {
            return None;
        }
        store(
            ctx,
            0,
            [middle >> 16 | last << 16, last >> 16 | first << 16, first >> 16 | middle << 16],
        );
        if self.is_ipv6 {
            store(ctx, self.ip_offset, self.reply_ipv6());
        } else {
            store(ctx, self.ip_offset, self.reply_ipv4());
        }
        store(ctx, tcp_offset, self.reply_tcp());
        Some(())
    }

    #[inline(always)]
    fn reply_ipv4(&self) -> Ipv4 {
        let mut ip = Ipv4 {
            version_length: 0x45,
            total_length: ((size_of::<Ipv4>() + size_of::<Tcp>()) as u16).to_be(),
            fragment: IPV4_DONT_FRAGMENT.to_be(),
            hop_limit: HOP_LIMIT,
            protocol: TCP,
            source: self.destination[0],
            destination: self.source[0],
            ..Ipv4::default()
        };
        ip.checksum = checksum(sum(&ip));
        ip
    }

    #[inline(always)]
    fn reply_ipv6(&self) -> Ipv6 {
        Ipv6 {
            version_flow: (6_u32 << 28).to_be(),
            payload_length: (size_of::<Tcp>() as u16).to_be(),
            next_header: TCP,
            hop_limit: HOP_LIMIT,
            source: self.destination,
            destination: self.source,
        }
    }

    #[inline(always)]
    fn reply_tcp(&self) -> Tcp {
        let mut tcp = Tcp {
            source: self.tcp.destination,
            destination: self.tcp.source,
            acknowledged: u32::from_be(self.tcp.sequence).wrapping_add(1 + self.payload).to_be(),
            length: 5 << 4,
            flags: RST | ACK,
            ..Tcp::default()
        };
        let protocol_and_length = (u32::from(TCP) + size_of::<Tcp>() as u32).to_be();
        let pseudo_header =
            sum(&self.source) + sum(&self.destination) + u64::from(protocol_and_length);
        tcp.checksum = checksum(pseudo_header + sum(&tcp));
        tcp
    }
}

/// Adds up the 32-bit words of a header.
#[inline(always)]
fn sum<T>(header: &T) -> u64 {
    let words = ptr::from_ref(header).cast::<u32>();
    // SAFETY: every header here is made of whole, aligned words with no padding.
    (0..size_of::<T>() / 4).map(|index| u64::from(unsafe { *words.add(index) })).sum()
}

#[inline(always)]
fn checksum(mut sum: u64) -> u16 {
    for _ in 0..4 {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}

#[inline(always)]
fn frame_length(ctx: &XdpContext) -> u32 {
    // SAFETY: the helper takes this program's context.
    unsafe { bpf_xdp_get_buff_len(ctx.ctx) as u32 }
}

#[inline(always)]
fn load<T: Default>(ctx: &XdpContext, offset: u32) -> Option<T> {
    let mut value = T::default();
    let buffer = ptr::from_mut(&mut value).cast();
    // SAFETY: `buffer` has that size, and any bytes are a valid header. The helper checks bounds.
    (unsafe { bpf_xdp_load_bytes(ctx.ctx, offset, buffer, size_of::<T>() as u32) } == 0)
        .then_some(value)
}

#[inline(always)]
fn store<T>(ctx: &XdpContext, offset: u32, value: T) {
    let Some(buffer) = maps::scratch(value) else { return };
    // SAFETY: `buffer` has that size. The helper checks bounds.
    unsafe { bpf_xdp_store_bytes(ctx.ctx, offset, buffer.cast(), size_of::<T>() as u32) };
}
