//! Applies the rules that tie the tables together to every address that an event has touched.

use std::{mem::take, net::SocketAddr};

use super::{Model, uses_rate};
use crate::{Circuit, State, Target, Time, address::Address, rechecks};

impl Model {
    pub(super) fn settle(&mut self, now: Time) {
        for at in self.touched.clone() {
            self.apply_links(at, now);
            self.follow_steering(at, now);
            self.follow_backends(at, now);
        }
        for at in take(&mut self.touched) {
            let expiry = self.tables.addresses.expire(at, self.tables.discovers(at), now);
            self.steering.forget_if_gone(&self.tables, at);
            self.schedule(at, expiry, now);
            self.planner.compare_address(&self.tables, at, now);
        }
        self.planner.finish(&self.tables, now);
    }

    /// Lets an address's endpoints and pods have their say in its circuits.
    fn apply_links(&mut self, at: SocketAddr, now: Time) {
        let tables = &mut self.tables;
        let forced = |id| tables.endpoint_circuit(id).and_then(Circuit::forced);
        let spared = tables.endpoints_at(at).any(|id| forced(id) == Some(State::Closed));
        let balanced = tables.is_balanced(at);
        let Some(address) = tables.addresses.get_mut(at) else { return };
        address.on_deadline(now);
        address.set_balanced(balanced);
        address.set_spared(spared, now);
        // With `recheck`, the pods' verdict waits for the agent's own dial to fail.
        if let Some(cause) = tables.quorum.verdict(address).filter(|_| !address.policy().recheck) {
            address.trip_shared(cause, now);
        }
    }

    fn follow_steering(&mut self, at: SocketAddr, now: Time) {
        let Some((others, has_fallen)) = self.steering.compare(&self.tables, at, now) else {
            return;
        };
        for &other in others.iter().filter(|_| has_fallen) {
            if self.tables.discovers(other) {
                self.discover(other, now);
            }
        }
        self.steering.verify(&mut self.tables, at, &others, has_fallen, now);
        self.touched.extend(others);
    }

    fn follow_backends(&mut self, at: SocketAddr, now: Time) {
        self.tables.cluster.expire(at, now);
        for (pod, view) in self.tables.cluster.views_mut(at) {
            view.poll_round(at, now).into_iter().for_each(|it| self.planner.dial(at, pod, it));
        }
    }

    fn schedule(&mut self, at: SocketAddr, expiry: Option<Time>, now: Time) {
        let (target, address) = (Target::Address(at), self.tables.addresses.get(at));
        let scopes = || address.into_iter().flat_map(Address::scopes).map(|(_, it)| it);
        let recheck = rechecks::wanted(&self.tables, at, now).map(|(from, _)| from);
        let deadlines = scopes().filter_map(|evidence| evidence.deadline(now));
        let rounds = self.tables.cluster.views(at).filter_map(|(_, view)| view.deadline(now));
        let recheck = recheck.filter(|&from| from > now);
        self.timers.set(target, deadlines.chain(expiry).chain(recheck).chain(rounds).min());
        self.waits.set(at, scopes().filter_map(|evidence| evidence.due()).min());
        if address.is_some_and(|address| uses_rate(address.circuit())) {
            self.sampled.insert(target);
        } else {
            self.sampled.remove(&target);
        }
    }
}
