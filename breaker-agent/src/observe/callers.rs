//! Who was refused, steered or freed, at each layer.

use std::{collections::HashMap, ffi::CStr, net::SocketAddr};

use breaker_common::Process;

use super::users;
use crate::{
    api::{self, Layer},
    routes::Listed,
    snapshot::{Caller, Snapshot},
};

const SHOWN: usize = 50;

/// Whether the processes of one program in one job share a row. A script that runs `curl` in a
/// loop would otherwise push everyone else off the list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Merge {
    Always,
    IfCrowded,
}

/// The latest callers of the addresses that are meant, and of these upstreams' proxy ports.
pub fn callers<'a>(
    snapshot: &Snapshot,
    merge: Merge,
    is_meant: impl Fn(SocketAddr) -> bool,
    upstreams: impl Iterator<Item = &'a Listed>,
) -> Vec<api::Caller> {
    let all = snapshot.kernel.iter().flat_map(|kernel| &kernel.callers);
    let mut direct: Vec<_> = all.filter(|it| is_meant(it.address)).map(|it| (*it, 1)).collect();
    direct.sort_by_key(|(it, _)| std::cmp::Reverse(it.last));
    if merge == Merge::Always || direct.len() > SHOWN {
        direct = by_program(direct);
    }
    let direct = direct.into_iter().take(SHOWN).map(|(it, processes)| {
        let processes = if it.process.pid == 0 { 0 } else { processes };
        (it.last, api::Caller { processes, ..describe(snapshot, &it) })
    });
    let proxied = upstreams.flat_map(|Listed { upstream, config, .. }| {
        upstream.counters.rejected.all().into_iter().map(|(source, refused, last)| {
            let (address, names) = (upstream.port(), vec![config.name.clone()]);
            (
                last,
                api::Caller {
                    layer: Layer::Proxy,
                    source: Some(source),
                    address,
                    names,
                    refused,
                    ..Default::default()
                },
            )
        })
    });
    let mut all: Vec<_> = direct.chain(proxied).collect();
    all.sort_by_key(|(last, _)| std::cmp::Reverse(*last));
    let stamp = |(last, caller)| api::Caller { last: snapshot.moment.stamp(last), ..caller };
    all.into_iter().take(SHOWN).map(stamp).collect()
}

/// Adds each row to the first of its program, and counts the rows.
fn by_program(rows: Vec<(Caller, u64)>) -> Vec<(Caller, u64)> {
    let mut places = HashMap::new();
    let mut merged: Vec<(Caller, u64)> = Vec::new();
    for (it, count) in rows {
        let Process { user, cgroup, command, .. } = it.process;
        let key = (it.address, it.scope, it.source, user, cgroup, command);
        let place = *places.entry(key).or_insert(merged.len());
        match merged.get_mut(place) {
            Some((first, total)) => {
                (first.tally, *total) = (first.tally + it.tally, *total + count)
            }
            None => merged.push((it, count)),
        }
    }
    merged
}

/// Such as `curl (user nobody, build-7.service)`. The processes of one program in one job share it.
pub fn label(snapshot: &Snapshot, caller: &Caller) -> String {
    let api::Caller { command, user, cgroup, unit, source, caller, .. } =
        describe(snapshot, caller);
    let program = match source {
        Some(source) => source.to_string(),
        None if command.is_empty() => "a process".into(),
        None => command,
    };
    let job = [user.map(|user| format!("user {user}")), caller.describe(), unit.or(cgroup)];
    let job: Vec<_> = job.into_iter().flatten().filter(|part| !part.is_empty()).collect();
    if job.is_empty() { program } else { format!("{program} ({})", job.join(", ")) }
}

fn describe(snapshot: &Snapshot, caller: &Caller) -> api::Caller {
    let Caller {
        address,
        scope,
        process: Process { pid, user, cgroup, command },
        source,
        tally,
        ..
    } = *caller;
    let command = CStr::from_bytes_until_nul(bytemuck::bytes_of(&command)).unwrap_or_default();
    // A pod's users are not those of the agent's own container.
    let is_in_pod = snapshot.condition.attachment.per_pod;
    let name_user = || if is_in_pod { user.to_string() } else { users::name(user as u32) };
    let path = snapshot.cgroups.get(&cgroup).cloned().flatten();
    api::Caller {
        layer: if source.is_some() { Layer::Xdp } else { Layer::Connect },
        pid,
        command: command.to_string_lossy().into_owned(),
        user: (cgroup != 0).then(name_user),
        unit: path.as_deref().and_then(unit_of).map(String::from),
        cgroup: path,
        source,
        caller: snapshot.pods.who(scope),
        address: Some(address),
        names: snapshot
            .upstream_at(address)
            .into_iter()
            .chain(snapshot.names_of(address))
            .collect(),
        refused: tally.refused,
        steered: tally.steered,
        freed: tally.freed,
        ..Default::default()
    }
}

/// The innermost, since a user's own units lie inside `user@1000.service`.
fn unit_of(cgroup: &str) -> Option<&str> {
    cgroup.rsplit('/').find(|it| it.ends_with(".service") || it.ends_with(".scope"))
}
