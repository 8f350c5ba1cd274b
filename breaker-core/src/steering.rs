//! Where a connect goes when the address that it asks for is down.
//!
//! Steering begins at the first lost SYN, when the client might still have got through. So at that
//! point it goes only to an address that the agent has just reached. Once the client would be
//! refused anyway, any address that is not known to be down is the better offer.

use std::{collections::BTreeMap, net::SocketAddr};

use crate::{Fault, Scope, State, Tables, Time, address::Address};

/// Of one upstream, only so many addresses are considered.
const MAX_ALTERNATIVES: usize = 256;

/// The addresses that could serve the clients of `at`, best first. An IPv4 socket cannot reach an
/// IPv6 address, so they are of its family.
pub(crate) fn alternatives(tables: &Tables, at: SocketAddr, now: Time) -> Vec<SocketAddr> {
    let of_endpoint = |id| {
        let upstream = tables.services.upstream(tables.services.endpoint(id)?.upstream)?;
        let endpoints = match (upstream.steer, tables.settings.steer_within_names) {
            (true, _) => upstream.endpoints.clone(),
            (false, true) => vec![id],
            (false, false) => return None,
        };
        let all = endpoints.into_iter().flat_map(|id| tables.addresses_of(id));
        Some(all.take(MAX_ALTERNATIVES).copied().collect::<Vec<_>>())
    };
    // A connect does not say which endpoint it is for, so an alternative has to suit them all.
    let listed = tables.endpoints_at(at).map(|id| of_endpoint(id).unwrap_or_default());
    let mut all = match listed.reduce(|a, b| a.into_iter().filter(|it| b.contains(it)).collect()) {
        Some(listed) => listed,
        None if tables.settings.steer_within_names => {
            let equivalents = tables.names.equivalents(at.ip(), now).into_iter();
            equivalents.map(|ip| SocketAddr::new(ip, at.port())).collect()
        }
        None => Vec::new(),
    };
    all.retain(|&it| it != at && it.is_ipv4() == at.is_ipv4() && !tables.never_refuses(at));
    all
}

/// Why callers in `scope` should not go to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    /// A SYN was lost, and its client may yet get through.
    Doubtful,
    Down,
}

fn trouble(tables: &Tables, address: &Address, scope: Scope, now: Time) -> Option<Trouble> {
    let (_, evidence) = address.scopes().find(|&(own, _)| own == scope)?;
    let is_open = |&id| tables.endpoint_circuit(id).is_some_and(|it| it.state(now) == State::Open);
    let endpoints_are_open = scope == Scope::Shared
        && address.circuit().forced().is_none()
        && !address.endpoints().is_empty()
        && address.endpoints().iter().all(is_open);
    if evidence.circuit().open_until().is_some() || endpoints_are_open {
        return Some(Trouble::Down);
    }
    let (_, fault) = evidence.suspicion().lost()?;
    Some(if *fault == Fault::CONNECT_TIMEOUT { Trouble::Doubtful } else { Trouble::Down })
}

/// Where to send the callers in `scope`, if anywhere. `is_refused` is whether they would be.
pub(crate) fn target(
    tables: &Tables,
    at: SocketAddr,
    scope: Scope,
    is_refused: bool,
    now: Time,
) -> Option<SocketAddr> {
    let address = tables.addresses.get(at)?;
    let own_trouble = trouble(tables, address, scope, now)?;
    // Where `refuse` does not hold an open endpoint against its address, steering does not either.
    let (_, evidence) = address.scopes().find(|&(own, _)| own == scope)?;
    let is_own = evidence.circuit().open_until().is_some() || evidence.suspicion().lost().is_some();
    if !is_own && !is_refused {
        return None;
    }
    let rank = |&other: &SocketAddr| {
        let Some(other) = tables.addresses.get(other) else { return Some(true) };
        let has_trouble = |scope| trouble(tables, other, scope, now).is_some();
        (!has_trouble(Scope::Shared) && !has_trouble(scope)).then_some(other.is_unverified())
    };
    let ranked = alternatives(tables, at, now).into_iter().filter_map(|it| Some((rank(&it)?, it)));
    let (unverified, best) = ranked.min_by_key(|&(unverified, _)| unverified)?;
    (!unverified || own_trouble == Trouble::Down).then_some(best)
}

/// One address's rule depends on the state of its alternatives. This remembers which scopes of an
/// address were in trouble and whether it was unverified, to tell when they must be planned anew.
#[derive(Debug, Default)]
pub(crate) struct Steering(BTreeMap<SocketAddr, (Vec<Scope>, bool)>);

impl Steering {
    /// Those that are steered from, or may be steered to.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.0.keys().copied()
    }

    /// If the address needs another look, returns its alternatives and whether it has just fallen.
    pub fn compare(
        &mut self,
        tables: &Tables,
        at: SocketAddr,
        now: Time,
    ) -> Option<(Vec<SocketAddr>, bool)> {
        let before = self.0.get(&at).cloned().unwrap_or_default();
        let current = summary(tables, at, now);
        // An unverified address is looked at each time, in case nobody needs it any more.
        if current == before && !current.1 {
            return None;
        }
        let others = alternatives(tables, at, now);
        let has_fallen = current.0.len() > before.0.len();
        self.note(at, if others.is_empty() { Default::default() } else { current });
        Some((others, has_fallen))
    }

    /// When an address falls, its alternatives have to be reached before its clients go there.
    pub fn verify(
        &mut self,
        tables: &mut Tables,
        at: SocketAddr,
        others: &[SocketAddr],
        has_fallen: bool,
        now: Time,
    ) {
        let all = || others.iter().copied().chain([at]);
        let is_over = all().all(|it| summary(tables, it, now).0.is_empty());
        for it in all().filter(|&it| is_over || (has_fallen && it != at)) {
            if let Some(address) = tables.addresses.get_mut(it) {
                address.set_unverified(!is_over);
                self.note(it, summary(tables, it, now));
            }
        }
    }

    pub fn forget_if_gone(&mut self, tables: &Tables, at: SocketAddr) {
        if tables.addresses.get(at).is_none() {
            self.0.remove(&at);
        }
    }

    fn note(&mut self, at: SocketAddr, summary: (Vec<Scope>, bool)) {
        _ = if summary == Default::default() {
            self.0.remove(&at)
        } else {
            self.0.insert(at, summary)
        };
    }
}

fn summary(tables: &Tables, at: SocketAddr, now: Time) -> (Vec<Scope>, bool) {
    let Some(address) = tables.addresses.get(at) else { return Default::default() };
    let scopes = address.scopes().map(|(scope, _)| scope);
    let troubled = scopes.filter(|&scope| trouble(tables, address, scope, now).is_some());
    (troubled.collect(), address.is_unverified())
}
