//! All that the model knows, and the questions that readers may ask of it.

use std::{net::SocketAddr, sync::Arc};

use crate::{
    Circuit, Command, EndpointId, NeverRefuse, Policy, Target, addresses::Addresses,
    quorum::Quorum, services::Services,
};

/// A clone is a snapshot: it can be read on another thread while the model moves on.
#[derive(Clone, Debug, Default)]
pub struct Tables {
    pub(crate) services: Services,
    pub(crate) addresses: Addresses,
    pub(crate) quorum: Quorum,
    pub(crate) settings: Settings,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    /// The policy of addresses that no endpoint resolves to.
    pub discovery: Arc<Policy>,
    pub discover: bool,
    pub never_refuse: NeverRefuse,
    pub gateway: bool,
    pub paused: bool,
}

impl Settings {
    pub fn discovers(&self, at: SocketAddr) -> bool {
        self.discover && !self.never_refuse.covers(at)
    }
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

    /// The endpoint's own circuit. [`crate::endpoint_report`] takes its addresses in too.
    pub fn endpoint_circuit(&self, id: EndpointId) -> Option<&Circuit> {
        self.services.endpoint(id).map(|endpoint| &endpoint.circuit)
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
            (Target::Address(at), Command::ForceOpen(_))
                if self.settings.never_refuse.covers(at) =>
            {
                return Err(CommandError::NeverRefused);
            }
            (Target::Address(_), _) => true,
        };
        exists.then_some(()).ok_or(CommandError::NoSuchCircuit)
    }
}
