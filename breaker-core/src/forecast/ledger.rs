//! The forecast's totals, with a row for each upstream, Service and outside host.
//!
//! A row speaks for the settings that it was counted under. It starts afresh when those change, so
//! that advice which has been followed is not given again.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use crate::{Policy, Tables, Target, Time, UpstreamId};

/// Rows for addresses that are not listed. Past this, the rest share [`Party::Others`].
const MAX_UNLISTED: usize = 512;

/// Whom a row is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    Upstream(UpstreamId),
    /// Every address that was looked up by this name.
    Host(Arc<str>),
    /// A Service's port, or an address with no name.
    Address(SocketAddr),
    Others,
}

/// What the agent does to a call when it enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    /// The kernel fails a connect at once.
    Refuse,
    /// A connection that is already waiting is ended.
    Cut,
    /// A connect or a request goes to another address or endpoint.
    Steer,
    /// The proxy answers 503.
    Reject,
}

/// The calls that one remedy would have struck, and that have ended since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effect {
    pub calls: u64,
    /// Those that went on to succeed, and would have failed.
    pub harmed: u64,
    /// Those of which the agent cannot tell that.
    pub unseen: u64,
    /// The waiting that the others would have been spared.
    pub saved: Duration,
}

/// What has been seen of one party under its present settings.
#[derive(Clone, Debug, Default)]
pub struct Row {
    pub since: Time,
    /// For a party that is not listed, one of its addresses.
    pub address: Option<SocketAddr>,
    /// A lower bound. Healthy connects to an address that has no circuit are not counted.
    pub calls: u64,
    /// Those that really were refused or rejected.
    pub stopped: u64,
    pub outages: u64,
    /// Calls that only an operator's hold would have stopped. They say nothing about the settings.
    pub held: u64,
    pub effects: BTreeMap<Remedy, Effect>,
    /// The target whose outage was counted last. Others that fall meanwhile are the same outage.
    fallen: Option<Target>,
    settings: Settings,
}

/// Whether the upstream steers, and each endpoint's policy with whether it is probed.
type Settings = (bool, Vec<(Arc<Policy>, bool)>);

/// Snapshots share the rows until they change.
#[derive(Clone, Debug, Default)]
pub struct Ledger(Arc<BTreeMap<Party, Arc<Row>>>);

impl Ledger {
    /// One party's row.
    pub fn get(&self, party: &Party) -> Option<&Row> {
        self.0.get(party).map(Arc::as_ref)
    }

    /// The rows of all that are not listed.
    pub fn unlisted(&self) -> impl Iterator<Item = (&Party, &Row)> {
        self.0.range(Party::Host("".into())..).map(|(party, row)| (party, &**row))
    }

    /// The row that a target is counted in. `None` if the target is none of the agent's business.
    pub(super) fn row(&mut self, tables: &Tables, target: Target, now: Time) -> Option<&mut Row> {
        let (endpoint, at) = match target {
            Target::Endpoint(id) => (Some(id), None),
            Target::Address(at) => (tables.endpoints_at(at).next(), Some(at)),
        };
        let party = match endpoint {
            Some(id) => Party::Upstream(tables.upstreams.endpoint(id)?.upstream),
            None => self.make_unlisted(tables, at?, now)?,
        };
        Arc::make_mut(&mut self.0).get_mut(&party).map(Arc::make_mut)
    }

    fn make_unlisted(&mut self, tables: &Tables, at: SocketAddr, now: Time) -> Option<Party> {
        if tables.addresses.get(at).is_none() && !tables.discovers(at) {
            return None;
        }
        // A backend is counted under its Service.
        let at = tables.cluster.services_of(at).next().unwrap_or(at);
        let name = tables.names_of(at.ip()).next().filter(|_| tables.cluster.port(at).is_none());
        let party = name.map_or(Party::Address(at), |name| Party::Host(name.into()));
        let has_room = self.0.contains_key(&party) || self.make_room();
        let (party, address) = if has_room { (party, Some(at)) } else { (Party::Others, None) };
        let settings = settings(tables, &party, address);
        let fresh = || Row { since: now, address, settings, ..Row::default() }.into();
        Arc::make_mut(&mut self.0).entry(party.clone()).or_insert_with(fresh);
        Some(party)
    }

    /// If the rows are used up, drops the oldest that holds no evidence. Says whether there is room.
    fn make_room(&mut self) -> bool {
        let own = || self.unlisted().filter(|(party, _)| **party != Party::Others);
        if own().count() < MAX_UNLISTED {
            return true;
        }
        let idle = own().filter(|(_, row)| row.effects.is_empty() && row.outages == 0);
        let oldest = idle.min_by_key(|(_, row)| row.since).map(|(party, _)| party.clone());
        oldest.is_some_and(|party| Arc::make_mut(&mut self.0).remove(&party).is_some())
    }

    /// Counts an outage, unless it is part of one that was counted already.
    pub(super) fn on_outage(&mut self, tables: &Tables, target: Target, now: Time) {
        let Some(row) = self.row(tables, target, now) else { return };
        let goes_on = |other| other != target && tables.outages.running(other).is_some();
        if !row.fallen.is_some_and(goes_on) {
            (row.outages, row.fallen) = (row.outages + 1, Some(target));
        }
    }

    /// Gives each upstream a row, drops those of upstreams that have gone, and restarts each row
    /// whose settings have changed.
    pub(super) fn follow_settings(&mut self, tables: &Tables, now: Time) {
        let rows = Arc::make_mut(&mut self.0);
        rows.retain(|party, _| match *party {
            Party::Upstream(id) => tables.upstreams.upstream(id).is_some(),
            _ => true,
        });
        for (_, endpoint) in tables.upstreams.endpoints() {
            let fresh = || Row { since: now, ..Row::default() }.into();
            rows.entry(Party::Upstream(endpoint.upstream)).or_insert_with(fresh);
        }
        for (party, row) in rows {
            let settings = settings(tables, party, row.address);
            if !are_alike(&settings, &row.settings) {
                *row = Row { since: now, address: row.address, settings, ..Row::default() }.into();
            }
        }
    }
}

fn settings(tables: &Tables, party: &Party, address: Option<SocketAddr>) -> Settings {
    let Party::Upstream(id) = *party else {
        let policy = address.map_or(&tables.settings.discovery, |at| tables.unlisted_policy(at));
        return (tables.settings.steer_within_names, vec![(policy.clone(), false)]);
    };
    let Some(upstream) = tables.upstreams.upstream(id) else { return Settings::default() };
    let endpoints = upstream.endpoints.iter().filter_map(|&id| tables.upstreams.endpoint(id));
    let policies = endpoints.map(|endpoint| (endpoint.circuit.policy().clone(), endpoint.probed));
    (upstream.steer, policies.collect())
}

/// To switch enforcement on or off changes nothing about what it would do.
fn are_alike(a: &Settings, b: &Settings) -> bool {
    let effective = |(policy, probed): &(Arc<Policy>, bool)| {
        (Policy { enabled: false, ..Policy::clone(policy) }, *probed)
    };
    a.0 == b.0 && a.1.iter().map(effective).eq(b.1.iter().map(effective))
}
