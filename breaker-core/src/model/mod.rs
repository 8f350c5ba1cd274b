//! The model's entry points: an event and the time go in, and a plan comes out.
//!
//! An event changes the tables and notes which addresses it touched, in `layout` and `evidence`.
//! `reconcile` then applies the rules that tie the tables together, so that each of those is written
//! once, and has the planner compare the result with what the caller was last told.

mod edits;
mod evidence;
mod layout;
mod services;

use std::{collections::BTreeSet, mem::take, net::SocketAddr};

use edits::{Edits, uses_rate};

use crate::{
    CallTotals, Check, Ending, EndpointId, Event, Ledger, Plan, Scan, Scope, State, Subject,
    Successes, Tables, Target, Time, Transition, Wait,
    address::{Address, Health},
    connection::Connections,
    enforcement,
    forecast::Forecast,
    outages,
    plan::Rechecks,
    timers::Timers,
};

/// Successes and refusals wake nobody. They are counted where they happen, and read when they matter.
pub trait Counts {
    /// The running total of an endpoint's requests that succeeded.
    fn request_successes(&self, endpoint: EndpointId) -> u64;
    /// The running total of the requests for an endpoint's upstream, whatever became of them.
    fn requests(&self, endpoint: EndpointId) -> u64;
    /// The handshakes that succeeded.
    fn handshake_successes(&self, address: SocketAddr, scope: Scope) -> Successes;
    /// The running total of the connects that the hooks refused, steered or cut.
    fn turned_away(&self, address: SocketAddr, scope: Scope) -> u64;
    /// When a connection that the address had answered last closed.
    fn last_answer(&self, address: SocketAddr) -> Time;
    /// Whether connections to the address begin with a ClientHello.
    fn speaks_tls(&self, address: SocketAddr) -> bool;
}

/// Every decision that the agent makes.
#[derive(Debug)]
pub struct Model {
    edits: Edits,
    connections: Connections,
    forecast: Forecast,
    rechecks: Rechecks,
    /// When each address's waiting handshakes next count as a failure.
    waits: Timers<SocketAddr, Time>,
    /// The addresses whose callers may be turned away, which earns them dials.
    troubled: BTreeSet<SocketAddr>,
}

impl Model {
    /// `seed` feeds the jitter.
    pub fn new(seed: u64) -> Self {
        let (connections, forecast, rechecks, waits, troubled) = Default::default();
        Self { edits: Edits::new(seed), connections, forecast, rechecks, waits, troubled }
    }

    /// What it knows. Clone it for a snapshot.
    pub fn tables(&self) -> &Tables {
        &self.edits.tables
    }

    /// What guarded programs have been waiting for, the longest first.
    pub fn waits(&self, now: Time) -> Vec<Wait> {
        let mut waits: Vec<_> = self.connections.waits(now).collect();
        waits.sort_unstable_by_key(|wait| (wait.may_be_idle, wait.since, wait.connection.id));
        waits
    }

    /// What enforcing would have done so far. Clone it for a snapshot.
    pub fn forecast(&self) -> &Ledger {
        self.forecast.ledger()
    }

    /// Adds the calls that were only counted to the forecast. Each time it reads a few hundred totals.
    pub fn count_calls(&mut self, read: impl Fn(Target) -> CallTotals, now: Time) {
        self.forecast.count_calls(read, &self.edits.tables, now);
    }

    /// Takes in one event.
    pub fn handle(&mut self, event: Event, now: Time) -> Plan {
        self.handle_all([event], now)
    }

    /// Takes in events of one moment, and plans once. A command for each endpoint of a pool would
    /// otherwise have the whole pool planned anew as many times.
    pub fn handle_all(&mut self, events: impl IntoIterator<Item = Event>, now: Time) -> Plan {
        self.step(now, |model| {
            for event in events {
                let Edits { tables, planner, .. } = &mut model.edits;
                model.forecast.on_event(&event, tables, &mut planner.plan, now);
                let changes_settings = matches!(event, Event::Configured(_) | Event::Services(_));
                model.apply(event, now);
                if changes_settings {
                    outages::on_configured(&mut model.edits.tables, now);
                    model.forecast.follow_settings(&model.edits.tables, now);
                }
            }
        })
    }

    /// When to call [`Model::on_deadline`] next.
    pub fn deadline(&self) -> Option<Time> {
        [self.edits.timers.first(), self.waits.first(), self.rechecks.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Brings about what time alone changes, except that it counts no waiting handshake.
    pub fn catch_up(&mut self, now: Time) -> Plan {
        self.step(now, |_| {})
    }

    /// Report the handshakes that have ended first, or they would be taken for waiting ones.
    pub fn on_deadline(&mut self, counts: &impl Counts, now: Time) -> Plan {
        self.step(now, |model| {
            while let Some(at) = model.waits.pop_until(now) {
                evidence::read_successes(&mut model.edits, Target::Address(at), counts, now);
                evidence::count_waiting(&mut model.edits, at, now);
            }
        })
    }

    /// Reads what is only counted. Call it about once a second: the `rate` rule would otherwise take
    /// an hour's successes for this second's, and refused callers would earn their address no dials.
    pub fn sample(&mut self, counts: &impl Counts, now: Time) -> Plan {
        self.step(now, |Self { edits, troubled, .. }| {
            for target in edits.sampled.clone() {
                evidence::read_successes(edits, target, counts, now);
            }
            troubled.iter().for_each(|&at| evidence::read_demand(edits, at, counts, now));
            services::sample(edits, counts, now);
        })
    }

    /// Takes in the state of the guarded connections.
    pub fn on_scan(&mut self, scan: &Scan, counts: &impl Counts, now: Time) -> Plan {
        self.step(now, |Self { edits, connections, forecast, .. }| {
            let findings = connections.on_scan(scan, &edits.tables, counts);
            evidence::on_findings(edits, findings, scan.at, now);
            services::on_scan(edits, scan, now);
            forecast.on_scan(scan, connections.overdue(scan, &edits.tables), &edits.tables, counts);
            edits.planner.plan.orders.extend(connections.orders(scan, &edits.tables));
        })
    }

    /// Catches up with the clock first, so that a HalfOpen is announced before the trial that ends it.
    fn step(&mut self, now: Time, change: impl FnOnce(&mut Self)) -> Plan {
        while let Some(target) = self.edits.timers.pop_until(now) {
            match target {
                Target::Endpoint(id) => {
                    self.edits.change_endpoint(id, now, |circuit| circuit.on_deadline(now));
                    self.edits.touched.extend(self.edits.tables.addresses_of(id));
                }
                Target::Address(at) => _ = self.edits.touched.insert(at),
            }
        }
        self.reconcile(now);
        change(self);
        self.reconcile(now);
        let Edits { tables, planner, .. } = &mut self.edits;
        planner.plan.checks.extend(self.rechecks.poll(tables, now));
        take(&mut planner.plan)
    }

    fn apply(&mut self, event: Event, now: Time) {
        let edits = &mut self.edits;
        match event {
            Event::Configured(layout) => layout::configure(edits, *layout, now),
            Event::Resolved(answers) => layout::on_resolved(edits, answers, now),
            Event::Routed(at, route) => {
                edits.address(at).into_iter().for_each(|address| address.route = route)
            }
            Event::PodAdded(pod) => layout::on_pod(edits, pod.id, Some(pod)),
            Event::PodRemoved(pod) => layout::on_pod(edits, pod, None),
            Event::Services(ports) => layout::on_services(edits, ports, now),
            Event::Queried(name) => edits.tables.names.on_query(name, now),
            Event::LookupFailed(name) => edits.tables.names.on_server_failure(name, now),
            Event::Named(name, addresses) => layout::on_named(edits, &name, &addresses, now),
            Event::Command(target, command) => layout::on_command(edits, target, command, now),
            Event::Paused(paused) => {
                edits.tables.settings.paused = paused;
                edits.touch_all();
            }
            Event::HandshakePending(handshake) => evidence::on_pending(edits, &handshake, now),
            Event::HandshakeEnded { handshake, ending, at, successes } => {
                let took = at.since(handshake.started);
                evidence::on_ended(edits, &handshake, ending, took, successes, now);
            }
            Event::HandshakesLost => evidence::forget_waiting(edits),
            Event::Unrefused { handshake, ending: Ending::Established, .. } => {
                evidence::on_unrefused(edits, handshake.address, handshake.scope, now);
            }
            Event::Unrefused { .. } | Event::Unrejected { .. } => {}
            Event::Checked { check: Check::Recheck { address, scope, .. }, from, ending, took } => {
                let ending = ending.map(|ending| (from, ending, took));
                evidence::on_rechecked(edits, address, scope, ending, now);
            }
            Event::Checked { check: Check::Trace { .. }, .. } => {}
            Event::Traced(trace, traced) => services::on_traced(edits, &trace, traced, now),
            Event::Departed(ips) => services::on_departed(edits, &ips, now),
            Event::Stalled(connection, stall) => {
                evidence::on_stalled(edits, connection, stall.since, Some(stall), now);
            }
            Event::StallEnded(connection) | Event::StallClosed(connection) => {
                edits.stalls.on_ended(connection, true);
                edits.touched.insert(connection.address);
            }
            Event::Inspected { id, owner, probed } => {
                let connection = self.connections.on_inspected(id, owner, probed, now);
                let address = connection.map(|connection| connection.address);
                edits
                    .touched
                    .extend(address.filter(|&at| edits.stalls.deadline(at, now).is_some()));
            }
            Event::Broken(at, scope, fault) => evidence::on_broken(edits, at, scope, fault, now),
            Event::Reached(at) => evidence::on_reached(edits, at, now),
            Event::Unreached(id, started) => evidence::on_unreached(edits, id, started, now),
            Event::Outrun(at) => evidence::on_served(edits, at, None, now),
            Event::Served { address, failed } => {
                evidence::on_served(edits, address, Some(failed), now)
            }
            Event::TrialBegan(id, stamp) => {
                edits.change_endpoint(id, now, |circuit| circuit.on_trial_began(stamp));
            }
            Event::RequestEnded { endpoint, stamp, observation, successes } => {
                evidence::on_request_ended(edits, endpoint, stamp, observation, successes, now);
            }
            Event::Probed { endpoint, probe, next_due } => {
                edits.change_endpoint(endpoint, now, |circuit| {
                    circuit.on_probe(&probe, next_due, now)
                });
            }
        }
    }

    /// Applies the rules that tie the tables together to every address that has been touched.
    fn reconcile(&mut self, now: Time) {
        let planned =
            (self.edits.planner.plan.rules.len(), self.edits.planner.plan.transitions.len());
        for at in self.edits.touched.clone() {
            self.follow_circuits(at, now);
            self.follow_steering(at, now);
        }
        services::reconcile(&mut self.edits, now);
        for at in take(&mut self.edits.touched) {
            let Edits { tables, planner, steering, stalls, .. } = &mut self.edits;
            let expiry = tables.addresses.expire(at, tables.discovers(at), now);
            steering.forget_if_gone(tables, at);
            let has_owner = |id| self.connections.has_owner(id);
            planner.plan.write_cuts.extend(stalls.compare(tables, at, has_owner, now));
            planner.compare_address(tables, at, now);
            self.schedule(at, expiry, now);
        }
        self.edits.planner.finish(&self.edits.tables, now);
        self.record_outages(planned, now);
    }

    /// Lets an address's endpoints, connections and pods have their say in its circuits.
    fn follow_circuits(&mut self, at: SocketAddr, now: Time) {
        let Edits { tables, stalls, .. } = &mut self.edits;
        let Some(address) = tables.addresses.get(at) else { return };
        // With `recheck`, the pods' verdict waits for the agent's own dial to fail.
        let is_dialled = address.policy().recheck
            && enforcement(tables, Target::Address(at), Scope::Shared).is_enforced();
        let stalled: Vec<_> = address
            .scopes()
            .map(|(scope, _)| {
                let counts = address.policy().watches_stalls()
                    && evidence::is_own_trouble(tables, at, scope);
                stalls.oldest(at, scope, now).filter(|_| counts)
            })
            .collect();
        let (is_spared, is_balanced) = (tables.is_spared(at), tables.is_balanced(at));
        let Some(address) = tables.addresses.get_mut(at) else { return };
        address.catch_up(is_spared, now);
        for ((_, health), since) in address.scopes_mut().zip(stalled) {
            health.set_stalled(since, now);
        }
        if let Some((cause, reached)) = tables.quorum.verdict(address).filter(|_| !is_balanced)
            && let Some(node) = address.health_mut(Scope::Shared)
            && (!is_dialled || node.dial_failed_since(reached))
        {
            node.change_circuit(now, |circuit| circuit.trip(cause, now));
        }
        address.share_recovery(now);
    }

    fn follow_steering(&mut self, at: SocketAddr, now: Time) {
        let edits = &mut self.edits;
        let Some((others, has_fallen)) = edits.steering.compare(&edits.tables, at, now) else {
            return;
        };
        for &other in others.iter().filter(|_| has_fallen) {
            edits.track(other, Scope::Shared, true, now);
        }
        edits.steering.verify(&mut edits.tables, at, &others, has_fallen, now);
        edits.touched.extend(others);
    }

    /// Notes when the address next needs a look.
    fn schedule(&mut self, at: SocketAddr, expiry: Option<Time>, now: Time) {
        let Edits { tables, timers, sampled, stalls, .. } = &mut self.edits;
        let (target, address) = (Target::Address(at), tables.addresses.get(at));
        let scopes = || address.into_iter().flat_map(Address::scopes).map(|(_, health)| health);
        let deadlines = scopes().filter_map(|health| health.deadline(now));
        let of_service = tables.cluster.trouble(at).map(|trouble| trouble.deadline(now));
        timers.set(
            target,
            deadlines.chain(of_service).chain(expiry).chain(stalls.deadline(at, now)).min(),
        );
        self.waits.set(at, scopes().filter_map(Health::due).min());
        self.rechecks.schedule(tables, at, now);
        let is_troubled =
            |health: &Health| health.circuit().opened_at().is_some() || health.lost().is_some();
        _ = if scopes().any(is_troubled)
            || tables.awaiting_recheck(at, now).next().is_some()
            || of_service.is_some()
        {
            self.troubled.insert(at)
        } else {
            self.troubled.remove(&at)
        };
        _ = if address.is_some_and(|address| uses_rate(address.circuit())) {
            sampled.insert(target)
        } else {
            sampled.remove(&target)
        };
    }

    /// Takes in the rules and transitions that the plan has gained since it had so many of each.
    fn record_outages(&mut self, (rules, transitions): (usize, usize), now: Time) {
        let Edits { tables, planner, .. } = &mut self.edits;
        let is_down = |tables: &Tables, at| {
            let mut scopes = tables.addresses.get(at).into_iter().flat_map(Address::scopes);
            scopes.any(|(_, health)| health.circuit().open_until().is_some())
        };
        for Transition { subject, to, .. } in &planner.plan.transitions[transitions..] {
            let target = match *subject {
                Subject::Endpoint(id) => Target::Endpoint(id),
                Subject::Address(at, _) => Target::Address(at),
            };
            if to.state == State::Open {
                if outages::on_opened(tables, target, &to.cause, now) && !to.forced {
                    self.forecast.on_outage(target, tables, now);
                }
            } else if to.state == State::Closed
                && !matches!(target, Target::Address(at) if is_down(tables, at))
            {
                tables.outages.on_ended(target, true, now);
            }
        }
        for &(at, scope, rule) in &planner.plan.rules[rules..] {
            self.forecast.on_rule((at, scope), rule, tables, now);
            // An address may be refused or steered from with no failure of its own.
            if rule.is_some_and(|rule| rule.held_until.is_some() || rule.steers()) {
                tables.outages.begin(Target::Address(at), tables.names.of(at.ip()).next(), now);
            } else if rule.is_none() && !is_down(tables, at) {
                tables.outages.on_ended(Target::Address(at), false, now);
            }
        }
    }
}
