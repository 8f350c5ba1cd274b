//! Prometheus metrics. They are built at each scrape from counters that the hot paths reach without
//! a label look-up. Discovered addresses share one label, so series do not grow with them.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use breaker_core::{Fault, Observation, State as Phase, Time};
use prometheus::{
    Histogram, HistogramOpts,
    core::Metric as _,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};

use super::{Engine, State, ledger::Stops, registry::Listed};
use crate::api;

/// No upstream's name can begin with a parenthesis.
const DISCOVERED: &str = "(discovered)";
const CLASSES: [&str; 7] =
    ["success", "network_error", "timeout", "http_4xx", "http_429", "http_5xx", "void"];
const STATES: [Phase; 3] = [Phase::Closed, Phase::HalfOpen, Phase::Open];
const LATENCY_BUCKETS: [f64; 10] = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0];

/// A name and its help. A name that ends in `_total` is a counter.
type Family = (&'static str, &'static str);
const STATE: Family = ("breaker_state", "An endpoint's circuit: 0 closed, 1 open, 2 half-open.");
const REJECTIONS: Family =
    ("breaker_rejections_total", "Connections and requests stopped by an open circuit.");
const WOULD_REJECT: Family =
    ("breaker_would_reject_total", "Let by only because enforcement is off.");
const WRONGLY: Family = (
    "breaker_would_reject_wrongly_total",
    "Let by only because enforcement is off, and then successful.",
);
const ENFORCING: Family = ("breaker_enforcing", "1 if open circuits stop traffic, else 0.");
const TRANSITIONS: Family =
    ("breaker_transitions_total", "Changes of an endpoint's state, by the state entered.");
const OUTCOMES: Family = ("breaker_outcomes_total", "Proxied attempts, by how they ended.");
const HANDSHAKES: Family = (
    "breaker_handshake_failures_total",
    "Direct clients' handshakes that failed or stayed pending.",
);
const LATENCY: Family = (
    "breaker_upstream_latency_seconds",
    "From the start of a proxied attempt to its response headers.",
);
const PROBES: Family = ("breaker_probes_total", "Probes, by result.");
const POOL_SIZE: Family = ("breaker_pool_size", "Endpoints that take their turn now.");
const RETRIES: Family = ("breaker_retries_total", "Requests that moved to another endpoint.");
const SHED: Family = ("breaker_shed_total", "Requests answered with 503 because of max_in_flight.");
const DISCOVERED_NOW: Family =
    ("breaker_discovered_addresses", "Unlisted addresses that have a circuit, by state.");
const MAP_ENTRIES: Family = ("breaker_map_entries", "Entries in the kernel's map of rules.");
const MAP_CAPACITY: Family =
    ("breaker_map_capacity", "The most entries that the kernel's map of rules can hold.");
const MAP_ERRORS: Family = (
    "breaker_map_errors_total",
    "Writes to a kernel map that failed, leaving an address unguarded.",
);
const LOST: Family =
    ("breaker_lost_events_total", "Reports that did not fit into the kernel's ring buffer.");
const RELOADS: Family = ("breaker_config_reloads_total", "Reloads, by result.");
const CONFIG_VALID: Family = (
    "breaker_config_valid",
    "0 while the file on disk is broken and an older config runs, else 1.",
);
const NORA_STATE: Family =
    ("nora_circuit_breaker_state", "0 closed, 1 open or still down, 2 recovering.");
const NORA_REJECTIONS: Family = (
    "nora_circuit_breaker_rejections_total",
    "Requests and connections stopped while it was open.",
);

/// Attempts, by class.
#[derive(Debug, Default)]
pub struct Outcomes([AtomicU64; CLASSES.len()]);

impl Outcomes {
    pub fn count(&self, observation: &Observation) {
        let class = match observation {
            Observation::Success => 0,
            Observation::Fault(Fault::Timeout(_)) => 2,
            Observation::Fault(fault) => match fault.status() {
                None => 1,
                Some(429) => 4,
                Some(400..500) => 3,
                Some(_) => 5,
            },
            Observation::Void => 6,
        };
        self.0[class].fetch_add(1, Relaxed);
    }

    fn by_class(&self) -> impl Iterator<Item = (&'static str, u64)> {
        CLASSES.into_iter().zip(self.0.iter().map(|count| count.load(Relaxed)))
    }
}

#[derive(Debug, Default)]
pub struct Reloads {
    pub applied: u64,
    pub failed: u64,
}

pub fn latency_histogram(upstream: &str) -> Histogram {
    let options = HistogramOpts::new(LATENCY.0, LATENCY.1).const_label("upstream", upstream);
    Histogram::with_opts(options.buckets(LATENCY_BUCKETS.into()))
        .expect("the name and the buckets are valid")
}

#[derive(Default)]
struct Scrape(BTreeMap<Family, Vec<Metric>>);

impl Scrape {
    fn add(&mut self, family: Family, labels: &[(&str, &str)], value: u64) {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        let mut metric = Metric::from_label(labels.iter().map(pair).collect());
        if kind(family) == MetricType::COUNTER {
            let mut counter = Counter::default();
            counter.set_value(value as f64);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value as f64);
            metric.set_gauge(gauge);
        }
        self.0.entry(family).or_default().push(metric);
    }

    fn add_stops(&mut self, upstream: &str, stops: &Stops, handshakes: &Outcomes) {
        for (layer, counts) in stops.layers() {
            let labels = [("upstream", upstream), ("layer", layer)];
            self.add(REJECTIONS, &labels, counts.stopped.load(Relaxed));
            self.add(WOULD_REJECT, &labels, counts.would_stop.load(Relaxed));
            self.add(WRONGLY, &labels, counts.wrongly.load(Relaxed));
        }
        for (class, count) in
            handshakes.by_class().filter(|(class, _)| matches!(*class, "network_error" | "timeout"))
        {
            self.add(HANDSHAKES, &[("upstream", upstream), ("class", class)], count);
        }
    }
}

fn kind(family: Family) -> MetricType {
    match family {
        LATENCY => MetricType::HISTOGRAM,
        (name, _) if name.ends_with("_total") => MetricType::COUNTER,
        _ => MetricType::GAUGE,
    }
}

impl Engine {
    pub fn metrics(&self) -> Vec<MetricFamily> {
        let scrape = self.inspect(State::scrape);
        let family = |(family, metrics): (Family, Vec<Metric>)| {
            let mut built = MetricFamily::default();
            built.set_name(family.0.into());
            built.set_help(family.1.into());
            built.set_field_type(kind(family));
            built.set_metric(metrics);
            built
        };
        scrape.0.into_iter().map(family).collect()
    }
}

impl State {
    fn scrape(&self, now: Time) -> Scrape {
        let mut scrape = Scrape::default();
        scrape.add(ENFORCING, &[], self.is_enforcing().into());
        scrape.add(CONFIG_VALID, &[], self.config_error.is_none().into());
        scrape.add(RELOADS, &[("result", "applied")], self.reloads.applied);
        scrape.add(RELOADS, &[("result", "failed")], self.reloads.failed);
        self.registry.listed().for_each(|listed| self.scrape_upstream(listed, &mut scrape, now));
        let Some(maps) = &self.maps else { return scrape };
        scrape.add(MAP_ENTRIES, &[], maps.rule_count as u64);
        scrape.add(MAP_CAPACITY, &[], breaker_common::MAX_RULES as u64);
        scrape.add(MAP_ERRORS, &[], self.map_errors);
        scrape.add(LOST, &[], maps.vitals().lost_events);
        scrape.add_stops(
            DISCOVERED,
            &self.registry.discovered,
            &self.registry.discovered_handshakes,
        );
        let mut counts = [0; STATES.len()];
        for at in self.breaker.discovered() {
            let worst =
                self.breaker.address_reports(at).map(|report| report.circuit.state(now)).max();
            counts[worst.unwrap_or(Phase::Closed) as usize] += 1;
        }
        for state in STATES {
            scrape.add(
                DISCOVERED_NOW,
                &[("state", &api::State::from(state).to_string())],
                counts[state as usize],
            );
        }
        scrape
    }

    fn scrape_upstream(
        &self,
        Listed { upstream, config, endpoints }: &Listed,
        scrape: &mut Scrape,
        now: Time,
    ) {
        let name = ("upstream", config.name.as_str());
        let proxied = config.listen.is_some();
        scrape.add_stops(&config.name, &upstream.stops, &upstream.handshakes);
        scrape.add(POOL_SIZE, &[name], upstream.routing.load().rotation.turns.len() as u64);
        if proxied {
            scrape.add(RETRIES, &[name], upstream.retries.load(Relaxed));
            scrape.add(SHED, &[name], upstream.shed.load(Relaxed));
            scrape.0.entry(LATENCY).or_default().push(upstream.latency.metric());
        }
        for endpoint in endpoints.iter() {
            let Some(report) = self.breaker.endpoint_report(endpoint.id, now) else { continue };
            let (url, live) =
                (("endpoint", endpoint.connector.location.label.as_str()), &endpoint.live);
            scrape.add(STATE, &[name, url], api::State::from(report.state) as u64);
            for state in STATES {
                let to = api::State::from(state).to_string();
                scrape.add(
                    TRANSITIONS,
                    &[name, url, ("to", &to)],
                    live.transitions[state as usize].load(Relaxed),
                );
            }
            for (class, count) in live.outcomes.by_class().filter(|_| proxied) {
                scrape.add(OUTCOMES, &[name, url, ("class", class)], count);
            }
            if config.probe.is_some() {
                scrape.add(
                    PROBES,
                    &[name, url, ("result", "passed")],
                    live.probes_passed.load(Relaxed),
                );
                scrape.add(
                    PROBES,
                    &[name, url, ("result", "failed")],
                    live.probes_failed.load(Relaxed),
                );
            }
            if self.config.admin.nora_metrics {
                // NORA's alert waits for five unbroken minutes of 1, which a trial must not interrupt.
                let state = if report.down { 1 } else { api::State::from(report.state) as u64 };
                let registry = [("registry", endpoint.target.as_str())];
                scrape.add(NORA_STATE, &registry, state);
                scrape.add(
                    NORA_REJECTIONS,
                    &registry,
                    upstream.stops.proxy.stopped.load(Relaxed) + live.refused.load(Relaxed),
                );
            }
        }
    }
}
