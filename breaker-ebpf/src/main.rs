//! The hooks. They look up what the agent decided and report what they see, and know no threshold
//! or name. Wherever a look-up or a helper fails, the connection goes by.
//!
//! They must verify with only `CAP_BPF` and `CAP_NET_ADMIN`. That rules out reading kernel
//! structures, except in the full form of a hook, and variable offsets into a packet.
#![no_std]
#![no_main]
// This target has a compare-and-swap instruction, but `Atomic*` does not offer it.
#![feature(core_intrinsics)]
#![allow(internal_features)]

mod attempts;
mod callers;
mod connect;
mod connections;
mod destination;
mod form;
mod listeners;
mod maps;
mod observe;
mod options;
mod packet;
mod rewrite;
mod stalls;
mod traffic;
mod verdict;
mod xdp;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects an endless loop, so a program that could panic does not load.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
