//! The settings of one circuit.

use std::time::Duration;

use crate::{BreakOn, Fault};

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// If false, the circuit runs as usual but stops nothing.
    pub enabled: bool,
    pub liveness: Liveness,
    pub failure_threshold: u32,
    pub success_threshold: u32,
    pub reset_timeout: Duration,
    pub max_reset_timeout: Duration,
    pub break_on: BreakOn,
    pub connect_timeout: Duration,
    pub timeout: Duration,
    /// Response headers that take longer count as a timeout, though they are delivered.
    pub slow_call: Option<Duration>,
    pub max_retry_after: Option<Duration>,
    pub refuse: Refuse,
    /// The agent dials an address that handshakes hold open, and closes it on getting through.
    pub recheck: bool,
    /// A connection that has had no acknowledgement for so long is cut.
    pub stall_timeout: Option<Duration>,
    /// A connection that is waited on, and has made no progress for so long, is cut.
    pub max_wait: Option<Duration>,
    pub leaky: Leaky,
    pub rate: Rate,
}

/// When Closed becomes Open. Ordered from strict to lenient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Liveness {
    Naive,
    Leaky,
    Rate,
    Ignore,
}

/// What the kernel refuses. Ordered from strict to lenient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refuse {
    /// An address whose own circuit is Open, or whose endpoints all are.
    Open,
    /// `Unreachable` for public addresses, which CDNs share, and `Open` for the rest.
    Auto,
    /// Only an address whose own circuit is Open.
    Unreachable,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Leaky {
    /// Failures drained per second.
    pub rate: f64,
    /// The highest `threshold` that is allowed. The circuit opens at the threshold and closes with
    /// an empty bucket, so the level itself never needs a cap.
    pub capacity: f64,
    pub threshold: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub failure_percent: f64,
    pub window: Duration,
    pub min_calls: u32,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            enabled: false,
            liveness: Liveness::Naive,
            failure_threshold: 5,
            success_threshold: 1,
            reset_timeout: Duration::from_secs(30),
            max_reset_timeout: Duration::from_secs(30),
            break_on: BreakOn { network_error: true, http_5xx: true, ..BreakOn::default() },
            connect_timeout: Duration::from_secs(2),
            timeout: Duration::from_secs(30),
            slow_call: None,
            max_retry_after: None,
            refuse: Refuse::Auto,
            recheck: true,
            stall_timeout: None,
            max_wait: None,
            leaky: Leaky { rate: 1.0, capacity: 60.0, threshold: 10.0 },
            rate: Rate { failure_percent: 50.0, window: Duration::from_secs(10), min_calls: 20 },
        }
    }
}

impl Policy {
    /// Key by key, the value that stops less: for an address that two endpoints share.
    pub fn most_lenient(&self, other: &Self) -> Self {
        Self {
            enabled: self.enabled && other.enabled,
            liveness: self.liveness.max(other.liveness),
            failure_threshold: self.failure_threshold.max(other.failure_threshold),
            success_threshold: self.success_threshold.min(other.success_threshold),
            reset_timeout: self.reset_timeout.min(other.reset_timeout),
            max_reset_timeout: self.max_reset_timeout.min(other.max_reset_timeout),
            break_on: self.break_on.common_with(other.break_on),
            connect_timeout: self.connect_timeout.max(other.connect_timeout),
            timeout: self.timeout.max(other.timeout),
            slow_call: self.slow_call,
            max_retry_after: self.max_retry_after,
            refuse: self.refuse.max(other.refuse),
            recheck: self.recheck || other.recheck,
            stall_timeout: self.stall_timeout.zip(other.stall_timeout).map(|(a, b)| a.max(b)),
            max_wait: self.max_wait.zip(other.max_wait).map(|(a, b)| a.max(b)),
            leaky: Leaky {
                rate: self.leaky.rate.max(other.leaky.rate),
                capacity: self.leaky.capacity.max(other.leaky.capacity),
                threshold: self.leaky.threshold.max(other.leaky.threshold),
            },
            rate: Rate {
                failure_percent: self.rate.failure_percent.max(other.rate.failure_percent),
                window: self.rate.window.min(other.rate.window),
                min_calls: self.rate.min_calls.max(other.rate.min_calls),
            },
        }
    }

    /// For an address that nobody has listed. A reset must not count there: a loop that waits for
    /// a port to open would lock itself out.
    pub fn for_unlisted(self) -> Self {
        let silence = self.break_on.silence;
        Self { break_on: BreakOn { timeout: true, silence, ..BreakOn::default() }, ..self }
    }

    /// Whether a stalled connection is a reason to dial its address, and so may trip it.
    pub(crate) fn watches_stalls(&self) -> bool {
        self.counts_timeouts() && (self.recheck || self.stall_timeout.is_some())
    }

    /// Whether a ClientHello that gets no answer is a failure. Wherever discovery is on, it is.
    pub(crate) fn watches_silence(&self, discover: bool) -> bool {
        (self.break_on.silence && self.liveness != Liveness::Ignore)
            || (discover && self.counts_timeouts())
    }

    /// `stall_timeout`, unless liveness is ignored.
    pub(crate) fn stall_limit(&self) -> Option<Duration> {
        self.stall_timeout.filter(|_| self.liveness != Liveness::Ignore)
    }

    fn counts_timeouts(&self) -> bool {
        self.liveness != Liveness::Ignore && self.break_on.counts(&Fault::CONNECT_TIMEOUT)
    }

    /// How long a client must have waited before its giving up counts against the address. Clients
    /// that race addresses (Happy Eyeballs) drop the losers within about 300 ms.
    pub fn slow_after(&self) -> Duration {
        self.connect_timeout.min(Duration::from_millis(500))
    }

    /// How long a handshake must have waited before it may be cut: as long as it would take to trip
    /// the circuit all by itself.
    pub fn cut_after(&self) -> Duration {
        self.connect_timeout.saturating_mul(self.failure_threshold)
    }

    /// How long a stall must have lasted to trip the circuit. The kernel's retransmissions double
    /// their gaps, so the last one before `stall_timeout` can come as early as half of that.
    pub fn stall_trips_after(&self) -> Duration {
        self.stall_timeout.map_or(self.cut_after(), |limit| self.cut_after().min(limit / 2))
    }
}
