//! The model's one entry point: an event and the time go in, and a plan comes out.
//!
//! An event changes the tables and notes which addresses it touched. `settle` then applies the
//! rules that tie the tables together, so that each of those is written once, and has the planner
//! compare the result.

mod layout;
mod outcomes;
mod settle;

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use crate::{
    Circuit, Command, Connection, EndpointId, Event, Fault, Liveness, Plan, Scope, Successes,
    Tables, Target, Time, address::Address, planner::Planner, steering::Steering, timers::Timers,
    watch,
};

/// A request to a silent server is given a few seconds even where `connect_timeout` is tiny.
const SILENCE_GRACE: Duration = Duration::from_secs(5);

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
    steering: Steering,
    seeds: fastrand::Rng,
}

impl Model {
    /// `seed` feeds the jitter.
    pub fn new(seed: u64) -> Self {
        let (tables, planner, touched, timers, waits, sampled, steering) = Default::default();
        let seeds = fastrand::Rng::with_seed(seed);
        Self { tables, planner, touched, timers, waits, sampled, steering, seeds }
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
                self.tables.cluster.remove_pod(pod);
                for at in self.addresses_where(|scope, _| scope == Scope::Pod(pod)) {
                    self.tables.addresses.remove_scope(at, Scope::Pod(pod));
                    self.touched.insert(at);
                }
            }
            Event::Services(ports) => {
                for (at, port) in ports {
                    self.tables.cluster.set_port(at, port, now);
                    self.adopt_policy(at, now);
                }
            }
            Event::Dialled { service, pod, round, steered } => {
                self.on_dialled(service, pod, &round, steered, now);
            }
            Event::HandshakePending(handshake) => {
                if self.is_left_to_a_view(&handshake, now) {
                    return;
                }
                if let Some(address) = self.track(handshake.address, handshake.scope, true, now) {
                    address.on_pending(&handshake, now);
                }
                if handshake.shared.trial.or(handshake.own.trial).is_none() {
                    self.on_lost(&handshake, Fault::CONNECT_TIMEOUT, now);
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
            Event::Asked { address, answer } => self.on_asked(address, answer, now),
            Event::Stalled { connection, lapses } => {
                let Connection { id, address, scope, since } = connection;
                if watch(&self.tables, address, scope, now).is_some_and(|it| it.stalls)
                    && !self.blames_a_backend(address, scope, since, now)
                {
                    self.suspect(address, scope, now, |it| it.on_stalled(id, since, lapses));
                }
            }
            Event::StallEnded(Connection { id, address, scope, .. }) => {
                let suspicion = self.address(address).and_then(|it| it.suspect(scope, now));
                suspicion.into_iter().for_each(|it| it.on_stall_ended(id));
            }
            Event::Silent { connection: Connection { address, scope, since, .. }, tls } => {
                let watch = watch(&self.tables, address, scope, now);
                if let Some(it) = watch.filter(|it| it.any_silence || (tls && it.tls_silence)) {
                    // By then the agent's own request has ended.
                    let lapses = now + it.cut_after * 2 + SILENCE_GRACE;
                    self.suspect(address, scope, now, |it| it.on_silent(tls, since, lapses, now));
                }
            }
            Event::Answered(at, when) => _ = self.address(at).map(|it| it.on_answered(when, now)),
            Event::Named(name, addresses) => {
                for &ip in self.tables.names.learn(&name, &addresses, now).iter() {
                    self.touched.extend(self.tables.circuits_at(ip));
                }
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
}

fn uses_rate(circuit: &Circuit) -> bool {
    circuit.policy().liveness == Liveness::Rate
}
