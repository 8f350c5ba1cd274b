//! Operators' commands. Each has taken effect in the kernel before it returns.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use breaker_core::{Command, CommandError, Time};
use hyper::StatusCode;

use super::{access::Denial, state_file::StateFile};
use crate::{
    api::{Done, Force, Forced, Held, Hold, Pause},
    config::redact,
    event::{Event, Events},
    holds::{Terms, describe},
    routes::Selection,
    snapshot::{Part, Snapshot},
};

const ENDS_WITH_PROCESS: &str =
    "This ends with the agent's process; set admin.state_file to have it outlast a restart.";

/// One command, with what it needs.
pub struct Commands<'a> {
    pub events: &'a Events,
    pub state: &'a mut StateFile,
    /// Who gives it, as they say.
    pub by: Option<String>,
}

impl Commands<'_> {
    pub async fn force(
        mut self,
        Force { target, state, for_ms, reason }: Force,
    ) -> Result<Done, Denial> {
        let before = self.events.snapshot().await;
        let command = if state == Forced::Open { Command::ForceOpen } else { Command::ForceClosed };
        let selection = select(&before, &target, command(Time::NEVER))?;
        let addresses = selection.addresses(&before.tables);
        let hold = self.begin(state.into(), Some(selection.name.clone()), for_ms, reason)?;
        if state == Forced::Closed {
            self.state.holds.lift_circuits(|it| it.parse().is_ok_and(|at| addresses.contains(&at)));
        }
        let mut done = self.add(Hold { circuits: selection.circuits(), ..hold }).await?;
        if state == Forced::Open {
            done.notes.extend(limits_of_force(&*self.events.snapshot().await, &addresses));
        }
        Ok(done)
    }

    pub async fn reset(mut self, target: &str) -> Result<Done, Denial> {
        let before = self.events.snapshot().await;
        // The target of a hold may have left the config since.
        let was_held = self.state.holds.lift(Some(&redact(target)));
        let selection = match select(&before, target, Command::Reset) {
            Err(_) if was_held => {
                let message = format!("{} is no longer forced", redact(target.trim()));
                return Ok(Done { message, notes: self.publish().await });
            }
            selection => selection?,
        };
        let (circuits, addresses) = (selection.circuits(), selection.addresses(&before.tables));
        self.state.holds.lift_circuits(|it| {
            circuits.iter().any(|own| own == it)
                || it.parse().is_ok_and(|at| addresses.contains(&at))
        });
        let mut notes = self.publish().await;
        let message = format!("{} is closed and automatic again", selection.name);
        let resets = selection.targets().map(|it| breaker_core::Event::Command(it, Command::Reset));
        self.events.send(Event::Command(resets.collect(), message.clone())).await;
        let after = self.events.snapshot().await;
        if selection.targets().any(|it| after.tables.forced(it).is_some()) {
            notes.push(
                "The fleet's hold on it stands even so; `kubectl breaker reset` lifts that.".into(),
            );
        }
        let is_held =
            |at: &&SocketAddr| after.address_reports(**at).any(|it| it.rule.held_until.is_some());
        notes.extend(addresses.iter().filter(is_held).map(|at| {
            format!("{at} is still refused because its endpoint is open; reset that, or force the address closed.")
        }));
        Ok(Done { message, notes })
    }

    pub async fn pause(mut self, Pause { for_ms, reason }: Pause) -> Result<Done, Denial> {
        let hold = self.begin(Held::Paused, None, for_ms, reason)?;
        self.add(hold).await
    }

    pub async fn resume(mut self) -> Done {
        self.state.holds.lift(None);
        let mut notes = self.publish().await;
        let after = self.events.snapshot().await;
        let why = match (after.catalog.config.observe_only, after.tables.is_paused()) {
            (true, _) => "`observe_only` is on",
            (false, true) => "the fleet is paused; `kubectl breaker resume` ends that",
            (false, false) => "the config has `enabled = false`",
        };
        notes.extend(
            (!after.is_enforcing()).then(|| format!("Nothing is stopped even so, since {why}.")),
        );
        Done { message: "resumed".into(), notes }
    }

    fn begin(
        &mut self,
        state: Held,
        target: Option<String>,
        for_ms: Option<u64>,
        reason: Option<String>,
    ) -> Result<Hold, Denial> {
        let terms = Terms { lasts: for_ms.map(Duration::from_millis), reason, by: self.by.take() };
        terms.begin(state, target).map_err(|why| (StatusCode::UNPROCESSABLE_ENTITY, why))
    }

    async fn add(&mut self, hold: Hold) -> Result<Done, Denial> {
        let message = describe(&Hold { by: None, reason: None, ..hold.clone() });
        self.state.holds.add(hold).map_err(|why| (StatusCode::CONFLICT, why))?;
        let mut notes = self.publish().await;
        notes.extend(self.state.path.is_none().then(|| ENDS_WITH_PROCESS.into()));
        Ok(Done { message, notes })
    }

    /// The holds take effect first, so that no slow or full disk can hold up a pause. Returns a note
    /// if they could not be saved.
    async fn publish(&mut self) -> Vec<String> {
        self.events.send(Event::Holds { holds: self.state.holds.clone(), fleet: false }).await;
        let trouble = self.state.save().await.err();
        self.events.send(Event::Trouble(Part::StateFile, trouble.clone())).await;
        self.events.flush().await;
        trouble.into_iter().collect()
    }
}

/// The target's circuits, if `command` would have an effect on them.
fn select<'a>(
    snapshot: &'a Snapshot,
    target: &str,
    command: Command,
) -> Result<Selection<'a>, Denial> {
    let selection = snapshot.select(target).map_err(|why| (StatusCode::NOT_FOUND, why))?;
    let name = &selection.name;
    let checked = selection.targets().try_for_each(|it| snapshot.tables.check(it, command));
    checked.map_err(|error| match error {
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
    Ok(selection)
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
