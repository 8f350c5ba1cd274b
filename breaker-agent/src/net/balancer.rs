//! Spreads requests over the addresses of one name, and steers them away from those that fail.
//!
//! This is not a circuit. It stops no request, since with every address set aside they are all used
//! again, so it needs no trial and may act on less evidence. The endpoint's circuit hears of a
//! failure only when no other address is left that is believed to work.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};
use breaker_core::{Policy, Time};

use super::name::Name;
use crate::clock;

/// The wait of an address that keeps failing doubles up to this, or to `max_reset_timeout`.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub struct Balancer {
    name: Arc<Name>,
    port: u16,
    /// The version of the name's answer, and a record for each of its addresses.
    backends: ArcSwap<(u32, Vec<Arc<Backend>>)>,
    turn: AtomicUsize,
}

struct Backend {
    address: SocketAddr,
    /// Its failures in a row.
    failures: AtomicU32,
    /// How often in a row it has been set aside, and until when. That is 0 while it is in use.
    times_aside: AtomicU32,
    aside_until: AtomicU64,
}

impl Backend {
    fn is_aside(&self) -> bool {
        self.aside_until.load(Relaxed) != 0
    }

    fn wait(&self, policy: &Policy) -> Duration {
        let doubled =
            policy.reset_timeout.saturating_mul(1 << self.times_aside.load(Relaxed).min(16));
        doubled.min(policy.max_reset_timeout.max(LONGEST_WAIT))
    }

    /// Once its wait is over, one request gets to try it, and the next wait begins.
    fn claim_retry(&self, policy: &Policy, now: Time) -> bool {
        let next = |until| (until != 0 && until <= now.0).then(|| (now + self.wait(policy)).0);
        let claimed = self.aside_until.fetch_update(Relaxed, Relaxed, next).is_ok();
        self.times_aside.fetch_add(claimed.into(), Relaxed);
        claimed
    }

    fn set_aside(&self, policy: &Policy) {
        if !self.is_aside() {
            self.aside_until.store((clock::now() + self.wait(policy)).0, Relaxed);
            self.times_aside.store(1, Relaxed);
        }
    }
}

impl Balancer {
    pub fn new(name: Arc<Name>, port: u16) -> Self {
        Self { name, port, backends: ArcSwap::default(), turn: AtomicUsize::new(0) }
    }

    /// An address that stays in the name's answer keeps its record.
    fn current(&self) -> Guard<Arc<(u32, Vec<Arc<Backend>>)>> {
        let (known, version) = (self.backends.load(), self.name.version());
        if known.0 == version {
            return known;
        }
        let record = |ip| {
            let address = SocketAddr::new(ip, self.port);
            known.1.iter().find(|it| it.address == address).cloned().unwrap_or_else(|| {
                let (failures, times_aside, aside_until) = Default::default();
                Arc::new(Backend { address, failures, times_aside, aside_until })
            })
        };
        self.backends.store(Arc::new((version, self.name.ips().into_iter().map(record).collect())));
        self.backends.load()
    }

    pub fn has(&self, address: SocketAddr) -> bool {
        self.current().1.iter().any(|it| it.address == address)
    }

    pub fn is_aside(&self, address: SocketAddr) -> bool {
        self.current().1.iter().any(|it| it.address == address && it.is_aside())
    }

    /// The address whose turn it is, or `None` if the name has only one. `avoided` ones are taken
    /// only if nothing else is left. A request that is `retried` takes no risk.
    pub fn pick(
        &self,
        policy: &Policy,
        avoided: impl Fn(SocketAddr) -> bool,
        retried: bool,
    ) -> Option<SocketAddr> {
        let current = self.current();
        let all = Some(&current.1).filter(|all| all.len() > 1)?;
        let allowed = || all.iter().filter(|it| !avoided(it.address));
        let mut aside = allowed().filter(|it| !retried && it.is_aside());
        if let Some(due) = aside.find(|it| it.claim_retry(policy, clock::now())) {
            return Some(due.address);
        }
        // A retry must not use up a turn, or every first attempt would go to the address that fails.
        let turn = self.turn.fetch_add(usize::from(!retried), Relaxed);
        let usable =
            || allowed().filter(|it| !(it.is_aside() || retried && it.failures.load(Relaxed) > 0));
        let chosen = usable().nth(turn % usable().count().max(1));
        Some(chosen.unwrap_or(&all[turn % all.len()]).address)
    }

    /// Another address answered first, though this one was dialled earlier.
    pub fn on_outrun(&self, address: SocketAddr, policy: &Policy) {
        self.current()
            .1
            .iter()
            .filter(|it| it.address == address)
            .for_each(|it| it.set_aside(policy));
    }

    pub fn on_served(&self, address: SocketAddr) {
        let current = self.current();
        // Most requests only read, so that the workers do not fight over the cache line.
        let troubled = current.1.iter().filter(|it| it.is_aside() || it.failures.load(Relaxed) > 0);
        for backend in troubled.filter(|it| it.address == address) {
            backend.failures.store(0, Relaxed);
            backend.times_aside.store(0, Relaxed);
            backend.aside_until.store(0, Relaxed);
        }
    }

    /// Says whether another address, besides the `avoided` ones, is believed to work.
    pub fn on_failed(
        &self,
        address: SocketAddr,
        policy: &Policy,
        avoided: impl Fn(SocketAddr) -> bool,
    ) -> bool {
        let current = self.current();
        if current.1.len() < 2 {
            return false;
        }
        for backend in current.1.iter().filter(|it| it.address == address) {
            if backend.failures.fetch_add(1, Relaxed).saturating_add(1) >= policy.failure_threshold
            {
                backend.set_aside(policy);
            }
        }
        current
            .1
            .iter()
            .any(|it| !it.is_aside() && it.failures.load(Relaxed) == 0 && !avoided(it.address))
    }
}
