//! Where a pod's connects to a Service go, as a pure function of the tables.

use std::net::SocketAddr;

use super::{Enforcement, enforcement};
use crate::{Cause, Report, Scope, State, Tables, Target, Time};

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

/// A backend has failed from its first failed dial, until it answers and its circuit is Closed.
pub(crate) fn is_failed_backend(tables: &Tables, at: SocketAddr, scope: Scope) -> bool {
    let circuit = tables.health(at, scope).map(|health| health.circuit());
    circuit.is_some_and(|circuit| circuit.probes_fail() || circuit.opened_at().is_some())
}

/// The backends that a pod's connects to a Service go to. An operator's word on the Service ends
/// steering, and a backend that is forced open gets nobody.
pub(super) fn targets(tables: &Tables, at: SocketAddr, scope: Scope, now: Time) -> Vec<SocketAddr> {
    let Scope::Pod(pod) = scope else { return Vec::new() };
    let Some(view) = tables.cluster.view(at, pod) else { return Vec::new() };
    let mut circuits = tables.endpoints_at(at).map(Target::Endpoint).chain([Target::Address(at)]);
    let is_overruled = circuits.any(|target| tables.forced(target).is_some())
        || enforcement(tables, Target::Address(at), scope) == Enforcement::Exempt
        || !tables.is_balanced(at);
    let allowed = view.targets(now).filter(|&backend| {
        !is_overruled && tables.forced(Target::Address(backend)) != Some(State::Open)
    });
    // A backend whose circuit still waits for more passes is better than one that is dead.
    let (recovering, sound): (Vec<_>, Vec<_>) =
        allowed.partition(|&backend| is_failed_backend(tables, backend, scope));
    if sound.is_empty() { recovering } else { sound }
}

/// `None` unless the backends are being dialled for `scope`.
pub fn balance(tables: &Tables, at: SocketAddr, scope: Scope, now: Time) -> Option<Balance> {
    let Scope::Pod(pod) = scope else { return None };
    let view = tables.cluster.view(at, pod)?;
    let failed = view.all().iter().filter(|&&backend| is_failed_backend(tables, backend, scope));
    let failed = failed.filter_map(|&address| {
        let circuit = tables.health(address, scope)?.circuit();
        let mut report = circuit.report(now);
        if let Some(last) = circuit.last_fault().filter(|_| report.state == State::Closed) {
            report.cause = Cause::DialFailed(last.clone());
        }
        Some(BackendReport { address, report })
    });
    Some(Balance {
        backends: view.len(),
        targets: targets(tables, at, scope, now),
        failed: failed.collect(),
    })
}
