//! The connect hooks: refuse, admit the one trial, or let by and watch.

use core::ptr;

use aya_ebpf::{
    helpers::generated::{
        bpf_get_current_ancestor_cgroup_id, bpf_get_netns_cookie, bpf_set_retval,
    },
    macros::cgroup_sock_addr,
    programs::SockAddrContext,
};
use aya_log_ebpf::debug;
use breaker_common::{Attempt, Control, EVERYONE, Event, Key, Rule};

use crate::{
    attempts::{self, Socket},
    maps::{self, Form},
    verdict::{CLOSED, Decider, Rules, is_enforced},
};

const IPPROTO_TCP: u32 = 6;
const ECONNREFUSED: i32 = 111;
const ALLOW: i32 = 1;
const DENY: i32 = 0;
/// How deep the pods' root may lie. On a plain node it is at depth 1, and under kind at 4.
const MAX_CGROUP_DEPTH: i32 = 12;

struct Refuse;

#[cgroup_sock_addr(connect4)]
pub fn connect4(ctx: SockAddrContext) -> i32 {
    answer(decide(&ctx, requested4(&ctx), Form::Full))
}

#[cgroup_sock_addr(connect6)]
pub fn connect6(ctx: SockAddrContext) -> i32 {
    answer(decide(&ctx, requested6(&ctx), Form::Full))
}

#[cgroup_sock_addr(connect4)]
pub fn connect4_plain(ctx: SockAddrContext) -> i32 {
    answer(decide(&ctx, requested4(&ctx), Form::Plain))
}

#[cgroup_sock_addr(connect6)]
pub fn connect6_plain(ctx: SockAddrContext) -> i32 {
    answer(decide(&ctx, requested6(&ctx), Form::Plain))
}

#[inline(always)]
fn requested4(ctx: &SockAddrContext) -> Key {
    // SAFETY: the kernel's context is valid for this run.
    let request = unsafe { &*ctx.sock_addr };
    Key::from_wire4(request.user_ip4, request.user_port as u16)
}

#[inline(always)]
fn requested6(ctx: &SockAddrContext) -> Key {
    // SAFETY: the kernel's context is valid for this run.
    let request = unsafe { &*ctx.sock_addr };
    // A copy of the whole array gets "dereference of modified ctx ptr" from the verifier.
    // SAFETY: a reference is valid and aligned.
    let word = |index: usize| unsafe { ptr::read_volatile(&request.user_ip6[index]) };
    Key::from_wire6([word(0), word(1), word(2), word(3)], request.user_port as u16)
}

#[inline(always)]
fn answer(refusal: Option<Refuse>) -> i32 {
    // Should the errno not be set, a denial would read EPERM, so the connection goes by.
    // SAFETY: the helper takes a plain number, which must be a literal from Linux 7.2.
    if refusal.is_some() && unsafe { bpf_set_retval(-ECONNREFUSED) } == 0 { DENY } else { ALLOW }
}

#[inline(always)]
fn decide(ctx: &SockAddrContext, everyone: Key, form: Form) -> Option<Refuse> {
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
    let (shared, known) = match maps::rule(&everyone) {
        Some(rule) => (rule, true),
        None if control.discover != 0 => (&CLOSED, false),
        None => return None,
    };
    // SAFETY: the helper takes this program's context.
    let netns = || unsafe { bpf_get_netns_cookie(ctx.sock_addr.cast()) };
    if everyone.is_loopback() && netns() != control.netns {
        return None;
    }
    let now = maps::now();
    if now >= control.lease_until || attempts::is_marked(socket, Attempt::OWN) {
        return None;
    }

    let key = everyone.in_scope(caller_scope(control)?);
    let mut attempt = Attempt { key, started: now, flags: Attempt::LIVE, ..Attempt::default() };
    if known {
        let rules = Rules::of(&key, shared);
        attempt.shared_generation = shared.generation.into();
        attempt.pod_generation = rules.pod.generation.into();
        attempt.flags |= Attempt::KNOWN;
        if shared.is_tripped(now) {
            attempt.flags |= Attempt::REPORT;
        }
        match rules.decider(&key, control, now) {
            None => {}
            Some(decider) if !decider.rule.is_open(now) && claim_trial(&key, &decider, now)? => {
                let own = decider.scope != EVERYONE;
                attempt.flags |=
                    Attempt::REPORT | if own { Attempt::POD_TRIAL } else { Attempt::SHARED_TRIAL };
                if form == Form::Full {
                    debug!(ctx, "admitted a trial to port {}", key.port());
                }
            }
            Some(decider) if decider.rule.has(Rule::EXEMPT) => return None,
            Some(decider) if is_enforced(decider.rule, control) => {
                maps::increment(&mut maps::counters(&everyone)?.refused);
                if maps::note_caller(&key, form, now) && key.scope != EVERYONE {
                    maps::report(&attempt, Event::REFUSED, now);
                }
                if form == Form::Full {
                    debug!(ctx, "refused a connection to port {}", key.port());
                }
                return Some(Refuse);
            }
            Some(_) => {
                maps::increment(&mut maps::counters(&everyone)?.would_refuse);
                attempt.flags |= Attempt::SHADOW;
            }
        }
    }
    Socket::of(ctx.sock_addr, socket).begin(&attempt);
    None
}

/// Takes the trial slot if it is free. Of the CPUs that race for it, the swap picks one.
#[inline(always)]
fn claim_trial(key: &Key, decider: &Decider, now: u64) -> Option<bool> {
    let slot = &mut maps::counters(&key.in_scope(decider.scope))?.trial_since;
    // SAFETY: a reference is valid and aligned.
    let since = unsafe { ptr::read_volatile(slot) };
    // A claim from before this HalfOpen began is stale. The agent frees the slot that way too, by
    // moving `open_until` past the trial's start, so it never has to write here.
    let free = since < decider.rule.open_until || now > since + decider.rule.trial_ttl;
    Some(free && maps::swap(slot, since, now))
}

/// The scope of the current process, or `None` if it is in a pod that is not enrolled.
#[inline(always)]
fn caller_scope(control: &Control) -> Option<u64> {
    if control.pods_root == 0 {
        return Some(EVERYONE);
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
