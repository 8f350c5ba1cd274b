//! The pods that are enrolled, and their names for explaining refusals.

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use breaker_core::{Event, Pod, PodId, Time};

use crate::snapshot::{Enrolment, PodNames};

/// As many as the map of refused callers can name.
const DEPARTED_KEPT: usize = breaker_common::MAX_CALLERS;
/// A pod that starts process after process is reported once in this long for each address.
const QUIET: Duration = Duration::from_secs(60);
const MAX_QUIETED: usize = 4_096;

#[derive(Default)]
pub struct Pods {
    names: PodNames,
    /// When each pod was last said to be refused an address, or else steered from it.
    reported: HashMap<(PodId, SocketAddr, bool), Time>,
}

impl Pods {
    pub fn names(&self) -> &PodNames {
        &self.names
    }

    /// Returns the difference, for the model.
    pub fn replace(&mut self, wanted: HashMap<PodId, Enrolment>) -> Vec<Event> {
        let PodNames { enrolled, departed } = &mut self.names;
        let before = std::mem::replace(enrolled, wanted);
        let mut events = Vec::new();
        for (&id, pod) in enrolled.iter().filter(|(id, pod)| before.get(id) != Some(pod)) {
            tracing::debug!(pod = pod.name, "enrolled");
            events.push(Event::PodAdded(Pod {
                id,
                workload: pod.workload.as_str().into(),
                mode: pod.mode,
            }));
        }
        for (id, pod) in before.into_iter().filter(|(id, _)| !enrolled.contains_key(id)) {
            events.push(Event::PodRemoved(id));
            if departed.len() == DEPARTED_KEPT {
                departed.pop_front();
            }
            departed.push_back((id, pod.name));
        }
        events
    }

    pub fn is_worth_reporting(&mut self, what: (PodId, SocketAddr, bool), now: Time) -> bool {
        if self.reported.get(&what).is_some_and(|&at| now.since(at) < QUIET) {
            return false;
        }
        if self.reported.len() == MAX_QUIETED {
            self.reported.clear();
        }
        self.reported.insert(what, now);
        true
    }
}
