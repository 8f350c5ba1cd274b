//! The pods that are enrolled, and their names for explaining refusals.

use std::{collections::HashMap, hash::Hash, net::SocketAddr, time::Duration};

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
    /// That a pod is refused an address, or else steered from it.
    callers: Quiet<(PodId, SocketAddr, bool)>,
    /// That a Service has a backend that fails.
    backends: Quiet<(SocketAddr, SocketAddr)>,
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
        self.callers.is_due(what, now)
    }

    /// The names, and what has been said of failing backends.
    pub fn names_and_quiet(&mut self) -> (&PodNames, &mut Quiet<(SocketAddr, SocketAddr)>) {
        (&self.names, &mut self.backends)
    }
}

/// When each thing was last reported.
pub struct Quiet<T>(HashMap<T, Time>);

impl<T> Default for Quiet<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Hash + Eq> Quiet<T> {
    /// Says whether it is to be reported now, and notes that it is.
    pub fn is_due(&mut self, what: T, now: Time) -> bool {
        if self.0.get(&what).is_some_and(|&at| now.since(at) < QUIET) {
            return false;
        }
        if self.0.len() == MAX_QUIETED {
            self.0.clear();
        }
        self.0.insert(what, now);
        true
    }
}
