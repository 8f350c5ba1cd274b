//! Recent events, and their lines in the log. Both stay bounded under a storm.

use std::{collections::VecDeque, time::Duration};

use breaker_core::Time;

use crate::{
    api::{Event, EventKind, State},
    clock::Moment,
};

const KEPT: usize = 1_000;
/// At most this many lines are logged in each period. The rest are counted, and kept as events.
const LINES: u32 = 200;
const PERIOD: Duration = Duration::from_secs(10);

pub struct Entry {
    pub kind: EventKind,
    pub target: Option<String>,
    pub pod: Option<String>,
    pub change: Option<(State, State)>,
    pub reason: String,
}

impl Entry {
    pub fn new(kind: EventKind, reason: String) -> Self {
        Self { kind, target: None, pod: None, change: None, reason }
    }
}

#[derive(Default)]
pub struct Journal {
    events: VecDeque<Event>,
    period_start: Time,
    /// In this period, logged or not.
    lines: u32,
}

impl Journal {
    pub fn newest(&self) -> u64 {
        self.events.back().map_or(0, |event| event.id)
    }

    pub fn after(&self, id: u64) -> Vec<Event> {
        self.events.iter().filter(|event| event.id > id).cloned().collect()
    }

    pub fn record(&mut self, Entry { kind, target, pod, change, reason }: Entry, now: Time) {
        let (from, to) = change.unzip();
        let event = Event {
            id: self.newest() + 1,
            at: Moment::at(now).stamp_millis(now),
            kind,
            target,
            pod,
            from,
            to,
            reason,
        };
        self.end_period(now);
        self.lines = self.lines.saturating_add(1);
        // What an operator did is logged even in a storm.
        if self.lines <= LINES || kind == EventKind::Control {
            log(&event);
        }
        if self.events.len() == KEPT {
            self.events.pop_front();
        }
        self.events.push_back(event);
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

fn log(event: &Event) {
    let (circuit, pod, reason) =
        (event.target.as_deref(), event.pod.as_deref(), event.reason.as_str());
    match event.from.zip(event.to) {
        Some((from, to @ State::Open)) => {
            tracing::warn!(circuit, pod, %from, %to, reason, "circuit opened")
        }
        Some((from, to @ State::HalfOpen)) => {
            tracing::info!(circuit, pod, %from, %to, reason, "circuit half-open")
        }
        Some((from, to @ State::Closed)) => {
            tracing::info!(circuit, pod, %from, %to, reason, "circuit closed")
        }
        None if event.kind == EventKind::Control => tracing::info!(circuit, "{reason}"),
        None => tracing::warn!(circuit, pod, "{reason}"),
    }
}
