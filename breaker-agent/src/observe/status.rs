//! The state of every circuit, as the API reports it.

use std::{collections::HashSet, net::SocketAddr, sync::atomic::Ordering::Relaxed};

use breaker_core::{AddressReport, Report, Scope, balance, endpoint_report};

use super::{
    callers::{Merge, callers},
    safety,
};
use crate::{
    api,
    clock::Moment,
    english,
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
    api::Status {
        enforcing: snapshot.is_enforcing(),
        paused: mode == api::Mode::Paused,
        mode,
        observe_only: config.observe_only,
        holds: snapshot.holds.clone(),
        keeps_holds: config.admin.state_file.is_some(),
        unlisted: safety::of_unlisted(snapshot),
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
        upstreams: catalog.listed.iter().map(|listed| upstream(snapshot, listed)).collect(),
        discovered: tables.discovered().flat_map(|at| address(snapshot, at)).collect(),
    }
}

pub fn circuit(report: &Report, moment: &Moment) -> api::Circuit {
    api::Circuit {
        state: report.state.into(),
        reason: english::cause(&report.cause),
        since: moment.stamp(report.since),
        retry_in_ms: report.retry_at.map(|at| at.since(moment.now).as_millis() as u64),
        forced: report.forced,
    }
}

pub fn backends(snapshot: &Snapshot, report: &AddressReport) -> Option<api::Backends> {
    let balance = balance(&snapshot.tables, report.address, report.scope, snapshot.moment.now)?;
    let failed = balance.failed.iter().map(|it| api::Backend {
        address: it.address,
        names: snapshot.names_of(it.address),
        circuit: circuit(&it.report, &snapshot.moment),
    });
    let steered_to = if snapshot.is_in_force(report) { balance.targets.len() } else { 0 };
    Some(api::Backends { total: balance.backends, steered_to, failed: failed.collect() })
}

fn upstream(snapshot: &Snapshot, listed: &Listed) -> api::Upstream {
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
            circuit: circuit(&endpoint_report(tables, endpoint.id, moment.now)?, moment),
            dns: endpoint.connector.name.as_ref().and_then(|name| name.problem()).map(String::from),
            addresses: addresses.flat_map(|&at| address(snapshot, at)).map(mark).collect(),
        })
    });
    let proxy = &listed.upstream.counters.stops.proxy;
    let safety = safety::of_upstream(snapshot, listed);
    api::Upstream {
        mode: safety.mode,
        safety,
        name: listed.config.name.clone(),
        listen: listed.upstream.port().or(listed.config.listen),
        rejected: proxy.stopped.load(Relaxed),
        would_reject: proxy.would_stop.load(Relaxed),
        endpoints: endpoints.collect(),
    }
}

fn address(snapshot: &Snapshot, address: SocketAddr) -> impl Iterator<Item = api::Address> {
    snapshot.address_reports(address).map(move |it| {
        // The hooks count for the address as a whole. `status TARGET` has each caller's share.
        let Tally { refused, would_refuse, wrongly, steered, freed } =
            if it.scope == Scope::Shared { snapshot.tally(address) } else { Tally::default() };
        api::Address {
            address,
            names: snapshot.names_of(address),
            caller: snapshot.pods.who(it.scope),
            circuit: circuit(&it.report, &snapshot.moment),
            refusing: snapshot.is_refusing(&it),
            enforced: snapshot.is_in_force(&it),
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
