//! Whether one of several equal addresses is passed over: by the proxy among those of a name, or by
//! steering among a Service's backends.
//!
//! This stops no call, since with every address ejected they are all used again, and those who dial
//! the address itself are not affected. So it acts on less evidence than a circuit does. An
//! endpoint's circuit hears of a failure only when no other address is left that is believed to work.

use std::time::Duration;

use crate::{Policy, Time};

/// The wait of an address that keeps failing doubles up to this, or to `max_reset_timeout`.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub(crate) struct Ejection {
    failures_in_a_row: u32,
    /// While it is ejected: when one request may try it again, and how often that has failed.
    retry: Option<(Time, u32)>,
    since: Option<Time>,
}

impl Ejection {
    /// Whether its last request failed.
    pub fn is_failing(&self) -> bool {
        self.failures_in_a_row > 0
    }

    /// When one request may try it again. `None` unless it is ejected.
    pub fn retry_at(&self) -> Option<Time> {
        self.retry.map(|(at, _)| at)
    }

    /// When it was ejected. `None` unless it is.
    pub fn since(&self) -> Option<Time> {
        self.since
    }

    /// Counts a failed request, which ejects the address at `failure_threshold`.
    pub fn on_failure(&mut self, policy: &Policy, now: Time) {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        if self.failures_in_a_row >= policy.failure_threshold || self.retry.is_some() {
            self.eject(policy, now);
        }
    }

    /// Ejects it at once. Requests that fail during the wait were sent before it, and add nothing.
    pub fn eject(&mut self, policy: &Policy, now: Time) {
        let failed_retries = match self.retry {
            Some((at, _)) if now < at => return,
            Some((_, failed_retries)) => failed_retries.saturating_add(1),
            None => 0,
        };
        let doubled = policy.reset_timeout.saturating_mul(1 << failed_retries.min(16));
        let wait = doubled.min(policy.max_reset_timeout.max(LONGEST_WAIT));
        self.failures_in_a_row = self.failures_in_a_row.max(1);
        self.retry = Some((now + wait, failed_retries));
        self.since.get_or_insert(now);
    }
}
