//! An established connection whose writes are not acknowledged: report it, and in the end cut it.
//!
//! The only callback comes with each retransmission, and their gaps double: one at 13 s is followed
//! by one at 27 s. The kernel shortens a gap only to meet `TCP_USER_TIMEOUT`. So the hook sets that
//! for the moment in which the timer is armed, and the agent takes it back at once, which leaves a
//! retransmission at the deadline and nothing that could outlast the agent. Where the agent cannot
//! reach the socket, the retransmission before the deadline may be put off instead. The egress hook
//! drops it, and the kernel then tries again in half a second, with no backoff.

use aya_ebpf::{
    bindings::{BPF_SOCK_OPS_RTT_CB_FLAG, BPF_TCP_CLOSE_WAIT, BPF_TCP_ESTABLISHED},
    helpers::generated::{bpf_get_netns_cookie, bpf_get_socket_cookie},
    programs::SockOpsContext,
};
use breaker_common::{Attempt, Control, EVERYONE, Event, Key, Process, WriteCut};

use crate::{
    callers::{self, Action},
    connections::{self, Connection},
    form::Form,
    maps, options,
};

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1_000 * MILLISECOND;
/// A shorter stall is an ordinary lost packet.
const WORTH_A_REPORT: u64 = SECOND;
/// Long enough for the retransmission that follows this callback, and no other.
const HOLD: u64 = 10 * MILLISECOND;
/// The time that a retransmission gets for its answer, besides four round trips.
const ANSWER_TIME: u64 = 400 * MILLISECOND;
/// The kernel counts a timeout from the start of its loss recovery. Within so long of an earlier
/// stall that may still be the same one, and a timeout would end the connection too soon.
const SAME_RECOVERY: u64 = 10 * SECOND;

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
    if expired {
        if connection.flags & (Connection::OUR_TIMEOUT | Connection::LAST_CHANCE) != 0 {
            report(ctx, connection, Event::STALL_CUT, now);
            // Its process was not remembered, since every healthy connection would pay for that.
            callers::note(&connection.key, &Process::default(), Action::Freed, now);
            maps::increment(&mut maps::counters(&connection.key.in_scope(EVERYONE))?.freed);
        }
        return None;
    }
    restore(ctx, connection);
    if connection.stalled_since == 0 || connection.acknowledged != acknowledged {
        begin(ctx, connection, acknowledged, now);
        return None;
    }
    if now - connection.stalled_since < WORTH_A_REPORT || now >= control.lease_until {
        return None;
    }
    // While a retransmission is put off, this runs twice a second, and has nothing new to say.
    if now > connection.held_until + SECOND {
        connection.flags |= Connection::REPORTED;
        report(ctx, connection, Event::STALLED, now);
    }
    // SAFETY: the helper takes this program's context.
    let cut = maps::write_cut(unsafe { bpf_get_socket_cookie(ctx.ops.cast()) })?;
    let has_owner = state == BPF_TCP_ESTABLISHED || state == BPF_TCP_CLOSE_WAIT;
    // A plan that was made for an earlier stall may not have been taken back yet.
    if has_owner
        && control.paused == 0
        && cut.deadline > connection.stalled_since + WORTH_A_REPORT / 2
    {
        approach(ctx, connection, cut, now);
    }
    None
}

/// Takes the next step towards the cut, just before a retransmission goes out.
#[inline(always)]
fn approach(
    ctx: &SockOpsContext,
    connection: &mut Connection,
    cut: &WriteCut,
    now: u64,
) -> Option<()> {
    let since = connection.stalled_since;
    // SAFETY: the kernel's context is valid for this run.
    let round_trip = u64::from(unsafe { (*ctx.ops).srtt_us } >> 3) * 1_000;
    let answered_by = now + ANSWER_TIME + 4 * round_trip;
    let is_last_before_deadline = now + (now - since) >= cut.deadline;
    let may_add = cut.may_add != 0 && since > connection.recovered_at + SAME_RECOVERY;
    if cut.may_delay != 0 && !may_add {
        maps::traffic()?.hold_wanted_until = cut.deadline + SECOND;
    }
    if connection.flags & Connection::LAST_CHANCE != 0 {
        set_timeout(ctx, connection, MILLISECOND);
    } else if now >= cut.deadline || (is_last_before_deadline && may_add) {
        connection.flags |= if now >= cut.deadline { Connection::LAST_CHANCE } else { 0 };
        set_timeout(ctx, connection, answered_by.max(cut.deadline + ANSWER_TIME / 4) - since);
        report(ctx, connection, Event::TIMER_SET, now);
    } else if is_last_before_deadline && cut.may_delay != 0 {
        connection.held_until = now + HOLD;
    }
    None
}

#[inline(always)]
fn set_timeout(ctx: &SockOpsContext, connection: &mut Connection, timeout: u64) {
    connection.flags |= Connection::OUR_TIMEOUT;
    options::set_user_timeout(ctx, timeout / MILLISECOND);
}

/// The peer has acknowledged something, or the socket has closed. `kind` says which.
#[inline(always)]
pub fn on_end<T>(ctx: &SockOpsContext, socket: *mut T, kind: u64) -> Option<()> {
    let connection = connections::of(socket, false).filter(|it| it.stalled_since != 0)?;
    if connection.flags & Connection::REPORTED != 0 {
        report(ctx, connection, kind, maps::now());
    }
    restore(ctx, connection);
    if connection.flags & Connection::OWNS_RTT_FLAG != 0 {
        _ = ctx.set_cb_flags((ctx.cb_flags() & !BPF_SOCK_OPS_RTT_CB_FLAG) as i32);
    }
    (connection.stalled_since, connection.held_until, connection.flags) = (0, 0, 0);
    connection.recovered_at = maps::now();
    None
}

#[inline(always)]
fn begin(ctx: &SockOpsContext, connection: &mut Connection, acknowledged: u64, now: u64) {
    if connection.flags & Connection::REPORTED != 0 {
        report(ctx, connection, Event::STALL_ENDED, now);
    }
    if connection.stalled_since != 0 {
        connection.recovered_at = now;
    }
    // SAFETY: the kernel's context is valid for this run.
    let (sent, resent) = unsafe { ((*ctx.ops).data_segs_out, (*ctx.ops).total_retrans) };
    (connection.stalled_since, connection.acknowledged) = (now, acknowledged);
    connection.segments = u64::from(sent) << 32 | u64::from(resent);
    connection.flags &= Connection::OWNS_RTT_FLAG;
    if ctx.cb_flags() & BPF_SOCK_OPS_RTT_CB_FLAG == 0 {
        connection.flags |= Connection::OWNS_RTT_FLAG;
        _ = ctx.set_cb_flags((ctx.cb_flags() | BPF_SOCK_OPS_RTT_CB_FLAG) as i32);
    }
}

/// Only a socket that had no timeout of its own is ever cut.
#[inline(always)]
fn restore(ctx: &SockOpsContext, connection: &mut Connection) {
    if connection.flags & Connection::OUR_TIMEOUT != 0 {
        options::set_user_timeout(ctx, 0);
        connection.flags &= !Connection::OUR_TIMEOUT;
    }
}

#[inline(always)]
fn report(ctx: &SockOpsContext, connection: &Connection, kind: u64, now: u64) {
    // SAFETY: the helper takes this program's context.
    let id = unsafe { bpf_get_socket_cookie(ctx.ops.cast()) };
    let (key, started, segments) = (connection.key, connection.stalled_since, connection.segments);
    // Before Linux 6.1 a hook cannot read it, and so has to suppose that the owner has set one.
    let user_timeout = options::user_timeout(ctx).unwrap_or(u64::MAX);
    maps::report(
        &Attempt { key, started, id, segments, user_timeout, ..Attempt::default() },
        kind,
        now,
    );
}

/// The peer of a socket with no storage, if the connect hook has watched it being dialled. Another
/// program may have asked for this callback on any socket, such as one that a server accepted.
#[inline(always)]
fn dialled(ctx: &SockOpsContext, control: &Control) -> Option<Key> {
    // SAFETY: the helper takes this program's context.
    if control.pods_root != 0 || unsafe { bpf_get_netns_cookie(ctx.ops.cast()) } != control.netns {
        return None;
    }
    let key = connections::peer(ctx);
    (maps::rule(&key).is_some() || maps::last_reached(&key).is_some()).then_some(key)
}
