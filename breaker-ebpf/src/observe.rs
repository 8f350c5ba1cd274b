//! How a handshake ends.
//!
//! The change from SYN_SENT to CLOSE carries no reason, so the hooks look for a positive sign of
//! each. The first hook to see an ending reports it.
//!
//! | Ending | Sign |
//! |---|---|
//! | timeout | the retransmission timer says that it has expired |
//! | reset | a segment came in |
//! | ICMP error | the socket's error queue holds it |
//! | abandoned | none of these: the client closed, shut down or disconnected the socket |
//!
//! The plain form cannot read the error queue. Newer kernels drop the unanswered SYN
//! before they close a socket for an ICMP error, which a client's own ending never does, so that
//! serves as the sign. An ICMP error from this same host does not close a non-blocking socket at
//! all, and in the plain form it looks like the client's own doing.

use core::ptr::NonNull;

use aya_ebpf::{
    bindings::{
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB, BPF_SOCK_OPS_RTO_CB, BPF_SOCK_OPS_RTO_CB_FLAG,
        BPF_SOCK_OPS_RTT_CB, BPF_SOCK_OPS_RTT_CB_FLAG, BPF_SOCK_OPS_STATE_CB,
        BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TCP_CONNECT_CB, BPF_TCP_CLOSE, BPF_TCP_CLOSE_WAIT,
        BPF_TCP_ESTABLISHED, BPF_TCP_SYN_SENT,
    },
    helpers::{bpf_probe_read_kernel, generated::bpf_skc_to_tcp_sock},
    macros::{cgroup_sock, sock_ops},
    programs::{SockContext, SockOpsContext},
};
use breaker_common::{Attempt, EVERYONE, Event, Key};

use crate::{
    attempts::Socket,
    callers::{self, Action},
    connections,
    form::{Form, in_every_form},
    maps, options, rewrite, stalls,
    verdict::{Rules, is_enforced},
};

const ECONNRESET: u32 = 104;
/// A handshake that is quicker than this is not worth a second look at its address's rule.
const QUICK: u64 = 1_000_000;

in_every_form!(
    #[sock_ops] [handshake, handshake_plain, handshake_legacy, handshake_legacy_plain]
    |ctx: SockOpsContext, form| -> u32 {
        on_socket_event(&ctx, form);
        1
    }
);
in_every_form!(
    #[cgroup_sock(sock_release)] [release, release_plain, release_legacy, release_legacy_plain]
    |ctx: SockContext, form| -> i32 {
        on_release(&ctx, form);
        1
    }
);

#[inline(always)]
fn on_release(ctx: &SockContext, form: Form) -> Option<()> {
    let attempt = Socket::of(ctx.sock, ctx.sock, form).end()?;
    let kind = if !attempt.has(Attempt::SENT) {
        // There was no route, or a later hook refused it.
        Event::VOID
    } else if form.perfmon && has_queued_error(ctx.sock.cast()) == Some(true) {
        Event::ICMP_ERROR
    } else {
        Event::ABANDONED
    };
    fail(&attempt, kind, form);
    None
}

/// `socket` is the kernel's own `struct sock`. `None` if its layout is not known.
#[inline(always)]
fn has_queued_error(socket: *const u8) -> Option<bool> {
    Some(field(socket, maps::control()?.error_queue_offset)? != 0)
}

/// The word at `offset` of the kernel's own `struct sock`. `None` if the offset is not known.
#[inline(always)]
fn field(socket: *const u8, offset: u64) -> Option<u32> {
    // The verifier wants a bound on anything that is added to a pointer.
    let offset = offset as usize & 0xfff;
    if offset == 0 {
        return None;
    }
    // SAFETY: the helper checks the address, and fails rather than faults.
    unsafe { bpf_probe_read_kernel(socket.wrapping_add(offset).cast::<u32>()) }.ok()
}

/// An established connection has begun to close. A scan misses the short ones, so their answers are
/// noted here, which shows that a queue is moving.
#[inline(always)]
fn on_closing<T>(ctx: &SockOpsContext, socket: *mut T, form: Form) -> Option<()> {
    let peer = connections::peer(ctx);
    // SAFETY: the kernel's context is valid for this run.
    let is_answered = unsafe { (*ctx.ops).data_segs_in } != 0 || ctx.arg(1) == BPF_TCP_CLOSE_WAIT;
    if is_answered && let Some(counters) = maps::counters(&peer) {
        counters.last_answer = maps::now();
    }
    if form.perfmon && ctx.arg(1) == BPF_TCP_CLOSE && !peer.is_loopback() {
        // SAFETY: the verifier checks that `socket` is one.
        let inner = NonNull::new(unsafe { bpf_skc_to_tcp_sock(socket.cast()) })?;
        if field(inner.as_ptr().cast(), maps::control()?.error_offset)? == ECONNRESET {
            let attempt = Attempt { key: peer, ..Attempt::default() };
            maps::report(&attempt, Event::CONNECTION_RESET, maps::now());
        }
    }
    None
}

/// Why a socket has gone from SYN_SENT to CLOSE, though it did not time out.
#[inline(always)]
fn ending<T>(ctx: &SockOpsContext, socket: *mut T, form: Form) -> u64 {
    // SAFETY: the kernel's context is valid for this run.
    let (segments_in, unanswered) = unsafe { ((*ctx.ops).segs_in, (*ctx.ops).packets_out) };
    if segments_in > 0 {
        return Event::RESET;
    }
    // SAFETY: the verifier checks that `socket` is one.
    let inner = || NonNull::new(unsafe { bpf_skc_to_tcp_sock(socket.cast()) });
    let queued = if form.perfmon {
        inner().and_then(|inner| has_queued_error(inner.as_ptr().cast()))
    } else {
        None
    };
    if queued.unwrap_or(unanswered == 0) { Event::ICMP_ERROR } else { Event::ABANDONED }
}

#[inline(always)]
fn on_socket_event(ctx: &SockOpsContext, form: Form) -> Option<()> {
    // SAFETY: the kernel's context is valid for this run, and `sk` is its union's only member.
    let pointer = || NonNull::new(unsafe { (*ctx.ops).__bindgen_anon_2.sk }).map(NonNull::as_ptr);
    let socket = || Some(Socket::of(ctx.ops, pointer()?, form));
    let end = || socket()?.end().inspect(|attempt| restore_user_timeout(ctx, attempt));
    // SAFETY: the kernel's context is valid for this run.
    let state = || unsafe { (*ctx.ops).state };
    let may_be_stalled = || ctx.cb_flags() & BPF_SOCK_OPS_RTT_CB_FLAG != 0;
    match ctx.op() {
        BPF_SOCK_OPS_TCP_CONNECT_CB => {
            let socket = socket()?;
            let attempt = socket.live_attempt()?;
            attempt.flags |= Attempt::SENT;
            // Other programs share these flags, so we add ours and never clear them.
            let flags = ctx.cb_flags() | BPF_SOCK_OPS_STATE_CB_FLAG | BPF_SOCK_OPS_RTO_CB_FLAG;
            ctx.set_cb_flags(flags as i32).ok()?;
            if attempt.has(Attempt::TRIAL) {
                announce(&socket, attempt);
            }
        }
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB => {
            let attempt = end()?;
            if is_rewritten(&attempt, form) {
                rewrite::on_unanswered(&attempt);
                return None;
            }
            succeed(&attempt, form);
            // Later callbacks run in no process, and could not tell whose socket this is.
            if form.legacy || attempt.key.scope != EVERYONE {
                connections::of(pointer()?, true)?.key = attempt.key;
            }
        }
        BPF_SOCK_OPS_RTO_CB if state() != BPF_TCP_SYN_SENT => {
            stalls::on_retransmission(ctx, pointer()?, ctx.arg(2) != 0, form);
        }
        BPF_SOCK_OPS_RTT_CB => _ = stalls::on_end(ctx, pointer()?, Event::STALL_ENDED),
        BPF_SOCK_OPS_RTO_CB if ctx.arg(2) != 0 => fail(&end()?, Event::TIMED_OUT, form),
        BPF_SOCK_OPS_RTO_CB => {
            let socket = socket()?;
            let attempt = socket.live_attempt()?;
            if is_rewritten(attempt, form) {
                rewrite::on_unanswered(attempt);
                options::set_user_timeout(ctx, 1);
            } else if !attempt.has(Attempt::OBSERVE_ONLY) && cut_short(ctx, attempt).is_none() {
                announce(&socket, attempt);
            }
        }
        BPF_SOCK_OPS_STATE_CB if ctx.arg(0) == BPF_TCP_SYN_SENT && ctx.arg(1) == BPF_TCP_CLOSE => {
            let attempt = end()?;
            fail(&attempt, ending(ctx, pointer()?, form), form);
        }
        BPF_SOCK_OPS_STATE_CB => {
            if ctx.arg(1) == BPF_TCP_CLOSE && may_be_stalled() {
                stalls::on_end(ctx, pointer()?, Event::STALL_CLOSED);
            }
            if ctx.arg(0) == BPF_TCP_ESTABLISHED {
                on_closing(ctx, pointer()?, form);
            }
        }
        _ => {}
    }
    None
}

/// Tells the agent that the handshake is pending, so that it can time the rest.
#[inline(always)]
fn announce(socket: &Socket, attempt: &mut Attempt) {
    attempt.id = socket.cookie;
    attempt.flags |= Attempt::REPORT;
    maps::report(attempt, Event::PENDING, maps::now());
}

#[inline(always)]
fn is_rewritten(attempt: &Attempt, form: Form) -> bool {
    form.legacy && attempt.has(Attempt::REWRITTEN)
}

#[inline(always)]
fn succeed(attempt: &Attempt, form: Form) -> Option<()> {
    let everyone = attempt.key.in_scope(EVERYONE);
    if attempt.has(Attempt::OBSERVE_ONLY) {
        maps::report(attempt, Event::ESTABLISHED, maps::now());
        return None;
    }
    let (key, now) = (&attempt.key, maps::now());
    let counted =
        attempt.has(Attempt::KNOWN | Attempt::REPORT) && count_success(key, attempt, now, form);
    if key.is_in_pod() {
        count_success(&everyone, attempt, now, form);
    }
    // An address gets its circuit only after a failure, which this success may have to answer.
    if !counted || key.is_in_pod() {
        maps::note_reached(key, now);
    }
    let has_tripped_meanwhile = || {
        now - attempt.started > QUICK && maps::rule(key).is_some_and(|rule| rule.is_tripped(now))
    };
    if attempt.has(Attempt::REPORT) || has_tripped_meanwhile() {
        maps::report(attempt, Event::ESTABLISHED, now);
    }
    None
}

/// Says whether `key` has counters.
#[inline(always)]
fn count_success(key: &Key, attempt: &Attempt, now: u64, form: Form) -> bool {
    let Some(counters) = maps::counters(key) else { return false };
    maps::increment(&mut counters.successes);
    counters.last_success = now;
    if attempt.has(Attempt::TRIAL) {
        // The client's next connect may come before the agent has closed the circuit.
        maps::swap(&mut counters.trial_since, attempt.started, 0, form);
    }
    true
}

#[inline(always)]
fn fail(attempt: &Attempt, kind: u64, form: Form) {
    if is_rewritten(attempt, form) {
        if kind != Event::RESET {
            rewrite::on_unanswered(attempt);
        }
        return;
    }
    let now = maps::now();
    if attempt.has(Attempt::CUT)
        && let Some(counters) = maps::counters(&attempt.key.in_scope(EVERYONE))
    {
        maps::increment(&mut counters.freed);
        callers::note(&attempt.key, &attempt.process, Action::Freed, now);
    }
    let wanted = attempt.has(Attempt::KNOWN | Attempt::REPORT)
        || maps::control().is_some_and(|control| {
            now - attempt.started >= control.slow
                || (control.notes_programs != 0 && !attempt.key.is_loopback())
        });
    if wanted {
        maps::report(attempt, if attempt.has(Attempt::CUT) { Event::VOID } else { kind }, now);
    }
}

/// Ends a waiting handshake whose address has tripped, once it has itself waited long enough.
/// Returns `Some` if it did.
///
/// HalfOpen counts as tripped: older kernels wait 8 s between the third and fourth retransmission,
/// which can miss a short Open altogether.
#[inline(always)]
fn cut_short(ctx: &SockOpsContext, attempt: &mut Attempt) -> Option<()> {
    let (control, now) = (maps::control()?, maps::now());
    let rules = Rules::of(&attempt.key, maps::rule(&attempt.key.in_scope(EVERYONE))?);
    let decider = rules.decider(&attempt.key, false, control, now)?;
    let is_the_trial =
        attempt.has(Attempt::TRIAL) && attempt.generation == decider.rule.generation.into();
    let too_early = now - attempt.started < decider.rule.cut_after;
    if is_the_trial
        || too_early
        || now >= control.lease_until
        || !is_enforced(decider.rule, &attempt.key, control)
    {
        return None;
    }
    if !attempt.has(Attempt::CUT) {
        attempt.user_timeout = options::user_timeout(ctx).unwrap_or(0);
        attempt.flags |= Attempt::CUT;
    }
    options::set_user_timeout(ctx, 1);
    Some(())
}

/// The SYN that goes out after a cut can still be answered, and that connection must not die
/// of a 1 ms timeout.
#[inline(always)]
fn restore_user_timeout(ctx: &SockOpsContext, attempt: &Attempt) {
    if attempt.has(Attempt::CUT) {
        options::set_user_timeout(ctx, attempt.user_timeout);
    }
}
