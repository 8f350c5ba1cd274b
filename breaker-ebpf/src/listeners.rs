//! Tells a server that has just started on this host from the one that failed.
//!
//! A job's tests may time out on a local port on purpose, and then start a healthy server there.
//! A hook on `listen()` would see only the servers inside the guarded cgroup. So each connect looks
//! its listener up, and the first one to find it writes the time into the listener's own storage.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, BPF_SK_STORAGE_GET_F_CREATE},
    btf_maps::SkStorage,
    helpers::generated::{bpf_sk_lookup_tcp, bpf_sk_release, bpf_sk_storage_get},
    macros::btf_map,
    programs::SockAddrContext,
};
use breaker_common::Key;

#[btf_map]
static FIRST_SEEN: SkStorage<u64> = SkStorage::new();

/// When the socket that listens on `key` was first dialled, or 0 if there is none on this host.
#[inline(always)]
pub fn first_seen(ctx: &SockAddrContext, key: &Key, mut now: u64) -> u64 {
    let (mut tuple, length) = key.listener_tuple();
    let map = ptr::from_ref(&FIRST_SEEN).cast_mut().cast::<c_void>();
    // SAFETY: `tuple` holds `length` bytes, the storage is read while its socket is held, and a
    // socket that is found is released again.
    unsafe {
        let (tuple, netns) = (ptr::from_mut(&mut tuple).cast(), BPF_F_CURRENT_NETNS as u64);
        let listener = bpf_sk_lookup_tcp(ctx.sock_addr.cast(), tuple, length, netns, 0);
        if listener.is_null() {
            return 0;
        }
        let (initial, create) = (ptr::from_mut(&mut now).cast(), BPF_SK_STORAGE_GET_F_CREATE);
        let stored = bpf_sk_storage_get(map, listener.cast(), initial, create.into());
        let first_seen = stored.cast::<u64>().as_ref().map_or(0, |at| *at);
        bpf_sk_release(listener.cast());
        first_seen
    }
}
