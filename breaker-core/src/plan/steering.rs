//! Where a connect goes when the address that it asks for is down.
//!
//! Steering among equals begins at the first lost SYN, when the client might still have got through.
//! So at that point it goes only to an address that the agent has just reached. Once the client would
//! be refused anyway, any address that is not known to be down is the better offer. A fallback is no
//! equal, and may be a read-only standby, so it gets only those who would be refused.

use std::{collections::BTreeMap, net::SocketAddr};

use crate::{EndpointId, Fault, Scope, State, Tables, Time, address::Address};

/// Of one upstream, only so many addresses are considered.
const MAX_ALTERNATIVES: usize = 256;

/// The addresses that could serve the clients of another, each list best first.
#[derive(Debug, Default)]
pub(crate) struct Alternatives {
    pub equals: Vec<SocketAddr>,
    pub fallbacks: Vec<SocketAddr>,
}

impl Alternatives {
    /// The equals, and then the fallbacks.
    pub fn all(&self) -> impl Iterator<Item = SocketAddr> {
        self.equals.iter().chain(&self.fallbacks).copied()
    }
}

/// The alternatives to `at`. An IPv4 socket cannot reach an IPv6 address, so they are of its family.
pub(crate) fn alternatives(tables: &Tables, at: SocketAddr, now: Time) -> Alternatives {
    // A connect does not say which endpoint it is for, so an alternative has to suit them all.
    let listed = tables.endpoints_at(at).map(|id| of_endpoint(tables, id).unwrap_or_default());
    let in_common = listed.reduce(|a, b| {
        let (equals, lesser): (Vec<_>, Vec<_>) =
            a.equals.iter().partition(|at| b.equals.contains(at));
        let fallbacks = lesser.into_iter().chain(a.fallbacks);
        Alternatives {
            equals,
            fallbacks: fallbacks.filter(|&at| b.all().any(|other| other == at)).collect(),
        }
    });
    let mut found = in_common.unwrap_or_else(|| {
        let ips =
            tables.settings.steer_within_names.then(|| tables.names.equivalents(at.ip(), now));
        let equals = ips.into_iter().flatten().map(|ip| SocketAddr::new(ip, at.port()));
        Alternatives { equals: equals.collect(), fallbacks: Vec::new() }
    });
    for list in [&mut found.equals, &mut found.fallbacks] {
        list.retain(|&other| {
            other != at && other.is_ipv4() == at.is_ipv4() && !tables.never_refuses(at)
        });
    }
    found
}

fn of_endpoint(tables: &Tables, id: EndpointId) -> Option<Alternatives> {
    let own = tables.upstreams.endpoint(id)?;
    let upstream = tables.upstreams.upstream(own.upstream)?;
    let endpoints = match (upstream.steer, tables.settings.steer_within_names) {
        (true, _) => &upstream.endpoints[..],
        (false, true) => &[id],
        (false, false) => return None,
    };
    let in_pool = |is_lesser: bool| {
        let all = endpoints.iter().filter_map(|&other| tables.upstreams.endpoint(other));
        let pool = all.filter(|other| (other.fallback && !own.fallback) == is_lesser);
        pool.flat_map(|other| &other.addresses).take(MAX_ALTERNATIVES).copied().collect()
    };
    Some(Alternatives { equals: in_pool(false), fallbacks: in_pool(true) })
}

/// Why callers in `scope` should not go to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    /// A SYN was lost, and its client may yet get through.
    Doubtful,
    Down,
}

fn trouble(tables: &Tables, address: &Address, scope: Scope, now: Time) -> Option<Trouble> {
    let health = address.health(scope)?;
    let is_open =
        |&id| tables.endpoint_circuit(id).is_some_and(|circuit| circuit.state(now) == State::Open);
    let endpoints_are_open = scope == Scope::Shared
        && address.circuit().forced().is_none()
        && !address.endpoints().is_empty()
        && address.endpoints().iter().all(is_open);
    if health.circuit().open_until().is_some() || endpoints_are_open {
        return Some(Trouble::Down);
    }
    let fault = health.lost()?;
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
    let health = address.health(scope)?;
    let is_own = health.circuit().open_until().is_some() || health.lost().is_some();
    if !is_own && !is_refused {
        return None;
    }
    let rank = |&other: &SocketAddr| {
        let Some(other) = tables.addresses.get(other) else { return Some(true) };
        let has_trouble = |scope| trouble(tables, other, scope, now).is_some();
        (!has_trouble(Scope::Shared) && !has_trouble(scope))
            .then_some(other.shared().is_unverified())
    };
    let best = |list: &[SocketAddr]| {
        let ranked = list.iter().filter_map(|other| Some((rank(other)?, *other)));
        ranked.min_by_key(|&(is_unverified, _)| is_unverified)
    };
    let Alternatives { equals, fallbacks } = alternatives(tables, at, now);
    let is_stale = health.stale_from().is_some_and(|from| now >= from);
    let is_stopped = is_refused || (health.circuit().open_until().is_some() && !is_stale);
    // An equal that the agent has reached comes first, then a fallback that it has, then the rest.
    let offers = [best(&equals), best(&fallbacks).filter(|_| is_stopped)].into_iter().flatten();
    let (is_unverified, best) = offers.min_by_key(|&(is_unverified, _)| is_unverified)?;
    (!is_unverified || own_trouble == Trouble::Down).then_some(best)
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
        let others: Vec<_> = alternatives(tables, at, now).all().collect();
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
        let is_over = all().all(|address| summary(tables, address, now).0.is_empty());
        for other in all().filter(|&other| is_over || (has_fallen && other != at)) {
            let address = tables.addresses.get_mut(other);
            if let Some(health) = address.and_then(|address| address.health_mut(Scope::Shared)) {
                health.set_unverified(!is_over, now);
                self.note(other, summary(tables, other, now));
            }
        }
    }

    /// Drops what is remembered of an address that has lost its record.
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
    (troubled.collect(), address.shared().is_unverified())
}
