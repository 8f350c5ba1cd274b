//! The agent's own dials to addresses that handshakes hold open.
//!
//! Without them, recovery waits for a client to come by after the backoff. A recheck is only the
//! first half of a TCP handshake.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    time::Duration,
};

use breaker_core::{Ending, Time};
use tokio::{task::spawn_local, time::Instant};

use crate::{
    clock,
    event::{Event, Events},
    net::{Dialer, Failure},
    timer::within,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// The least time between any two dials, which makes at most 100 a second.
const SPACING: Duration = Duration::from_millis(10);
/// With many addresses open, each gets this share of a round. It is more than `SPACING`, so that
/// an address that has just opened finds room.
const SHARE: Duration = Duration::from_micros(12_500);
/// A dial outlasts a short `connect_timeout`, so that a slow link is not taken for a dead one. The
/// upper bound limits the sockets that wait at once.
const LIFETIME: (Duration, Duration) = (Duration::from_secs(4), Duration::from_secs(10));

pub struct Rechecks {
    dialer: Dialer,
    events: Events,
    /// When each address is next due, and how long its dials may take.
    wanted: HashMap<SocketAddr, (Time, Duration)>,
    queue: BTreeSet<(Time, SocketAddr)>,
    not_before: Time,
}

impl Rechecks {
    pub fn new(dialer: Dialer, events: Events) -> Self {
        let (wanted, queue, not_before) = Default::default();
        Self { dialer, events, wanted, queue, not_before }
    }

    /// Starts dialling an address at once, given its `connect_timeout`, or stops with `None`.
    pub fn set(&mut self, address: SocketAddr, connect_timeout: Option<Duration>) {
        if let Some((due, _)) = self.wanted.remove(&address) {
            self.queue.remove(&(due, address));
        }
        if let Some(timeout) = connect_timeout {
            self.schedule(address, clock::now(), timeout.clamp(LIFETIME.0, LIFETIME.1));
        }
    }

    /// Starts the dial that is due, if there is one, and says when the next is.
    pub fn dial_due(&mut self, now: Time) -> Option<Time> {
        if self.next_due()? <= now {
            let (_, address) = self.queue.pop_first()?;
            let (_, lifetime) = self.wanted[&address];
            let round = SHARE.saturating_mul(self.wanted.len() as u32).max(INTERVAL);
            self.schedule(address, now + round, lifetime);
            self.not_before = now + SPACING;
            spawn_local(dial(self.dialer.clone(), address, lifetime, self.events.clone()));
        }
        self.next_due()
    }

    fn next_due(&self) -> Option<Time> {
        self.queue.first().map(|&(due, _)| due.max(self.not_before))
    }

    fn schedule(&mut self, address: SocketAddr, due: Time, lifetime: Duration) {
        self.wanted.insert(address, (due, lifetime));
        self.queue.insert((due, address));
    }
}

async fn dial(dialer: Dialer, address: SocketAddr, lifetime: Duration, events: Events) {
    let started = Instant::now();
    let result = within(lifetime, dialer.half_connect(address)).await;
    let ending =
        match result.map(|result| result.map_err(|error| Failure::of_connect(&error, address))) {
            Some(Ok(())) => Ending::Established,
            Some(Err(Failure::Refused)) => Ending::Reset,
            Some(Err(Failure::Unreachable(_))) => Ending::IcmpError,
            Some(Err(Failure::ConnectTimeout)) | None => Ending::TimedOut,
            Some(Err(_)) => Ending::Void,
        };
    events.send(Event::Rechecked { address, ending, took: started.elapsed() }).await;
}
