//! The table of the Kubernetes Services that have opted in, and of what each pod has found out
//! about their backends.
//!
//! A Service costs nothing here but its list of backends, until one of its connects is in trouble.

mod backends;
mod quorum;

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    ops::RangeInclusive,
    sync::Arc,
};

use backends::Backends;
pub use backends::Round;
pub(crate) use quorum::Quorum;
pub use quorum::{Pod, PodId, PodMode};

use crate::{Policy, Time};

/// Backends that are dialled at a time, summed over all pods and Services. Past this, a pod that
/// loses a SYN is left to kube-proxy.
pub const MAX_DIALLED: usize = 8_192;

/// One port of one ClusterIP.
#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub policy: Arc<Policy>,
    /// Where kube-proxy on this node sends its clients, in order. If there are none, or that cannot
    /// be told, the ClusterIP is an address like any other.
    pub backends: Vec<SocketAddr>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Cluster {
    /// It is shared, so that a snapshot need not copy it.
    ports: Arc<HashMap<SocketAddr, Arc<ServicePort>>>,
    views: BTreeMap<(SocketAddr, PodId), Backends>,
}

impl Cluster {
    /// The Service that has this ClusterIP and port, if it has opted in.
    pub fn port(&self, at: SocketAddr) -> Option<&Arc<ServicePort>> {
        self.ports.get(&at)
    }

    /// Takes in a Service that has changed, or with `None` is gone.
    pub fn set_port(&mut self, at: SocketAddr, port: Option<Arc<ServicePort>>) {
        let ports = Arc::make_mut(&mut self.ports);
        _ = match port.clone() {
            Some(port) => ports.insert(at, port),
            None => ports.remove(&at),
        };
        match port.filter(|port| !port.backends.is_empty()) {
            Some(port) => self.views_mut(at).for_each(|(_, view)| view.set_port(port.clone())),
            None => self.views.extract_if(all_of(at), |_, _| true).for_each(drop),
        }
    }

    /// What one pod has found out about a Service's backends.
    pub fn view(&self, at: SocketAddr, pod: PodId) -> Option<&Backends> {
        self.views.get(&(at, pod))
    }

    /// The same, to change.
    pub fn view_mut(&mut self, at: SocketAddr, pod: PodId) -> Option<&mut Backends> {
        self.views.get_mut(&(at, pod))
    }

    /// Every view of one Service.
    pub fn views(&self, at: SocketAddr) -> impl Iterator<Item = (PodId, &Backends)> {
        self.views.range(all_of(at)).map(|(&(_, pod), view)| (pod, view))
    }

    /// The same, to change.
    pub fn views_mut(&mut self, at: SocketAddr) -> impl Iterator<Item = (PodId, &mut Backends)> {
        self.views.range_mut(all_of(at)).map(|(&(_, pod), view)| (pod, view))
    }

    /// A connect from `pod` to the Service is in trouble, so its backends are to be dialled.
    pub fn suspect(&mut self, at: SocketAddr, pod: PodId, now: Time) {
        let Some(port) = self.ports.get(&at) else { return };
        let dialled = || self.views.values().map(Backends::len).sum::<usize>();
        if !self.views.contains_key(&(at, pod)) && dialled() + port.backends.len() <= MAX_DIALLED {
            self.views.insert((at, pod), Backends::new(port.clone(), now));
        }
        self.view_mut(at, pod).into_iter().for_each(|view| view.on_call(now));
    }

    /// A connect from `pod` straight to `backend` has lost a SYN. Returns the Services that it was
    /// a target of.
    pub fn doubt(&mut self, backend: SocketAddr, pod: PodId, started: Time) -> Vec<SocketAddr> {
        let views = self.views.iter_mut().filter(|(key, _)| key.1 == pod);
        views.filter_map(|(key, view)| view.on_lost(backend, started).then_some(key.0)).collect()
    }

    /// The policy of a Service whose backends are being dialled, and include this one.
    pub fn policy_of_backend(&self, backend: SocketAddr) -> Option<&Arc<Policy>> {
        self.views.values().find(|view| view.contains(backend)).map(Backends::policy)
    }

    /// Forgets a pod's views.
    pub fn remove_pod(&mut self, pod: PodId) {
        self.views.retain(|key, _| key.1 != pod);
    }

    /// Forgets a view that has done its job. Returns the backends that the pod no longer has dialled.
    pub fn remove_view(&mut self, at: SocketAddr, pod: PodId) -> Vec<SocketAddr> {
        let view = self.views.remove(&(at, pod));
        let is_dialled =
            |backend| self.views.iter().any(|(key, view)| key.1 == pod && view.contains(backend));
        view.iter()
            .flat_map(Backends::all)
            .copied()
            .filter(|&backend| !is_dialled(backend))
            .collect()
    }

    /// The Services that have this backend, and whose backends are being dialled.
    pub fn services_of(&self, backend: SocketAddr) -> impl Iterator<Item = SocketAddr> {
        self.views.iter().filter(move |(_, view)| view.contains(backend)).map(|(key, _)| key.0)
    }
}

fn all_of(service: SocketAddr) -> RangeInclusive<(SocketAddr, PodId)> {
    (service, PodId(0))..=(service, PodId(u64::MAX))
}
