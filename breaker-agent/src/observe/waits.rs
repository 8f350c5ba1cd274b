//! Turns the model's long waits into the API's, with the names that a user knows them by.

use breaker_core::WaitState;

use crate::{api, snapshot::Snapshot};

/// The first `limit` waits of the snapshot.
pub fn waits(snapshot: &Snapshot, limit: usize) -> api::Waits {
    let listed = snapshot.waits.iter().take(limit).map(|wait| describe(snapshot, wait));
    api::Waits { waits: listed.collect(), total: snapshot.waits.len() }
}

fn describe(snapshot: &Snapshot, wait: &breaker_core::Wait) -> api::Wait {
    let address = wait.connection.address;
    let mut names = snapshot.names_of(address);
    names.extend(snapshot.upstream_at(address));
    let (state, bytes_per_second) = match wait.state {
        WaitState::Connecting => (api::WaitState::Connecting, None),
        WaitState::Unacknowledged => (api::WaitState::Unacknowledged, None),
        WaitState::Unanswered => (api::WaitState::Unanswered, None),
        WaitState::MidAnswer => (api::WaitState::MidAnswer, None),
        WaitState::Trickling { bytes_per_second } => {
            (api::WaitState::Trickling, Some(bytes_per_second))
        }
    };
    api::Wait {
        program: wait.owner.as_ref().map(|owner| owner.program.to_string()),
        pid: wait.owner.as_ref().map(|owner| owner.pid),
        pod: snapshot.pods.who(wait.connection.scope).pod,
        names,
        address,
        waited_ms: snapshot.moment.now.since(wait.since).as_millis() as u64,
        state,
        bytes_per_second,
        may_be_idle: wait.may_be_idle,
    }
}
