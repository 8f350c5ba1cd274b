//! Socket options, as a `sock_ops` program reads and sets them.

use core::ptr;

use aya_ebpf::{
    helpers::generated::{bpf_getsockopt, bpf_setsockopt},
    programs::SockOpsContext,
};
use breaker_common::Timeouts;

const SOL_SOCKET: i32 = 1;
const SO_KEEPALIVE: i32 = 9;
const SOL_TCP: i32 = 6;
const TCP_KEEPIDLE: i32 = 4;
const TCP_KEEPINTVL: i32 = 5;
const TCP_KEEPCNT: i32 = 6;
const TCP_USER_TIMEOUT: i32 = 18;

/// `None` if this kernel does not let a hook read the option.
#[inline(always)]
fn get(ctx: &SockOpsContext, level: i32, name: i32) -> Option<u64> {
    // A whole word, for the same reason as in `Attempt`.
    let mut value = 0_u64;
    // SAFETY: the helper takes this program's context and a buffer of at least four bytes.
    let result =
        unsafe { bpf_getsockopt(ctx.ops.cast(), level, name, ptr::from_mut(&mut value).cast(), 4) };
    (result == 0).then_some(value)
}

#[inline(always)]
pub fn user_timeout(ctx: &SockOpsContext) -> Option<u64> {
    get(ctx, SOL_TCP, TCP_USER_TIMEOUT)
}

#[inline(always)]
pub fn timeouts(ctx: &SockOpsContext) -> Option<Timeouts> {
    Some(Timeouts {
        user_timeout_millis: user_timeout(ctx)?,
        keepalive: get(ctx, SOL_SOCKET, SO_KEEPALIVE)? != 0,
        idle_secs: get(ctx, SOL_TCP, TCP_KEEPIDLE)?,
        interval_secs: get(ctx, SOL_TCP, TCP_KEEPINTVL)?,
        probes: get(ctx, SOL_TCP, TCP_KEEPCNT)?,
    })
}

#[inline(always)]
pub fn set_user_timeout(ctx: &SockOpsContext, mut millis: u64) {
    let value = ptr::from_mut(&mut millis).cast();
    // SAFETY: as in `get`.
    unsafe { bpf_setsockopt(ctx.ops.cast(), SOL_TCP, TCP_USER_TIMEOUT, value, 4) };
}
