//! The upstreams that have failed during a job, by the names that its user knows them by.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::CStr,
    net::SocketAddr,
    sync::atomic::Ordering::Relaxed,
};

use breaker_core::{Cause, Outage, Target};

use crate::{
    api::{FailedUpstream, Program},
    english,
    logging::origins_only,
    routes::Listed,
    snapshot::{Snapshot, Tally},
};

const CALLERS_SHOWN: usize = 20;

/// The earliest first.
pub fn failed_upstreams(snapshot: &Snapshot) -> Vec<FailedUpstream> {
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
