//! Adds up what the kernel refused, steered and freed. The hooks count by address, and addresses
//! come and go, so their counts are moved into the totals of the upstream that has the address at
//! the time.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use breaker_common::Counters;
use breaker_core::{Scope, Tables, Time};

use crate::{
    bpf::Maps,
    clock,
    routes::{Catalog, Endpoint},
    snapshot::Tally,
};

/// As many as a job's report has outages.
const MAX_EARLIER: usize = 1_024;

pub struct Refusals {
    /// Only addresses that have tripped, so a scrape costs the healthy ones no system call.
    addresses: HashMap<SocketAddr, Collected>,
    /// An address that is not in there has not been refused since then.
    pub complete_since: Time,
    /// Under `exec`, what was done at the addresses that have left the kernel's maps.
    pub earlier: HashMap<SocketAddr, Tally>,
}

pub struct Collected {
    /// `None` for a discovered address.
    owner: Option<Arc<Endpoint>>,
    so_far: Counters,
    /// Connections that the agent cut itself.
    pub freed_by_agent: u64,
    /// Connects that would have been refused, and that the model found to have succeeded.
    wrongly: u64,
}

impl Refusals {
    pub fn new(now: Time) -> Self {
        Self { addresses: HashMap::new(), complete_since: now, earlier: HashMap::new() }
    }

    pub fn open(
        &mut self,
        at: SocketAddr,
        owner: impl FnOnce() -> Option<Arc<Endpoint>>,
    ) -> &mut Collected {
        let first = || Collected {
            owner: owner(),
            so_far: Counters::default(),
            freed_by_agent: 0,
            wrongly: 0,
        };
        self.addresses.entry(at).or_insert_with(first)
    }

    /// Counts a connect that enforcing would have refused, and that then succeeded.
    pub fn on_refused_wrongly(&mut self, at: SocketAddr, catalog: &Catalog) {
        if let Some(collected) = self.addresses.get_mut(&at) {
            collected.wrongly += 1;
            catalog.stops_of(collected.owner.as_ref()).connect.wrongly.fetch_add(1, Relaxed);
        }
    }

    /// Call it before the address leaves the kernel's maps.
    pub fn close(&mut self, at: SocketAddr, maps: &Maps, catalog: &Catalog) {
        if let Some(mut collected) = self.addresses.remove(&at) {
            collected.update(at, maps, catalog);
            if catalog.config.is_for_job && self.earlier.len() < MAX_EARLIER {
                let earlier = self.earlier.entry(at).or_default();
                *earlier = *earlier + collected.tally();
            }
            if collected.refused() > 0 {
                self.complete_since = clock::now();
            }
        }
    }

    pub fn collect(&mut self, maps: &Maps, catalog: &Catalog) {
        self.addresses.iter_mut().for_each(|(&at, collected)| collected.update(at, maps, catalog));
    }

    /// What was refused so far stays with an address's old owner, and the rest goes to its new one.
    pub fn reassign(&mut self, maps: &Maps, catalog: &Catalog, tables: &Tables) {
        for (&at, collected) in &mut self.addresses {
            let owner = catalog.owner(tables.endpoints_at(at));
            if owner.map(|it| it.id) != collected.owner.as_ref().map(|it| it.id) {
                collected.update(at, maps, catalog);
            }
            collected.owner = owner.cloned();
        }
    }

    pub fn by_address(&self) -> impl Iterator<Item = (SocketAddr, Tally)> {
        self.addresses.iter().map(|(&at, it)| (at, it.tally()))
    }
}

impl Collected {
    fn tally(&self) -> Tally {
        let Counters { would_refuse, xdp_would_reset, steered, freed, .. } = self.so_far;
        let would_refuse = would_refuse + xdp_would_reset;
        Tally { refused: self.refused(), would_refuse, wrongly: self.wrongly, steered, freed }
    }

    fn refused(&self) -> u64 {
        self.so_far.refused + self.so_far.xdp_reset
    }

    fn update(&mut self, at: SocketAddr, maps: &Maps, catalog: &Catalog) {
        let (refused_before, mut now) = (self.refused(), maps.counters(at, Scope::Shared));
        now.freed += self.freed_by_agent;
        let before = std::mem::replace(&mut self.so_far, now);
        let add = |total: &AtomicU64, now: u64, before: u64| {
            total.fetch_add(now.saturating_sub(before), Relaxed)
        };
        let stops = catalog.stops_of(self.owner.as_ref());
        add(&stops.connect.stopped, now.refused, before.refused);
        add(&stops.connect.would_stop, now.would_refuse, before.would_refuse);
        add(&stops.xdp.stopped, now.xdp_reset, before.xdp_reset);
        add(&stops.xdp.would_stop, now.xdp_would_reset, before.xdp_would_reset);
        add(&stops.steered, now.steered, before.steered);
        add(&stops.freed, now.freed, before.freed);
        if let Some(endpoint) = &self.owner {
            add(&endpoint.state.refused, self.refused(), refused_before);
        }
    }
}
