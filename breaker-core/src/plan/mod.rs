//! What should hold outside the model, and how that differs from what the caller was last told.
//!
//! The files beside this one are pure functions from the tables to rules, steering, rotations and
//! checks. [`Planner`] remembers their last results, and puts the differences into a [`Plan`].

mod backends;
mod checks;
mod endpoints;
mod enforcement;
mod rules;
mod steering;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem::take,
    net::SocketAddr,
};

pub use backends::{BackendReport, Balance, balance, unfit_backends};
pub(crate) use backends::{
    PERMISSION, TRIAL_SHARE, awaiting_dials, fittest, has_failed, has_none_left, has_unfit_backend,
};
pub use checks::Check;
pub(crate) use checks::Rechecks;
pub use endpoints::{AddressPlan, EndpointPlan, endpoint_report};
pub use enforcement::{Enforcement, enforcement};
pub(crate) use rules::is_found_unreachable;
pub use rules::{AddressReport, Rule, address_reports};
pub(crate) use steering::{Steering, alternatives};

use crate::{
    Cause, Connection, ConnectionOrder, EndpointId, Fault, Report, Rotation, Scope, State, Tables,
    Time, UpstreamId, WriteCut, upstream::EndpointStatus,
};

/// What has to change outside the model. Within a list, later entries replace earlier ones.
#[derive(Debug, Default)]
pub struct Plan {
    /// The backends that a pod's connects to a Service go to. Write them before the rules.
    pub targets: Vec<(SocketAddr, Scope, Vec<SocketAddr>)>,
    /// `None` removes the rule.
    pub rules: Vec<(SocketAddr, Scope, Option<Rule>)>,
    /// The agent's own dials.
    pub checks: Vec<Check>,
    /// When the hooks are to end each stalled write, by its connection's id. `None` takes that back.
    pub write_cuts: Vec<(u64, Option<WriteCut>)>,
    /// The other cuts, and the looks and probes that lead up to them.
    pub orders: Vec<(Connection, ConnectionOrder)>,
    pub endpoints: Vec<(EndpointId, EndpointPlan)>,
    pub rotations: Vec<(UpstreamId, Rotation)>,
    pub transitions: Vec<Transition>,
    /// Addresses whose clients now go to another, or with `None` no longer do.
    pub steering: Vec<(SocketAddr, Scope, Option<SocketAddr>)>,
    /// For the metrics: handshakes that failed, or kept waiting.
    pub failed_handshakes: Vec<(SocketAddr, Fault)>,
    /// And connects that enforcing would have refused, and that then proved it wrong.
    pub refused_wrongly: Vec<SocketAddr>,
}

/// A circuit has changed its state.
#[derive(Clone, Debug, PartialEq)]
pub struct Transition {
    pub subject: Subject,
    pub from: State,
    pub to: Report,
}

/// Whose circuit it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Endpoint(EndpointId),
    Address(SocketAddr, Scope),
}

#[derive(Debug, Default)]
pub(crate) struct Planner {
    /// What has been planned since the caller was last answered.
    pub plan: Plan,
    rules: BTreeMap<(SocketAddr, Scope), (Rule, State)>,
    targets: HashMap<(SocketAddr, Scope), Vec<SocketAddr>>,
    /// The entries are boxed, since up to half of the slots are empty.
    endpoints: HashMap<EndpointId, Box<(EndpointPlan, EndpointStatus)>>,
    /// These are to be compared by [`Planner::finish`].
    stale_endpoints: BTreeSet<EndpointId>,
    stale_upstreams: BTreeSet<UpstreamId>,
}

impl Planner {
    /// The layout has changed, so every pool is planned anew.
    pub fn on_configured(&mut self, tables: &Tables) {
        self.endpoints.retain(|&id, _| tables.upstreams.endpoint(id).is_some());
        self.stale_upstreams
            .extend(tables.upstreams.endpoints().map(|(_, endpoint)| endpoint.upstream));
    }

    /// Has the endpoint compared by the next [`Planner::finish`].
    pub fn touch_endpoint(&mut self, id: EndpointId) {
        self.stale_endpoints.insert(id);
    }

    /// Compares an address, which may have been removed.
    pub fn compare_address(&mut self, tables: &Tables, at: SocketAddr, now: Time) {
        let told = self.rules.range((at, Scope::Shared)..).map(|(&key, _)| key);
        let mut gone: BTreeSet<_> = told.take_while(|&(address, _)| address == at).collect();
        for current in address_reports(tables, at, now) {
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
                self.compare_targets(at, scope, backends::targets(tables, at, scope, now));
            }
            let from = before.map_or(State::Closed, |(_, state)| state);
            if from != state {
                let (subject, to) = (Subject::Address(at, scope), current.circuit.report(now));
                self.plan.transitions.push(Transition { subject, from, to });
            }
        }
        self.stale_endpoints.extend(tables.endpoints_at(at));
        // The shared rule goes last, since the kernel counts every scope's refusals beside it.
        for (_, scope) in gone.into_iter().rev() {
            self.rules.remove(&(at, scope));
            self.plan.rules.push((at, scope, None));
            self.compare_targets(at, scope, Vec::new());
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
            let Some(upstream) = tables.upstreams.upstream(id) else { continue };
            let pool = upstream.endpoints.iter().map(|&id| (id, &self.endpoints[&id].1));
            let rotation = Rotation::of(&pool.collect::<Vec<_>>(), upstream.min_pool_size);
            self.plan.rotations.push((id, rotation));
        }
    }

    fn compare_endpoint(&mut self, tables: &Tables, id: EndpointId, now: Time) -> Option<()> {
        let endpoint = tables.upstreams.endpoint(id)?;
        let mut report = endpoint_report(tables, id, now)?;
        let status = endpoints::endpoint_status(tables, id, &report, now)?;
        let wanted = endpoints::endpoint_plan(tables, id)?;
        let (told, told_status) = self.endpoints.remove(&id).map(|told| *told).unzip();
        if told.as_ref() != Some(&wanted) {
            self.plan.endpoints.push((id, wanted.clone()));
        }
        if told_status.as_ref() != Some(&status) {
            self.stale_upstreams.insert(endpoint.upstream);
        }
        self.endpoints.insert(id, Box::new((wanted, status)));
        let from = told_status.map_or(State::Closed, |status| status.state);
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
