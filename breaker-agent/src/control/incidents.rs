//! Keeps the first cause of each endpoint's and address's trouble, for the report on a job.
//!
//! A circuit knows only its latest cause, which is usually a failed trial, and a discovered one is
//! forgotten when it has been idle. The journal forgets too.

use breaker_core::{Cause, Fault, State, Tables, Target, Time};

use crate::snapshot::{Incident, Incidents, Tally};

/// A job that scans a network fails at more addresses than anybody would read about.
const MAX_INCIDENTS: usize = 1_024;

/// It stays empty unless the agent guards a job.
#[derive(Default)]
pub struct Recorder {
    pub is_on: bool,
    pub incidents: Incidents,
}

impl Recorder {
    pub fn on_failure(&mut self, target: Target, fault: &Fault, tables: &Tables, now: Time) {
        if let Some(incident) = self.open(target, tables, now) {
            incident.fault.get_or_insert_with(|| fault.clone());
            (incident.failures, incident.last) = (incident.failures + 1, now);
            incident.recovered = None;
        }
    }

    pub fn on_transition(
        &mut self,
        target: Target,
        (state, cause): (State, &Cause),
        tables: &Tables,
        now: Time,
    ) {
        if state == State::Open
            && let Some(incident) = self.open(target, tables, now)
        {
            incident.tripped.get_or_insert_with(|| (now, cause.clone()));
            (incident.last, incident.recovered) = (now, None);
        } else if let (State::Closed, Some(incident)) = (state, self.incidents.all.get_mut(&target))
        {
            incident.recovered = Some(now);
        }
    }

    /// The kernel is about to forget what it has counted for the address.
    pub fn on_forgotten(&mut self, target: Target, tally: impl FnOnce() -> Tally) {
        if let Some(incident) = self.incidents.all.get_mut(&target) {
            incident.earlier = incident.earlier + tally();
        }
    }

    pub fn open(&mut self, target: Target, tables: &Tables, now: Time) -> Option<&mut Incident> {
        if !self.is_on {
            return None;
        }
        if self.incidents.all.len() >= MAX_INCIDENTS && !self.incidents.all.contains_key(&target) {
            self.incidents.is_incomplete = true;
            return None;
        }
        let first = || Incident { first: now, last: now, ..Incident::default() };
        let incident = self.incidents.all.entry(target).or_insert_with(first);
        if let (Target::Address(at), None) = (target, &incident.name) {
            incident.name = tables.names_of(at.ip()).next().map(String::from);
        }
        Some(incident)
    }
}
