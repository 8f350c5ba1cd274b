//! Where a pod's connects to a Service go, as a pure function of the tables.
//!
//! Each backend has a standing in the eyes of each pod, and the pod is steered to those with the
//! best. What its neighbours have found counts for that, and never towards refusing it.

use std::{net::SocketAddr, time::Duration};

use super::{Enforcement, enforcement};
use crate::{
    Cause, Fault, PodId, Report, Scope, State, Tables, Target, Time, address::Health,
    cluster::Trouble,
};

/// A firewall may forbid a pod the ClusterIP and not the backends, and steering must not get round
/// that. So a pod is steered only for so long after the ClusterIP itself has answered it.
pub(crate) const PERMISSION: Duration = Duration::from_secs(20);
/// While it is steered, the agent dials the ClusterIP in its place once that answer is this old.
const RENEWAL: Duration = Duration::from_secs(8);
/// A silent backend whose wait is over gets about one connection in so many, as its trial.
pub(crate) const TRIAL_SHARE: usize = 32;

/// What one pod has found out about a Service's backends.
#[derive(Debug)]
pub struct Balance {
    pub backends: usize,
    /// Where its connects go, unless it is only observed.
    pub targets: Vec<SocketAddr>,
    pub failed: Vec<BackendReport>,
}

/// A backend that has failed, as an operator sees it.
#[derive(Debug)]
pub struct BackendReport {
    pub address: SocketAddr,
    pub report: Report,
}

/// How fit a backend is for one pod's connects, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Sound,
    /// It has failed a neighbour, and has not answered this pod since.
    Doubted,
    /// It accepts connections and does not answer them.
    Silent,
    Failed,
    ForcedOpen,
}

/// Whether the pod's own connections or the dials from inside it have failed at the backend.
pub(crate) fn has_failed(tables: &Tables, backend: SocketAddr, pod: PodId) -> bool {
    let Some(own) = tables.health(backend, Scope::Pod(pod)) else { return false };
    // Where the agent may not enter the pod, it makes the dials that were asked for from outside.
    let fails_agent = || tables.health(backend, Scope::Shared).is_some_and(Health::dials_fail);
    // A frozen address is not dialled, so nothing would ever clear it here.
    !own.is_frozen()
        && (own.lost().is_some() || own.dials_fail() || (own.is_unverified() && fails_agent()))
}

/// The latest failure that a pod has met at the backend, and when. One that gets through to no
/// backend at all is cut off by itself, and so is no witness.
fn witnessed(tables: &Tables, service: SocketAddr, backend: SocketAddr) -> Option<(Time, &Fault)> {
    let failures = tables.addresses.get(backend)?.scopes().filter_map(|(scope, health)| {
        let since = health.lost_since().filter(|_| !health.is_frozen())?;
        (tables.health(service, scope)?.last_success() > since).then_some((since, health.lost()?))
    });
    failures.max_by_key(|&(since, _)| since)
}

fn standing(tables: &Tables, service: SocketAddr, backend: SocketAddr, pod: PodId) -> Standing {
    let Some(address) = tables.addresses.get(backend) else { return Standing::Sound };
    let reached = address.health(Scope::Pod(pod)).map(Health::last_success);
    match address.circuit().forced() {
        Some(State::Open) => Standing::ForcedOpen,
        Some(_) => Standing::Sound,
        None if has_failed(tables, backend, pod) => Standing::Failed,
        None if address.ejection.retry_at().is_some() => Standing::Silent,
        None if witnessed(tables, service, backend).map(|(since, _)| since) > reached => {
            Standing::Doubted
        }
        None => Standing::Sound,
    }
}

fn standings(tables: &Tables, service: SocketAddr, pod: PodId) -> Vec<(SocketAddr, Standing)> {
    let trouble = tables.cluster.trouble(service).filter(|trouble| trouble.is_called_by(pod));
    let backends = trouble.into_iter().flat_map(|trouble| &trouble.port().backends);
    backends.map(|&backend| (backend, standing(tables, service, backend, pod))).collect()
}

/// Whether every backend has failed the pod. Only then do its failures count against the Service.
pub(crate) fn has_none_left(tables: &Tables, service: SocketAddr, pod: PodId) -> bool {
    let all = standings(tables, service, pod);
    !all.is_empty() && all.iter().all(|&(_, standing)| standing >= Standing::Failed)
}

/// Whether any backend of the Service is one to steer the node's pods round.
pub(crate) fn has_unfit_backend(tables: &Tables, service: SocketAddr) -> bool {
    let backends = tables.cluster.port(service).into_iter().flat_map(|port| &port.backends);
    backends.copied().any(|backend| {
        tables.forced(Target::Address(backend)) == Some(State::Open)
            || tables.is_ejected(backend)
            || witnessed(tables, service, backend).is_some()
    })
}

/// The backends that only a dial from inside the pod can give back to it.
pub(crate) fn awaiting_dials(tables: &Tables, service: SocketAddr, pod: PodId) -> Vec<SocketAddr> {
    let all = standings(tables, service, pod).into_iter();
    let awaiting =
        all.filter(|(_, standing)| matches!(standing, Standing::Doubted | Standing::Failed));
    awaiting.map(|(backend, _)| backend).collect()
}

/// Whether steering rests on a dial to the address, which is a backend or else the ClusterIP.
pub(super) fn wants_dial(tables: &Tables, at: SocketAddr, scope: Scope, now: Time) -> bool {
    let Scope::Pod(pod) = scope else { return false };
    let is_awaited = |service| {
        tables.cluster.trouble(service).is_some_and(|trouble| trouble.is_called_by(pod))
            && matches!(standing(tables, service, at, pod), Standing::Doubted | Standing::Failed)
    };
    let is_due = tables.health(at, scope).is_some_and(|own| now >= own.last_success() + RENEWAL);
    (is_due && !targets(tables, at, scope, now).is_empty())
        || tables.cluster.services_of(at).any(is_awaited)
}

/// The backends with the best standing, unless all have failed or the choice is not the agent's. An
/// operator's word on the Service ends steering.
pub(crate) fn fittest(tables: &Tables, service: SocketAddr, pod: PodId) -> Vec<SocketAddr> {
    let mut circuits =
        tables.endpoints_at(service).map(Target::Endpoint).chain([Target::Address(service)]);
    let may_choose = tables.is_balanced(service)
        && tables.cluster.port(service).is_some_and(|port| port.may_steer)
        && !circuits.any(|target| tables.forced(target).is_some())
        && enforcement(tables, Target::Address(service), Scope::Pod(pod)) != Enforcement::Exempt;
    let all = if may_choose { standings(tables, service, pod) } else { Vec::new() };
    // kube-proxy gives one that is not ready its share, but the agent gives it nobody else's.
    let rank = |&(backend, standing): &(SocketAddr, Standing)| {
        (standing, tables.cluster.port(service).is_some_and(|port| port.unready.contains(&backend)))
    };
    let best = all.iter().map(rank).min().filter(|&(best, _)| best < Standing::Failed);
    all.iter().filter(|own| Some(rank(own)) == best).map(|&(backend, _)| backend).collect()
}

/// The backends that a pod's connects to a Service go to, in turn. With none, they are left to
/// kube-proxy.
pub(super) fn targets(tables: &Tables, at: SocketAddr, scope: Scope, now: Time) -> Vec<SocketAddr> {
    let (Scope::Pod(pod), Some(trouble)) = (scope, tables.cluster.trouble(at)) else {
        return Vec::new();
    };
    let reached = tables.health(at, scope).map(Health::last_success);
    let is_permitted = reached.is_some_and(|at| at > Time(0) && now < at + PERMISSION);
    let fittest = if is_permitted { fittest(tables, at, pod) } else { Vec::new() };
    let are_equal = || {
        let all = standings(tables, at, pod);
        all.iter().all(|&(_, standing)| standing == all[0].1)
    };
    if fittest.is_empty() || are_equal() {
        return Vec::new();
    }
    let on_trial: Vec<_> = on_trial(tables, (at, trouble), pod, now).collect();
    let rounds = if on_trial.is_empty() { 1 } else { TRIAL_SHARE.div_ceil(fittest.len()) };
    [fittest.repeat(rounds), on_trial].concat()
}

/// Only real calls can find that a silent backend answers again.
fn on_trial(
    tables: &Tables,
    (service, trouble): (SocketAddr, &Trouble),
    pod: PodId,
    now: Time,
) -> impl Iterator<Item = SocketAddr> {
    trouble.unanswered.suspects().filter(move |&backend| {
        let retry_at = tables.addresses.get(backend).and_then(|it| it.ejection.retry_at());
        retry_at.is_some_and(|due| due <= now)
            && standing(tables, service, backend, pod) == Standing::Silent
    })
}

/// `None` unless some backend of the Service is unfit for `scope`.
pub fn balance(tables: &Tables, at: SocketAddr, scope: Scope, now: Time) -> Option<Balance> {
    let Scope::Pod(pod) = scope else { return None };
    let all = standings(tables, at, pod);
    let report = |&(address, standing): &(SocketAddr, Standing)| {
        let (record, own) = (tables.addresses.get(address)?, tables.health(address, scope));
        let circuit =
            own.filter(|_| standing == Standing::Failed).unwrap_or(record.shared()).circuit();
        let mut report = circuit.report(now);
        let (since, cause) = match standing {
            Standing::Sound => return None,
            _ if report.state != State::Closed => {
                (own.and_then(Health::lost_since), report.cause.clone())
            }
            Standing::Silent => (record.ejection.since(), Cause::Ejected(Fault::NoAnswer)),
            Standing::Doubted => witnessed(tables, at, address)
                .map(|(since, fault)| (Some(since), Cause::Ejected(fault.clone())))?,
            _ => match own?.lost() {
                Some(fault) => (own?.lost_since(), Cause::Ejected(fault.clone())),
                None => (None, Cause::DialFailed(Fault::CONNECT_TIMEOUT)),
            },
        };
        (report.since, report.cause) = (since.unwrap_or(report.since), cause);
        Some(BackendReport { address, report })
    };
    let failed: Vec<_> = all.iter().filter_map(report).collect();
    let is_steered = !targets(tables, at, scope, now).is_empty();
    let targets = if is_steered { fittest(tables, at, pod) } else { Vec::new() };
    (!failed.is_empty()).then_some(Balance { backends: all.len(), targets, failed })
}

/// Each backend that is unfit for some pod, with its Service and that pod.
pub fn unfit_backends(
    tables: &Tables,
    now: Time,
) -> impl Iterator<Item = (SocketAddr, PodId, BackendReport)> {
    tables.cluster.troubled().flat_map(move |service| {
        let callers = tables.cluster.trouble(service).into_iter().flat_map(Trouble::callers);
        callers.flat_map(move |pod| {
            let failed = balance(tables, service, Scope::Pod(pod), now).into_iter();
            failed.flat_map(|it| it.failed).map(move |backend| (service, pod, backend))
        })
    })
}
