//! Asks one mirror for its URL, and judges the status. The body is never read.

use std::time::Duration;

use hyper::{StatusCode, Uri, header::HeaderValue};
use hyper_util::client::proxy::matcher::Matcher;

use crate::{
    config::{Environment, Location, Scheme},
    net::{self, Failure},
    timer::within,
};

pub struct Checker {
    proxies: Matcher,
    patience: Duration,
}

impl Checker {
    /// It takes the way that the tools take: through the company's proxy, unless `NO_PROXY` says otherwise.
    pub fn new(environment: &Environment, patience: Duration) -> Self {
        let get = |name: &str| {
            environment.get(name).or(environment.get(&name.to_uppercase())).unwrap_or_default()
        };
        let proxies = Matcher::builder()
            .all(get("all_proxy"))
            .http(get("http_proxy"))
            .https(get("https_proxy"))
            .no(get("no_proxy"));
        Self { proxies: proxies.build(), patience }
    }

    /// Why the mirror is ruled out, if it is. What we cannot judge is left to the tool.
    pub async fn fault_of(&self, mirror: &Location) -> Option<String> {
        let scheme = if mirror.scheme == Scheme::Https { "https" } else { "http" };
        let origin: Uri = format!("{scheme}://{}", mirror.authority).parse().ok()?;
        let via = match self.proxies.intercept(&origin) {
            Some(proxy) => Some(plain_proxy(proxy.uri(), proxy.basic_auth())?),
            None => None,
        };
        match within(self.patience, status_of(mirror, via.as_ref())).await {
            None => Some(format!("no answer within {:?}", self.patience)),
            Some(Ok(status)) => (status.is_server_error()
                || status == StatusCode::TOO_MANY_REQUESTS)
                .then(|| format!("HTTP {}", status.as_u16())),
            // The server is there, and the tool may have the certificate or protocol that it wants.
            Some(Err(Failure::Unwelcome(_) | Failure::NoProtocol)) => None,
            Some(Err(failure)) => Some(failure.to_string()),
        }
    }
}

/// `None` for a SOCKS or TLS proxy, which we cannot speak to.
fn plain_proxy(uri: &Uri, credentials: Option<&HeaderValue>) -> Option<Location> {
    let proxy = Location::parse(&uri.to_string(), &Environment::default()).ok()?;
    (proxy.scheme == Scheme::Http)
        .then(|| Location { authorization: credentials.cloned(), ..proxy })
}

async fn status_of(mirror: &Location, via: Option<&Location>) -> Result<StatusCode, Failure> {
    match net::get(mirror, via, true).await {
        // The tool may trust an authority that we do not know. A server that we cannot verify is
        // still asked, but is shown neither the credentials nor the path, which may hold a token.
        Err(Failure::Untrusted(_)) => {
            let bare = Location { base: String::new(), authorization: None, ..mirror.clone() };
            net::get(&bare, via, false).await
        }
        answer => answer,
    }
}
