//! This module reads the company's proxy from `HTTPS_PROXY` and `NO_PROXY`. It is handed an
//! endpoint, and says whether the agent must reach it through that proxy.

use hyper_util::client::proxy::matcher::Matcher;

use super::{
    environment::Environment,
    location::{Location, Scheme},
};

pub struct ForwardProxy {
    /// `None` if the variable names a kind of proxy that the agent cannot use.
    location: Option<Location>,
    /// It is asked only whether a host is in `NO_PROXY`.
    exceptions: Matcher,
}

impl ForwardProxy {
    /// Returns `None` if no proxy is set. As in curl, a variable in lower case wins.
    pub fn of(environment: &Environment) -> Option<Self> {
        let get = |name: &str| environment.get(&name.to_lowercase()).or(environment.get(name));
        let url = get("HTTPS_PROXY")?;
        let url = if url.contains("://") { url.into() } else { format!("http://{url}") };
        let location = Location::parse(&url, &Environment::default()).ok();
        let location = location.filter(|location| location.scheme == Scheme::Http);
        let exceptions =
            Matcher::builder().https("http://proxy").no(get("NO_PROXY").unwrap_or_default());
        Some(Self { location, exceptions: exceptions.build() })
    }

    /// Returns the proxy if the endpoint is to be reached through it. One that cannot be used is an
    /// error, since dialling directly would take traffic off the way that it was meant to go.
    pub fn for_endpoint(&self, endpoint: &Location) -> Result<Option<Box<Location>>, &'static str> {
        let uri = format!("https://{}", endpoint.authority).parse().ok();
        let is_intercepted = uri.is_some_and(|uri| self.exceptions.intercept(&uri).is_some());
        if endpoint.scheme != Scheme::Https || !is_intercepted {
            return Ok(None);
        }
        let location = self.location.clone().ok_or(
            "HTTPS_PROXY is not an http:// URL, so the agent cannot use it; \
             mend it, or name the host in NO_PROXY to dial it directly",
        )?;
        Ok(Some(location.into()))
    }
}
