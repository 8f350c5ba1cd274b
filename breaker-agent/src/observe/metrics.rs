//! Prometheus metrics. Discovered addresses share one label, so series do not grow with them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use breaker_core::{State, endpoint_report, unfit_backends};

use super::{safety::DISCOVERED, scrape::Scrape, webhook};
use crate::{
    api, logging,
    routes::{Endpoint, Layer, Listed, Stops},
    snapshot::{Part, Snapshot},
};

/// The failing backends that are named. `breaker_failed_backends` counts them all.
const MAX_BACKEND_SERIES: usize = 100;
const STATES: [(State, &str); 3] =
    [(State::Closed, "closed"), (State::HalfOpen, "half_open"), (State::Open, "open")];

pub async fn metrics(mut out: Scrape, snapshot: &Snapshot, dropped_events: u64) {
    of_agent(&mut out, snapshot, dropped_events);
    of_kernel(&mut out, snapshot);
    if snapshot.kernel.is_some() {
        of_backends(&mut out, snapshot);
    }
    of_stops(&mut out, snapshot).await;
    of_pools(&mut out, snapshot).await;
    of_endpoints(&mut out, snapshot).await;
    if snapshot.catalog.config.admin.nora_metrics {
        for_nora(&mut out, snapshot).await;
    }
    out.finish().await;
}

fn of_agent(out: &mut Scrape, snapshot: &Snapshot, dropped_events: u64) {
    let condition = &snapshot.condition;
    out.family("breaker_enforcing", "1 if open circuits stop traffic, else 0.")
        .add(&[], snapshot.is_enforcing().into());
    let help = "0 while the file on disk is broken and an older config runs, else 1.";
    out.family("breaker_config_valid", help).add(&[], condition.config_error.is_none().into());
    out.family("breaker_config_reloads_total", "Reloads, by result.");
    out.add(&[("result", "applied")], condition.reloads_applied);
    out.add(&[("result", "failed")], condition.reloads_failed);
    out.family(
        "breaker_degraded",
        "1 while this part keeps the agent from guarding all it should.",
    );
    let parts = [
        (Part::Cgroup, "cgroup"),
        (Part::PodWatch, "pod_watch"),
        (Part::PodCgroups, "pod_cgroups"),
        (Part::NamespaceWatch, "namespace_watch"),
        (Part::ServiceWatch, "service_watch"),
        (Part::SliceWatch, "slice_watch"),
        (Part::Backends, "backends"),
        (Part::Rescue, "rescue"),
        (Part::FleetWatch, "fleet_watch"),
        (Part::FleetHolds, "fleet_holds"),
        (Part::StateFile, "state_file"),
    ];
    for (part, name) in parts {
        out.add(&[("part", name)], condition.troubles.contains_key(&part).into());
    }
    let help = "Log lines, outcomes, DNS answers and webhook events that were given up on.";
    out.family("breaker_dropped_total", help);
    let lost_answers = snapshot.kernel.as_ref().map_or(0, |it| it.vitals.lost_dns_answers);
    out.add(&[("queue", "dns_answers")], lost_answers);
    out.add(&[("queue", "log")], logging::dropped_lines());
    out.add(&[("queue", "outcomes")], dropped_events);
    out.add(&[("queue", "webhook")], webhook::dropped());
}

fn of_kernel(out: &mut Scrape, snapshot: &Snapshot) {
    let Some(kernel) = &snapshot.kernel else { return };
    out.family("breaker_map_entries", "Entries in the kernel's map of rules.")
        .add(&[], kernel.rule_count as u64);
    out.family("breaker_map_capacity", "The most entries that the kernel's map of rules can hold.")
        .add(&[], breaker_common::MAX_RULES as u64);
    let help = "Writes to a kernel map that failed, leaving an address unguarded.";
    out.family("breaker_map_errors_total", help).add(&[], kernel.map_errors);
    let help = "Reports that did not fit into the kernel's ring buffer.";
    out.family("breaker_lost_events_total", help).add(&[], kernel.vitals.lost_events);

    let worst = |at| snapshot.address_reports(at).map(|it| it.report.state).max();
    let states: Vec<_> = snapshot.tables.discovered().filter_map(worst).collect();
    out.family("breaker_discovered_addresses", "Unlisted addresses that have a circuit, by state.");
    for (state, word) in STATES {
        out.add(&[("state", word)], states.iter().filter(|&&it| it == state).count() as u64);
    }
}

/// Only a backend that is in trouble has a series, and at most [`MAX_BACKEND_SERIES`] do.
fn of_backends(out: &mut Scrape, Snapshot { tables, directory, moment, .. }: &Snapshot) {
    let mut callers = BTreeMap::<_, BTreeSet<_>>::new();
    // One that an operator has forced open has not failed, and must page nobody.
    for (service, pod, backend) in
        unfit_backends(tables, moment.now).filter(|it| !it.2.report.forced)
    {
        let name = directory.at(service).map_or("", |(name, _)| name);
        callers.entry((name, backend.address.ip())).or_default().insert(pod);
    }
    // One pod may be a backend on several ports, and of several Services.
    let failed: BTreeSet<_> = callers.keys().map(|&(_, ip)| ip).collect();
    out.family(
        "breaker_failed_backends",
        "Backends of Services that some pod of this node avoids.",
    )
    .add(&[], failed.len() as u64);
    out.family("breaker_failed_backend_callers", "The pods of this node that avoid this backend.");
    for ((service, ip), pods) in callers.iter().take(MAX_BACKEND_SERIES) {
        let backend = directory.pod_at(*ip).map_or(ip.to_string(), |pod| pod.name().into());
        out.add(&[("backend_of", service), ("backend", &backend)], pods.len() as u64);
    }
    out.family("breaker_rescued_total", "Waiting connects that were moved to another backend.")
        .add(&[], tables.rescued());
}

async fn of_stops(out: &mut Scrape, snapshot: &Snapshot) {
    let catalog = &snapshot.catalog;
    let listed = catalog.listed.iter().map(|it| (&*it.config.name, &it.upstream.counters.stops));
    let all = listed.chain(snapshot.kernel.is_some().then_some((DISCOVERED, &*catalog.discovered)));
    let mut by_layer = async |name, help, count: fn(&Layer) -> &AtomicU64| {
        let write = |out: &mut Scrape, (upstream, stops): (&str, &Stops)| {
            for (layer, counts) in stops.layers() {
                out.add(&[("upstream", upstream), ("layer", layer)], count(counts).load(Relaxed));
            }
        };
        out.family(name, help).each(all.clone(), write).await;
    };
    let help = "Connections and requests stopped by an open circuit.";
    by_layer("breaker_rejections_total", help, |it| &it.stopped).await;
    let help = "Let by only because enforcement is off.";
    by_layer("breaker_would_reject_total", help, |it| &it.would_stop).await;
    let help = "Let by only because enforcement is off, and then successful.";
    by_layer("breaker_would_reject_wrongly_total", help, |it| &it.wrongly).await;

    let all = all.map(|(name, stops)| (("upstream", name), stops));
    out.family("breaker_steered_total", "Connects that the kernel sent to another address.");
    out.each(all.clone(), |out, (name, it)| out.add(&[name], it.steered.load(Relaxed))).await;
    out.family("breaker_freed_total", "Waiting, stalled and unanswered connections that were cut.");
    out.each(all.clone(), |out, (name, it)| out.add(&[name], it.freed.load(Relaxed))).await;

    let help = "Direct clients' handshakes that failed or stayed pending.";
    out.family("breaker_handshake_failures_total", help);
    out.each(all, |out, (name, stops)| {
        for (class, count) in stops.failed_handshakes.by_class() {
            if matches!(class, "network_error" | "timeout") {
                out.add(&[name, ("class", class)], count);
            }
        }
    })
    .await;
}

async fn of_pools(out: &mut Scrape, snapshot: &Snapshot) {
    let listed = snapshot.catalog.listed.iter();
    out.family("breaker_pool_size", "Endpoints that take their turn now.");
    out.each(listed.clone(), |out, Listed { upstream, config, .. }| {
        out.add(&[("upstream", &config.name)], upstream.route.load().rotation.turns.len() as u64);
    })
    .await;

    let proxied = listed.filter(|it| it.config.listen.is_some());
    let proxied = proxied.map(|it| (("upstream", &*it.config.name), &it.upstream.counters));
    out.family("breaker_retries_total", "Requests that moved to another endpoint.");
    out.each(proxied.clone(), |out, (name, it)| out.add(&[name], it.retries.load(Relaxed))).await;
    out.family("breaker_shed_total", "Requests answered with 503 because of max_in_flight.");
    out.each(proxied.clone(), |out, (name, it)| out.add(&[name], it.shed.load(Relaxed))).await;
    let help = "From the start of a proxied attempt to its response headers.";
    out.family("breaker_upstream_latency_seconds", help);
    out.each(proxied, |out, (name, counters)| out.add_histogram(&[name], &counters.latency)).await;
}

async fn of_endpoints(out: &mut Scrape, snapshot: &Snapshot) {
    fn labels<'a>((listed, endpoint): (&'a Listed, &'a Endpoint)) -> [(&'a str, &'a str); 2] {
        [("upstream", &listed.config.name), ("endpoint", &endpoint.connector.location.label)]
    }
    let all = snapshot.catalog.endpoints().map(|(listed, it)| (labels((listed, it)), listed, it));
    out.family("breaker_state", "An endpoint's circuit: 0 closed, 1 open, 2 half-open.");
    out.each(all.clone(), |out, (labels, _, endpoint)| {
        if let Some(report) = endpoint_report(&snapshot.tables, endpoint.id, snapshot.moment.now) {
            out.add(&labels, api::State::from(report.state) as u64);
        }
    })
    .await;
    let help = "Changes of an endpoint's state, by the state entered.";
    out.family("breaker_transitions_total", help);
    out.each(all.clone(), |out, ([name, url], _, endpoint)| {
        for (state, word) in STATES {
            let count = endpoint.state.transitions[state as usize].load(Relaxed);
            out.add(&[name, url, ("to", word)], count);
        }
    })
    .await;
    out.family("breaker_outcomes_total", "Proxied attempts, by how they ended.");
    let proxied = all.clone().filter(|(_, it, _)| it.config.listen.is_some());
    out.each(proxied, |out, ([name, url], _, endpoint)| {
        for (class, count) in endpoint.state.outcomes.by_class() {
            out.add(&[name, url, ("class", class)], count);
        }
    })
    .await;
    out.family("breaker_probes_total", "Probes, by result.");
    let probed = all.filter(|(_, it, _)| it.config.probe.is_some());
    out.each(probed, |out, ([name, url], _, endpoint)| {
        out.add(&[name, url, ("result", "passed")], endpoint.state.probes_passed.load(Relaxed));
        out.add(&[name, url, ("result", "failed")], endpoint.state.probes_failed.load(Relaxed));
    })
    .await;
}

async fn for_nora(out: &mut Scrape, snapshot: &Snapshot) {
    let all = snapshot.catalog.endpoints().map(|(_, it)| ([("registry", &*it.target)], it));
    out.family("nora_circuit_breaker_state", "0 closed, 1 open or still down, 2 recovering.");
    out.each(all.clone(), |out, (labels, endpoint)| {
        if let Some(report) = endpoint_report(&snapshot.tables, endpoint.id, snapshot.moment.now) {
            // NORA's alert waits for five unbroken minutes of 1, which a trial must not interrupt.
            out.add(&labels, if report.down { 1 } else { api::State::from(report.state) as u64 });
        }
    })
    .await;
    let help = "Requests and connections stopped while it was open.";
    out.family("nora_circuit_breaker_rejections_total", help);
    out.each(all, |out, (labels, endpoint)| {
        let rejected = endpoint.upstream.stops.proxy.stopped.load(Relaxed);
        out.add(&labels, rejected + endpoint.state.refused.load(Relaxed));
    })
    .await;
}
