//! Has the kernel send one keepalive probe on somebody else's socket.
//!
//! The socket's own options are put back a moment later. Turning keepalive on for good was rejected:
//! it would go on cutting while the agent is paused or gone, and would cut idle connections too.

use std::{io, time::Duration};

use breaker_common::Timeouts;
use socket2::{Socket, TcpKeepalive};

/// The kernel's timer has fired by then.
pub const SENT: Duration = Duration::from_millis(25);

/// Dropping it puts the options back.
pub struct Probe {
    socket: Socket,
    own: Timeouts,
}

impl Probe {
    /// `None` if the socket's owner has set timeouts of its own.
    pub fn prepare(socket: Socket, stall_timeout: Duration) -> Option<Self> {
        let own = Timeouts {
            user_timeout_millis: socket
                .tcp_user_timeout()
                .ok()?
                .map_or(0, |it| it.as_millis() as u64),
            keepalive: socket.keepalive().ok()?,
            idle_secs: socket.tcp_keepalive_time().ok()?.as_secs(),
            interval_secs: socket.tcp_keepalive_interval().ok()?.as_secs(),
            probes: socket.tcp_keepalive_retries().ok()?.into(),
        };
        (!own.are_owners_choice(stall_timeout.as_secs())).then(|| Self { socket, own })
    }

    /// If this is `final`, and the probe before it is still unanswered, the kernel ends the
    /// connection with `ETIMEDOUT` instead. So a peer that has answered cannot be cut by mistake.
    pub fn send(&self, is_final: bool) -> io::Result<()> {
        if is_final {
            self.socket.set_tcp_user_timeout(Some(Duration::from_millis(1)))?;
        }
        // The connection has been quiet for longer than this, so the timer fires at once.
        self.socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(1)))
    }

    pub fn has_ended_it(&self) -> bool {
        self.socket.peer_addr().is_err()
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let idle = TcpKeepalive::new().with_time(Duration::from_secs(self.own.idle_secs));
        _ = self.socket.set_tcp_user_timeout(None);
        _ = self.socket.set_tcp_keepalive(&idle);
        _ = self.socket.set_keepalive(self.own.keepalive);
    }
}
