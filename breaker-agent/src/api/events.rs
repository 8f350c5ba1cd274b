//! What has happened.

use std::sync::Arc;

use breaker_core::Target;
use serde::{Deserialize, Serialize};

use super::{State, Who};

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
    /// The circuits that a command has changed, on whose pages it belongs.
    #[serde(skip)]
    pub circuits: Arc<[Target]>,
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
#[serde(default, deny_unknown_fields)]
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

/// What is posted to the webhook.
#[derive(Debug, Serialize)]
pub struct Batch<'a> {
    /// Of this format. It rises only if a field goes or changes its meaning.
    pub version: u32,
    /// The node's or the host's name.
    pub agent: &'a str,
    /// With an event's id, this tells a batch that has arrived twice.
    pub started: &'a str,
    /// The same in a line each, which is what a Slack-style webhook shows.
    pub text: String,
    /// These are false, so that Slack takes no name for markup, and fetches none.
    pub mrkdwn: bool,
    pub unfurl_links: bool,
    pub events: &'a [Event],
}
