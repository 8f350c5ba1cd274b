//! One `ip:port`, and its health in each scope.
//!
//! Direct clients, the proxy, probes and a Service's dials all feed these records, and every plan
//! reads them. One pod's failures say nothing yet about its neighbours, since a NetworkPolicy may be
//! the cause, and the same holds for a network namespace. So each scope has a record of its own.

mod dials;
mod ejection;
mod handshake;
mod health;
mod names;
mod networks;
mod silence;
mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::once,
    sync::Arc,
};

pub(crate) use dials::{Dial, Urgency};
pub(crate) use ejection::Ejection;
pub use handshake::{Handshake, Scope, Successes};
pub(crate) use health::Health;
pub use names::LookupProblem;
pub(crate) use names::Names;
pub(crate) use networks::is_discoverable;
pub use networks::{HostPattern, NamePattern, NeverRefuse, Range, is_public};
pub(crate) use table::Addresses;
pub use table::MAX_DISCOVERED;

use crate::{Cause, Circuit, Command, EndpointId, Policy, Time};

/// How this host reaches an address, as it was last found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Route {
    /// It has no route there, so nobody can try the address.
    Missing,
    /// The address is one of its own.
    Local,
    #[default]
    Remote,
}

#[derive(Clone, Debug)]
pub(crate) struct Address {
    shared: Health,
    /// The records of single pods and namespaces.
    separate: BTreeMap<Scope, Health>,
    /// The endpoints that resolve to it. With none, it was discovered.
    endpoints: BTreeSet<EndpointId>,
    /// What the proxy's requests and the probes have met here, if its name has other addresses.
    pub ejection: Ejection,
    pub route: Route,
    /// When a pod last reached it.
    pod_reached: Time,
    /// An operator holds it, or an endpoint that resolves to it, in some state. It learns nothing then.
    is_overruled: bool,
}

impl Address {
    /// An address of which nothing is known yet. `seed` feeds the jitter of its waits.
    pub fn new(policy: Arc<Policy>, seed: u64, now: Time) -> Self {
        Self {
            shared: Health::new(policy, seed, now),
            separate: BTreeMap::new(),
            endpoints: BTreeSet::new(),
            ejection: Ejection::default(),
            route: Route::default(),
            pod_reached: Time::default(),
            is_overruled: false,
        }
    }

    /// Its record in the shared scope, which it always has.
    pub fn shared(&self) -> &Health {
        &self.shared
    }

    /// The shared scope's circuit.
    pub fn circuit(&self) -> &Circuit {
        self.shared.circuit()
    }

    /// The settings of its circuits.
    pub fn policy(&self) -> &Arc<Policy> {
        self.circuit().policy()
    }

    /// Its record in one scope.
    pub fn health(&self, scope: Scope) -> Option<&Health> {
        if scope == Scope::Shared { Some(&self.shared) } else { self.separate.get(&scope) }
    }

    /// The same, to add evidence to. `None` while an operator has overruled the address.
    pub fn health_mut(&mut self, scope: Scope) -> Option<&mut Health> {
        let is_overruled = self.is_overruled;
        self.scopes_mut().find(|&(own, _)| own == scope && !is_overruled).map(|(_, health)| health)
    }

    /// Its record in every scope, the shared one first.
    pub fn scopes(&self) -> impl Iterator<Item = (Scope, &Health)> {
        let separate = self.separate.iter().map(|(&scope, health)| (scope, health));
        once((Scope::Shared, &self.shared)).chain(separate)
    }

    /// The same, to change.
    pub fn scopes_mut(&mut self) -> impl Iterator<Item = (Scope, &mut Health)> {
        let separate = self.separate.iter_mut().map(|(&scope, health)| (scope, health));
        once((Scope::Shared, &mut self.shared)).chain(separate)
    }

    /// How many pods and namespaces have a record.
    pub fn separate_count(&self) -> usize {
        self.separate.len()
    }

    /// The endpoints that resolve to it.
    pub fn endpoints(&self) -> &BTreeSet<EndpointId> {
        &self.endpoints
    }

    /// When a pod last reached it.
    pub fn pod_reached(&self) -> Time {
        self.pod_reached
    }

    /// When a pod or the agent last reached it.
    pub fn reached(&self) -> Time {
        self.shared.last_success().max(self.pod_reached)
    }

    /// Notes that an endpoint resolves to it.
    pub fn link(&mut self, endpoint: EndpointId) {
        self.endpoints.insert(endpoint);
    }

    /// Notes that an endpoint no longer does.
    pub fn unlink(&mut self, endpoint: EndpointId) {
        self.endpoints.remove(&endpoint);
    }

    /// Gives a pod or namespace a record, if it has none.
    pub fn add_scope(&mut self, scope: Scope, seed: u64, now: Time) {
        if self.health(scope).is_none() {
            self.separate.insert(scope, Health::new(self.policy().clone(), seed, now));
        }
    }

    /// Forgets the pods and namespaces that are not to be kept. The shared scope always stays.
    pub fn retain_scopes(&mut self, keep: impl Fn(Scope, &Health) -> bool) {
        self.separate.retain(|&scope, health| keep(scope, health));
    }

    /// Puts every scope under new settings.
    pub fn set_policy(&mut self, policy: &Arc<Policy>, now: Time) {
        for (_, health) in self.scopes_mut() {
            health.change_circuit(now, |circuit| circuit.set_policy(policy.clone(), now));
        }
    }

    /// Ends what has run out, and follows the operator's word: it is `spared` while an endpoint that
    /// resolves to it is forced Closed. It learns nothing then, so a tripped circuit has to close.
    pub fn catch_up(&mut self, spared: bool, now: Time) {
        for (_, health) in self.scopes_mut() {
            health.change_circuit(now, |circuit| circuit.on_deadline(now));
            if spared {
                health.forget_signs();
                health.change_circuit(now, |circuit| circuit.recover(Cause::ForcedClosed, now));
            }
        }
        self.is_overruled = spared || self.circuit().forced().is_some();
    }

    /// Carries out an operator's command. Pods and namespaces start afresh whichever it is.
    pub fn on_command(&mut self, command: Command, now: Time) {
        self.ejection = Ejection::default();
        for (scope, health) in self.scopes_mut() {
            let command = if scope == Scope::Shared { command } else { Command::Reset };
            health.forget_signs();
            health.change_circuit(now, |circuit| circuit.on_command(command, now));
        }
    }

    /// Takes in the handshakes that succeeded without the agent being told.
    pub fn on_successes(&mut self, scope: Scope, successes: Successes, now: Time) {
        self.pod_reached = self.pod_reached.max(successes.latest_shared);
        if let Some((_, health)) = self.scopes_mut().find(|&(own, _)| own == scope) {
            health.on_successes(successes, now);
        }
    }

    /// A pod has completed a handshake, which ends any verdict of the node's.
    pub fn on_pod_reached(&mut self, now: Time) {
        self.pod_reached = now;
        self.shared.on_reached(Cause::PodReached, now);
    }

    /// If one scope has just seen the address return, every other gets a trial at once. A scope that
    /// has reached it all along brings no news: the others may be cut off for good.
    pub fn share_recovery(&mut self, now: Time) {
        if self.scopes_mut().fold(false, |any, (_, health)| health.take_recovery() || any) {
            for (_, health) in self.scopes_mut() {
                health.change_circuit(now, |circuit| circuit.advance_trials(now));
            }
        }
    }
}
