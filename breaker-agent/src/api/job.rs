//! The report on a job that ran under `exec`.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::Wait;

/// What `exec --report` writes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct JobReport {
    /// Of this format. It rises only if a field goes or changes its meaning.
    pub version: u32,
    pub started: String,
    /// While the job runs, when the report was last written.
    pub ended: String,
    /// As a shell shows it. There is none while the job runs, and so none if `exec` was killed.
    pub exit_code: Option<u8>,
    /// Why the hooks were not on the job, if they were meant to be.
    pub problem: Option<String>,
    #[serde(default)]
    pub observe_only: bool,
    /// These, and the mirrors, are of the latest run.
    #[serde(flatten)]
    pub findings: Findings,
    #[serde(default)]
    pub mirrors: Vec<ChosenMirror>,
    /// With `--retry`, every run that has ended.
    #[serde(default)]
    pub runs: Vec<Run>,
}

/// What the agent has seen of one run of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    /// Whether the hooks were on the job.
    pub guarded: bool,
    pub saw_connection: bool,
    /// Whether any upstream [had one](FailedUpstream::is_outage).
    pub outage: bool,
    /// Those that failed, the earliest first.
    pub upstreams: Vec<FailedUpstream>,
    /// One of the lists here has left something out.
    pub truncated: bool,
    /// The connections that were being waited on.
    #[serde(default)]
    pub waiting: Vec<Wait>,
    #[serde(default)]
    pub lookups: Vec<FailedLookup>,
    /// The hosts with which the job has completed a handshake, by name where that is known.
    #[serde(default)]
    pub reached: Vec<String>,
}

/// A name whose latest look-ups have failed. One that simply does not exist is not among these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedLookup {
    pub name: String,
    pub problem: LookupProblem,
    /// Of its queries.
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LookupProblem {
    NoAnswer,
    ServerFailure,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Run {
    pub started: String,
    pub ended: String,
    pub exit_code: u8,
    #[serde(flatten)]
    pub findings: Findings,
    pub mirrors: Vec<ChosenMirror>,
}

/// Where `--mirror` pointed one tool. Each URL is a scheme, a host and a port alone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChosenMirror {
    pub tool: String,
    pub url: String,
    /// It is false if every mirror was ruled out, and so the first was kept.
    pub works: bool,
    /// Those that were ruled out.
    pub skipped: Vec<SkippedMirror>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SkippedMirror {
    pub url: String,
    pub cause: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// For failed connects: true if the job got past them, as in a wait for a port or a fallback from
    /// IPv6, and false if it never reached the host afterwards.
    #[serde(default)]
    pub got_past: Option<bool>,
    pub callers: Vec<Program>,
    /// Connections.
    pub refused: u64,
    pub freed: u64,
    pub steered: u64,
    /// Connections that were let by only because the agent was not enforcing.
    #[serde(default)]
    pub would_refuse: u64,
    /// Requests to its proxy port.
    pub rejected: u64,
    pub retried: u64,
    pub fallback: u64,
}

impl FailedUpstream {
    /// Whether it may be why the job failed.
    pub fn is_outage(&self) -> bool {
        self.got_past.map_or_else(|| self.was_acted_on(), |got_past| !got_past)
    }

    /// Whether a circuit opened, or its callers were refused, cut or sent elsewhere.
    pub fn was_acted_on(&self) -> bool {
        let counts =
            [self.refused, self.freed, self.steered, self.rejected, self.retried, self.fallback];
        self.opened.is_some() || counts != [0; 6]
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Program {
    pub command: String,
    /// Of the last process in which it called.
    pub pid: u64,
}
