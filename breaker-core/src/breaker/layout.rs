//! What there is to guard: upstreams, their endpoints' addresses, and pods.

use std::{collections::HashMap, net::SocketAddr, sync::Arc};

use super::{Action, Breaker, Endpoint, Timed, Upstream};
use crate::{
    BreakOn, Circuit, EndpointId, NeverRefuse, Pod, PodId, Policy, Time, UpstreamId,
    address::Address,
};

#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub upstreams: Vec<UpstreamSpec>,
    /// For addresses that no endpoint resolves to.
    pub defaults: Policy,
    pub discover: bool,
    pub never_refuse: NeverRefuse,
    /// If pods are told apart, how many owners' pods must trip an address for the whole node.
    pub quorum: Option<usize>,
    /// Some clients are only forwarded, so their handshakes are never seen.
    pub gateway: bool,
}

#[derive(Clone, Debug)]
pub struct UpstreamSpec {
    pub id: UpstreamId,
    pub min_pool_size: usize,
    pub endpoints: Vec<EndpointSpec>,
}

#[derive(Clone, Debug)]
pub struct EndpointSpec {
    pub id: EndpointId,
    pub fallback: bool,
    pub probed: bool,
    pub policy: Arc<Policy>,
}

#[derive(Debug, Default)]
pub(super) struct Settings {
    pub discover: bool,
    pub never_refuse: NeverRefuse,
    pub quorum: Option<usize>,
    pub gateway: bool,
}

impl Breaker {
    /// Replaces the layout. An endpoint whose id remains keeps its circuit and its addresses.
    pub fn configure(&mut self, layout: Layout, now: Time) {
        self.advance(now);
        let Layout { upstreams, defaults, discover, never_refuse, quorum, gateway } = layout;
        self.settings = Settings { discover, never_refuse, quorum, gateway };
        // A reset must not count: a loop that waits for a port to open would lock itself out.
        let break_on = BreakOn { timeout: true, ..BreakOn::default() };
        self.discovery = Arc::new(Policy { break_on, ..defaults });

        let mut old = std::mem::take(&mut self.endpoints);
        self.upstreams = HashMap::with_capacity(upstreams.len());
        for upstream in upstreams {
            for spec in &upstream.endpoints {
                let endpoint = self.carry_over(old.remove(&spec.id), spec, upstream.id, now);
                self.endpoints.insert(spec.id, endpoint);
                self.dirty.endpoints.insert(spec.id);
                self.set_sampled(Timed::Endpoint(spec.id), &spec.policy);
            }
            let endpoints = upstream.endpoints.iter().map(|spec| spec.id).collect();
            self.upstreams
                .insert(upstream.id, Upstream { endpoints, min_pool_size: upstream.min_pool_size });
            self.dirty.upstreams.insert(upstream.id);
        }
        for (id, endpoint) in old {
            self.timers.set(Timed::Endpoint(id), None);
            self.sampled.remove(&Timed::Endpoint(id));
            endpoint.addresses.into_iter().for_each(|at| self.unlink(id, at));
        }
        self.dirty.memberships.extend(self.addresses.keys());
    }

    fn carry_over(
        &mut self,
        old: Option<Endpoint>,
        spec: &EndpointSpec,
        upstream: UpstreamId,
        now: Time,
    ) -> Endpoint {
        let mut endpoint = old.unwrap_or_else(|| Endpoint {
            upstream,
            fallback: spec.fallback,
            circuit: Circuit::new(spec.policy.clone(), self.seeds.u64(..), now),
            addresses: Vec::new(),
            standing: None,
            published: None,
            vote: None,
        });
        (endpoint.upstream, endpoint.fallback) = (upstream, spec.fallback);
        endpoint.circuit.set_policy(spec.policy.clone(), now);
        if !spec.probed {
            endpoint.circuit.forget_probes();
        }
        endpoint
    }

    /// An endpoint's name now resolves to `addresses`. Those that it left are released.
    pub fn on_resolved(&mut self, id: EndpointId, addresses: &[SocketAddr], now: Time) {
        self.advance(now);
        let Some(endpoint) = self.endpoints.get_mut(&id) else { return };
        let policy = endpoint.circuit.policy().clone();
        let old = std::mem::replace(&mut endpoint.addresses, addresses.to_vec());
        for &at in addresses {
            let seed = self.seeds.u64(..);
            let address =
                self.addresses.entry(at).or_insert_with(|| Address::new(policy.clone(), seed, now));
            if address.endpoints.insert(id) {
                self.dirty.memberships.insert(at);
            }
        }
        old.into_iter().filter(|at| !addresses.contains(at)).for_each(|at| self.unlink(id, at));
        self.dirty.endpoints.insert(id);
    }

    /// An address that loses its last endpoint is removed when things settle, unless another
    /// endpoint has taken it up by then.
    fn unlink(&mut self, id: EndpointId, at: SocketAddr) {
        if let Some(address) = self.addresses.get_mut(&at) {
            address.endpoints.remove(&id);
            address.orphaned = true;
            self.dirty.memberships.insert(at);
        }
    }

    pub(super) fn remove_address(&mut self, at: SocketAddr) {
        let Some(address) = self.addresses.remove(&at) else { return };
        self.pod_circuits -= address.pods.len();
        let scopes = address.pods.keys().copied().map(Some).chain([None]);
        self.actions.extend(scopes.map(|pod| Action::RemoveGate { address: at, pod }));
        self.timers.set(Timed::Address(at), None);
        self.sampled.remove(&Timed::Address(at));
        self.evictable.set(at, None);
    }

    pub fn on_pod_added(&mut self, pod: Pod) {
        self.pods.insert(pod.id, pod);
    }

    /// Frees the pod's circuits. A verdict that it helped to reach stands.
    pub fn on_pod_removed(&mut self, pod: PodId) {
        self.pods.remove(&pod);
        for (&at, address) in &mut self.addresses {
            if address.pods.remove(&pod).is_some() {
                self.pod_circuits -= 1;
                self.actions.push(Action::RemoveGate { address: at, pod: Some(pod) });
                self.dirty.addresses.insert(at);
            }
        }
    }
}
