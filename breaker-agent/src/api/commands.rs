//! Operators' commands, their answers, and the holds that they leave.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    pub target: String,
}

/// The body of `POST /api/force`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Force {
    pub target: String,
    pub state: Forced,
    pub for_ms: Option<u64>,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Forced {
    Open,
    Closed,
}

/// The answer to a command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Done {
    pub message: String,
    pub notes: Vec<String>,
}

/// The body of any answer that is not a success.
#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub error: String,
}

/// The body of `POST /api/pause`, which may be left out.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pause {
    pub for_ms: Option<u64>,
    pub reason: Option<String>,
}

/// The body or the query of a route that takes none.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// A `pause` or a `force`. It is stored in this form too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub state: Held,
    /// `None` for a pause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// What the hold covers, as `name:url` and `ip:port`. An agent works that out from the target,
    /// again and again. A fleet's ConfigMap has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub circuits: Vec<String>,
    /// The target's circuits that a later command has taken out of the hold. It is `None` until an
    /// agent has first found the target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub except: Option<Vec<String>>,
    pub since: Timestamp,
    pub until: Option<Timestamp>,
    pub reason: Option<String>,
    /// As they gave it. Nothing proves it.
    pub by: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Held {
    Paused,
    Open,
    Closed,
}

impl From<Forced> for Held {
    fn from(state: Forced) -> Self {
        match state {
            Forced::Open => Self::Open,
            Forced::Closed => Self::Closed,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HoldInForce {
    #[serde(flatten)]
    pub hold: Hold,
    /// It was given to the whole fleet, and only `kubectl breaker` can lift it.
    pub fleet: bool,
    pub ends_in_ms: Option<u64>,
}
