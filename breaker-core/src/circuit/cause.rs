//! Why a circuit is in its state. The agent puts it into words, and other code can branch on it.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use crate::Fault;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Cause {
    /// The circuit has been Closed since it was made.
    #[default]
    Initial,

    Streak {
        failures: u32,
        last: Fault,
    },
    BucketFull {
        threshold: f64,
        last: Fault,
    },
    FailureRate {
        failures: u64,
        calls: u64,
        window: Duration,
        last: Fault,
    },
    /// The upstream sent `Retry-After`.
    PauseRequested {
        wait: Duration,
        by: Fault,
    },
    TrialFailed(Fault),
    ProbesFailed {
        probes: u32,
        last: Fault,
    },
    /// Several connections were accepted, and none was answered for so long.
    Unanswered(Duration),
    /// Clients met this for so long, and so did the agent's own dials.
    Confirmed {
        lasted: Duration,
        fault: Fault,
    },
    /// Pods of this many workloads have each tripped the address.
    Quorum {
        workloads: usize,
        last: Fault,
    },
    /// The pod met this once, and other pods had found the address dead already.
    Corroborated(Fault),
    /// A backend is avoided from its first failed dial, before its circuit opens.
    DialFailed(Fault),
    /// Or from when a connection of this pod or of a neighbour has met this there.
    Ejected(Fault),

    TrialsPassed(u32),
    ProbesPassed(u32),
    /// A handshake that was no trial completed after all.
    HandshakeCompleted,
    /// The proxy, a probe or a recheck got through.
    AgentReached,
    PodReached,
    /// A backend of the Service has answered a dial from inside the pod.
    BackendAnswered,
    /// The backend has left its Service, or the pod has stopped calling that.
    Lapsed,
    /// A server that had been silent has said something.
    Answered,
    /// The endpoint's name has left the addresses that were open.
    NameMoved,
    LivenessIgnored,

    ForcedOpen,
    ForcedClosed,
    ForceExpired,
    Reset,

    /// The endpoint takes its state from this address.
    Address(SocketAddr, Arc<Cause>),
    /// The address is refused on behalf of its endpoint.
    EndpointOpen(Arc<Cause>),
}

impl Cause {
    /// The failure that opened the circuit, if one did.
    pub fn fault(&self) -> Option<&Fault> {
        match self {
            Self::Streak { last, .. }
            | Self::BucketFull { last, .. }
            | Self::FailureRate { last, .. }
            | Self::PauseRequested { by: last, .. }
            | Self::TrialFailed(last)
            | Self::Corroborated(last)
            | Self::ProbesFailed { last, .. }
            | Self::Confirmed { fault: last, .. }
            | Self::Quorum { last, .. } => Some(last),
            Self::Unanswered(_) => Some(&Fault::Silence),
            Self::Address(_, cause) | Self::EndpointOpen(cause) => cause.fault(),
            _ => None,
        }
    }
}
