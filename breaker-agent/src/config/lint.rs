//! This module warns of settings that are valid, but cannot have their effect. It is handed the
//! resolved config beside the raw file, since only what the user wrote is worth a warning.

use std::{net::SocketAddr, sync::Arc};

use breaker_core::Liveness;

use super::{
    CgroupChoice, Config, Environment, Host, Location, Scheme, Trust, Upstream, break_on_names,
    document::Problem, keys::PolicyTable, raw,
};

/// More would bury the first ones.
pub const MAX_WARNINGS: usize = 20;

/// Whether a connection to `location` would arrive at `listen`.
pub fn points_at(location: &Location, listen: SocketAddr) -> bool {
    let is_here = match &location.host {
        Host::Ip(ip) => *ip == listen.ip() || (ip.is_loopback() && listen.ip().is_unspecified()),
        Host::Name(name) => {
            name == "localhost" && (listen.ip().is_loopback() || listen.ip().is_unspecified())
        }
    };
    is_here && location.port == listen.port()
}

/// `tables` are those that its policies come from. Only what the user wrote is warned about.
pub fn upstream(upstream: &Upstream, tables: &[&PolicyTable]) -> Vec<String> {
    let written = |is_set: fn(&PolicyTable) -> bool| tables.iter().any(|table| is_set(table));
    let policies = || upstream.endpoints.iter().map(|endpoint| &endpoint.policy);
    let uses = |rule| policies().any(|policy| policy.liveness == rule);
    let has = |scheme| upstream.endpoints.iter().any(|endpoint| endpoint.location.scheme == scheme);
    let default_pool = upstream.endpoints.iter().filter(|endpoint| !endpoint.fallback).count();
    let proxied = upstream.listen.is_some();
    let speaks_http =
        proxied || (upstream.probe.is_some() && (has(Scheme::Http) || has(Scheme::Https)));
    let speaks_tls = speaks_http && has(Scheme::Https);
    let status_class = policies()
        .flat_map(|policy| break_on_names(policy.break_on))
        .find(|name| name.starts_with("http"));

    let mut warnings = Vec::new();
    if let Some(class) =
        status_class.filter(|_| !speaks_http && written(|table| table.break_on.is_some()))
    {
        warnings.push(format!("break_on has {class}, but with neither a proxy port nor an HTTP probe no status is ever seen; add listen or probe"));
    }
    let checks = [
        (
            policies().any(|policy| break_on_names(policy.break_on).is_empty())
                && upstream.probe.is_none(),
            "break_on is empty, so nothing can open its circuits; name a class, or say liveness = \"ignore\"",
        ),
        (
            !proxied
                && ((default_pool < upstream.endpoints.len() && !upstream.steer)
                    || upstream.max_in_flight.is_some()
                    || upstream.min_pool_size > 1),
            "fallback, min_pool_size and max_in_flight act only in the proxy; add listen, or for a fallback steer = true",
        ),
        (
            proxied && upstream.min_pool_size > default_pool,
            "min_pool_size is above the number of endpoints, so any fallback is always in use; lower it",
        ),
        (
            upstream.trust != Trust::default() && !speaks_tls,
            "ca_file or cert_file is used only when the proxy or a probe speaks to an https:// endpoint",
        ),
        (
            !proxied
                && (upstream.access_log
                    || upstream.slow_start.is_some()
                    || upstream.retry_budget_percent.is_some()),
            "access_log, slow_start and retry_budget_percent act only in the proxy; add listen",
        ),
        (
            written(|table| table.leaky.threshold.is_some() || table.leaky.rate.is_some())
                && !uses(Liveness::Leaky)
                && !written(|table| table.liveness.is_some()),
            "the leaky settings need liveness = \"leaky\"",
        ),
        (
            written(|table| table.leaky.capacity.is_some() && table.leaky.threshold.is_none()),
            "leaky.capacity only limits leaky.threshold, which is what opens the circuit; set that",
        ),
        (
            written(|table| table.rate.failure_percent.is_some() || table.rate.window.is_some())
                && !uses(Liveness::Rate)
                && !written(|table| table.liveness.is_some()),
            "the rate settings need liveness = \"rate\"",
        ),
        (
            tables.iter().any(|table| {
                raw::get(&table.max_reset_timeout)
                    .zip(raw::get(&table.reset_timeout))
                    .is_some_and(|(most, first)| most.0 < first.0)
            }),
            "max_reset_timeout is below reset_timeout, so there is no backoff; raise it",
        ),
    ];
    warnings.extend(
        checks.into_iter().filter(|(applies, _)| *applies).map(|(_, message)| message.to_owned()),
    );
    if upstream.steer {
        warnings.extend(steering(upstream));
    }
    warnings
}

/// A steered client speaks to the new endpoint exactly as it would have to the old one.
fn steering(upstream: &Upstream) -> Option<String> {
    let first = &upstream.endpoints.first()?.location;
    let differing = |differs: fn(&Location, &Location) -> bool| {
        upstream
            .endpoints
            .iter()
            .map(|endpoint| &endpoint.location)
            .find(|other| differs(first, other))
    };
    fn speaks_tls(location: &Location) -> bool {
        location.scheme == Scheme::Https || (location.scheme == Scheme::Tcp && location.port == 443)
    }
    let (other, why) = if let Some(other) = differing(|a, b| speaks_tls(a) != speaks_tls(b)) {
        (
            other,
            "only one of them speaks TLS, so a steered client will fail; list endpoints of one kind",
        )
    } else if let Some(other) = differing(|a, b| speaks_tls(a) && a.host != b.host) {
        (
            other,
            "a steered client checks the certificate for the name that it asked for, so TLS will fail unless each one's certificate has both names",
        )
    } else {
        let other = differing(|a, b| a.base != b.base)?;
        (
            other,
            "a steered client asks for the same path on both; use the proxy, or endpoints with one path",
        )
    };
    Some(format!("steer may send clients of {} to {}: {why}", first.label, other.label))
}

/// Whoever sets `BREAKER_ENABLED=false` may think that nothing is stopped any more.
pub fn switch(config: &Config, environment: &Environment) -> Option<Problem> {
    let (variable, enabled) =
        environment.setting::<bool>(&["BREAKER_ENABLED", "NORA_CB_ENABLED"]).ok()??;
    let enforces = |upstream: &&Arc<Upstream>| {
        upstream.endpoints.iter().any(|endpoint| endpoint.policy.enabled)
    };
    let upstream = config.upstreams.iter().find(enforces).map(Arc::as_ref);
    upstream.filter(|_| !enabled && !config.observe_only).map(|Upstream { name, .. }| {
        Problem::anywhere(format!(
            "{variable} is false, but an override still enforces for {name}; to stop nothing at all, set BREAKER_OBSERVE_ONLY=true"
        ))
    })
}

pub fn whole(config: &Config, file: &raw::File) -> Vec<Problem> {
    let mut warnings = Vec::new();
    let kernel = &config.kernel;
    let hookless = kernel.cgroup == Some(CgroupChoice::Off);
    if let Some(place) = file.kernel.discover.as_ref().filter(|_| kernel.discover && hookless) {
        warnings.push(Problem::at(
            place,
            "discovery learns from a cgroup's connections, and cgroup is \"off\"",
        ));
    }
    if let Some(place) = &file.kernel.never_refuse
        && !kernel.names
        && kernel.never_refuse.names.iter().any(|pattern| pattern.name.starts_with('*'))
    {
        warnings.push(Problem::at(
            place,
            "a name with * matches only learnt names; remove names = false",
        ));
    }
    if let Some(place) = file
        .kubernetes
        .quorum
        .as_ref()
        .filter(|_| kernel.cgroup.as_ref().is_some_and(|choice| *choice != CgroupChoice::Pods))
    {
        warnings.push(Problem::at(place, "applies only with cgroup = \"pods\""));
    }
    for upstream in &config.upstreams {
        let name = &upstream.name;
        if hookless && upstream.listen.is_none() && upstream.probe.is_none() {
            let message = format!(
                "upstream {name} has no proxy port and no probe, and cgroup is \"off\", so nothing can open its circuits"
            );
            warnings.push(Problem::anywhere(message));
        }
        if hookless && upstream.steer {
            let message =
                format!("upstream {name}: steer acts in the kernel, and cgroup is \"off\"");
            warnings.push(Problem::anywhere(message));
        }
        for location in upstream.endpoints.iter().map(|endpoint| &endpoint.location) {
            if matches!(location.host, Host::Ip(ip) if kernel.never_refuse.covers((ip, location.port).into()))
            {
                let message = format!(
                    "upstream {name}: the kernel never refuses {}; see never_refuse",
                    location.label
                );
                warnings.push(Problem::anywhere(message));
            }
        }
    }
    warnings
}
