//! What the hooks remember of a socket after its handshake.
//!
//! Making socket storage is dear, so a healthy connection has none unless its own addresses do not
//! tell its story: it was steered, or its caller is a pod or another network namespace. In the
//! legacy form every watched connection has it.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    bindings::BPF_SK_STORAGE_GET_F_CREATE, btf_maps::SkStorage,
    helpers::generated::bpf_sk_storage_get, macros::btf_map, programs::SockOpsContext,
};
use breaker_common::Key;

const AF_INET: u32 = 2;

#[repr(C)]
pub struct Connection {
    /// The address that was really dialled, in the caller's scope.
    pub key: Key,
    /// The address that the client asked for, if it was steered. Otherwise its port is 0.
    pub asked: Key,
    /// When the current stall's first retransmission was due, or 0.
    pub stalled_since: u64,
    /// The bytes that had been acknowledged then.
    pub acknowledged: u64,
    /// Its segments by then, as in [`breaker_common::Attempt::segments`].
    pub segments: u64,
    /// When its previous stall ended, or 0.
    pub recovered_at: u64,
    /// Until then, the egress hook drops what the socket sends.
    pub held_until: u64,
    pub flags: u64,
}

impl Connection {
    /// The agent has been told of the current stall.
    pub const REPORTED: u64 = 1;
    /// The socket's `TCP_USER_TIMEOUT` is ours.
    pub const OUR_TIMEOUT: u64 = 1 << 1;
    /// No other program had asked for the callback on each acknowledgement.
    pub const OWNS_RTT_FLAG: u64 = 1 << 2;
    /// It has had its last chance.
    pub const LAST_CHANCE: u64 = 1 << 3;
}

#[btf_map]
static CONNECTIONS: SkStorage<Connection> = SkStorage::new();

/// `socket` is whatever this program type calls its socket. New storage is all zeros.
#[inline(always)]
pub fn of<T>(socket: *mut T, create: bool) -> Option<&'static mut Connection> {
    let map = ptr::from_ref(&CONNECTIONS).cast_mut().cast::<c_void>();
    let flags = if create { BPF_SK_STORAGE_GET_F_CREATE.into() } else { 0 };
    // SAFETY: the verifier checks that `socket` is one. Its storage lives as long as it does.
    unsafe {
        bpf_sk_storage_get(map, socket.cast(), ptr::null_mut(), flags).cast::<Connection>().as_mut()
    }
}

/// The address that a socket is connected to, in everyone's scope.
#[inline(always)]
pub fn peer(ctx: &SockOpsContext) -> Key {
    // SAFETY: the kernel's context is valid for this run.
    let ops = unsafe { &*ctx.ops };
    // SAFETY: a reference is valid and aligned.
    let read = |word: &u32| unsafe { ptr::read_volatile(word) };
    // Here the port lies in the upper half of its word.
    let port = (u32::from_be(read(&ops.remote_port)) as u16).to_be();
    let ip6 = &ops.remote_ip6;
    match ops.family {
        AF_INET => Key::from_wire4(read(&ops.remote_ip4), port),
        _ => Key::from_wire6([read(&ip6[0]), read(&ip6[1]), read(&ip6[2]), read(&ip6[3])], port),
    }
}
