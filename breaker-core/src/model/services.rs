//! Holds what a pod has met at a ClusterIP against the backend that was behind it.
//!
//! Each symptom has its connection traced. The backend that is named gets the evidence, in the
//! pod's own scope, and from there the usual dials and the plan take over. Only where no backend
//! can be named, or several have failed, are the others dialled too.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use super::edits::Edits;
use crate::{
    Cause, Check, Connection, ConnectionOrder, Counts, Ending, Fault, PodId, Scan, Scope,
    ServicePort, SocketState, State, Tables, Target, Time, Trace, Traced,
    cluster::{LEAST_UNANSWERED, Symptom, Trouble},
    enforcement, plan,
};

/// A connection whose first request has waited this long counts as unanswered.
const SILENT_AFTER: Duration = Duration::from_millis(800);
/// The unanswered connections that one scan may have traced.
const MAX_SILENT: usize = 64;
/// A Service with more backends than this never has them all dialled.
const MAX_SURVEYED: usize = 128;

fn is_enforced(tables: &Tables, at: SocketAddr, pod: PodId) -> bool {
    enforcement(tables, Target::Address(at), Scope::Pod(pod)).is_enforced()
}

/// Notes that the pod is calling a Service that is in trouble, if that is the agent's business.
fn enter(edits: &mut Edits, service: SocketAddr, pod: PodId, now: Time) -> Option<&mut Trouble> {
    edits.tables.cluster.port(service)?;
    edits.track(service, Scope::Pod(pod), true, now)?;
    let trouble = edits.tables.cluster.begin_trouble(service)?;
    trouble.on_call(pod, now);
    Some(trouble)
}

/// A connection has lost a SYN or has stalled, since then. It may go to a ClusterIP, or straight to a
/// backend, as those do that were steered.
pub(super) fn on_symptom(
    edits: &mut Edits,
    connection: Connection,
    (symptom, since): (Symptom, Time),
    now: Time,
) {
    let Connection { address: at, scope: Scope::Pod(pod), .. } = connection else { return };
    // Even a Service's only backend has to be named, to tell when it is gone.
    if edits.tables.is_balanced(at) || symptom == Symptom::Stall {
        let trouble = enter(edits, at, pod, now);
        trouble.map(|trouble| trouble.on_symptom((connection, None), (symptom, since), now));
    }
    for service in edits.tables.cluster.services_of(at).collect::<Vec<_>>() {
        let trouble = edits.tables.cluster.trouble_mut(service);
        if let Some(trouble) = trouble.filter(|trouble| trouble.is_called_by(pod)) {
            if symptom == Symptom::LostSyn {
                trouble.on_symptom((connection, None), (symptom, since), now);
            }
            blame(edits, (service, at), pod, (symptom, since), now);
        }
    }
}

/// A pod's handshake has ended. One that `has_failed` has left nothing to trace.
pub(super) fn on_ended(edits: &mut Edits, connection: Connection, has_failed: bool, now: Time) {
    let Connection { id, address: at, scope: Scope::Pod(pod) } = connection else { return };
    let trouble = edits.tables.cluster.trouble_mut(at);
    trouble.into_iter().for_each(|trouble| trouble.end_symptom(id, Symptom::LostSyn));
    if has_failed && edits.tables.is_balanced(at) && enter(edits, at, pod, now).is_some() {
        survey(edits, at, pod, now);
    }
}

/// Takes in what conntrack has said of a connection to a Service.
pub(super) fn on_traced(edits: &mut Edits, trace: &Trace, traced: Traced, now: Time) {
    let Trace { connection: Connection { id, scope, .. }, service, .. } = *trace;
    let Scope::Pod(pod) = scope else { return };
    let backend = match traced {
        Traced::Accepted(backend) | Traced::Waiting { backend, .. } => Some(backend),
        Traced::Closed | Traced::Unknown => None,
    };
    edits.tables.cluster.rescued +=
        u64::from(matches!(traced, Traced::Waiting { moved: true, .. }));
    let Some(trouble) = edits.tables.cluster.trouble_mut(service) else { return };
    edits.touched.insert(service);
    for (symptom, since) in trouble.on_traced(id, backend) {
        match (symptom, traced, backend) {
            (_, Traced::Closed, _) | (Symptom::LostSyn, Traced::Accepted(_), _) => {}
            (Symptom::Silence, _, Some(backend)) => on_silent(edits, service, backend, since, now),
            (Symptom::Silence, _, None) => {
                let trouble = edits.tables.cluster.trouble_mut(service);
                let unproven = trouble.filter(|it| it.unanswered.suspects().next().is_none());
                unproven.into_iter().for_each(|trouble| trouble.unanswered.rest(now));
            }
            (_, _, Some(backend)) => blame(edits, (service, backend), pod, (symptom, since), now),
            (_, _, None) => survey(edits, service, pod, now),
        }
    }
}

/// Holds a symptom against a backend, until it answers that pod again.
fn blame(
    edits: &mut Edits,
    (service, backend): (SocketAddr, SocketAddr),
    pod: PodId,
    (symptom, since): (Symptom, Time),
    now: Time,
) {
    let (tables, scope) = (&edits.tables, Scope::Pod(pod));
    let port = tables.cluster.port(service).filter(|_| tables.is_balanced(service));
    let Some(port) = port.filter(|port| port.has(backend)) else { return };
    let is_not_the_first =
        port.backends.iter().any(|&other| other != backend && plan::has_failed(tables, other, pod));
    let fault = if symptom == Symptom::Stall { Fault::Stalled } else { Fault::CONNECT_TIMEOUT };
    let health = edits.suspect(backend, scope, now);
    // An older connection may be left from an outage that is over.
    if let Some(health) = health.filter(|health| since >= health.last_success()) {
        health.on_lost(now, fault, now);
    }
    if is_not_the_first {
        survey(edits, service, pod, now);
    }
    earn_dials(edits, service, pod, now);
}

/// Has each backend dialled from inside the pod, until it answers.
fn survey(edits: &mut Edits, service: SocketAddr, pod: PodId, now: Time) {
    let (tables, scope) = (&mut edits.tables, Scope::Pod(pod));
    let is_wanted = is_enforced(tables, service, pod) && tables.is_balanced(service);
    let Some(trouble) = tables.cluster.trouble_mut(service).filter(|_| is_wanted) else { return };
    let port = trouble.port().clone();
    if port.backends.len() <= MAX_SURVEYED && trouble.begin_survey(pod, now) {
        for &backend in &port.backends {
            let health = edits.suspect(backend, scope, now);
            health.into_iter().for_each(|health| health.set_unverified(true, now));
        }
    }
    earn_dials(edits, service, pod, now);
}

/// One of the pod's callers has had to do without its unfit backends, which earns those their dials.
fn earn_dials(edits: &mut Edits, service: SocketAddr, pod: PodId, now: Time) {
    let scope = Scope::Pod(pod);
    for backend in plan::awaiting_dials(&edits.tables, service, pod) {
        let health = edits.suspect(backend, scope, now);
        health.into_iter().for_each(|health| health.earn_dials(now));
    }
}

/// Some of the pod's connects to the address have been steered or refused.
pub(super) fn on_turned_away(edits: &mut Edits, at: SocketAddr, scope: Scope, now: Time) {
    if let (Scope::Pod(pod), Some(trouble)) = (scope, edits.tables.cluster.trouble_mut(at)) {
        trouble.on_call(pod, now);
        earn_dials(edits, at, pod, now);
    }
}

/// Takes in a dial to a backend from inside a pod. Says whether nothing more is to be made of it.
pub(super) fn on_dialled(
    edits: &mut Edits,
    (at, scope): (SocketAddr, Scope),
    ending: Ending,
    now: Time,
) -> bool {
    let is_backend = scope != Scope::Shared && edits.tables.cluster.policy_of_backend(at).is_some();
    let Some(health) = edits.health(at, scope).filter(|_| is_backend) else { return false };
    // A quick error ends an outage of any other address, since it keeps nobody waiting. But it
    // makes no backend fit to steer to.
    let is_error = matches!(ending, Ending::Reset | Ending::IcmpError);
    // A survey finds the backend that the pod's own clients have met, so its neighbours may go by that.
    if is_error || (ending == Ending::TimedOut && health.is_unverified()) {
        health.on_lost(now, Fault::Handshake { ending, slow: !is_error }, now);
    }
    is_error
}

/// Looks for connections to Services whose first request has had no answer, and for answers.
pub(super) fn on_scan(edits: &mut Edits, scan: &Scan, now: Time) {
    let mut room = MAX_SILENT;
    let has_trouble = edits.tables.cluster.troubled().next().is_some();
    for socket in &scan.sockets {
        let Connection { id, address: at, scope: Scope::Pod(pod) } = socket.connection else {
            continue;
        };
        if let Some(answered) = socket.last_received.filter(|_| has_trouble) {
            if let Some(trouble) = edits.tables.cluster.trouble_mut(at) {
                let backend = trouble.backend_of(id, Symptom::Silence);
                on_answered(edits, at, backend, answered);
            }
            for service in suspecting(&edits.tables, at) {
                on_answered(edits, service, Some(at), answered);
            }
        } else if let Some(asked) = unanswered_since(socket, scan.at).filter(|_| room > 0) {
            room -= usize::from(on_unanswered(edits, socket.connection, pod, asked, now));
        }
    }
}

/// The Services that hold unanswered connections against this backend.
fn suspecting(tables: &Tables, backend: SocketAddr) -> Vec<SocketAddr> {
    // Every suspect has a record, and most addresses have none.
    tables
        .addresses
        .get(backend)
        .map_or(Vec::new(), |_| tables.cluster.services_of(backend).collect())
}

/// Only a recent one counts, so that a one-way stream is heard of once and then left in peace.
fn unanswered_since(socket: &SocketState, now: Time) -> Option<Time> {
    let is_waiting = socket.last_received.is_none() && !socket.has_unacknowledged;
    let ages = SILENT_AFTER..SILENT_AFTER * 12;
    socket.last_sent.filter(|&asked| is_waiting && ages.contains(&now.since(asked)))
}

/// Says whether the connection is to be traced.
fn on_unanswered(
    edits: &mut Edits,
    connection: Connection,
    pod: PodId,
    asked: Time,
    now: Time,
) -> bool {
    let (at, silence, cluster) =
        (connection.address, (Symptom::Silence, asked), &edits.tables.cluster);
    // Affinity and topology hints spread connections unevenly, so one backend may rightly have them all.
    let is_watched = |service| {
        cluster.port(service).is_some_and(|port| port.may_steer)
            && cluster.trouble(service).is_none_or(|it| it.unanswered.is_watching(now))
    };
    if edits.tables.is_balanced(at) {
        let trouble = if is_watched(at) { enter(edits, at, pod, now) } else { None };
        return trouble.is_some_and(|trouble| trouble.on_symptom((connection, None), silence, now));
    }
    for service in cluster.services_of(at).filter(|&it| is_watched(it)).collect::<Vec<_>>() {
        let trouble = edits.tables.cluster.trouble_mut(service).filter(|it| it.is_called_by(pod));
        if trouble.is_some_and(|trouble| trouble.on_symptom((connection, Some(at)), silence, now)) {
            on_silent(edits, service, at, asked, now);
        }
    }
    false
}

fn on_silent(edits: &mut Edits, service: SocketAddr, backend: SocketAddr, asked: Time, now: Time) {
    let trouble = edits.tables.cluster.trouble_mut(service);
    let Some(trouble) = trouble.filter(|trouble| trouble.port().has(backend)) else { return };
    trouble.unanswered.on_unanswered(backend, asked);
    let port = trouble.port().clone();
    // The hooks note the answers of an address only while it has a record. Those of steered
    // connections are not the ClusterIP's, so two siblings are watched too.
    let siblings = port.backends.iter().filter(|&&other| !edits.tables.is_ejected(other));
    let siblings: Vec<_> = siblings.filter(|&&other| other != backend).take(2).copied().collect();
    siblings
        .into_iter()
        .chain([backend])
        .for_each(|at| _ = edits.track(at, Scope::Shared, true, now));
    let ejection = edits.address(backend).map(|address| &mut address.ejection);
    // A request that was sent after its wait was its trial.
    if let Some(ejection) = ejection.filter(|it| it.retry_at().is_some_and(|due| due <= asked)) {
        ejection.eject(&port.policy, now);
    }
}

fn on_answered(edits: &mut Edits, service: SocketAddr, backend: Option<SocketAddr>, at: Time) {
    let trouble = edits.tables.cluster.trouble_mut(service);
    if trouble.is_some_and(|trouble| trouble.unanswered.on_answered(backend, at)) {
        backend.into_iter().for_each(|backend| readmit(edits, backend));
    }
}

fn readmit(edits: &mut Edits, backend: SocketAddr) {
    if edits.tables.is_ejected(backend) {
        edits
            .address(backend)
            .into_iter()
            .for_each(|address| address.ejection = Default::default());
    }
}

/// Reads what the hooks have only counted of the Services in trouble: the answers, and which other
/// pods call them. Those are then steered without a failure of their own.
pub(super) fn sample(edits: &mut Edits, counts: &impl Counts, now: Time) {
    for service in edits.tables.cluster.troubled().collect::<Vec<_>>() {
        let tables = &edits.tables;
        let backends = tables.cluster.port(service).into_iter().flat_map(|port| &port.backends);
        let watched: Vec<_> =
            backends.filter(|&&backend| tables.addresses.get(backend).is_some()).copied().collect();
        on_answered(edits, service, None, counts.last_answer(service));
        for backend in watched {
            on_answered(edits, service, Some(backend), counts.last_answer(backend));
        }
        let tables = &edits.tables;
        let pods: Vec<_> = match plan::has_unfit_backend(tables, service) {
            true => tables.quorum.pods().collect(),
            false => {
                tables.cluster.trouble(service).into_iter().flat_map(Trouble::callers).collect()
            }
        };
        pods.into_iter().for_each(|pod| read_calls(edits, service, pod, counts, now));
        end_trials(edits, service, now);
    }
}

/// On a busy node the scans are far apart, and can miss a trial that goes unanswered. So a backend
/// has also failed its trial once it has had its turn about twice, and has not answered.
fn end_trials(edits: &mut Edits, service: SocketAddr, now: Time) {
    let tables = &edits.tables;
    let Some(trouble) = tables.cluster.trouble(service) else { return };
    let is_due = |&backend: &SocketAddr| {
        let retry_at = tables.addresses.get(backend).and_then(|it| it.ejection.retry_at());
        retry_at.is_some_and(|due| due <= now)
    };
    let on_trial: Vec<_> = trouble.unanswered.suspects().filter(is_due).collect();
    let callers = trouble.callers().filter_map(|pod| tables.health(service, Scope::Pod(pod)));
    let steered: u64 = callers.map(|health| health.turned_away()).sum();
    let (began, port) = (trouble.unanswered.trial_began.unwrap_or(steered), trouble.port().clone());
    let is_over = steered >= began + 2 * plan::TRIAL_SHARE as u64;
    if let Some(trouble) = edits.tables.cluster.trouble_mut(service) {
        trouble.unanswered.trial_began = (!on_trial.is_empty() && !is_over).then_some(began);
    }
    for backend in on_trial.into_iter().filter(|_| is_over) {
        edits.address(backend).into_iter().for_each(|it| it.ejection.eject(&port.policy, now));
    }
}

fn read_calls(edits: &mut Edits, service: SocketAddr, pod: PodId, counts: &impl Counts, now: Time) {
    let scope = Scope::Pod(pod);
    let successes = counts.handshake_successes(service, scope);
    if successes.latest == Time(0) || now >= successes.latest + plan::PERMISSION {
        return;
    }
    let address = edits.track(service, scope, true, now);
    address.into_iter().for_each(|address| address.on_successes(scope, successes, now));
    // No dial can clear what a pod has found that is only observed, so that has to lapse.
    if is_enforced(&edits.tables, service, pod) && plan::has_unfit_backend(&edits.tables, service) {
        let trouble = edits.tables.cluster.trouble_mut(service);
        trouble.into_iter().for_each(|trouble| trouble.on_call(pod, successes.latest));
    }
}

/// A Service has changed, or with `None` is gone. What was held against a backend goes when it does.
pub(super) fn set_port(
    edits: &mut Edits,
    at: SocketAddr,
    port: Option<Arc<ServicePort>>,
    now: Time,
) {
    let before = edits.tables.cluster.trouble(at).cloned();
    edits.tables.cluster.set_port(at, port.clone());
    if let Some(before) = before {
        let has_left =
            |&&backend: &&SocketAddr| port.as_ref().is_none_or(|port| !port.has(backend));
        for &backend in before.port().backends.iter().filter(has_left) {
            before.callers().for_each(|pod| forget(edits, backend, pod, now));
            readmit(edits, backend);
        }
    }
    if has_forced_backend(&edits.tables, at) {
        on_forced(edits, at, now);
    }
}

/// An operator has given a command about an address, which may be a backend.
pub(super) fn on_command(edits: &mut Edits, backend: SocketAddr, now: Time) {
    for service in edits.tables.cluster.all_services_of(backend) {
        on_forced(edits, service, now);
    }
}

fn on_forced(edits: &mut Edits, service: SocketAddr, now: Time) {
    edits.track(service, Scope::Shared, true, now);
    edits.tables.cluster.begin_trouble(service);
}

fn has_forced_backend(tables: &Tables, service: SocketAddr) -> bool {
    let mut backends = tables.cluster.port(service).into_iter().flat_map(|port| &port.backends);
    backends.any(|&backend| tables.forced(Target::Address(backend)) == Some(State::Open))
}

/// These pods are no longer endpoints of any Service.
pub(super) fn on_departed(edits: &mut Edits, ips: &[IpAddr], now: Time) {
    for &ip in ips {
        edits.tables.cluster.on_departed(ip, now);
        edits.touched.extend(edits.tables.circuits_at(ip));
    }
    edits.touched.extend(edits.tables.cluster.troubled());
}

/// Forgets what the pod has found at a backend, unless another of its Services has that too.
fn forget(edits: &mut Edits, backend: SocketAddr, pod: PodId, now: Time) {
    let cluster = &edits.tables.cluster;
    let is_called = |service| cluster.trouble(service).is_some_and(|it| it.is_called_by(pod));
    if edits.tables.health(backend, Scope::Pod(pod)).is_some()
        && !cluster.services_of(backend).any(is_called)
        && let Some(health) = edits.health(backend, Scope::Pod(pod))
    {
        health.forget_signs();
        health.set_unverified(false, now);
        health.change_circuit(now, |circuit| circuit.recover(Cause::Lapsed, now));
    }
}

/// Applies the rules that tie a Service to its backends, wherever one of them has been touched.
pub(super) fn reconcile(edits: &mut Edits, now: Time) {
    let cluster = &edits.tables.cluster;
    let services: BTreeSet<_> = (edits.touched.iter())
        .flat_map(|&at| cluster.services_of(at).chain(cluster.trouble(at).map(|_| at)))
        .collect();
    edits.touched.extend(&services);
    for service in services {
        judge_silence(edits, service, now);
        order_traces(edits, service, now);
        follow_callers(edits, service, now);
    }
    for at in edits.touched.clone() {
        cut_departed(edits, at, now);
    }
}

/// Ejects the backends that stand out by their silence, as long as at most half are silent.
fn judge_silence(edits: &mut Edits, service: SocketAddr, now: Time) {
    let tables = &edits.tables;
    let Some(trouble) = tables.cluster.trouble(service) else { return };
    let (port, unanswered) = (trouble.port().clone(), &trouble.unanswered);
    let (threshold, total) =
        (LEAST_UNANSWERED.max(port.policy.failure_threshold as usize), port.backends.len());
    let is_silent = |&backend: &SocketAddr| {
        tables.is_ejected(backend) || unanswered.count(backend, now) >= threshold
    };
    let mut silent: Vec<_> = unanswered.suspects().filter(is_silent).collect();
    if silent.len() * 2 > total {
        silent.into_iter().for_each(|backend| readmit(edits, backend));
        edits
            .tables
            .cluster
            .trouble_mut(service)
            .into_iter()
            .for_each(|it| it.unanswered.rest(now));
        return;
    }
    silent.retain(|&it| !tables.is_ejected(it) && unanswered.stands_out(it, total, now));
    for backend in silent {
        edits.note_failure(Target::Address(backend), Fault::NoAnswer, now);
        edits.address(backend).into_iter().for_each(|it| it.ejection.eject(&port.policy, now));
    }
}

fn order_traces(edits: &mut Edits, service: SocketAddr, now: Time) {
    let due = edits.tables.cluster.trouble_mut(service).map(|trouble| trouble.poll_traces(now));
    let mut by_pod = BTreeMap::<PodId, Vec<Trace>>::new();
    for (connection, symptom) in due.into_iter().flatten() {
        let Scope::Pod(pod) = connection.scope else { continue };
        let may_move = symptom == Symptom::LostSyn && is_enforced(&edits.tables, service, pod);
        let mut move_to =
            if may_move { plan::fittest(&edits.tables, service, pod) } else { Vec::new() };
        // One of two may be the very backend that it waits for.
        edits.seeds.shuffle(&mut move_to);
        move_to.truncate(2);
        by_pod.entry(pod).or_default().push(Trace { connection, service, move_to });
    }
    let checks = by_pod.into_iter().map(|(pod, traces)| Check::Trace { pod, traces });
    edits.planner.plan.checks.extend(checks);
}

/// Keeps the Service's circuit closed for each pod that has a backend left, and forgets idle pods.
fn follow_callers(edits: &mut Edits, service: SocketAddr, now: Time) {
    let Some(trouble) = edits.tables.cluster.trouble_mut(service) else { return };
    let (idle, port, is_over) = (trouble.expire(now), trouble.port().clone(), trouble.is_over());
    let callers: Vec<_> = trouble.callers().map(|pod| (pod, Cause::BackendAnswered)).collect();
    for &pod in &idle {
        port.backends.iter().for_each(|&backend| forget(edits, backend, pod, now));
    }
    for (pod, cause) in callers.into_iter().chain(idle.into_iter().map(|pod| (pod, Cause::Lapsed)))
    {
        if edits.tables.is_balanced(service)
            && !plan::has_none_left(&edits.tables, service, pod)
            && let Some(health) = edits.health(service, Scope::Pod(pod))
        {
            health.forget_waiting();
            health.change_circuit(now, |circuit| circuit.recover(cause, now));
        }
    }
    let is_resting = |trouble: &Trouble| !trouble.unanswered.is_watching(now);
    if is_over
        && !has_forced_backend(&edits.tables, service)
        && !edits.tables.cluster.trouble(service).is_some_and(is_resting)
    {
        port.backends.iter().for_each(|&backend| readmit(edits, backend));
        edits.tables.cluster.end_trouble(service);
    }
}

/// Ends the stalled connections whose backend is gone, since nothing will ever acknowledge them.
fn cut_departed(edits: &mut Edits, at: SocketAddr, now: Time) {
    let (tables, cluster) = (&edits.tables, &edits.tables.cluster);
    let is_doomed = |&Connection { id, scope, .. }: &Connection| {
        let backend = cluster.trouble(at).and_then(|it| it.backend_of(id, Symptom::Stall));
        cluster.has_departed(backend.unwrap_or(at).ip(), now)
            && tables.policy(at).stall_timeout.is_some()
            && enforcement(tables, Target::Address(at), scope).is_enforced()
    };
    for connection in edits.stalls.connections(at, now).filter(is_doomed).collect::<Vec<_>>() {
        [true, false].into_iter().for_each(|is_write| edits.stalls.on_ended(connection, is_write));
        edits.planner.plan.orders.push((connection, ConnectionOrder::Abort(Fault::BackendGone)));
    }
}
