//! An operator overrules the circuits.

use std::net::SocketAddr;

use super::Breaker;
use crate::{Circuit, EndpointId, State, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Endpoint(EndpointId),
    Address(SocketAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Hold the circuit Open until then.
    ForceOpen(Time),
    /// Hold it Closed until then, and with an endpoint its addresses too.
    ForceClosed(Time),
    /// Return to automatic and Closed, and with an endpoint its addresses too.
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandError {
    NoSuchCircuit,
    NeverRefused,
}

impl Command {
    fn apply(self, circuit: &mut Circuit, now: Time) {
        match self {
            Self::ForceOpen(until) => circuit.force(State::Open, until, now),
            Self::ForceClosed(until) => circuit.force(State::Closed, until, now),
            Self::Reset => circuit.reset(now),
        }
    }
}

impl Breaker {
    pub fn on_command(
        &mut self,
        target: Target,
        command: Command,
        now: Time,
    ) -> Result<(), CommandError> {
        self.advance(now);
        match target {
            Target::Endpoint(id) => {
                command
                    .apply(self.endpoint_circuit(id, now).ok_or(CommandError::NoSuchCircuit)?, now);
                if !matches!(command, Command::ForceOpen(_)) {
                    for at in self.endpoints[&id].addresses.clone() {
                        self.command_address(at, Command::Reset, now);
                    }
                }
            }
            Target::Address(at) => {
                if matches!(command, Command::ForceOpen(_)) && self.settings.never_refuse.covers(at)
                {
                    return Err(CommandError::NeverRefused);
                }
                if command != Command::Reset {
                    self.discover(at, now);
                }
                self.command_address(at, command, now).ok_or(CommandError::NoSuchCircuit)?;
            }
        }
        Ok(())
    }

    fn command_address(&mut self, at: SocketAddr, command: Command, now: Time) -> Option<()> {
        let address = self.addresses.get_mut(&at)?;
        command.apply(&mut address.shared.circuit, now);
        address.pods.values_mut().for_each(|pod| pod.scope.circuit.reset(now));
        address.active = now;
        self.dirty.addresses.insert(at);
        Some(())
    }

    /// While paused the circuits run as usual, but the pools skip nothing.
    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.dirty.endpoints.extend(self.endpoints.keys());
    }

    pub fn is_paused(&self) -> bool {
        self.paused
    }
}
