//! What the proxy is to know of each endpoint and its addresses, as pure functions of the tables.

use std::{cmp::Reverse, net::SocketAddr};

use super::enforcement;
use crate::{
    Cause, EndpointId, Pass, Report, Route, Scope, State, Tables, Target, Time, TrialSlot,
    address::Address, upstream::EndpointStatus,
};

/// What the proxy needs to know of an endpoint, besides its place in the rotation.
#[derive(Clone, Debug, PartialEq)]
pub struct EndpointPlan {
    pub generation: u32,
    pub addresses: Vec<AddressPlan>,
}

/// One of an endpoint's addresses, as the proxy is to treat it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddressPlan {
    pub address: SocketAddr,
    /// Handshakes with it are failing, so the model wants to hear of one that completes.
    pub is_unreachable: bool,
    /// The last request to it failed, so the model wants to hear of one that does not.
    pub is_failing: bool,
    /// Requests pass it over until then, when one may try it. With `None` it takes its turns.
    pub ejected_until: Option<Time>,
}

/// The worse of two: the endpoint's own circuit, and that of its healthiest address.
pub fn endpoint_report(tables: &Tables, id: EndpointId, now: Time) -> Option<Report> {
    let own = tables.endpoint_circuit(id)?.report(now);
    let retry_at = |report: &Report| report.retry_at.unwrap_or(Time::NEVER);
    // Of two Closed circuits, the one that closed later explains the state.
    let rank = |report: &Report| {
        (report.state, if report.state == State::Closed { report.since } else { retry_at(report) })
    };
    // An address that has no route stays Closed only because nobody can try it.
    let healthiest = addresses(tables, id)
        .map(|(at, address)| (at, address.route == Route::Missing, address.circuit().report(now)))
        .min_by_key(|(_, is_unroutable, report)| {
            (*is_unroutable, report.state, retry_at(report), Reverse(report.since))
        });
    let mut report = match healthiest {
        Some((at, _, report))
            if report.cause != Cause::Initial
                && rank(&report) > rank(&own)
                && !(own.forced && own.state == State::Closed) =>
        {
            Report { cause: Cause::Address(at, report.cause.into()), ..report }
        }
        _ => own,
    };
    // Whichever circuit explains the state at this moment, the outage has one beginning.
    if report.state != State::Closed {
        report.since = tables.outages.running(Target::Endpoint(id)).unwrap_or(report.since);
    }
    Some(report)
}

fn addresses(tables: &Tables, id: EndpointId) -> impl Iterator<Item = (SocketAddr, &Address)> {
    tables.addresses_of(id).iter().filter_map(|&at| Some((at, tables.addresses.get(at)?)))
}

fn is_unreachable(address: &Address) -> bool {
    address.circuit().opened_at().is_some() || address.shared().lost().is_some()
}

/// What the proxy is to do with the endpoint's addresses.
pub(super) fn endpoint_plan(tables: &Tables, id: EndpointId) -> Option<EndpointPlan> {
    let is_enforced = enforcement(tables, Target::Endpoint(id), Scope::Shared).is_enforced();
    let addresses = addresses(tables, id).map(|(at, address)| {
        let is_unreachable = is_unreachable(address);
        let retry_at = is_unreachable.then_some(Time::NEVER).or(address.ejection.retry_at());
        let is_forced_closed = address.circuit().forced() == Some(State::Closed);
        AddressPlan {
            address: at,
            is_unreachable,
            is_failing: address.ejection.is_failing(),
            ejected_until: retry_at.filter(|_| is_enforced && !is_forced_closed),
        }
    });
    let generation = tables.endpoint_circuit(id)?.generation();
    let mut addresses: Vec<_> = addresses.collect();
    addresses.shrink_to_fit();
    Some(EndpointPlan { generation, addresses })
}

/// What the endpoint's pool needs to know of it. `report` is its [`endpoint_report`].
pub(super) fn endpoint_status(
    tables: &Tables,
    id: EndpointId,
    report: &Report,
    now: Time,
) -> Option<EndpointStatus> {
    let endpoint = tables.upstreams.endpoint(id)?;
    let (circuit, policy) = (&endpoint.circuit, endpoint.circuit.policy());
    let generation = circuit.generation();
    let enforced = enforcement(tables, Target::Endpoint(id), Scope::Shared).is_enforced();
    let pass = match circuit.trials_from() {
        _ if report.state == State::Open => None,
        None => Some(Pass::Free(generation)),
        Some(from) => circuit.awaits_trial(now).then(|| {
            Pass::Trial(TrialSlot { generation, from, ttl: circuit.slot_ttl(), enforced })
        }),
    };
    // Only the agent's dials can end the doubt, so there is none where it makes no dials.
    let is_doubtful = |(at, address): (_, &Address)| {
        address.shared().lost().is_some()
            && enforcement(tables, Target::Address(at), Scope::Shared).is_enforced()
    };
    Some(EndpointStatus {
        fallback: endpoint.fallback,
        enforced,
        state: report.state,
        closed_since: (report.state == State::Closed)
            .then_some(if report.cause == Cause::Initial { Time(0) } else { report.since }),
        is_doubtful: !endpoint.addresses.is_empty() && addresses(tables, id).all(is_doubtful),
        pass,
        cause: report.cause.clone(),
        retry_at: report.retry_at,
        reset_timeout: policy.reset_timeout,
        max_retry_after: policy.max_retry_after,
    })
}
