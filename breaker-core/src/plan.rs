//! What should hold, as pure functions of the tables and the time: each address's rule for the
//! kernel, and each endpoint's health for its pool.
//!
//! Endpoints and addresses each read only the other's own circuits, never what was derived from
//! them, so nothing here has to be repeated until it settles.

use std::{cmp::Reverse, net::SocketAddr, time::Duration};

use crate::{
    BackendReport, Cause, Circuit, EndpointId, Pass, Refuse, Report, Scope, State, Tables, Time,
    TrialSlot, address::Address, circuit::SLOT_GRACE, is_public, rotation::Health, steering,
};

/// What the kernel is to do about one address, in one scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub generation: u32,
    /// `None` while Closed. After it, admit one trial at a time; a trial from before it is over.
    pub open_until: Option<Time>,
    /// Refuse until then on behalf of the endpoints, with no trial after.
    pub held_until: Option<Time>,
    /// If set, a server that starts to listen on this host after that time is let through at once.
    pub new_listeners_after: Option<Time>,
    /// For how long a trial that never reports keeps the slot.
    pub trial_ttl: Duration,
    /// A waiting handshake is not cut before it has itself waited this long.
    pub cut_after: Duration,
    /// While it has tripped, an established connection that has stalled so long is cut.
    pub stall_timeout: Option<Duration>,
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
    pub fn refuses(&self, now: Time) -> bool {
        let is_open = self.open_until.max(self.held_until).is_some_and(|until| now < until);
        is_open && !self.exempt && !self.steers()
    }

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
        let exempt = policy.refuse == Refuse::Never || tables.never_refuses(at);
        let admits_new_listeners = policy.recheck || address.endpoints().is_empty();
        address.scopes().map(move |(scope, evidence)| {
            let circuit = evidence.circuit();
            let can_be_held = scope == Scope::Shared && !exempt;
            let hold = can_be_held.then(|| hold(tables, at, address, now)).flatten();
            let forced = circuit.forced() == Some(State::Open);
            let rule = Rule {
                generation: circuit.generation(),
                open_until: circuit.trials_from(),
                held_until: hold.as_ref().map(|hold| hold.until),
                new_listeners_after: (admits_new_listeners && !forced)
                    .then(|| circuit.opened_at().unwrap_or(Time::NEVER)),
                trial_ttl: policy.connect_timeout + SLOT_GRACE,
                cut_after: policy.cut_after(),
                stall_timeout: policy.stall_timeout,
                steer_to: steering::target(tables, at, scope, hold.is_some(), now)
                    .filter(|_| !exempt),
                targets: targets(tables, at, scope, now).len(),
                enabled: policy.enabled,
                exempt,
                forced: forced || hold.as_ref().is_some_and(|hold| hold.forced),
            };
            let mut report = circuit.report(now);
            if let Some(hold) = hold.filter(|_| report.state != State::Open) {
                report.cause = Cause::EndpointOpen(hold.cause.clone().into());
                report.retry_at = Some(hold.until).filter(|&until| until != Time::NEVER);
            }
            AddressReport { address: at, scope, circuit, rule, report }
        })
    })
}

/// The backends that a pod's connects to a Service go to. An operator's word on the Service ends
/// steering, and a backend that is forced open gets nobody.
pub(crate) fn targets(tables: &Tables, at: SocketAddr, scope: Scope, now: Time) -> Vec<SocketAddr> {
    let Scope::Pod(pod) = scope else { return Vec::new() };
    let Some(view) = tables.cluster.view(at, pod) else { return Vec::new() };
    let forced = |at| tables.addresses.get(at).and_then(|it| it.circuit().forced());
    let is_overruled = forced(at).is_some()
        || tables
            .endpoints_at(at)
            .any(|id| tables.endpoint_circuit(id).and_then(Circuit::forced).is_some())
        || tables.addresses.get(at).is_none_or(|it| it.policy().refuse == Refuse::Never)
        || !tables.is_balanced(at);
    view.targets(now).filter(|&it| !is_overruled && forced(it) != Some(State::Open)).collect()
}

/// What one pod has found out about a Service's backends.
#[derive(Debug)]
pub struct Balance {
    pub backends: usize,
    /// Where its connects go, unless it is only observed.
    pub targets: Vec<SocketAddr>,
    pub failed: Vec<BackendReport>,
}

/// `None` unless the backends are being dialled for `scope`.
pub fn balance(tables: &Tables, at: SocketAddr, scope: Scope, now: Time) -> Option<Balance> {
    let Scope::Pod(pod) = scope else { return None };
    let view = tables.cluster.view(at, pod)?;
    let (targets, failed) = (targets(tables, at, scope, now), view.failed(now).collect());
    Some(Balance { backends: view.len(), targets, failed })
}

/// A refusal of an address on behalf of its endpoints.
struct Hold<'a> {
    until: Time,
    forced: bool,
    cause: &'a Cause,
}

/// `Some` if all the address's endpoints are Open, and that may be held against it.
fn hold<'a>(tables: &'a Tables, at: SocketAddr, address: &Address, now: Time) -> Option<Hold<'a>> {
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
    let mut hold = Hold { until: Time::NEVER, forced: true, cause };
    for &id in address.endpoints() {
        let endpoint = tables.endpoint_circuit(id).filter(holds)?;
        hold.until = hold.until.min(endpoint.open_until().filter(|&until| now < until)?);
        hold.forced &= endpoint.forced().is_some();
    }
    Some(hold)
}

/// The worse of two: the endpoint's own circuit, and that of its healthiest address.
pub fn endpoint_report(tables: &Tables, id: EndpointId, now: Time) -> Option<Report> {
    let endpoint = tables.services.endpoint(id)?;
    let own = endpoint.circuit.report(now);
    let retry_at = |report: &Report| report.retry_at.unwrap_or(Time::NEVER);
    // Of two Closed circuits, the one that closed later explains the state.
    let rank = |report: &Report| {
        (report.state, if report.state == State::Closed { report.since } else { retry_at(report) })
    };
    let addresses = endpoint.addresses.iter();
    // An address that has no route stays Closed only because nobody can try it.
    let healthiest = addresses
        .filter_map(|&at| Some((at, tables.addresses.get(at)?.circuit().report(now))))
        .min_by_key(|(at, report)| {
            let unroutable = tables.addresses.unroutable().contains(at);
            (unroutable, report.state, retry_at(report), Reverse(report.since))
        });
    Some(match healthiest {
        Some((at, report))
            if report.cause != Cause::Initial
                && rank(&report) > rank(&own)
                && !(own.forced && own.state == State::Closed) =>
        {
            Report { cause: Cause::Address(at, report.cause.into()), ..report }
        }
        _ => own,
    })
}

/// What the endpoint's pool needs to know of it. `report` is its [`endpoint_report`].
pub(crate) fn health(
    tables: &Tables,
    id: EndpointId,
    report: &Report,
    now: Time,
) -> Option<Health> {
    let endpoint = tables.services.endpoint(id)?;
    let (circuit, policy) = (&endpoint.circuit, endpoint.circuit.policy());
    let (generation, enforced) = (circuit.generation(), policy.enabled && !tables.is_paused());
    let pass = match circuit.trials_from() {
        _ if report.state == State::Open => None,
        None => Some(Pass::Free(generation)),
        Some(from) => circuit.awaits_trial(now).then(|| {
            Pass::Trial(TrialSlot { generation, from, ttl: circuit.slot_ttl(), enforced })
        }),
    };
    Some(Health {
        fallback: endpoint.fallback,
        enforced,
        state: report.state,
        closed_since: (report.state == State::Closed)
            .then_some(if report.cause == Cause::Initial { Time(0) } else { report.since }),
        pass,
        cause: report.cause.clone(),
        retry_at: report.retry_at,
        reset_timeout: policy.reset_timeout,
        max_retry_after: policy.max_retry_after,
    })
}
