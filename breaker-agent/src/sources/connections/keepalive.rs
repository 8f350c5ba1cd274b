//! Has the kernel send keepalive probes on somebody else's socket.
//!
//! The agent may be killed at any moment, so no setting is ever one that could end a connection
//! early. A probed socket allows 127 unanswered probes, 90 s apart, which is longer than the kernel's
//! defaults. A socket that had no useful keepalive is left so, which keeps a NAT's entry alive.

use std::{io, time::Duration};

use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::survey::Namespace;

/// The kernel's timer has fired by then.
pub const TIMER_FIRED: Duration = Duration::from_millis(25);
/// The idle time, the interval and the count of a socket that the agent has probed.
const OURS: (u64, u64, u32) = (1, 90, 127);
/// Those of libraries that turn keepalive on unasked: the kernel's own, as libpq and Java leave them;
/// libcurl's; three of Go's; and that of Node's `fetch()`.
const STOCK: [(u64, u64, u32); 6] =
    [(7200, 75, 9), (60, 60, 9), (15, 15, 9), (30, 15, 9), (30, 30, 9), (60, 1, 10)];
/// A keepalive that waits so many seconds for its first probe keeps no NAT's entry alive.
const TOO_LATE: u64 = 7200;

/// A socket's own settings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timeouts {
    has_user_timeout: bool,
    is_on: bool,
    /// The keepalive's idle time and interval in seconds, and its count.
    times: (u64, u64, u32),
}

impl Timeouts {
    /// Reads them.
    pub fn of(socket: &Socket) -> io::Result<Self> {
        Ok(Self {
            has_user_timeout: socket.tcp_user_timeout()?.is_some(),
            is_on: socket.keepalive()?,
            times: (
                socket.tcp_keepalive_time()?.as_secs(),
                socket.tcp_keepalive_interval()?.as_secs(),
                socket.tcp_keepalive_retries()?,
            ),
        })
    }

    /// Those that a namespace's sysctls give every socket.
    pub fn usual(namespace: Option<Namespace>) -> Option<Self> {
        Self::of(
            &Namespace::socket(namespace, || Socket::new(Domain::IPV4, Type::STREAM, None)).ok()?,
        )
        .ok()
    }

    /// Whether the owner has chosen for itself how long to wait for a peer that has vanished.
    ///
    /// Nobody chose a library's or a sysctl's times, so they do not count, unless they give up sooner
    /// than we would, as npm's do. Our probes would only put that end off.
    pub fn are_owners_choice(&self, usual: Option<Self>, stall_timeout: Duration) -> bool {
        let (idle, interval, count) = self.times;
        // A library that sets only some of the three leaves the others to the sysctls.
        let usual = usual.map_or(STOCK[0], |usual| usual.times);
        let is_stock = STOCK.into_iter().any(|stock| {
            (idle == stock.0 || idle == usual.0)
                && (interval == stock.1 || interval == usual.1)
                && (count == stock.2 || count == usual.2)
        });
        let is_impatient = idle + interval * u64::from(count) <= stall_timeout.as_secs();
        self.has_user_timeout || (self.is_on && self.times != OURS && (!is_stock || is_impatient))
    }

    /// `None` if the agent's own keepalive serves the socket better than this one.
    pub fn worth_restoring(self) -> Option<Self> {
        (self.is_on && self.times != OURS && self.times.0 < TOO_LATE).then_some(self)
    }
}

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Sends one probe. The connection has been quiet for longer than our idle time, so the timer fires
/// as soon as that is set, which therefore comes last.
pub fn probe(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_interval(seconds(OURS.1)).with_retries(OURS.2),
    )?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(seconds(OURS.0)))
}

/// Puts back what [`probe`] has replaced, unless the owner has changed it since.
pub fn restore(socket: &Socket, own: Timeouts) {
    if Timeouts::of(socket).is_ok_and(|found| found.times == OURS) {
        let (idle, interval, count) = own.times;
        let times = TcpKeepalive::new().with_time(seconds(idle)).with_interval(seconds(interval));
        _ = socket.set_tcp_keepalive(&times.with_retries(count));
    }
}

/// The end of a connection whose last probe is unanswered. The kernel checks that itself, so a peer
/// that has answered after all cannot be cut by mistake. Dropping this takes the timeout back.
pub struct TimeOut(Socket);

impl TimeOut {
    /// It takes effect within [`TIMER_FIRED`].
    pub fn begin(socket: Socket) -> Option<Self> {
        Timeouts::of(&socket).ok().filter(|found| !found.has_user_timeout)?;
        let cut = Self(socket);
        cut.0.set_tcp_user_timeout(Some(Duration::from_millis(1))).ok()?;
        probe(&cut.0).ok().map(|()| cut)
    }

    /// Whether the connection is gone.
    pub fn has_ended_it(&self) -> bool {
        self.0.peer_addr().is_err()
    }
}

impl Drop for TimeOut {
    fn drop(&mut self) {
        _ = self.0.set_tcp_user_timeout(None);
    }
}
