//! One JSON request to the webhook, on a connection of its own.

use std::{net::SocketAddr, os::fd::AsRawFd, time::Duration};

use http_body_util::Full;
use hyper::{
    Request, StatusCode,
    body::Bytes,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST, USER_AGENT},
};

use super::{
    dial::{dial, in_order},
    dialer::Dialer,
    failure::Failure,
    sender::Sender,
    tls::{Offer, Tls},
    tunnel,
};
use crate::config::{Host, Scheme, Trust, Webhook};

pub const AGENT: &str = concat!("breaker-agent/", env!("CARGO_PKG_VERSION"));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn post(dialer: &Dialer, to: &Webhook, json: Bytes) -> Result<StatusCode, Failure> {
    let Webhook { server, path, via } = to;
    let hop = via.as_deref().unwrap_or(server);
    let addresses = match &hop.host {
        Host::Ip(ip) => vec![SocketAddr::new(*ip, hop.port)],
        Host::Name(name) => {
            let found = tokio::net::lookup_host((name.as_str(), hop.port)).await;
            found.map_err(|_| Failure::NoSuchName)?.collect()
        }
    };
    let (mut stream, _) =
        dial(dialer, &in_order(addresses, None, |_| false), CONNECT_TIMEOUT).await?;
    if let Some(proxy) = via {
        stream = tunnel::open(stream, proxy, server).await?;
    }
    let socket = stream.as_raw_fd();
    let mut sender = if server.scheme == Scheme::Https {
        let (tls, offer) = (Tls::with(&Trust::default()), Offer { http2: false, verified: true });
        Sender::start(tls.connect(stream, &server.host, offer).await?, socket, false).await?
    } else {
        Sender::start(stream, socket, false).await?
    };
    let mut request = Request::post(path.clone())
        .header(HOST, server.authority.as_str())
        .header(USER_AGENT, AGENT)
        .header(CONTENT_TYPE, "application/json");
    if let Some(credentials) = &server.authorization {
        request = request.header(AUTHORIZATION, credentials);
    }
    let request =
        request.body(Full::new(json)).map_err(|error| Failure::Local(error.to_string()))?;
    let response = sender.send(request).await;
    Ok(response.map_err(|error| sender.meter().failure(&error.into_error()))?.status())
}
