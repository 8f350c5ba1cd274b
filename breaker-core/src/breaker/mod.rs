//! All circuits together. Inputs are `on_*`; work comes back from [`Breaker::poll_actions`].
//!
//! An input changes circuits and marks them dirty. `settle` then works out what follows for the
//! other level, the pools and the kernel, so that each of those rules is written once.

mod control;
mod handshakes;
mod layout;
mod report;
mod settle;
mod timers;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::SocketAddr,
    sync::Arc,
};

pub use control::{Command, CommandError, Target};
pub use handshakes::MAX_DISCOVERED;
pub use layout::{EndpointSpec, Layout, UpstreamSpec};
pub use report::AddressReport;
use timers::Timers;

use crate::{
    Circuit, EndpointId, Gate, Liveness, Observation, Pod, PodId, Policy, Probe, Report, Rotation,
    Stamp, State, Successes, Time, UpstreamId, address::Address, handshake::Pending,
    pool::Standing,
};

/// Work for the caller, to be done in order.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    SetGate {
        address: SocketAddr,
        pod: Option<PodId>,
        gate: Gate,
    },
    RemoveGate {
        address: SocketAddr,
        pod: Option<PodId>,
    },
    /// What the proxy needs to know of an endpoint besides its place in the rotation.
    SetEndpoint {
        id: EndpointId,
        generation: u32,
        tripped: Vec<SocketAddr>,
    },
    SetRotation {
        id: UpstreamId,
        rotation: Rotation,
    },
    Announce(Transition),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Transition {
    pub subject: Subject,
    pub from: State,
    pub to: Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Endpoint(EndpointId),
    Address(SocketAddr, Option<PodId>),
}

#[derive(Debug)]
pub struct Breaker {
    settings: layout::Settings,
    /// The policy of discovered addresses.
    discovery: Arc<Policy>,
    paused: bool,
    upstreams: HashMap<UpstreamId, Upstream>,
    endpoints: HashMap<EndpointId, Endpoint>,
    addresses: BTreeMap<SocketAddr, Address>,
    pods: HashMap<PodId, Pod>,
    pod_circuits: usize,
    pending: Pending,
    /// Discovered addresses that may be evicted, the least valuable first.
    evictable: Timers<SocketAddr, (bool, Time)>,
    timers: Timers<Timed, Time>,
    /// Circuits with the `rate` rule, which needs to know when its successes happened.
    sampled: BTreeSet<Timed>,
    dirty: Dirty,
    actions: Vec<Action>,
    seeds: fastrand::Rng,
}

#[derive(Debug)]
struct Upstream {
    endpoints: Vec<EndpointId>,
    min_pool_size: usize,
}

#[derive(Debug)]
struct Endpoint {
    upstream: UpstreamId,
    fallback: bool,
    circuit: Circuit,
    addresses: Vec<SocketAddr>,
    /// What the others were last told.
    standing: Option<Standing>,
    published: Option<(u32, Vec<SocketAddr>)>,
    vote: Option<settle::Vote>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timed {
    Endpoint(EndpointId),
    Address(SocketAddr),
}

#[derive(Debug, Default)]
struct Dirty {
    endpoints: BTreeSet<EndpointId>,
    addresses: BTreeSet<SocketAddr>,
    /// Addresses whose endpoints, or their policies, changed.
    memberships: BTreeSet<SocketAddr>,
    upstreams: BTreeSet<UpstreamId>,
}

impl Breaker {
    /// `seed` feeds the jitter.
    pub fn new(seed: u64) -> Self {
        Self {
            settings: layout::Settings::default(),
            discovery: Arc::default(),
            paused: false,
            upstreams: HashMap::new(),
            endpoints: HashMap::new(),
            addresses: BTreeMap::new(),
            pods: HashMap::new(),
            pod_circuits: 0,
            pending: Pending::default(),
            evictable: Timers::default(),
            timers: Timers::default(),
            sampled: BTreeSet::new(),
            dirty: Dirty::default(),
            actions: Vec::new(),
            seeds: fastrand::Rng::with_seed(seed),
        }
    }

    /// The work that the inputs so far have caused.
    pub fn poll_actions(&mut self, now: Time) -> Vec<Action> {
        self.advance(now);
        self.settle(now);
        std::mem::take(&mut self.actions)
    }

    /// When to call [`Breaker::on_deadline`] next.
    pub fn deadline(&self) -> Option<Time> {
        self.timers.first().into_iter().chain(self.pending.deadline()).min()
    }

    /// `successes` looks up the kernel's count for an address. Report the handshakes that have
    /// ended first, or they would be taken for pending. Returns what the pending ones came to.
    pub fn on_deadline(
        &mut self,
        now: Time,
        successes: impl Fn(SocketAddr, Option<PodId>) -> Successes,
    ) -> Vec<(SocketAddr, Observation)> {
        self.advance(now);
        self.time_pending(now, successes)
    }

    /// Feeds the `rate` rule, which would otherwise take an hour's successes for this second's.
    /// Call it about once a second.
    pub fn sample_successes(
        &mut self,
        now: Time,
        of_endpoint: impl Fn(EndpointId) -> u64,
        of_address: impl Fn(SocketAddr, Option<PodId>) -> Successes,
    ) {
        for subject in &self.sampled {
            match *subject {
                Timed::Endpoint(id) => {
                    if let Some(endpoint) = self.endpoints.get_mut(&id) {
                        endpoint.circuit.on_successes(of_endpoint(id), now);
                    }
                }
                Timed::Address(at) => {
                    let Some(address) = self.addresses.get_mut(&at) else { continue };
                    address.shared.circuit.on_successes(of_address(at, None).total, now);
                    for (&id, pod) in &mut address.pods {
                        pod.scope.circuit.on_successes(of_address(at, Some(id)).total, now);
                    }
                }
            }
        }
    }

    /// Asks to send a request to an endpoint whose pass is [`crate::Pass::Trial`].
    pub fn admit(&mut self, id: EndpointId, now: Time) -> Option<Stamp> {
        self.endpoint_circuit(id, now)?.admit(now)
    }

    /// A proxied request has ended. Plain successes need not be reported: `successes` is their
    /// running total.
    pub fn on_request(
        &mut self,
        id: EndpointId,
        stamp: Stamp,
        observation: &Observation,
        successes: u64,
        now: Time,
    ) {
        if let Some(circuit) = self.endpoint_circuit(id, now) {
            circuit.on_successes(successes, now);
            circuit.on_outcome(stamp, observation, now);
        }
    }

    /// Says whether the probe looks like a mistake in the config, and was not counted.
    pub fn on_probe(&mut self, id: EndpointId, probe: &Probe, next_due: Time, now: Time) -> bool {
        self.endpoint_circuit(id, now).is_some_and(|circuit| circuit.on_probe(probe, next_due, now))
    }

    /// The proxy or a probe got through to an address.
    pub fn on_reached(&mut self, at: SocketAddr, now: Time) {
        self.advance(now);
        if let Some(address) = self.addresses.get_mut(&at)
            && address.shared.circuit.opened_at().is_some()
        {
            address.shared.circuit.recover("the agent reached it", now);
            self.dirty.addresses.insert(at);
        }
    }

    fn endpoint_circuit(&mut self, id: EndpointId, now: Time) -> Option<&mut Circuit> {
        self.advance(now);
        let endpoint = self.endpoints.get_mut(&id)?;
        self.dirty.endpoints.insert(id);
        Some(&mut endpoint.circuit)
    }

    /// Catches up with the clock, so that a HalfOpen is announced before the trial that ends it.
    fn advance(&mut self, now: Time) {
        let mut changed = false;
        while let Some(subject) = self.timers.pop_until(now) {
            changed = true;
            match subject {
                Timed::Endpoint(id) => _ = self.dirty.endpoints.insert(id),
                Timed::Address(at) => _ = self.dirty.addresses.insert(at),
            }
        }
        if changed {
            self.settle(now);
        }
    }

    fn set_sampled(&mut self, subject: Timed, policy: &Policy) {
        if policy.liveness == Liveness::Rate {
            self.sampled.insert(subject);
        } else {
            self.sampled.remove(&subject);
        }
    }
}
