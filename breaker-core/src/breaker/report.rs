//! The state of things, for operators.

use std::{net::SocketAddr, sync::Arc};

use super::{Breaker, Endpoint};
use crate::{Circuit, EndpointId, Gate, PodId, Report, State, Time};

#[derive(Debug)]
pub struct AddressReport<'a> {
    pub address: SocketAddr,
    pub pod: Option<PodId>,
    pub circuit: &'a Circuit,
    pub gate: Gate,
    /// The reason of its endpoints, while the kernel refuses it on their behalf.
    pub held: Option<&'a Arc<str>>,
}

impl Breaker {
    /// The worse of two: the endpoint's own circuit, and that of its healthiest address.
    pub fn endpoint_report(&self, id: EndpointId, now: Time) -> Option<Report> {
        self.endpoints.get(&id).map(|endpoint| self.worse_of_both(endpoint, now))
    }

    pub(super) fn worse_of_both(&self, endpoint: &Endpoint, now: Time) -> Report {
        let own = endpoint.circuit.report(now);
        let rank = |report: &Report| {
            let wait = report.retry_at.unwrap_or(Time::NEVER);
            // Of two Closed circuits, the one that closed later explains the state.
            (report.state, if report.state == State::Closed { report.since } else { wait })
        };
        let addresses =
            endpoint.addresses.iter().map(|at| (at, self.addresses[at].shared.circuit.report(now)));
        let healthiest = addresses.min_by_key(|(_, report)| {
            (report.state, report.retry_at.unwrap_or(Time::NEVER), std::cmp::Reverse(report.since))
        });
        match healthiest {
            Some((at, report))
                if !report.reason.is_empty()
                    && rank(&report) > rank(&own)
                    && !(own.forced && own.state == State::Closed) =>
            {
                Report { reason: format!("address {at}: {}", report.reason).into(), ..report }
            }
            _ => own,
        }
    }

    pub fn endpoint_circuit_of(&self, id: EndpointId) -> Option<&Circuit> {
        self.endpoints.get(&id).map(|endpoint| &endpoint.circuit)
    }

    pub fn addresses_of(&self, id: EndpointId) -> &[SocketAddr] {
        self.endpoints.get(&id).map_or(&[], |endpoint| &endpoint.addresses)
    }

    pub fn endpoints_at(&self, at: SocketAddr) -> impl Iterator<Item = EndpointId> {
        self.addresses.get(&at).into_iter().flat_map(|address| address.endpoints.iter().copied())
    }

    pub fn discovered(&self) -> impl Iterator<Item = SocketAddr> {
        self.addresses.iter().filter(|(_, address)| address.endpoints.is_empty()).map(|(&at, _)| at)
    }

    /// The address's own circuit, then each pod's.
    pub fn address_reports(&self, at: SocketAddr) -> impl Iterator<Item = AddressReport<'_>> {
        self.addresses.get(&at).into_iter().flat_map(move |address| {
            let pods = address.pods.iter().map(|(&id, pod)| (Some(id), &pod.scope, None));
            std::iter::once((None, &address.shared, address.hold_reason.as_ref())).chain(pods).map(
                move |(pod, scope, held)| AddressReport {
                    address: at,
                    pod,
                    circuit: &scope.circuit,
                    gate: scope.gate.unwrap_or_default(),
                    held,
                },
            )
        })
    }
}
