//! Refusing on a kernel whose connect hooks can fail only with `EPERM`.
//!
//! The connect is pointed at port 0 of this host, where nothing can listen, and the kernel's own
//! reset gives `ECONNREFUSED`. That needs a working loopback. Where it is down, has no `::1` or is
//! behind a firewall, the connect would hang, so there it goes by. The agent tries its own network
//! namespace. Of another, the first refusal that is not answered tells, and is ended at once.

use aya_ebpf::{
    bindings::BPF_ANY, btf_maps::LruHashMap, helpers::generated::bpf_get_current_cgroup_id,
    macros::btf_map, programs::SockAddrContext,
};
use breaker_common::{Attempt, Control, Key, MAX_LOOPBACKS, ROOT_CGROUP};

use crate::{attempts::Socket, destination::Family, maps};

/// A loopback that did not answer is tried again after ten minutes.
const DISTRUST: u64 = 600_000_000_000;

/// Until when a loopback is not relied on, by [`Key::loopback_beside`].
#[btf_map]
static DEAD_LOOPBACKS: LruHashMap<Key, u64, MAX_LOOPBACKS> = LruHashMap::new();

/// Whether a connect to `key` that is rewritten can be expected to fail at once, with no other effect.
#[inline(always)]
pub fn is_safe(key: &Key, netns: u64, control: &Control, now: u64) -> bool {
    // Kernel threads live there. Old kernels hand the hook an NFS client's own copy of its server's
    // address, which would stay rewritten.
    // SAFETY: the helper takes no arguments.
    if control.cgroup == ROOT_CGROUP && unsafe { bpf_get_current_cgroup_id() } == ROOT_CGROUP {
        return false;
    }
    // SAFETY: the memory stays valid. If the entry is evicted meanwhile, one time is wrong.
    unsafe { DEAD_LOOPBACKS.get(key.loopback_beside(netns)) }.is_none_or(|&until| now >= until)
}

/// Returns `None`, and changes nothing, if the handshake could not be watched.
#[inline(always)]
pub fn refuse(
    ctx: &SockAddrContext,
    family: Family,
    socket: &Socket,
    attempt: &mut Attempt,
    netns: u64,
) -> Option<()> {
    attempt.key = attempt.key.loopback_beside(netns);
    attempt.flags = Attempt::LIVE | Attempt::REWRITTEN;
    socket.begin(attempt)?;
    family.write(ctx, &attempt.key);
    Some(())
}

/// A rewritten handshake has met something other than a reset.
#[inline(always)]
pub fn on_unanswered(attempt: &Attempt) {
    _ = DEAD_LOOPBACKS.insert(attempt.key, maps::now() + DISTRUST, BPF_ANY.into());
}
