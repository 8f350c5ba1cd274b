//! Why an exchange with an endpoint gave no response, and whose fault that is.

use std::{error::Error, fmt::Display, io, net::SocketAddr};

use breaker_core::{Fault, Observation};
use h2::Reason;
use hyper::StatusCode;
use nix::errno::Errno;
use rustls::{AlertDescription, CertificateError};

use super::dialer::has_route;
use crate::config::Location;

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
    #[error("TLS certificate error: {0}")]
    Untrusted(String),
    #[error("TLS error: {0}; the server may want a cert_file, or settings that we lack")]
    Unwelcome(String),
    #[error("TLS error: the server speaks no protocol that we offered; see `protocol`")]
    NoProtocol,
    #[error("TLS error: {0}")]
    Tls(String),
    #[error("response timeout")]
    Timeout,
    #[error("the response's body stalled")]
    Stalled,
    #[error("connection broke: {0}")]
    Broken(String),
    #[error("the server reset the stream: {0}")]
    Reset(String),
    #[error("the server turned the request away")]
    TurnedAway,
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
    pub fn of_connect(error: &io::Error, address: SocketAddr) -> Self {
        match Errno::from_raw(error.raw_os_error().unwrap_or(0)) {
            Errno::ECONNREFUSED => Self::Refused,
            Errno::ETIMEDOUT => Self::ConnectTimeout,
            Errno::ENETUNREACH | Errno::EHOSTUNREACH if !has_route(address) => {
                Self::Local(format!("this host has no route to {address}"))
            }
            errno @ (Errno::EHOSTUNREACH
            | Errno::ENETUNREACH
            | Errno::EHOSTDOWN
            | Errno::ECONNRESET
            | Errno::ENOPROTOOPT) => Self::Unreachable(errno.desc().to_lowercase()),
            _ => Self::Local(error.to_string()),
        }
    }

    pub fn of_forward_proxy(proxy: &Location, error: &dyn Display) -> Self {
        Self::Local(format!("the proxy {} in HTTPS_PROXY failed: {error}", proxy.label))
    }

    /// Whom we trust, and what we offer and show, are our own settings. Other clients have theirs.
    pub fn of_tls(error: &io::Error) -> Self {
        use {CertificateError as Bad, rustls::Error as Tls};
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(Tls::InvalidCertificate(
                why @ (Bad::ExpiredContext { .. } | Bad::NotValidForNameContext { .. }),
            )) => Self::Certificate(why.to_string()),
            Some(Tls::InvalidCertificate(Bad::UnknownIssuer)) => {
                Self::Untrusted("its issuer is not trusted; add the CA as ca_file".into())
            }
            Some(Tls::InvalidCertificate(why)) => {
                Self::Untrusted(format!("{why}; if it is self-signed, add it as ca_file"))
            }
            Some(Tls::AlertReceived(AlertDescription::NoApplicationProtocol)) => Self::NoProtocol,
            Some(Tls::AlertReceived(AlertDescription::InternalError)) => {
                Self::Tls(error.to_string())
            }
            Some(Tls::AlertReceived(_) | Tls::PeerIncompatible(_)) => {
                Self::Unwelcome(error.to_string())
            }
            _ => Self::Tls(error.to_string()),
        }
    }

    pub fn of_http(error: &hyper::Error) -> Self {
        let causes = std::iter::successors(Some(error as &dyn Error), |error| (*error).source());
        let root = causes.last().map(ToString::to_string).unwrap_or_default();
        let http2 = error.source().and_then(|it| it.downcast_ref::<h2::Error>());
        match http2.filter(|it| it.is_remote()).map(|it| (it.is_go_away(), it.reason())) {
            // RFC 9113, section 8.7: the server has not processed such a request.
            Some((true, Some(Reason::NO_ERROR)) | (false, Some(Reason::REFUSED_STREAM))) => {
                Self::TurnedAway
            }
            Some((false, _)) => Self::Reset(root),
            _ if error.is_user() => {
                Self::Client(StatusCode::BAD_REQUEST, "the request cannot be forwarded as it is")
            }
            _ if error.is_parse() || http2.is_some_and(h2::Error::is_reset) => Self::Invalid(root),
            _ => Self::Broken(root),
        }
    }

    /// Whether it may have befallen every request on the connection.
    pub fn is_of_connection(&self) -> bool {
        matches!(self, Self::Broken(_) | Self::Timeout | Self::Stalled)
    }

    /// Whether no connection came about at all.
    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Refused | Self::Unreachable(_) | Self::ConnectTimeout)
    }

    pub fn observation(&self) -> Observation {
        match self {
            Self::ResolverDown | Self::Local(_) | Self::Client(..) => Observation::Void,
            Self::Untrusted(_) | Self::Unwelcome(_) | Self::NoProtocol => Observation::Void,
            _ if self.is_unreachable() => {
                let slow = matches!(self, Self::ConnectTimeout);
                Observation::Fault(Fault::NoConnection { what: self.to_string().into(), slow })
            }
            Self::TlsTimeout | Self::Timeout | Self::Stalled => {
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
            Self::Certificate(_) | Self::Untrusted(_) => (bad, "tls_certificate_error"),
            Self::Tls(_) | Self::Unwelcome(_) | Self::NoProtocol => (bad, "tls_protocol_error"),
            Self::Timeout | Self::Stalled => (slow, "http_response_timeout"),
            Self::Broken(_) | Self::Reset(_) | Self::TurnedAway => (bad, "connection_terminated"),
            Self::Invalid(_) => (bad, "http_protocol_error"),
            Self::Local(_) => (bad, "proxy_internal_error"),
            Self::Client(StatusCode::LOOP_DETECTED, _) => {
                (StatusCode::LOOP_DETECTED, "proxy_loop_detected")
            }
            Self::Client(status, _) => (*status, "http_request_error"),
        }
    }
}
