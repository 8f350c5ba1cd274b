//! Follows the config and DNS: which addresses have circuits, and under which policy.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use super::{Model, uses_rate};
use crate::{Layout, Target, Time, address::Address, services::Links, tables::Settings};

impl Model {
    pub(super) fn configure(&mut self, layout: Layout, now: Time) {
        let Layout {
            upstreams,
            defaults,
            discover,
            never_refuse,
            quorum,
            gateway,
            steer_within_names,
        } = layout;
        let discovery = Arc::new(defaults.for_unlisted());
        let paused = self.tables.is_paused();
        let settings =
            Settings { discovery, discover, never_refuse, gateway, steer_within_names, paused };
        let touches_all = (self.tables.settings != settings) | self.tables.quorum.set_size(quorum);
        self.tables.settings = settings;

        let (old, new) = self.tables.services.configure(upstreams, &mut self.seeds, now);
        self.planner.on_configured(&self.tables);
        self.sampled.retain(|target| matches!(target, Target::Address(_)));
        for (id, endpoint) in self.tables.services.endpoints() {
            self.sampled.extend(uses_rate(&endpoint.circuit).then_some(Target::Endpoint(id)));
            if touches_all {
                self.planner.touch_endpoint(id);
                self.touched.extend(&endpoint.addresses);
            }
        }
        self.relink(old, new, now);
        for at in self.tables.discovered().collect::<Vec<_>>() {
            self.adopt_policy(at, now);
        }
    }

    pub(super) fn on_resolved(&mut self, answers: Links, now: Time) {
        let services = &mut self.tables.services;
        let before =
            answers.iter().map(|(id, new)| (*id, services.set_addresses(*id, new.clone())));
        let before = before.collect();
        self.relink(before, answers, now);
    }

    /// Moves endpoints from their old addresses to their new ones. An address goes with the last
    /// of its endpoints, unless another has taken it up in the same step.
    fn relink(&mut self, old: Links, new: Links, now: Time) {
        let mut affected = BTreeSet::new();
        for (id, addresses) in old {
            addresses.iter().for_each(|&at| _ = self.address(at).map(|it| it.unlink(id)));
            affected.extend(addresses);
        }
        for (id, addresses) in new {
            let Some(circuit) = self.tables.endpoint_circuit(id) else { continue };
            let policy = circuit.policy().clone();
            for &at in &addresses {
                let make = || Address::new(policy.clone(), self.seeds.u64(..), now);
                self.tables.addresses.link(at, id, make);
            }
            affected.extend(addresses);
            self.planner.touch_endpoint(id);
        }
        // Whoever is steered from may have lost its target, or gained one.
        self.touched.extend(self.steering.addresses());
        for at in affected {
            if self.tables.endpoints_at(at).next().is_none() {
                self.tables.addresses.remove(at);
            }
            self.adopt_policy(at, now);
        }
    }

    /// An address takes the most lenient policy of its endpoints.
    pub(super) fn adopt_policy(&mut self, at: SocketAddr, now: Time) {
        let tables = &self.tables;
        let policy = tables
            .endpoints_at(at)
            .filter_map(|id| Some(tables.endpoint_circuit(id)?.policy().clone()))
            .reduce(|a, b| if a == b { a } else { Arc::new(a.most_lenient(&b)) })
            .unwrap_or_else(|| tables.unlisted_policy(at).clone());
        if let Some(address) = self.address(at) {
            address.set_policy(&policy, now);
        }
    }

    pub(super) fn discover(&mut self, at: SocketAddr, now: Time) {
        let policy = self.tables.unlisted_policy(at).clone();
        self.touched.extend(self.tables.addresses.discover(at, &policy, self.seeds.u64(..), now));
    }
}
