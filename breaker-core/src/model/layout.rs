//! Follows what there is to guard: the config, DNS, pods, Services and the operators' commands.
//! These decide which addresses have records, and under which policy.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::{
    edits::{Edits, uses_rate},
    services,
};
use crate::{
    Command, HostPattern, Layout, Pod, PodId, Scope, ServicePort, Target, Time, address::Address,
    tables::Settings, upstream::Links,
};

/// Replaces the layout. An endpoint whose id remains keeps its circuit.
pub(super) fn configure(edits: &mut Edits, layout: Layout, now: Time) {
    let Layout { upstreams, defaults, discover, never_refuse, quorum, gateway, .. } = layout;
    let Layout { steer_within_names, max_waits, keeps_outages, .. } = layout;
    let tables = &mut edits.tables;
    let with_own_limit = max_waits.iter().filter_map(|(pattern, _)| match pattern {
        HostPattern::Name(name) => Some(name),
        HostPattern::Range(_) => None,
    });
    tables.names.pin(never_refuse.names.iter().chain(with_own_limit));
    tables.outages.keep_ended(keeps_outages);
    let (discovery, paused) = (Arc::new(defaults.for_unlisted()), tables.is_paused());
    let settings = Settings {
        discovery,
        discover,
        never_refuse,
        max_waits,
        gateway,
        steer_within_names,
        paused,
    };
    let touches_all = (tables.settings != settings) | tables.quorum.set_size(quorum);
    tables.settings = settings;

    let (old, new) = tables.upstreams.configure(upstreams, &mut edits.seeds, now);
    edits.planner.on_configured(tables);
    edits.sampled.retain(|target| matches!(target, Target::Address(_)));
    let sampled = tables.upstreams.endpoints().filter(|(_, endpoint)| uses_rate(&endpoint.circuit));
    edits.sampled.extend(sampled.map(|(id, _)| Target::Endpoint(id)));
    if touches_all {
        edits.touch_all();
    }
    relink(edits, old, new, now);
    for at in edits.tables.discovered().collect::<Vec<_>>() {
        adopt_policy(edits, at, now);
    }
}

/// These endpoints' names now resolve to these addresses.
pub(super) fn on_resolved(edits: &mut Edits, answers: Links, now: Time) {
    let upstreams = &mut edits.tables.upstreams;
    let before = answers.iter().map(|(id, new)| (*id, upstreams.set_addresses(*id, new.clone())));
    let before = before.collect();
    relink(edits, before, answers, now);
}

/// Moves endpoints from their old addresses to their new ones. An address goes with the last of its
/// endpoints, unless another has taken it up in the same step.
fn relink(edits: &mut Edits, old: Links, new: Links, now: Time) {
    let mut affected = BTreeSet::new();
    for (id, addresses) in old {
        for &at in &addresses {
            edits.address(at).into_iter().for_each(|address| address.unlink(id));
        }
        affected.extend(addresses);
    }
    for (id, addresses) in new {
        let Some(circuit) = edits.tables.endpoint_circuit(id) else { continue };
        let policy = circuit.policy().clone();
        for &at in &addresses {
            let make = || Address::new(policy.clone(), edits.seeds.u64(..), now);
            edits.tables.addresses.link(at, id, make);
        }
        affected.extend(addresses);
        edits.planner.touch_endpoint(id);
    }
    // Whoever is steered from may have lost its target, or gained one.
    edits.touched.extend(edits.steering.addresses());
    for at in affected {
        if edits.tables.endpoints_at(at).next().is_none() {
            edits.tables.addresses.remove(at);
        }
        adopt_policy(edits, at, now);
    }
}

/// An address takes the most lenient policy of its endpoints.
fn adopt_policy(edits: &mut Edits, at: SocketAddr, now: Time) {
    let tables = &edits.tables;
    let policy = tables
        .endpoints_at(at)
        .filter_map(|id| Some(tables.endpoint_circuit(id)?.policy().clone()))
        .reduce(|a, b| if a == b { a } else { Arc::new(a.most_lenient(&b)) })
        .unwrap_or_else(|| tables.unlisted_policy(at).clone());
    if let Some(address) = edits.address(at) {
        address.set_policy(&policy, now);
    }
}

/// A pod has been enrolled or has changed its mode, or with `None` is gone.
pub(super) fn on_pod(edits: &mut Edits, id: PodId, pod: Option<Pod>) {
    let (tables, scope) = (&mut edits.tables, Scope::Pod(id));
    let met = tables.addresses.iter().filter(|(_, address)| address.health(scope).is_some());
    let met: Vec<_> = met.map(|(at, _)| at).collect();
    edits.touched.extend(&met);
    let Some(pod) = pod else {
        tables.quorum.remove(id);
        tables.cluster.remove_pod(id);
        return met.into_iter().for_each(|at| tables.addresses.remove_scope(at, scope));
    };
    tables.quorum.add(pod);
}

/// These ports of ClusterIPs are new or have changed, or with `None` are gone.
pub(super) fn on_services(
    edits: &mut Edits,
    ports: Vec<(SocketAddr, Option<Arc<ServicePort>>)>,
    now: Time,
) {
    for (at, port) in ports {
        let backends = edits.tables.cluster.trouble(at).map(|it| it.port().backends.clone());
        services::set_port(edits, at, port, now);
        backends.into_iter().flatten().chain([at]).for_each(|at| adopt_policy(edits, at, now));
    }
}

/// A guarded program has looked a name up, which may exempt its addresses or give them equals.
pub(super) fn on_named(edits: &mut Edits, name: &str, addresses: &[IpAddr], now: Time) {
    edits.tables.names.learn(name, addresses, now);
    edits.touched.extend(addresses.iter().flat_map(|&ip| edits.tables.circuits_at(ip)));
}

/// Carries out an operator's command, unless [`crate::Tables::check`] has an objection.
pub(super) fn on_command(edits: &mut Edits, target: Target, command: Command, now: Time) {
    if edits.tables.check(target, command).is_err() {
        return;
    }
    let (addresses, command) = match target {
        Target::Address(at) => {
            edits.discover(at, now);
            services::on_command(edits, at, now);
            (vec![at], command)
        }
        Target::Endpoint(id) => {
            edits.change_endpoint(id, now, |circuit| circuit.on_command(command, now));
            if matches!(command, Command::ForceOpen(_)) {
                return;
            }
            (edits.tables.addresses_of(id).to_vec(), Command::Reset)
        }
    };
    for at in addresses {
        edits.address(at).into_iter().for_each(|address| address.on_command(command, now));
    }
}
