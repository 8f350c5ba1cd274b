//! One `ip:port`: its circuit in each scope, and which of them a handshake speaks to.
//!
//! One pod's failures say nothing yet about its neighbours, since a NetworkPolicy may be the cause,
//! and the same holds for a network namespace. They trip the address for that scope alone.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::once,
    sync::Arc,
};

use crate::{
    Cause, Circuit, Command, EndpointId, Fault, Handshake, Observation, Policy, Scope, Stamp,
    Successes, Time, evidence::Evidence, suspicion::Suspicion,
};

#[derive(Clone, Debug)]
pub(crate) struct Address {
    shared: Evidence,
    /// The circuits of single pods and namespaces.
    separate: BTreeMap<Scope, Evidence>,
    /// The endpoints that resolve to it. With none, it was discovered.
    endpoints: BTreeSet<EndpointId>,
    /// When a pod last reached it.
    pod_reached: Time,
    /// When a pod or the agent last reached it.
    reached: Time,
    /// An endpoint that resolves to it is forced Closed.
    spared: bool,
    /// Clients may be steered to it, and nobody has reached it since that became likely.
    unverified: bool,
    /// It is a Service whose backends are known. Each pod then answers to its own dials alone.
    balanced: bool,
}

impl Address {
    pub fn new(policy: Arc<Policy>, seed: u64, now: Time) -> Self {
        Self {
            shared: Evidence::new(policy, seed, now),
            separate: BTreeMap::new(),
            endpoints: BTreeSet::new(),
            pod_reached: Time::default(),
            reached: Time::default(),
            spared: false,
            unverified: false,
            balanced: false,
        }
    }

    pub fn shared(&self) -> &Evidence {
        &self.shared
    }

    /// The shared circuit.
    pub fn circuit(&self) -> &Circuit {
        self.shared.circuit()
    }

    pub fn policy(&self) -> &Arc<Policy> {
        self.circuit().policy()
    }

    /// The shared scope comes first.
    pub fn scopes(&self) -> impl Iterator<Item = (Scope, &Evidence)> {
        let separate = self.separate.iter().map(|(&scope, evidence)| (scope, evidence));
        once((Scope::Shared, &self.shared)).chain(separate)
    }

    fn scopes_mut(&mut self) -> impl Iterator<Item = (Scope, &mut Evidence)> {
        let separate = self.separate.iter_mut().map(|(&scope, evidence)| (scope, evidence));
        once((Scope::Shared, &mut self.shared)).chain(separate)
    }

    pub fn separate_count(&self) -> usize {
        self.separate.len()
    }

    pub fn endpoints(&self) -> &BTreeSet<EndpointId> {
        &self.endpoints
    }

    pub fn pod_reached(&self) -> Time {
        self.pod_reached
    }

    pub fn reached(&self) -> Time {
        self.reached.max(self.pod_reached)
    }

    pub fn is_unverified(&self) -> bool {
        self.unverified
    }

    pub fn set_unverified(&mut self, unverified: bool) {
        self.unverified = unverified;
    }

    pub fn is_balanced(&self) -> bool {
        self.balanced
    }

    pub fn set_balanced(&mut self, balanced: bool) {
        self.balanced = balanced;
    }

    pub fn link(&mut self, endpoint: EndpointId) {
        self.endpoints.insert(endpoint);
    }

    pub fn unlink(&mut self, endpoint: EndpointId) {
        self.endpoints.remove(&endpoint);
    }

    pub fn add_scope(&mut self, scope: Scope, seed: u64, now: Time) {
        if scope != Scope::Shared && !self.separate.contains_key(&scope) {
            self.separate.insert(scope, Evidence::new(self.policy().clone(), seed, now));
        }
    }

    /// The shared scope always stays.
    pub fn retain_scopes(&mut self, keep: impl Fn(Scope, &Evidence) -> bool) {
        self.separate.retain(|&scope, evidence| keep(scope, evidence));
    }

    pub fn set_policy(&mut self, policy: &Arc<Policy>, now: Time) {
        for (_, evidence) in self.scopes_mut() {
            evidence.change_circuit(|circuit| circuit.set_policy(policy.clone(), now));
        }
    }

    /// A spared address learns nothing, so a circuit that had tripped would never close again.
    pub fn set_spared(&mut self, spared: bool, now: Time) {
        self.spared = spared;
        for (_, evidence) in self.scopes_mut().filter(|_| spared) {
            evidence.forget_waiting();
            evidence.forget_suspicion();
            evidence.change_circuit(|circuit| circuit.recover(Cause::ForcedClosed, now));
        }
    }

    pub fn on_command(&mut self, command: Command, now: Time) {
        for (scope, evidence) in self.scopes_mut() {
            let command = if scope == Scope::Shared { command } else { Command::Reset };
            evidence.forget_suspicion();
            evidence.change_circuit(|circuit| circuit.on_command(command, now));
        }
    }

    pub fn on_deadline(&mut self, now: Time) {
        self.scopes_mut().for_each(|(_, evidence)| evidence.on_deadline(now));
    }

    /// `None` while an operator has overruled the address.
    pub fn suspect(&mut self, scope: Scope, now: Time) -> Option<&mut Suspicion> {
        let overruled = self.spared || self.circuit().forced().is_some();
        let (_, evidence) = self.scopes_mut().find(|&(own, _)| own == scope && !overruled)?;
        Some(evidence.suspect(now))
    }

    /// The evidence that a handshake adds to, each with the handshake's stamp for it. A pod speaks
    /// to the shared circuit only while it holds that circuit's trial.
    fn heard_by(&mut self, handshake: &Handshake) -> impl Iterator<Item = (&mut Evidence, Stamp)> {
        let overruled = self.spared || self.circuit().forced().is_some();
        let own = self.separate.get_mut(&handshake.scope).map(|own| (own, handshake.own));
        let is_shared = handshake.scope == Scope::Shared || handshake.shared.trial.is_some();
        let shared = is_shared.then_some((&mut self.shared, handshake.shared));
        own.into_iter().chain(shared).filter(move |_| !overruled)
    }

    pub fn on_successes(&mut self, scope: Scope, successes: Successes, now: Time) {
        self.pod_reached = self.pod_reached.max(successes.latest_shared);
        let evidence = match scope {
            Scope::Shared => Some(&mut self.shared),
            _ => self.separate.get_mut(&scope),
        };
        if let Some(evidence) = evidence {
            evidence.on_successes(successes, now);
        }
    }

    pub fn on_pending(&mut self, handshake: &Handshake, now: Time) {
        for (evidence, stamp) in self.heard_by(handshake) {
            evidence.on_pending(handshake, stamp, now);
        }
    }

    /// Says whether the handshake's waiting had been counted.
    pub fn on_ended(
        &mut self,
        handshake: &Handshake,
        observation: &Observation,
        now: Time,
    ) -> bool {
        if matches!((handshake.scope, observation), (Scope::Pod(_), Observation::Success)) {
            self.pod_reached = now;
            self.shared.on_reached(Cause::PodReached, now);
        }
        self.heard_by(handshake).fold(false, |counted, (evidence, stamp)| {
            evidence.on_ended(handshake, stamp, observation, now) || counted
        })
    }

    /// Returns a fault for each scope whose waiting handshakes counted as one.
    pub fn count_waiting(&mut self, now: Time) -> Vec<Fault> {
        self.scopes_mut().filter_map(|(_, evidence)| evidence.count_waiting(now)).collect()
    }

    pub fn forget_waiting(&mut self) {
        self.scopes_mut().for_each(|(_, evidence)| evidence.forget_waiting());
    }

    /// The agent's success says nothing about the handshakes of pods and namespaces.
    pub fn on_agent_reached(&mut self, now: Time) {
        (self.reached, self.unverified) = (now, false);
        self.shared.on_reached(Cause::AgentReached, now);
        self.separate.values_mut().for_each(|evidence| evidence.on_reached_elsewhere(now));
    }

    pub fn on_backend_answered(&mut self, scope: Scope, now: Time) {
        if let Some(evidence) = self.separate.get_mut(&scope) {
            evidence.suspect(now).clear();
            evidence.on_reached(Cause::BackendAnswered, now);
        }
    }

    pub fn on_recheck_failed(&mut self, dial: &Fault, now: Time) {
        self.scopes_mut().for_each(|(_, evidence)| evidence.on_recheck_failed(dial, now));
    }

    /// Pods and namespaces have paths of their own, and keep their trials.
    pub fn stand_in_for_trial(&mut self, now: Time) {
        self.shared.stand_in_for_trial(now);
    }

    pub fn on_unanswered(&mut self, accepted: bool, now: Time) {
        self.scopes_mut().for_each(|(_, evidence)| evidence.on_unanswered(accepted, now));
    }

    /// A program that answers one caller is not frozen for any.
    pub fn on_answered(&mut self, at: Time, now: Time) {
        self.scopes_mut().for_each(|(_, evidence)| evidence.on_answered(at, now));
    }

    pub fn trip_shared(&mut self, cause: Cause, now: Time) {
        self.shared.change_circuit(|circuit| circuit.trip(cause, now));
    }
}
