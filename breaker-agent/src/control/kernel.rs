//! The control loop's dealings with the hooks: it writes their rules, and collects their counts.

use std::{net::SocketAddr, sync::Arc};

use aya::maps::MapError;
use breaker_core::{Event, Rule, Scope, Tables, Time};

use super::{
    journal::{Entry, Journal},
    refusals::Refusals,
};
use crate::{
    api::EventKind,
    bpf::{Maps, Settings},
    clock,
    routes::{Catalog, Endpoint},
    snapshot,
};

pub struct Kernel {
    pub maps: Maps,
    refusals: Refusals,
    map_errors: u64,
    lost_reports: u64,
}

impl Kernel {
    pub fn new(maps: Maps, now: Time) -> Self {
        Self { maps, refusals: Refusals::new(now), map_errors: 0, lost_reports: 0 }
    }

    pub fn apply(
        &mut self,
        rules: Vec<(SocketAddr, Scope, Option<Rule>)>,
        catalog: &Catalog,
        tables: &Tables,
        journal: &mut Journal,
    ) {
        for (at, scope, rule) in rules {
            let Some(rule) = rule else {
                if scope == Scope::Shared {
                    self.refusals.close(at, &self.maps, catalog);
                }
                self.maps.remove_rule(at, scope);
                continue;
            };
            let written = self.maps.set_rule(at, scope, &rule);
            self.check(written, journal);
            if rule.open_until.or(rule.held_until).is_some() || rule.steer_to.is_some() {
                self.refusals.open(at, || catalog.owner(tables.endpoints_at(at)).cloned());
            }
        }
    }

    pub fn renew_lease(&mut self, settings: Settings, journal: &mut Journal) {
        let written = self.maps.renew_lease(settings, clock::now());
        self.check(written, journal);
    }

    /// Tells the hooks of a pod that the model is about to learn of, or to forget.
    pub fn follow_pods(&mut self, event: &Event, journal: &mut Journal) {
        let written = match event {
            Event::PodAdded(pod) => self.maps.set_enrolled(pod.id, true),
            Event::PodRemoved(pod) => self.maps.set_enrolled(*pod, false),
            _ => Ok(()),
        };
        self.check(written, journal);
    }

    /// Whether the ring buffer has overflowed since the last call.
    pub fn has_lost_reports(&mut self) -> bool {
        let lost = self.maps.vitals().lost_events;
        std::mem::replace(&mut self.lost_reports, lost) != lost
    }

    /// Where no connection was seen to begin, the port has to tell.
    pub fn speaks_tls(&self, at: SocketAddr) -> bool {
        self.maps.speaks_tls(at).unwrap_or(at.port() == 443)
    }

    pub fn count_freed(&mut self, at: SocketAddr, owner: impl FnOnce() -> Option<Arc<Endpoint>>) {
        self.refusals.open(at, owner).freed_by_agent += 1;
    }

    pub fn collect(&mut self, catalog: &Catalog) {
        self.refusals.collect(&self.maps, catalog);
    }

    pub fn tally(&mut self, at: SocketAddr, catalog: &Catalog) -> snapshot::Tally {
        self.refusals.tally(at, &self.maps, catalog)
    }

    pub fn reassign(&mut self, catalog: &Catalog, tables: &Tables) {
        self.refusals.reassign(&self.maps, catalog, tables);
    }

    pub fn snapshot(&mut self, catalog: &Catalog) -> snapshot::Kernel {
        self.collect(catalog);
        snapshot::Kernel {
            vitals: self.maps.vitals(),
            rule_count: self.maps.rule_count,
            map_errors: self.map_errors,
            unwritten: self.maps.unwritten().collect(),
            refusals: self.refusals.by_address().collect(),
            complete_since: self.refusals.complete_since,
            callers: self.maps.callers(),
            programs: self.maps.programs(),
        }
    }

    fn check(&mut self, written: Result<(), MapError>, journal: &mut Journal) {
        let Err(error) = written else { return };
        self.map_errors += 1;
        if self.map_errors.is_power_of_two() {
            let message = format!(
                "a kernel map took no entry, so some connections go unguarded ({} so far): {error}",
                self.map_errors
            );
            journal.record(Entry::new(EventKind::Warning, message));
        }
    }
}
