//! Enrols pods, and remembers their names for explaining refusals, also after they are gone.

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
    time::Duration,
};

use breaker_core::{Pod, PodId, Time};

use super::{Engine, Entry, State};
use crate::api::EventKind;

/// As many as the map of refused callers can name.
const DEPARTED_KEPT: usize = breaker_common::MAX_CALLERS;
/// A pod that starts process after process is reported once in this long for each address.
const QUIET: Duration = Duration::from_secs(60);
const MAX_QUIETED: usize = 4_096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Enrolment {
    /// `namespace/name`
    pub name: String,
    pub owner: String,
}

#[derive(Default)]
pub struct Names {
    enrolled: HashMap<PodId, Enrolment>,
    departed: VecDeque<(PodId, String)>,
    reported: HashMap<(PodId, SocketAddr), Time>,
}

impl Names {
    pub fn name(&self, pod: PodId) -> String {
        let departed =
            || self.departed.iter().rfind(|(id, _)| *id == pod).map(|(_, name)| name.clone());
        let known = self.enrolled.get(&pod).map(|pod| pod.name.clone()).or_else(departed);
        known.unwrap_or_else(|| format!("cgroup {}", pod.0))
    }

    pub fn enrolled(&self) -> Vec<String> {
        let mut names: Vec<_> = self.enrolled.values().map(|pod| pod.name.clone()).collect();
        names.sort();
        names
    }
}

impl Engine {
    /// Guards exactly these pods from now on.
    pub fn set_pods(&self, wanted: HashMap<PodId, Enrolment>) {
        self.update(|state, now| {
            let before = std::mem::replace(&mut state.pods.enrolled, wanted.clone());
            for (&id, pod) in wanted.iter().filter(|(id, pod)| before.get(id) != Some(pod)) {
                tracing::debug!(pod = pod.name, "enrolled");
                state.breaker.on_pod_added(Pod { id, owner: pod.owner.as_str().into() });
                state.set_enrolled(id, true, now);
            }
            for (id, pod) in before.into_iter().filter(|(id, _)| !wanted.contains_key(id)) {
                state.set_enrolled(id, false, now);
                state.breaker.on_pod_removed(id);
                if state.pods.departed.len() == DEPARTED_KEPT {
                    state.pods.departed.pop_front();
                }
                state.pods.departed.push_back((id, pod.name));
            }
        });
    }
}

impl State {
    fn set_enrolled(&mut self, pod: PodId, enrolled: bool, now: Time) {
        if let Some(Err(error)) = self.maps.as_mut().map(|maps| maps.set_enrolled(pod, enrolled)) {
            self.on_map_error(&error, now);
        }
    }

    pub(super) fn on_pod_refused(&mut self, address: SocketAddr, pod: PodId, now: Time) {
        let reported = &mut self.pods.reported;
        if reported.get(&(pod, address)).is_some_and(|&at| now.since(at) < QUIET) {
            return;
        }
        if reported.len() == MAX_QUIETED {
            reported.clear();
        }
        reported.insert((pod, address), now);
        // The pod's own circuit comes after the node's, and decides if it has tripped.
        let reports = self
            .breaker
            .address_reports(address)
            .filter(|report| report.pod.is_none_or(|id| id == pod));
        let deciding = reports
            .filter(|report| report.gate.open_until.is_some() || report.held.is_some())
            .last();
        let why = deciding.map_or("its circuit was open".into(), |report| {
            self.describe(&report, now).reason.to_string()
        });
        let entry = Entry::new(EventKind::Refusal, format!("refused a connection: {why}"));
        self.journal.record(
            Entry { target: Some(address.to_string()), pod: Some(self.pods.name(pod)), ..entry },
            now,
        );
    }
}
