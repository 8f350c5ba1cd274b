//! The company's proxy, from `HTTPS_PROXY` and `NO_PROXY`.

use hyper_util::client::proxy::matcher::Matcher;

use super::{
    document::Problem,
    environment::Environment,
    location::{Location, Scheme},
};

pub struct ForwardProxy {
    location: Location,
    /// It is asked only whether a host is in `NO_PROXY`.
    exceptions: Matcher,
}

impl ForwardProxy {
    /// As in curl, a variable in lower case wins. A value that cannot be used is only warned about,
    /// since it was set for other programs too.
    pub fn of(environment: &Environment, warnings: &mut Vec<Problem>) -> Option<Self> {
        let get = |name: &str| environment.get(&name.to_lowercase()).or(environment.get(name));
        let url = get("HTTPS_PROXY")?;
        let url = if url.contains("://") { url.into() } else { format!("http://{url}") };
        let location = Location::parse(&url, &Environment::default()).ok();
        let Some(location) = location.filter(|it| it.scheme == Scheme::Http) else {
            let message = "HTTPS_PROXY is not an http:// URL, so endpoints are dialled directly";
            warnings.push(Problem::anywhere(message));
            return None;
        };
        let exceptions =
            Matcher::builder().https("http://proxy").no(get("NO_PROXY").unwrap_or_default());
        Some(Self { location, exceptions: exceptions.build() })
    }

    pub fn for_endpoint(&self, endpoint: &Location) -> Option<Box<Location>> {
        let uri = format!("https://{}", endpoint.authority).parse().ok()?;
        let applies = endpoint.scheme == Scheme::Https && self.exceptions.intercept(&uri).is_some();
        applies.then(|| self.location.clone().into())
    }
}
