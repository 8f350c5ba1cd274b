//! Ends client connections that are idle, slow to send their headers, or not reading.
//!
//! hyper's own header timeout sets a new timer for each request, and cannot tell an idle connection
//! from a slow one. So the socket counts its reads and writes, and one [`PeerTimer`] does the rest.

use std::{
    cell::Cell,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::time::Instant;

use crate::{
    config::Limits,
    net::{Drain, Meter},
    timer::PeerTimer,
};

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

    pub fn begin_request(&self, http2: bool) {
        self.running.set(self.running.get() + 1);
        self.meter.set_http2(http2);
    }

    pub fn end_request(&self) {
        self.running.set(self.running.get() - 1);
        self.reads_when_done.set(Some(self.meter.reads()));
    }

    pub fn set_backed_up(&self, flag: &mut bool, backed_up: bool) {
        self.backed_up.set(
            self.backed_up.get() + u32::from(backed_up)
                - u32::from(std::mem::replace(flag, backed_up)),
        );
    }

    fn phase(&self) -> Phase {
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
enum Phase {
    Headers { done: Option<u32> },
    Busy,
    Sending { writes: u32 },
    Idle { done: u32, writes: u32 },
}

pub enum Expiry {
    Idle,
    Stuck,
}

pub struct Watchdog {
    limits: Limits,
    phase: Phase,
    since: Instant,
    drain: Drain,
    /// When to look next at what a slow reader has taken.
    next_sample: Option<Instant>,
    timer: PeerTimer,
}

impl Watchdog {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            phase: Phase::Headers { done: None },
            since: Instant::now(),
            drain: Drain::new(Instant::now()),
            next_sample: None,
            timer: PeerTimer::default(),
        }
    }

    /// Call it after each poll of the connection.
    pub fn poll(&mut self, cx: &mut Context<'_>, activity: &Activity) -> Poll<Expiry> {
        let phase = activity.phase();
        if phase != self.phase {
            (self.phase, self.since, self.next_sample) = (phase, Instant::now(), None);
        }
        loop {
            let (limit, expiry) = match phase {
                Phase::Headers { .. } => (self.limits.header_timeout, Some(Expiry::Stuck)),
                Phase::Sending { .. } => (self.limits.stall_timeout, Some(Expiry::Stuck)),
                Phase::Idle { .. } => (self.limits.idle_timeout, Some(Expiry::Idle)),
                // HTTP/2 streams run in tasks of their own, and can back up without waking this one.
                Phase::Busy => (self.limits.stall_timeout, None),
            };
            let deadline = self.since + limit;
            // The end of a response may still be in the socket's buffer when the connection looks idle.
            if matches!(phase, Phase::Sending { .. } | Phase::Idle { .. }) {
                let sample_at = *self.next_sample.get_or_insert(self.since + limit / 4);
                ready!(self.timer.poll_until(cx, sample_at.min(deadline)));
                self.drain.sample(&activity.meter);
                self.next_sample = Some(Instant::now() + limit / 4);
                self.since = self.since.max(self.drain.moved());
                if sample_at < deadline || self.since + limit > deadline {
                    continue;
                }
            }
            ready!(self.timer.poll_until(cx, deadline));
            self.since = Instant::now();
            if let Some(expiry) = expiry {
                return Poll::Ready(expiry);
            }
        }
    }
}
