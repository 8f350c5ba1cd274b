//! What the shell and the model tell each other about single connections. All of it is plain data.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use crate::{Fault, Scope, Time};

/// A connection that a guarded program has dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The socket's cookie, which the kernel never uses again.
    pub id: u64,
    pub address: SocketAddr,
    pub scope: Scope,
}

/// One look at the kernel's sockets.
#[derive(Clone, Debug)]
pub struct Scan {
    pub sockets: Vec<SocketState>,
    /// If so, the connections that are not in it have closed.
    pub is_complete: bool,
    pub at: Time,
}

/// What TCP shows of one connection.
#[derive(Clone, Copy, Debug)]
pub struct SocketState {
    pub connection: Connection,
    pub is_connecting: bool,
    /// Bytes that were written, and that the peer has not acknowledged.
    pub has_unacknowledged: bool,
    /// Bytes that have come, and that the program has not read.
    pub has_unread: bool,
    /// Each byte counts once when it is first sent, and again when it is acknowledged.
    pub sending: u64,
    pub bytes_received: u64,
    pub last_sent: Option<Time>,
    pub last_received: Option<Time>,
    /// When anything last came from the peer, a bare acknowledgement included.
    pub last_heard: Time,
    pub round_trip: Duration,
}

/// The process that holds a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub pid: u32,
    pub program: Arc<str>,
    pub waiting: Waiting,
}

/// Whether a process is waiting to read from a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Waiting {
    No,
    /// Its event loop watches the connection, as Go's and Node's also do with an idle one.
    InEventLoop,
    /// One of its threads is blocked on it.
    Blocked,
}

/// Something for the shell to do about one connection.
#[derive(Clone, Debug, PartialEq)]
pub enum ConnectionOrder {
    /// Find its owner, perhaps send a keepalive probe, and answer with [`crate::Event::Inspected`].
    Inspect(Option<Keepalive>),
    /// End it with `ETIMEDOUT`, unless its last probe has been answered or nobody waits on it now.
    TimeOut,
    /// End it with `ECONNABORTED`. Its peer still acknowledges, so the kernel would not time it out.
    Abort(Fault),
}

/// The terms on which a keepalive probe is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keepalive {
    /// Otherwise it is also sent on an idle connection, to keep a NAT's entry alive.
    pub only_if_awaited: bool,
    /// A socket whose owner has chosen to wait longer than this is not probed.
    pub stall_timeout: Duration,
}

/// What the hooks report of a connection whose data is being retransmitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteStall {
    pub since: Time,
    /// Its next retransmission is reported before this.
    pub lapses: Time,
    /// The segments that it had sent before the stall, and how many of those it had to send again.
    pub earlier: (u32, u32),
    /// Its owner has set `TCP_USER_TIMEOUT`, and so has chosen how long to wait.
    pub has_own_timeout: bool,
}

/// When the hooks are to end a stalled write. Its first retransmission from `deadline` on is its
/// last chance. The kernel doubles their gaps, so there are two ways to bring that one closer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteCut {
    pub deadline: Time,
    /// Add a retransmission at the deadline, which takes the agent's reaching the socket itself.
    pub adds_retransmission: bool,
    /// Or else put the one before it off until then. That would delay a connection whose peer is
    /// back, so it is done only while the agent's dials fail.
    pub delays_retransmission: bool,
}

/// A connection that has made next to no progress for a while, and that somebody waits on.
#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub connection: Connection,
    /// `None` where the agent may not look into other processes.
    pub owner: Option<Owner>,
    pub since: Time,
    pub state: WaitState,
    /// It looks the same as an idle connection in a pool, or a watch that is rightly quiet.
    pub may_be_idle: bool,
}

/// What TCP shows of a wait.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitState {
    Connecting,
    Unacknowledged,
    /// What was sent has been acknowledged, and nothing has come back since.
    Unanswered,
    /// Data came last, and has stopped.
    MidAnswer,
    Trickling {
        bytes_per_second: f64,
    },
}
