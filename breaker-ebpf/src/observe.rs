//! How a handshake ends.
//!
//! The change from SYN_SENT to CLOSE carries no reason, so three hooks share the work, and the
//! first to see an ending reports it:
//!
//! | Ending | Sign |
//! |---|---|
//! | abandoned | the socket is released while the attempt is live |
//! | timeout | the retransmission timer says that it has expired |
//! | ICMP error from this host | the client reads it from `SO_ERROR` while in SYN_SENT, and then closes or waits |
//! | reset | it closes after a segment came in |
//! | other ICMP error | it closes with none of these signs |

use core::ptr::{self, NonNull};

use aya_ebpf::{
    bindings::{
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB, BPF_SOCK_OPS_RTO_CB, BPF_SOCK_OPS_RTO_CB_FLAG,
        BPF_SOCK_OPS_STATE_CB, BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TCP_CONNECT_CB,
        BPF_TCP_CLOSE, BPF_TCP_SYN_SENT,
    },
    helpers::generated::{bpf_getsockopt, bpf_setsockopt},
    macros::{cgroup_sock, cgroup_sockopt, sock_ops},
    programs::{SockContext, SockOpsContext, SockoptContext},
};
use breaker_common::{Attempt, EVERYONE, Event};

use crate::{
    attempts::{self, Socket},
    maps,
    verdict::{Rules, is_enforced},
};

const SOL_SOCKET: i32 = 1;
const SO_ERROR: i32 = 4;
const SOL_TCP: i32 = 6;
const TCP_USER_TIMEOUT: i32 = 18;
const PAGE_SIZE: i32 = 4096;
const TRIAL: u64 = Attempt::SHARED_TRIAL | Attempt::POD_TRIAL;

#[sock_ops]
pub fn handshake(ctx: SockOpsContext) -> u32 {
    on_socket_event(&ctx);
    1
}

#[cgroup_sock(sock_release)]
pub fn release(ctx: SockContext) -> i32 {
    if let Some(attempt) = Socket::of(ctx.sock, ctx.sock).end() {
        let kind = if !attempt.has(Attempt::SENT) {
            // There was no route, or a later hook refused it.
            Event::VOID
        } else if attempts::is_marked(ctx.sock, Attempt::ERROR_READ) {
            Event::ICMP_ERROR
        } else {
            Event::ABANDONED
        };
        fail(&attempt, kind);
    }
    1
}

#[cgroup_sockopt(getsockopt)]
pub fn socket_error(ctx: SockoptContext) -> i32 {
    // SAFETY: the kernel's context is valid for this run, and each union has one member.
    let (call, socket, value, end) = unsafe {
        let call = &mut *ctx.sockopt;
        let (socket, value, end) = (
            call.__bindgen_anon_1.sk,
            call.__bindgen_anon_2.optval,
            call.__bindgen_anon_3.optval_end,
        );
        (call, socket, value as usize, end as usize)
    };
    if call.optlen > PAGE_SIZE || value + 1 > end {
        // A hook is shown at most a page. Before Linux 6.5 the call fails with EFAULT unless it
        // sets 0 here, which means "leave the kernel's answer as it is".
        call.optlen = 0;
    } else if call.level == SOL_SOCKET && call.optname == SO_ERROR && value + 4 <= end {
        // SAFETY: the four bytes lie within the bounds just checked.
        let errno = unsafe { *(value as *const i32) };
        // SAFETY: the verifier checks that `socket` is one.
        if errno != 0 && unsafe { (*socket).state } == BPF_TCP_SYN_SENT {
            // This hook cannot ask for the cookie, so the next one reports it.
            attempts::mark(socket, Attempt::ERROR_READ);
        }
    }
    1
}

#[inline(always)]
fn on_socket_event(ctx: &SockOpsContext) -> Option<()> {
    // SAFETY: the kernel's context is valid for this run, and `sk` is its union's only member.
    let pointer = || NonNull::new(unsafe { (*ctx.ops).__bindgen_anon_2.sk }).map(NonNull::as_ptr);
    let socket = || Some(Socket::of(ctx.ops, pointer()?));
    let end = || socket()?.end().inspect(|attempt| restore_user_timeout(ctx, attempt));
    match ctx.op() {
        BPF_SOCK_OPS_TCP_CONNECT_CB => {
            let socket = socket()?;
            let attempt = socket.live_attempt()?;
            attempt.flags |= Attempt::SENT;
            // Other programs share these flags, so we add ours and never clear them.
            let flags = ctx.cb_flags() | BPF_SOCK_OPS_STATE_CB_FLAG | BPF_SOCK_OPS_RTO_CB_FLAG;
            ctx.set_cb_flags(flags as i32).ok()?;
            if attempt.has(TRIAL) {
                announce(&socket, attempt);
            }
        }
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB => _ = succeed(&end()?),
        BPF_SOCK_OPS_RTO_CB if ctx.arg(2) != 0 => fail(&end()?, Event::TIMED_OUT),
        BPF_SOCK_OPS_RTO_CB if attempts::is_marked(pointer()?, Attempt::ERROR_READ) => {
            fail(&end()?, Event::ICMP_ERROR);
        }
        BPF_SOCK_OPS_RTO_CB => {
            let socket = socket()?;
            let attempt = socket.live_attempt()?;
            if !attempt.has(Attempt::SHADOW) && cut_short(ctx, attempt).is_none() {
                announce(&socket, attempt);
            }
        }
        BPF_SOCK_OPS_STATE_CB if ctx.arg(0) == BPF_TCP_SYN_SENT && ctx.arg(1) == BPF_TCP_CLOSE => {
            // SAFETY: the kernel's context is valid for this run.
            let answered = unsafe { (*ctx.ops).segs_in } > 0;
            fail(&end()?, if answered { Event::RESET } else { Event::ICMP_ERROR });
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
fn succeed(attempt: &Attempt) -> Option<()> {
    let everyone = attempt.key.in_scope(EVERYONE);
    if attempt.has(Attempt::SHADOW) {
        maps::increment(&mut maps::counters(&everyone)?.would_refuse_wrongly);
        return None;
    }
    let in_pod = attempt.key.scope != EVERYONE;
    if !in_pod && !attempt.has(Attempt::KNOWN | Attempt::REPORT) {
        // No circuit is waiting to hear of it.
        return None;
    }
    let now = maps::now();
    count_success(&everyone, attempt, now);
    if in_pod {
        count_success(&attempt.key, attempt, now);
        maps::note_reached(&attempt.key, now);
    }
    if attempt.has(Attempt::REPORT) {
        maps::report(attempt, Event::ESTABLISHED, now);
    }
    None
}

#[inline(always)]
fn count_success(key: &breaker_common::Key, attempt: &Attempt, now: u64) {
    let Some(counters) = maps::counters(key) else { return };
    maps::increment(&mut counters.successes);
    counters.last_success = now;
    if attempt.has(TRIAL) {
        // The client's next connect may come before the agent has closed the circuit.
        maps::swap(&mut counters.trial_since, attempt.started, 0);
    }
}

#[inline(always)]
fn fail(attempt: &Attempt, kind: u64) {
    let now = maps::now();
    let wanted = attempt.has(Attempt::KNOWN | Attempt::REPORT)
        || maps::control().is_some_and(|control| now - attempt.started >= control.slow);
    if wanted && !attempt.has(Attempt::SHADOW) {
        maps::report(attempt, if attempt.has(Attempt::RELEASED) { Event::VOID } else { kind }, now);
    }
}

/// Ends a pending handshake whose address has tripped since it began. `Some` if it did.
///
/// HalfOpen counts as tripped: older kernels wait 8 s between the third and fourth retransmission,
/// which can miss a short Open altogether.
#[inline(always)]
fn cut_short(ctx: &SockOpsContext, attempt: &mut Attempt) -> Option<()> {
    let (control, now) = (maps::control()?, maps::now());
    let rules = Rules::of(&attempt.key, maps::rule(&attempt.key.in_scope(EVERYONE))?);
    let decider = rules.decider(&attempt.key, control, now)?;
    // Plain reads become one at a chosen offset: "tried to add from different maps, paths or scalars".
    // SAFETY: a reference is valid and aligned.
    let read = |word: &u64| unsafe { ptr::read_volatile(word) };
    let (shared, pod) = (read(&attempt.shared_generation), read(&attempt.pod_generation));
    let (trial, generation) = match decider.scope {
        EVERYONE => (Attempt::SHARED_TRIAL, shared),
        _ => (Attempt::POD_TRIAL, pod),
    };
    let is_the_trial = attempt.has(trial) && generation == decider.rule.generation.into();
    if is_the_trial || now >= control.lease_until || !is_enforced(decider.rule, control) {
        return None;
    }
    if !attempt.has(Attempt::RELEASED) {
        let mut own = 0_u32;
        // SAFETY: the helper takes this program's context and a four-byte buffer.
        unsafe {
            bpf_getsockopt(
                ctx.ops.cast(),
                SOL_TCP,
                TCP_USER_TIMEOUT,
                ptr::from_mut(&mut own).cast(),
                4,
            )
        };
        attempt.user_timeout = own.into();
        attempt.flags |= Attempt::RELEASED;
    }
    set_user_timeout(ctx, 1);
    Some(())
}

/// The SYN that goes out after a release can still be answered, and that connection must not die
/// of a 1 ms timeout.
#[inline(always)]
fn restore_user_timeout(ctx: &SockOpsContext, attempt: &Attempt) {
    if attempt.has(Attempt::RELEASED) {
        set_user_timeout(ctx, attempt.user_timeout as u32);
    }
}

#[inline(always)]
fn set_user_timeout(ctx: &SockOpsContext, mut millis: u32) {
    // SAFETY: the helper takes this program's context and a four-byte buffer.
    unsafe {
        bpf_setsockopt(
            ctx.ops.cast(),
            SOL_TCP,
            TCP_USER_TIMEOUT,
            ptr::from_mut(&mut millis).cast(),
            4,
        )
    };
}
