//! What is known of one connection, and what is to be done about it next.
//!
//! A client that only reads sends nothing, so no retransmission gives a dead flow away. Once it has
//! been quiet for a moment it gets a keepalive probe, and more of them if that goes unanswered. A
//! live peer's kernel answers those however long its program takes, so a long poll is never cut.

use std::{net::SocketAddr, time::Duration};

use super::{Connection, ConnectionOrder, Keepalive, Owner, SocketState, Wait, WaitState, Waiting};
use crate::{Fault, Scope, Tables, Target, Time, enforcement};

/// A wait is listed once it has lasted so long. Its owner is looked for a little earlier.
const LONG_WAIT: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(3));
/// The longest gap between two looks at a connection's owner, where no `stall_timeout` sets one.
const LONGEST_GAP: Duration = Duration::from_secs(60);
/// A connection is not probed before it has been quiet for so long.
const QUIET: Duration = Duration::from_secs(1);
/// Linux answers at most two probes a second on one connection.
const LEAST_PROBE_GAP: Duration = Duration::from_millis(600);
/// The time that a probe gets for its answer, besides four round trips.
const ANSWER_TIME: Duration = Duration::from_millis(300);
/// No reader is cut before so many probes in a row were lost.
const LEAST_PROBES: u32 = 3;
/// Each unanswered probe uses up one of the kernel's own, so an idle connection gets no more than this.
const MAX_IDLE_PROBES: u32 = 32;
/// A program that polls with a short timeout, as git does, is often caught between two calls. So a wait
/// is taken to go on until more looks than this in a row have missed it.
const MAX_MISSED: u32 = 3;
/// Data that comes more slowly than this, in bytes a second, is next to nothing.
const TRICKLE: f64 = 100.0;
/// Before `max_wait` ends a connection, its owner must have been seen waiting this recently.
const FRESH: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(super) struct Record {
    socket: SocketState,
    /// When `socket` was read.
    seen: Time,
    /// When it last made real progress, and the bytes that it had received by then.
    progress: (Time, u64),
    owner: Option<Owner>,
    /// When it was last the subject of an order, and when one last found its owner.
    ordered: Time,
    inspected: Time,
    /// The looks in a row that have not found it waited on, since one that did.
    missed: u32,
    probes: Option<Probes>,
    hello: Option<Hello>,
}

/// The keepalive probes that have had no answer.
#[derive(Clone, Copy, Debug)]
struct Probes {
    /// The first of the latest unbroken run, and how many that has.
    run: (Time, u32),
    last: Time,
    total: u32,
}

/// A ClientHello that was acknowledged, and has had no answer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hello {
    pub sent: Time,
    /// When it was sent, or when the server last answered a connection that was ahead of it.
    pub waits_since: Time,
}

/// The `stall_timeout` that is in force for the connections from `scope` to an address.
pub(super) fn stall_limit(tables: &Tables, at: SocketAddr, scope: Scope) -> Option<Duration> {
    let is_enforced = || enforcement(tables, Target::Address(at), scope).is_enforced();
    tables.policy(at).stall_limit().filter(|_| is_enforced())
}

impl Record {
    /// A connection that is seen for the first time.
    pub fn new(socket: &SocketState, at: Time) -> Self {
        let last_data = socket.last_sent.max(socket.last_received);
        let (owner, ordered, inspected, missed, probes, hello) = Default::default();
        let progress =
            (last_data.filter(|_| !socket.is_connecting).unwrap_or(at), socket.bytes_received);
        Self {
            socket: *socket,
            seen: at,
            progress,
            owner,
            ordered,
            inspected,
            missed,
            probes,
            hello,
        }
    }

    /// Which connection it is.
    pub fn connection(&self) -> Connection {
        self.socket.connection
    }

    /// When it was last in a scan.
    pub fn seen(&self) -> Time {
        self.seen
    }

    /// When it last moved more than a trickle.
    pub fn last_progress(&self) -> Time {
        self.progress.0
    }

    /// Its ClientHello, while that has no answer.
    pub fn hello(&self) -> Option<Hello> {
        self.hello
    }

    /// Whether the process that holds it has been found.
    pub fn has_owner(&self) -> bool {
        self.owner.is_some()
    }

    /// Whether somebody waits on it, and a probe is outstanding.
    pub fn is_suspect(&self) -> bool {
        self.probes.is_some() && self.waiting().is_some_and(|waiting| waiting != Waiting::No)
    }

    /// Since when its probes have gone unanswered, once that is more than one lost packet.
    pub fn stalled_since(&self) -> Option<Time> {
        let (since, count) = self.probes.filter(|_| self.is_suspect())?.run;
        (count > 1).then_some(since)
    }

    fn waiting(&self) -> Option<Waiting> {
        self.owner.as_ref().map(|owner| owner.waiting)
    }

    fn only_reads(&self) -> bool {
        !(self.socket.is_connecting || self.socket.has_unacknowledged || self.socket.has_unread)
    }

    /// Takes in its state at a later time. `watches_hello` is asked only about a silent one.
    pub fn update(&mut self, socket: &SocketState, at: Time, watches_hello: impl FnOnce() -> bool) {
        let received = socket.bytes_received.saturating_sub(self.progress.1);
        let is_flowing =
            received > 0 && received as f64 >= TRICKLE * at.since(self.progress.0).as_secs_f64();
        let has_moved = (socket.sending, socket.is_connecting)
            != (self.socket.sending, self.socket.is_connecting);
        if is_flowing || has_moved || socket.has_unread {
            self.progress = (at, socket.bytes_received);
        }
        (self.socket, self.seen) = (*socket, at);
        // The kernel's ages are rounded, but nothing was heard for a second before the first probe.
        let only_reads = self.only_reads();
        self.probes.take_if(|probes| !only_reads || socket.last_heard + QUIET / 2 > probes.run.0);
        let asked = socket.last_sent.filter(|_| only_reads && socket.last_received.is_none());
        self.hello = match (asked, self.hello) {
            (Some(_), Some(hello)) if !has_moved => Some(hello),
            (Some(sent), _) if watches_hello() => Some(Hello { sent, waits_since: sent }),
            _ => None,
        };
    }

    /// The server has answered a connection that was ahead of this one.
    pub fn on_queue_moved(&mut self, at: Time) {
        self.hello.iter_mut().for_each(|hello| hello.waits_since = at);
    }

    /// The order from [`Self::next_order`] has been given.
    pub fn on_ordered(&mut self) {
        self.ordered = self.seen;
    }

    /// Takes in who holds it, and when a probe went out on it.
    pub fn on_inspected(&mut self, owner: Option<Owner>, probed: Option<Time>, now: Time) {
        let is_waiting = owner.as_ref().is_some_and(|owner| owner.waiting != Waiting::No);
        let was_waiting = self.waiting().is_some_and(|waiting| waiting != Waiting::No)
            && self.inspected >= self.progress.0;
        self.missed = if was_waiting && !is_waiting { self.missed + 1 } else { 0 };
        if probed.is_none() && (1..=MAX_MISSED).contains(&self.missed) {
            return;
        }
        // Its wait begins when somebody starts to wait, however long it has been idle.
        if is_waiting && self.waiting() == Some(Waiting::No) && self.only_reads() {
            self.progress = (now, self.socket.bytes_received);
        }
        if let Some(at) = probed {
            let before = self.probes;
            // Nothing is known of the time in which nobody waited, and no probes were sent.
            let (since, count) =
                before.filter(|_| self.is_suspect()).map_or((at, 0), |probes| probes.run);
            let total = before.map_or(0, |probes| probes.total) + 1;
            self.probes = Some(Probes { run: (since, count + 1), last: at, total });
        } else if is_waiting {
            // Its owner has timeouts of its own, or the agent has stopped enforcing.
            self.probes = None;
        }
        (self.owner, self.inspected) = (owner, now);
    }

    /// What is to be done about it, as of its last scan.
    pub fn next_order(&self, tables: &Tables) -> Option<ConnectionOrder> {
        // Most connections are busy, and are spared the look at their policy.
        if self.seen.since(self.progress.0) < QUIET / 2 {
            return None;
        }
        let Connection { address, scope, .. } = self.socket.connection;
        let limit = stall_limit(tables, address, scope);
        let is_enforced = || enforcement(tables, Target::Address(address), scope).is_enforced();
        if self.is_silent_too_long(tables, limit) && is_enforced() {
            return Some(ConnectionOrder::Abort(Fault::Silence));
        }
        if self.is_past_max_wait(tables) && is_enforced() {
            let is_sure = self.seen.since(self.inspected) <= FRESH;
            return Some(if is_sure {
                ConnectionOrder::Abort(Fault::NoProgress)
            } else {
                ConnectionOrder::Inspect(None)
            });
        }
        match (self.probes.filter(|_| self.is_suspect()), limit) {
            (Some(probes), Some(limit)) => self.follow_up(probes, limit),
            _ => self.routine_look(limit),
        }
    }

    /// Whether it has waited for an answer for so long that it would be cut if it were enforced.
    pub fn is_overdue(&self, tables: &Tables) -> bool {
        let limit = || tables.policy(self.socket.connection.address).stall_limit();
        (self.hello.is_some() && self.is_silent_too_long(tables, limit()))
            || (self.only_reads() && self.is_past_max_wait(tables))
    }

    fn is_past_max_wait(&self, tables: &Tables) -> bool {
        let address = self.socket.connection.address;
        let max_wait = || tables.own_max_wait(address).or(tables.policy(address).max_wait);
        self.is_waited_on() && max_wait().is_some_and(|limit| self.seen >= self.progress.0 + limit)
    }

    fn is_silent_too_long(&self, tables: &Tables, limit: Option<Duration>) -> bool {
        let Some(hello) = self.hello else { return false };
        let Connection { address, scope, .. } = self.socket.connection;
        let policy = tables.policy(address);
        let is_frozen = tables.health(address, scope).is_some_and(|health| health.is_frozen());
        let when_frozen = is_frozen.then(|| policy.cut_after() + policy.connect_timeout);
        limit.into_iter().chain(when_frozen).any(|limit| self.seen >= hello.waits_since + limit)
    }

    /// Probes again, until one that was sent after `limit` has gone unanswered too.
    fn follow_up(
        &self,
        Probes { run: (since, count), last, .. }: Probes,
        limit: Duration,
    ) -> Option<ConnectionOrder> {
        let waited = self.seen.since(last.max(self.ordered));
        if last >= since + limit && count >= LEAST_PROBES {
            return (waited >= ANSWER_TIME + self.socket.round_trip * 4)
                .then_some(ConnectionOrder::TimeOut);
        }
        let is_due = waited >= limit / 16 || self.seen >= since + limit;
        let keepalive = Keepalive { only_if_awaited: true, stall_timeout: limit };
        (is_due && waited >= LEAST_PROBE_GAP).then_some(ConnectionOrder::Inspect(Some(keepalive)))
    }

    /// Looks at a quiet connection after half of the time that it has been quiet, within bounds.
    fn routine_look(&self, limit: Option<Duration>) -> Option<ConnectionOrder> {
        let idle_gap = limit.map_or(LONGEST_GAP, |limit| limit * 3);
        let least = limit.map_or(LONG_WAIT.1, |limit| (limit / 16).clamp(QUIET, LONG_WAIT.1));
        let is_awaited = self.is_waited_on() && !self.may_be_idle();
        let most = limit.filter(|_| is_awaited).map_or(idle_gap, |limit| limit / 6);
        let gap = (self.seen.since(self.progress.0) / 2).min(most).max(least);
        let heard = self.socket.last_heard;
        let may_probe = self.only_reads()
            && self.seen.since(heard) >= QUIET
            && self.probes.is_none_or(|probes| probes.total < MAX_IDLE_PROBES);
        let limit = limit.filter(|_| may_probe);
        let last_packet = self.probes.map_or(heard, |probes| probes.last);
        let nat_due = last_packet + idle_gap;
        let is_due = self.seen >= self.ordered.max(self.progress.0) + gap
            || (limit.is_some() && (self.ordered..=self.seen).contains(&nat_due));
        let keepalive = limit
            .map(|stall_timeout| Keepalive { only_if_awaited: self.seen < nat_due, stall_timeout });
        is_due.then_some(ConnectionOrder::Inspect(keepalive))
    }

    /// To TCP, a download that has stopped looks just like an idle connection. Only its owner shows
    /// the difference, so without one only an open question counts.
    fn is_waited_on(&self) -> bool {
        match (self.state(self.seen), self.waiting()) {
            _ if self.socket.has_unread => false,
            (WaitState::Connecting | WaitState::Unacknowledged, _) => true,
            (_, Some(waiting)) => waiting != Waiting::No,
            (state, None) => state == WaitState::Unanswered && self.socket.last_sent.is_some(),
        }
    }

    fn may_be_idle(&self) -> bool {
        let has_asked = match self.state(self.seen) {
            WaitState::Connecting | WaitState::Unacknowledged => return false,
            state => state == WaitState::Unanswered && self.socket.last_sent.is_some(),
        };
        !has_asked && self.waiting() != Some(Waiting::Blocked)
    }

    fn state(&self, now: Time) -> WaitState {
        let SocketState { last_sent, last_received, bytes_received, .. } = self.socket;
        let (waited, trickled) =
            (now.since(self.progress.0), bytes_received.saturating_sub(self.progress.1));
        if self.socket.is_connecting {
            WaitState::Connecting
        } else if self.socket.has_unacknowledged {
            WaitState::Unacknowledged
        } else if trickled > 0 && last_received.is_some_and(|at| now.since(at) < waited / 2) {
            WaitState::Trickling { bytes_per_second: trickled as f64 / waited.as_secs_f64() }
        } else if last_received.is_none() || last_sent > last_received {
            WaitState::Unanswered
        } else {
            WaitState::MidAnswer
        }
    }

    /// `None` unless somebody has been waiting on it for long.
    pub fn long_wait(&self, now: Time) -> Option<Wait> {
        let is_long = now.since(self.progress.0) >= LONG_WAIT.0;
        (is_long && self.inspected != Time::default() && self.is_waited_on()).then(|| Wait {
            connection: self.socket.connection,
            owner: self.owner.clone(),
            since: self.progress.0,
            state: self.state(self.seen),
            may_be_idle: self.may_be_idle(),
        })
    }
}
