//! The connect hooks: steer, refuse, admit the one trial, or let by and watch.

use core::ptr;

use aya_ebpf::{
    helpers::generated::{
        bpf_get_current_ancestor_cgroup_id, bpf_get_netns_cookie, bpf_set_retval,
    },
    macros::cgroup_sock_addr,
    programs::SockAddrContext,
};
use aya_log_ebpf::debug;
use breaker_common::{Attempt, Control, EVERYONE, Event, Key, NAMESPACE, Rule};

use crate::{
    attempts::{self, Socket},
    callers::{self, Action},
    connections,
    destination::Family,
    form::{Form, in_every_form},
    listeners, maps, rewrite,
    verdict::{CLOSED, Decider, Rules, is_enforced, is_real},
};

const IPPROTO_TCP: u32 = 6;
const ECONNREFUSED: i32 = 111;
const ALLOW: i32 = 1;
const DENY: i32 = 0;
/// How deep the pods' root may lie. On a plain node it is at depth 1, and under kind at 4.
const MAX_CGROUP_DEPTH: i32 = 12;

struct Refuse;

in_every_form!(
    #[cgroup_sock_addr(connect4)] [connect4, connect4_plain, connect4_legacy, connect4_legacy_plain]
    |ctx: SockAddrContext, form| -> i32 {
        let refusal = decide(&ctx, Family::V4, form);
        answer(refusal, form)
    }
);
in_every_form!(
    #[cgroup_sock_addr(connect6)] [connect6, connect6_plain, connect6_legacy, connect6_legacy_plain]
    |ctx: SockAddrContext, form| -> i32 {
        let refusal = decide(&ctx, Family::V6, form);
        answer(refusal, form)
    }
);

/// The legacy form never denies: it has rewritten the destination instead.
#[inline(always)]
fn answer(refusal: Option<Refuse>, form: Form) -> i32 {
    let denies = refusal.is_some() && !form.legacy;
    // Should the errno not be set, a denial would read EPERM, so the connection goes by.
    // SAFETY: the helper takes a plain number, which must be a literal from Linux 7.2.
    if denies && unsafe { bpf_set_retval(-ECONNREFUSED) } == 0 { DENY } else { ALLOW }
}

#[inline(always)]
fn decide(ctx: &SockAddrContext, family: Family, form: Form) -> Option<Refuse> {
    // SAFETY: the kernel's context is valid for this run, and `sk` is its union's only member.
    let (protocol, socket) =
        unsafe { ((*ctx.sock_addr).protocol, (*ctx.sock_addr).__bindgen_anon_1.sk) };
    if protocol != IPPROTO_TCP {
        return None;
    }
    let (control, vitals) = (maps::control()?, maps::vitals()?);
    // Written only once, so that the CPUs do not fight over the cache line.
    if vitals.saw_connect == 0 {
        vitals.saw_connect = 1;
    }
    let mut everyone = family.read(ctx);
    if form.perfmon && control.notes_programs != 0 && !attempts::is_agents(socket) {
        maps::note_program(&everyone);
    }
    let mut shared = maps::rule(&everyone).unwrap_or(&CLOSED);
    if !is_real(shared) && control.discover == 0 {
        return None;
    }
    // SAFETY: the helper takes this program's context.
    let netns = unsafe { bpf_get_netns_cookie(ctx.sock_addr.cast()) };
    if form.legacy && control.netns == 0 {
        // This is the self-check, which is the only way for the agent to learn its own cookie.
        vitals.netns = netns;
    } else if everyone.is_loopback() && netns != control.netns {
        return None;
    }
    let now = maps::now();
    if now >= control.lease_until || attempts::is_agents(socket) {
        return None;
    }

    let mut key = everyone.in_scope(caller_scope(control, netns)?);
    // An IPv6 socket that is bound has a placeholder in `src_ip4`, so this covers both families.
    // SAFETY: the verifier checks that `socket` is one.
    let bound = unsafe { (*socket).src_ip4 | (*socket).bound_dev_if | (*socket).mark } != 0;
    let mut attempt = Attempt { key, started: now, flags: Attempt::LIVE, ..Attempt::default() };
    callers::identify(&mut attempt.process, form);
    if is_real(shared)
        && !bound
        && let Some(rule) = Rules::of(&key, shared).steering(&key, control, now)
        && let Some(target) = target_of(rule, &key)
        && (netns == control.netns || !target.is_loopback())
        && let Some(connection) = connections::of(socket, true)
    {
        maps::increment(&mut maps::counters(&everyone)?.steered);
        if callers::note(&key, &attempt.process, Action::Steered, now) {
            callers::tell(&attempt, Event::STEERED, now);
        }
        connection.asked = everyone;
        // From here on it is a connect to the other address, and counts against that.
        (everyone, key) = (target, target.in_scope(key.scope));
        connection.key = key;
        family.write(ctx, &everyone);
        // A backend has just answered this very pod, which beats any rule about its address.
        shared = if rule.targets == 0 { maps::rule(&everyone).unwrap_or(&CLOSED) } else { &CLOSED };
    }
    let known = is_real(shared);
    attempt.key = key;
    // The listener that fails has to be seen too, or it would pass for a new one later.
    let watches_listeners = !known || shared.new_listeners_after != 0;
    let listening_since = if watches_listeners { listeners::first_seen(ctx, &key, now) } else { 0 };
    if known {
        let rules = Rules::of(&key, shared);
        attempt.shared_generation = shared.generation.into();
        attempt.own_generation = rules.own.generation.into();
        attempt.flags |= Attempt::KNOWN;
        if shared.is_tripped(now) {
            attempt.flags |= Attempt::REPORT;
        }
        match rules.decider(&key, bound, control, now) {
            None => {}
            Some(decider) if admits_trial(&key, &decider, listening_since, now, form)? => {
                let own = decider.scope != EVERYONE;
                attempt.flags |=
                    Attempt::REPORT | if own { Attempt::OWN_TRIAL } else { Attempt::SHARED_TRIAL };
                if form.perfmon {
                    debug!(ctx, "admitted a trial to port {}", key.port());
                }
            }
            Some(decider) if decider.rule.has(Rule::EXEMPT) => return None,
            Some(decider) if is_enforced(decider.rule, &key, control) => {
                // A bound socket may have no way to loopback.
                if form.legacy && (bound || !rewrite::is_safe(&key, netns, control, now)) {
                    return None;
                }
                maps::increment(&mut maps::counters(&everyone)?.refused);
                if callers::note(&key, &attempt.process, Action::Refused, now) {
                    callers::tell(&attempt, Event::REFUSED, now);
                }
                if form.perfmon {
                    debug!(ctx, "refused a connection to port {}", key.port());
                }
                if form.legacy {
                    let socket = Socket::of(ctx.sock_addr, socket, form);
                    rewrite::refuse(ctx, family, &socket, &mut attempt, netns)?;
                }
                return Some(Refuse);
            }
            Some(_) => {
                maps::increment(&mut maps::counters(&everyone)?.would_refuse);
                attempt.flags |= Attempt::OBSERVE_ONLY;
            }
        }
    }
    if !bound || attempt.has(Attempt::OBSERVE_ONLY) {
        Socket::of(ctx.sock_addr, socket, form).begin(&attempt);
    }
    None
}

#[inline(always)]
fn target_of(rule: &Rule, key: &Key) -> Option<Key> {
    if rule.targets == 0 { Some(rule.steer_to) } else { maps::next_target(key, rule.targets) }
}

/// Every connect to a new listener is a trial. Otherwise this takes the trial slot if it is free,
/// and of the CPUs that race for it the swap picks one.
#[inline(always)]
fn admits_trial(
    key: &Key,
    decider: &Decider,
    listening_since: u64,
    now: u64,
    form: Form,
) -> Option<bool> {
    let after = decider.rule.new_listeners_after;
    if after != 0 && listening_since > after && now >= decider.rule.held_until {
        return Some(true);
    }
    if decider.rule.is_open(now) {
        return Some(false);
    }
    let slot = &mut maps::counters(&key.in_scope(decider.scope))?.trial_since;
    // SAFETY: a reference is valid and aligned.
    let since = unsafe { ptr::read_volatile(slot) };
    // A claim from before this HalfOpen began is stale. The agent frees the slot that way too, by
    // moving `open_until` past the trial's start, so it never has to write here.
    let free = since < decider.rule.open_until || now > since + decider.rule.trial_ttl;
    Some(free && maps::swap(slot, since, now, form))
}

/// The scope of the current process, or `None` if it is in a pod that is not enrolled.
#[inline(always)]
fn caller_scope(control: &Control, netns: u64) -> Option<u64> {
    if control.pods_root == 0 {
        let is_separate = control.netns != 0 && netns != control.netns;
        return Some(if is_separate { netns | NAMESPACE } else { EVERYONE });
    }
    // SAFETY: the helper takes a plain number.
    let ancestor = |depth: i32| unsafe { bpf_get_current_ancestor_cgroup_id(depth) };
    // Depths count from the host's root, which an agent in a cgroup namespace cannot see.
    let root = (0..MAX_CGROUP_DEPTH).find(|&depth| ancestor(depth) == control.pods_root)?;
    // Guaranteed pods lie right under the root, and the other classes one level deeper.
    let (guaranteed, other) = (ancestor(root + 1), ancestor(root + 2));
    if maps::is_enrolled(other) {
        Some(other)
    } else {
        maps::is_enrolled(guaranteed).then_some(guaranteed)
    }
}
