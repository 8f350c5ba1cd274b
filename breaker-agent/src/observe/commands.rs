//! Operators' commands. Each has taken effect in the kernel before it returns.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use breaker_core::{Command, CommandError, Target, Time};
use hyper::StatusCode;

use super::access::Denial;
use crate::{
    api::{Done, Force, Forced},
    clock,
    event::{Event, Events},
    routes::select,
    snapshot::Snapshot,
};

const ENDS_WITH_PROCESS: &str =
    "This ends with the agent's process; the lasting switch is `enabled = false` in the config.";

pub async fn force(events: &Events, request: &Force) -> Result<Done, Denial> {
    let lasts = request.for_ms.map(Duration::from_millis);
    let until = lasts.map_or(Time::NEVER, |lasts| clock::now() + lasts);
    let (command, word) = match request.state {
        Forced::Open => (Command::ForceOpen(until), "open"),
        Forced::Closed => (Command::ForceClosed(until), "closed"),
    };
    let how_long = lasts.map_or("until `reset`".into(), |lasts| {
        format!("for {}", humantime::format_duration(lasts))
    });
    let effect = format!("is forced {word} {how_long}");
    let (message, addresses) = send(events, &request.target, command, &effect).await?;
    let after = events.snapshot().await;
    let limits = (request.state == Forced::Open).then(|| limits_of_force(&after, &addresses));
    Ok(Done {
        message,
        notes: [ENDS_WITH_PROCESS.into()].into_iter().chain(limits.flatten()).collect(),
    })
}

pub async fn reset(events: &Events, target: &str) -> Result<Done, Denial> {
    let effect = "is closed and automatic again";
    let (message, addresses) = send(events, target, Command::Reset, effect).await?;
    let after = events.snapshot().await;
    let is_held =
        |at: &SocketAddr| after.address_reports(*at).any(|it| it.rule.held_until.is_some());
    let note = |at| {
        format!(
            "{at} is still refused because its endpoint is open; reset that, or force the address closed."
        )
    };
    Ok(Done { message, notes: addresses.into_iter().filter(is_held).map(note).collect() })
}

/// `enabled` is whether the config lets any circuit stop anything.
pub async fn set_paused(events: &Events, paused: bool, enabled: bool) -> Done {
    let (message, note) = if paused {
        ("paused: nothing is refused or rejected until `resume`", Some(ENDS_WITH_PROCESS))
    } else {
        let note = "Nothing is stopped even so, since the config has `enabled = false`.";
        ("resumed", (!enabled).then_some(note))
    };
    events.send(Event::Command(vec![breaker_core::Event::Paused(paused)], message.into())).await;
    events.flush().await;
    Done { message: message.into(), notes: note.into_iter().map(String::from).collect() }
}

/// Returns the sentence that records the command, and the target's addresses.
async fn send(
    events: &Events,
    target: &str,
    command: Command,
    effect: &str,
) -> Result<(String, BTreeSet<SocketAddr>), Denial> {
    let before = events.snapshot().await;
    let selection = select(&before.catalog, &before.tables, target)
        .map_err(|why| (StatusCode::NOT_FOUND, why))?;
    let name = &selection.name;
    let endpoints = selection.endpoints.iter().map(|(_, endpoint)| Target::Endpoint(endpoint.id));
    let checked =
        endpoints.chain(selection.bare.iter().copied().map(Target::Address)).map(|target| {
            before
                .tables
                .check(target, command)
                .map(|()| breaker_core::Event::Command(target, command))
        });
    let commands = checked.collect::<Result<_, _>>().map_err(|error| match error {
        CommandError::NeverRefused => (
            StatusCode::CONFLICT,
            format!("{name} is never refused: it is DNS, link-local, the Kubernetes API, or in never_refuse"),
        ),
        CommandError::NoSuchCircuit => {
            (StatusCode::NOT_FOUND, format!("{name} has no circuit, so this agent does not refuse it"))
        }
    })?;
    if selection.endpoints.is_empty() && selection.bare.is_empty() {
        let why = format!("no address of {name} has a circuit; add a port to name them all");
        return Err((StatusCode::NOT_FOUND, why));
    }
    let message = format!("{name} {effect}");
    events.send(Event::Command(commands, message.clone())).await;
    Ok((message, selection.addresses(&before.tables)))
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
