//! Turns the model's forecast into the rows of the report on whether it is safe to enforce.

use std::collections::BTreeMap;

use breaker_core::{Party, Remedy, Row};

use crate::{
    api::{self, Callee, Report, Safety},
    routes::Listed,
    snapshot::Snapshot,
};

/// No upstream's name can begin with a parenthesis.
pub const DISCOVERED: &str = "(discovered)";
const OTHERS: &str = "(others)";
/// Services that no call has failed at get a row each, up to this many.
const MAX_QUIET_SERVICES: usize = 500;

/// A row for each listed upstream, each Service that has opted in, and each host that has failed.
pub fn report(snapshot: &Snapshot) -> Report {
    let Snapshot { moment, catalog, condition, .. } = snapshot;
    let mut rows: Vec<_> = catalog.listed.iter().map(|it| listed_row(snapshot, it)).collect();
    let unlisted = unlisted_rows(snapshot);
    // Discovery is in some mode even before it has found anything.
    rows.extend(of_unlisted(snapshot).filter(|_| unlisted.is_empty()));
    rows.extend(unlisted);
    Report::of(moment.stamp(condition.started), moment.stamp_millis(moment.now), rows)
}

/// One upstream's row.
pub fn of_upstream(snapshot: &Snapshot, listed: &Listed) -> Safety {
    listed_row(snapshot, listed).judged()
}

/// The sum for all addresses that are not listed, if those can have circuits.
pub fn of_unlisted(snapshot: &Snapshot) -> Option<Safety> {
    let config = &snapshot.catalog.config;
    (snapshot.kernel.is_some() && config.has_unlisted()).then(|| {
        let mut sum = quiet_row(snapshot, DISCOVERED, Callee::Others, config.defaults.enabled);
        let mode = sum.mode;
        snapshot.forecast.unlisted().for_each(|(_, row)| sum.add(&counts(snapshot, row)));
        Safety { mode, ..sum }.judged()
    })
}

fn listed_row(snapshot: &Snapshot, listed: &Listed) -> Safety {
    let row = snapshot.forecast.get(&Party::Upstream(listed.upstream.id));
    Safety {
        name: listed.config.name.clone(),
        mode: snapshot.mode_of(listed.endpoints.iter().map(|it| it.policy.enabled)),
        ..row.map(|row| counts(snapshot, row)).unwrap_or_default()
    }
}

/// The ports and the ClusterIPs of one Service share a row.
fn unlisted_rows(snapshot: &Snapshot) -> Vec<Safety> {
    let Snapshot { tables, directory, catalog, .. } = snapshot;
    let mut rows = BTreeMap::<_, Safety>::new();
    for (party, row) in snapshot.forecast.unlisted() {
        let (kind, name) = match (row.address.and_then(|at| directory.at(at)), party) {
            (Some((service, _)), _) => (Callee::Service, service.into()),
            (None, Party::Host(name)) => (Callee::Host, name.to_string()),
            (None, Party::Address(at)) => (Callee::Host, at.to_string()),
            (None, _) => (Callee::Others, OTHERS.into()),
        };
        let policy = row.address.map_or(&catalog.config.defaults, |at| tables.unlisted_policy(at));
        let mode = snapshot.mode_of([policy.enabled]);
        let row = Safety { name: name.clone(), kind, mode, ..counts(snapshot, row) };
        rows.entry((kind, name)).and_modify(|sum| sum.add(&row)).or_insert(row);
    }
    for (name, service) in directory.all_opted_in().take(MAX_QUIET_SERVICES) {
        let enabled = service.ports.iter().any(|port| port.policy.enabled);
        let quiet = || quiet_row(snapshot, name, Callee::Service, enabled);
        rows.entry((Callee::Service, name.into())).or_insert_with(quiet);
    }
    rows.into_values().collect()
}

fn quiet_row(snapshot: &Snapshot, name: &str, kind: Callee, enabled: bool) -> Safety {
    let observed_ms = snapshot.moment.now.since(snapshot.condition.started).as_millis() as u64;
    let mode = snapshot.mode_of([enabled]);
    Safety { name: name.into(), kind, mode, observed_ms, ..Safety::default() }
}

/// A row with no name, mode or verdict yet.
fn counts(snapshot: &Snapshot, row: &Row) -> Safety {
    let remedies = row.effects.iter().map(|(remedy, effect)| {
        let remedy = match remedy {
            Remedy::Refuse => api::Remedy::Refuse,
            Remedy::Cut => api::Remedy::Cut,
            Remedy::Steer => api::Remedy::Steer,
            Remedy::Reject => api::Remedy::Reject,
        };
        let breaker_core::Effect { calls, harmed, unseen, saved } = *effect;
        (remedy, api::Effect { calls, harmed, unseen, saved_ms: saved.as_millis() as u64 })
    });
    let remedies: BTreeMap<_, _> = remedies.collect();
    let total = |part: fn(&api::Effect) -> u64| remedies.values().map(part).sum::<u64>();
    let steered = remedies.get(&api::Remedy::Steer).map_or(0, |effect| effect.calls);
    Safety {
        observed_ms: snapshot.moment.now.since(row.since).as_millis() as u64,
        calls: row.calls,
        outages: row.outages,
        stopped: row.stopped,
        held: row.held,
        would_stop: total(|effect| effect.calls) - steered,
        succeeded: total(|effect| effect.harmed),
        unseen: total(|effect| effect.unseen),
        saved_ms: total(|effect| effect.saved_ms),
        remedies,
        ..Safety::default()
    }
}
