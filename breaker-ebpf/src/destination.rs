//! The address in a `connect()` or a `getpeername()`, and the hooks that hide steering from a client.

use core::ptr;

use aya_ebpf::{macros::cgroup_sock_addr, programs::SockAddrContext};
use breaker_common::{EVERYONE, Key};

use crate::connections;

/// The family of the socket, which each hook is made for.
#[derive(Clone, Copy)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    #[inline(always)]
    pub fn read(self, ctx: &SockAddrContext) -> Key {
        // SAFETY: the kernel's context is valid for this run.
        let request = unsafe { &*ctx.sock_addr };
        // A copy of the whole array gets "dereference of modified ctx ptr" from the verifier.
        // SAFETY: a reference is valid and aligned.
        let word = |index: usize| unsafe { ptr::read_volatile(&request.user_ip6[index]) };
        let port = request.user_port as u16;
        match self {
            Self::V4 => Key::from_wire4(request.user_ip4, port),
            Self::V6 => Key::from_wire6([word(0), word(1), word(2), word(3)], port),
        }
    }

    /// For an IPv4 socket, `key` has to be an IPv4 address.
    #[inline(always)]
    pub fn write(self, ctx: &SockAddrContext, key: &Key) {
        let ((ip, port), request) = (key.to_wire(), ctx.sock_addr);
        // SAFETY: the kernel's context is valid for this run, and takes writes of whole words.
        unsafe {
            ptr::write_volatile(&raw mut (*request).user_port, port.into());
            match self {
                Self::V4 => ptr::write_volatile(&raw mut (*request).user_ip4, ip[3]),
                Self::V6 => {
                    ptr::write_volatile(&raw mut (*request).user_ip6[0], ip[0]);
                    ptr::write_volatile(&raw mut (*request).user_ip6[1], ip[1]);
                    ptr::write_volatile(&raw mut (*request).user_ip6[2], ip[2]);
                    ptr::write_volatile(&raw mut (*request).user_ip6[3], ip[3]);
                }
            }
        }
    }
}

#[cgroup_sock_addr(getpeername4)]
pub fn peer4(ctx: SockAddrContext) -> i32 {
    show_what_was_asked(&ctx, Family::V4);
    1
}

#[cgroup_sock_addr(getpeername6)]
pub fn peer6(ctx: SockAddrContext) -> i32 {
    show_what_was_asked(&ctx, Family::V6);
    1
}

#[inline(always)]
fn show_what_was_asked(ctx: &SockAddrContext, family: Family) -> Option<()> {
    // SAFETY: the kernel's context is valid for this run, and `sk` is its union's only member.
    let connection = connections::of(unsafe { (*ctx.sock_addr).__bindgen_anon_1.sk }, false)?;
    // After a connect that failed, the socket may have been used for another address.
    if connection.asked.port() != 0 && family.read(ctx).is(&connection.key.in_scope(EVERYONE)) {
        family.write(ctx, &connection.asked);
    }
    None
}
