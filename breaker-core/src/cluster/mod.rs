//! The table of the Kubernetes Services, and of those among them that show trouble.
//!
//! A Service costs nothing here but its list of backends, until one of its connections is in
//! trouble. A backend's health is not kept here, but in the table of addresses like any other's.

mod quorum;
mod trouble;
mod unanswered;

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

pub(crate) use quorum::Quorum;
pub use quorum::{Pod, PodId, PodMode};
pub(crate) use trouble::{Symptom, Trouble};
pub use trouble::{Trace, Traced};
pub(crate) use unanswered::LEAST_UNANSWERED;

use crate::{Policy, Time, timers::Timers};

/// The Services' ports that can be in trouble at a time. Further ones are left to kube-proxy.
pub const MAX_TROUBLED: usize = 256;
/// So many pods that have left are remembered, each for so long.
const DEPARTED: (usize, Duration) = (4_096, Duration::from_secs(120));

/// One port of one ClusterIP.
#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub policy: Arc<Policy>,
    /// Where kube-proxy on this node sends its clients, in order. With fewer than two there is no
    /// choice, and the ClusterIP is an address like any other.
    pub backends: Vec<SocketAddr>,
    /// Those of them that are not ready, and get clients only through `publishNotReadyAddresses`.
    pub unready: Vec<SocketAddr>,
    /// Whether the agent may choose among them in kube-proxy's place.
    pub may_steer: bool,
}

impl ServicePort {
    /// Whether the address is one of its backends.
    pub fn has(&self, backend: SocketAddr) -> bool {
        self.backends.binary_search(&backend).is_ok()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Cluster {
    /// It is shared, so that a snapshot need not copy it.
    ports: Arc<HashMap<SocketAddr, Arc<ServicePort>>>,
    troubled: BTreeMap<SocketAddr, Trouble>,
    /// The pods that have left their last Service, by when they did.
    departed: Arc<(BTreeMap<IpAddr, Time>, Timers<IpAddr, Time>)>,
    /// The running total of the waiting connects that were moved to another backend.
    pub rescued: u64,
}

impl Cluster {
    /// The Service that has this ClusterIP and port, unless it has opted out.
    pub fn port(&self, at: SocketAddr) -> Option<&Arc<ServicePort>> {
        self.ports.get(&at)
    }

    /// Every Service that has this backend. It takes a look at each, so it is for commands only.
    pub fn all_services_of(&self, backend: SocketAddr) -> Vec<SocketAddr> {
        self.ports.iter().filter(|(_, port)| port.has(backend)).map(|(&at, _)| at).collect()
    }

    /// Takes in a Service that has changed, or with `None` is gone.
    pub fn set_port(&mut self, at: SocketAddr, port: Option<Arc<ServicePort>>) {
        let Some(port) = port else {
            self.troubled.remove(&at);
            Arc::make_mut(&mut self.ports).remove(&at);
            return;
        };
        for backend in &port.backends {
            if self.departed.0.contains_key(&backend.ip()) {
                Arc::make_mut(&mut self.departed).0.remove(&backend.ip());
            }
        }
        self.trouble_mut(at).into_iter().for_each(|trouble| trouble.set_port(port.clone()));
        Arc::make_mut(&mut self.ports).insert(at, port);
    }

    /// The pod with this address is no longer an endpoint of any Service, not even a terminating one.
    pub fn on_departed(&mut self, ip: IpAddr, now: Time) {
        let (by_ip, by_age) = Arc::make_mut(&mut self.departed);
        by_ip.insert(ip, now);
        by_age.set(ip, Some(now));
        if by_age.len() > DEPARTED.0 {
            by_age.pop_until(Time::NEVER).and_then(|oldest| by_ip.remove(&oldest));
        }
    }

    /// Whether the address was a pod's until a moment ago.
    pub fn has_departed(&self, ip: IpAddr, now: Time) -> bool {
        self.departed.0.get(&ip).is_some_and(|&left| now < left + DEPARTED.1)
    }

    /// What is known of a Service's trouble, if it has any.
    pub fn trouble(&self, at: SocketAddr) -> Option<&Trouble> {
        self.troubled.get(&at)
    }

    /// The same, to change.
    pub fn trouble_mut(&mut self, at: SocketAddr) -> Option<&mut Trouble> {
        self.troubled.get_mut(&at)
    }

    /// The same, begun if need be. `None` if it is no Service, or there is no room.
    pub fn begin_trouble(&mut self, at: SocketAddr) -> Option<&mut Trouble> {
        let has_room = self.troubled.len() < MAX_TROUBLED || self.troubled.contains_key(&at);
        let port = self.ports.get(&at).filter(|_| has_room)?;
        Some(self.troubled.entry(at).or_insert_with(|| Trouble::new(port.clone())))
    }

    /// Forgets a Service's trouble.
    pub fn end_trouble(&mut self, at: SocketAddr) {
        self.troubled.remove(&at);
    }

    /// The Services that are in trouble.
    pub fn troubled(&self) -> impl Iterator<Item = SocketAddr> {
        self.troubled.keys().copied()
    }

    /// The Services that have this backend, and are in trouble.
    pub fn services_of(&self, backend: SocketAddr) -> impl Iterator<Item = SocketAddr> {
        let all = self.troubled.iter();
        all.filter(move |(_, trouble)| trouble.port().has(backend)).map(|(&at, _)| at)
    }

    /// The policy of a Service that has this backend, and is in trouble.
    pub fn policy_of_backend(&self, backend: SocketAddr) -> Option<&Arc<Policy>> {
        Some(&self.port(self.services_of(backend).next()?)?.policy)
    }

    /// Forgets what a pod was calling.
    pub fn remove_pod(&mut self, pod: PodId) {
        self.troubled.values_mut().for_each(|trouble| trouble.remove_caller(pod));
    }
}
