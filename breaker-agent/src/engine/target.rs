//! What an operator means by a target.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use super::{ControlError, Endpoint, State, registry::Listed};
use crate::config::{Environment, Host, Location, nearest, redact};

/// An address, or some endpoints with their addresses.
pub struct Selection<'a> {
    /// The target, tidied and without credentials.
    pub name: String,
    pub address: Option<SocketAddr>,
    pub endpoints: Vec<(&'a Listed, &'a Arc<Endpoint>)>,
}

impl State {
    /// Besides `name`, `name:url` and `ip:port`, takes what an application's error message shows:
    /// a bare URL or host.
    pub(super) fn select(&self, target: &str) -> Result<Selection<'_>, ControlError> {
        let target = target.trim();
        if let Ok(address) = target.parse::<SocketAddr>() {
            let address = SocketAddr::new(address.ip().to_canonical(), address.port());
            return Ok(Selection {
                name: address.to_string(),
                address: Some(address),
                endpoints: Vec::new(),
            });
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
        let all = || {
            self.registry
                .listed()
                .flat_map(|listed| listed.endpoints.iter().map(move |endpoint| (listed, endpoint)))
        };
        let mut endpoints: Vec<_> = all().filter(by_name).collect();
        if endpoints.is_empty() {
            endpoints.extend(all().filter(by_host));
        }
        if endpoints.is_empty() {
            let known = all()
                .flat_map(|(listed, endpoint)| [listed.config.name.as_str(), &endpoint.target]);
            let hint = nearest(&redact(target), known).map_or(
                "a target is a name, name:url or ip:port, as `status` lists them".into(),
                |name| format!("did you mean {name}?"),
            );
            return Err(ControlError::UnknownTarget(format!(
                "no upstream or endpoint is called {:?}; {hint}",
                redact(target)
            )));
        }
        Ok(Selection { name: redact(target), address: None, endpoints })
    }

    pub(super) fn addresses_in(&self, selection: &Selection<'_>) -> BTreeSet<SocketAddr> {
        let listed = selection
            .endpoints
            .iter()
            .flat_map(|(_, endpoint)| self.breaker.addresses_of(endpoint.id));
        listed.copied().chain(selection.address).collect()
    }
}
