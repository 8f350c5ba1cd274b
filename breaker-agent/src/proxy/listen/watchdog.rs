//! The watchdog ends client connections that are idle, slow to send their headers, or not reading.
//!
//! hyper's own header timeout sets a new timer for each request, and cannot tell an idle connection
//! from a slow one. So the socket counts its reads and writes, and one [`PeerTimer`] does the rest.

use std::task::{Context, Poll, ready};

use tokio::time::Instant;

use crate::{
    config::Limits,
    net::Drain,
    proxy::activity::{Activity, Phase},
    timer::PeerTimer,
};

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
    /// Starts the clock for the first request's headers.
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
