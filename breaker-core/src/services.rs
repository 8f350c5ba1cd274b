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
        for UpstreamSpec { id: upstream, min_pool_size, endpoints } in specs {
            let ids = endpoints.iter().map(|spec| spec.id).collect();
            self.upstreams.insert(upstream, Upstream { endpoints: ids, min_pool_size });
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

    pub fn circuit_mut(&mut self, id: EndpointId) -> Option<&mut Circuit> {
        self.endpoints.get_mut(&id).map(|endpoint| &mut endpoint.circuit)
    }

    /// Returns the addresses that it had before.
    pub fn set_addresses(&mut self, id: EndpointId, addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
        let endpoint = self.endpoints.get_mut(&id);
        endpoint.map_or(Vec::new(), |found| std::mem::replace(&mut found.addresses, addresses))
    }
}
