//! Shows the model what the proxy and the hooks only count, so that it can read that when it matters.

use std::{net::SocketAddr, sync::atomic::Ordering::Relaxed};

use breaker_core::{CallTotals, Counts, EndpointId, Scope, Successes, Target, Time};

use super::kernel::Kernel;
use crate::{bpf::Maps, routes::Catalog};

/// Where the running totals are.
#[derive(Clone, Copy)]
pub struct Totals<'a> {
    pub catalog: &'a Catalog,
    /// `None` if the proxy runs alone.
    pub maps: Option<&'a Maps>,
}

impl<'a> Totals<'a> {
    /// Those of the proxy, and of the hooks if there are any.
    pub fn new(catalog: &'a Catalog, kernel: &'a Option<Kernel>) -> Self {
        Self { catalog, maps: kernel.as_ref().map(|kernel| &kernel.maps) }
    }

    /// The calls to an endpoint's upstream through the proxy, or to an address directly.
    pub fn calls(&self, target: Target) -> CallTotals {
        match target {
            Target::Endpoint(id) => {
                let proxy = self.catalog.endpoint(id).map(|it| &it.upstream.stops.proxy);
                let stopped = proxy.map_or(0, |proxy| proxy.stopped.load(Relaxed));
                CallTotals { calls: self.requests(id), stopped, forwarded: 0 }
            }
            Target::Address(at) => {
                let it = self.maps.map(|maps| maps.counters(at, Scope::Shared)).unwrap_or_default();
                let (stopped, forwarded) = (it.refused + it.xdp_reset, it.xdp_would_reset);
                CallTotals { calls: it.successes + stopped + forwarded, stopped, forwarded }
            }
        }
    }
}

impl Counts for Totals<'_> {
    fn request_successes(&self, id: EndpointId) -> u64 {
        self.catalog.endpoint(id).map_or(0, |endpoint| endpoint.state.successes())
    }

    fn requests(&self, id: EndpointId) -> u64 {
        let counters = self.catalog.endpoint(id).map(|endpoint| &endpoint.upstream);
        counters.map_or(0, |counters| {
            counters.turn.load(Relaxed) as u64 + counters.stops.proxy.stopped.load(Relaxed)
        })
    }

    fn handshake_successes(&self, address: SocketAddr, scope: Scope) -> Successes {
        self.maps.map(|maps| maps.successes(address, scope)).unwrap_or_default()
    }

    fn turned_away(&self, address: SocketAddr, scope: Scope) -> u64 {
        let counters = self.maps.map(|maps| maps.counters(address, scope)).unwrap_or_default();
        counters.refused + counters.xdp_reset + counters.steered + counters.freed
    }

    fn last_answer(&self, address: SocketAddr) -> Time {
        Time(self.maps.map_or(0, |maps| maps.counters(address, Scope::Shared).last_answer))
    }

    /// Where no connection was seen to begin, the port has to tell.
    fn speaks_tls(&self, address: SocketAddr) -> bool {
        self.maps.and_then(|maps| maps.speaks_tls(address)).unwrap_or(address.port() == 443)
    }
}
