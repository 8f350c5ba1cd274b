//! What has happened lately: the events with their lines in the log, and the totals behind the
//! dashboard's chart. All of it stays bounded under a storm.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use breaker_core::{Target, Time};
use tokio::sync::watch;

use crate::{
    api::{Event, EventKind, Sample, State, Who},
    clock::{self, Moment},
    english,
    routes::{Catalog, Stops},
};

const KEPT: usize = 1_000;
/// With one every five seconds, a quarter of an hour.
const SAMPLES: usize = 180;
/// At most this many lines are logged in each period. The rest are counted, and kept as events.
const LINES: u32 = 200;
const PERIOD: Duration = Duration::from_secs(10);

pub struct Entry {
    pub kind: EventKind,
    pub target: Option<String>,
    pub names: Vec<String>,
    pub caller: Who,
    pub change: Option<(State, State)>,
    pub reason: String,
    pub circuits: Arc<[Target]>,
}

impl Entry {
    pub fn new(kind: EventKind, reason: String) -> Self {
        let (target, names, caller, change, circuits) = Default::default();
        Self { kind, target, names, caller, change, reason, circuits }
    }
}

#[derive(Default)]
pub struct Journal {
    pub events: watch::Sender<VecDeque<Event>>,
    pub samples: watch::Sender<VecDeque<Sample>>,
    /// What was stopped, and would have been, for upstreams that have left the config. Without it
    /// the running totals would fall.
    retired: (u64, u64),
    last_id: u64,
    period_start: Time,
    /// The events in this period, logged or not.
    lines: u32,
}

impl Journal {
    pub fn record(
        &mut self,
        Entry { kind, target, names, caller, change, reason, circuits }: Entry,
    ) {
        let (now, (from, to)) = (clock::now(), change.unzip());
        self.last_id += 1;
        let at = Moment::at(now).stamp_millis(now);
        let event =
            Event { id: self.last_id, at, kind, target, names, caller, from, to, reason, circuits };
        self.end_period(now);
        self.lines = self.lines.saturating_add(1);
        // What an operator did is logged even in a storm.
        if self.lines <= LINES || kind == EventKind::Control {
            log(&event);
        }
        push(&self.events, event, KEPT);
    }

    /// Notes the running totals of all that was stopped, and would have been.
    pub fn sample(&mut self, catalog: &Catalog, now: Time) {
        let listed = catalog.listed.iter().map(|listed| &listed.upstream.counters.stops);
        let (stopped, would_stop) = listed.chain([&*catalog.discovered]).fold(self.retired, add);
        push(
            &self.samples,
            Sample { at: Moment::at(now).stamp(now), stopped, would_stop },
            SAMPLES,
        );
    }

    pub fn on_configured(&mut self, before: &Catalog, after: &Catalog) {
        let gone = before.listed.iter().filter(|it| after.upstream(it.upstream.id).is_none());
        self.retired = gone.map(|it| &it.upstream.counters.stops).fold(self.retired, add);
    }

    pub fn end_period(&mut self, now: Time) {
        if now.since(self.period_start) >= PERIOD {
            if self.lines > LINES {
                tracing::warn!(
                    "left {} events out of the log; `breaker-agent events` has the latest",
                    self.lines - LINES
                );
            }
            (self.period_start, self.lines) = (now, 0);
        }
    }
}

fn add((stopped, would_stop): (u64, u64), stops: &Stops) -> (u64, u64) {
    (stopped + stops.total(|it| &it.stopped), would_stop + stops.total(|it| &it.would_stop))
}

fn push<T>(queue: &watch::Sender<VecDeque<T>>, item: T, most: usize) {
    queue.send_modify(|queue| {
        if queue.len() == most {
            queue.pop_front();
        }
        queue.push_back(item);
    });
}

fn log(event: &Event) {
    let (circuit, reason) = (event.target.as_deref(), event.reason.as_str());
    let (pod, netns) = (event.caller.pod.as_deref(), event.caller.netns);
    let name =
        circuit.filter(|_| !event.names.is_empty()).map(|at| english::named(at, &event.names));
    match event.from.zip(event.to) {
        Some((from, to @ State::Open)) => {
            tracing::warn!(circuit, name, pod, netns, %from, %to, reason, "circuit opened")
        }
        Some((from, to @ State::HalfOpen)) => {
            tracing::info!(circuit, name, pod, netns, %from, %to, reason, "circuit half-open")
        }
        Some((from, to @ State::Closed)) => {
            tracing::info!(circuit, name, pod, netns, %from, %to, reason, "circuit closed")
        }
        None if event.kind == EventKind::Control => tracing::info!(circuit, "{reason}"),
        None => tracing::warn!(circuit, name, pod, "{reason}"),
    }
}
