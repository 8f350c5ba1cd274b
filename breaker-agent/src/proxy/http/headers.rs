//! This module does to headers what RFC 9110 asks of an intermediary. It also reads what a
//! response's status and headers say about the endpoint.

use std::time::{Duration, SystemTime};

use breaker_core::{Fault, Observation};
use hyper::{
    HeaderMap, Response,
    header::{self, HeaderName, HeaderValue},
};

use super::grpc;

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

/// The comma-separated items of a header.
pub fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(','))
        .map(str::trim)
}

/// Says whether a list header has this item, in any letter case.
pub fn has_item(headers: &HeaderMap, name: HeaderName, wanted: &str) -> bool {
    items(headers, name).any(|item| item.eq_ignore_ascii_case(wanted))
}

/// Most messages have none or one, so one pass over the names is cheaper than a look-up for each.
pub fn has_hop_by_hop(headers: &HeaderMap) -> bool {
    headers.keys().any(is_hop_by_hop)
}

/// Removes the headers that are about one connection, those that `Connection` names included.
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named =
        items(headers, header::CONNECTION).filter(|item| !item.eq_ignore_ascii_case("keep-alive"));
    for name in named.filter_map(|item| item.parse().ok()).collect::<Vec<HeaderName>>() {
        headers.remove(name);
    }
    while let Some(name) = headers.keys().find(|name| is_hop_by_hop(name)).cloned() {
        if name == header::TRANSFER_ENCODING {
            // With both, the length is not the message's, and passing it on invites smuggling.
            headers.remove(header::CONTENT_LENGTH);
        }
        headers.remove(name);
    }
}

/// Adds to a list header, leaving it one line.
pub fn append(headers: &mut HeaderMap, name: HeaderName, value: &HeaderValue, separator: &str) {
    match headers.entry(name) {
        header::Entry::Vacant(entry) => _ = entry.insert(value.clone()),
        header::Entry::Occupied(mut entry) => {
            _ = entry.insert(join(entry.iter().chain([value]), separator))
        }
    }
}

/// Joins several values into one.
pub fn join<'a>(values: impl Iterator<Item = &'a HeaderValue>, separator: &str) -> HeaderValue {
    let joined = values.map(HeaderValue::as_bytes).collect::<Vec<_>>().join(separator.as_bytes());
    HeaderValue::from_bytes(&joined).expect("header values and a separator make a header value")
}

fn has_type(headers: &HeaderMap, prefix: &str) -> bool {
    let start =
        headers.get(header::CONTENT_TYPE).and_then(|value| value.as_bytes().get(..prefix.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

/// Whether the body may rightly be silent for any length of time.
pub fn is_endless(headers: &HeaderMap) -> bool {
    has_type(headers, "application/grpc") || has_type(headers, "text/event-stream")
}

/// What the response says, as far as its headers go.
pub fn observe<B>(response: &Response<B>) -> Observation {
    match response.status().as_u16() {
        ..400 => grpc::fault(response.headers()).unwrap_or(Observation::Success),
        code => {
            Observation::Fault(Fault::Status { code, retry_after: retry_after(response.headers()) })
        }
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    // By the server's own clock where it tells the time, since ours may differ.
    let date = headers
        .get(header::DATE)
        .and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
    httpdate::parse_http_date(text).ok()?.duration_since(date.unwrap_or_else(SystemTime::now)).ok()
}
