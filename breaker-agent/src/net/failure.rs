//! Why an exchange with an endpoint gave no response, and whose fault that is.

use std::{error::Error, io};

use breaker_core::{Fault, Observation};
use hyper::StatusCode;
use nix::errno::Errno;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("no such host name")]
    NoSuchName,
    #[error("the resolver does not answer")]
    ResolverDown,
    #[error("connection refused")]
    Refused,
    #[error("connect failed: {0}")]
    Unreachable(String),
    #[error("connect timeout")]
    ConnectTimeout,
    #[error("TLS handshake timeout")]
    TlsTimeout,
    #[error("TLS certificate error: {0}")]
    Certificate(String),
    #[error("TLS error: {0}")]
    Tls(String),
    #[error("response timeout")]
    Timeout,
    #[error("the response's body stalled")]
    Stalled,
    #[error("connection broke: {0}")]
    Broken(String),
    #[error("invalid response: {0}")]
    Invalid(String),
    /// This machine's, such as having no descriptor or port left.
    #[error("local error: {0}")]
    Local(String),
    #[error("{1}")]
    Client(StatusCode, &'static str),
}

impl Failure {
    /// The one place that sorts errnos.
    pub fn of_connect(error: &io::Error) -> Self {
        match Errno::from_raw(error.raw_os_error().unwrap_or(0)) {
            Errno::ECONNREFUSED => Self::Refused,
            Errno::ETIMEDOUT => Self::ConnectTimeout,
            errno @ (Errno::EHOSTUNREACH
            | Errno::ENETUNREACH
            | Errno::EHOSTDOWN
            | Errno::ECONNRESET
            | Errno::ENOPROTOOPT) => Self::Unreachable(errno.desc().to_lowercase()),
            _ => Self::Local(error.to_string()),
        }
    }

    pub fn of_http(error: &hyper::Error) -> Self {
        let causes = std::iter::successors(Some(error as &dyn Error), |error| (*error).source());
        let root = causes.last().map(ToString::to_string).unwrap_or_default();
        if error.is_user() {
            Self::Client(StatusCode::BAD_REQUEST, "the request cannot be forwarded as it is")
        } else if error.is_parse() {
            Self::Invalid(root)
        } else {
            Self::Broken(root)
        }
    }

    /// Whether no connection came about at all.
    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Refused | Self::Unreachable(_) | Self::ConnectTimeout)
    }

    pub fn observation(&self) -> Observation {
        match self {
            Self::ResolverDown | Self::Local(_) | Self::Client(..) => Observation::Void,
            Self::ConnectTimeout | Self::TlsTimeout | Self::Timeout | Self::Stalled => {
                Observation::Fault(Fault::Timeout(self.to_string().into()))
            }
            _ => Observation::Fault(Fault::Network(self.to_string().into())),
        }
    }

    /// The status to answer with, and the error type of RFC 9209.
    pub fn answer(&self) -> (StatusCode, &'static str) {
        let (bad, slow) = (StatusCode::BAD_GATEWAY, StatusCode::GATEWAY_TIMEOUT);
        match self {
            Self::NoSuchName => (bad, "dns_error"),
            Self::ResolverDown => (bad, "dns_timeout"),
            Self::Refused => (bad, "connection_refused"),
            Self::Unreachable(_) => (bad, "destination_ip_unroutable"),
            Self::ConnectTimeout | Self::TlsTimeout => (slow, "connection_timeout"),
            Self::Certificate(_) => (bad, "tls_certificate_error"),
            Self::Tls(_) => (bad, "tls_protocol_error"),
            Self::Timeout | Self::Stalled => (slow, "http_response_timeout"),
            Self::Broken(_) => (bad, "connection_terminated"),
            Self::Invalid(_) => (bad, "http_protocol_error"),
            Self::Local(_) => (bad, "proxy_internal_error"),
            Self::Client(StatusCode::LOOP_DETECTED, _) => {
                (StatusCode::LOOP_DETECTED, "proxy_loop_detected")
            }
            Self::Client(status, _) => (*status, "http_request_error"),
        }
    }
}
