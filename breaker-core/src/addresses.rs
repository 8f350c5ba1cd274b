//! The table of addresses. It decides which ones have circuits, and keeps their number bounded.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use crate::{
    EndpointId, Policy, Scope, Time, address::Address, evidence::Evidence, timers::Timers,
};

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
    /// Those that this host has no route to.
    unroutable: BTreeSet<SocketAddr>,
    separate_circuits: usize,
    /// The discovered addresses, by whether they have tripped and then by their last report.
    evictable: Timers<SocketAddr, (bool, Time)>,
}

impl Addresses {
    pub fn get(&self, at: SocketAddr) -> Option<&Address> {
        self.all.get(&at).map(Arc::as_ref)
    }

    pub fn get_mut(&mut self, at: SocketAddr) -> Option<&mut Address> {
        self.all.get_mut(&at).map(Arc::make_mut)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SocketAddr, &Address)> {
        self.all.iter().map(|(&at, address)| (at, &**address))
    }

    pub fn at_ip(&self, ip: IpAddr) -> impl Iterator<Item = SocketAddr> {
        self.all.range(SocketAddr::new(ip, 0)..=SocketAddr::new(ip, u16::MAX)).map(|(&at, _)| at)
    }

    pub fn unroutable(&self) -> &BTreeSet<SocketAddr> {
        &self.unroutable
    }

    pub fn set_routable(&mut self, at: SocketAddr, routable: bool) {
        if routable || !self.all.contains_key(&at) {
            self.unroutable.remove(&at);
        } else {
            self.unroutable.insert(at);
        }
    }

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

    pub fn remove(&mut self, at: SocketAddr) {
        if let Some(address) = self.all.remove(&at) {
            self.separate_circuits -= address.separate_count();
            self.unroutable.remove(&at);
            self.evictable.set(at, None);
        }
    }

    /// Gives a pod or namespace a circuit for the address, if there is room.
    pub fn add_scope(&mut self, at: SocketAddr, scope: Scope, seed: u64, now: Time) {
        if self.separate_circuits < MAX_SEPARATE {
            self.change_scopes(at, |address| address.add_scope(scope, seed, now));
        }
    }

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
        let next = namespaces.map(|(_, evidence)| expiry(evidence)).min();
        if !address.endpoints().is_empty() || address.circuit().forced().is_some() {
            self.evictable.set(at, None);
            return next;
        }
        let all = || address.scopes().map(|(_, evidence)| evidence);
        let end = all().map(expiry).max().filter(|&end| discoverable && now < end);
        let tripped = all().any(|evidence| evidence.circuit().opened_at().is_some());
        self.evictable.set(at, all().map(Evidence::active).max().map(|active| (tripped, active)));
        if end.is_none() {
            self.remove(at);
        }
        end.map(|end| end.min(next.unwrap_or(Time::NEVER)))
    }
}

fn expiry(evidence: &Evidence) -> Time {
    let circuit = evidence.circuit();
    evidence.active().max(circuit.since()).max(circuit.open_until().unwrap_or_default()) + IDLE
}
