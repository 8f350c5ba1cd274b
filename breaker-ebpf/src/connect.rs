//! The connect hooks: steer, refuse, admit the one trial, or let by and watch.

use core::ptr;

use aya_ebpf::{
    bindings::bpf_sock,
    helpers::generated::{
        bpf_get_current_ancestor_cgroup_id, bpf_get_netns_cookie, bpf_set_retval,
    },
    macros::cgroup_sock_addr,
    programs::SockAddrContext,
};
use aya_log_ebpf::debug;
use breaker_common::{Attempt, Control, Counters, EVERYONE, Event, Key, NAMESPACE, Rule};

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

/// One `connect()` that the hooks are to watch.
struct Call<'a> {
    ctx: &'a SockAddrContext,
    socket: *mut bpf_sock,
    control: &'static Control,
    family: Family,
    form: Form,
    netns: u64,
    /// The socket has a source address, a device or a mark, and so may take a path of its own.
    is_bound: bool,
}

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

/// Says whether to refuse the connect. One that goes by may have been steered, and is watched.
#[inline(always)]
fn decide(ctx: &SockAddrContext, family: Family, form: Form) -> Option<Refuse> {
    let mut attempt = Attempt { flags: Attempt::LIVE, ..Attempt::default() };
    let (call, mut shared) = Call::begin(ctx, family, form, &mut attempt)?;
    call.steer(&mut shared, &mut attempt);
    // The listener that fails has to be seen too, or it would pass for a new one later.
    let watches_listeners = !is_real(shared) || shared.new_listeners_after != 0;
    let listening_since = if watches_listeners {
        listeners::first_seen(ctx, &attempt.key, attempt.started)
    } else {
        0
    };
    if is_real(shared) && !call.admits(shared, listening_since, &mut attempt)? {
        return call.refuse(&mut attempt);
    }
    if !call.is_bound || attempt.has(Attempt::OBSERVE_ONLY) {
        Socket::of(ctx.sock_addr, call.socket, form).begin(&attempt);
    }
    None
}

impl<'a> Call<'a> {
    /// Fills in who dials what and when, and returns the address's shared rule. `None` if the connect
    /// is none of the agent's business.
    #[inline(always)]
    fn begin(
        ctx: &'a SockAddrContext,
        family: Family,
        form: Form,
        attempt: &mut Attempt,
    ) -> Option<(Self, &'static Rule)> {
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
        let everyone = family.read(ctx);
        if form.perfmon && control.notes_programs != 0 && !attempts::is_agents(socket) {
            maps::note_program(&everyone);
        }
        let shared = maps::rule(&everyone).unwrap_or(&CLOSED);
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
        attempt.started = maps::now();
        if attempt.started >= control.lease_until || attempts::is_agents(socket) {
            return None;
        }
        attempt.key = everyone.in_scope(caller_scope(control, netns)?);
        callers::identify(&mut attempt.process, form);
        // An IPv6 socket that is bound has a placeholder in `src_ip4`, so this covers both families.
        // SAFETY: the verifier checks that `socket` is one.
        let is_bound = unsafe { (*socket).src_ip4 | (*socket).bound_dev_if | (*socket).mark } != 0;
        Some((Self { ctx, socket, control, family, form, netns, is_bound }, shared))
    }

    /// Sends the connect to another address if a rule says so, and makes `shared` that one's rule.
    /// From then on it is a connect to the other address, and counts against that. Returning the rule
    /// in an `Option` would meet the complaint that [`CLOSED`] describes.
    #[inline(always)]
    fn steer(&self, shared: &mut &'static Rule, attempt: &mut Attempt) -> Option<()> {
        if !is_real(shared) || self.is_bound {
            return None;
        }
        let (key, now) = (&attempt.key, attempt.started);
        let rule = Rules::of(key, shared).steering(key, self.control, now)?;
        let target =
            if rule.targets == 0 { rule.steer_to } else { maps::next_target(key, rule.targets)? };
        if self.netns != self.control.netns && target.is_loopback() {
            return None;
        }
        let connection = connections::of(self.socket, true)?;
        count(key, |counters| &mut counters.steered);
        if callers::note(key, &attempt.process, Action::Steered, now) {
            callers::tell(attempt, Event::STEERED, now);
        }
        connection.asked = key.in_scope(EVERYONE);
        attempt.key = target.in_scope(key.scope);
        connection.key = attempt.key;
        self.family.write(self.ctx, &target);
        // A backend has just answered this very pod, which beats any rule about its address.
        *shared = if rule.targets == 0 { maps::rule(&target).unwrap_or(&CLOSED) } else { &CLOSED };
        Some(())
    }

    /// Whether the connect may go to an address that has a rule. With `None` it is not even watched.
    #[inline(always)]
    fn admits(
        &self,
        shared: &'static Rule,
        listening_since: u64,
        attempt: &mut Attempt,
    ) -> Option<bool> {
        let (key, now) = (&attempt.key, attempt.started);
        let rules = Rules::of(key, shared);
        attempt.generation = rules.generation(key);
        attempt.flags |= Attempt::KNOWN;
        if shared.is_tripped(now) {
            attempt.flags |= Attempt::REPORT;
        }
        let Some(decider) = rules.decider(key, self.is_bound, self.control, now) else {
            return Some(true);
        };
        if admits_trial(key, &decider, listening_since, now, self.form)? {
            attempt.flags |= Attempt::REPORT | Attempt::TRIAL;
            if self.form.perfmon {
                debug!(self.ctx, "admitted a trial to port {}", key.port());
            }
        } else if decider.rule.has(Rule::EXEMPT) {
            return None;
        } else if is_enforced(decider.rule, key, self.control) {
            return Some(false);
        } else {
            maps::increment(&mut maps::counters(&key.in_scope(EVERYONE))?.would_refuse);
            attempt.flags |= Attempt::OBSERVE_ONLY;
        }
        Some(true)
    }

    /// Counts the refusal, and in the legacy form brings it about. `None` if that would not be safe.
    #[inline(always)]
    fn refuse(&self, attempt: &mut Attempt) -> Option<Refuse> {
        let (key, now, form) = (&attempt.key, attempt.started, self.form);
        // A bound socket may have no way to loopback.
        if form.legacy && (self.is_bound || !rewrite::is_safe(key, self.netns, self.control, now)) {
            return None;
        }
        count(key, |counters| &mut counters.refused);
        if callers::note(key, &attempt.process, Action::Refused, now) {
            callers::tell(attempt, Event::REFUSED, now);
        }
        if form.perfmon {
            debug!(self.ctx, "refused a connection to port {}", key.port());
        }
        if form.legacy {
            let socket = Socket::of(self.ctx.sock_addr, self.socket, form);
            rewrite::refuse(self.ctx, self.family, &socket, attempt, self.netns)?;
        }
        Some(Refuse)
    }
}

/// Counts a caller that was turned away: for the address as a whole, and in the caller's own scope,
/// which earns that scope the agent's dials.
#[inline(always)]
fn count(key: &Key, counter: impl Fn(&mut Counters) -> &mut u64) {
    if let Some(counters) = maps::counters(&key.in_scope(EVERYONE)) {
        maps::increment(counter(counters));
    }
    if key.scope != EVERYONE
        && let Some(counters) = maps::counters(key)
    {
        maps::increment(counter(counters));
    }
}

/// Every connect to a new listener is a trial, and so is every one once the evidence is stale.
/// Otherwise this takes the trial slot if it is free, and of the CPUs that race for it the swap picks one.
#[inline(always)]
fn admits_trial(
    key: &Key,
    decider: &Decider,
    listening_since: u64,
    now: u64,
    form: Form,
) -> Option<bool> {
    let after = decider.rule.new_listeners_after;
    let is_stale = decider.rule.stale_from != 0 && now >= decider.rule.stale_from;
    if (is_stale || (after != 0 && listening_since > after)) && now >= decider.rule.held_until {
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
