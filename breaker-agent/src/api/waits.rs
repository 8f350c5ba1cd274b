//! The connections that guarded programs are waiting on.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// The answer of `/api/waits`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Waits {
    /// The longest first, and those that may be idle last.
    pub waits: Vec<Wait>,
    /// How many there are, which may be more than are listed.
    pub total: usize,
}

/// A connection that has made next to no progress for a while.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    /// This and `pid` are unknown where the agent may not look into other processes.
    pub program: Option<String>,
    pub pid: Option<u32>,
    /// `namespace/name`
    pub pod: Option<String>,
    /// What was looked up to get the address, or its Service or upstream.
    pub names: Vec<String>,
    pub address: SocketAddr,
    pub waited_ms: u64,
    pub state: WaitState,
    /// The rate of a trickle.
    pub bytes_per_second: Option<f64>,
    /// It looks the same as an idle connection in a pool, or a watch that is rightly quiet.
    pub may_be_idle: bool,
}

/// What TCP shows of a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitState {
    Connecting,
    Unacknowledged,
    Unanswered,
    MidAnswer,
    Trickling,
}

impl Wait {
    /// Its state, in words.
    pub fn describe_state(&self) -> String {
        match self.state {
            WaitState::Connecting => "connecting".into(),
            WaitState::Unacknowledged => "sent, and not acknowledged".into(),
            WaitState::Unanswered if self.may_be_idle => "nothing sent yet, perhaps idle".into(),
            WaitState::Unanswered => "acknowledged, and not answered".into(),
            WaitState::MidAnswer if self.may_be_idle => "idle, or stopped in mid-answer".into(),
            WaitState::MidAnswer => "stopped in mid-answer".into(),
            WaitState::Trickling => {
                format!("trickling, at {:.1} bytes a second", self.bytes_per_second.unwrap_or(0.0))
            }
        }
    }
}
