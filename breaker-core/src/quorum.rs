//! When the failures of single pods speak for their whole node.
//!
//! Pods of one workload share their NetworkPolicy, so they are one witness however many they are.

use std::collections::{BTreeSet, HashMap};

use crate::{Cause, Pod, PodId, PodMode, Scope, Time, address::Address};

#[derive(Clone, Debug, Default)]
pub(crate) struct Quorum {
    /// How many workloads it takes. `None` if pods are not told apart.
    size: Option<usize>,
    pods: HashMap<PodId, Pod>,
}

impl Quorum {
    /// Says whether it was another.
    pub fn set_size(&mut self, size: Option<usize>) -> bool {
        std::mem::replace(&mut self.size, size) != size
    }

    pub fn tells_pods_apart(&self) -> bool {
        self.size.is_some()
    }

    pub fn add(&mut self, pod: Pod) {
        self.pods.insert(pod.id, pod);
    }

    pub fn remove(&mut self, pod: PodId) {
        self.pods.remove(&pod);
    }

    pub fn has(&self, pod: PodId) -> bool {
        self.pods.contains_key(&pod)
    }

    pub fn mode(&self, pod: PodId) -> PodMode {
        self.pods.get(&pod).map_or(PodMode::Inherit, |pod| pod.mode)
    }

    /// Why the node's Closed circuit should open, if enough workloads have tripped the address. A
    /// pod's trip counts until somebody reaches the address, or the node's circuit closes.
    pub fn verdict(&self, address: &Address) -> Option<Cause> {
        let (size, node) = (self.size?, address.circuit());
        if node.opened_at().is_some() || node.forced().is_some() || address.is_balanced() {
            return None;
        }
        let closed_at = if node.generation() > 0 { node.since() } else { Time::default() };
        let cleared = address.reached().max(closed_at);
        let trips = || {
            address.scopes().filter_map(|(scope, evidence)| {
                let Scope::Pod(pod) = scope else { return None };
                let opened = evidence.circuit().opened_at().filter(|&at| at > cleared)?;
                Some((&self.pods.get(&pod)?.workload, opened, evidence.circuit().cause().fault()?))
            })
        };
        let workloads = trips().map(|(workload, ..)| workload).collect::<BTreeSet<_>>().len();
        let (.., last) = trips().max_by_key(|&(_, opened, _)| opened)?;
        (workloads >= size).then(|| Cause::Quorum { workloads, last: last.clone() })
    }
}
