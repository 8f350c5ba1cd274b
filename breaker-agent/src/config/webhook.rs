//! The URL that transitions are posted to. Its path and query are often the secret, so no message
//! repeats any part of it.

use hyper::http::uri::PathAndQuery;
use toml::Spanned;

use super::{Environment, Location, Scheme, document::Problem, forward_proxy::ForwardProxy};

#[derive(Clone, PartialEq)]
pub struct Webhook {
    /// Its host and credentials, without the path.
    pub server: Location,
    pub path: PathAndQuery,
    /// The company's proxy, if the server is reached through one.
    pub via: Option<Box<Location>>,
}

impl Webhook {
    /// Whether the URL is that of Alertmanager's API, which takes alerts and not events.
    pub fn is_alertmanager(&self) -> bool {
        self.path.path().trim_end_matches('/').ends_with("/api/v2/alerts")
    }
}

impl std::fmt::Debug for Webhook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Webhook(..)")
    }
}

pub fn resolve(place: &Spanned<String>, environment: &Environment) -> Result<Webhook, Problem> {
    let text = environment
        .expand(place.get_ref().trim(), str::to_owned)
        .map_err(|why| Problem::at(place, why))?;
    let parse = || {
        let url = url::Url::parse(&text).ok()?;
        let (server, path) = (&url[..url::Position::BeforePath], &url[url::Position::BeforePath..]);
        let server = Location::parse(server, &Environment::default()).ok();
        let server = server.filter(|server| server.scheme != Scheme::Tcp)?;
        Some((server, path.parse().ok()?))
    };
    let (server, path) = parse().ok_or_else(|| {
        Problem::at(place, "that is no http or https URL; write \"https://hooks.example.com/path\"")
    })?;
    let via = ForwardProxy::of(environment).map_or(Ok(None), |proxy| proxy.for_endpoint(&server));
    Ok(Webhook { via: via.map_err(|why| Problem::at(place, why))?, server, path })
}
