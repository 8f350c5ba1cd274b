//! The model's one entry point: an event and the time go in, and a plan comes out.
//!
//! An event changes the tables and notes which addresses it touched. `settle` then applies the
//! rules that tie the tables together, so that each of those is written once, and has the planner
//! compare the result.

use std::{collections::BTreeSet, mem::take, net::SocketAddr, sync::Arc, time::Duration};

use crate::{
    Answer, Circuit, Command, Connection, Ending, EndpointId, Event, Fault, Handshake, Layout,
    Liveness, Observation, Outcome, Plan, PodId, Round, Scope, State, Successes, Tables, Target,
    Time,
    address::Address,
    planner::Planner,
    rechecks,
    services::Links,
    steering::{self, Steering},
    suspicion::Suspicion,
    tables::Settings,
    timers::Timers,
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

    fn configure(&mut self, layout: Layout, now: Time) {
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

    fn on_resolved(&mut self, answers: Links, now: Time) {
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
    fn adopt_policy(&mut self, at: SocketAddr, now: Time) {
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

    fn discover(&mut self, at: SocketAddr, now: Time) {
        let policy = self.tables.unlisted_policy(at).clone();
        self.touched.extend(self.tables.addresses.discover(at, &policy, self.seeds.u64(..), now));
    }

    /// The address that a caller has met. If it is `suspect`, circuits are made for it as needed.
    fn track(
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

    fn suspect(
        &mut self,
        at: SocketAddr,
        scope: Scope,
        now: Time,
        note: impl FnOnce(&mut Suspicion),
    ) {
        self.track(at, scope, true, now).and_then(|it| it.suspect(scope, now)).map(note);
    }

    /// A pod's trouble with a Service is held against one unknown backend, and starts the dials
    /// that find it. Only when none is left is it the Service's own.
    fn blames_a_backend(&mut self, at: SocketAddr, scope: Scope, since: Time, now: Time) -> bool {
        let Scope::Pod(pod) = scope else { return false };
        self.touched.extend(self.tables.cluster.doubt(at, pod, since));
        if !self.tables.is_balanced(at) || self.track(at, scope, true, now).is_none() {
            return false;
        }
        self.tables.cluster.suspect(at, pod, now);
        !self.tables.cluster.view(at, pod).is_some_and(|view| view.has_none_left(now))
    }

    /// A steered handshake bears its backend's address. That backend has a circuit in the pod's
    /// view already, and a second one as a discovered address would never see a trial.
    fn is_left_to_a_view(&mut self, handshake: &Handshake, now: Time) -> bool {
        let Handshake { address: at, scope, started, .. } = *handshake;
        self.blames_a_backend(at, scope, started, now)
            || matches!(scope, Scope::Pod(pod) if self.tables.cluster.dials(at, pod))
                && self.tables.endpoints_at(at).next().is_none()
    }

    fn on_dialled(&mut self, at: SocketAddr, pod: PodId, round: &Round, steered: u64, now: Time) {
        let Some(view) = self.tables.cluster.view_mut(at, pod) else { return };
        let has_answer = view.on_round(at, round, steered, now);
        if let Some(address) = self.track(at, Scope::Pod(pod), true, now).filter(|_| has_answer) {
            address.on_backend_answered(Scope::Pod(pod), now);
        }
    }

    /// One handshake in trouble is enough to steer the next, if there is somewhere to steer it.
    fn on_lost(&mut self, handshake: &Handshake, fault: Fault, now: Time) {
        let Handshake { address: at, scope, started, .. } = *handshake;
        let counts = |it: &Address| it.policy().break_on.counts(&fault);
        if self.tables.addresses.get(at).is_some_and(counts)
            && !steering::alternatives(&self.tables, at, now).is_empty()
        {
            self.suspect(at, scope, now, |it| it.on_lost(started, fault));
        }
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
        let policy =
            address.map_or(self.tables.unlisted_policy(handshake.address), Address::policy);
        let observation = ending.observe(took, policy.slow_after());
        let failed = policy.break_on.judge(&observation) == Outcome::Failure;
        let Handshake { address: at, scope, .. } = *handshake;
        let is_excused = failed && self.is_left_to_a_view(handshake, now);
        let Some(address) = self.track(at, scope, failed, now) else { return };
        address.on_successes(scope, successes, now);
        let heard = if is_excused { &Observation::Void } else { &observation };
        let counted = address.on_ended(handshake, heard, now);
        let Observation::Fault(fault) = observation else { return };
        let lost = if fault.is_timeout() { Fault::CONNECT_TIMEOUT } else { fault.clone() };
        self.on_lost(handshake, lost, now);
        if !(counted && fault.is_timeout()) {
            self.planner.note_failure(handshake.address, fault);
        }
    }

    /// A failed recheck adds no failure of its own. It only confirms what clients have found.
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
        let observation = ending.observe(took, policy.slow_after());
        let outcome = policy.break_on.judge(&observation);
        let is_stalled = address.scopes().any(|(_, it)| it.suspicion().stalled_since().is_some());
        match (outcome, &observation) {
            // A quick ICMP error keeps no new client waiting, but it does not end a connection.
            (_, Observation::Fault(fault))
                if outcome == Outcome::Failure || (is_stalled && ending == Ending::IcmpError) =>
            {
                address.on_recheck_failed(fault, now);
                if let Some(cause) = self.tables.quorum.verdict(address) {
                    address.trip_shared(cause, now);
                }
                if ending == Ending::TimedOut && !self.tables.quorum.tells_pods_apart() {
                    address.stand_in_for_trial(now);
                }
            }
            (Outcome::Success, _) => address.on_agent_reached(now),
            // An address that turns the agent away is no place to steer a client to.
            (Outcome::Alive, _) => {
                let unverified = address.is_unverified();
                address.on_agent_reached(now);
                address.set_unverified(unverified);
            }
            _ => {}
        }
    }

    fn on_asked(&mut self, at: SocketAddr, answer: Answer, now: Time) {
        let Some(address) = self.tables.addresses.get_mut(at) else { return };
        self.touched.insert(at);
        match answer {
            Answer::Came => address.on_answered(now, now),
            Answer::Missing | Answer::NoConnection => {
                address.on_unanswered(answer == Answer::Missing, now);
                if let Some(cause) = self.tables.quorum.verdict(address) {
                    address.trip_shared(cause, now);
                    address.on_unanswered(answer == Answer::Missing, now);
                }
            }
            Answer::Void => {}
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

fn uses_rate(circuit: &Circuit) -> bool {
    circuit.policy().liveness == Liveness::Rate
}
