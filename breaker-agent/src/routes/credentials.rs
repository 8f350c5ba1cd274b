//! This module keeps clients' credentials from a fallback that may be somebody else's server. A
//! secret can have any name, such as `X-Api-Key` or `PRIVATE-TOKEN`, so a list of headers to remove
//! would never be complete. Only the standard headers that are known to carry none are let through.

use hyper::{HeaderMap, header::HeaderName};

use crate::config::{Location, Upstream};

/// `Referer` is left out since it may hold a token in its query, and `Sec-WebSocket-Protocol` since
/// browsers, which can set no other header on a WebSocket, send bearer tokens in it.
const HARMLESS: &[&[&str]] = &[
    // These say which form of the resource is wanted.
    &["accept", "accept-charset", "accept-encoding", "accept-language", "prefer", "user-agent"],
    // These are for ranges, conditions and caches.
    &["range", "if-range", "if-match", "if-none-match", "if-modified-since", "if-unmodified-since"],
    &["cache-control", "pragma", "date", "last-event-id", "idempotency-key", "priority"],
    // These describe the body. A registry's chunked upload needs `Content-Range`.
    &["content-type", "content-length", "content-encoding", "content-language", "content-range"],
    &["content-md5", "content-digest", "repr-digest", "digest"],
    // The proxy has written or checked these itself.
    &["host", "connection", "upgrade", "te", "expect", "via"],
    &["x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"],
    // CORS, WebSocket, gRPC and git do not work without these.
    &["origin", "access-control-request-method", "access-control-request-headers"],
    &["sec-websocket-key", "sec-websocket-version", "sec-websocket-extensions"],
    &["grpc-timeout", "grpc-encoding", "grpc-accept-encoding", "grpc-message-type"],
    &["git-protocol"],
];

/// Removes every header that may hold a secret.
pub fn remove(headers: &mut HeaderMap) {
    let is_harmless =
        |name: &HeaderName| HARMLESS.iter().any(|group| group.contains(&name.as_str()));
    let withheld: Vec<_> = headers.keys().filter(|name| !is_harmless(name)).cloned().collect();
    for name in withheld {
        headers.remove(name);
    }
}

/// Says whether the server at `location` is also one of the upstream's `endpoints`, and so gets the
/// credentials anyway. As for a browser, another scheme or port is another server (RFC 6454).
pub fn is_in_default_pool(location: &Location, upstream: &Upstream) -> bool {
    let pool = upstream.endpoints.iter().filter(|endpoint| !endpoint.fallback);
    pool.map(|endpoint| &endpoint.location).any(|own| {
        (own.scheme, &own.host, own.port) == (location.scheme, &location.host, location.port)
    })
}
