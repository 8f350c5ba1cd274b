//! What the model can be told. All of it is plain data.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use crate::{
    Answer, Ending, EndpointId, Handshake, NeverRefuse, Observation, Pod, PodId, Policy, Probe,
    Round, Scope, ServicePort, Stamp, Successes, Time, UpstreamId,
};

#[derive(Clone, Debug)]
pub enum Event {
    /// Replaces the layout. An endpoint whose id remains keeps its circuit.
    Configured(Box<Layout>),
    /// These endpoints' names now resolve to these addresses.
    Resolved(Vec<(EndpointId, Vec<SocketAddr>)>),
    /// Whether this host has a route to an address.
    Routable(SocketAddr, bool),
    PodAdded(Pod),
    /// Frees the pod's circuits. A verdict that it helped to reach stands.
    PodRemoved(PodId),
    /// These ports of ClusterIPs have opted in or changed, or with `None` are gone.
    Services(Vec<(SocketAddr, Option<Arc<ServicePort>>)>),
    /// A round of [`crate::Plan::dials`] has ended. `steered` is the running total of the pod's
    /// steered connects to the Service.
    Dialled {
        service: SocketAddr,
        pod: PodId,
        round: Round,
        steered: u64,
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
    /// The agent's own dial has ended. `successes` are those of the address's shared scope.
    Rechecked {
        address: SocketAddr,
        ending: Ending,
        took: Duration,
        successes: Successes,
    },
    /// The agent has asked a silent address itself.
    Asked {
        address: SocketAddr,
        answer: Answer,
    },
    /// The proxy or a probe got through to an address.
    Reached(SocketAddr),

    /// An established connection has had nothing acknowledged. That holds until `lapses`.
    Stalled {
        connection: Connection,
        lapses: Time,
    },
    StallEnded(Connection),
    /// All that a connection has sent was acknowledged, and nothing has come back.
    Silent {
        connection: Connection,
        tls: bool,
    },
    /// A connection to this address got data at this time.
    Answered(SocketAddr, Time),
    /// A guarded program has looked this name up, and got these addresses.
    Named(String, Vec<IpAddr>),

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
        probe: Probe,
        next_due: Time,
    },

    /// It is ignored if [`crate::Tables::check`] has an objection.
    Command(Target, Command),
    /// While paused the circuits run as usual, but the pools skip nothing.
    Paused(bool),
}

/// An established connection that waits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Connection {
    pub id: u64,
    pub address: SocketAddr,
    pub scope: Scope,
    pub since: Time,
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
