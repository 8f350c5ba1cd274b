//! The control loop: it takes events, steps the model, applies the plan, and renews the lease.
//!
//! It has a thread to itself, and never waits on a client, a pipe or a disk. It alone renews the
//! hooks' lease, so if it is ever stuck even so, the kernel stops refusing.

mod incidents;
mod journal;
mod kernel;
mod pods;
mod refusals;

use std::{
    future::pending,
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use breaker_core::{
    Cause, EndpointId, Event as Fact, Model, Observation, Plan, PodId, Scope, State, Subject,
    SuccessCounts, Successes, Target, Time, Transition, address_reports, watch,
};
use incidents::Recorder;
use journal::{Entry, Journal};
use kernel::Kernel;
use pods::Pods;
use tokio::sync::mpsc;

use crate::{
    api::{Done, EventKind},
    bpf::{self, LEASE, Maps, Report, Reports, RingBuffers, Settings},
    clock::{self, Moment},
    english,
    event::{Event, Events},
    net,
    routes::Catalog,
    snapshot::{Attachment, Condition, Part, Published, Snapshot},
    sources::Rechecks,
    task,
};

const TICK: Duration = Duration::from_secs(1);
/// The dashboard's chart gets a point this often, and addresses with no route are tried again.
const TICKS_PER_SAMPLE: u64 = 5;
/// The kernel's reports that are taken at a time, so that a flood starves nothing else.
const BATCH: usize = 64;

/// The loop runs until the process ends.
pub fn start(
    catalog: Arc<Catalog>,
    attachment: Attachment,
    bpf: Option<(Maps, RingBuffers)>,
) -> io::Result<(Events, Published)> {
    let (events, inbox) = Events::channel();
    let (journal, published) = Journal::new();
    let sender = events.clone();
    task::spawn_thread("control", move || {
        let (maps, buffers) = bpf.unzip();
        let reports = buffers.map(Reports::new).transpose()?;
        let started = clock::now();
        let mut control = Control {
            model: Model::new(fastrand::u64(..)),
            rechecks: Rechecks::new(catalog.dialer.clone(), sender),
            recorder: Recorder { is_on: catalog.config.is_for_job, ..Recorder::default() },
            catalog,
            kernel: maps.map(|maps| Kernel::new(maps, started)),
            journal,
            pods: Pods::default(),
            condition: Condition { started, attachment, ..Condition::default() },
            next_tick: started,
            ticks: 0,
        };
        control.configure();
        bpf::sys::release_free_memory();
        Ok(control.run(inbox, reports))
    })?;
    Ok((events, published))
}

struct Control {
    model: Model,
    catalog: Arc<Catalog>,
    /// `None` if the proxy runs alone.
    kernel: Option<Kernel>,
    rechecks: Rechecks,
    journal: Journal,
    recorder: Recorder,
    pods: Pods,
    condition: Condition,
    next_tick: Time,
    ticks: u64,
}

impl Control {
    async fn run(mut self, mut inbox: mpsc::Receiver<Event>, mut reports: Option<Reports>) {
        let mut event = None;
        loop {
            // The reports go first, so that whoever asks after a connect sees its outcome.
            let mut backlog = self.take_reports(&mut reports);
            if let Some(event) = event.take() {
                self.on_event(event);
                backlog = self.take_reports(&mut reports);
            }
            let wake_at = self.on_time(backlog);
            let arrival = async {
                match &mut reports {
                    _ if backlog => tokio::task::yield_now().await,
                    Some(reports) => reports.arrival().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                Some(next) = inbox.recv() => event = Some(next),
                () = arrival => {}
                () = tokio::time::sleep(wake_at.since(clock::now())) => {}
            }
        }
    }

    /// Says whether more may be waiting.
    fn take_reports(&mut self, reports: &mut Option<Reports>) -> bool {
        for _ in 0..BATCH {
            // A name comes before the failures of the addresses that it gave.
            if let Some(answer) = reports.as_mut().and_then(Reports::pop_answer) {
                answer.into_iter().for_each(|fact| self.step(fact));
            } else if !self.take_report(reports) {
                return false;
            }
        }
        // However many answers there are, the other reports get their turn.
        self.take_report(reports);
        true
    }

    /// Says whether there was one.
    fn take_report(&mut self, reports: &mut Option<Reports>) -> bool {
        let Some((report, at)) = reports.as_mut().and_then(Reports::pop) else { return false };
        match report {
            // The agent was frozen, and an outage from back then may be long over.
            _ if clock::now().since(at) > LEASE => self.step(Fact::HandshakesLost),
            Report::Model(fact) => self.step(fact),
            Report::Refused(address, pod) => self.on_pod_refused(address, pod),
        }
        true
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Model(fact, _unapplied) => self.step(fact),
            Event::Command(facts, message) => {
                facts.into_iter().for_each(|fact| self.step(fact));
                self.renew_lease();
                self.journal.record(Entry::new(EventKind::Control, message));
            }
            Event::Configured(catalog) => {
                self.catalog = catalog;
                self.configure();
                bpf::sys::release_free_memory();
            }
            Event::Reloaded(result) => self.on_reloaded(result),
            Event::Resolved(host) => self.on_resolved(host),
            Event::Rechecked { address, ending, took } => {
                let successes = self.counts().of_handshakes(address, Scope::Shared);
                self.step(Fact::Rechecked { address, ending, took, successes });
            }
            Event::Freed(address) => {
                let owner =
                    || self.catalog.owner(self.model.tables().endpoints_at(address)).cloned();
                self.kernel.iter_mut().for_each(|kernel| kernel.count_freed(address, owner));
            }
            Event::Pods(wanted) => {
                for fact in self.pods.replace(wanted) {
                    if let Some(kernel) = &mut self.kernel {
                        kernel.follow_pods(&fact, &mut self.journal);
                    }
                    self.step(fact);
                }
            }
            Event::Reattached(cgroup) => {
                if let Some(kernel) = &mut self.kernel {
                    kernel.maps.move_pods_root(cgroup);
                }
                self.renew_lease();
            }
            Event::Trouble(part, trouble) => self.on_trouble(part, trouble),
            Event::Warning { target, message } => {
                self.journal.record(Entry { target, ..Entry::new(EventKind::Warning, message) });
            }
            Event::Flush(reply) => _ = reply.send(()),
            Event::Snapshot(reply) => _ = reply.send(Box::new(self.snapshot())),
            Event::Watches(addresses, reply) => {
                let (tables, now) = (self.model.tables(), clock::now());
                let watched = addresses.into_iter().filter_map(|(at, scope)| {
                    Some((
                        (at, scope),
                        (watch(tables, at, scope, now)?, self.kernel.as_ref()?.speaks_tls(at)),
                    ))
                });
                _ = reply.send(watched.collect());
            }
        }
    }

    /// Does what is due, and says when something is next.
    fn on_time(&mut self, backlog: bool) -> Time {
        let now = clock::now();
        if now >= self.next_tick {
            self.tick(now);
        }
        // A handshake may be taken for waiting only once its ending cannot still be in the buffer.
        if !backlog && self.model.deadline().is_some_and(|deadline| deadline <= now) {
            if self.kernel.as_mut().is_some_and(Kernel::has_lost_reports) {
                self.step(Fact::HandshakesLost);
            }
            let counts = Counts(&self.catalog, self.kernel.as_ref());
            let plan = self.model.on_deadline(&counts, clock::now());
            self.apply(plan);
        }
        let next_dial = self.rechecks.dial_due(now);
        next_dial.into_iter().chain(self.model.deadline()).fold(self.next_tick, Time::min)
    }

    fn tick(&mut self, now: Time) {
        (self.next_tick, self.ticks) = (now + TICK, self.ticks + 1);
        self.renew_lease();
        self.journal.end_period(now);
        self.model.sample_successes(&Counts(&self.catalog, self.kernel.as_ref()), now);
        if let Some(kernel) = &mut self.kernel {
            kernel.maps.retry();
        }
        if self.ticks % TICKS_PER_SAMPLE == 1 {
            if let Some(kernel) = &mut self.kernel {
                kernel.collect(&self.catalog);
            }
            self.journal.sample(&self.catalog, now);
            self.check_routes(self.model.tables().unroutable().collect());
        }
    }

    fn counts(&self) -> Counts<'_> {
        Counts(&self.catalog, self.kernel.as_ref())
    }

    fn step(&mut self, fact: Fact) {
        if let Fact::RequestEnded { endpoint, observation: Observation::Fault(fault), .. } = &fact
            && self.catalog.endpoint(*endpoint).is_some_and(|it| it.policy.break_on.counts(fault))
        {
            let target = Target::Endpoint(*endpoint);
            self.recorder.on_failure(target, fault, self.model.tables(), clock::now());
        }
        let plan = self.model.handle(fact, clock::now());
        self.apply(plan);
    }

    /// The kernel is told first, then the proxy, and people last.
    fn apply(&mut self, plan: Plan) {
        let (catalog, tables) = (&*self.catalog, self.model.tables());
        if let Some(kernel) = &mut self.kernel {
            for &(at, scope, rule) in &plan.rules {
                let target = Target::Address(at);
                match rule {
                    None if scope == Scope::Shared => {
                        self.recorder.on_forgotten(target, || kernel.tally(at, catalog));
                    }
                    // It may be refused or steered from with no failure of its own.
                    Some(rule) if rule.held_until.is_some() || rule.steer_to.is_some() => {
                        self.recorder.open(target, tables, clock::now());
                    }
                    _ => {}
                }
            }
            kernel.apply(plan.rules, catalog, tables, &mut self.journal);
        }
        for (id, published) in plan.endpoints {
            if let Some(endpoint) = catalog.endpoint(id) {
                endpoint.state.publish(published);
            }
        }
        plan.rotations.into_iter().for_each(|(id, rotation)| catalog.publish(id, rotation));
        plan.rechecks.into_iter().for_each(|(at, recheck)| self.rechecks.set(at, recheck));
        for (at, fault) in plan.failed_handshakes {
            let owner = catalog.owner(tables.endpoints_at(at));
            catalog.stops_of(owner).failed_handshakes.count_fault(&fault);
            self.recorder.on_failure(Target::Address(at), &fault, tables, clock::now());
        }
        // An endpoint is as healthy as its healthiest address, so when one of them opens, it
        // matters whether the others can be tried at all.
        let mut siblings = Vec::new();
        for Transition { subject, to, .. } in &plan.transitions {
            if let (&Subject::Address(at, Scope::Shared), State::Open) = (subject, to.state) {
                let all = tables.endpoints_at(at).flat_map(|id| tables.addresses_of(id));
                siblings.extend(all.filter(|&&sibling| sibling != at));
            }
        }
        plan.transitions.into_iter().for_each(|transition| self.announce(transition));
        plan.steering.into_iter().for_each(|(at, scope, to)| self.announce_steering(at, scope, to));
        self.check_routes(siblings);
    }

    fn check_routes(&mut self, addresses: Vec<SocketAddr>) {
        addresses.into_iter().for_each(|at| self.step(Fact::Routable(at, net::has_route(at))));
    }

    fn announce(&mut self, Transition { subject, from, to }: Transition) {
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
        let about = match subject {
            Subject::Address(address, scope) => self.entry_about(address, scope),
            Subject::Endpoint(id) => {
                let Some(endpoint) = self.catalog.endpoint(id) else { return };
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

    fn announce_steering(&mut self, at: SocketAddr, scope: Scope, to: Option<SocketAddr>) {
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
            names: self.model.tables().names_of(address.ip()).map(String::from).collect(),
            caller: self.pods.names().who(scope),
            ..Entry::new(EventKind::Transition, String::new())
        }
    }

    fn on_pod_refused(&mut self, address: SocketAddr, pod: PodId) {
        let (scope, now) = (Scope::Pod(pod), clock::now());
        if !self.pods.is_worth_reporting(pod, address, now) {
            return;
        }
        // The pod's own circuit comes after the node's, and decides if it has tripped.
        let deciding = address_reports(self.model.tables(), address, now)
            .filter(|it| it.scope == Scope::Shared || it.scope == scope)
            .filter(|it| it.rule.open_until.or(it.rule.held_until).is_some())
            .last();
        let why = match deciding.map(|it| it.report.cause) {
            None | Some(Cause::Initial) => "its circuit was open".into(),
            Some(cause) => english::cause(&cause),
        };
        let (kind, reason) = (EventKind::Refusal, format!("refused a connection: {why}"));
        self.journal.record(Entry { kind, reason, ..self.entry_about(address, scope) });
    }

    fn configure(&mut self) {
        let Attachment { per_pod, interfaces, .. } = &self.condition.attachment;
        let layout = self.catalog.layout(*per_pod, !interfaces.is_empty());
        self.move_addresses(Fact::Configured(Box::new(layout)));
        self.renew_lease();
    }

    fn on_resolved(&mut self, host: String) {
        let endpoints = self.catalog.endpoints_named(&host);
        let answers = endpoints.map(|it| (it.id, it.connector.addresses())).collect();
        if self.catalog.config.kernel.never_refuse.names.iter().any(|it| it.name == host) {
            self.configure();
        } else {
            self.move_addresses(Fact::Resolved(answers));
        }
    }

    /// Takes a step after which an address may belong to another upstream.
    fn move_addresses(&mut self, fact: Fact) {
        self.step(fact);
        if let Some(kernel) = &mut self.kernel {
            kernel.reassign(&self.catalog, self.model.tables());
        }
    }

    fn on_reloaded(&mut self, result: Result<Done, String>) {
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
    fn on_trouble(&mut self, part: Part, trouble: Option<String>) {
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

    fn renew_lease(&mut self) {
        let config = &self.catalog.config;
        let settings = Settings {
            discover: config.kernel.discover,
            paused: self.model.tables().is_paused(),
            notes_programs: config.is_for_job,
            slow: config.defaults.slow_after(),
        };
        if let Some(kernel) = &mut self.kernel {
            kernel.renew_lease(settings, &mut self.journal);
        }
    }

    fn snapshot(&mut self) -> Snapshot {
        // A deadline that has just passed is announced before anybody can see its effect.
        let now = clock::now();
        let plan = self.model.catch_up(now);
        self.apply(plan);
        Snapshot {
            moment: Moment::at(now),
            tables: self.model.tables().clone(),
            catalog: self.catalog.clone(),
            condition: self.condition.clone(),
            pods: self.pods.names().clone(),
            incidents: self.recorder.incidents.clone(),
            kernel: self.kernel.as_mut().map(|kernel| kernel.snapshot(&self.catalog)),
        }
    }
}

/// Where successes are counted: by the proxy for each endpoint, and by the hooks for each address.
struct Counts<'a>(&'a Catalog, Option<&'a Kernel>);

impl SuccessCounts for Counts<'_> {
    fn of_requests(&self, id: EndpointId) -> u64 {
        self.0.endpoint(id).map_or(0, |endpoint| endpoint.state.successes())
    }

    fn of_handshakes(&self, address: SocketAddr, scope: Scope) -> Successes {
        self.1.map_or(Successes::default(), |kernel| kernel.maps.successes(address, scope))
    }
}
