//! Socket options, as a `sock_ops` program reads and sets them.

use core::ptr;

use aya_ebpf::{
    helpers::generated::{bpf_getsockopt, bpf_setsockopt},
    programs::SockOpsContext,
};

const SOL_TCP: i32 = 6;
const TCP_USER_TIMEOUT: i32 = 18;

/// `None` if this kernel does not let a hook read the option.
#[inline(always)]
pub fn user_timeout(ctx: &SockOpsContext) -> Option<u64> {
    // A whole word, for the same reason as in `Attempt`.
    let mut millis = 0_u64;
    let value = ptr::from_mut(&mut millis).cast();
    // SAFETY: the helper takes this program's context and a buffer of at least four bytes.
    let result = unsafe { bpf_getsockopt(ctx.ops.cast(), SOL_TCP, TCP_USER_TIMEOUT, value, 4) };
    (result == 0).then_some(millis)
}

#[inline(always)]
pub fn set_user_timeout(ctx: &SockOpsContext, mut millis: u64) {
    let value = ptr::from_mut(&mut millis).cast();
    // SAFETY: as in `user_timeout`.
    unsafe { bpf_setsockopt(ctx.ops.cast(), SOL_TCP, TCP_USER_TIMEOUT, value, 4) };
}
