//! Answers "why was this refused?".

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::SocketAddr,
    sync::atomic::Ordering::Relaxed,
};

use breaker_core::{Circuit, EndpointId, Policy, Target, Time, endpoint_report};

use super::{
    callers::{Merge, callers},
    down::down,
    status::{self, address_circuit, backends, circuit},
};
use crate::{
    api,
    clock::Moment,
    config::Origins,
    english,
    routes::{Listed, Selection},
    snapshot::{Calls, Published, Series, Snapshot, Tally},
};

const EVENTS_SHOWN: usize = 200;

pub fn explain(
    snapshot: &Snapshot,
    published: &Published,
    selection: &Selection<'_>,
) -> api::Explanation {
    let Snapshot { moment, tables, catalog, condition, kernel, .. } = snapshot;
    let addresses = selection.addresses(tables);
    let behind_address = selection.bare.iter().flat_map(|&at| tables.endpoints_at(at));
    let endpoints: Vec<_> =
        selection.endpoints.iter().map(|(_, it)| it.id).chain(behind_address).collect();
    let mut circuits: Vec<_> = endpoints
        .iter()
        .filter_map(|&id| {
            Some(api::Explained {
                target: catalog.endpoint(id)?.target.clone(),
                names: Vec::new(),
                steered_to: None,
                caller: api::Who::default(),
                circuit: circuit(
                    snapshot,
                    &endpoint_report(tables, id, moment.now)?,
                    Some(Target::Endpoint(id)),
                ),
                refusing: false,
                backends: None,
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
            circuit: address_circuit(snapshot, &it),
            refusing: snapshot.is_refusing(&it),
            backends: backends(snapshot, &it),
            outcomes: outcomes(it.circuit, moment),
        }));
    }
    let upstreams: BTreeMap<_, _> =
        selection.endpoints.iter().map(|&(it, _)| (&it.config.name, it)).collect();
    let proxies = || upstreams.values().map(|it| &it.upstream.counters.stops.proxy);
    let policies = policies(snapshot, selection);
    let mode =
        snapshot.as_guarded(snapshot.mode_of(policies.iter().map(|(_, policy, _)| policy.enabled)));
    let series = endpoints.iter().copied().map(Series::Endpoint);
    let series = series.chain(upstreams.values().map(|it| Series::Upstream(it.upstream.id)));
    let targets: HashSet<_> = circuits
        .iter()
        .map(|it| it.target.clone())
        .chain(addresses.iter().map(SocketAddr::to_string))
        .collect();
    let is_about = |api::HoldInForce { hold, .. }: &&api::HoldInForce| {
        hold.target.is_none() || hold.circuits.iter().any(|circuit| targets.contains(circuit))
    };
    let journal = published.journal.borrow().clone();
    let is_meant = |circuit: &Target| match circuit {
        Target::Endpoint(id) => endpoints.contains(id),
        Target::Address(at) => addresses.contains(at),
    };
    let is_its_own = |event: &api::Event| {
        event.target.as_ref().is_some_and(|target| targets.contains(target))
            || event.circuits.iter().any(is_meant)
    };
    let mut events: Vec<_> = journal.into_iter().filter(is_its_own).collect();
    let mut down = outages(snapshot, &endpoints, &selection.bare);
    down.retain(|outage| targets.contains(&outage.target));
    events.drain(..events.len().saturating_sub(EVENTS_SHOWN));
    let complete_since = kernel.as_ref().filter(|_| refused == 0).map(|it| it.complete_since);
    api::Explanation {
        target: selection.name.clone(),
        enforcing: matches!(mode, api::Mode::Enforcing | api::Mode::Mixed),
        mode,
        now: moment.stamp_millis(moment.now),
        since: moment.stamp(complete_since.unwrap_or(condition.started)),
        refused,
        rejected: proxies().map(|proxy| proxy.stopped.load(Relaxed)).sum(),
        would_stop: would_stop + proxies().map(|proxy| proxy.would_stop.load(Relaxed)).sum::<u64>(),
        steered: total(|it| it.steered),
        freed: total(|it| it.freed),
        down,
        circuits,
        callers: callers(
            snapshot,
            Merge::IfCrowded,
            |at| addresses.contains(&at),
            upstreams.values().copied(),
        ),
        holds: snapshot.holds.iter().filter(is_about).cloned().collect(),
        policies: policies.into_iter().map(describe_policy).collect(),
        notes: notes(snapshot, selection),
        traffic: traffic(
            published,
            series.chain(addresses.iter().copied().map(Series::Address)),
            moment,
        ),
        events,
    }
}

/// Those of the endpoints' upstreams, and of the addresses that are not listed.
fn outages(snapshot: &Snapshot, ids: &[EndpointId], addresses: &[SocketAddr]) -> Vec<api::Outage> {
    let Snapshot { catalog, tables, .. } = snapshot;
    let ids: BTreeSet<_> =
        ids.iter().filter_map(|&id| Some(catalog.endpoint(id)?.upstream_id)).collect();
    let listed: Vec<_> = ids.into_iter().filter_map(|id| catalog.upstream(id)).collect();
    let upstreams: Vec<_> = listed.iter().map(|it| status::upstream(snapshot, it)).collect();
    let unlisted = addresses.iter().filter(|&&at| tables.endpoints_at(at).next().is_none());
    let unlisted: Vec<_> = unlisted.flat_map(|&at| status::address(snapshot, at)).collect();
    down(snapshot, listed.into_iter().zip(&upstreams), &unlisted)
}

/// A policy, with the circuits that have it and where its values came from.
type Shared<'a> = (Vec<String>, &'a Policy, Origins);

fn policies<'a>(snapshot: &'a Snapshot, selection: &Selection<'_>) -> Vec<Shared<'a>> {
    let Snapshot { tables, catalog, directory, .. } = snapshot;
    let mut all = Vec::<Shared>::new();
    let mut add = |target: String, policy: &'a Policy, origins: Origins| match all
        .iter_mut()
        .find(|it| (it.1, it.2) == (policy, origins))
    {
        Some(shared) => shared.0.push(target),
        None => all.push((vec![target], policy, origins)),
    };
    let behind_address = selection.bare.iter().flat_map(|&at| tables.endpoints_at(at));
    let ids: BTreeSet<_> =
        selection.endpoints.iter().map(|(_, it)| it.id).chain(behind_address).collect();
    let with_config = |it: &'a Listed| it.endpoints.iter().zip(&it.config.endpoints);
    for (endpoint, config) in
        catalog.listed.iter().flat_map(with_config).filter(|it| ids.contains(&it.0.id))
    {
        add(endpoint.target.clone(), &endpoint.policy, config.origins);
    }
    for &at in selection.bare.iter().filter(|&&at| tables.endpoints_at(at).next().is_none()) {
        let service = directory.at(at).and_then(|(_, it)| it.opted_in.as_ref());
        let origins = service.map_or(catalog.config.layers.origins, |it| it.origins);
        add(at.to_string(), tables.unlisted_policy(at), origins.for_unlisted());
    }
    all
}

fn describe_policy((targets, policy, origins): Shared) -> api::Policy {
    let settings = origins.explain(policy).into_iter();
    let settings = settings.map(|(key, value, origin)| api::Setting {
        key: key.into(),
        value,
        origin: origin.describe().into(),
    });
    api::Policy { targets, settings: settings.collect() }
}

/// For each Service that is meant, whether its backends have circuits.
fn notes(snapshot: &Snapshot, selection: &Selection<'_>) -> Vec<String> {
    let directory = &snapshot.directory;
    let services: BTreeMap<_, _> = match directory.named(&selection.name.to_lowercase()) {
        Some(service) if service.addresses.is_empty() => [(&*selection.name, service)].into(),
        _ => selection.bare.iter().filter_map(|&at| directory.at(at)).collect(),
    };
    let notes = services.into_iter().map(|(name, service)| match &service.opted_in {
        None => format!("The Service {name} has opted out or has no TCP port on a ClusterIP, so its backends have no circuits."),
        Some(it) => match (&it.left_alone, it.ports.iter().map(|it| it.backends.len()).max()) {
            (Some((why, _)), _) => {
                format!("The backends of the Service {name} are left alone, since {why}.")
            }
            (None, most) => {
                let backends = english::count(most.unwrap_or(0) as u64, "backend");
                format!("The Service {name} is guarded, with {backends} for this node.")
            }
        },
    });
    notes.collect()
}

fn traffic(
    published: &Published,
    series: impl Iterator<Item = Series>,
    moment: &Moment,
) -> Vec<api::Traffic> {
    let (all, mut sums) = (published.traffic.borrow(), BTreeMap::<Time, Calls>::new());
    for (at, calls) in series.filter_map(|it| all.get(&it)).flatten() {
        sums.entry(*at).or_default().iter_mut().zip(calls).for_each(|(sum, count)| *sum += count);
    }
    let point = |(at, [succeeded, failed, stopped, would_stop]): (Time, Calls)| api::Traffic {
        at: moment.stamp_millis(at),
        succeeded,
        failed,
        stopped,
        would_stop,
    };
    sums.into_iter().map(point).collect()
}

fn outcomes(circuit: &Circuit, moment: &Moment) -> Vec<api::Outcome> {
    let samples = circuit.history();
    samples
        .map(|it| api::Outcome { at: moment.stamp_millis(it.at), what: english::sample(&it.what) })
        .collect()
}
