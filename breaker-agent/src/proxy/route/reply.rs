//! This module builds the responses that the proxy gives by itself. Each is plain text, and has a
//! `Proxy-Status` header (RFC 9209) that tells it from an endpoint's.

use std::{net::IpAddr, sync::atomic::Ordering::Relaxed};

use hyper::{
    HeaderMap, Response, StatusCode,
    body::Bytes,
    header::{CONTENT_TYPE, HeaderName, HeaderValue, RETRY_AFTER},
};

use super::payload::Payload;
use crate::{
    clock, english,
    net::Failure,
    routes::{Endpoint, Route, Upstream},
};

const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");
const PLAIN_TEXT: HeaderValue = HeaderValue::from_static("text/plain; charset=utf-8");
const UNAVAILABLE: HeaderValue =
    HeaderValue::from_static("breaker-agent; error=destination_unavailable");
const LIMIT_REACHED: HeaderValue =
    HeaderValue::from_static("breaker-agent; error=connection_limit_reached");

/// It is written as the connection is accepted, before any HTTP is read.
pub const TOO_MANY_CONNECTIONS: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\n\
    proxy-status: breaker-agent; error=connection_limit_reached\r\n\
    retry-after: 1\r\nconnection: close\r\ncontent-type: text/plain\r\ncontent-length: 45\r\n\r\n\
    breaker-agent is at limits.max_connections.\r\n";

/// No endpoint is usable. `spare` is a map whose memory can be used again.
pub fn reject(
    upstream: &Upstream,
    route: &Route,
    client: IpAddr,
    spare: HeaderMap,
) -> Response<Payload> {
    let now = clock::now();
    upstream.counters.rejected.note(client, now);
    upstream.counters.stops.proxy.stopped.fetch_add(1, Relaxed);
    let blocked = route.rotation.blocked.as_ref();
    let text = route.rejection.get_or_init(|| match blocked {
        Some(blocked) => format!(
            "circuit open for {}: {}\n",
            blocked.endpoint.target,
            english::cause(&blocked.cause)
        )
        .into(),
        None => {
            format!("circuit half-open for {}: a trial is under way\n", route.config.name).into()
        }
    });
    let mut response = plain(StatusCode::SERVICE_UNAVAILABLE, UNAVAILABLE, text.clone(), spare);
    response
        .headers_mut()
        .insert(RETRY_AFTER, blocked.map_or(1, |blocked| blocked.retry_after(now)).into());
    response
}

/// Answers a request beyond the upstream's `max_in_flight`.
pub fn shed(upstream: &Upstream, route: &Route) -> Response<Payload> {
    upstream.counters.shed.fetch_add(1, Relaxed);
    let text = format!("upstream {} is at its max_in_flight\n", route.config.name);
    let mut response =
        plain(StatusCode::SERVICE_UNAVAILABLE, LIMIT_REACHED, text.into(), HeaderMap::new());
    response.headers_mut().insert(RETRY_AFTER, 1.into());
    response
}

/// Answers a request that failed, and names the endpoint if it got as far as one.
pub fn failure(failure: &Failure, endpoint: Option<&Endpoint>) -> Response<Payload> {
    let (status, error) = failure.answer();
    let text = endpoint
        .map_or(format!("{failure}\n"), |endpoint| format!("{}: {failure}\n", endpoint.target));
    let proxy_status =
        format!("breaker-agent; error={error}").parse().expect("an error type is a token");
    plain(status, proxy_status, text.into(), HeaderMap::new())
}

fn plain(
    status: StatusCode,
    proxy_status: HeaderValue,
    text: Bytes,
    mut headers: HeaderMap,
) -> Response<Payload> {
    headers.clear();
    headers.insert(CONTENT_TYPE, PLAIN_TEXT);
    headers.insert(PROXY_STATUS, proxy_status);
    let mut response = Response::new(text.into());
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}
