//! All that is known about one target.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{Backends, Caller, Circuit, Event, HoldInForce, Mode, Outage, Who};

/// `GET /api/explain?target=`
#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub target: String,
    pub enforcing: bool,
    pub now: String,
    /// The counts go back this far.
    pub since: String,
    /// By the kernel.
    pub refused: u64,
    /// By the proxy.
    pub rejected: u64,
    pub would_stop: u64,
    pub steered: u64,
    pub freed: u64,
    pub down: Vec<Outage>,
    pub circuits: Vec<Explained>,
    pub callers: Vec<Caller>,
    pub mode: Mode,
    pub holds: Vec<HoldInForce>,
    pub policies: Vec<Policy>,
    /// For a Service, whether its backends have circuits, and why not.
    pub notes: Vec<String>,
    /// Of the last quarter of an hour, oldest first. Times without calls are left out.
    pub traffic: Vec<Traffic>,
    /// Its latest events, oldest first.
    pub events: Vec<Event>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Explained {
    pub target: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steered_to: Option<SocketAddr>,
    #[serde(flatten)]
    pub caller: Who,
    #[serde(flatten)]
    pub circuit: Circuit,
    /// For an address, whether the kernel refuses it now.
    pub refusing: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backends: Option<Backends>,
    /// Oldest first.
    pub outcomes: Vec<Outcome>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub at: String,
    pub what: String,
}

/// The policy that some of a target's circuits share.
#[derive(Debug, Serialize, Deserialize)]
pub struct Policy {
    pub targets: Vec<String>,
    pub settings: Vec<Setting>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Setting {
    pub key: String,
    /// Durations are in seconds.
    pub value: serde_json::Value,
    pub origin: String,
}

/// The calls of the five seconds before `at`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub at: String,
    pub succeeded: u64,
    pub failed: u64,
    pub stopped: u64,
    pub would_stop: u64,
}
