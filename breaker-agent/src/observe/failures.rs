//! Turns a snapshot into the findings of a job's report: what failed, what was reached and what is
//! being waited for, by the names that the job's user knows them by.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::CStr,
    net::SocketAddr,
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use breaker_core::{Cause, Fault, LookupProblem, Outage, Target};

use super::waits::waits;
use crate::{
    api::{self, FailedLookup, FailedUpstream, Findings, Program},
    english,
    logging::origins_only,
    routes::Listed,
    snapshot::{Snapshot, Tally},
};

/// How long before a failure a success at another address of the same name still answers it.
const RACE: Duration = Duration::from_secs(3);
const CALLERS_SHOWN: usize = 20;
/// Of the waits, and of the hosts that were reached.
const MAX_LISTED: usize = 100;

/// All that the snapshot tells. `guarded` is for the caller to fill in.
pub fn findings(snapshot: &Snapshot) -> Findings {
    let (upstreams, waiting) = (failed_upstreams(snapshot), waits(snapshot, MAX_LISTED));
    let handshakes = snapshot.kernel.iter().flat_map(|kernel| &kernel.reached);
    let hosts = handshakes.filter(|(at, _)| !at.ip().is_loopback()).map(|&(at, _)| {
        snapshot.tables.names_of(at.ip()).next().map_or_else(|| at.to_string(), String::from)
    });
    let reached: BTreeSet<_> = hosts.collect();
    let lookups =
        snapshot.tables.failed_lookups(snapshot.moment.now).map(|(name, problem, count)| {
            let problem = match problem {
                LookupProblem::NoAnswer => api::LookupProblem::NoAnswer,
                LookupProblem::ServerFailure => api::LookupProblem::ServerFailure,
            };
            FailedLookup { name: name.into(), problem, count }
        });
    Findings {
        guarded: false,
        saw_connection: snapshot
            .kernel
            .as_ref()
            .is_some_and(|kernel| kernel.vitals.saw_connect != 0),
        outage: upstreams.iter().any(FailedUpstream::is_outage),
        upstreams,
        truncated: snapshot.tables.outages().is_incomplete()
            || reached.len().max(waiting.total) > MAX_LISTED,
        waiting: waiting.waits,
        lookups: lookups.collect(),
        reached: reached.into_iter().take(MAX_LISTED).collect(),
    }
}

/// The earliest first.
fn failed_upstreams(snapshot: &Snapshot) -> Vec<FailedUpstream> {
    let Snapshot { tables, catalog, .. } = snapshot;
    let by_id: BTreeMap<_, _> = catalog.endpoints().map(|(listed, it)| (it.id, listed)).collect();
    let mut groups = BTreeMap::<String, (Option<&Listed>, Vec<_>)>::new();
    for (target, outage) in tables.outages().iter() {
        let (listed, unlisted) = match target {
            Target::Endpoint(id) => (by_id.get(&id), None),
            Target::Address(at) => (
                catalog.owner(tables.endpoints_at(at)).and_then(|it| by_id.get(&it.id)),
                Some(outage.name.clone().unwrap_or(at.to_string())),
            ),
        };
        if let Some(name) = listed.map(|it| it.config.name.clone()).or(unlisted) {
            groups.entry(name).or_insert((listed.copied(), Vec::new())).1.push((target, outage));
        }
    }
    let described = groups.into_iter().map(|(name, (listed, parts))| FailedUpstream {
        name,
        ..describe(snapshot, listed, &parts)
    });
    let mut all: Vec<_> = described.collect();
    all.sort_by(|a, b| a.first_failure.cmp(&b.first_failure));
    all
}

fn describe(
    snapshot: &Snapshot,
    listed: Option<&Listed>,
    parts: &[(Target, &Outage)],
) -> FailedUpstream {
    let stamp = |time| snapshot.moment.stamp_millis(time);
    let (mut urls, mut addresses, mut tally) = (Vec::new(), Vec::new(), Tally::default());
    for &(target, _) in parts {
        match target {
            Target::Endpoint(id) => {
                urls.extend(
                    snapshot
                        .catalog
                        .endpoint(id)
                        .map(|it| origins_only(&it.connector.location.label)),
                );
            }
            Target::Address(at) => {
                addresses.push(at);
                tally = tally
                    + snapshot.tally(at)
                    + snapshot
                        .kernel
                        .as_ref()
                        .and_then(|kernel| kernel.earlier.get(&at))
                        .copied()
                        .unwrap_or_default();
            }
        }
    }
    let outages = || parts.iter().map(|&(_, outage)| outage);
    // An address that is refused on behalf of its endpoint has no cause of its own.
    let trips = outages().filter_map(|it| it.opened.as_ref());
    let trip = trips.min_by_key(|(at, cause)| (cause.fault().is_none(), *at));
    let fault = outages().filter(|it| it.faults.is_some()).min_by_key(|it| it.first);
    let cause =
        match (trip, fault.and_then(|outage| outage.faults.as_ref()).map(|(first, _)| first)) {
            (Some((_, Cause::Address(_, cause))), _) => english::cause(cause),
            (Some((_, cause)), _) => english::cause(cause),
            (None, fault) => fault.map_or("a handshake went unanswered".into(), english::fault),
        };
    let recoveries = outages().filter(|it| it.opened.is_some()).map(|it| it.recovered);
    let proxy = listed.map(|it| &it.upstream.counters);
    let port = listed.and_then(|it| it.upstream.port());
    FailedUpstream {
        name: String::new(),
        got_past: got_past(snapshot, parts),
        callers: callers(snapshot, &addresses, port),
        urls,
        addresses,
        first_failure: outages().map(|it| it.first).min().map(stamp).unwrap_or_default(),
        last_failure: outages().map(|it| it.last).max().map(stamp).unwrap_or_default(),
        failures: outages().map(|it| it.failures).sum(),
        cause: origins_only(&cause),
        opened: trip.map(|&(at, _)| stamp(at)),
        recovered: recoveries.collect::<Option<Vec<_>>>().into_iter().flatten().max().map(stamp),
        refused: tally.refused,
        freed: tally.freed,
        steered: tally.steered,
        would_refuse: tally.would_refuse,
        rejected: proxy.map_or(0, |it| it.stops.proxy.stopped.load(Relaxed)),
        retried: proxy.map_or(0, |it| it.retries.load(Relaxed)),
        fallback: proxy.map_or(0, |it| it.by_fallback.load(Relaxed)),
    }
}

/// See [`FailedUpstream::got_past`]. `None` if more than connects failed, or if a host that the job
/// was using went away and came back, since some of its programs may have given up meanwhile.
fn got_past(snapshot: &Snapshot, parts: &[(Target, &Outage)]) -> Option<bool> {
    let is_connect = |fault: &Fault| matches!(fault, Fault::Handshake { .. });
    let failed = parts.iter().map(|&(target, outage)| match (target, &outage.faults) {
        (Target::Address(at), None) => Some(at),
        (Target::Address(at), Some((first, last))) => {
            (is_connect(first) && is_connect(last)).then_some(at)
        }
        (Target::Endpoint(_), _) => None,
    });
    let failed = failed.collect::<Option<Vec<_>>>()?;
    let first = parts.iter().map(|(_, outage)| outage.first).min()?;
    let last = parts.iter().map(|(_, outage)| outage.last).max()?;
    let name = parts.iter().find_map(|(_, outage)| outage.name.as_deref());
    let is_sibling = |at: SocketAddr| {
        failed.iter().any(|own| own.port() == at.port())
            && snapshot.tables.names_of(at.ip()).any(|own| Some(own) == name)
    };
    let (mut before, mut afterwards, mut elsewhere) = (false, false, false);
    for &(at, time) in &snapshot.kernel.as_ref()?.reached {
        if failed.contains(&at) {
            before |= time < first;
            afterwards |= time >= last;
        } else {
            // A client that races two addresses reaches one before it gives up on the other.
            elsewhere |= time + RACE >= first && is_sibling(at);
        }
    }
    (elsewhere || !(before && afterwards)).then_some(elsewhere || afterwards)
}

/// Those who dialled the addresses, or the upstream's proxy `port`.
fn callers(
    snapshot: &Snapshot,
    addresses: &[SocketAddr],
    port: Option<SocketAddr>,
) -> Vec<Program> {
    let is_meant = |at: SocketAddr| {
        addresses.contains(&at)
            || port
                .is_some_and(|it| at == it || (it.ip().is_unspecified() && at.port() == it.port()))
    };
    let all = snapshot.kernel.iter().flat_map(|kernel| &kernel.programs);
    let callers = all.filter(|(it, _)| is_meant(it.key.address())).map(|(it, pid)| {
        let command = CStr::from_bytes_until_nul(&it.command).unwrap_or_default();
        Program { command: command.to_string_lossy().into_owned(), pid: *pid }
    });
    let mut callers: Vec<_> = callers.collect::<BTreeSet<_>>().into_iter().collect();
    callers.dedup_by(|a, b| a.command == b.command);
    callers.truncate(CALLERS_SHOWN);
    callers
}
