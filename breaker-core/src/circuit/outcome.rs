//! The one classifier, from what happened to what it means for a circuit.

use std::{borrow::Cow, time::Duration};

/// An upstream's `Retry-After` is honoured up to here, so one bad header cannot cost a day.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

/// What an attempt came to, before any policy is applied.
#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    Success,
    Fault(Fault),
    /// It says nothing about the upstream: cancelled early, a local error, our own refusal.
    Void,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// A network error that came quickly, such as a reset.
    Network(Cow<'static, str>),
    /// A network error that kept the caller waiting.
    Timeout(Cow<'static, str>),
    /// The proxy could make no connection. It is `slow` if that kept the caller waiting.
    NoConnection {
        what: Cow<'static, str>,
        slow: bool,
    },
    /// A client's handshake failed. It is `slow` if it kept the client waiting.
    Handshake {
        ending: Ending,
        slow: bool,
    },
    /// What was sent on an established connection was not acknowledged.
    Stalled,
    /// The connection was accepted, and its TLS ClientHello got no answer.
    Silence,
    /// Somebody had waited on a connection for `max_wait`, and it had made no progress.
    NoProgress,
    /// A backend has accepted connections and answered none, while its siblings answered theirs.
    NoAnswer,
    /// A connection had stalled, and its backend has left the cluster's Services.
    BackendGone,
    /// The peer reset an established connection.
    Reset,
    /// The answer was good, but came later than `slow_call`.
    Slow,
    Status {
        code: u16,
        retry_after: Option<Duration>,
    },
    Grpc(u16),
}

/// How a TCP handshake ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Established,
    Reset,
    IcmpError,
    TimedOut,
    /// The client closed, shut down or disconnected its socket.
    Abandoned,
    /// It ended for a reason that says nothing about the peer.
    Void,
}

impl Ending {
    /// What it means, for a handshake that `took` so long. Clients may give up freely before `slow_after`.
    pub(crate) fn observe(self, took: Duration, slow_after: Duration) -> Observation {
        let slow = match self {
            Self::Established => return Observation::Success,
            Self::Void => return Observation::Void,
            Self::Abandoned if took < slow_after => return Observation::Void,
            Self::Abandoned | Self::TimedOut => true,
            Self::Reset => false,
            Self::IcmpError => took >= slow_after,
        };
        Observation::Fault(Fault::Handshake { ending: self, slow })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Success,
    Failure,
    /// An error that is not in `break_on`, but shows that somebody is there.
    Alive,
    Void,
}

/// The faults that count as failures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BreakOn {
    pub network_error: bool,
    pub timeout: bool,
    pub silence: bool,
    pub http_4xx: bool,
    pub http_429: bool,
    pub http_5xx: bool,
}

impl BreakOn {
    /// What an observation means for a circuit.
    pub fn judge(self, observation: &Observation) -> Outcome {
        match observation {
            Observation::Success => Outcome::Success,
            Observation::Fault(fault) if self.counts(fault) => Outcome::Failure,
            // Silence is no sign of life, even where it is not held against the upstream.
            Observation::Fault(fault) if fault.is_timeout() => Outcome::Void,
            Observation::Fault(_) => Outcome::Alive,
            Observation::Void => Outcome::Void,
        }
    }

    /// Whether the fault is a failure.
    pub fn counts(self, fault: &Fault) -> bool {
        match fault.status() {
            None => self.network_error || (self.timeout && fault.is_timeout()),
            Some(429) => self.http_429 || self.http_4xx,
            Some(400..500) => self.http_4xx,
            Some(_) => self.http_5xx,
        }
    }

    /// Whether the client got an answer that it would rather have had than a 503, as a 404 is.
    pub fn is_served(self, observation: &Observation) -> bool {
        match observation {
            Observation::Success | Observation::Fault(Fault::Slow) => true,
            Observation::Fault(fault) => fault.status().is_some() && !self.counts(fault),
            Observation::Void => false,
        }
    }

    /// How long the upstream asked to be left alone, if this policy listens.
    pub(crate) fn requested_wait(self, fault: &Fault) -> Option<Duration> {
        match *fault {
            Fault::Status { code: 429, retry_after: Some(wait) }
                if self.http_429 && !wait.is_zero() =>
            {
                Some(wait.min(MAX_RETRY_AFTER))
            }
            _ => None,
        }
    }

    /// The classes that both count.
    pub(crate) fn common_with(self, other: Self) -> Self {
        Self {
            network_error: self.network_error && other.network_error,
            timeout: (self.timeout || self.network_error) && (other.timeout || other.network_error),
            silence: self.silence && other.silence,
            http_4xx: self.http_4xx && other.http_4xx,
            http_429: self.http_429 && other.http_429,
            http_5xx: self.http_5xx && other.http_5xx,
        }
    }
}

impl Fault {
    pub const CONNECT_TIMEOUT: Self = Self::Handshake { ending: Ending::TimedOut, slow: true };

    /// Whether it is a network error that kept the caller waiting.
    pub fn is_timeout(&self) -> bool {
        matches!(
            self,
            Self::Timeout(_)
                | Self::Slow
                | Self::Stalled
                | Self::Handshake { slow: true, .. }
                | Self::NoConnection { slow: true, .. }
        )
    }

    /// The HTTP status that it is, or stands for. `None` for a network error.
    pub fn status(&self) -> Option<u16> {
        match *self {
            Self::Network(_) | Self::Timeout(_) | Self::Handshake { .. } | Self::Slow => None,
            Self::NoConnection { .. } | Self::Stalled | Self::Silence => None,
            Self::NoProgress | Self::Reset | Self::NoAnswer | Self::BackendGone => None,
            Self::Status { code, .. } => Some(code),
            // UNKNOWN, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE and DATA_LOSS are the server's.
            Self::Grpc(2 | 4 | 13 | 14 | 15) => Some(500),
            // RESOURCE_EXHAUSTED.
            Self::Grpc(8) => Some(429),
            Self::Grpc(_) => Some(400),
        }
    }
}
