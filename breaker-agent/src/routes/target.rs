//! What an operator means by a target.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use breaker_core::{Tables, Target};

use super::{
    catalog::{Catalog, Listed},
    directory::Directory,
    endpoint::Endpoint,
};
use crate::config::{Environment, Host, Location, nearest, redact, redact_target};

/// Some addresses, or some endpoints with their addresses.
pub struct Selection<'a> {
    /// The target, tidied and without credentials.
    pub name: String,
    /// The addresses that were named apart from any endpoint.
    pub bare: Vec<SocketAddr>,
    pub endpoints: Vec<(&'a Listed, &'a Arc<Endpoint>)>,
}

impl Selection<'_> {
    pub fn addresses(&self, tables: &Tables) -> BTreeSet<SocketAddr> {
        let listed = self.endpoints.iter().flat_map(|(_, it)| tables.addresses_of(it.id));
        listed.chain(&self.bare).copied().collect()
    }

    /// The circuits that a command is given to.
    pub fn targets(&self) -> impl Iterator<Item = Target> {
        let endpoints = self.endpoints.iter().map(|(_, it)| Target::Endpoint(it.id));
        endpoints.chain(self.bare.iter().copied().map(Target::Address))
    }

    /// The same circuits, by names that outlast a restart.
    pub fn circuits(&self) -> Vec<String> {
        let endpoints = self.endpoints.iter().map(|(_, it)| it.target.clone());
        endpoints.chain(self.bare.iter().map(SocketAddr::to_string)).collect()
    }
}

/// Besides `name`, `name:url` and `ip:port`, takes what an application's error message shows: a
/// bare URL or host. The error is a sentence for the operator.
pub fn select<'a>(
    catalog: &'a Catalog,
    tables: &Tables,
    directory: &Directory,
    target: &str,
) -> Result<Selection<'a>, String> {
    // `status` prints an address with its name, as `name (ip:port)`.
    let printed = target.trim().strip_suffix(')').and_then(|rest| rest.split_once(" ("));
    let target = printed.map_or(target.trim(), |(_, address)| address);
    if let Ok(address) = target.parse::<SocketAddr>() {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let (name, endpoints) = (address.to_string(), Vec::new());
        return Ok(Selection { name, bare: vec![address], endpoints });
    }
    let locate = |text: &str| Location::parse(&redact(text), &Environment::default()).ok();
    let (name, url) =
        target.split_once(':').map_or((target, None), |(name, url)| (name, Some(url)));
    // A label that holds `${NAME}` does not parse, and is compared as it is.
    let label = url.map(|url| locate(url).map_or(url.to_owned(), |location| location.label));
    let by_name = |(listed, endpoint): &(&Listed, &Arc<Endpoint>)| {
        listed.config.name.to_lowercase() == name.to_lowercase()
            && label.as_ref().is_none_or(|label| *label == endpoint.connector.location.label)
    };
    let place = locate(target);
    let by_host = |(_, endpoint): &(&Listed, &Arc<Endpoint>)| {
        let own = &endpoint.connector.location;
        match (&place, &own.host) {
            (Some(place), _) => place.host == own.host && place.port == own.port,
            (None, Host::Name(host)) => host.eq_ignore_ascii_case(target),
            (None, Host::Ip(ip)) => target.parse() == Ok(*ip),
        }
    };
    let mut endpoints: Vec<_> = catalog.endpoints().filter(by_name).collect();
    if endpoints.is_empty() {
        endpoints.extend(catalog.endpoints().filter(by_host));
    }
    if endpoints.is_empty()
        && let Some(bare) = unlisted(tables, directory, place.as_ref(), target)
    {
        return Ok(Selection { name: redact(target), bare, endpoints });
    }
    if endpoints.is_empty() {
        let known = catalog.endpoints().flat_map(|(listed, it)| [&*listed.config.name, &it.target]);
        let hint = nearest(&redact(target), known).map_or(
            "a target is a name, name:url, ip:port, a host name, a Service or a pod, as `status` lists them".into(),
            |name| format!("did you mean {name}?"),
        );
        return Err(format!("no upstream or endpoint is called {:?}; {hint}", redact(target)));
    }
    Ok(Selection { name: redact_target(target), bare: Vec::new(), endpoints })
}

/// The addresses of a name that a guarded program has looked up, or else of a Service or a backend's
/// pod. Without a
/// port, a learnt name has those that have a circuit.
fn unlisted(
    tables: &Tables,
    directory: &Directory,
    place: Option<&Location>,
    target: &str,
) -> Option<Vec<SocketAddr>> {
    let (name, port) = match place {
        Some(Location { host: Host::Name(name), port, .. }) => (name.clone(), Some(*port)),
        _ => (target.to_lowercase(), None),
    };
    let name = name.trim_end_matches('.');
    let ips: BTreeSet<_> = tables.addresses_named(name).collect();
    let on_ports = |&ip| match port {
        Some(port) => vec![SocketAddr::new(ip, port)],
        None => tables.circuits_at(ip).collect(),
    };
    if !ips.is_empty() {
        return Some(ips.iter().flat_map(on_ports).collect());
    }
    let of_service = directory.named(name).map(|service| service.addresses.clone());
    let addresses = of_service.or_else(|| directory.backend_named(name))?.into_iter();
    Some(addresses.filter(|at| port.is_none_or(|port| port == at.port())).collect())
}
