//! The table of upstreams and their endpoints. An endpoint is one record, with one id.

use std::{collections::HashMap, net::SocketAddr};

use crate::{Circuit, EndpointId, Time, UpstreamId, UpstreamSpec};

#[derive(Clone, Debug, Default)]
pub(crate) struct Services {
    upstreams: HashMap<UpstreamId, Upstream>,
    endpoints: HashMap<EndpointId, Endpoint>,
}

#[derive(Clone, Debug)]
pub(crate) struct Upstream {
    pub endpoints: Vec<EndpointId>,
    pub min_pool_size: usize,
    max_open: Option<usize>,
    pub steer: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub upstream: UpstreamId,
    pub fallback: bool,
    /// It learns from proxied requests and probes.
    pub circuit: Circuit,
    pub addresses: Vec<SocketAddr>,
}

impl Services {
    /// Replaces the whole table. An endpoint whose id remains keeps its circuit.
    pub fn configure(&mut self, specs: Vec<UpstreamSpec>, seeds: &mut fastrand::Rng, now: Time) {
        let mut before = std::mem::take(self).endpoints;
        self.endpoints.reserve(specs.iter().map(|spec| spec.endpoints.len()).sum());
        for UpstreamSpec { id: upstream, min_pool_size, max_open, steer, endpoints } in specs {
            let ids = endpoints.iter().map(|spec| spec.id).collect();
            self.upstreams
                .insert(upstream, Upstream { endpoints: ids, min_pool_size, max_open, steer });
            for spec in endpoints {
                let mut circuit = before.remove(&spec.id).map_or_else(
                    || Circuit::new(spec.policy.clone(), seeds.u64(..), now),
                    |endpoint| endpoint.circuit,
                );
                circuit.set_policy(spec.policy, now);
                if !spec.probed {
                    circuit.forget_probes();
                }
                let (fallback, addresses) = (spec.fallback, spec.addresses);
                self.endpoints.insert(spec.id, Endpoint { upstream, fallback, circuit, addresses });
            }
        }
    }

    pub fn upstream(&self, id: UpstreamId) -> Option<&Upstream> {
        self.upstreams.get(&id)
    }

    pub fn endpoint(&self, id: EndpointId) -> Option<&Endpoint> {
        self.endpoints.get(&id)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = (EndpointId, &Endpoint)> {
        self.endpoints.iter().map(|(&id, endpoint)| (id, endpoint))
    }

    /// Changes an endpoint's circuit, unless that would trip more of its pool than may be open.
    pub fn change_circuit(&mut self, id: EndpointId, change: impl FnOnce(&mut Circuit)) {
        let Some(endpoint) = self.endpoints.get_mut(&id) else { return };
        let upstream = &self.upstreams[&endpoint.upstream];
        let limit = upstream.max_open.filter(|_| !endpoint.fallback);
        let before = (limit.is_some() && endpoint.circuit.opened_at().is_none())
            .then(|| endpoint.circuit.clone());
        change(&mut endpoint.circuit);
        let Some(before) = before.filter(|_| endpoint.circuit.opened_at().is_some()) else {
            return;
        };
        let pool = upstream.endpoints.iter().map(|id| &self.endpoints[id]);
        let open = pool.filter(|it| !it.fallback && it.circuit.opened_at().is_some()).count();
        if let Some(endpoint) = self.endpoints.get_mut(&id).filter(|_| Some(open) > limit) {
            endpoint.circuit = before;
        }
    }

    /// Returns the addresses that it had before.
    pub fn set_addresses(&mut self, id: EndpointId, addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
        let endpoint = self.endpoints.get_mut(&id);
        endpoint.map_or(Vec::new(), |found| std::mem::replace(&mut found.addresses, addresses))
    }
}
