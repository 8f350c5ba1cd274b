//! Every upstream, endpoint and host name of one config. It never changes: a reload builds the next
//! catalog from the last, and carries over the ids, counters, answers and pooled connections.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use arc_swap::ArcSwap;
use breaker_core::{
    EndpointId, EndpointSpec, Layout, Plan, Range, Rotation, Tables, UpstreamId, UpstreamSpec,
};

use super::{
    counters::Stops,
    credentials,
    endpoint::Endpoint,
    upstream::{Route, Upstream},
};
use crate::{
    config::{self, Config},
    net::{Connector, Dialer, Name},
};

pub struct Catalog {
    pub config: Arc<Config>,
    /// Sorted by name.
    pub listed: Vec<Listed>,
    /// What is counted for the addresses that no endpoint resolves to.
    pub discovered: Arc<Stops>,
    pub dialer: Dialer,
    /// Each host name, with the endpoints that have it.
    names: HashMap<String, (Arc<Name>, Vec<EndpointId>)>,
    /// Each id's place in `listed`.
    upstreams: HashMap<UpstreamId, usize>,
    endpoints: HashMap<EndpointId, (usize, Arc<Endpoint>)>,
    last_id: u32,
}

/// One upstream under this config.
#[derive(Clone)]
pub struct Listed {
    pub upstream: Arc<Upstream>,
    pub config: Arc<config::Upstream>,
    pub endpoints: Vec<Arc<Endpoint>>,
}

impl Catalog {
    pub fn first(config: Config, dialer: Dialer) -> Self {
        Self::empty(config, dialer).fill(None)
    }

    /// An endpoint keeps its id for as long as its upstream's name and its URL stay the same.
    pub fn next(&self, mut config: Config) -> Self {
        // Most upstreams are as they were, and all that was made for those is shared.
        for new in &mut config.upstreams {
            if let Some(old) = self.named(&new.name).filter(|old| old.config == *new) {
                *new = old.config.clone();
            }
        }
        let (discovered, last_id) = (self.discovered.clone(), self.last_id);
        Self { discovered, last_id, ..Self::empty(config, self.dialer.clone()) }.fill(Some(self))
    }

    fn empty(config: Config, dialer: Dialer) -> Self {
        let (listed, discovered, names, upstreams, endpoints, last_id) = Default::default();
        let config = Arc::new(config);
        Self { config, listed, discovered, dialer, names, upstreams, endpoints, last_id }
    }

    fn fill(mut self, before: Option<&Self>) -> Self {
        let config = self.config.clone();
        for pattern in
            config.kernel.never_refuse.names.iter().filter(|it| !it.name.starts_with('*'))
        {
            self.add_name(&pattern.name, before);
        }
        self.endpoints.reserve(config.endpoints().count());
        for upstream in &config.upstreams {
            let old = before.and_then(|before| before.named(&upstream.name));
            let listed = match old {
                Some(old) if Arc::ptr_eq(&old.config, upstream) => old.clone(),
                _ => self.make_upstream(upstream, old, before),
            };
            self.add_upstream(listed, before);
        }
        self
    }

    fn add_name(&mut self, host: &str, before: Option<&Self>) -> &mut (Arc<Name>, Vec<EndpointId>) {
        let known = before.and_then(|before| before.names.get(host)).map(|(name, _)| name.clone());
        self.names.entry(host.into()).or_insert_with(|| (known.unwrap_or_default(), Vec::new()))
    }

    fn named(&self, name: &str) -> Option<&Listed> {
        self.listed.get(self.listed.binary_search_by_key(&name, |it| &it.config.name).ok()?)
    }

    fn add_upstream(&mut self, listed: Listed, before: Option<&Self>) {
        let place = self.listed.len();
        for (config, endpoint) in listed.config.endpoints.iter().zip(&listed.endpoints) {
            if let Some(host) = config.dialled_name() {
                self.add_name(host, before).1.push(endpoint.id);
            }
            self.endpoints.insert(endpoint.id, (place, endpoint.clone()));
        }
        self.upstreams.insert(listed.upstream.id, place);
        self.listed.push(listed);
    }

    /// `old` is the upstream of the same name in the catalog `before`.
    fn make_upstream(
        &mut self,
        config: &Arc<config::Upstream>,
        old: Option<&Listed>,
        before: Option<&Self>,
    ) -> Listed {
        let upstream = old.map(|old| old.upstream.clone()).unwrap_or_else(|| {
            Arc::new(Upstream {
                id: UpstreamId(self.next_id()),
                route: ArcSwap::new(Route::new(config, Rotation::default())),
                affinity: Default::default(),
                abandoned: Default::default(),
                port: None.into(),
                counters: Arc::default(),
            })
        });
        let by_label: HashMap<_, _> = old
            .iter()
            .flat_map(|old| &old.endpoints)
            .map(|endpoint| (&endpoint.connector.location.label, endpoint))
            .collect();
        let same_transport = old.is_some_and(|old| Connector::is_alike(config, &old.config));
        let mut connect_to = Connector::factory(config, self.dialer.clone());
        let mut endpoints = Vec::with_capacity(config.endpoints.len());
        for listed @ config::Endpoint { location, fallback, policy, .. } in &config.endpoints {
            let old = by_label.get(&location.label);
            let id = old.map_or_else(|| EndpointId(self.next_id()), |old| old.id);
            let name = listed.dialled_name().map(|host| self.add_name(host, before).0.clone());
            // The same connector means the same pooled connections.
            let connector = old
                .map(|old| old.connector.clone())
                .filter(|connector| same_transport && connector.location == *location);
            let endpoint = Arc::new(Endpoint {
                id,
                upstream_id: upstream.id,
                target: format!("{}:{}", config.name, location.label),
                fallback: *fallback,
                gets_credentials: !fallback
                    || config.credentials_to_fallback
                    || credentials::is_in_default_pool(location, config),
                policy: policy.clone(),
                connector: connector.unwrap_or_else(|| Arc::new(connect_to(listed, name))),
                upstream: upstream.counters.clone(),
                state: old.map(|old| old.state.clone()).unwrap_or_default(),
            });
            endpoints.push(endpoint);
        }
        Listed { upstream, config: config.clone(), endpoints }
    }

    fn next_id(&mut self) -> u32 {
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }

    /// What the model is to guard, with the addresses that the names have now.
    pub fn layout(&self, per_pod: bool, gateway: bool) -> Layout {
        let Config { defaults, kernel, kubernetes, .. } = &*self.config;
        let upstream_spec = |Listed { upstream, config, endpoints }: &Listed| {
            let endpoints = endpoints.iter().map(|endpoint| EndpointSpec {
                id: endpoint.id,
                fallback: endpoint.fallback,
                probed: config.probe.is_some(),
                policy: endpoint.policy.clone(),
                addresses: endpoint.connector.addresses(),
            });
            let pool = config.endpoints.iter().filter(|it| !it.fallback).count() as f64;
            let max_open = config
                .max_open_percent
                .map(|percent| ((pool * percent / 100.0) as usize).max(usize::from(percent > 0.0)));
            let min_pool_size = config.min_pool_size;
            UpstreamSpec {
                id: upstream.id,
                min_pool_size,
                max_open,
                steer: config.steer,
                endpoints: endpoints.collect(),
            }
        };
        let mut never_refuse = kernel.never_refuse.clone();
        for pattern in &kernel.never_refuse.names {
            let range = |ip: IpAddr| Range { network: ip.into(), port: pattern.port };
            let ips = self.names.get(&pattern.name).into_iter().flat_map(|(name, _)| name.ips());
            never_refuse.ranges.extend(ips.map(range));
        }
        Layout {
            upstreams: self.listed.iter().map(upstream_spec).collect(),
            defaults: defaults.clone(),
            discover: kernel.discover,
            never_refuse,
            quorum: per_pod.then_some(kubernetes.quorum),
            gateway,
            steer_within_names: kernel.steer_within_names,
            max_waits: kernel.max_waits.clone(),
            keeps_outages: self.config.is_for_job,
        }
    }

    /// Hands the proxy its share of a plan, and counts the failed handshakes under their upstreams.
    pub fn apply(&self, plan: &mut Plan, tables: &Tables) {
        for (id, published) in plan.endpoints.drain(..) {
            if let Some(endpoint) = self.endpoint(id) {
                endpoint.state.publish(published);
            }
        }
        for (id, rotation) in plan.rotations.drain(..) {
            if let Some(Listed { upstream, config, .. }) = self.upstream(id) {
                upstream
                    .route
                    .store(Route::new(config, rotation.map(|id| self.endpoint(id).cloned())));
            }
        }
        for (at, fault) in &plan.failed_handshakes {
            self.stops_of(self.owner(tables.endpoints_at(*at)))
                .failed_handshakes
                .count_fault(fault);
        }
    }

    pub fn upstream(&self, id: UpstreamId) -> Option<&Listed> {
        self.upstreams.get(&id).map(|&place| &self.listed[place])
    }

    pub fn endpoint(&self, id: EndpointId) -> Option<&Arc<Endpoint>> {
        self.endpoints.get(&id).map(|(_, endpoint)| endpoint)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = (&Listed, &Arc<Endpoint>)> + Clone {
        self.listed.iter().flat_map(|listed| listed.endpoints.iter().map(move |it| (listed, it)))
    }

    pub fn names(&self) -> impl Iterator<Item = (&String, &Arc<Name>)> {
        self.names.iter().map(|(host, (name, _))| (host, name))
    }

    pub fn endpoints_named(&self, host: &str) -> impl Iterator<Item = &Arc<Endpoint>> {
        let ids = self.names.get(host).into_iter().flat_map(|(_, ids)| ids);
        ids.filter_map(|&id| self.endpoint(id))
    }

    /// Of the endpoints that share an address, the one whose upstream is first by name. The address
    /// is counted under it.
    pub fn owner(&self, ids: impl Iterator<Item = EndpointId>) -> Option<&Arc<Endpoint>> {
        let first = ids.filter_map(|id| self.endpoints.get(&id)).min_by_key(|(place, _)| place);
        first.map(|(_, endpoint)| endpoint)
    }

    pub fn stops_of<'a>(&'a self, owner: Option<&'a Arc<Endpoint>>) -> &'a Stops {
        owner.map_or(&self.discovered, |endpoint| &endpoint.upstream.stops)
    }
}
