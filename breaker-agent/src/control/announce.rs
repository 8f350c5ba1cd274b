//! Tells people what the control loop has done: in the journal, and in Events on their pods.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use breaker_core::{
    Balance, Cause, Fault, Plan, PodId, Scope, State, Subject, Tables, Target, Time, Transition,
    address_reports, balance, enforcement,
};
use tokio::sync::mpsc;

use super::{
    backends,
    journal::{Entry, Journal},
    pods::Pods,
};
use crate::{
    api::{Done, EventKind},
    clock::{self, Moment},
    english::{self, named},
    event::KubeEvent,
    routes::{Catalog, Directory},
    snapshot::{Condition, Part},
};

/// A sentence names so many of a Service's failed backends.
const BACKENDS_NAMED: usize = 3;

/// What is kept for people: the journal, the pods' names, and how the agent itself is doing.
pub struct Announcer {
    pub journal: Journal,
    pub pods: Pods,
    pub condition: Condition,
    pub kube_events: mpsc::Sender<KubeEvent>,
}

/// What is needed to put an address or a circuit into words.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub tables: &'a Tables,
    pub catalog: &'a Catalog,
    pub directory: &'a Directory,
}

impl View<'_> {
    fn names_of(self, address: SocketAddr) -> Vec<String> {
        self.directory.names_of(address.ip(), self.tables)
    }

    fn named(self, address: SocketAddr) -> String {
        named(address, &self.names_of(address))
    }

    /// Such as `2 of 3 backends, away from shop/web-1 (10.0.0.7:80): connect timeout`.
    fn describe(self, Balance { backends, targets, failed }: &Balance) -> String {
        let share = format!("{} of {}", targets.len(), english::count(*backends as u64, "backend"));
        let Some(first) = failed.first() else { return share };
        let mut names: Vec<_> =
            failed.iter().take(BACKENDS_NAMED).map(|backend| self.named(backend.address)).collect();
        names.extend(
            (failed.len() > names.len()).then(|| format!("{} more", failed.len() - names.len())),
        );
        format!("{share}, away from {}: {}", names.join(", "), english::cause(&first.report.cause))
    }
}

impl Announcer {
    /// Records the plan's transitions, and its changes to steering.
    pub fn apply(&mut self, plan: &Plan, view: View) {
        plan.transitions.iter().for_each(|transition| self.on_transition(transition, view));
        for &(at, scope, to) in &plan.steering {
            self.on_steering(at, scope, to.map(|to| to.to_string()), view);
        }
        for &(at, scope, _) in &plan.targets {
            let balance = balance(view.tables, at, scope, clock::now());
            let steered = balance.filter(|balance| !balance.targets.is_empty());
            self.on_steering(at, scope, steered.map(|balance| view.describe(&balance)), view);
        }
    }

    fn on_transition(&mut self, &Transition { subject, from, ref to }: &Transition, view: View) {
        let about = match subject {
            Subject::Address(address, scope) => self.entry_about(address, scope, view),
            Subject::Endpoint(id) => {
                let Some(endpoint) = view.catalog.endpoint(id) else { return };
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

    fn on_steering(&mut self, at: SocketAddr, scope: Scope, to: Option<String>, view: View) {
        let has_hooks = self.condition.attachment.cgroup.is_some();
        if has_hooks && enforcement(view.tables, Target::Address(at), scope).is_enforced() {
            let reason = to.map_or("its clients are no longer steered".into(), |to| {
                format!("steering its clients to {to}")
            });
            self.journal.record(Entry {
                kind: EventKind::Steering,
                reason,
                ..self.entry_about(at, scope, view)
            });
        }
    }

    /// A connection has been cut, which may happen while its address is Closed.
    pub fn on_cut(&mut self, at: SocketAddr, scope: Scope, fault: &Fault, view: View) {
        let reason = format!("ended a waiting connection: {}", english::fault(fault));
        self.journal.record(Entry {
            kind: EventKind::Refusal,
            reason,
            ..self.entry_about(at, scope, view)
        });
    }

    /// A transition of an address, with no reason yet.
    fn entry_about(&self, address: SocketAddr, scope: Scope, view: View) -> Entry {
        Entry {
            target: Some(address.to_string()),
            names: view.names_of(address),
            caller: self.pods.names().who(scope),
            ..Entry::new(EventKind::Transition, String::new())
        }
    }

    /// A pod was `refused` an address, or else steered from it.
    pub fn on_pod_met(&mut self, address: SocketAddr, pod: PodId, refused: bool, view: View) {
        let (scope, now) = (Scope::Pod(pod), clock::now());
        if !self.pods.is_worth_reporting((pod, address, refused), now) {
            return;
        }
        // The pod's own circuit comes after the node's, and decides if it has tripped.
        let tables = view.tables;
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
        let target = view.named(address);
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
                    view.describe(&balance)
                ),
            ),
            (_, Some(other)) => (
                "ConnectionsSteered",
                format!(
                    "Connections to {target} are steered to {}: {why}. That lasts {until}.",
                    view.named(other)
                ),
            ),
            _ => return,
        };
        if let Some(pod) =
            self.pods.names().enrolled.get(&pod).filter(|_| view.catalog.config.kubernetes.events)
        {
            let (object, uid, about) = (pod.name.clone(), pod.uid.clone(), address.to_string());
            _ = self.kube_events.try_send(KubeEvent {
                kind: "Pod",
                object,
                uid,
                reason,
                about,
                message,
            });
        }
        if refused {
            let (kind, reason) = (EventKind::Refusal, format!("refused a connection: {why}"));
            self.journal.record(Entry { kind, reason, ..self.entry_about(address, scope, view) });
        }
    }

    /// Gives each failing backend and its Service an Event, unless they have had one of late.
    pub fn on_backends(&mut self, view: View, now: Time) {
        if view.catalog.config.kubernetes.events {
            let (names, quiet) = self.pods.names_and_quiet();
            let is_due = |service, backend| quiet.is_due((service, backend), now);
            for kube_event in backends::kube_events(view.tables, view.directory, names, is_due, now)
            {
                _ = self.kube_events.try_send(kube_event);
            }
        }
    }

    /// What an operator has done to these circuits, or what has come of it.
    pub fn on_control(&mut self, sentences: Vec<String>, circuits: Arc<[Target]>) {
        for sentence in sentences {
            let circuits = circuits.clone();
            self.journal.record(Entry { circuits, ..Entry::new(EventKind::Control, sentence) });
        }
    }

    /// Records how a reload has ended, with its warnings.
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
        // To be told to stop is nothing to warn of.
        let kind = if part == Part::Stopping { EventKind::Control } else { EventKind::Warning };
        let entry = match trouble {
            Some(trouble) => {
                troubles.insert(part, trouble.clone()).is_none().then(|| Entry::new(kind, trouble))
            }
            None => troubles
                .remove(&part)
                .map(|trouble| Entry::new(EventKind::Control, format!("this is over: {trouble}"))),
        };
        entry.into_iter().for_each(|entry| self.journal.record(entry));
    }
}
