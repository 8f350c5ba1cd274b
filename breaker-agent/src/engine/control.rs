//! Operators' commands. Each is in the kernel's maps before it returns.

use std::{net::SocketAddr, time::Duration};

use breaker_core::{Command, CommandError, Target, Time};

use super::{Engine, Entry, State};
use crate::api::{Done, EventKind, Force, Forced};

const ENDS_WITH_PROCESS: &str =
    "This ends with the agent's process; the lasting switch is `enabled = false` in the config.";

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("{0}")]
    UnknownTarget(String),
    #[error("{0} is never refused: it is DNS, link-local, the Kubernetes API, or in never_refuse")]
    NeverRefused(String),
}

impl Engine {
    pub fn force(&self, request: &Force) -> Result<Done, ControlError> {
        self.update(|state, now| {
            let lasts = request.for_ms.map(Duration::from_millis);
            let until = lasts.map_or(Time::NEVER, |lasts| now + lasts);
            let (command, word) = match request.state {
                Forced::Open => (Command::ForceOpen(until), "open"),
                Forced::Closed => (Command::ForceClosed(until), "closed"),
            };
            let (name, addresses) = state.command(&request.target, command, now)?;
            let how_long = lasts.map_or("until `reset`".into(), |lasts| {
                format!("for {}", humantime::format_duration(lasts))
            });
            let mut notes = vec![ENDS_WITH_PROCESS.to_owned()];
            if request.state == Forced::Open {
                notes.extend(state.limits_of_force(&addresses, now));
            }
            Ok(state.done(format!("{name} is forced {word} {how_long}"), notes, now))
        })
    }

    pub fn reset(&self, target: &str) -> Result<Done, ControlError> {
        self.update(|state, now| {
            let (name, addresses) = state.command(target, Command::Reset, now)?;
            let held = addresses.into_iter().filter(|&at| state.breaker.address_reports(at).any(|report| report.held.is_some()));
            let notes = held.map(|at| format!("{at} is still refused because its endpoint is open; reset that, or force the address closed.")).collect();
            Ok(state.done(format!("{name} is closed and automatic again"), notes, now))
        })
    }

    pub fn set_paused(&self, paused: bool) -> Done {
        self.update(|state, now| {
            state.breaker.set_paused(paused);
            state.renew_lease(now);
            if paused {
                return state.done(
                    "paused: nothing is refused or rejected until `resume`".into(),
                    vec![ENDS_WITH_PROCESS.into()],
                    now,
                );
            }
            let off = (!state.is_enforcing()).then(|| {
                "Nothing is stopped even so, since the config has `enabled = false`.".into()
            });
            state.done("resumed".into(), off.into_iter().collect(), now)
        })
    }

    /// Notes how a reload went.
    pub fn on_reload(&self, result: &Result<Done, String>) {
        self.update(|state, now| {
            state.config_error = result.as_ref().err().cloned();
            let warnings = match result {
                Ok(done) => {
                    state.reloads.applied += 1;
                    state.journal.record(Entry::new(EventKind::Control, done.message.clone()), now);
                    done.notes.clone()
                }
                Err(error) => {
                    state.reloads.failed += 1;
                    vec![format!("reload failed, and the old config runs on: {error}")]
                }
            };
            warnings.into_iter().for_each(|warning| {
                state.journal.record(Entry::new(EventKind::Warning, warning), now)
            });
        });
    }
}

impl State {
    /// Returns the target's name and addresses.
    fn command(
        &mut self,
        target: &str,
        command: Command,
        now: Time,
    ) -> Result<(String, Vec<SocketAddr>), ControlError> {
        let selection = self.select(target)?;
        let addresses = self.addresses_in(&selection).into_iter().collect();
        let endpoints =
            selection.endpoints.iter().map(|(_, endpoint)| Target::Endpoint(endpoint.id));
        let targets: Vec<_> = endpoints.chain(selection.address.map(Target::Address)).collect();
        let name = selection.name;
        for target in targets {
            self.breaker.on_command(target, command, now).map_err(|error| match error {
                CommandError::NeverRefused => ControlError::NeverRefused(name.clone()),
                CommandError::NoSuchCircuit => ControlError::UnknownTarget(format!(
                    "{name} has no circuit, so this agent does not refuse it"
                )),
            })?;
        }
        self.apply_actions(now);
        Ok((name, addresses))
    }

    /// Where forcing a target open stops less than the operator may think.
    fn limits_of_force(&self, addresses: &[SocketAddr], now: Time) -> Option<String> {
        if !self.is_enforcing() {
            return Some("Enforcement is off, so nothing is stopped.".into());
        }
        let let_by = addresses.iter().filter(|&&at| {
            !self.breaker.address_reports(at).any(|report| self.is_refusing(&report, now))
        });
        let let_by: Vec<_> = let_by.take(8).map(SocketAddr::to_string).collect();
        (!let_by.is_empty() && self.maps.is_some()).then(|| {
            format!("The kernel still lets {} by: see `refuse` and `enabled`, or force the address itself.", let_by.join(", "))
        })
    }

    fn done(&mut self, message: String, notes: Vec<String>, now: Time) -> Done {
        self.journal.record(Entry::new(EventKind::Control, message.clone()), now);
        Done { message, notes }
    }
}
