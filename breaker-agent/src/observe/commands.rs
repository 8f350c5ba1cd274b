//! Hands operators' commands to the control loop, and words the answers. A command has taken effect
//! in the kernel, and is in the state file, before it returns. The notes say where it does less than
//! the operator may think.

use std::{collections::BTreeSet, net::SocketAddr};

use hyper::StatusCode;

use super::{access::Denial, state_file::Saver};
use crate::{
    api::{Done, Forced, Mode},
    event::Events,
    holds::{Refusal, Request},
    snapshot::Snapshot,
};

const ENDS_WITH_PROCESS: &str =
    "This ends with the agent's process; set admin.state_file to have it outlast a restart.";

/// Carries out one command. `saver` is `None` if there is no state file.
pub async fn give(
    request: Request,
    events: &Events,
    saver: Option<&Saver>,
) -> Result<Done, Denial> {
    let message = events.command(request.clone()).await.map_err(|refusal| match refusal {
        Refusal::Invalid(why) => (StatusCode::BAD_REQUEST, why),
        Refusal::NotFound(why) => (StatusCode::NOT_FOUND, why),
        Refusal::Conflict(why) => (StatusCode::CONFLICT, why),
    })?;
    let leaves_hold = matches!(request, Request::Pause(_) | Request::Force { .. });
    let mut notes = Vec::from_iter(match saver {
        Some(saver) => saver.save().await,
        None => leaves_hold.then(|| ENDS_WITH_PROCESS.into()),
    });
    match request {
        Request::Force { target, state: Forced::Open, .. } => {
            let after = events.snapshot().await;
            let addresses = after.select(&target).map(|found| found.addresses(&after.tables));
            notes.extend(limits_of_force(&after, &addresses.unwrap_or_default()));
        }
        Request::Reset(target) => notes.extend(limits_of_reset(&*events.snapshot().await, &target)),
        Request::Resume => notes.extend(limits_of_resume(&*events.snapshot().await)),
        Request::Force { .. } | Request::Pause(_) => {}
    }
    Ok(Done { message, notes })
}

/// What still stops a target's traffic after a reset.
fn limits_of_reset(snapshot: &Snapshot, target: &str) -> Vec<String> {
    let Ok(selection) = snapshot.select(target) else { return Vec::new() };
    let mut notes = Vec::new();
    if selection.targets().any(|circuit| snapshot.tables.forced(circuit).is_some()) {
        notes.push(
            "The fleet's hold on it stands even so; `kubectl breaker reset` lifts that.".into(),
        );
    }
    let is_held = |at: &SocketAddr| {
        snapshot.address_reports(*at).any(|report| report.rule.held_until.is_some())
    };
    notes.extend(selection.addresses(&snapshot.tables).into_iter().filter(is_held).map(|at| {
        format!("{at} is still refused because its endpoint is open; reset that, or force the address closed.")
    }));
    notes
}

/// Why nothing is enforced, though the pause has ended.
fn limits_of_resume(snapshot: &Snapshot) -> Option<String> {
    let why = match (snapshot.catalog.config.observe_only, snapshot.tables.is_paused()) {
        _ if snapshot.mode() == Mode::Unguarded => "the hooks are off",
        (true, _) => "`observe_only` is on",
        (false, true) => "the fleet is paused; `kubectl breaker resume` ends that",
        (false, false) => "the config has `enabled = false`",
    };
    (!snapshot.is_enforcing()).then(|| format!("Nothing is stopped even so, since {why}."))
}

/// Where forcing a target open stops less than the operator may think.
fn limits_of_force(snapshot: &Snapshot, addresses: &BTreeSet<SocketAddr>) -> Option<String> {
    if !snapshot.is_enforcing() {
        return Some("Enforcement is off, so nothing is stopped.".into());
    }
    let is_refused = |at| {
        snapshot
            .address_reports(at)
            .any(|it| snapshot.is_refusing(&it) || snapshot.steered_to(&it).is_some())
    };
    let let_by = addresses.iter().filter(|&&at| !is_refused(at));
    let let_by: Vec<_> = let_by.take(8).map(SocketAddr::to_string).collect();
    (!let_by.is_empty() && snapshot.kernel.is_some()).then(|| {
        format!(
            "The kernel still lets {} by: see `refuse` and `enabled`, or force the address itself.",
            let_by.join(", ")
        )
    })
}
