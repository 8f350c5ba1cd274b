//! Turns changes in the tables into a [`Plan`]: the difference between what should hold now and
//! what the caller was last told.
//!
//! Working everything out anew after each event would be simpler, but takes milliseconds with
//! thousands of endpoints. So the model names what it touched, and only that is compared.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem::take,
    net::SocketAddr,
};

use crate::{
    Cause, Circuit, EndpointId, Fault, PodId, Recheck, Report, Rotation, Rule, Scope, State,
    Tables, Time, UpstreamId, plan, rechecks, rotation::Health,
};

/// What has to change outside the model. Within a list, later entries replace earlier ones.
#[derive(Debug, Default)]
pub struct Plan {
    /// The backends that a pod's connects to a Service go to. Write them before the rules.
    pub targets: Vec<(SocketAddr, Scope, Vec<SocketAddr>)>,
    /// For a Service, addresses to dial once from inside a pod. Answer each with [`crate::Event::Dialled`].
    pub dials: Vec<(SocketAddr, PodId, Vec<SocketAddr>)>,
    /// `None` removes the rule.
    pub rules: Vec<(SocketAddr, Scope, Option<Rule>)>,
    /// Addresses to start dialling. `None` stops that.
    pub rechecks: Vec<(SocketAddr, Option<Recheck>)>,
    pub endpoints: Vec<(EndpointId, EndpointPlan)>,
    pub rotations: Vec<(UpstreamId, Rotation)>,
    pub transitions: Vec<Transition>,
    /// Addresses whose clients now go to another, or with `None` no longer do.
    pub steering: Vec<(SocketAddr, Scope, Option<SocketAddr>)>,
    /// For the metrics: handshakes that failed, or kept waiting.
    pub failed_handshakes: Vec<(SocketAddr, Fault)>,
}

/// What the proxy needs to know of an endpoint, besides its place in the rotation.
#[derive(Clone, Debug, PartialEq)]
pub struct EndpointPlan {
    pub generation: u32,
    /// Its addresses whose shared circuits have tripped.
    pub tripped: Vec<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Transition {
    pub subject: Subject,
    pub from: State,
    pub to: Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Endpoint(EndpointId),
    Address(SocketAddr, Scope),
}

#[derive(Debug, Default)]
pub(crate) struct Planner {
    plan: Plan,
    rules: BTreeMap<(SocketAddr, Scope), (Rule, State)>,
    targets: HashMap<(SocketAddr, Scope), Vec<SocketAddr>>,
    rechecks: HashMap<SocketAddr, Recheck>,
    endpoints: HashMap<EndpointId, (EndpointPlan, Health)>,
    /// These are to be compared by [`Planner::finish`].
    stale_endpoints: BTreeSet<EndpointId>,
    stale_upstreams: BTreeSet<UpstreamId>,
}

impl Planner {
    /// The layout has changed, so every pool is planned anew.
    pub fn on_configured(&mut self, tables: &Tables) {
        self.endpoints.retain(|&id, _| tables.services.endpoint(id).is_some());
        self.stale_upstreams.extend(tables.services.endpoints().map(|(_, it)| it.upstream));
    }

    pub fn note_failure(&mut self, at: SocketAddr, fault: Fault) {
        self.plan.failed_handshakes.push((at, fault));
    }

    pub fn dial(&mut self, service: SocketAddr, pod: PodId, addresses: Vec<SocketAddr>) {
        self.plan.dials.push((service, pod, addresses));
    }

    pub fn touch_endpoint(&mut self, id: EndpointId) {
        self.stale_endpoints.insert(id);
    }

    /// Compares an address, which may have been removed.
    pub fn compare_address(&mut self, tables: &Tables, at: SocketAddr, now: Time) {
        let told = self.rules.range((at, Scope::Shared)..).map(|(&key, _)| key);
        let mut gone: BTreeSet<_> = told.take_while(|&(address, _)| address == at).collect();
        for current in plan::address_reports(tables, at, now) {
            let (scope, rule, state) = (current.scope, current.rule, current.report.state);
            gone.remove(&(at, scope));
            let before = self.rules.insert((at, scope), (rule, state));
            if before.map(|(rule, _)| rule) != Some(rule) {
                self.plan.rules.push((at, scope, Some(rule)));
            }
            if before.and_then(|(rule, _)| rule.steer_to) != rule.steer_to {
                self.plan.steering.push((at, scope, rule.steer_to));
            }
            if rule.targets > 0 || before.is_some_and(|(rule, _)| rule.targets > 0) {
                self.compare_targets(at, scope, plan::targets(tables, at, scope, now));
            }
            let from = before.map_or(State::Closed, |(_, state)| state);
            if from != state {
                let (subject, to) = (Subject::Address(at, scope), current.circuit.report(now));
                self.plan.transitions.push(Transition { subject, from, to });
            }
            let generation = before.map(|(rule, _)| rule.generation);
            if scope == Scope::Shared && (from, generation) != (state, Some(rule.generation)) {
                self.stale_endpoints.extend(tables.endpoints_at(at));
            }
        }
        // The shared rule goes last, since the kernel counts every scope's refusals beside it.
        for (_, scope) in gone.into_iter().rev() {
            self.rules.remove(&(at, scope));
            self.plan.rules.push((at, scope, None));
            self.compare_targets(at, scope, Vec::new());
        }

        let wanted = rechecks::wanted(tables, at, now).filter(|it| it.0 <= now).map(|it| it.1);
        let before = match wanted {
            Some(recheck) => self.rechecks.insert(at, recheck),
            None => self.rechecks.remove(&at),
        };
        if before != wanted {
            self.plan.rechecks.push((at, wanted));
        }
    }

    fn compare_targets(&mut self, at: SocketAddr, scope: Scope, wanted: Vec<SocketAddr>) {
        if self.targets.remove(&(at, scope)).unwrap_or_default() != wanted {
            self.plan.targets.push((at, scope, wanted.clone()));
        }
        self.targets.extend((!wanted.is_empty()).then_some(((at, scope), wanted)));
    }

    /// Compares the endpoints and pools that were touched, or whose addresses changed.
    pub fn finish(&mut self, tables: &Tables, now: Time) {
        for id in take(&mut self.stale_endpoints) {
            self.compare_endpoint(tables, id, now);
        }
        for id in take(&mut self.stale_upstreams) {
            let Some(upstream) = tables.services.upstream(id) else { continue };
            let pool = upstream.endpoints.iter().map(|&id| (id, &self.endpoints[&id].1));
            let rotation = Rotation::of(&pool.collect::<Vec<_>>(), upstream.min_pool_size);
            self.plan.rotations.push((id, rotation));
        }
    }

    pub fn take_plan(&mut self) -> Plan {
        take(&mut self.plan)
    }

    fn compare_endpoint(&mut self, tables: &Tables, id: EndpointId, now: Time) -> Option<()> {
        let endpoint = tables.services.endpoint(id)?;
        let mut report = plan::endpoint_report(tables, id, now)?;
        let health = plan::health(tables, id, &report, now)?;
        let has_tripped = |&at: &SocketAddr| {
            let circuit = tables.addresses.get(at).map(|address| address.circuit());
            circuit.and_then(Circuit::opened_at).is_some()
        };
        let tripped = endpoint.addresses.iter().copied().filter(has_tripped).collect();
        let wanted = EndpointPlan { generation: endpoint.circuit.generation(), tripped };

        let (told, told_health) = self.endpoints.remove(&id).unzip();
        if told.as_ref() != Some(&wanted) {
            self.plan.endpoints.push((id, wanted.clone()));
        }
        if told_health.as_ref() != Some(&health) {
            self.stale_upstreams.insert(endpoint.upstream);
        }
        self.endpoints.insert(id, (wanted, health));
        let from = told_health.map_or(State::Closed, |health| health.state);
        if from != report.state {
            // An endpoint can recover with no circuit closing, when its name leaves a dead address.
            let nothing_closed = report.since < now || report.cause == Cause::Initial;
            if report.state == State::Closed && nothing_closed {
                report.cause = Cause::NameMoved;
            }
            let subject = Subject::Endpoint(id);
            self.plan.transitions.push(Transition { subject, from, to: report });
        }
        Some(())
    }
}
