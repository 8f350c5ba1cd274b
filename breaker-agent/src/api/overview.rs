//! What the dashboard polls: the status, the report and the waits of one moment, cut to a size that
//! a slow link can carry once a second.

use serde::{Deserialize, Serialize};

use super::{Report, Status, Waits};

/// The query of `GET /api/overview`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OverviewQuery {
    /// Only circuits that have this in a name, or are in this state.
    pub filter: String,
}

/// `GET /api/overview`
#[derive(Debug, Serialize)]
pub struct Overview {
    #[serde(flatten)]
    pub status: Status,
    /// It has only rows that are not enforced, the worst first.
    pub report: Report,
    pub waits: Waits,
    pub left_out: LeftOut,
    /// The id of the latest event.
    pub last_event: u64,
}

/// How many more there are of each.
#[derive(Debug, Serialize)]
pub struct LeftOut {
    pub down: usize,
    /// Endpoints and discovered addresses that match the filter.
    pub circuits: usize,
    pub report: usize,
}
