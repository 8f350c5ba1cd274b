//! This module records what a client's connection is doing. Its requests and its socket update the
//! counts, and the watchdog reads from them which time limit applies.

use std::{cell::Cell, sync::Arc};

use crate::net::Meter;

/// What a connection is doing.
#[derive(Default)]
pub struct Activity {
    pub meter: Arc<Meter>,
    running: Cell<u32>,
    /// Responses that have given hyper a frame, and have not been asked for the next.
    backed_up: Cell<u32>,
    /// The count of reads when the last request ended. `None` before the first.
    reads_when_done: Cell<Option<u32>>,
}

impl Activity {
    /// Whether an HTTP/1 client has yet to take what it was sent. HTTP/2 has flow control for that.
    pub fn is_blocked(&self) -> bool {
        !self.meter.is_http2() && self.meter.is_blocked()
    }

    /// Counts a request whose headers have arrived.
    pub fn begin_request(&self, http2: bool) {
        self.running.set(self.running.get() + 1);
        self.meter.set_http2(http2);
    }

    /// Counts a request whose response has been sent or dropped.
    pub fn end_request(&self) {
        self.running.set(self.running.get() - 1);
        self.reads_when_done.set(Some(self.meter.reads()));
    }

    /// Records whether one response waits for the client. `flag` is that response's own state.
    pub fn set_backed_up(&self, flag: &mut bool, backed_up: bool) {
        self.backed_up.set(
            self.backed_up.get() + u32::from(backed_up)
                - u32::from(std::mem::replace(flag, backed_up)),
        );
    }

    /// Returns what the connection is waiting for now.
    pub fn phase(&self) -> Phase {
        let (reads, writes) = (self.meter.reads(), self.meter.writes());
        match self.reads_when_done.get() {
            _ if self.backed_up.get() > 0 => Phase::Sending { writes },
            _ if self.running.get() > 0 => Phase::Busy,
            // HTTP/2 reads between requests, for its pings.
            Some(done) if done == reads || self.meter.is_http2() => Phase::Idle { done, writes },
            done => Phase::Headers { done },
        }
    }
}

/// The clock restarts whenever this changes, so each holds the counts that mean progress.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Headers { done: Option<u32> },
    Busy,
    Sending { writes: u32 },
    Idle { done: u32, writes: u32 },
}
