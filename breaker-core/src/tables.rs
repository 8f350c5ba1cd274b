//! What the model knows, and the questions that readers may ask of it.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use crate::{
    Circuit, Command, EndpointId, Fault, HostPattern, LookupProblem, NeverRefuse, Outages, Policy,
    Route, Scope, State, Target, Time,
    address::{Address, Addresses, Health, Names, is_discoverable},
    cluster::{Cluster, Quorum},
    upstream::Upstreams,
};

/// A clone is a snapshot: it can be read on another thread while the model moves on.
#[derive(Clone, Debug, Default)]
pub struct Tables {
    pub(crate) upstreams: Upstreams,
    pub(crate) addresses: Addresses,
    pub(crate) quorum: Quorum,
    pub(crate) cluster: Cluster,
    pub(crate) names: Names,
    pub(crate) outages: Outages,
    pub(crate) settings: Settings,
}

/// What the layout says besides its upstreams, and whether the agent is paused.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Settings {
    /// The policy of addresses that no endpoint resolves to.
    pub discovery: Arc<Policy>,
    pub discover: bool,
    pub never_refuse: NeverRefuse,
    pub max_waits: Vec<(HostPattern, Duration)>,
    pub gateway: bool,
    pub steer_within_names: bool,
    pub paused: bool,
}

/// Why a command would have no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandError {
    NoSuchCircuit,
    NeverRefused,
}

impl Tables {
    /// Whether an operator or `observe_only` has stopped all enforcement.
    pub fn is_paused(&self) -> bool {
        self.settings.paused
    }

    /// The latest outage of each endpoint and address.
    pub fn outages(&self) -> &Outages {
        &self.outages
    }

    /// The names that guarded programs have looked up to get this address, the latest first.
    pub fn names_of(&self, ip: IpAddr) -> impl Iterator<Item = &str> {
        self.names.of(ip)
    }

    /// The addresses that guarded programs have got for this name.
    pub fn addresses_named(&self, name: &str) -> impl Iterator<Item = IpAddr> {
        self.names.addresses(name)
    }

    /// The names whose latest look-ups have failed, each with the number of queries.
    pub fn failed_lookups(&self, now: Time) -> impl Iterator<Item = (&str, LookupProblem, u64)> {
        self.names.failing(now)
    }

    /// The addresses that have a circuit, on any port of `ip`.
    pub fn circuits_at(&self, ip: IpAddr) -> impl Iterator<Item = SocketAddr> {
        self.addresses.at_ip(ip)
    }

    /// The record of an address in one scope, if there is one.
    pub(crate) fn health(&self, at: SocketAddr, scope: Scope) -> Option<&Health> {
        self.addresses.get(at)?.health(scope)
    }

    /// Whether the address is exempt, by itself or by a name that it has ever had.
    pub(crate) fn never_refuses(&self, at: SocketAddr) -> bool {
        let never = &self.settings.never_refuse;
        never.covers(at) || never.names.iter().any(|pattern| self.names.is_pinned_to(pattern, at))
    }

    /// Whether the address gets a record once it is in trouble, though it is not listed.
    pub(crate) fn discovers(&self, at: SocketAddr) -> bool {
        let is_meant = (self.settings.discover && is_discoverable(at))
            || self.cluster.port(at).is_some()
            || self.cluster.policy_of_backend(at).is_some()
            || self.own_max_wait(at).is_some();
        is_meant && !self.never_refuses(at)
    }

    /// The policy that an address has if no endpoint resolves to it.
    pub fn unlisted_policy(&self, at: SocketAddr) -> &Arc<Policy> {
        let of_service = self.cluster.port(at).map(|port| &port.policy);
        of_service.or(self.cluster.policy_of_backend(at)).unwrap_or(&self.settings.discovery)
    }

    /// The policy of an address, whether or not it has a record.
    pub(crate) fn policy(&self, at: SocketAddr) -> &Arc<Policy> {
        self.addresses.get(at).map_or_else(|| self.unlisted_policy(at), Address::policy)
    }

    /// The `max_wait` that was set for this very destination.
    pub(crate) fn own_max_wait(&self, at: SocketAddr) -> Option<Duration> {
        let own = self.settings.max_waits.iter().rfind(|(pattern, _)| match pattern {
            HostPattern::Range(range) => range.contains(at),
            HostPattern::Name(name) => self.names.is_pinned_to(name, at),
        });
        own.map(|&(_, limit)| limit)
    }

    /// Whether it is a Service with several backends, so that its trouble may be just one's.
    pub(crate) fn is_balanced(&self, at: SocketAddr) -> bool {
        self.cluster.port(at).is_some_and(|port| port.backends.len() > 1) && !self.never_refuses(at)
    }

    /// The running total of the waiting connects that were moved to another backend.
    pub fn rescued(&self) -> u64 {
        self.cluster.rescued
    }

    /// Whether the address is passed over among its equals, since requests have failed there.
    pub fn is_ejected(&self, at: SocketAddr) -> bool {
        self.addresses.get(at).is_some_and(|address| address.ejection.retry_at().is_some())
    }

    /// The endpoint's own circuit. [`crate::endpoint_report`] takes its addresses in too.
    pub fn endpoint_circuit(&self, id: EndpointId) -> Option<&Circuit> {
        self.upstreams.endpoint(id).map(|endpoint| &endpoint.circuit)
    }

    /// The state that an operator holds a circuit in, if one does.
    pub fn forced(&self, target: Target) -> Option<State> {
        match target {
            Target::Endpoint(id) => self.endpoint_circuit(id)?.forced(),
            Target::Address(at) => self.addresses.get(at)?.circuit().forced(),
        }
    }

    /// Whether an endpoint that resolves to the address is forced Closed, which covers it too.
    pub(crate) fn is_spared(&self, at: SocketAddr) -> bool {
        self.endpoints_at(at).any(|id| self.forced(Target::Endpoint(id)) == Some(State::Closed))
    }

    /// The address's endpoints that are Open because the proxy could not connect, and that a recheck
    /// may therefore give a trial. No handshake says that a server's answers have mended.
    pub(crate) fn awaiting_recheck(
        &self,
        at: SocketAddr,
        now: Time,
    ) -> impl Iterator<Item = EndpointId> {
        self.endpoints_at(at).filter(move |&id| {
            self.endpoint_circuit(id).is_some_and(|circuit| {
                circuit.policy().recheck
                    && circuit.state(now) == State::Open
                    && !circuit.probes_fail()
                    && matches!(circuit.cause().fault(), Some(Fault::NoConnection { .. }))
            })
        })
    }

    /// What the endpoint's name resolves to now.
    pub fn addresses_of(&self, id: EndpointId) -> &[SocketAddr] {
        self.upstreams.endpoint(id).map_or(&[], |endpoint| &endpoint.addresses)
    }

    /// The endpoints that resolve to the address.
    pub fn endpoints_at(&self, at: SocketAddr) -> impl Iterator<Item = EndpointId> {
        self.addresses.get(at).into_iter().flat_map(|address| address.endpoints()).copied()
    }

    /// The addresses that have a record, and that no endpoint resolves to.
    pub fn discovered(&self) -> impl Iterator<Item = SocketAddr> {
        let unlisted = self.addresses.iter().filter(|(_, address)| address.endpoints().is_empty());
        unlisted.map(|(at, _)| at)
    }

    /// The addresses that this host was last found to have no route to.
    pub fn unroutable(&self) -> impl Iterator<Item = SocketAddr> {
        let missing = self.addresses.iter().filter(|(_, address)| address.route == Route::Missing);
        missing.map(|(at, _)| at)
    }

    /// Says why a command would have no effect.
    pub fn check(&self, target: Target, command: Command) -> Result<(), CommandError> {
        let exists = match (target, command) {
            (Target::Endpoint(id), _) => self.upstreams.endpoint(id).is_some(),
            (Target::Address(at), Command::Reset) => self.addresses.get(at).is_some(),
            (Target::Address(at), Command::ForceOpen(_)) if self.never_refuses(at) => {
                return Err(CommandError::NeverRefused);
            }
            (Target::Address(_), _) => true,
        };
        exists.then_some(()).ok_or(CommandError::NoSuchCircuit)
    }
}
