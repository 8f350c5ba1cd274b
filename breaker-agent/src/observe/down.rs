//! The list of what is down, which the dashboard, `status --json` and the alerts all show.
//!
//! One outage opens several circuits: an endpoint's, its addresses', and one for each pod. Here it
//! is one entry, with what happens to the next call and who has been stopped so far.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::SocketAddr,
};

use breaker_core::{Pass, Scope, Target, enforcement};

use super::callers::label;
use crate::{
    api::{self, Address, Circuit, Outage, State},
    english::{count, named},
    routes::{Endpoint, Listed},
    snapshot::{Caller, Snapshot},
};

const CALLERS_NAMED: usize = 3;
const NOTHING_STOPPED: &str = "Nothing is stopped.";

/// The outages of these upstreams and unlisted addresses, the oldest first.
pub fn down<'a>(
    snapshot: &Snapshot,
    upstreams: impl Iterator<Item = (&'a Listed, &'a api::Upstream)>,
    unlisted: &[Address],
) -> Vec<Outage> {
    let mut list = List { snapshot, callers: HashMap::new(), outages: BTreeMap::new() };
    for caller in snapshot.kernel.iter().flat_map(|kernel| &kernel.callers) {
        list.callers.entry(caller.address).or_default().push(caller);
    }
    for (listed, upstream) in upstreams {
        for (endpoint, shown) in listed.endpoints.iter().zip(&upstream.endpoints) {
            match shown.circuit.state {
                State::Closed => {
                    list.add_addresses(&format!("{}: ", upstream.name), &shown.addresses)
                }
                // An endpoint that is down speaks for its addresses.
                _ => list.add_endpoint(listed, endpoint, shown),
            }
        }
    }
    list.add_addresses("", unlisted);
    // A backend has a circuit of its own too, and is told of under its Service.
    let failed = unlisted.iter().flat_map(|it| &it.backends).flat_map(|backends| &backends.failed);
    for backend in failed {
        list.outages.remove(&backend.address.to_string());
    }
    let mut outages: Vec<_> = list.outages.into_values().collect();
    outages.sort_by(|a, b| a.circuit.since.cmp(&b.circuit.since));
    outages
}

struct List<'a> {
    snapshot: &'a Snapshot,
    callers: HashMap<SocketAddr, Vec<&'a Caller>>,
    /// By target, since several endpoints may share an address.
    outages: BTreeMap<String, Outage>,
}

impl List<'_> {
    fn add_endpoint(&mut self, listed: &Listed, endpoint: &Endpoint, shown: &api::Endpoint) {
        let (snapshot, since) = (self.snapshot, &shown.circuit.since);
        let enforced = shown.addresses.iter().filter(|address| address.enforced);
        let mut effects = Vec::from_iter(enforced.map(direct_effect).collect::<BTreeSet<_>>());
        effects.extend(proxy_effect(snapshot, listed, endpoint));
        let effect = if effects.is_empty() { NOTHING_STOPPED.into() } else { effects.join(" ") };
        let mut callers = self.callers_of(shown.addresses.iter().map(|it| it.address), since);
        let rejected = listed.upstream.counters.rejected.all().into_iter();
        let rejected = rejected.filter(|&(.., last)| snapshot.moment.stamp(last) >= *since);
        callers.extend(rejected.map(|(client, ..)| format!("{client} (proxy)")));
        let name = format!("{}: {}", listed.config.name, shown.url);
        self.add(name, endpoint.target.clone(), &shown.circuit, effect, callers);
    }

    /// An address is in `addresses` once for each scope, and those entries are next to each other.
    fn add_addresses(&mut self, prefix: &str, addresses: &[Address]) {
        for scopes in addresses.chunk_by(|a, b| a.address == b.address) {
            let failing = scopes.iter().filter_map(|it| Some((it, trouble(it)?)));
            let first = failing
                .clone()
                .min_by_key(|(it, (circuit, _))| (it.caller.describe().is_some(), &circuit.since));
            let Some((first, (circuit, backend))) = first else { continue };
            let whose = first.caller.describe().map(|who| match failing.count() as u64 {
                1 => format!(" for {who}"),
                all => format!(" for {who} and {}", count(all - 1, "other")),
            });
            let backend =
                backend.map(|it| format!("{}, a backend of ", named(it.address, &it.names)));
            let (backend, whose) = (backend.unwrap_or_default(), whose.unwrap_or_default());
            let name = format!("{backend}{prefix}{}{whose}", named(first.address, &first.names));
            let effects = scopes.iter().filter(|it| it.enforced && trouble(it).is_some());
            // On a node the shared circuit refuses nobody, so the pods' own say what happens.
            let effect = effects.max_by_key(|it| (it.refusing, it.caller.describe().is_some()));
            let effect = effect.map_or(NOTHING_STOPPED.into(), direct_effect);
            let callers = self.callers_of([first.address].into_iter(), &circuit.since);
            self.add(name, first.address.to_string(), circuit, effect, callers);
        }
    }

    fn add(
        &mut self,
        name: String,
        target: String,
        circuit: &Circuit,
        effect: String,
        callers: BTreeSet<String>,
    ) {
        let (circuit, callers_total) = (circuit.clone(), callers.len());
        let callers = callers.into_iter().take(CALLERS_NAMED).collect();
        let outage =
            Outage { name, target: target.clone(), circuit, effect, callers, callers_total };
        self.outages.entry(target).or_insert(outage);
    }

    fn callers_of(
        &self,
        addresses: impl Iterator<Item = SocketAddr>,
        since: &str,
    ) -> BTreeSet<String> {
        let all = addresses.filter_map(|at| self.callers.get(&at)).flatten();
        let recent = all.filter(|caller| *self.snapshot.moment.stamp(caller.last) >= *since);
        recent.map(|caller| label(self.snapshot, caller)).collect()
    }
}

/// The circuit that has the address down in one scope: its own, or that of a backend.
fn trouble(address: &Address) -> Option<(&Circuit, Option<&api::Backend>)> {
    if address.circuit.state != State::Closed || address.refusing {
        return Some((&address.circuit, None));
    }
    let backend = address.backends.as_ref()?.failed.iter().min_by_key(|it| &it.circuit.since)?;
    Some((&backend.circuit, Some(backend)))
}

/// What the hooks do with the next connect to an address that is enforced.
fn direct_effect(address: &Address) -> String {
    match (address.steered_to, &address.backends) {
        (Some(other), _) => format!("Connections are steered to {other}."),
        (_, Some(backends)) if backends.steered_to > 0 => format!(
            "Connections are steered to {} of {}.",
            backends.steered_to,
            count(backends.total as u64, "backend")
        ),
        _ if address.refusing => "Connections are refused.".into(),
        _ if address.circuit.state == State::HalfOpen => "The next connection is a trial.".into(),
        _ => "Connections are let by.".into(),
    }
}

/// What the proxy does with the next request, going by the very rotation that it reads.
fn proxy_effect(snapshot: &Snapshot, listed: &Listed, endpoint: &Endpoint) -> Option<String> {
    let is_enforced =
        enforcement(&snapshot.tables, Target::Endpoint(endpoint.id), Scope::Shared).is_enforced();
    listed.config.listen.filter(|_| is_enforced)?;
    let route = listed.upstream.route.load();
    let turns = &route.rotation.turns;
    let others: Vec<_> = turns.iter().filter(|it| !matches!(it.pass, Pass::Trial(_))).collect();
    Some(match others[..] {
        [] if turns.is_empty() => "The proxy answers 503.".into(),
        [] => "The proxy lets the next request through as a trial.".into(),
        [other] => format!("The proxy uses {}.", other.endpoint.connector.location.label),
        _ => format!("The proxy uses {}.", count(others.len() as u64, "other endpoint")),
    })
}
