//! This module holds what the proxy knows of gRPC, from its protocol document
//! (`PROTOCOL-HTTP2.md`). It reads a call's deadline and status, and writes a status into the
//! proxy's own responses.

use std::time::Duration;

use breaker_core::{Fault, Observation};
use hyper::{
    HeaderMap, StatusCode,
    header::{CONTENT_TYPE, HeaderName, HeaderValue},
};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use tokio::time::Instant;

const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const DEADLINE_EXCEEDED: u16 = 4;
const INTERNAL: u16 = 13;
const UNAVAILABLE: u16 = 14;

#[derive(Clone, Copy, Debug)]
pub struct Call {
    began: Instant,
    /// The client's own deadline.
    pub allowed: Option<Duration>,
}

impl Call {
    /// `None` for any other request. gRPC-Web is ordinary HTTP, with its status in the body.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let rest = headers.get(CONTENT_TYPE)?.as_bytes().strip_prefix(b"application/grpc")?;
        (!rest.starts_with(b"-")).then(|| Self { began: Instant::now(), allowed: timeout(headers) })
    }

    /// Whether the deadline has passed. The client began to count a little before we did.
    pub fn has_expired(&self) -> bool {
        self.allowed.is_some_and(|allowed| self.began.elapsed() >= allowed.mul_f64(0.9))
    }

    /// Whether the client's deadline explains the fault. Servers end such a call in many ways.
    pub fn deadline_explains(&self, fault: &Fault) -> bool {
        self.has_expired() || (self.allowed.is_some() && *fault == Fault::Grpc(DEADLINE_EXCEEDED))
    }
}

fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(TIMEOUT)?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let nanos = match unit {
        "H" => 3_600_000_000_000,
        "M" => 60_000_000_000,
        "S" => 1_000_000_000,
        "m" => 1_000_000,
        "u" => 1_000,
        "n" => 1,
        _ => return None,
    };
    Some(Duration::from_nanos(nanos).saturating_mul(count.parse().ok()?))
}

/// The fault that headers or trailers report, if any.
pub fn fault(headers: &HeaderMap) -> Option<Observation> {
    let code = headers.get(STATUS)?.to_str().ok()?.parse().ok()?;
    (code != 0).then_some(Observation::Fault(Fault::Grpc(code)))
}

/// Says in the headers of one of our own answers what its body would have said.
pub fn add_status(headers: &mut HeaderMap, status: StatusCode, text: &[u8]) {
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert(STATUS, if status.is_server_error() { UNAVAILABLE } else { INTERNAL }.into());
    let message = percent_encode(text.trim_ascii(), ESCAPED).to_string();
    headers.insert(MESSAGE, message.parse().expect("it is percent-encoded"));
}
