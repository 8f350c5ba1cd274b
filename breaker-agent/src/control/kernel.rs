//! The control loop's dealings with the hooks: it writes their rules, and collects their counts.

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
};

use aya::maps::MapError;
use breaker_common::{CallerRecord, Key, MAX_CALLERS, Process};
use breaker_core::{Event, Plan, Scope, Tables, Time};

use super::{
    journal::{Entry, Journal},
    refusals::Refusals,
};
use crate::{
    api::EventKind,
    bpf::{Maps, Settings, scope_of},
    clock,
    routes::Catalog,
    snapshot::{self, Caller, Tally},
};

pub struct Kernel {
    pub maps: Maps,
    refusals: Refusals,
    /// Those whose connections the agent has cut itself, the least recent first.
    freed: VecDeque<Caller>,
    map_errors: u64,
    lost_reports: u64,
}

impl Kernel {
    pub fn new(maps: Maps, now: Time) -> Self {
        Self {
            maps,
            refusals: Refusals::new(now),
            freed: VecDeque::new(),
            map_errors: 0,
            lost_reports: 0,
        }
    }

    pub fn apply(
        &mut self,
        Plan { targets, rules, write_cuts, refused_wrongly, .. }: &Plan,
        catalog: &Catalog,
        tables: &Tables,
        journal: &mut Journal,
    ) {
        refused_wrongly.iter().for_each(|&at| self.refusals.on_refused_wrongly(at, catalog));
        for (at, scope, targets) in targets {
            let written = self.maps.set_targets(*at, *scope, targets);
            self.check(written, journal);
        }
        for &(at, scope, rule) in rules {
            let Some(rule) = rule else {
                if scope == Scope::Shared {
                    self.refusals.close(at, &self.maps, catalog);
                }
                self.maps.remove_rule(at, scope);
                continue;
            };
            let written = self.maps.set_rule(at, scope, &rule);
            self.check(written, journal);
            if rule.open_until.or(rule.held_until).is_some() || rule.steers() {
                self.follow(at, catalog, tables);
            }
        }
        for &(id, cut) in write_cuts {
            let written = self.maps.set_write_cut(id, cut);
            self.check(written, journal);
        }
        // Where a list has changed twice in one step, the later one counts.
        let lengths: HashMap<_, _> = targets.iter().map(|it| ((it.0, it.1), it.2.len())).collect();
        lengths.into_iter().for_each(|((at, scope), kept)| self.maps.trim_targets(at, scope, kept));
    }

    pub fn renew_lease(&mut self, settings: Settings, journal: &mut Journal) {
        let written = self.maps.renew_lease(settings, clock::now());
        self.check(written, journal);
    }

    /// Tells the hooks of a pod that the model is about to learn of, or to forget.
    pub fn follow_pods(&mut self, event: &Event, journal: &mut Journal) {
        let written = match event {
            Event::PodAdded(pod) => self.maps.set_pod(pod.id, Some(pod.mode)),
            Event::PodRemoved(pod) => self.maps.set_pod(*pod, None),
            _ => Ok(()),
        };
        self.check(written, journal);
    }

    /// Whether the ring buffer has overflowed since the last call.
    pub fn has_lost_reports(&mut self) -> bool {
        let lost = self.maps.vitals().lost_events;
        std::mem::replace(&mut self.lost_reports, lost) != lost
    }

    /// Starts to collect the counts of an address whose callers have been turned away.
    pub fn follow(&mut self, at: SocketAddr, catalog: &Catalog, tables: &Tables) {
        self.refusals.open(at, || catalog.owner(tables.endpoints_at(at)).cloned());
    }

    /// Counts a connection that the agent has cut itself, at an address that is being followed.
    pub fn count_freed(&mut self, address: SocketAddr, scope: Scope, process: Process) {
        self.refusals.open(address, || None).freed_by_agent += 1;
        let is_same = |it: &Caller| {
            (it.address, it.process.cgroup, it.process.pid)
                == (address, process.cgroup, process.pid)
        };
        let known = self.freed.iter().position(is_same).and_then(|it| self.freed.remove(it));
        let tally = Tally { freed: known.map_or(0, |it| it.tally.freed) + 1, ..Tally::default() };
        if self.freed.len() == MAX_CALLERS {
            self.freed.pop_front();
        }
        self.freed.push_back(Caller {
            address,
            scope,
            process,
            source: None,
            tally,
            last: clock::now(),
        });
    }

    fn callers(&self) -> Vec<Caller> {
        let caller =
            |key: Key, source, CallerRecord { refused, steered, freed, last, process, .. }| {
                let tally = Tally { refused, steered, freed, ..Tally::default() };
                Caller {
                    address: key.address(),
                    scope: scope_of(&key),
                    process,
                    source,
                    tally,
                    last: Time(last),
                }
            };
        let processes =
            self.maps.callers().into_iter().map(|(it, record)| caller(it.key, None, record));
        let senders = self.maps.senders().into_iter();
        let senders =
            senders.map(|(it, record)| caller(it.key, Some(it.source.address().ip()), record));
        // A hook may be filling a new record in just now.
        processes
            .chain(senders)
            .filter(|caller| caller.last != Time(0))
            .chain(self.freed.iter().copied())
            .collect()
    }

    pub fn collect(&mut self, catalog: &Catalog) {
        self.refusals.collect(&self.maps, catalog);
    }

    pub fn reassign(&mut self, catalog: &Catalog, tables: &Tables) {
        self.refusals.reassign(&self.maps, catalog, tables);
    }

    pub fn snapshot(&mut self, catalog: &Catalog, tables: &Tables) -> snapshot::Kernel {
        self.collect(catalog);
        let mut reached = Vec::new();
        if catalog.config.is_for_job {
            let listed =
                catalog.endpoints().flat_map(|(_, endpoint)| tables.addresses_of(endpoint.id));
            let counted = listed.copied().chain(tables.discovered());
            let counted = counted.map(|at| (at, self.maps.successes(at, Scope::Shared).latest));
            reached.extend(self.maps.reached().chain(counted).filter(|&(_, time)| time > Time(0)));
        }
        snapshot::Kernel {
            vitals: self.maps.vitals(),
            rule_count: self.maps.rule_count,
            map_errors: self.map_errors,
            unwritten: self.maps.unwritten().collect(),
            refusals: self.refusals.by_address().collect(),
            complete_since: self.refusals.complete_since,
            callers: self.callers(),
            programs: self.maps.programs(),
            earlier: self.refusals.earlier.clone(),
            reached,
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
