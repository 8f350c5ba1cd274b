//! Signs of an outage that are too weak to count as failures, in one scope of one address.
//!
//! A connection that stalls may be on a lossy link, one that gets no answer may have met a busy
//! server, and one lost SYN is only a lost packet. So each of these is only a reason for the agent
//! to dial the address itself. The circuit trips if the sign has lasted, and those dials fail too.

use std::{collections::BTreeMap, time::Duration};

use crate::{Fault, Time};

/// Only the oldest stall matters. The others are kept to take its place.
const MAX_STALLS: usize = 64;
/// A silent connection that has not been reported for so long has ended.
const STILL_WAITING: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub(crate) struct Suspicion {
    /// By the socket's id: since when it has stalled, and when that lapses without another report.
    stalls: BTreeMap<u64, (Time, Time)>,
    silence: Option<Silence>,
    /// The first handshake that has lost a SYN or failed since the last success, where steering
    /// is possible. The agent dials in the place of the clients that it sends elsewhere.
    lost: Option<(Time, Fault)>,
    /// When the address last took a handshake from the agent or from this scope.
    reached: Time,
    /// When it last answered either.
    answered: Time,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Silence {
    pub tls: bool,
    pub since: Time,
    seen: Time,
    /// It outlasts its connections, so that clients that keep giving up are heard too.
    lapses: Time,
}

impl Suspicion {
    pub fn on_stalled(&mut self, id: u64, since: Time, lapses: Time) {
        if self.stalls.len() < MAX_STALLS || self.stalls.contains_key(&id) {
            self.stalls.insert(id, (since, lapses));
        }
    }

    pub fn on_stall_ended(&mut self, id: u64) {
        self.stalls.remove(&id);
    }

    pub fn on_silent(&mut self, tls: bool, since: Time, lapses: Time, now: Time) {
        // A connection that is older than the last answer is waiting for a reason of its own.
        if since >= self.answered {
            let since = self.silence.map_or(since, |known| known.since.min(since));
            self.silence = Some(Silence { tls, since, seen: now, lapses });
        }
    }

    pub fn on_lost(&mut self, started: Time, fault: Fault) {
        if started >= self.reached {
            self.lost.get_or_insert((started, fault));
        }
    }

    /// A stall that goes on is reported again, and then counts from here.
    pub fn on_reached(&mut self, at: Time) {
        if at > self.reached {
            self.reached = at;
            self.stalls.retain(|_, &mut (since, _)| since > at);
            self.lost.take_if(|&mut (since, _)| since < at);
        }
    }

    pub fn on_answered(&mut self, at: Time) {
        self.answered = self.answered.max(at);
        self.silence.take_if(|silence| silence.since < at);
    }

    pub fn on_deadline(&mut self, now: Time) {
        self.stalls.retain(|_, &mut (_, lapses)| now < lapses);
        self.silence.take_if(|silence| now >= silence.lapses);
    }

    pub fn deadline(&self) -> Option<Time> {
        let stalls = self.stalls.values().map(|&(_, lapses)| lapses);
        stalls.chain(self.silence.map(|silence| silence.lapses)).min()
    }

    pub fn clear(&mut self) {
        *self = Self { reached: self.reached, answered: self.answered, ..Self::default() };
    }

    pub fn stalled_since(&self) -> Option<Time> {
        self.stalls.values().map(|&(since, _)| since.max(self.reached)).min()
    }

    pub fn silence(&self) -> Option<Silence> {
        self.silence
    }

    pub fn lost(&self) -> Option<&(Time, Fault)> {
        self.lost.as_ref()
    }
}

impl Silence {
    pub fn is_still_waiting(&self, now: Time) -> bool {
        now.since(self.seen) <= STILL_WAITING
    }
}
