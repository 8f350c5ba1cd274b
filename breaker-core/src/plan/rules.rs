//! Each address's rule for the kernel, as a pure function of the tables and the time.
//!
//! Endpoints and addresses each read only the other's own circuits, never what was derived from
//! them, so nothing here has to be repeated until it settles.

use std::{net::SocketAddr, time::Duration};

use super::{Enforcement, enforcement, steering};
use crate::{
    Cause, Circuit, Refuse, Report, Route, Scope, State, Tables, Target, Time, address::Address,
    circuit::SLOT_GRACE, is_public, outages,
};

/// What the kernel is to do about one address, in one scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub generation: u32,
    /// `None` while Closed. After it, admit one trial at a time; a trial from before it is over.
    pub open_until: Option<Time>,
    /// Refuse until then on behalf of the endpoints, with no trial after.
    pub held_until: Option<Time>,
    /// That refusal rests on the agent's own failure to connect, which says nothing of other paths.
    pub is_held_for_path: bool,
    /// From then on every caller is a trial, since the evidence is old.
    pub stale_from: Option<Time>,
    /// If set, a server that starts to listen on this host after that time is let through at once.
    pub new_listeners_after: Option<Time>,
    /// For how long a trial that never reports keeps the slot.
    pub trial_ttl: Duration,
    /// A waiting handshake is not cut before it has itself waited this long.
    pub cut_after: Duration,
    /// Connects go there instead.
    pub steer_to: Option<SocketAddr>,
    /// Connects go in turn to so many backends, which [`crate::Plan::targets`] lists.
    pub targets: usize,
    pub enabled: bool,
    /// It is watched, but never refused.
    pub exempt: bool,
    /// An operator opened it, which beats any caller's own experience.
    pub forced: bool,
}

impl Rule {
    /// Whether a connect would be refused now, were enforcement on.
    pub fn refuses(&self, now: Time) -> bool {
        let is_open = self.open_until.max(self.held_until).is_some_and(|until| now < until);
        is_open && !self.exempt && !self.steers()
    }

    /// Whether connects go elsewhere.
    pub fn steers(&self) -> bool {
        self.steer_to.is_some() || self.targets > 0
    }
}

/// One address in one scope, as an operator sees it.
#[derive(Debug)]
pub struct AddressReport<'a> {
    pub address: SocketAddr,
    pub scope: Scope,
    pub circuit: &'a Circuit,
    pub rule: Rule,
    /// The circuit's own report, with its endpoints' cause if only they have it refused.
    pub report: Report,
}

/// The shared scope comes first, and then each pod and namespace that has a circuit.
pub fn address_reports(
    tables: &Tables,
    at: SocketAddr,
    now: Time,
) -> impl Iterator<Item = AddressReport<'_>> {
    tables.addresses.get(at).into_iter().flat_map(move |address| {
        let policy = address.policy();
        let exempt = enforcement(tables, Target::Address(at), Scope::Shared) == Enforcement::Exempt;
        let admits_new_listeners = policy.recheck || address.endpoints().is_empty();
        address.scopes().map(move |(scope, health)| {
            let circuit = health.circuit();
            let can_be_held = scope == Scope::Shared && !exempt;
            let refusal = can_be_held.then(|| endpoint_refusal(tables, at, address, now)).flatten();
            let forced = circuit.forced() == Some(State::Open);
            // A listener on 0.0.0.0 is found for any address, but serves only this host's own.
            let is_local = scope == Scope::Shared && address.route == Route::Local;
            let rule = Rule {
                generation: circuit.generation(),
                open_until: circuit.trials_from(),
                held_until: refusal.as_ref().map(|refusal| refusal.until),
                is_held_for_path: refusal.as_ref().is_some_and(|refusal| refusal.is_for_path),
                stale_from: health.stale_from(),
                new_listeners_after: (admits_new_listeners && !forced)
                    .then(|| circuit.opened_at().filter(|_| is_local).unwrap_or(Time::NEVER)),
                trial_ttl: policy.connect_timeout + SLOT_GRACE,
                cut_after: policy.cut_after(),

                steer_to: steering::target(tables, at, scope, refusal.is_some(), now)
                    .filter(|_| !exempt),
                targets: super::backends::targets(tables, at, scope, now).len(),
                enabled: policy.enabled,
                exempt,
                forced: forced || refusal.as_ref().is_some_and(|refusal| refusal.forced),
            };
            let mut report = circuit.report(now);
            if scope == Scope::Shared && (report.state != State::Closed || refusal.is_some()) {
                report.since = outages::address_down_since(tables, at).unwrap_or(report.since);
            }
            if let Some(refusal) = refusal.filter(|_| report.state != State::Open) {
                report.cause = Cause::EndpointOpen(refusal.cause.clone().into());
                report.retry_at = Some(refusal.until).filter(|&until| until != Time::NEVER);
            }
            AddressReport { address: at, scope, circuit, rule, report }
        })
    })
}

/// Whether the node, or the agent's own probes, have found that the address cannot be reached.
pub(crate) fn is_found_unreachable(tables: &Tables, at: SocketAddr) -> bool {
    let has_tripped = |circuit: &Circuit| circuit.opened_at().is_some();
    let mut endpoints = tables.endpoints_at(at).filter_map(|id| tables.endpoint_circuit(id));
    tables.addresses.get(at).is_some_and(|address| has_tripped(address.circuit()))
        || endpoints.any(|endpoint| has_tripped(endpoint) && endpoint.probes_cannot_connect())
}

/// A refusal of an address on behalf of its endpoints.
struct EndpointRefusal<'a> {
    until: Time,
    forced: bool,
    is_for_path: bool,
    cause: &'a Cause,
}

/// `Some` if all the address's endpoints are Open, and that may be held against it.
fn endpoint_refusal<'a>(
    tables: &'a Tables,
    at: SocketAddr,
    address: &Address,
    now: Time,
) -> Option<EndpointRefusal<'a>> {
    if address.circuit().forced() == Some(State::Closed) {
        return None;
    }
    let shared_with_strangers = match address.policy().refuse {
        Refuse::Open => false,
        Refuse::Auto => is_public(at.ip()),
        Refuse::Unreachable | Refuse::Never => true,
    };
    let holds = |endpoint: &&Circuit| {
        // A gateway sees no handshakes, so a probe that cannot connect stands in for them.
        let allowed =
            !shared_with_strangers || (tables.settings.gateway && endpoint.probes_cannot_connect());
        // One pod's bad requests must not shut out the node, and a pod that got through knows
        // better than the agent's probe.
        let speaks_for_all = !tables.quorum.tells_pods_apart()
            || endpoint.forced().is_some()
            || (endpoint.probes_fail() && endpoint.opened_at() > Some(address.pod_reached()));
        allowed && speaks_for_all
    };
    let cause = tables.endpoint_circuit(*address.endpoints().first()?)?.cause();
    let mut refusal =
        EndpointRefusal { until: Time::NEVER, forced: true, is_for_path: false, cause };
    for &id in address.endpoints() {
        let endpoint = tables.endpoint_circuit(id).filter(holds)?;
        refusal.until = refusal.until.min(endpoint.open_until().filter(|&until| now < until)?);
        refusal.forced &= endpoint.forced().is_some();
        refusal.is_for_path |= endpoint.forced().is_none() && endpoint.probes_cannot_connect();
    }
    Some(refusal)
}
