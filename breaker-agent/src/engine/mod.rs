//! Holds the circuits, and is the one place that applies their actions: to the kernel's maps, to
//! the proxy's routing, and to the log.
//!
//! The proxy is treated like the hook. It reads what was published for it and counts its successes,
//! with no lock. Only failures and trials come here, and their effect is in the kernel and the
//! routing before the call returns.

mod control;
mod driver;
mod explain;
mod journal;
mod ledger;
mod metrics;
mod pods;
mod registry;
mod status;
mod target;

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError, atomic::Ordering::Relaxed},
};

use breaker_core::{Action, Breaker, Observation, Probe, Stamp, Subject, Time, Transition};
pub use control::ControlError;
use journal::{Entry, Journal};
use ledger::Ledger;
pub use pods::Enrolment;
pub use registry::{Endpoint, Resolution, Routing, Upstream};
use tokio::sync::{Notify, watch};

use crate::{
    api, clock,
    config::Config,
    dns::Answer,
    kernel::{Maps, OwnSockets, Settings},
};

pub struct Engine {
    state: Mutex<State>,
    /// Tells the driver that the next deadline has come closer.
    wake: Notify,
    /// The id of the newest event.
    newest_event: watch::Sender<u64>,
    pub own_sockets: Option<OwnSockets>,
}

/// Where the hooks are.
#[derive(Clone, Debug, Default)]
pub struct Attachment {
    pub cgroup: Option<String>,
    pub per_pod: bool,
    pub interfaces: Vec<String>,
}

struct State {
    config: Arc<Config>,
    breaker: Breaker,
    registry: registry::Registry,
    maps: Option<Maps>,
    attachment: Attachment,
    ledger: Ledger,
    journal: Journal,
    pods: pods::Names,
    started: Time,
    /// When the driver next wakes by itself.
    alarm: Time,
    config_error: Option<String>,
    reloads: metrics::Reloads,
    map_errors: u64,
}

impl Engine {
    pub fn new(
        config: Arc<Config>,
        kernel: Option<(Maps, OwnSockets)>,
        attachment: Attachment,
    ) -> Self {
        let (maps, own_sockets) = kernel.unzip();
        let started = clock::now();
        let state = State {
            config: config.clone(),
            breaker: Breaker::new(fastrand::u64(..)),
            registry: registry::Registry::default(),
            maps,
            attachment,
            ledger: Ledger::new(started),
            journal: Journal::default(),
            pods: pods::Names::default(),
            started,
            alarm: Time::NEVER,
            config_error: None,
            reloads: metrics::Reloads::default(),
            map_errors: 0,
        };
        let engine = Self {
            state: Mutex::new(state),
            wake: Notify::new(),
            newest_event: watch::Sender::new(0),
            own_sockets,
        };
        engine.configure(config);
        engine
    }

    /// Runs `change`, then does all that follows from it.
    fn update<R>(&self, change: impl FnOnce(&mut State, Time) -> R) -> R {
        let state = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let now = clock::now();
        let result = change(state, now);
        state.apply_actions(now);
        if let Some(deadline) = state.breaker.deadline().filter(|&deadline| deadline < state.alarm)
        {
            state.alarm = deadline;
            self.wake.notify_one();
        }
        let newest = state.journal.newest();
        self.newest_event.send_if_modified(|id| std::mem::replace(id, newest) != newest);
        result
    }

    /// Looks at the state, brought up to date first.
    fn inspect<R>(&self, look: impl FnOnce(&State, Time) -> R) -> R {
        self.update(|state, now| {
            state.apply_actions(now);
            state.ledger.collect(state.maps.as_ref());
            look(state, now)
        })
    }

    /// Takes a new config in one step. Circuits that remain keep their state.
    pub fn configure(&self, config: Arc<Config>) {
        self.update(|state, now| {
            let layout = state.registry.rebuild(&config, &state.attachment);
            state.breaker.configure(layout, now);
            for (id, addresses) in state.registry.known_addresses() {
                state.breaker.on_resolved(id, &addresses, now);
            }
            state.config = config;
            state.renew_lease(now);
        });
    }

    pub fn config(&self) -> Arc<Config> {
        self.update(|state, _| state.config.clone())
    }

    pub fn upstreams(&self) -> Vec<Arc<Upstream>> {
        self.update(|state, _| state.registry.upstreams().cloned().collect())
    }

    pub fn on_resolved(&self, host: &str, answer: Answer) {
        self.update(|state, now| {
            for (id, addresses) in state.registry.on_answer(host, answer) {
                state.breaker.on_resolved(id, &addresses, now);
            }
        });
    }

    /// Asks for an endpoint's trial slot.
    pub fn admit(&self, endpoint: &Endpoint) -> Option<Stamp> {
        self.update(|state, now| state.breaker.admit(endpoint.id, now))
    }

    /// A request has failed, or was a trial.
    pub fn on_request(&self, endpoint: &Endpoint, stamp: Stamp, observation: &Observation) {
        self.update(|state, now| {
            let successes = endpoint.live.successes.load(Relaxed);
            state.breaker.on_request(endpoint.id, stamp, observation, successes, now);
        });
    }

    /// Says whether the probe looks like a mistake in the config.
    pub fn on_probe(&self, endpoint: &Endpoint, probe: &Probe, next_due: Time) -> bool {
        let result = if *probe == Probe::Passed {
            &endpoint.live.probes_passed
        } else {
            &endpoint.live.probes_failed
        };
        result.fetch_add(1, Relaxed);
        self.update(|state, now| state.breaker.on_probe(endpoint.id, probe, next_due, now))
    }

    /// The agent got through to one of the endpoint's addresses.
    pub fn on_reached(&self, endpoint: &Endpoint, address: SocketAddr) {
        if endpoint.live.is_tripped(address) {
            self.update(|state, now| state.breaker.on_reached(address, now));
        }
    }

    /// Puts a warning into the log and the events.
    pub fn warn(&self, target: Option<String>, message: String) {
        self.update(|state, now| {
            state
                .journal
                .record(Entry { target, ..Entry::new(api::EventKind::Warning, message) }, now)
        });
    }
}

impl State {
    fn renew_lease(&mut self, now: Time) {
        let settings = Settings {
            discover: self.config.kernel.discover,
            paused: self.breaker.is_paused(),
            slow: self.config.defaults.patience(),
        };
        if let Some(Err(error)) = self.maps.as_mut().map(|maps| maps.renew_lease(settings, now)) {
            self.on_map_error(&error, now);
        }
    }

    fn is_enforcing(&self) -> bool {
        self.config.is_enabled() && !self.breaker.is_paused()
    }

    fn apply_actions(&mut self, now: Time) {
        let mut transitions = Vec::new();
        for action in self.breaker.poll_actions(now) {
            match action {
                Action::SetGate { address, pod, gate } => {
                    let Some(maps) = &mut self.maps else { continue };
                    if let Err(error) = maps.set_gate(address, pod, &gate) {
                        self.on_map_error(&error, now);
                    }
                    if gate.open_until.is_some() || gate.held_until.is_some() {
                        self.ledger.watch(
                            address,
                            self.registry.owner(self.breaker.endpoints_at(address)),
                        );
                    }
                }
                Action::RemoveGate { address, pod } => {
                    let Some(maps) = &mut self.maps else { continue };
                    if pod.is_none() {
                        self.ledger.close(address, maps, now);
                    }
                    maps.remove_gate(address, pod);
                }
                Action::SetEndpoint { id, generation, tripped } => {
                    if let Some(endpoint) = self.registry.endpoint(id) {
                        endpoint.live.publish(generation, tripped);
                    }
                }
                Action::SetRotation { id, rotation } => self.registry.publish(id, rotation),
                Action::Announce(transition) => transitions.push(transition),
            }
        }
        // Telling people can wait until the kernel has been told.
        transitions.into_iter().for_each(|transition| self.announce(transition, now));
    }

    fn announce(&mut self, Transition { subject, from, to }: Transition, now: Time) {
        let (target, pod) = match subject {
            Subject::Endpoint(id) => {
                let Some(endpoint) = self.registry.endpoint(id) else { return };
                endpoint.live.transitions[to.state as usize].fetch_add(1, Relaxed);
                (endpoint.target.clone(), None)
            }
            Subject::Address(address, pod) => {
                (address.to_string(), pod.map(|pod| self.pods.name(pod)))
            }
        };
        let reason = match to.state {
            breaker_core::State::HalfOpen => format!("the wait is over ({})", to.reason),
            _ => to.reason.to_string(),
        };
        let change = Some((from.into(), to.state.into()));
        self.journal.record(
            Entry {
                target: Some(target),
                pod,
                change,
                ..Entry::new(api::EventKind::Transition, reason)
            },
            now,
        );
    }

    fn on_map_error(&mut self, error: &aya::maps::MapError, now: Time) {
        self.map_errors += 1;
        if self.map_errors.is_power_of_two() {
            let message = format!(
                "a kernel map took no entry, so some connections go unguarded ({} so far): {error}",
                self.map_errors
            );
            self.journal.record(Entry::new(api::EventKind::Warning, message), now);
        }
    }
}
