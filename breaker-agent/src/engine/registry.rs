//! Upstreams and endpoints as the running agent knows them: their config, what the engine has
//! published for the proxy, and their counters. What is counted survives a reload.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use breaker_core::{EndpointId, EndpointSpec, Layout, Policy, Rotation, UpstreamId, UpstreamSpec};
use bytes::Bytes;
use prometheus::Histogram;
use tokio::sync::watch;

use super::{
    Attachment,
    ledger::{Owner, Stops},
    metrics::{self, Outcomes},
};
use crate::{
    config::{self, Config, Host},
    dns::Answer,
    transport::Connector,
};

pub struct Upstream {
    id: UpstreamId,
    pub routing: ArcSwap<Routing>,
    /// Requests so far, which is whose turn it is.
    pub turn: AtomicUsize,
    pub in_flight: AtomicUsize,
    pub shed: AtomicU64,
    pub retries: AtomicU64,
    pub stops: Arc<Stops>,
    pub latency: Histogram,
    pub(super) handshakes: Outcomes,
}

/// All that a request needs to choose its endpoint.
pub struct Routing {
    pub config: Arc<config::Upstream>,
    pub endpoints: Arc<[Arc<Endpoint>]>,
    pub rotation: Rotation,
    /// The text of its 503, written when it is first needed.
    pub rejection: OnceLock<Bytes>,
}

impl Routing {
    fn new(
        config: &Arc<config::Upstream>,
        endpoints: &Arc<[Arc<Endpoint>]>,
        rotation: Rotation,
    ) -> Self {
        Self {
            config: config.clone(),
            endpoints: endpoints.clone(),
            rotation,
            rejection: OnceLock::new(),
        }
    }
}

pub struct Endpoint {
    pub id: EndpointId,
    /// `name:url`
    pub target: String,
    pub policy: Arc<Policy>,
    pub connector: Arc<Connector>,
    pub live: Arc<Live>,
}

/// The part of an endpoint that changes.
#[derive(Default)]
pub struct Live {
    pub resolution: watch::Sender<Resolution>,
    /// Rises whenever `resolution` changes.
    pub resolutions: AtomicU32,
    generation: AtomicU32,
    /// Its addresses whose circuits are not Closed, and whether there are any.
    tripped: ArcSwap<Vec<SocketAddr>>,
    any_tripped: AtomicBool,
    pub(super) successes: AtomicU64,
    /// Requests still awaited for clients that have hung up.
    pub orphans: AtomicUsize,
    pub outcomes: Outcomes,
    pub(super) probes_passed: AtomicU64,
    pub(super) probes_failed: AtomicU64,
    /// By the state entered.
    pub(super) transitions: [AtomicU64; 3],
    /// Connections that the kernel refused and counted under it.
    pub(super) refused: AtomicU64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Resolution {
    #[default]
    Pending,
    Found(Arc<[SocketAddr]>),
    NoSuchName,
    /// The resolver is down, and has never answered.
    Unknown,
}

impl Live {
    pub(super) fn publish(&self, generation: u32, tripped: Vec<SocketAddr>) {
        self.generation.store(generation, Relaxed);
        self.any_tripped.store(!tripped.is_empty(), Relaxed);
        self.tripped.store(Arc::new(tripped));
    }

    pub fn is_tripped(&self, address: SocketAddr) -> bool {
        self.any_tripped.load(Relaxed) && self.tripped.load().contains(&address)
    }

    /// The circuit takes it in with the next failure. A late one is dropped.
    pub fn count_success(&self, generation: u32) {
        if self.generation.load(Relaxed) == generation {
            self.successes.fetch_add(1, Relaxed);
        }
    }
}

/// One upstream under the current config.
pub struct Listed {
    pub upstream: Arc<Upstream>,
    pub config: Arc<config::Upstream>,
    pub endpoints: Arc<[Arc<Endpoint>]>,
}

#[derive(Default)]
pub struct Registry {
    /// By name.
    listed: BTreeMap<String, Listed>,
    names: HashMap<UpstreamId, String>,
    endpoints: HashMap<EndpointId, (Arc<Endpoint>, Arc<Upstream>, usize)>,
    hosts: HashMap<String, Name>,
    pub discovered: Arc<Stops>,
    pub discovered_handshakes: Outcomes,
    last_id: u32,
}

#[derive(Default)]
struct Name {
    endpoints: Vec<Arc<Endpoint>>,
    /// The last good answer, which stands while the resolver is down.
    answer: Option<Answer>,
    resolver_down: bool,
}

impl Registry {
    /// An endpoint keeps its id for as long as its upstream's name and its URL stay the same.
    pub fn rebuild(&mut self, config: &Config, attachment: &Attachment) -> Layout {
        let mut old = std::mem::take(&mut self.listed);
        self.names.clear();
        self.endpoints.clear();
        self.hosts.values_mut().for_each(|name| name.endpoints.clear());
        let mut upstreams = Vec::new();
        for upstream in &config.upstreams {
            let listed = self.carry_over(old.remove(&upstream.name), upstream);
            let specs =
                listed.endpoints.iter().zip(&upstream.endpoints).map(|(endpoint, config)| {
                    EndpointSpec {
                        id: endpoint.id,
                        fallback: config.fallback,
                        probed: upstream.probe.is_some(),
                        policy: config.policy.clone(),
                    }
                });
            let id = listed.upstream.id;
            upstreams.push(UpstreamSpec {
                id,
                min_pool_size: upstream.min_pool_size,
                endpoints: specs.collect(),
            });
            for endpoint in listed.endpoints.iter() {
                self.endpoints.insert(
                    endpoint.id,
                    (endpoint.clone(), listed.upstream.clone(), self.names.len()),
                );
                if let Host::Name(host) = &endpoint.connector.location.host {
                    self.hosts.entry(host.clone()).or_default().endpoints.push(endpoint.clone());
                }
            }
            self.names.insert(id, upstream.name.clone());
            self.listed.insert(upstream.name.clone(), listed);
        }
        self.hosts.retain(|_, name| !name.endpoints.is_empty());
        Layout {
            upstreams,
            defaults: config.defaults.clone(),
            discover: config.kernel.discover,
            never_refuse: config.kernel.never_refuse.clone(),
            quorum: attachment.per_pod.then_some(config.kubernetes.quorum),
            gateway: !attachment.interfaces.is_empty(),
        }
    }

    fn carry_over(&mut self, old: Option<Listed>, config: &Arc<config::Upstream>) -> Listed {
        let before: HashMap<_, _> = old
            .iter()
            .flat_map(|old| old.endpoints.iter())
            .map(|endpoint| (&endpoint.connector.location.label, endpoint))
            .collect();
        let same_transport =
            old.as_ref().is_some_and(|old| Connector::is_alike(config, &old.config));
        let mut connectors = Connector::factory(config);
        let endpoints = config.endpoints.iter().map(|endpoint| {
            let location = &endpoint.location;
            let before = before.get(&location.label);
            // The same connector means the same pooled connections.
            let connector = before
                .map(|before| &before.connector)
                .filter(|before| same_transport && before.location == *location);
            Arc::new(Endpoint {
                id: before.map_or_else(|| EndpointId(self.next_id()), |before| before.id),
                target: format!("{}:{}", config.name, location.label),
                policy: endpoint.policy.clone(),
                connector: connector.cloned().unwrap_or_else(|| Arc::new(connectors(location))),
                live: before.map(|before| before.live.clone()).unwrap_or_default(),
            })
        });
        let endpoints: Arc<[_]> = endpoints.collect();
        let upstream = old.map(|old| old.upstream).unwrap_or_else(|| {
            let routing = Routing::new(config, &endpoints, Rotation::default());
            Arc::new(Upstream {
                id: UpstreamId(self.next_id()),
                routing: ArcSwap::from_pointee(routing),
                turn: AtomicUsize::new(0),
                in_flight: AtomicUsize::new(0),
                shed: AtomicU64::new(0),
                retries: AtomicU64::new(0),
                stops: Arc::default(),
                latency: metrics::latency_histogram(&config.name),
                handshakes: Outcomes::default(),
            })
        });
        Listed { upstream, config: config.clone(), endpoints }
    }

    fn next_id(&mut self) -> u32 {
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }

    pub fn publish(&self, id: UpstreamId, rotation: Rotation) {
        if let Some(Listed { upstream, config, endpoints }) =
            self.names.get(&id).and_then(|name| self.listed.get(name))
        {
            upstream.routing.store(Arc::new(Routing::new(config, endpoints, rotation)));
        }
    }

    /// The addresses of every endpoint that is an address itself, or whose name has been looked up.
    pub fn known_addresses(&self) -> Vec<(EndpointId, Vec<SocketAddr>)> {
        let known = self.listed.values().flat_map(|listed| listed.endpoints.iter()).filter_map(
            |endpoint| {
                let answer = match &endpoint.connector.location.host {
                    Host::Ip(ip) => &Answer::Found(vec![*ip]),
                    Host::Name(host) => self.hosts.get(host)?.answer.as_ref()?,
                };
                Some(resolve(endpoint, answer))
            },
        );
        known.collect()
    }

    /// The endpoints that it concerns, with their addresses now.
    pub fn on_answer(&mut self, host: &str, answer: Answer) -> Vec<(EndpointId, Vec<SocketAddr>)> {
        let Some(name) = self.hosts.get_mut(host) else { return Vec::new() };
        name.resolver_down = answer == Answer::ResolverDown;
        if name.resolver_down && name.answer.is_some() {
            return Vec::new();
        }
        let answer = name.answer.insert(answer);
        name.endpoints.iter().map(|endpoint| resolve(endpoint, answer)).collect()
    }

    pub fn dns_problem(&self, endpoint: &Endpoint) -> Option<&'static str> {
        let Host::Name(host) = &endpoint.connector.location.host else { return None };
        let name = self.hosts.get(host)?;
        match name.answer {
            None => Some("not looked up yet"),
            Some(Answer::NoSuchName) => Some("no such name"),
            Some(Answer::ResolverDown) => Some("the resolver does not answer"),
            Some(Answer::Found(_)) => {
                name.resolver_down.then_some("the resolver does not answer; using its last answer")
            }
        }
    }

    pub fn listed(&self) -> impl Iterator<Item = &Listed> {
        self.listed.values()
    }

    pub fn upstreams(&self) -> impl Iterator<Item = &Arc<Upstream>> {
        self.listed().map(|listed| &listed.upstream)
    }

    pub fn endpoint(&self, id: EndpointId) -> Option<&Arc<Endpoint>> {
        self.endpoints.get(&id).map(|(endpoint, ..)| endpoint)
    }

    /// Of the endpoints that share an address, the one whose upstream is first by name.
    pub fn first_of(
        &self,
        ids: impl Iterator<Item = EndpointId>,
    ) -> Option<(&Arc<Endpoint>, &Arc<Upstream>)> {
        let first = ids.filter_map(|id| self.endpoints.get(&id)).min_by_key(|(.., rank)| rank);
        first.map(|(endpoint, upstream, _)| (endpoint, upstream))
    }

    pub fn owner(&self, ids: impl Iterator<Item = EndpointId>) -> Owner {
        match self.first_of(ids) {
            Some((endpoint, upstream)) => {
                Owner { stops: upstream.stops.clone(), endpoint: Some(endpoint.live.clone()) }
            }
            None => Owner { stops: self.discovered.clone(), endpoint: None },
        }
    }
}

/// Publishes what `answer` means for `endpoint`.
fn resolve(endpoint: &Endpoint, answer: &Answer) -> (EndpointId, Vec<SocketAddr>) {
    let port = endpoint.connector.location.port;
    let (resolution, addresses) = match answer {
        Answer::Found(ips) => {
            let addresses: Vec<_> = ips.iter().map(|&ip| SocketAddr::new(ip, port)).collect();
            (Resolution::Found(addresses.as_slice().into()), addresses)
        }
        Answer::NoSuchName => (Resolution::NoSuchName, Vec::new()),
        Answer::ResolverDown => (Resolution::Unknown, Vec::new()),
    };
    if *endpoint.live.resolution.borrow() != resolution {
        endpoint.live.resolution.send_replace(resolution);
        endpoint.live.resolutions.fetch_add(1, Relaxed);
    }
    (endpoint.id, addresses)
}
