//! What `kubectl breaker` prints with `--json`: every agent's answers, merged.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{Caller, HoldInForce, State, Wait};

#[derive(Debug, Default, Serialize)]
pub struct Fleet {
    /// Those that should be running.
    pub agents: usize,
    pub answered: usize,
    /// The nodes in each mode.
    pub modes: BTreeMap<String, BTreeSet<String>>,
    /// As the cluster stores them.
    pub holds: Vec<HoldInForce>,
    /// The circuits that are not closed on some node, and the backends that have failed.
    pub down: Vec<Down>,
    /// The addresses whose last failure is too old to say whether they are still down.
    pub untried: BTreeSet<String>,
    /// The longest waits that are not acknowledged, or are for something that is down.
    pub hanging: Vec<OnNode<Wait>>,
    /// The latest first.
    pub callers: Vec<OnNode<Caller>>,
    pub silent: Vec<Remark>,
    pub guarding_nothing: BTreeSet<String>,
    pub problems: Vec<Remark>,
}

#[derive(Debug, Serialize)]
pub struct Down {
    pub target: String,
    pub names: Vec<String>,
    /// For a backend, its Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend_of: Option<String>,
    /// With the reason and the time, it is that of the node which saw it first.
    pub state: State,
    pub reason: String,
    pub since: String,
    pub nodes: BTreeSet<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct FleetWaits {
    /// The longest first, and those that may be idle last.
    pub waits: Vec<OnNode<Wait>>,
    /// How many there are, which may be more than are listed.
    pub total: usize,
}

/// An entry of one agent's list.
#[derive(Debug, Serialize)]
pub struct OnNode<T> {
    pub node: String,
    #[serde(flatten)]
    pub item: T,
}

/// Something that holds on some nodes.
#[derive(Debug, Serialize)]
pub struct Remark {
    pub text: String,
    pub nodes: BTreeSet<String>,
}
