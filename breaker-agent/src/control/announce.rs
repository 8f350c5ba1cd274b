//! Tells people what the control loop has done: in the journal, and in Events on their pods.

use std::{net::SocketAddr, sync::atomic::Ordering::Relaxed};

use breaker_core::{
    Balance, Cause, PodId, Scope, State, Subject, Target, Transition, address_reports, balance,
    watch,
};

use super::{journal::Entry, state::Control, traffic::Sources};
use crate::{
    api::{Done, EventKind},
    clock::{self, Moment},
    english::{self, named},
    event::Notice,
    snapshot::{Part, Series},
};

/// A sentence names so many of a Service's failed backends.
const BACKENDS_NAMED: usize = 3;

impl Control {
    pub fn announce(&mut self, Transition { subject, from, to }: Transition) {
        let target = match subject {
            Subject::Address(address, _) => Target::Address(address),
            Subject::Endpoint(id) => Target::Endpoint(id),
        };
        self.recorder.on_transition(
            target,
            (to.state, &to.cause),
            self.model.tables(),
            clock::now(),
        );
        let sources = Sources::new(&self.catalog, &self.kernel);
        let about = match subject {
            Subject::Address(address, scope) => {
                self.traffic.on_trouble(Series::Address(address), 0, sources, clock::now());
                self.entry_about(address, scope)
            }
            Subject::Endpoint(id) => {
                let Some(endpoint) = self.catalog.endpoint(id) else { return };
                self.traffic.on_trouble(
                    Series::Upstream(endpoint.upstream_id),
                    0,
                    sources,
                    clock::now(),
                );
                self.traffic.on_trouble(Series::Endpoint(id), 0, sources, clock::now());
                endpoint.state.transitions[to.state as usize].fetch_add(1, Relaxed);
                Entry {
                    target: Some(endpoint.target.clone()),
                    ..Entry::new(EventKind::Transition, String::new())
                }
            }
        };
        let reason = match (to.state, english::cause(&to.cause)) {
            (State::HalfOpen, cause) => format!("the wait is over ({cause})"),
            (_, cause) => cause,
        };
        self.journal.record(Entry {
            change: Some((from.into(), to.state.into())),
            reason,
            ..about
        });
    }

    pub fn announce_steering(&mut self, at: SocketAddr, scope: Scope, to: Option<SocketAddr>) {
        let watch = watch(self.model.tables(), at, scope, clock::now());
        if self.kernel.is_some() && watch.is_some_and(|it| it.enforced) {
            let reason = to.map_or("its clients are no longer steered".into(), |to| {
                format!("steering its clients to {to}")
            });
            self.journal.record(Entry {
                kind: EventKind::Steering,
                reason,
                ..self.entry_about(at, scope)
            });
        }
    }

    /// A transition of an address, with no reason yet.
    fn entry_about(&self, address: SocketAddr, scope: Scope) -> Entry {
        Entry {
            target: Some(address.to_string()),
            names: self.names_of(address),
            caller: self.pods.names().who(scope),
            ..Entry::new(EventKind::Transition, String::new())
        }
    }

    /// A pod's connects to a Service go to other backends now.
    pub fn announce_targets(&mut self, at: SocketAddr, scope: Scope) {
        let (tables, now) = (self.model.tables(), clock::now());
        if watch(tables, at, scope, now).is_some_and(|it| it.enforced) {
            let reason = match balance(tables, at, scope, now).filter(|it| !it.targets.is_empty()) {
                Some(balance) => format!("steering its clients to {}", self.describe(&balance)),
                None => "its clients are no longer steered".into(),
            };
            self.journal.record(Entry {
                kind: EventKind::Steering,
                reason,
                ..self.entry_about(at, scope)
            });
        }
    }

    fn names_of(&self, address: SocketAddr) -> Vec<String> {
        self.directory.names_of(address.ip(), self.model.tables())
    }

    fn named(&self, address: SocketAddr) -> String {
        named(address, &self.names_of(address))
    }

    /// Such as `2 of 3 backends, away from shop/web-1 (10.0.0.7:80): connect timeout`.
    fn describe(&self, Balance { backends, targets, failed }: &Balance) -> String {
        let share = format!("{} of {}", targets.len(), english::count(*backends as u64, "backend"));
        let Some(first) = failed.first() else { return share };
        let mut names: Vec<_> =
            failed.iter().take(BACKENDS_NAMED).map(|it| self.named(it.address)).collect();
        names.extend(
            (failed.len() > names.len()).then(|| format!("{} more", failed.len() - names.len())),
        );
        format!("{share}, away from {}: {}", names.join(", "), english::cause(&first.report.cause))
    }

    /// A pod was `refused` an address, or else steered from it.
    pub fn announce_to_pod(&mut self, address: SocketAddr, pod: PodId, refused: bool) {
        let (scope, now) = (Scope::Pod(pod), clock::now());
        if !self.pods.is_worth_reporting((pod, address, refused), now) {
            return;
        }
        // The pod's own circuit comes after the node's, and decides if it has tripped.
        let tables = self.model.tables();
        let deciding = address_reports(tables, address, now)
            .filter(|it| it.scope == Scope::Shared || it.scope == scope)
            .filter(|it| {
                it.rule.open_until.or(it.rule.held_until).is_some() || it.rule.steer_to.is_some()
            })
            .last();
        let why = match deciding.as_ref().map(|it| &it.report.cause) {
            None | Some(Cause::Initial) => "its circuit was open".into(),
            Some(cause) => english::cause(cause),
        };
        let ends =
            deciding.as_ref().and_then(|it| it.report.retry_at).map(|at| Moment::at(now).stamp(at));
        let until = match (deciding.as_ref().is_some_and(|it| it.rule.forced), ends) {
            (true, Some(ends)) => format!("until {ends}"),
            (true, None) => "until an operator resets it".into(),
            (false, Some(ends)) => {
                format!("until it answers again; the next trial is due by {ends}")
            }
            (false, None) => "until it answers again".into(),
        };
        let target = self.named(address);
        let (reason, message) = match (
            balance(tables, address, scope, now),
            deciding.and_then(|it| it.rule.steer_to),
        ) {
            _ if refused => (
                "ConnectionsRefused",
                format!("Connections to {target} are refused: {why}. That lasts {until}."),
            ),
            (Some(balance), _) if !balance.targets.is_empty() => (
                "ConnectionsSteered",
                format!(
                    "Connections to {target} are steered to {}. That lasts until every backend answers again.",
                    self.describe(&balance)
                ),
            ),
            (_, Some(other)) => (
                "ConnectionsSteered",
                format!(
                    "Connections to {target} are steered to {}: {why}. That lasts {until}.",
                    self.named(other)
                ),
            ),
            _ => return,
        };
        if let Some(pod) =
            self.pods.names().enrolled.get(&pod).filter(|_| self.catalog.config.kubernetes.events)
        {
            let (object, uid, about) = (pod.name.clone(), pod.uid.clone(), address.to_string());
            _ = self.notices.try_send(Notice { kind: "Pod", object, uid, reason, about, message });
        }
        if refused {
            let (kind, reason) = (EventKind::Refusal, format!("refused a connection: {why}"));
            self.journal.record(Entry { kind, reason, ..self.entry_about(address, scope) });
        }
    }

    /// What an operator has done, or what has come of it.
    pub fn announce_control(&mut self, sentences: impl IntoIterator<Item = String>) {
        sentences
            .into_iter()
            .for_each(|it| self.journal.record(Entry::new(EventKind::Control, it)));
    }

    pub fn on_reloaded(&mut self, result: Result<Done, String>) {
        self.condition.config_error = result.as_ref().err().cloned();
        let warnings = match result {
            Ok(Done { message, notes }) => {
                self.condition.reloads_applied += 1;
                self.journal.record(Entry::new(EventKind::Control, message));
                notes
            }
            Err(error) => {
                self.condition.reloads_failed += 1;
                vec![format!("reload failed, and the old config runs on: {error}")]
            }
        };
        for warning in warnings {
            self.journal.record(Entry::new(EventKind::Warning, warning));
        }
    }

    /// Only the beginning and the end of a trouble are recorded, however often it is reported.
    pub fn on_trouble(&mut self, part: Part, trouble: Option<String>) {
        let troubles = &mut self.condition.troubles;
        let entry = match trouble {
            Some(trouble) => troubles
                .insert(part, trouble.clone())
                .is_none()
                .then(|| Entry::new(EventKind::Warning, trouble)),
            None => troubles
                .remove(&part)
                .map(|trouble| Entry::new(EventKind::Control, format!("this is over: {trouble}"))),
        };
        entry.into_iter().for_each(|entry| self.journal.record(entry));
    }
}
