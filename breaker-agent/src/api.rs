//! The JSON of the admin API, which the agent writes and the CLI reads. Times are RFC 3339.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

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

/// `GET /api/status`
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub enforcing: bool,
    pub paused: bool,
    pub version: String,
    pub now: String,
    pub started: String,
    /// Why the file on disk is not the config that is running, if it is not.
    pub config_error: Option<String>,
    /// What keeps the agent from guarding all that it was asked to.
    #[serde(default)]
    pub problems: Vec<String>,
    pub cgroup: Option<String>,
    pub xdp: Vec<String>,
    /// With `cgroup = "pods"`, the enrolled pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods: Option<Vec<String>>,
    /// Whether the admin port takes commands, given the token.
    pub http_control: bool,
    pub upstreams: Vec<Upstream>,
    pub discovered: Vec<Address>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Upstream {
    pub name: String,
    pub listen: Option<SocketAddr>,
    /// Requests that the proxy answered with 503 because no endpoint was usable.
    pub rejected: u64,
    pub would_reject: u64,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Circuit {
    pub state: State,
    pub reason: String,
    pub since: String,
    pub retry_in_ms: Option<u64>,
    pub forced: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub url: String,
    /// `default` or `fallback`.
    pub pool: String,
    /// Whether it takes its turn now.
    pub active: bool,
    pub enabled: bool,
    #[serde(flatten)]
    pub circuit: Circuit,
    /// What is wrong with its name, if anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns: Option<String>,
    pub addresses: Vec<Address>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Address {
    pub address: SocketAddr,
    /// What the guarded programs looked up to get it, the latest first.
    #[serde(default)]
    pub names: Vec<String>,
    #[serde(flatten)]
    pub caller: Who,
    #[serde(flatten)]
    pub circuit: Circuit,
    /// Whether the kernel refuses it now, for its own circuit or on behalf of its endpoints.
    pub refusing: bool,
    /// Whether the proxy prefers the name's other addresses now, since this one failed it.
    #[serde(default)]
    pub set_aside: bool,
    pub refused: u64,
    pub would_refuse: u64,
    /// Where the kernel sends its clients now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steered_to: Option<SocketAddr>,
    #[serde(default)]
    pub steered: u64,
    /// Waiting clients whose connections were cut.
    #[serde(default)]
    pub freed: u64,
}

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
    #[serde(default)]
    pub steered: u64,
    #[serde(default)]
    pub freed: u64,
    pub circuits: Vec<Explained>,
    pub callers: Vec<Caller>,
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
    /// Oldest first.
    pub outcomes: Vec<Outcome>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub at: String,
    pub what: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Caller {
    pub pid: u64,
    pub command: String,
    #[serde(flatten)]
    pub caller: Who,
    pub address: SocketAddr,
    pub refused: u64,
    pub last: String,
}

/// An entry of `GET /api/events`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// Rises by one with each event.
    pub id: u64,
    pub at: String,
    pub kind: EventKind,
    /// `name:url` or `ip:port`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// Those of an address, the latest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    #[serde(flatten)]
    pub caller: Who,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<State>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<State>,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Transition,
    /// A pod was refused.
    Refusal,
    /// An address's clients go to another from now on, or no longer do.
    Steering,
    /// A command or a reload.
    Control,
    Warning,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EventQuery {
    /// Only events with a higher id.
    pub after: u64,
    /// If there is none, wait a while for one.
    pub wait: bool,
}

/// An entry of `GET /api/history`: running totals.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub at: String,
    pub stopped: u64,
    pub would_stop: u64,
}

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

/// What `exec --report` writes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct JobReport {
    /// Of this format. It rises only if a field goes or changes its meaning.
    pub version: u32,
    pub started: String,
    pub ended: String,
    /// As a shell shows it.
    pub exit_code: u8,
    /// Whether the hooks were on the job, and why not if they were meant to be.
    pub guarded: bool,
    pub problem: Option<String>,
    pub saw_connection: bool,
    /// Whether any upstream's circuit opened, or its callers were refused, freed or sent elsewhere.
    pub outage: bool,
    /// Those that failed, the earliest first.
    pub upstreams: Vec<FailedUpstream>,
    /// More addresses failed than are kept.
    pub truncated: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FailedUpstream {
    /// From the config or `--mirror`, or else as it was looked up, or else its address.
    pub name: String,
    /// The endpoints and the addresses that failed.
    pub urls: Vec<String>,
    pub addresses: Vec<SocketAddr>,
    pub first_failure: String,
    pub last_failure: String,
    pub failures: u64,
    /// Why its first circuit opened, or else its first failure.
    pub cause: String,
    pub opened: Option<String>,
    pub recovered: Option<String>,
    pub callers: Vec<Program>,
    /// Connections.
    pub refused: u64,
    pub freed: u64,
    pub steered: u64,
    /// Requests to its proxy port.
    pub rejected: u64,
    pub retried: u64,
    pub fallback: u64,
}

impl FailedUpstream {
    /// Whether it was worse than a few failures that the job had to get over by itself.
    pub fn is_outage(&self) -> bool {
        let counts =
            [self.refused, self.freed, self.steered, self.rejected, self.retried, self.fallback];
        self.opened.is_some() || counts != [0; 6]
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Program {
    pub command: String,
    /// Of the last process in which it called.
    pub pid: u64,
}
