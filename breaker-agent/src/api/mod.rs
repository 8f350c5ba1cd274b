//! The JSON of the admin API, which the agent writes and the CLI reads. Times are RFC 3339.

mod commands;
mod events;
mod explain;
mod fleet;
mod job;
mod overview;
mod report;
mod status;
mod waits;

use std::fmt;

pub use commands::*;
pub use events::*;
pub use explain::*;
pub use fleet::*;
pub use job::*;
pub use overview::*;
pub use report::*;
use serde::{Deserialize, Serialize};
pub use status::*;
pub use waits::*;

/// A request with this header is not from a web page, since browsers let none set it.
pub const CLIENT_HEADER: &str = "sec-breaker-client";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Closed,
    Open,
    HalfOpen,
}

impl From<breaker_core::State> for State {
    fn from(state: breaker_core::State) -> Self {
        match state {
            breaker_core::State::Closed => Self::Closed,
            breaker_core::State::Open => Self::Open,
            breaker_core::State::HalfOpen => Self::HalfOpen,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Closed => "closed",
            Self::Open => "open",
            Self::HalfOpen => "half_open",
        })
    }
}

/// The callers whom a circuit or a refusal is about. With neither field, that is everyone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Who {
    /// `namespace/name`
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// The cookie of a network namespace other than the agent's, as `SO_NETNS_COOKIE` gives it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub netns: Option<u64>,
}

impl Who {
    /// `None` for everyone.
    pub fn describe(&self) -> Option<String> {
        let pod = self.pod.as_ref().map(|pod| format!("pod {pod}"));
        pod.or(self.netns.map(|cookie| format!("network namespace {cookie}")))
    }
}

/// Whether open circuits stop traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    Observing,
    Enforcing,
    /// It differs by upstream, endpoint or pod.
    Mixed,
    Paused,
    /// The hooks are off, since the agent is stopping or its cgroup has been removed.
    Unguarded,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Observing => "observing",
            Self::Enforcing => "enforcing",
            Self::Mixed => "partly enforcing",
            Self::Paused => "paused",
            Self::Unguarded => "not guarding",
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::JobReport;

    /// Whether `now` has all that `then` had. It may have more fields.
    fn keeps(now: &Value, then: &Value) -> bool {
        match (now, then) {
            (_, Value::Object(then)) => then.iter().all(|(key, then)| keeps(&now[key], then)),
            (Value::Array(now), Value::Array(then)) => {
                now.len() == then.len() && now.iter().zip(then).all(|(now, then)| keeps(now, then))
            }
            _ => now == then,
        }
    }

    #[test]
    fn a_job_report_of_version_1_opens_and_loses_no_field() {
        let text = include_str!("../../tests/stored/report.json");
        let report: JobReport = serde_json::from_str(text).unwrap();
        assert!(report.findings.upstreams[0].is_outage());
        let written = serde_json::to_value(report).unwrap();
        assert!(keeps(&written, &serde_json::from_str(text).unwrap()), "{written}");
    }
}
