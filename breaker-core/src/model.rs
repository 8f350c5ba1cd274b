//! The model's one entry point: an event and the time go in, and a plan comes out.
//!
//! An event changes the tables and notes which addresses it touched. `settle` then applies the
//! rules that tie the tables together, so that each of those is written once, and has the planner
//! compare the result.

use std::{collections::BTreeSet, mem::take, net::SocketAddr, sync::Arc, time::Duration};

use crate::{
    BreakOn, Circuit, Command, Ending, EndpointId, Event, Handshake, Layout, Liveness, Observation,
    Outcome, Plan, Policy, Scope, State, Successes, Tables, Target, Time, address::Address, plan,
    planner::Planner, tables::Settings, timers::Timers,
};

/// Successes wake nobody. They are counted where they happen, and read when they matter.
pub trait SuccessCounts {
    fn of_requests(&self, endpoint: EndpointId) -> u64;
    fn of_handshakes(&self, address: SocketAddr, scope: Scope) -> Successes;
}

#[derive(Debug)]
pub struct Model {
    tables: Tables,
    planner: Planner,
    /// The addresses that the current event has touched.
    touched: BTreeSet<SocketAddr>,
    /// When time alone next changes a circuit, or what is planned for it.
    timers: Timers<Target, Time>,
    /// When each address's waiting handshakes next count as a failure.
    waits: Timers<SocketAddr, Time>,
    /// The circuits with the `rate` rule, which needs to know when its successes happened.
    sampled: BTreeSet<Target>,
    seeds: fastrand::Rng,
}

impl Model {
    /// `seed` feeds the jitter.
    pub fn new(seed: u64) -> Self {
        let (tables, planner, touched, timers, waits, sampled) = Default::default();
        let seeds = fastrand::Rng::with_seed(seed);
        Self { tables, planner, touched, timers, waits, sampled, seeds }
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    pub fn handle(&mut self, event: Event, now: Time) -> Plan {
        self.step(now, |model| model.apply(event, now))
    }

    /// When to call [`Model::on_deadline`] next.
    pub fn deadline(&self) -> Option<Time> {
        self.timers.first().into_iter().chain(self.waits.first()).min()
    }

    /// Brings about what time alone changes, except that it counts no waiting handshake.
    pub fn catch_up(&mut self, now: Time) -> Plan {
        self.step(now, |_| {})
    }

    /// Report the handshakes that have ended first, or they would be taken for waiting ones.
    pub fn on_deadline(&mut self, counts: &impl SuccessCounts, now: Time) -> Plan {
        self.step(now, |model| {
            while let Some(at) = model.waits.pop_until(now) {
                model.read_successes(Target::Address(at), counts, now);
                let faults = model.address(at).map(|address| address.count_waiting(now));
                for fault in faults.into_iter().flatten() {
                    model.planner.note_failure(at, fault);
                }
            }
        })
    }

    /// Feeds the `rate` rule, which would otherwise take an hour's successes for this second's.
    /// Call it about once a second.
    pub fn sample_successes(&mut self, counts: &impl SuccessCounts, now: Time) {
        for target in self.sampled.clone() {
            self.read_successes(target, counts, now);
        }
    }

    /// Catches up with the clock first, so that a HalfOpen is announced before the trial that ends it.
    fn step(&mut self, now: Time, change: impl FnOnce(&mut Self)) -> Plan {
        while let Some(target) = self.timers.pop_until(now) {
            match target {
                Target::Endpoint(id) => {
                    self.change_endpoint(id, now, |circuit| circuit.on_deadline(now));
                    self.touched.extend(self.tables.addresses_of(id));
                }
                Target::Address(at) => _ = self.touched.insert(at),
            }
        }
        self.settle(now);
        change(self);
        self.settle(now);
        self.planner.take_plan()
    }

    fn apply(&mut self, event: Event, now: Time) {
        match event {
            Event::Configured(layout) => self.configure(*layout, now),
            Event::Resolved(answers) => self.on_resolved(answers, now),
            Event::Routable(at, routable) => {
                self.tables.addresses.set_routable(at, routable);
                self.tables.endpoints_at(at).for_each(|id| self.planner.touch_endpoint(id));
            }
            Event::PodAdded(pod) => self.tables.quorum.add(pod),
            Event::PodRemoved(pod) => {
                self.tables.quorum.remove(pod);
                for at in self.addresses_where(|scope, _| scope == Scope::Pod(pod)) {
                    self.tables.addresses.remove_scope(at, Scope::Pod(pod));
                    self.touched.insert(at);
                }
            }
            Event::HandshakePending(handshake) => {
                if let Some(address) = self.track(&handshake, true, now) {
                    address.on_pending(&handshake, now);
                }
            }
            Event::HandshakeEnded { handshake, ending, at, successes } => {
                self.on_ended(&handshake, ending, at.since(handshake.started), successes, now);
            }
            Event::HandshakesLost => {
                for at in self.addresses_where(|_, is_waiting| is_waiting) {
                    self.address(at).map(Address::forget_waiting);
                }
            }
            Event::Rechecked { address, ending, took, successes } => {
                self.on_rechecked(address, ending, took, successes, now);
            }
            Event::Reached(at) => _ = self.address(at).map(|it| it.on_agent_reached(now)),
            Event::TrialBegan(id, stamp) => {
                self.change_endpoint(id, now, |circuit| circuit.on_trial_began(stamp));
            }
            Event::RequestEnded { endpoint, stamp, observation, successes } => {
                self.change_endpoint(endpoint, now, |circuit| {
                    circuit.on_successes(successes, now);
                    circuit.on_outcome(stamp, &observation, now);
                });
            }
            Event::Probed { endpoint, probe, next_due } => {
                self.change_endpoint(endpoint, now, |it| it.on_probe(&probe, next_due, now));
            }
            Event::Command(target, command) => self.on_command(target, command, now),
            Event::Paused(paused) => {
                self.tables.settings.paused = paused;
                self.tables
                    .services
                    .endpoints()
                    .for_each(|(id, _)| self.planner.touch_endpoint(id));
            }
        }
    }

    fn address(&mut self, at: SocketAddr) -> Option<&mut Address> {
        self.touched.insert(at);
        self.tables.addresses.get_mut(at)
    }

    /// `wanted` is given each scope, and whether handshakes are waiting in it.
    fn addresses_where(&self, wanted: impl Fn(Scope, bool) -> bool) -> Vec<SocketAddr> {
        let matches = |address: &Address| {
            address.scopes().any(|(scope, evidence)| wanted(scope, evidence.due().is_some()))
        };
        self.tables.addresses.iter().filter(|(_, it)| matches(it)).map(|(at, _)| at).collect()
    }

    /// Most outcomes leave an endpoint's circuit as it was, and then its addresses need no look.
    fn change_endpoint(&mut self, id: EndpointId, now: Time, change: impl FnOnce(&mut Circuit)) {
        let summary = |it: &Circuit| {
            (it.generation(), it.open_until(), it.probes_fail(), it.probes_cannot_connect())
        };
        let before = self.tables.endpoint_circuit(id).map(summary);
        self.tables.services.change_circuit(id, change);
        let Some(circuit) = self.tables.endpoint_circuit(id) else { return };
        self.timers.set(Target::Endpoint(id), circuit.deadline(now));
        if Some(summary(circuit)) != before {
            self.touched.extend(self.tables.addresses_of(id));
        }
        self.planner.touch_endpoint(id);
    }

    fn read_successes(&mut self, target: Target, counts: &impl SuccessCounts, now: Time) {
        match target {
            Target::Endpoint(id) => {
                self.tables
                    .services
                    .change_circuit(id, |it| it.on_successes(counts.of_requests(id), now));
            }
            Target::Address(at) => {
                let Some(address) = self.tables.addresses.get_mut(at) else { return };
                for scope in address.scopes().map(|(scope, _)| scope).collect::<Vec<_>>() {
                    address.on_successes(scope, counts.of_handshakes(at, scope), now);
                }
            }
        }
    }

    fn configure(&mut self, layout: Layout, now: Time) {
        let Layout { upstreams, defaults, discover, never_refuse, quorum, gateway } = layout;
        // A reset must not count: a loop that waits for a port to open would lock itself out.
        let break_on = BreakOn { timeout: true, ..BreakOn::default() };
        let discovery = Arc::new(Policy { break_on, ..defaults });
        let paused = self.tables.is_paused();
        self.tables.settings = Settings { discovery, discover, never_refuse, gateway, paused };
        self.tables.quorum.set_size(quorum);

        let links = |tables: &Tables| -> Vec<_> {
            tables.services.endpoints().map(|(id, it)| (id, it.addresses.clone())).collect()
        };
        let before = links(&self.tables);
        self.tables.services.configure(upstreams, &mut self.seeds, now);
        self.planner.on_configured(&self.tables);
        self.sampled.clear();
        let by_rate = self.tables.services.endpoints().filter(|(_, it)| uses_rate(&it.circuit));
        self.sampled.extend(by_rate.map(|(id, _)| Target::Endpoint(id)));
        self.relink(before, links(&self.tables), now);
        for at in self.tables.discovered().collect::<Vec<_>>() {
            self.adopt_policy(at, now);
        }
    }

    fn on_resolved(&mut self, answers: Vec<(EndpointId, Vec<SocketAddr>)>, now: Time) {
        let services = &mut self.tables.services;
        let before =
            answers.iter().map(|(id, new)| (*id, services.set_addresses(*id, new.clone())));
        let before = before.collect();
        self.relink(before, answers, now);
    }

    /// Moves endpoints from their old addresses to their new ones. An address goes with the last
    /// of its endpoints, unless another has taken it up in the same step.
    fn relink(
        &mut self,
        old: Vec<(EndpointId, Vec<SocketAddr>)>,
        new: Vec<(EndpointId, Vec<SocketAddr>)>,
        now: Time,
    ) {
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
        for at in affected {
            if self.tables.endpoints_at(at).next().is_none() {
                self.tables.addresses.remove(at);
            }
            self.adopt_policy(at, now);
        }
    }

    /// An address takes the most lenient policy of its endpoints.
    fn adopt_policy(&mut self, at: SocketAddr, now: Time) {
        let tables = &self.tables;
        let policy = tables
            .endpoints_at(at)
            .filter_map(|id| Some(tables.endpoint_circuit(id)?.policy().clone()))
            .reduce(|a, b| if a == b { a } else { Arc::new(a.most_lenient(&b)) })
            .unwrap_or_else(|| tables.settings.discovery.clone());
        if let Some(address) = self.address(at) {
            address.set_policy(&policy, now);
        }
    }

    fn discover(&mut self, at: SocketAddr, now: Time) {
        let Tables { addresses, settings, .. } = &mut self.tables;
        self.touched.extend(addresses.discover(at, &settings.discovery, self.seeds.u64(..), now));
    }

    /// The handshake's address. If the handshake is `suspect`, circuits are made for it as needed.
    fn track(&mut self, handshake: &Handshake, suspect: bool, now: Time) -> Option<&mut Address> {
        let at = handshake.address;
        if matches!(handshake.scope, Scope::Pod(pod) if !self.tables.quorum.has(pod)) {
            return None;
        }
        if suspect {
            if self.tables.settings.discovers(at) {
                self.discover(at, now);
            }
            self.tables.addresses.add_scope(at, handshake.scope, self.seeds.u64(..), now);
        }
        self.address(at)
    }

    fn on_ended(
        &mut self,
        handshake: &Handshake,
        ending: Ending,
        took: Duration,
        successes: Successes,
        now: Time,
    ) {
        let address = self.tables.addresses.get(handshake.address);
        let policy = address.map_or(&self.tables.settings.discovery, Address::policy);
        let observation = ending.observe(took, policy.slow_after());
        let failed = policy.break_on.judge(&observation) == Outcome::Failure;
        let Some(address) = self.track(handshake, failed, now) else { return };
        address.on_successes(handshake.scope, successes, now);
        let counted = address.on_ended(handshake, &observation, now);
        if let Observation::Fault(fault) = observation
            && !(counted && fault.is_timeout())
        {
            self.planner.note_failure(handshake.address, fault);
        }
    }

    /// A failed recheck adds no failure of its own. It only confirms what the pods have found.
    fn on_rechecked(
        &mut self,
        at: SocketAddr,
        ending: Ending,
        took: Duration,
        successes: Successes,
        now: Time,
    ) {
        let Some(address) = self.tables.addresses.get_mut(at) else { return };
        self.touched.insert(at);
        address.on_successes(Scope::Shared, successes, now);
        let policy = address.policy();
        match policy.break_on.judge(&ending.observe(took, policy.slow_after())) {
            Outcome::Success | Outcome::Alive => address.on_agent_reached(now),
            Outcome::Failure => {
                if let Some(cause) = self.tables.quorum.verdict(address) {
                    address.trip_shared(cause, now);
                }
            }
            Outcome::Void => {}
        }
    }

    fn on_command(&mut self, target: Target, command: Command, now: Time) {
        if self.tables.check(target, command).is_err() {
            return;
        }
        let (addresses, command) = match target {
            Target::Address(at) => {
                self.discover(at, now);
                (vec![at], command)
            }
            Target::Endpoint(id) => {
                self.change_endpoint(id, now, |circuit| circuit.on_command(command, now));
                if matches!(command, Command::ForceOpen(_)) {
                    return;
                }
                (self.tables.addresses_of(id).to_vec(), Command::Reset)
            }
        };
        for at in addresses {
            if let Some(address) = self.address(at) {
                address.on_command(command, now);
            }
        }
    }

    fn settle(&mut self, now: Time) {
        for at in take(&mut self.touched) {
            self.apply_links(at, now);
            let expiry = self.tables.addresses.expire(at, self.tables.settings.discovers(at), now);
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
        let Some(address) = tables.addresses.get_mut(at) else { return };
        address.on_deadline(now);
        address.set_spared(spared, now);
        // With `recheck`, the pods' verdict waits for the agent's own dial to fail.
        if let Some(cause) = tables.quorum.verdict(address).filter(|_| !address.policy().recheck) {
            address.trip_shared(cause, now);
        }
    }

    fn schedule(&mut self, at: SocketAddr, expiry: Option<Time>, now: Time) {
        let (target, address) = (Target::Address(at), self.tables.addresses.get(at));
        let scopes = || address.into_iter().flat_map(Address::scopes).map(|(_, it)| it);
        let recheck = address.and_then(|address| plan::recheck_from(&self.tables, address));
        let deadlines = scopes().filter_map(|evidence| evidence.circuit().deadline(now));
        let recheck = recheck.filter(|&from| from > now);
        self.timers.set(target, deadlines.chain(expiry).chain(recheck).min());
        self.waits.set(at, scopes().filter_map(|evidence| evidence.due()).min());
        if address.is_some_and(|address| uses_rate(address.circuit())) {
            self.sampled.insert(target);
        } else {
            self.sampled.remove(&target);
        }
    }
}

fn uses_rate(circuit: &Circuit) -> bool {
    circuit.policy().liveness == Liveness::Rate
}
