//! One upstream, and the route that its requests take now.

use std::{
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::Ordering::{Acquire, Relaxed},
    },
};

use arc_swap::{ArcSwap, ArcSwapOption};
use breaker_core::{EndpointId, Rotation, UpstreamId};
use bytes::Bytes;

use super::{counters::UpstreamCounters, endpoint::Endpoint, recent_paths::RecentPaths};
use crate::config;

/// It lasts for as long as its name stays in the config.
pub struct Upstream {
    pub id: UpstreamId,
    pub route: ArcSwap<Route>,
    pub counters: Arc<UpstreamCounters>,
    /// The endpoint and address that gave each `Location`, so that the follow-up goes to the same
    /// one. A registry's upload session, for one, exists only on the server that began it. Writing
    /// the endpoint into the URL would need no memory, but clients keep such URLs in lockfiles.
    pub affinity: RecentPaths<(EndpointId, SocketAddr)>,
    /// The endpoints that left a request unanswered until its client gave up.
    pub abandoned: RecentPaths<Vec<EndpointId>>,
    /// Its proxy port, once that is open.
    pub port: ArcSwapOption<SocketAddr>,
}

pub struct Route {
    pub config: Arc<config::Upstream>,
    pub rotation: Rotation<Arc<Endpoint>>,
    /// The text of its 503, written when it is first needed.
    pub rejection: OnceLock<Bytes>,
}

impl Route {
    pub fn new(config: &Arc<config::Upstream>, rotation: Rotation<Arc<Endpoint>>) -> Arc<Self> {
        Arc::new(Self { config: config.clone(), rotation, rejection: OnceLock::new() })
    }
}

impl Upstream {
    pub fn port(&self) -> Option<SocketAddr> {
        self.port.load().as_deref().copied()
    }

    /// Whether an outcome has been reported that the route does not reflect yet.
    pub fn has_unapplied(&self) -> bool {
        self.counters.unapplied.load(Acquire) > 0
    }

    /// `None` if `most` requests are in flight already.
    pub fn enter(&self, most: usize) -> Option<InFlight> {
        let one_more = |count| (count < most).then_some(count + 1);
        self.counters.in_flight.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        Some(InFlight(self.counters.clone()))
    }
}

/// One of an upstream's `max_in_flight`.
pub struct InFlight(Arc<UpstreamCounters>);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Relaxed);
    }
}
