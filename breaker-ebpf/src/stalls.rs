//! An established connection whose writes are not acknowledged: report it, and in the end cut it.
//!
//! The only callback comes with each retransmission, and their gaps double: one at 13 s is followed
//! by one at 27 s. Setting `TCP_USER_TIMEOUT` ahead of time would end the connection on the dot, but
//! could not be taken back if the outage ended or the agent died meanwhile. So the last
//! retransmission before the deadline is put off instead, for as long as the address stays open.
//! The egress hook drops it, and the kernel then tries again in half a second, with no backoff.

use core::ptr;

use aya_ebpf::{
    bindings::{BPF_SOCK_OPS_RTT_CB_FLAG, BPF_TCP_CLOSE_WAIT, BPF_TCP_ESTABLISHED},
    helpers::generated::{bpf_get_netns_cookie, bpf_get_socket_cookie},
    programs::SockOpsContext,
};
use breaker_common::{Attempt, Control, EVERYONE, Event, Key, Process};

use crate::{
    callers::{self, Action},
    connections::{self, Connection},
    form::Form,
    maps, options,
    verdict::{Rules, is_enforced},
};

const AF_INET: u32 = 2;
const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1_000 * MILLISECOND;
/// A shorter stall is an ordinary lost packet.
const WORTH_A_REPORT: u64 = SECOND;
/// Long enough for the retransmission that follows this callback, and no other.
const HOLD: u64 = 10 * MILLISECOND;

/// A retransmission is due. If the timer has `expired`, the kernel is ending the connection instead.
#[inline(always)]
pub fn on_retransmission<T>(
    ctx: &SockOpsContext,
    socket: *mut T,
    expired: bool,
    form: Form,
) -> Option<()> {
    let (control, now) = (maps::control()?, maps::now());
    // SAFETY: the kernel's context is valid for this run.
    let (state, acknowledged) = unsafe { ((*ctx.ops).state, (*ctx.ops).bytes_acked) };
    let connection = match connections::of(socket, false) {
        Some(connection) => connection,
        None if form.legacy => return None,
        None => {
            let key = dialled(ctx, control)?;
            let connection = connections::of(socket, true)?;
            connection.key = key;
            connection
        }
    };
    let everyone = connection.key.in_scope(EVERYONE);
    if expired {
        if connection.flags & Connection::CUT != 0 {
            maps::increment(&mut maps::counters(&everyone)?.freed);
            // Its process was not remembered, since every healthy connection would pay for that.
            callers::note(&connection.key, &Process::default(), Action::Freed, now);
        }
        return None;
    }
    if connection.stalled_since == 0 || connection.acknowledged != acknowledged {
        begin(ctx, connection, acknowledged, now);
        return None;
    }
    let stalled = now - connection.stalled_since;
    if stalled < WORTH_A_REPORT || now >= control.lease_until {
        return None;
    }
    // While a retransmission is put off, this runs twice a second, and has nothing new to say.
    if now > connection.held_until + SECOND {
        connection.flags |= Connection::REPORTED;
        report(ctx, connection, Event::STALLED, now);
    }

    let rules = Rules::of(&connection.key, maps::rule(&everyone)?);
    let limit = rules.shared.stall_timeout;
    let has_owner = state == BPF_TCP_ESTABLISHED || state == BPF_TCP_CLOSE_WAIT;
    if limit == 0 || !has_owner || !is_enforced(rules.shared, &connection.key, control) {
        return None;
    }
    // Before Linux 6.1 a hook cannot read these, and so cuts nothing.
    if options::timeouts(ctx)?.are_owners_choice(limit / SECOND) {
        return None;
    }
    if stalled * 5 >= limit {
        maps::traffic()?.hold_wanted_until = connection.stalled_since + limit + SECOND;
    }
    rules.decider(&connection.key, false, control, now)?;
    if stalled >= limit {
        // This retransmission is its last chance, so there is time for the answer to come back.
        // SAFETY: the kernel's context is valid for this run.
        let round_trip_millis = u64::from(unsafe { (*ctx.ops).srtt_us } >> 3) / 1_000;
        connection.flags |= Connection::CUT;
        options::set_user_timeout(ctx, stalled / MILLISECOND + 300 + 4 * round_trip_millis);
    } else if stalled * 2 >= limit {
        connection.held_until = now + HOLD;
    }
    None
}

/// The peer has acknowledged something, or the socket has closed.
#[inline(always)]
pub fn on_end<T>(ctx: &SockOpsContext, socket: *mut T) -> Option<()> {
    let connection = connections::of(socket, false).filter(|it| it.stalled_since != 0)?;
    if connection.flags & Connection::REPORTED != 0 {
        report(ctx, connection, Event::STALL_ENDED, maps::now());
    }
    restore(ctx, connection);
    if connection.flags & Connection::OWNS_RTT_FLAG != 0 {
        _ = ctx.set_cb_flags((ctx.cb_flags() & !BPF_SOCK_OPS_RTT_CB_FLAG) as i32);
    }
    (connection.stalled_since, connection.held_until, connection.flags) = (0, 0, 0);
    None
}

#[inline(always)]
fn begin(ctx: &SockOpsContext, connection: &mut Connection, acknowledged: u64, now: u64) {
    restore(ctx, connection);
    (connection.stalled_since, connection.acknowledged) = (now, acknowledged);
    if ctx.cb_flags() & BPF_SOCK_OPS_RTT_CB_FLAG == 0 {
        connection.flags |= Connection::OWNS_RTT_FLAG;
        _ = ctx.set_cb_flags((ctx.cb_flags() | BPF_SOCK_OPS_RTT_CB_FLAG) as i32);
    }
}

/// Only a socket that had no timeout of its own is ever cut.
#[inline(always)]
fn restore(ctx: &SockOpsContext, connection: &mut Connection) {
    if connection.flags & Connection::CUT != 0 {
        options::set_user_timeout(ctx, 0);
        connection.flags &= !Connection::CUT;
    }
}

#[inline(always)]
fn report(ctx: &SockOpsContext, connection: &Connection, kind: u64, now: u64) {
    // SAFETY: the helper takes this program's context.
    let id = unsafe { bpf_get_socket_cookie(ctx.ops.cast()) };
    let (key, started) = (connection.key, connection.stalled_since);
    maps::report(&Attempt { key, started, id, ..Attempt::default() }, kind, now);
}

/// The peer of a socket with no storage, if the connect hook has watched it being dialled. Another
/// program may have asked for this callback on any socket, such as one that a server accepted.
#[inline(always)]
fn dialled(ctx: &SockOpsContext, control: &Control) -> Option<Key> {
    // SAFETY: the helper takes this program's context.
    if control.pods_root != 0 || unsafe { bpf_get_netns_cookie(ctx.ops.cast()) } != control.netns {
        return None;
    }
    // SAFETY: the kernel's context is valid for this run.
    let ops = unsafe { &*ctx.ops };
    // SAFETY: a reference is valid and aligned.
    let read = |word: &u32| unsafe { ptr::read_volatile(word) };
    // Here the port lies in the upper half of its word.
    let port = (u32::from_be(read(&ops.remote_port)) as u16).to_be();
    let ip6 = &ops.remote_ip6;
    let key = match ops.family {
        AF_INET => Key::from_wire4(read(&ops.remote_ip4), port),
        _ => Key::from_wire6([read(&ip6[0]), read(&ip6[1]), read(&ip6[2]), read(&ip6[3])], port),
    };
    (maps::rule(&key).is_some() || maps::last_reached(&key).is_some()).then_some(key)
}
