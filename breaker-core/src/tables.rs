//! All that the model knows, and the questions that readers may ask of it.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use crate::{
    Circuit, Command, EndpointId, NeverRefuse, PodMode, Policy, Scope, State, Target,
    addresses::Addresses, cluster::Cluster, names::Names, quorum::Quorum, services::Services,
};

/// A clone is a snapshot: it can be read on another thread while the model moves on.
#[derive(Clone, Debug, Default)]
pub struct Tables {
    pub(crate) services: Services,
    pub(crate) addresses: Addresses,
    pub(crate) quorum: Quorum,
    pub(crate) cluster: Cluster,
    pub(crate) names: Names,
    pub(crate) settings: Settings,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Settings {
    /// The policy of addresses that no endpoint resolves to.
    pub discovery: Arc<Policy>,
    pub discover: bool,
    pub never_refuse: NeverRefuse,
    pub gateway: bool,
    pub steer_within_names: bool,
    pub paused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandError {
    NoSuchCircuit,
    NeverRefused,
}

impl Tables {
    pub fn is_paused(&self) -> bool {
        self.settings.paused
    }

    /// The names that guarded programs have looked up to get this address, the latest first.
    pub fn names_of(&self, ip: IpAddr) -> impl Iterator<Item = &str> {
        self.names.of(ip)
    }

    pub fn addresses_named(&self, name: &str) -> impl Iterator<Item = IpAddr> {
        self.names.addresses(name)
    }

    /// The addresses that have a circuit, on any port of `ip`.
    pub fn circuits_at(&self, ip: IpAddr) -> impl Iterator<Item = SocketAddr> {
        self.addresses.at_ip(ip)
    }

    pub(crate) fn never_refuses(&self, at: SocketAddr) -> bool {
        let never = &self.settings.never_refuse;
        let is_named = |name| never.names.iter().any(|pattern| pattern.matches(name, at.port()));
        never.covers(at) || self.names_of(at.ip()).any(is_named)
    }

    pub(crate) fn discovers(&self, at: SocketAddr) -> bool {
        (self.settings.discover || self.cluster.port(at).is_some()) && !self.never_refuses(at)
    }

    /// The policy that an address has if no endpoint resolves to it.
    pub fn unlisted_policy(&self, at: SocketAddr) -> &Arc<Policy> {
        self.cluster.port(at).map_or(&self.settings.discovery, |port| &port.policy)
    }

    /// Whether it is a Service whose backends have circuits.
    pub(crate) fn is_balanced(&self, at: SocketAddr) -> bool {
        self.cluster.port(at).is_some_and(|it| !it.backends.is_empty()) && !self.never_refuses(at)
    }

    /// Whether the connections of `scope` may be touched, under a policy that is `enabled` or not.
    pub fn enforces(&self, scope: Scope, enabled: bool) -> bool {
        let mode =
            if let Scope::Pod(pod) = scope { self.quorum.mode(pod) } else { PodMode::Inherit };
        !self.is_paused() && (mode == PodMode::Enforce || (enabled && mode == PodMode::Inherit))
    }

    /// The endpoint's own circuit. [`crate::endpoint_report`] takes its addresses in too.
    pub fn endpoint_circuit(&self, id: EndpointId) -> Option<&Circuit> {
        self.services.endpoint(id).map(|endpoint| &endpoint.circuit)
    }

    /// The state that an operator holds a circuit in, if one does.
    pub fn forced(&self, target: Target) -> Option<State> {
        match target {
            Target::Endpoint(id) => self.endpoint_circuit(id)?.forced(),
            Target::Address(at) => self.addresses.get(at)?.circuit().forced(),
        }
    }

    pub fn addresses_of(&self, id: EndpointId) -> &[SocketAddr] {
        self.services.endpoint(id).map_or(&[], |endpoint| &endpoint.addresses)
    }

    pub fn endpoints_at(&self, at: SocketAddr) -> impl Iterator<Item = EndpointId> {
        self.addresses.get(at).into_iter().flat_map(|address| address.endpoints()).copied()
    }

    pub fn discovered(&self) -> impl Iterator<Item = SocketAddr> {
        self.addresses
            .iter()
            .filter(|(_, address)| address.endpoints().is_empty())
            .map(|(at, _)| at)
    }

    /// The addresses that this host was last found to have no route to.
    pub fn unroutable(&self) -> impl Iterator<Item = SocketAddr> {
        self.addresses.unroutable().iter().copied()
    }

    /// Says why a command would have no effect.
    pub fn check(&self, target: Target, command: Command) -> Result<(), CommandError> {
        let exists = match (target, command) {
            (Target::Endpoint(id), _) => self.services.endpoint(id).is_some(),
            (Target::Address(at), Command::Reset) => self.addresses.get(at).is_some(),
            (Target::Address(at), Command::ForceOpen(_)) if self.never_refuses(at) => {
                return Err(CommandError::NeverRefused);
            }
            (Target::Address(_), _) => true,
        };
        exists.then_some(()).ok_or(CommandError::NoSuchCircuit)
    }
}
