//! The tables while an event changes them, with a note of what has been touched.
//!
//! Working everything out anew after each event would be simpler, but takes milliseconds with
//! thousands of endpoints. So every change goes through here, and only what it names is compared.

use std::{collections::BTreeSet, net::SocketAddr};

use crate::{
    Circuit, EndpointId, Fault, Liveness, Scope, Tables, Target, Time,
    address::{Address, Health},
    connection::Stalls,
    plan::{Planner, Steering},
    timers::Timers,
};

#[derive(Debug)]
pub(super) struct Edits {
    pub tables: Tables,
    pub stalls: Stalls,
    pub steering: Steering,
    pub planner: Planner,
    /// The addresses that the current event has touched.
    pub touched: BTreeSet<SocketAddr>,
    /// When time alone next changes a circuit, or what is planned for it.
    pub timers: Timers<Target, Time>,
    /// The circuits with the `rate` rule, which needs to know when its successes happened.
    pub sampled: BTreeSet<Target>,
    pub seeds: fastrand::Rng,
}

/// Whether the circuit has to be in [`Edits::sampled`].
pub(super) fn uses_rate(circuit: &Circuit) -> bool {
    circuit.policy().liveness == Liveness::Rate
}

impl Edits {
    /// Empty tables. `seed` feeds the jitter.
    pub fn new(seed: u64) -> Self {
        let (tables, stalls, steering, planner, touched, timers, sampled) = Default::default();
        let seeds = fastrand::Rng::with_seed(seed);
        Self { tables, stalls, steering, planner, touched, timers, sampled, seeds }
    }

    /// The record of an address, to change.
    pub fn address(&mut self, at: SocketAddr) -> Option<&mut Address> {
        self.touched.insert(at);
        self.tables.addresses.get_mut(at)
    }

    /// Its health in one scope, to add evidence to.
    pub fn health(&mut self, at: SocketAddr, scope: Scope) -> Option<&mut Health> {
        self.address(at)?.health_mut(scope)
    }

    /// The address that a caller has met. If it is `suspect`, records are made for it as needed.
    pub fn track(
        &mut self,
        at: SocketAddr,
        scope: Scope,
        suspect: bool,
        now: Time,
    ) -> Option<&mut Address> {
        if matches!(scope, Scope::Pod(pod) if !self.tables.quorum.has(pod)) {
            return None;
        }
        if suspect {
            if self.tables.discovers(at) {
                self.discover(at, now);
            }
            self.tables.addresses.add_scope(at, scope, self.seeds.u64(..), now);
        }
        self.address(at)
    }

    /// The health of an address that is in trouble for a caller. Records are made for it as needed.
    pub fn suspect(&mut self, at: SocketAddr, scope: Scope, now: Time) -> Option<&mut Health> {
        self.track(at, scope, true, now)?.health_mut(scope)
    }

    /// Gives an address that is not listed a record.
    pub fn discover(&mut self, at: SocketAddr, now: Time) {
        let policy = self.tables.unlisted_policy(at).clone();
        self.touched.extend(self.tables.addresses.discover(at, &policy, self.seeds.u64(..), now));
    }

    /// Has everything planned anew, since a setting has changed that bears on it all.
    pub fn touch_all(&mut self) {
        self.touched.extend(self.tables.addresses.iter().map(|(at, _)| at));
        self.tables.upstreams.endpoints().for_each(|(id, _)| self.planner.touch_endpoint(id));
    }

    /// Changes an endpoint's circuit. Most outcomes leave it as it was, and then its addresses need no look.
    pub fn change_endpoint(
        &mut self,
        id: EndpointId,
        now: Time,
        change: impl FnOnce(&mut Circuit),
    ) {
        let summary = |circuit: &Circuit| {
            let probes = (circuit.probes_fail(), circuit.probes_cannot_connect());
            (circuit.generation(), circuit.open_until(), probes)
        };
        let before = self.tables.endpoint_circuit(id).map(summary);
        self.tables.upstreams.change_circuit(id, change);
        let Some(circuit) = self.tables.endpoint_circuit(id) else { return };
        self.timers.set(Target::Endpoint(id), circuit.deadline(now));
        if Some(summary(circuit)) != before {
            self.touched.extend(self.tables.addresses_of(id));
        }
        self.planner.touch_endpoint(id);
    }

    /// Adds a failure to the target's outage, unless the target is none of the agent's business.
    pub fn note_failure(&mut self, target: Target, fault: Fault, now: Time) {
        let tables = &mut self.tables;
        let name = match target {
            Target::Address(at) if tables.addresses.get(at).is_none() && !tables.discovers(at) => {
                return;
            }
            Target::Address(at) => tables.names.of(at.ip()).next(),
            Target::Endpoint(_) => None,
        };
        tables.outages.on_failure(target, fault, name, now);
    }
}
