//! Answers a forwarded SYN with a reset, for clients that never pass this host's connect hook.

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, BPF_TCP_SYN_SENT, xdp_action},
    helpers::generated::{bpf_sk_release, bpf_skc_lookup_tcp},
    macros::xdp,
    programs::XdpContext,
};
use breaker_common::{Key, Rule};

use crate::{
    callers, maps,
    packet::{Glance, Syn},
    verdict::is_enforced,
};

#[xdp]
pub fn reset_syn(ctx: XdpContext) -> u32 {
    try_reset(&ctx, true).unwrap_or(xdp_action::XDP_PASS)
}

#[xdp]
pub fn reset_syn_plain(ctx: XdpContext) -> u32 {
    try_reset(&ctx, false).unwrap_or(xdp_action::XDP_PASS)
}

#[inline(always)]
fn tripped(key: &Key) -> Option<&'static Rule> {
    maps::rule(key).filter(|rule| rule.open_until | rule.held_until != 0)
}

#[inline(always)]
fn try_reset(ctx: &XdpContext, perfmon: bool) -> Option<u32> {
    match Glance::at(ctx, perfmon) {
        Glance::NoSyn => return None,
        Glance::SynTo(key) => _ = tripped(&key)?,
        Glance::Unusual => {}
    }
    let syn = Syn::parse(ctx)?;
    let key = syn.destination();
    let rule = tripped(&key)?;
    let (control, now) = (maps::control()?, maps::now());
    // HalfOpen passes everything: this hook sees no outcomes, so it cannot run a trial.
    if now >= control.lease_until
        || !rule.is_open(now)
        || rule.has(Rule::EXEMPT)
        || key.is_loopback()
        || is_sent_from_here(ctx, &syn)
    {
        return None;
    }
    let counters = maps::counters(&key)?;
    if !is_enforced(rule, &key, control) {
        maps::increment(&mut counters.xdp_would_reset);
        return None;
    }
    syn.turn_into_reset(ctx)?;
    maps::increment(&mut counters.xdp_reset);
    callers::note_reset(&key, &syn.source(), now);
    Some(xdp_action::XDP_TX)
}

/// Whether the SYN is from a socket in this network namespace, and came back in by a bridge or a
/// hairpin. Those are the agent's probes, or have already been judged by the connect hook.
#[inline(always)]
fn is_sent_from_here(ctx: &XdpContext, syn: &Syn) -> bool {
    let (tuple, length) = syn.reply_tuple();
    let Some(tuple) = maps::scratch(tuple) else { return true };
    // SAFETY: `tuple` holds `length` bytes, and a socket that is found is released again.
    unsafe {
        let netns = BPF_F_CURRENT_NETNS as u64;
        let socket = bpf_skc_lookup_tcp(ctx.ctx.cast(), tuple.cast(), length, netns, 0);
        if socket.is_null() {
            return false;
        }
        let dialling = (*socket).state == BPF_TCP_SYN_SENT;
        bpf_sk_release(socket.cast());
        dialling
    }
}
