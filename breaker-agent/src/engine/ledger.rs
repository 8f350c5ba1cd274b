//! Adds up what was stopped. The hooks count by address, and addresses come and go, so their counts
//! are moved into totals that last.

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use breaker_common::Counters;
use breaker_core::Time;

use super::registry::Live;
use crate::kernel::Maps;

/// With one every five seconds, a quarter of an hour.
const SAMPLES: usize = 180;

/// What one upstream's circuits stopped, by layer.
#[derive(Debug, Default)]
pub struct Stops {
    pub proxy: Layer,
    pub connect: Layer,
    pub xdp: Layer,
}

#[derive(Debug, Default)]
pub struct Layer {
    pub stopped: AtomicU64,
    /// Let by only because enforcement is off.
    pub would_stop: AtomicU64,
    /// Of those, the ones that then succeeded.
    pub wrongly: AtomicU64,
}

impl Stops {
    pub fn layers(&self) -> [(&'static str, &Layer); 3] {
        [("proxy", &self.proxy), ("connect", &self.connect), ("xdp", &self.xdp)]
    }
}

/// Whom an address is counted under.
pub struct Owner {
    pub stops: Arc<Stops>,
    pub endpoint: Option<Arc<Live>>,
}

struct Account {
    owner: Owner,
    collected: Counters,
}

pub struct Ledger {
    /// Only addresses that have tripped, so a scrape costs the healthy ones no system call.
    accounts: HashMap<SocketAddr, Account>,
    /// An address without an account has not been refused since then.
    pub complete_since: Time,
    /// Running totals of all that was stopped, and would have been.
    pub samples: VecDeque<(Time, u64, u64)>,
}

impl Ledger {
    pub fn new(now: Time) -> Self {
        Self { accounts: HashMap::new(), complete_since: now, samples: VecDeque::new() }
    }

    pub fn watch(&mut self, address: SocketAddr, owner: Owner) {
        let collected =
            self.accounts.get(&address).map(|account| account.collected).unwrap_or_default();
        self.accounts.insert(address, Account { owner, collected });
    }

    /// Call it before the address leaves the kernel's maps.
    pub fn close(&mut self, address: SocketAddr, maps: &Maps, now: Time) {
        if let Some(mut account) = self.accounts.remove(&address) {
            account.collect(maps.counters(address, None));
            if account.refused() > 0 {
                self.complete_since = now;
            }
        }
    }

    pub fn collect(&mut self, maps: Option<&Maps>) {
        let Some(maps) = maps else { return };
        for (&address, account) in &mut self.accounts {
            account.collect(maps.counters(address, None));
        }
    }

    /// How often the address was refused, and would have been.
    pub fn counts(&self, address: SocketAddr) -> (u64, u64) {
        self.accounts.get(&address).map_or((0, 0), |account| {
            (account.refused(), account.collected.would_refuse + account.collected.xdp_would_reset)
        })
    }

    pub fn sample<'a>(&mut self, all: impl Iterator<Item = &'a Stops>, now: Time) {
        let (mut stopped, mut would_stop) = (0, 0);
        for (_, layer) in all.flat_map(Stops::layers) {
            stopped += layer.stopped.load(Relaxed);
            would_stop += layer.would_stop.load(Relaxed);
        }
        if self.samples.len() == SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back((now, stopped, would_stop));
    }
}

impl Account {
    fn refused(&self) -> u64 {
        self.collected.refused + self.collected.xdp_reset
    }

    fn collect(&mut self, now: Counters) {
        let (before, refused_before) = (self.collected, self.refused());
        self.collected = now;
        let add = |total: &AtomicU64, now: u64, before: u64| {
            total.fetch_add(now.saturating_sub(before), Relaxed)
        };
        let Stops { connect, xdp, .. } = &*self.owner.stops;
        add(&connect.stopped, now.refused, before.refused);
        add(&connect.would_stop, now.would_refuse, before.would_refuse);
        add(&connect.wrongly, now.would_refuse_wrongly, before.would_refuse_wrongly);
        add(&xdp.stopped, now.xdp_reset, before.xdp_reset);
        add(&xdp.would_stop, now.xdp_would_reset, before.xdp_would_reset);
        if let Some(endpoint) = &self.owner.endpoint {
            add(&endpoint.refused, self.refused(), refused_before);
        }
    }
}
