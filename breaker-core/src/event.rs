//! What the model can be told. All of it is plain data.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use crate::{
    Check, Connection, Ending, EndpointId, Fault, Handshake, HostPattern, NeverRefuse, Observation,
    Owner, Pod, PodId, Policy, ProbeResult, Route, Scope, ServicePort, Stamp, Successes, Time,
    Trace, Traced, UpstreamId, WriteStall,
};

/// Something that has happened outside the model.
#[derive(Clone, Debug)]
pub enum Event {
    /// Replaces the layout. An endpoint whose id remains keeps its circuit.
    Configured(Box<Layout>),
    /// These endpoints' names now resolve to these addresses.
    Resolved(Vec<(EndpointId, Vec<SocketAddr>)>),
    /// How this host reaches an address.
    Routed(SocketAddr, Route),
    PodAdded(Pod),
    /// Frees the pod's circuits. A verdict that it helped to reach stands.
    PodRemoved(PodId),
    /// These ports of ClusterIPs are new or have changed, or with `None` are gone.
    Services(Vec<(SocketAddr, Option<Arc<ServicePort>>)>),
    /// The pods with these addresses are no longer endpoints of any Service.
    Departed(Vec<IpAddr>),
    /// The answer to one [`Trace`].
    Traced(Trace, Traced),
    /// One of [`crate::Plan::checks`] has ended. The agent made its dials from the scope `from`,
    /// which is the shared one if it could not enter the one that was asked for.
    Checked {
        check: Check,
        from: Scope,
        /// `None` if it could not be dialled.
        ending: Option<Ending>,
        took: Duration,
    },
    /// A handshake is a trial that has just begun, or has had to send its SYN again.
    HandshakePending(Handshake),
    HandshakeEnded {
        handshake: Handshake,
        ending: Ending,
        at: Time,
        successes: Successes,
    },
    /// Some reports were lost, perhaps the endings of waiting handshakes. Those that still wait
    /// will say so again at their next retransmission.
    HandshakesLost,
    /// A handshake that was let by only because enforcement is off has ended.
    Unrefused {
        handshake: Handshake,
        ending: Ending,
        at: Time,
    },
    /// So has a proxied request, which would have gone to an alternative or else been rejected.
    Unrejected {
        endpoint: EndpointId,
        has_alternative: bool,
        observation: Observation,
        took: Duration,
    },
    /// The proxy or a probe got through to an address.
    Reached(SocketAddr),
    /// The proxy's connect to an endpoint has timed out, at every address.
    Unreached(EndpointId, Time),
    /// The proxy dialled this address first, and another of the same name answered sooner.
    Outrun(SocketAddr),
    /// A request or a probe has ended at one of an endpoint's several addresses. Successes are
    /// reported only for an address that has been failing.
    Served {
        address: SocketAddr,
        failed: bool,
    },
    /// What an established connection has sent is not being acknowledged.
    Stalled(Connection, WriteStall),
    /// It was acknowledged after all.
    StallEnded(Connection),
    /// The connection has closed with its data still not acknowledged.
    StallClosed(Connection),
    /// The answer to [`crate::ConnectionOrder::Inspect`]. `probed` is when a keepalive probe went out.
    Inspected {
        id: u64,
        owner: Option<Owner>,
        probed: Option<Time>,
    },
    /// An established connection has ended badly: it was cut, or its peer reset it.
    Broken(SocketAddr, Scope, Fault),
    /// A guarded program has sent a DNS query for this name.
    Queried(String),
    /// A guarded program has looked this name up, and got these addresses, or perhaps none.
    Named(String, Vec<IpAddr>),
    /// A guarded program's resolver has answered with a server failure.
    LookupFailed(String),
    /// A proxied request has claimed an endpoint's trial slot.
    TrialBegan(EndpointId, Stamp),
    /// A proxied request has failed, or was a trial. Other successes are not reported one by one,
    /// and `successes` is their running total.
    RequestEnded {
        endpoint: EndpointId,
        stamp: Stamp,
        observation: Observation,
        successes: u64,
    },
    Probed {
        endpoint: EndpointId,
        probe: ProbeResult,
        next_due: Time,
    },

    /// It is ignored if [`crate::Tables::check`] has an objection.
    Command(Target, Command),
    /// While paused the circuits run as usual, but the pools skip nothing.
    Paused(bool),
}

/// What there is to guard.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub upstreams: Vec<UpstreamSpec>,
    /// For addresses that no endpoint resolves to.
    pub defaults: Policy,
    pub discover: bool,
    pub never_refuse: NeverRefuse,
    /// If pods are told apart, how many workloads must trip an address for the whole node.
    pub quorum: Option<usize>,
    /// Some clients are only forwarded, so their handshakes are never seen.
    pub gateway: bool,
    /// A connect to an address that is down may go to another address of the same name.
    pub steer_within_names: bool,
    /// `max_wait` for some destinations. Of those that match an address, the last one counts.
    pub max_waits: Vec<(HostPattern, Duration)>,
    /// An outage that has ended is kept for a job's report, and a later failure adds to it.
    pub keeps_outages: bool,
}

#[derive(Clone, Debug)]
pub struct UpstreamSpec {
    pub id: UpstreamId,
    pub min_pool_size: usize,
    /// The most endpoints of the default pool whose own circuits may have tripped at a time.
    pub max_open: Option<usize>,
    /// A connect to an endpoint that is down may go to another.
    pub steer: bool,
    pub endpoints: Vec<EndpointSpec>,
}

#[derive(Clone, Debug)]
pub struct EndpointSpec {
    pub id: EndpointId,
    pub fallback: bool,
    pub probed: bool,
    pub policy: Arc<Policy>,
    /// It is empty while the name is not resolved.
    pub addresses: Vec<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Endpoint(EndpointId),
    Address(SocketAddr),
}

/// An operator overrules a circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Hold the circuit Open until then.
    ForceOpen(Time),
    /// Hold it Closed until then, and with an endpoint its addresses too.
    ForceClosed(Time),
    /// Return to automatic and Closed, and with an endpoint its addresses too.
    Reset,
}
