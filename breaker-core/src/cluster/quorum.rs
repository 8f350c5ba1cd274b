//! The node's pods, and when their failures amount to a verdict of the whole node.
//!
//! Pods of one workload share their NetworkPolicy, so they are one witness however many they are.
//! The verdict refuses no pod, since a server may admit some and not others. It only lets a pod's
//! own circuit open at its first failure.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use crate::{Cause, Scope, Time, address::Address};

/// The id of a pod's cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodId(pub u64);

/// A pod that is guarded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub id: PodId,
    /// What owns it, such as a Deployment.
    pub workload: Arc<str>,
    pub mode: PodMode,
}

/// Whether a pod's connections may be touched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PodMode {
    /// As each circuit's policy says.
    #[default]
    Inherit,
    Observe,
    Enforce,
}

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

    /// Whether the agent guards a node, where each pod is a scope of its own.
    pub fn tells_pods_apart(&self) -> bool {
        self.size.is_some()
    }

    /// Enrols a pod, or takes in its new mode.
    pub fn add(&mut self, pod: Pod) {
        self.pods.insert(pod.id, pod);
    }

    /// Forgets a pod.
    pub fn remove(&mut self, pod: PodId) {
        self.pods.remove(&pod);
    }

    /// The pods that are enrolled.
    pub fn pods(&self) -> impl Iterator<Item = PodId> {
        self.pods.keys().copied()
    }

    /// Whether the pod is enrolled.
    pub fn has(&self, pod: PodId) -> bool {
        self.pods.contains_key(&pod)
    }

    /// The mode that the pod or its namespace has chosen.
    pub fn mode(&self, pod: PodId) -> PodMode {
        self.pods.get(&pod).map_or(PodMode::Inherit, |pod| pod.mode)
    }

    /// Why the node's Closed circuit should open, if enough workloads have tripped the address. A
    /// pod's trip counts until somebody reaches the address, or the node's circuit closes. The time is
    /// that of the latest trip.
    pub fn verdict(&self, address: &Address) -> Option<(Cause, Time)> {
        let (size, node) = (self.size?, address.circuit());
        if node.opened_at().is_some() || node.forced().is_some() {
            return None;
        }
        let closed_at = if node.generation() > 0 { node.since() } else { Time::default() };
        let cleared = address.reached().max(closed_at);
        let trips = || {
            address.scopes().filter_map(|(scope, health)| {
                let Scope::Pod(pod) = scope else { return None };
                let opened = health.circuit().opened_at().filter(|&at| at > cleared)?;
                Some((&self.pods.get(&pod)?.workload, opened, health.circuit().cause().fault()?))
            })
        };
        let workloads = trips().map(|(workload, ..)| workload).collect::<BTreeSet<_>>().len();
        let (_, opened, last) = trips().max_by_key(|&(_, opened, _)| opened)?;
        (workloads >= size).then(|| (Cause::Quorum { workloads, last: last.clone() }, opened))
    }
}
