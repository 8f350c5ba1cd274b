//! A TCP handshake as the kernel reports it, and the callers whom its outcome speaks for.

use std::{net::SocketAddr, time::Duration};

use crate::{PodId, Stamp, Time};

/// Callers who share a path to an address, and therefore a circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    /// The processes in the agent's own network namespace or, on a node, the node as a whole.
    Shared,
    Pod(PodId),
    /// Another network namespace, by its cookie. It has routes and a firewall of its own.
    Namespace(u64),
}

/// One `connect()` of a guarded program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Handshake {
    /// Tells one waiting handshake from another.
    pub id: u64,
    pub address: SocketAddr,
    pub scope: Scope,
    pub started: Time,
    /// Its stamp for the circuit of its scope.
    pub stamp: Stamp,
}

impl Handshake {
    /// The kernel gives one up after 127 s by default. One that seems older was lost sight of.
    pub(crate) const LONGEST: Duration = Duration::from_secs(180);
}

/// The handshakes that succeeded without the agent being told.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Successes {
    /// The running total in one scope.
    pub total: u64,
    /// The latest in that scope.
    pub latest: Time,
    /// The latest in the shared scope, which takes in every pod's.
    pub latest_shared: Time,
}
