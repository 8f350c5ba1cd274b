//! Answers "why was this refused?".

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::CStr,
    net::SocketAddr,
    sync::atomic::Ordering::Relaxed,
};

use breaker_core::{Circuit, Time, endpoint_report};

use super::status::circuit;
use crate::{
    api, bpf,
    clock::Moment,
    english,
    routes::Selection,
    snapshot::{Snapshot, Tally},
};

const CALLERS_SHOWN: usize = 50;

pub fn explain(snapshot: &Snapshot, selection: &Selection<'_>) -> api::Explanation {
    let Snapshot { moment, tables, catalog, condition, kernel, .. } = snapshot;
    let addresses = selection.addresses(tables);
    let behind_address = selection.bare.iter().flat_map(|&at| tables.endpoints_at(at));
    let endpoints = selection.endpoints.iter().map(|(_, it)| it.id).chain(behind_address);
    let mut circuits: Vec<_> = endpoints
        .filter_map(|id| {
            Some(api::Explained {
                target: catalog.endpoint(id)?.target.clone(),
                names: Vec::new(),
                steered_to: None,
                caller: api::Who::default(),
                circuit: circuit(&endpoint_report(tables, id, moment.now)?, moment),
                refusing: false,
                outcomes: outcomes(tables.endpoint_circuit(id)?, moment),
            })
        })
        .collect();
    let total = |part: fn(Tally) -> u64| addresses.iter().map(|&at| part(snapshot.tally(at))).sum();
    let (refused, would_stop): (u64, u64) = (total(|it| it.refused), total(|it| it.would_refuse));
    for &address in &addresses {
        circuits.extend(snapshot.address_reports(address).map(|it| api::Explained {
            target: address.to_string(),
            names: snapshot.names_of(address),
            steered_to: snapshot.steered_to(&it),
            caller: snapshot.pods.who(it.scope),
            circuit: circuit(&it.report, moment),
            refusing: snapshot.is_refusing(&it),
            outcomes: outcomes(it.circuit, moment),
        }));
    }
    let proxies: BTreeMap<_, _> = selection
        .endpoints
        .iter()
        .map(|(listed, endpoint)| (&listed.config.name, &endpoint.upstream.stops.proxy))
        .collect();
    let complete_since = kernel.as_ref().filter(|_| refused == 0).map(|it| it.complete_since);
    api::Explanation {
        target: selection.name.clone(),
        enforcing: snapshot.is_enforcing(),
        now: moment.stamp_millis(moment.now),
        since: moment.stamp(complete_since.unwrap_or(condition.started)),
        refused,
        rejected: proxies.values().map(|proxy| proxy.stopped.load(Relaxed)).sum(),
        would_stop: would_stop
            + proxies.values().map(|proxy| proxy.would_stop.load(Relaxed)).sum::<u64>(),
        steered: total(|it| it.steered),
        freed: total(|it| it.freed),
        circuits,
        callers: callers(snapshot, &addresses),
    }
}

/// The latest first.
fn callers(snapshot: &Snapshot, addresses: &BTreeSet<SocketAddr>) -> Vec<api::Caller> {
    let all = snapshot.kernel.iter().flat_map(|kernel| &kernel.callers);
    let mut callers: Vec<_> = all.filter(|(it, _)| addresses.contains(&it.key.address())).collect();
    callers.sort_by_key(|(_, record)| std::cmp::Reverse(record.last));
    let shown = callers.iter().take(CALLERS_SHOWN).map(|(caller, record)| api::Caller {
        pid: caller.pid,
        command: CStr::from_bytes_until_nul(&record.command)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
        caller: snapshot.pods.who(bpf::scope_of(&caller.key)),
        address: caller.key.address(),
        refused: record.refusals,
        last: snapshot.moment.stamp(Time(record.last)),
    });
    shown.collect()
}

fn outcomes(circuit: &Circuit, moment: &Moment) -> Vec<api::Outcome> {
    let samples = circuit.history();
    samples
        .map(|it| api::Outcome { at: moment.stamp_millis(it.at), what: english::sample(&it.what) })
        .collect()
}
