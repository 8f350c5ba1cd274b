//! Single requests, each on a connection of its own: JSON to the webhook, and a GET to a mirror.

use std::{net::SocketAddr, os::fd::AsRawFd, time::Duration};

use http_body_util::Full;
use hyper::{
    Request, StatusCode,
    body::Bytes,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST, PROXY_AUTHORIZATION, USER_AGENT},
    http::request,
};

use super::{
    dial::{dial, in_order},
    dialer::Dialer,
    failure::Failure,
    sender::Sender,
    tls::{Offer, Tls},
    tunnel,
};
use crate::config::{Host, Location, Scheme, Trust, Webhook};

pub const AGENT: &str = concat!("breaker-agent/", env!("CARGO_PKG_VERSION"));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Posts `json`, and returns the answer's status.
pub async fn post(dialer: &Dialer, to: &Webhook, json: Bytes) -> Result<StatusCode, Failure> {
    let request = Request::post(to.path.clone()).header(CONTENT_TYPE, "application/json");
    send(dialer, (&to.server, to.via.as_deref()), true, request, json).await
}

/// The status of the URL itself, `via` a company's proxy or directly. The body is not read.
pub async fn get(
    url: &Location,
    via: Option<&Location>,
    verified: bool,
) -> Result<StatusCode, Failure> {
    let request = match via.filter(|_| url.scheme == Scheme::Http) {
        None => Request::get(format!("{}/", url.base)),
        // A proxy takes plain HTTP in absolute form (RFC 9112, section 3.2.2).
        Some(proxy) => proxy.authorization.iter().fold(
            Request::get(format!("http://{}{}/", url.authority, url.base)),
            |request, credentials| request.header(PROXY_AUTHORIZATION, credentials),
        ),
    };
    send(&Dialer(None), (url, via), verified, request, Bytes::new()).await
}

async fn send(
    dialer: &Dialer,
    (server, via): (&Location, Option<&Location>),
    verified: bool,
    request: request::Builder,
    body: Bytes,
) -> Result<StatusCode, Failure> {
    let hop = via.unwrap_or(server);
    let addresses = match &hop.host {
        Host::Ip(ip) => vec![SocketAddr::new(*ip, hop.port)],
        Host::Name(name) => {
            let found = tokio::net::lookup_host((name.as_str(), hop.port)).await;
            found.map_err(|_| Failure::NoSuchName)?.collect()
        }
    };
    let (mut stream, _) =
        dial(dialer, &in_order(addresses, None, |_| false), CONNECT_TIMEOUT).await?;
    if let Some(proxy) = via.filter(|_| server.scheme == Scheme::Https) {
        stream = tunnel::open(stream, proxy, server).await?;
    }
    let socket = stream.as_raw_fd();
    let mut sender = if server.scheme == Scheme::Https {
        let (tls, offer) = (Tls::with(&Trust::default()), Offer { http2: false, verified });
        Sender::start(tls.connect(stream, &server.host, offer).await?, socket, false).await?
    } else {
        Sender::start(stream, socket, false).await?
    };
    let mut request = request.header(HOST, server.authority.as_str()).header(USER_AGENT, AGENT);
    if let Some(credentials) = &server.authorization {
        request = request.header(AUTHORIZATION, credentials);
    }
    let request =
        request.body(Full::new(body)).map_err(|error| Failure::Local(error.to_string()))?;
    let response = sender.send(request).await;
    Ok(response.map_err(|error| sender.meter().failure(&error.into_error()))?.status())
}
