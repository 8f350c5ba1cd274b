//! The table of upstreams and their endpoints. An endpoint is one record, with one id.

mod rotation;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::SocketAddr,
    sync::Arc,
};

pub(crate) use rotation::EndpointStatus;
pub use rotation::{Blocked, EndpointId, Member, Pass, Rotation, TrialSlot, UpstreamId};

use crate::{Circuit, EndpointSpec, Time, UpstreamSpec};

/// Endpoints, each with its addresses.
pub(crate) type Links = Vec<(EndpointId, Vec<SocketAddr>)>;

/// Snapshots share each record until it changes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Upstreams {
    upstreams: HashMap<UpstreamId, Arc<Upstream>>,
    endpoints: HashMap<EndpointId, Arc<Endpoint>>,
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
    pub probed: bool,
    /// It learns from proxied requests and probes.
    pub circuit: Circuit,
    pub addresses: Vec<SocketAddr>,
}

impl Upstreams {
    /// Replaces the whole table. An endpoint whose id remains keeps its circuit. Returns the links
    /// of the upstreams that differ, as they were and as they are.
    pub fn configure(
        &mut self,
        specs: Vec<UpstreamSpec>,
        seeds: &mut fastrand::Rng,
        now: Time,
    ) -> (Links, Links) {
        let (same, changed): (Vec<_>, Vec<_>) = specs.into_iter().partition(|spec| self.has(spec));
        let same: HashSet<_> = same.iter().map(|spec| spec.id).collect();
        let others = self.upstreams.extract_if(|id, _| !same.contains(id));
        let ids: BTreeSet<_> =
            others.flat_map(|(_, upstream)| upstream.endpoints.clone()).collect();
        let mut before: BTreeMap<_, _> =
            ids.iter().filter_map(|id| self.endpoints.remove_entry(id)).collect();
        let old = before.iter().map(|(&id, endpoint)| (id, endpoint.addresses.clone())).collect();
        let mut new = Links::new();
        for UpstreamSpec { id: upstream, min_pool_size, max_open, steer, endpoints } in changed {
            let ids = endpoints.iter().map(|spec| spec.id).collect();
            let pool = Upstream { endpoints: ids, min_pool_size, max_open, steer };
            self.upstreams.insert(upstream, pool.into());
            for EndpointSpec { id, fallback, probed, policy, addresses } in endpoints {
                let mut circuit = before.remove(&id).map_or_else(
                    || Circuit::new(policy.clone(), seeds.u64(..), now),
                    |endpoint| Arc::unwrap_or_clone(endpoint).circuit,
                );
                circuit.set_policy(policy, now);
                if !probed {
                    circuit.forget_probes();
                }
                new.push((id, addresses.clone()));
                let endpoint = Endpoint { upstream, fallback, probed, circuit, addresses };
                self.endpoints.insert(id, endpoint.into());
            }
        }
        (old, new)
    }

    /// Whether the table has this upstream just so.
    fn has(&self, spec: &UpstreamSpec) -> bool {
        let has_endpoint =
            |EndpointSpec { id, fallback, probed, policy, addresses }: &EndpointSpec| {
                self.endpoint(*id).is_some_and(|it| {
                    (&it.fallback, &it.probed, it.circuit.policy(), &it.addresses)
                        == (fallback, probed, policy, addresses)
                })
            };
        let UpstreamSpec { id, min_pool_size, max_open, steer, ref endpoints } = *spec;
        self.upstream(id).is_some_and(|it| {
            (it.min_pool_size, it.max_open, it.steer) == (min_pool_size, max_open, steer)
                && it.endpoints.iter().eq(endpoints.iter().map(|spec| &spec.id))
                && endpoints.iter().all(has_endpoint)
        })
    }

    /// One upstream's record.
    pub fn upstream(&self, id: UpstreamId) -> Option<&Upstream> {
        self.upstreams.get(&id).map(Arc::as_ref)
    }

    /// One endpoint's record.
    pub fn endpoint(&self, id: EndpointId) -> Option<&Endpoint> {
        self.endpoints.get(&id).map(Arc::as_ref)
    }

    /// Every endpoint, in no order.
    pub fn endpoints(&self) -> impl Iterator<Item = (EndpointId, &Endpoint)> {
        self.endpoints.iter().map(|(&id, endpoint)| (id, &**endpoint))
    }

    /// One endpoint of each upstream, in no order.
    pub fn first_endpoints(&self) -> impl Iterator<Item = EndpointId> {
        self.upstreams.values().filter_map(|upstream| upstream.endpoints.first().copied())
    }

    /// Whether the endpoint is in the default pool, and not alone there.
    pub fn has_equal(&self, id: EndpointId) -> bool {
        let pool = self.endpoint(id).map(|endpoint| &self.upstreams[&endpoint.upstream].endpoints);
        let is_default = |id: &EndpointId| !self.endpoints[id].fallback;
        pool.is_some_and(|pool| {
            is_default(&id) && pool.iter().any(|other| *other != id && is_default(other))
        })
    }

    /// Changes an endpoint's circuit, unless that would trip more of its pool than may be open.
    pub fn change_circuit(&mut self, id: EndpointId, change: impl FnOnce(&mut Circuit)) {
        let Some(endpoint) = self.endpoints.get_mut(&id).map(Arc::make_mut) else { return };
        let upstream = &self.upstreams[&endpoint.upstream];
        let limit = upstream.max_open.filter(|_| !endpoint.fallback);
        let before = (limit.is_some() && endpoint.circuit.opened_at().is_none())
            .then(|| endpoint.circuit.clone());
        change(&mut endpoint.circuit);
        let Some(before) = before.filter(|_| endpoint.circuit.opened_at().is_some()) else {
            return;
        };
        let pool = upstream.endpoints.iter().map(|id| &self.endpoints[id]);
        let open =
            pool.filter(|member| !member.fallback && member.circuit.opened_at().is_some()).count();
        if let Some(endpoint) = self.endpoints.get_mut(&id).filter(|_| Some(open) > limit) {
            Arc::make_mut(endpoint).circuit = before;
        }
    }

    /// Returns the addresses that it had before.
    pub fn set_addresses(&mut self, id: EndpointId, addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
        let endpoint = self.endpoints.get_mut(&id).map(Arc::make_mut);
        endpoint.map_or(Vec::new(), |found| std::mem::replace(&mut found.addresses, addresses))
    }
}
