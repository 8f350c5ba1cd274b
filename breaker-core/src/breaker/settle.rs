//! The rules between the two levels, and what they mean for the kernel and the pools.
//!
//! Each level reads only the other's own circuits, never what was derived from them, so one pass
//! settles everything.

use std::{mem::take, net::SocketAddr, sync::Arc, time::Duration};

use super::{Action, Breaker, Endpoint, Subject, Timed, Transition};
use crate::{
    Circuit, EndpointId, Gate, Pass, PodId, Refuse, Report, Rotation, State, Time,
    address::{Address, Scope},
    is_public,
    pool::Standing,
};

/// A discovered address that nobody has failed to reach for this long is forgotten.
const IDLE: Duration = Duration::from_secs(600);

/// What an endpoint's own circuit says about refusing its addresses.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Vote {
    open_until: Option<Time>,
    opened_at: Option<Time>,
    forced: Option<State>,
    probes_fail: bool,
    probes_cannot_connect: bool,
}

impl Vote {
    fn of(circuit: &Circuit, now: Time) -> Self {
        Self {
            open_until: circuit.open_until().filter(|&until| now < until),
            opened_at: circuit.opened_at(),
            forced: circuit.forced(),
            probes_fail: circuit.probes_fail(),
            probes_cannot_connect: circuit.probes_cannot_connect(),
        }
    }
}

struct Hold {
    until: Time,
    forced: bool,
    reason: Arc<str>,
}

impl Breaker {
    pub(super) fn settle(&mut self, now: Time) {
        for at in take(&mut self.dirty.memberships) {
            self.settle_membership(at, now);
        }
        for id in &self.dirty.endpoints {
            let Some(endpoint) = self.endpoints.get_mut(id) else { continue };
            endpoint.circuit.on_deadline(now);
            let vote = Some(Vote::of(&endpoint.circuit, now));
            if endpoint.vote != vote {
                endpoint.vote = vote;
                self.dirty.addresses.extend(&endpoint.addresses);
            }
        }
        for at in take(&mut self.dirty.addresses) {
            self.settle_address(at, now);
        }
        for id in take(&mut self.dirty.endpoints) {
            self.settle_endpoint(id, now);
        }
        for id in take(&mut self.dirty.upstreams) {
            let Some(upstream) = self.upstreams.get(&id) else { continue };
            let standings: Vec<_> = upstream
                .endpoints
                .iter()
                .filter_map(|id| self.endpoints[id].standing.as_ref())
                .collect();
            let rotation = Rotation::of(&standings, upstream.min_pool_size);
            self.actions.push(Action::SetRotation { id, rotation });
        }
    }

    /// An address takes the most lenient policy of its endpoints, and goes with the last of them.
    fn settle_membership(&mut self, at: SocketAddr, now: Time) {
        let Some(address) = self.addresses.get_mut(&at) else { return };
        let policies =
            address.endpoints.iter().map(|id| self.endpoints[id].circuit.policy().clone());
        let lenient = policies.reduce(|a, b| if a == b { a } else { Arc::new(a.most_lenient(&b)) });
        if take(&mut address.orphaned) && lenient.is_none() {
            return self.remove_address(at);
        }
        let policy = lenient.unwrap_or_else(|| self.discovery.clone());
        address.circuits_mut().for_each(|circuit| circuit.set_policy(policy.clone(), now));
        self.set_sampled(Timed::Address(at), &policy);
        self.dirty.addresses.insert(at);
    }

    fn settle_address(&mut self, at: SocketAddr, now: Time) {
        let Some(address) = self.addresses.get_mut(&at) else { return };
        address.shared.circuit.on_deadline(now);
        let address = &self.addresses[&at];
        let forget_at = self.forget_at(at, address);
        if forget_at.is_some_and(|at| at <= now) {
            return self.remove_address(at);
        }
        let exempt =
            address.policy().refuse == Refuse::Never || self.settings.never_refuse.covers(at);
        let hold = self.hold(at, address, now).filter(|_| !exempt);
        let spared = address
            .endpoints
            .iter()
            .any(|id| self.endpoints[id].circuit.forced() == Some(State::Closed));
        let deadline =
            address.circuits().filter_map(|circuit| circuit.deadline(now)).chain(forget_at).min();
        let tripped = address.circuits().any(|circuit| circuit.state(now) != State::Closed);
        self.timers.set(Timed::Address(at), deadline);
        self.evictable.set(at, forget_at.map(|_| (tripped, address.active)));

        let Some(address) = self.addresses.get_mut(&at) else { return };
        address.spared = spared;
        let mut gate = address.shared.own_gate(exempt);
        gate.held_until = hold.as_ref().map(|hold| hold.until);
        gate.forced |= hold.as_ref().is_some_and(|hold| hold.forced);
        address.hold_reason = hold.map(|hold| hold.reason);
        let before = (address.shared.announced, address.shared.gate.map(|gate| gate.generation));
        publish(&mut address.shared, gate, at, None, now, &mut self.actions);
        if before != (address.shared.announced, Some(gate.generation)) {
            self.dirty.endpoints.extend(&address.endpoints);
        }
        for (&id, pod) in &mut address.pods {
            let gate = pod.scope.own_gate(exempt);
            publish(&mut pod.scope, gate, at, Some(id), now, &mut self.actions);
        }
    }

    /// `None` for an address that is listed or forced, which stays.
    fn forget_at(&self, at: SocketAddr, address: &Address) -> Option<Time> {
        if !address.endpoints.is_empty() || address.shared.circuit.forced().is_some() {
            return None;
        }
        if !self.settings.discover || self.settings.never_refuse.covers(at) {
            return Some(Time::default());
        }
        let open_until = address.circuits().filter_map(Circuit::open_until).max();
        Some(address.active.max(open_until.unwrap_or_default()) + IDLE)
    }

    /// Whether the kernel refuses an address because all its endpoints are Open.
    fn hold(&self, at: SocketAddr, address: &Address, now: Time) -> Option<Hold> {
        if address.shared.circuit.forced() == Some(State::Closed) {
            return None;
        }
        let shared_with_strangers = match address.policy().refuse {
            Refuse::Open => false,
            Refuse::Auto => is_public(at.ip()),
            Refuse::Unreachable | Refuse::Never => true,
        };
        let holds = |vote: &Vote| {
            // A gateway sees no handshakes, so a probe that cannot connect stands in for them.
            let allowed =
                !shared_with_strangers || (self.settings.gateway && vote.probes_cannot_connect);
            // One pod's bad requests must not shut out the node, and a pod that got through knows
            // better than the agent's probe.
            let speaks_for_all = self.settings.quorum.is_none()
                || vote.forced.is_some()
                || (vote.probes_fail && vote.opened_at > Some(address.reached));
            allowed && speaks_for_all
        };
        let (mut until, mut forced) = (Time::NEVER, true);
        for id in &address.endpoints {
            let vote = self.endpoints[id].vote.as_ref().filter(|vote| holds(vote))?;
            until = until.min(vote.open_until?);
            forced &= vote.forced.is_some();
        }
        let reason = self.endpoints[address.endpoints.first()?].circuit.report(now).reason;
        Some(Hold { until, forced, reason })
    }

    fn settle_endpoint(&mut self, id: EndpointId, now: Time) {
        let Some(endpoint) = self.endpoints.get(&id) else { return };
        let report = self.worse_of_both(endpoint, now);
        let standing = self.standing(endpoint, &report, now);
        let is_tripped = |at: &SocketAddr| self.addresses[at].shared.circuit.opened_at().is_some();
        let published = (
            endpoint.circuit.generation(),
            endpoint.addresses.iter().copied().filter(is_tripped).collect::<Vec<_>>(),
        );
        self.timers.set(Timed::Endpoint(id), endpoint.circuit.deadline(now));

        let Some(endpoint) = self.endpoints.get_mut(&id) else { return };
        if endpoint.published.as_ref() != Some(&published) {
            endpoint.published = Some(published.clone());
            self.actions.push(Action::SetEndpoint {
                id,
                generation: published.0,
                tripped: published.1,
            });
        }
        let from = endpoint.standing.as_ref().map_or(State::Closed, |standing| standing.state);
        if endpoint.standing.as_ref() != Some(&standing) {
            endpoint.standing = Some(standing);
            self.dirty.upstreams.insert(endpoint.upstream);
        }
        if from != report.state {
            let to = explain_recovery(report, now);
            self.actions.push(Action::Announce(Transition {
                subject: Subject::Endpoint(id),
                from,
                to,
            }));
        }
    }

    fn standing(&self, endpoint: &Endpoint, report: &Report, now: Time) -> Standing {
        let policy = endpoint.circuit.policy();
        let enforced = policy.enabled && !self.paused;
        let pass = match endpoint.circuit.state(now) {
            _ if report.state == State::Open => None,
            State::Closed => Some(Pass::Free(endpoint.circuit.generation())),
            _ => endpoint.circuit.awaits_trial(now).then_some(Pass::Trial { enforced }),
        };
        Standing {
            fallback: endpoint.fallback,
            enforced,
            state: report.state,
            pass,
            reason: report.reason.clone(),
            retry_at: report.retry_at,
            reset_timeout: policy.reset_timeout,
            max_retry_after: policy.max_retry_after,
        }
    }
}

fn publish(
    scope: &mut Scope,
    gate: Gate,
    at: SocketAddr,
    pod: Option<PodId>,
    now: Time,
    actions: &mut Vec<Action>,
) {
    if scope.gate != Some(gate) {
        scope.gate = Some(gate);
        actions.push(Action::SetGate { address: at, pod, gate });
    }
    let state = scope.circuit.state(now);
    let from = std::mem::replace(&mut scope.announced, state);
    if from != state {
        let (subject, to) = (Subject::Address(at, pod), scope.circuit.report(now));
        actions.push(Action::Announce(Transition { subject, from, to }));
    }
}

/// An endpoint can recover with no circuit closing, when its name leaves a dead address.
fn explain_recovery(report: Report, now: Time) -> Report {
    if report.state == State::Closed && (report.since < now || report.reason.is_empty()) {
        return Report { reason: "it resolves to other addresses".into(), ..report };
    }
    report
}
