//! Holds what clients, the proxy and the agent's own dials have met against the right record.
//!
//! The records weigh the evidence. What is decided here is whose it is: an address's, one unknown
//! backend's behind a Service, or an endpoint's.

use std::{net::SocketAddr, time::Duration};

use super::{edits::Edits, services};
use crate::{
    Cause, Connection, Counts, Ending, EndpointId, Fault, Handshake, Observation, Outcome, Scope,
    Stamp, Successes, Tables, Target, Time, WriteStall, cluster::Symptom, connection::Findings,
    plan,
};

/// Whether trouble with an address is that address's own. A pod's trouble with a Service is held
/// against one unknown backend, for as long as any is left.
pub(super) fn is_own_trouble(tables: &Tables, at: SocketAddr, scope: Scope) -> bool {
    let Scope::Pod(pod) = scope else { return true };
    !tables.is_balanced(at) || plan::has_none_left(tables, at, pod)
}

/// Makes the record for an address's trouble. Says whether the trouble is the address's own.
fn on_trouble(edits: &mut Edits, at: SocketAddr, scope: Scope, now: Time) -> bool {
    edits.track(at, scope, true, now);
    is_own_trouble(&edits.tables, at, scope)
}

/// A handshake is a trial that has just begun, or has had to send its SYN again.
pub(super) fn on_pending(edits: &mut Edits, handshake: &Handshake, now: Time) {
    let Handshake { id, address: at, scope, started, stamp } = *handshake;
    if stamp.trial.is_none() {
        let connection = Connection { id, address: at, scope };
        services::on_symptom(edits, connection, (Symptom::LostSyn, started), now);
    }
    if on_trouble(edits, at, scope, now)
        && let Some(health) = edits.health(at, scope)
    {
        health.on_pending(handshake, now);
        if stamp.trial.is_none() {
            on_lost(edits, handshake, Fault::CONNECT_TIMEOUT, now);
        }
    }
}

/// One handshake in trouble is enough to steer the next, if the address has an equal.
fn on_lost(edits: &mut Edits, handshake: &Handshake, fault: Fault, now: Time) {
    let Handshake { address: at, scope, started, .. } = *handshake;
    if edits.tables.policy(at).break_on.counts(&fault)
        && !plan::alternatives(&edits.tables, at, now).equals.is_empty()
        && let Some(health) = edits.health(at, scope)
    {
        health.on_lost(started, fault, now);
    }
}

/// A handshake has ended. `successes` are those that came before it.
pub(super) fn on_ended(
    edits: &mut Edits,
    handshake: &Handshake,
    ending: Ending,
    took: Duration,
    successes: Successes,
    now: Time,
) {
    let Handshake { id, address: at, scope, .. } = *handshake;
    let policy = edits.tables.policy(at);
    let observation = ending.observe(took, policy.slow_after());
    let has_failed = policy.break_on.judge(&observation) == Outcome::Failure;
    services::on_ended(edits, Connection { id, address: at, scope }, has_failed, now);
    let is_own = !has_failed || on_trouble(edits, at, scope, now);
    let mut is_excused = false;
    if let Some(address) = edits.track(at, scope, false, now) {
        address.on_successes(scope, successes, now);
        if matches!((scope, ending), (Scope::Pod(_), Ending::Established)) {
            address.on_pod_reached(now);
        }
        let heard = if is_own { &observation } else { &Observation::Void };
        is_excused =
            address.health_mut(scope).is_some_and(|health| health.on_ended(handshake, heard, now));
    }
    let Observation::Fault(fault) = observation else { return };
    let lost = if fault.is_timeout() { Fault::CONNECT_TIMEOUT } else { fault.clone() };
    on_lost(edits, handshake, lost, now);
    if !is_excused {
        on_handshake_failed(edits, at, scope, fault, has_failed && is_own, now);
    }
}

/// Counts each scope's waiting handshakes as one failure, where that is due.
pub(super) fn count_waiting(edits: &mut Edits, at: SocketAddr, now: Time) {
    let Some(address) = edits.address(at) else { return };
    let scopes = address.scopes_mut();
    let failed: Vec<_> =
        scopes.filter_map(|(scope, health)| health.count_waiting(now).then_some(scope)).collect();
    for scope in failed {
        on_handshake_failed(edits, at, scope, Fault::CONNECT_TIMEOUT, true, now);
    }
}

/// Records a failure. If it `counts`, and others have found the address dead already, it is enough
/// to trip the circuit of a pod or namespace.
fn on_handshake_failed(
    edits: &mut Edits,
    at: SocketAddr,
    scope: Scope,
    fault: Fault,
    counts: bool,
    now: Time,
) {
    edits.note_failure(Target::Address(at), fault.clone(), now);
    let is_corroborated = counts && plan::is_found_unreachable(&edits.tables, at);
    if edits.tables.addresses.get(at).is_some() {
        edits.planner.plan.failed_handshakes.push((at, fault.clone()));
    }
    if let Some(health) =
        edits.health(at, scope).filter(|_| is_corroborated && scope != Scope::Shared)
    {
        health.change_circuit(now, |circuit| circuit.trip(Cause::Corroborated(fault), now));
    }
}

/// Some reports were lost, perhaps the endings of waiting handshakes.
pub(super) fn forget_waiting(edits: &mut Edits) {
    let all = edits.tables.addresses.iter();
    let waited_for =
        all.filter(|(_, address)| address.scopes().any(|(_, health)| health.due().is_some()));
    for at in waited_for.map(|(at, _)| at).collect::<Vec<_>>() {
        let scopes = edits.address(at).into_iter().flat_map(|address| address.scopes_mut());
        scopes.for_each(|(_, health)| health.forget_waiting());
    }
}

/// While the agent only observes it makes no dials, and a client that got through stands in for one.
pub(super) fn on_unrefused(edits: &mut Edits, at: SocketAddr, scope: Scope, now: Time) {
    if let Some(health) = edits.health(at, scope).filter(|health| health.circuit().policy().recheck)
    {
        health.on_reached(Cause::HandshakeCompleted, now);
    }
}

/// The recheck for `scope` has ended. If it could be made, `result` has where from, how it ended
/// and how long it took.
pub(super) fn on_rechecked(
    edits: &mut Edits,
    at: SocketAddr,
    scope: Scope,
    result: Option<(Scope, Ending, Duration)>,
    now: Time,
) {
    let scopes = edits.address(at).into_iter().flat_map(|address| address.scopes_mut());
    scopes.filter(|&(own, _)| own == scope).for_each(|(_, health)| health.on_dial_ended(now));
    if let Some((from, ending, took)) = result
        && !services::on_dialled(edits, (at, from), ending, now)
        && let Some(health) = edits.health(at, from)
    {
        health.on_dialled(ending, took, now);
    }
    if let Some((Scope::Shared, Ending::Established, _)) = result {
        for id in edits.tables.awaiting_recheck(at, now).collect::<Vec<_>>() {
            edits.change_endpoint(id, now, |circuit| circuit.advance_trials(now));
        }
    }
}

/// A connection has had no acknowledgement since then, for a write or else for keepalive probes.
pub(super) fn on_stalled(
    edits: &mut Edits,
    connection: Connection,
    since: Time,
    write: Option<WriteStall>,
    now: Time,
) {
    let policy = edits.tables.policy(connection.address);
    if policy.watches_stalls() || policy.stall_timeout.is_some() {
        on_trouble(edits, connection.address, connection.scope, now);
        services::on_symptom(edits, connection, (Symptom::Stall, since), now);
        edits.stalls.on_stalled(connection, since, write);
    }
}

/// An established connection was cut, or its peer has reset it.
pub(super) fn on_broken(edits: &mut Edits, at: SocketAddr, scope: Scope, fault: Fault, now: Time) {
    // The record holds the count of what was cut. Its client is about to try again, so the evidence
    // against the address has to be fresh.
    if fault != Fault::Reset
        && let Some(health) = edits.suspect(at, scope, now)
    {
        health.earn_dials(now);
    }
    edits.note_failure(Target::Address(at), fault, now);
}

/// Takes in what a scan at the time `scanned` has found.
pub(super) fn on_findings(edits: &mut Edits, findings: Findings, scanned: Time, now: Time) {
    for (at, when) in findings.answers {
        on_answered(edits, at, when, now);
    }
    for (Connection { id, address: at, scope }, since, gave_up) in findings.silent {
        // One silent backend says nothing about the others behind a Service.
        if scanned.since(since) >= edits.tables.policy(at).slow_after()
            && !edits.tables.is_balanced(at)
            && let Some(health) = edits.suspect(at, scope, now)
            && health.on_silent((id, since), gave_up, now)
        {
            edits.note_failure(Target::Address(at), Fault::Silence, now);
        }
    }
    for (connection, since) in findings.stalled {
        match since {
            Some(since) => on_stalled(edits, connection, since, None, now),
            None => edits.stalls.on_ended(connection, false),
        }
        edits.touched.insert(connection.address);
    }
}

/// A program that answers one caller is not frozen for any.
fn on_answered(edits: &mut Edits, at: SocketAddr, when: Time, now: Time) {
    let scopes =
        edits.tables.addresses.get_mut(at).into_iter().flat_map(|address| address.scopes_mut());
    for (_, health) in scopes {
        // Every healthy connection answers, and that must not have its address planned anew.
        edits.touched.extend(health.is_frozen().then_some(at));
        health.on_answered(when, now);
    }
}

/// The proxy or a probe got through to an address.
pub(super) fn on_reached(edits: &mut Edits, at: SocketAddr, now: Time) {
    if let Some(health) = edits.health(at, Scope::Shared) {
        health.on_reached(Cause::AgentReached, now);
    }
}

/// The proxy's connect to an endpoint has timed out. A circuit opens only after several failures,
/// and a job that makes its requests in turn would lose `connect_timeout` for each. So if the
/// endpoint has an equal, the requests go there and the agent does the waiting.
pub(super) fn on_unreached(edits: &mut Edits, id: EndpointId, started: Time, now: Time) {
    let is_rechecked =
        edits.tables.endpoint_circuit(id).is_some_and(|circuit| circuit.policy().recheck);
    if is_rechecked && edits.tables.upstreams.has_equal(id) {
        for at in edits.tables.addresses_of(id).to_vec() {
            let health = edits.health(at, Scope::Shared);
            health
                .into_iter()
                .for_each(|health| health.on_lost(started, Fault::CONNECT_TIMEOUT, now));
        }
    }
}

/// A request has `failed` at one address of a name or has not. With `None`, the address was outrun.
pub(super) fn on_served(edits: &mut Edits, at: SocketAddr, failed: Option<bool>, now: Time) {
    let Some(address) = edits.address(at) else { return };
    let policy = address.policy().clone();
    match failed {
        Some(true) => address.ejection.on_failure(&policy, now),
        Some(false) => address.ejection = Default::default(),
        None => address.ejection.eject(&policy, now),
    }
}

/// A proxied request has failed, or was a trial. `successes` is the running total of the others.
pub(super) fn on_request_ended(
    edits: &mut Edits,
    id: EndpointId,
    stamp: Stamp,
    observation: Observation,
    successes: u64,
    now: Time,
) {
    let policy = edits.tables.endpoint_circuit(id).map(|circuit| circuit.policy());
    if let Observation::Fault(fault) = &observation
        && policy.is_some_and(|policy| policy.break_on.counts(fault))
    {
        edits.note_failure(Target::Endpoint(id), fault.clone(), now);
    }
    let mut has_tripped = false;
    edits.change_endpoint(id, now, |circuit| {
        let was_closed = circuit.opened_at().is_none();
        circuit.on_successes(successes, now);
        circuit.on_outcome(stamp, &observation, now);
        has_tripped = was_closed && circuit.opened_at().is_some();
    });
    if has_tripped && matches!(observation, Observation::Fault(Fault::NoConnection { .. })) {
        for at in edits.tables.addresses_of(id).to_vec() {
            edits
                .health(at, Scope::Shared)
                .into_iter()
                .for_each(|health| health.on_endpoint_unreachable(now));
        }
    }
}

/// Takes in the successes that were only counted. They open nothing, so nothing is touched.
pub(super) fn read_successes(edits: &mut Edits, target: Target, counts: &impl Counts, now: Time) {
    match target {
        Target::Endpoint(id) => edits.tables.upstreams.change_circuit(id, |circuit| {
            circuit.on_successes(counts.request_successes(id), now);
        }),
        Target::Address(at) => {
            let Some(address) = edits.tables.addresses.get_mut(at) else { return };
            for scope in address.scopes().map(|(scope, _)| scope).collect::<Vec<_>>() {
                address.on_successes(scope, counts.handshake_successes(at, scope), now);
            }
        }
    }
}

/// Takes in the callers that were turned away from an address in trouble, and its answers.
pub(super) fn read_demand(edits: &mut Edits, at: SocketAddr, counts: &impl Counts, now: Time) {
    let Some(address) = edits.tables.addresses.get(at) else { return };
    let requests: u64 = address.endpoints().iter().map(|&id| counts.requests(id)).sum();
    let total =
        |scope| counts.turned_away(at, scope) + if scope == Scope::Shared { requests } else { 0 };
    let changed =
        address.scopes().map(|(scope, health)| (scope, health.turned_away(), total(scope)));
    let changed: Vec<_> = changed.filter(|(_, before, total)| before != total).collect();
    let is_frozen = address.scopes().any(|(_, health)| health.is_frozen());
    for (scope, _, total) in changed {
        edits.health(at, scope).into_iter().for_each(|health| health.on_turned_away(total, now));
        services::on_turned_away(edits, at, scope, now);
    }
    if is_frozen {
        on_answered(edits, at, counts.last_answer(at), now);
    }
}
