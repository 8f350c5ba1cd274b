//! The two hooks that see a guarded socket's packets. Each costs a little on every packet, so the
//! agent attaches them only while it has a use for them.

use core::ptr::{self, NonNull};

use aya_ebpf::{
    bindings::{BPF_ANY, bpf_sock},
    btf_maps::{LruHashMap, RingBuf},
    helpers::generated::{bpf_sk_fullsock, bpf_skb_load_bytes, bpf_tcp_sock},
    macros::{btf_map, cgroup_skb},
    programs::SkBuffContext,
};
use breaker_common::{DnsMessage, Key, MAX_PROTOCOLS};

use crate::{connections, maps};

const PASS: i32 = 1;
/// TCP takes this for local congestion, and tries again soon.
const DROP_AS_CONGESTED: i32 = 2;
const AF_INET: u32 = 2;
const TCP: u64 = 6;
const UDP: u64 = 17;
const UDP_HEADER: u32 = 8;
const DNS_PORT: u64 = 53;
/// Where the ports lie in the first word of a UDP header.
const SOURCE_PORT: u32 = 48;
const DESTINATION_PORT: u32 = 32;
/// A PostgreSQL client asks for TLS with this, and any server answers it at once.
const POSTGRES_SSL_REQUEST: u64 = 0x0000_0008_04d2_162f;

#[btf_map]
static DNS_MESSAGES: RingBuf<DnsMessage, { 128 * 1024 }> = RingBuf::new();
/// For each address, 1 if the last connection to it began with a ClientHello, and otherwise 0.
#[btf_map]
static SPEAKS_TLS: LruHashMap<Key, u64, MAX_PROTOCOLS> = LruHashMap::new();

#[cgroup_skb(ingress)]
pub fn ingress(ctx: SkBuffContext) -> i32 {
    copy_dns_message(&ctx, SOURCE_PORT);
    PASS
}

#[cgroup_skb(egress)]
pub fn egress(ctx: SkBuffContext) -> i32 {
    // A packet takes one of the two paths. Through both, without CAP_PERFMON, Linux 6.1 finds a stack
    // slot used twice: "attempt to corrupt spilled pointer on stack".
    let is_dns = copy_dns_message(&ctx, DESTINATION_PORT).is_some();
    if !is_dns && is_held(&ctx) == Some(true) { DROP_AS_CONGESTED } else { PASS }
}

/// Eight bytes of the packet, of which the first is the most significant.
#[inline(always)]
fn word(ctx: &SkBuffContext, offset: u32) -> Option<u64> {
    let mut word = 0_u64;
    // SAFETY: the helper takes this program's context and a buffer of eight bytes.
    let result = unsafe {
        bpf_skb_load_bytes(ctx.skb.skb.cast(), offset, ptr::from_mut(&mut word).cast(), 8)
    };
    (result == 0).then_some(u64::from_be(word))
}

/// Where the header of `protocol` begins. IPv6 extension headers are not followed.
#[inline(always)]
fn transport(ctx: &SkBuffContext, protocol: u64) -> Option<u32> {
    let first = word(ctx, 0)?;
    if first >> 60 == 4 {
        (word(ctx, 8)? >> 48 & 0xff == protocol).then_some((first >> 56 & 0xf) as u32 * 4)
    } else {
        (first >> 8 & 0xff == protocol).then_some(40)
    }
}

#[inline(always)]
fn socket(ctx: &SkBuffContext) -> Option<NonNull<bpf_sock>> {
    // SAFETY: the kernel's context is valid for this run, and `sk` is its union's only member.
    NonNull::new(unsafe { (*ctx.skb.skb).__bindgen_anon_2.sk })
}

#[inline(always)]
fn copy_dns_message(ctx: &SkBuffContext, servers_port: u32) -> Option<()> {
    let header = transport(ctx, UDP)?;
    word(ctx, header).filter(|ports| ports >> servers_port & 0xffff == DNS_PORT)?;
    let start = header + UDP_HEADER;
    let length = u64::from(ctx.len().checked_sub(start)?);
    if length > DnsMessage::CAPACITY as u64 || length < 12 {
        return None;
    }
    let Some(mut slot) = DNS_MESSAGES.reserve(0) else {
        maps::increment(&mut maps::vitals()?.lost_dns_answers);
        return None;
    };
    let answer = slot.as_mut_ptr();
    // This changes nothing, but older verifiers have to see both bounds on the value that the helper gets.
    let length = (maps::opaque(length - 1) & (DnsMessage::CAPACITY as u64 - 1)) + 1;
    // SAFETY: the slot is ours until it is submitted, and `length` fits into its message.
    let result = unsafe {
        (*answer).length = length;
        let message = (&raw mut (*answer).message).cast();
        bpf_skb_load_bytes(ctx.skb.skb.cast(), start, message, length as u32)
    };
    if result == 0 {
        slot.submit(0)
    } else {
        slot.discard(0)
    }
    Some(())
}

/// Whether `stalls.rs` has put this retransmission off. On the way, it notes a ClientHello.
#[inline(always)]
fn is_held(ctx: &SkBuffContext) -> Option<bool> {
    maps::traffic()?.packets += 1;
    // SAFETY: the verifier checks that each argument is a socket, and the results last for this run.
    let (socket, tcp) = unsafe {
        let socket = NonNull::new(bpf_sk_fullsock(socket(ctx)?.as_ptr()))?;
        (socket, bpf_tcp_sock(socket.as_ptr()).as_ref()?)
    };
    if tcp.icsk_retransmits != 0 {
        return Some(maps::now() < connections::of(socket.as_ptr(), false)?.held_until);
    }
    // Only a client's SYN is counted as a byte.
    if tcp.bytes_acked == 1 && tcp.data_segs_in == 0 && tcp.data_segs_out != 0 {
        // SAFETY: as above.
        note_protocol(ctx, unsafe { socket.as_ref() }, tcp.snd_una);
    }
    None
}

#[inline(always)]
fn note_protocol(ctx: &SkBuffContext, socket: &bpf_sock, first_sequence: u32) -> Option<()> {
    let header = transport(ctx, TCP)?;
    word(ctx, header).filter(|&word| word as u32 == first_sequence)?;
    let payload = header + (word(ctx, header + 12)? >> 60) as u32 * 4;
    // A record of the handshake (22), in version 3.x, that holds a ClientHello (1).
    let is_hello = word(ctx, payload).is_some_and(|start| {
        (start >> 48 == 0x1603 && start >> 16 & 0xff == 1) || start == POSTGRES_SSL_REQUEST
    });
    // SAFETY: a reference is valid and aligned.
    let read = |word: &u32| unsafe { ptr::read_volatile(word) };
    let (ip6, port) = (&socket.dst_ip6, socket.dst_port);
    let key = match socket.family {
        AF_INET => Key::from_wire4(read(&socket.dst_ip4), port),
        _ => Key::from_wire6([read(&ip6[0]), read(&ip6[1]), read(&ip6[2]), read(&ip6[3])], port),
    };
    match SPEAKS_TLS.get_ptr_mut(key) {
        // SAFETY: the memory stays valid. If the entry is evicted meanwhile, one note is wrong.
        Some(known) => unsafe { *known = is_hello.into() },
        None => _ = SPEAKS_TLS.insert(key, u64::from(is_hello), BPF_ANY.into()),
    }
    None
}
