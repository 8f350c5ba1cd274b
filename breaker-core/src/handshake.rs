//! What a TCP handshake says about its address, also while it is still pending.
//!
//! curl, git and cargo make too few connections to trip a circuit by their endings alone. So a
//! pending handshake fails once per `connect_timeout`.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
};

use crate::{Fault, Observation, PodId, Policy, Stamp, Time};

/// Beyond this many, a pending handshake counts only when it ends.
const MAX_PENDING: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Handshake {
    /// Tells one pending handshake from another.
    pub id: u64,
    pub address: SocketAddr,
    pub pod: Option<PodId>,
    pub started: Time,
    /// Its stamp for the address's own circuit.
    pub shared: Stamp,
    /// Its stamp for the pod's circuit.
    pub own: Stamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Established,
    Reset,
    IcmpError,
    TimedOut,
    Abandoned,
    Void,
}

/// The handshakes that succeeded without the agent being told.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Successes {
    /// The running total of the pod, or of everyone.
    pub total: u64,
    pub latest: Time,
    pub latest_of_any_pod: Time,
}

impl Ending {
    pub(crate) fn observe(self, started: Time, ended: Time, policy: &Policy) -> Observation {
        let slow = ended.since(started) >= policy.patience();
        Observation::Fault(match self {
            Self::Established => return Observation::Success,
            Self::Void => return Observation::Void,
            Self::Abandoned if !slow => return Observation::Void,
            Self::Abandoned => Fault::Timeout("connect abandoned by the client".into()),
            Self::TimedOut => connect_timeout(),
            Self::Reset => Fault::Network("connection reset".into()),
            Self::IcmpError if slow => Fault::Timeout("unreachable (ICMP error)".into()),
            Self::IcmpError => Fault::Network("unreachable (ICMP error)".into()),
        })
    }
}

pub(crate) fn connect_timeout() -> Fault {
    Fault::Timeout("connect timeout".into())
}

/// The handshakes being timed.
#[derive(Debug, Default)]
pub(crate) struct Pending {
    by_id: HashMap<u64, Entry>,
    timers: BTreeSet<(Time, u64)>,
}

#[derive(Debug)]
struct Entry {
    handshake: Handshake,
    due: Time,
    /// Its slowness has been judged, so a slow ending adds nothing.
    judged: bool,
}

impl Pending {
    pub fn watch(&mut self, handshake: Handshake, due: Time) {
        if self.by_id.len() < MAX_PENDING && !self.by_id.contains_key(&handshake.id) {
            self.insert(Entry { handshake, due, judged: false });
        }
    }

    pub fn watch_again(&mut self, handshake: Handshake, due: Time) {
        self.insert(Entry { handshake, due, judged: true });
    }

    fn insert(&mut self, entry: Entry) {
        self.timers.insert((entry.due, entry.handshake.id));
        self.by_id.insert(entry.handshake.id, entry);
    }

    /// Stops timing it, and says whether it has been judged already.
    pub fn end(&mut self, id: u64) -> bool {
        self.by_id.remove(&id).is_some_and(|entry| {
            self.timers.remove(&(entry.due, id));
            entry.judged
        })
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Handshake> {
        let &(_, id) = self.timers.first().filter(|(due, _)| *due <= now)?;
        self.timers.pop_first();
        self.by_id.remove(&id).map(|entry| entry.handshake)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.timers.first().map(|&(due, _)| due)
    }
}
