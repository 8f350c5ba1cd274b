//! The table of addresses. It decides which ones have circuits, and keeps their number bounded.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use super::{Address, Health};
use crate::{EndpointId, Policy, Scope, Time, timers::Timers};

/// Discovered addresses with a circuit. Past this, the longest idle is forgotten, Closed ones first.
pub const MAX_DISCOVERED: usize = 4_096;
/// Circuits of single pods and namespaces. Past this, their failures are not counted.
const MAX_SEPARATE: usize = 8_192;
/// A discovered address, or a namespace's circuit, is forgotten after this long without a report.
const IDLE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default)]
pub(crate) struct Addresses {
    /// Snapshots share each one until it changes.
    all: BTreeMap<SocketAddr, Arc<Address>>,
    separate_circuits: usize,
    /// The discovered addresses, by whether they have tripped and then by their last report.
    evictable: Timers<SocketAddr, (bool, Time)>,
}

impl Addresses {
    /// The record of an address, if it has one.
    pub fn get(&self, at: SocketAddr) -> Option<&Address> {
        self.all.get(&at).map(Arc::as_ref)
    }

    /// The same, to change. A snapshot keeps the old one.
    pub fn get_mut(&mut self, at: SocketAddr) -> Option<&mut Address> {
        self.all.get_mut(&at).map(Arc::make_mut)
    }

    /// Every record, in order of address.
    pub fn iter(&self) -> impl Iterator<Item = (SocketAddr, &Address)> {
        self.all.iter().map(|(&at, address)| (at, &**address))
    }

    /// The addresses that have a record, on any port of `ip`.
    pub fn at_ip(&self, ip: IpAddr) -> impl Iterator<Item = SocketAddr> {
        self.all.range(SocketAddr::new(ip, 0)..=SocketAddr::new(ip, u16::MAX)).map(|(&at, _)| at)
    }

    /// Notes that an endpoint resolves to the address. `make` gives its record if it has none.
    pub fn link(&mut self, at: SocketAddr, id: EndpointId, make: impl FnOnce() -> Address) {
        Arc::make_mut(self.all.entry(at).or_insert_with(|| make().into())).link(id);
    }

    /// Gives an unlisted address a circuit, if it has none. Returns the one that had to make room.
    pub fn discover(
        &mut self,
        at: SocketAddr,
        policy: &Arc<Policy>,
        seed: u64,
        now: Time,
    ) -> Option<SocketAddr> {
        if self.all.contains_key(&at) {
            return None;
        }
        let is_full = self.evictable.len() >= MAX_DISCOVERED;
        let evicted = is_full.then(|| self.evictable.pop_until((true, Time::NEVER))).flatten();
        evicted.inspect(|&evicted| self.remove(evicted));
        self.all.insert(at, Address::new(policy.clone(), seed, now).into());
        evicted
    }

    /// Forgets an address in every scope.
    pub fn remove(&mut self, at: SocketAddr) {
        if let Some(address) = self.all.remove(&at) {
            self.separate_circuits -= address.separate_count();
            self.evictable.set(at, None);
        }
    }

    /// Gives a pod or namespace a circuit for the address, if there is room.
    pub fn add_scope(&mut self, at: SocketAddr, scope: Scope, seed: u64, now: Time) {
        if self.separate_circuits < MAX_SEPARATE {
            self.change_scopes(at, |address| address.add_scope(scope, seed, now));
        }
    }

    /// Forgets what one pod or namespace has found out about the address.
    pub fn remove_scope(&mut self, at: SocketAddr, gone: Scope) {
        self.change_scopes(at, |address| address.retain_scopes(|scope, _| scope != gone));
    }

    fn change_scopes(&mut self, at: SocketAddr, change: impl FnOnce(&mut Address)) {
        if let Some(address) = self.all.get_mut(&at).map(Arc::make_mut) {
            self.separate_circuits -= address.separate_count();
            change(address);
            self.separate_circuits += address.separate_count();
        }
    }

    /// Forgets what has been idle too long, and says when to do so next. An unlisted address that
    /// is not `discoverable` goes at once, unless it is forced.
    pub fn expire(&mut self, at: SocketAddr, discoverable: bool, now: Time) -> Option<Time> {
        // Nobody tells us that a namespace is gone, as the API server does for a pod.
        let is_namespace = |scope: Scope| matches!(scope, Scope::Namespace(_));
        self.change_scopes(at, |address| {
            address.retain_scopes(|scope, own| !is_namespace(scope) || now < expiry(own));
        });
        let address = self.all.get(&at)?;
        let namespaces = address.scopes().filter(|&(scope, _)| is_namespace(scope));
        let next = namespaces.map(|(_, health)| expiry(health)).min();
        if !address.endpoints().is_empty() || address.circuit().forced().is_some() {
            self.evictable.set(at, None);
            return next;
        }
        let all = || address.scopes().map(|(_, health)| health);
        let end = all().map(expiry).max().filter(|&end| discoverable && now < end);
        let tripped = all().any(|health| health.circuit().opened_at().is_some());
        self.evictable.set(at, all().map(Health::active).max().map(|active| (tripped, active)));
        if end.is_none() {
            self.remove(at);
        }
        end.map(|end| end.min(next.unwrap_or(Time::NEVER)))
    }
}

fn expiry(health: &Health) -> Time {
    let circuit = health.circuit();
    health.active().max(circuit.since()).max(circuit.open_until().unwrap_or_default()) + IDLE
}
