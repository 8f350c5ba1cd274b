//! The state of every circuit, as the API reports it.

use std::{collections::HashSet, net::SocketAddr, sync::atomic::Ordering::Relaxed};

use breaker_core::{AddressReport, Report, Scope, Target, balance, endpoint_report};

use super::{
    callers::{Merge, callers},
    down::down,
    safety,
};
use crate::{
    api, english,
    routes::Listed,
    snapshot::{Snapshot, Tally},
};

/// Services that are left alone are listed up to this many.
const LEFT_ALONE_SHOWN: usize = 100;

pub fn status(snapshot: &Snapshot) -> api::Status {
    let Snapshot { moment, tables, catalog, condition, pods, .. } = snapshot;
    let mut pods: Vec<_> = pods.enrolled.values().map(|pod| pod.name.clone()).collect();
    pods.sort();
    let (config, directory, mode) = (&catalog.config, &snapshot.directory, snapshot.mode());
    let left_alone = directory.left_alone().take(LEFT_ALONE_SHOWN);
    let left_alone =
        left_alone.map(|(name, why)| api::LeftAlone { name: name.into(), why: why.into() });
    let upstreams: Vec<_> = catalog.listed.iter().map(|it| upstream(snapshot, it)).collect();
    let discovered: Vec<_> = tables.discovered().flat_map(|at| address(snapshot, at)).collect();
    api::Status {
        enforcing: snapshot.is_enforcing(),
        paused: mode == api::Mode::Paused,
        mode,
        observe_only: config.observe_only,
        holds: snapshot.holds.clone(),
        keeps_holds: config.admin.state_file.is_some(),
        unlisted: safety::of_unlisted(snapshot)
            .map(|row| api::Safety { mode: snapshot.as_guarded(row.mode), ..row }),
        services: (config.kubernetes.services && condition.attachment.per_pod).then(|| {
            api::Services { opted_in: directory.opted_in(), left_alone: left_alone.collect() }
        }),
        callers: callers(snapshot, Merge::Always, |_| true, catalog.listed.iter()),
        version: env!("CARGO_PKG_VERSION").into(),
        now: moment.stamp_millis(moment.now),
        started: moment.stamp(condition.started),
        config_error: condition.config_error.clone(),
        problems: condition.troubles.values().cloned().collect(),
        cgroup: condition.attachment.cgroup.clone(),
        xdp: condition.attachment.interfaces.clone(),
        pods: condition.attachment.per_pod.then_some(pods),
        http_control: catalog.config.admin.token.is_some(),
        down: down(snapshot, catalog.listed.iter().zip(&upstreams), &discovered),
        upstreams,
        discovered,
    }
}

/// `target` is `None` for a circuit of one pod or namespace, whose past outages are not kept.
pub fn circuit(snapshot: &Snapshot, report: &Report, target: Option<Target>) -> api::Circuit {
    let moment = &snapshot.moment;
    let outage = target.and_then(|target| snapshot.tables.outages().get(target));
    let earlier = outage.into_iter().flat_map(|outage| outage.earlier(moment.now));
    api::Circuit {
        earlier: earlier.map(|(from, to)| [from, to].map(|at| moment.stamp_millis(at))).collect(),
        known_since: outage.and_then(|outage| outage.known_since()).map(|at| moment.stamp(at)),
        state: report.state.into(),
        reason: english::cause(&report.cause),
        since: moment.stamp(report.since),
        retry_in_ms: report.retry_at.map(|at| at.since(moment.now).as_millis() as u64),
        forced: report.forced,
    }
}

/// An address's circuit in one scope.
pub fn address_circuit(snapshot: &Snapshot, report: &AddressReport) -> api::Circuit {
    let target = (report.scope == Scope::Shared).then_some(Target::Address(report.address));
    circuit(snapshot, &report.report, target)
}

pub fn backends(snapshot: &Snapshot, report: &AddressReport) -> Option<api::Backends> {
    let balance = balance(&snapshot.tables, report.address, report.scope, snapshot.moment.now)?;
    let failed = balance.failed.iter().map(|it| api::Backend {
        address: it.address,
        names: snapshot.names_of(it.address),
        // The agent dials it round after round, and it waits for no trial.
        circuit: api::Circuit { retry_in_ms: None, ..circuit(snapshot, &it.report, None) },
    });
    let steered_to = if snapshot.is_in_force(report) { balance.targets.len() } else { 0 };
    Some(api::Backends { total: balance.backends, steered_to, failed: failed.collect() })
}

pub fn upstream(snapshot: &Snapshot, listed: &Listed) -> api::Upstream {
    let Snapshot { moment, tables, .. } = snapshot;
    let route = listed.upstream.route.load();
    let active: HashSet<_> = route.rotation.turns.iter().map(|it| it.endpoint.id).collect();
    let endpoints = listed.endpoints.iter().filter_map(|endpoint| {
        let addresses = tables.addresses_of(endpoint.id).iter();

        let mark =
            |it: api::Address| api::Address { set_aside: tables.is_ejected(it.address), ..it };
        Some(api::Endpoint {
            url: endpoint.connector.location.label.clone(),
            pool: if endpoint.fallback { "fallback" } else { "default" }.into(),
            active: active.contains(&endpoint.id),
            enabled: endpoint.policy.enabled,
            circuit: circuit(
                snapshot,
                &endpoint_report(tables, endpoint.id, moment.now)?,
                Some(Target::Endpoint(endpoint.id)),
            ),
            dns: endpoint.connector.name.as_ref().and_then(|name| name.problem()).map(String::from),
            addresses: addresses.flat_map(|&at| address(snapshot, at)).map(mark).collect(),
        })
    });
    let stops = &listed.upstream.counters.stops;
    let safety = safety::of_upstream(snapshot, listed);
    api::Upstream {
        mode: snapshot.as_guarded(safety.mode),
        safety,
        name: listed.config.name.clone(),
        listen: listed.upstream.port().or(listed.config.listen),
        rejected: stops.proxy.stopped.load(Relaxed),
        would_reject: stops.proxy.would_stop.load(Relaxed),
        stopped: stops.total(|layer| &layer.stopped),
        would_stop: stops.total(|layer| &layer.would_stop),
        endpoints: endpoints.collect(),
    }
}

pub fn address(snapshot: &Snapshot, address: SocketAddr) -> impl Iterator<Item = api::Address> {
    snapshot.address_reports(address).map(move |it| {
        // The hooks count for the address as a whole. `status TARGET` has each caller's share.
        let Tally { refused, would_refuse, wrongly, steered, freed } =
            if it.scope == Scope::Shared { snapshot.tally(address) } else { Tally::default() };
        api::Address {
            address,
            names: snapshot.names_of(address),
            caller: snapshot.pods.who(it.scope),
            circuit: address_circuit(snapshot, &it),
            refusing: snapshot.is_refusing(&it),
            enforced: snapshot.is_in_force(&it),
            stale: it.rule.stale_from.is_some_and(|from| from <= snapshot.moment.now),
            set_aside: false,
            would_refuse_wrongly: wrongly,
            backends: backends(snapshot, &it),
            refused,
            would_refuse,
            steered_to: snapshot.steered_to(&it),
            steered,
            freed,
        }
    })
}
