//! The control loop: it takes events, steps the model, applies the plan, and renews the lease.
//!
//! It has a thread to itself, and never waits on a client, a pipe or a disk. It alone renews the
//! hooks' lease, so if it is ever stuck even so, the kernel stops refusing.

mod announce;
mod backends;
mod cgroups;
mod counts;
mod holds;
mod journal;
mod kernel;
mod pods;
mod refusals;
mod traffic;

use std::{future::pending, io, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use announce::{Announcer, View};
use breaker_core::{Event as Fact, Fault, Model, Plan, Scope, State, Subject, Time};
use cgroups::CgroupNames;
use counts::Totals;
use holds::{Context, Effects, HoldRecord};
use jiff::Timestamp;
use journal::{Entry, Journal};
use kernel::Kernel;
use pods::Pods;
use tokio::sync::{mpsc, watch};
use traffic::Traffic;

use crate::{
    api::EventKind,
    bpf::{self, LEASE, Maps, Report, Reports, RingBuffers, Settings},
    checks::Checker,
    clock::{self, Moment},
    event::{Event, Events, KubeEvent, SocketTask},
    holds::Holds,
    net,
    routes::{Catalog, Directory},
    snapshot::{Attachment, Condition, Published, Series, Snapshot},
    task,
};

const TICK: Duration = Duration::from_secs(1);
/// The dashboard's chart gets a point this often, and addresses with no route are tried again.
const TICKS_PER_SAMPLE: u64 = 5;
/// The kernel's reports that are taken at a time, so that a flood starves nothing else.
const BATCH: usize = 64;

/// Where the loop sends what other threads act on.
pub struct Outputs {
    /// These are in force before the hooks get their first lease, and the loop keeps them up to date.
    pub holds: watch::Sender<Holds>,
    pub kube_events: mpsc::Sender<KubeEvent>,
    pub socket_tasks: mpsc::Sender<SocketTask>,
}

/// The model, and the parts that each carry out one share of its plan.
struct Control {
    model: Model,
    holds: HoldRecord,
    catalog: Arc<Catalog>,
    directory: Arc<Directory>,
    /// `None` if the proxy runs alone.
    kernel: Option<Kernel>,
    checker: Checker,
    socket_tasks: mpsc::Sender<SocketTask>,
    announcer: Announcer,
    traffic: Traffic,
    cgroups: CgroupNames,
    next_tick: Time,
    ticks: u64,
}

/// Starts the loop, which runs until the process ends.
pub fn start(
    catalog: Arc<Catalog>,
    attachment: Attachment,
    bpf: Option<(Maps, RingBuffers)>,
    Outputs { holds, kube_events, socket_tasks }: Outputs,
) -> io::Result<(Events, Published)> {
    let (events, inbox) = Events::channel();
    let (journal, traffic) = (Journal::default(), Traffic::default());
    let published = Published {
        journal: journal.events.subscribe(),
        history: journal.samples.subscribe(),
        traffic: traffic.points.subscribe(),
    };
    let sender = events.clone();
    task::spawn_thread("control", move || {
        let (maps, buffers) = bpf.unzip();
        let reports = buffers.map(Reports::new).transpose()?;
        let (started, root) = (clock::now(), attachment.cgroup.as_ref().map(PathBuf::from));
        let (holds, restored) = HoldRecord::restore(holds, started, Timestamp::now());
        let mut control = Control {
            model: Model::new(fastrand::u64(..)),
            holds,
            kernel: maps.map(|maps| Kernel::new(maps, started)),
            checker: Checker::new(
                root.clone().unwrap_or_default(),
                catalog.dialer.clone(),
                sender.clone(),
            ),
            cgroups: CgroupNames::new(root.filter(|_| !attachment.per_pod), sender),
            announcer: Announcer {
                journal,
                pods: Pods::default(),
                condition: Condition { started, attachment, ..Condition::default() },
                kube_events,
            },
            catalog,
            directory: Arc::default(),
            socket_tasks,
            traffic,
            next_tick: started,
            ticks: 0,
        };
        control.announcer.on_control(restored, Arc::default());
        control.configure();
        bpf::sys::release_free_memory();
        Ok(control.run(inbox, reports))
    })?;
    Ok((events, published))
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
            if let Some(message) = reports.as_mut().and_then(Reports::pop_dns) {
                // Where no answer is read, every query would seem to have gone unanswered.
                if let Some(fact) = message.filter(|_| self.catalog.config.kernel.names) {
                    let is_held =
                        matches!(&fact, Fact::Named(name, _) if self.holds.may_cover(name));
                    self.step(fact);
                    if is_held {
                        self.apply_holds();
                    }
                }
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
            Report::TimerSet(id) => _ = self.socket_tasks.try_send(SocketTask::ClearTimeout(id)),
            // The agent was frozen, and an outage from back then may be long over.
            _ if clock::now().since(at) > LEASE => self.step(Fact::HandshakesLost),
            Report::Model(Fact::Broken(at, scope, Fault::Stalled)) => {
                self.on_cut(at, scope, Fault::Stalled)
            }
            Report::Model(fact) => self.step(fact),
            Report::Met { address, scope: Scope::Pod(pod), refused, .. } => {
                let (announcer, view) = self.announcer_with_view();
                announcer.on_pod_met(address, pod, refused, view);
            }
            Report::Met { process, .. } => self.cgroups.want(process.cgroup),
        }
        true
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Model(fact, _unapplied) => self.step(fact),
            Event::Command(request, reply) => {
                let (holds, context) = self.holds_in_context();
                let result = holds.on_request(request, &context);
                _ = reply.send(result.map(|(answer, effects)| {
                    self.carry_out(effects);
                    answer
                }));
            }
            Event::FleetHolds(fleet) => {
                let (holds, context) = self.holds_in_context();
                let effects = holds.on_fleet(fleet, &context);
                self.carry_out(effects);
            }
            Event::Configured(catalog) => {
                self.kernel.iter_mut().for_each(|kernel| kernel.collect(&self.catalog));
                self.count_calls();
                self.announcer.journal.on_configured(&self.catalog, &catalog);
                self.catalog = catalog;
                self.configure();
                bpf::sys::release_free_memory();
            }
            Event::Reloaded(result) => self.announcer.on_reloaded(result),
            Event::Resolved(host) => self.on_resolved(host),
            Event::Scanned(scan) => {
                let totals = Totals::new(&self.catalog, &self.kernel);
                let plan = self.model.on_scan(&scan, &totals, clock::now());
                self.apply(plan);
            }
            Event::Cut { connection, fault, process } => {
                let (at, scope) = (connection.address, connection.scope);
                self.on_cut(at, scope, fault);
                self.kernel.iter_mut().for_each(|kernel| kernel.count_freed(at, scope, process));
                self.cgroups.want(process.cgroup);
            }
            Event::CgroupsFound(found) => self.cgroups.on_found(found),
            Event::Services(changes) => {
                for fact in Arc::make_mut(&mut self.directory).update(changes) {
                    self.step(fact);
                }
                self.apply_holds();
                self.renew_lease();
            }
            Event::Pods(wanted) => {
                for fact in self.announcer.pods.replace(wanted) {
                    if let Some(kernel) = &mut self.kernel {
                        kernel.follow_pods(&fact, &mut self.announcer.journal);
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
            Event::Trouble(part, trouble) => self.announcer.on_trouble(part, trouble),
            Event::Warning { target, message } => {
                self.announcer
                    .journal
                    .record(Entry { target, ..Entry::new(EventKind::Warning, message) });
            }
            Event::Flush(reply) => _ = reply.send(()),
            Event::Snapshot(reply) => _ = reply.send(Box::new(self.snapshot())),
        }
    }

    fn on_cut(&mut self, at: SocketAddr, scope: Scope, fault: Fault) {
        let (announcer, view) = self.announcer_with_view();
        announcer.on_cut(at, scope, &fault, view);
        self.step(Fact::Broken(at, scope, fault));
        self.kernel
            .iter_mut()
            .for_each(|kernel| kernel.follow(at, &self.catalog, self.model.tables()));
    }

    /// Does what is due, and says when something is next.
    fn on_time(&mut self, backlog: bool) -> Time {
        let now = clock::now();
        if now >= self.next_tick {
            self.tick(now);
        }
        self.expire_holds(now);
        // A handshake may be taken for waiting only once its ending cannot still be in the buffer.
        if !backlog && self.model.deadline().is_some_and(|deadline| deadline <= now) {
            if self.kernel.as_mut().is_some_and(Kernel::has_lost_reports) {
                self.step(Fact::HandshakesLost);
            }
            let counts = Totals::new(&self.catalog, &self.kernel);
            let plan = self.model.on_deadline(&counts, clock::now());
            self.apply(plan);
        }

        let deadlines = [self.model.deadline(), self.holds.deadline()];
        deadlines.into_iter().flatten().fold(self.next_tick, Time::min)
    }

    fn tick(&mut self, now: Time) {
        (self.next_tick, self.ticks) = (now + TICK, self.ticks + 1);
        self.renew_lease();
        self.announcer.journal.end_period(now);
        let plan = self.model.sample(&Totals::new(&self.catalog, &self.kernel), now);
        self.apply(plan);
        if let Some(kernel) = &mut self.kernel {
            kernel.maps.retry();
        }
        if self.ticks % TICKS_PER_SAMPLE == 1 {
            if let Some(kernel) = &mut self.kernel {
                kernel.collect(&self.catalog);
            }
            self.count_calls();
            self.announcer.journal.sample(&self.catalog, now);
            self.traffic.sample(self.model.tables(), Totals::new(&self.catalog, &self.kernel), now);
            self.apply_holds();
            let (announcer, view) = self.announcer_with_view();
            announcer.on_backends(view, now);
            self.check_routes(self.model.tables().unroutable().collect());
        }
    }

    fn count_calls(&mut self) {
        let totals = Totals::new(&self.catalog, &self.kernel);
        self.model.count_calls(|target| totals.calls(target), clock::now());
    }

    fn snapshot(&mut self) -> Snapshot {
        self.count_calls();
        // A deadline that has just passed is announced before anybody can see its effect.
        let now = clock::now();
        let plan = self.model.catch_up(now);
        self.apply(plan);
        self.expire_holds(now);
        let kernel =
            self.kernel.as_mut().map(|kernel| kernel.snapshot(&self.catalog, self.model.tables()));
        // The hooks tell of no caller that was only freed.
        let callers = kernel.iter().flat_map(|kernel| &kernel.callers);
        callers.for_each(|it| self.cgroups.want(it.process.cgroup));
        Snapshot {
            moment: Moment::at(now),
            tables: self.model.tables().clone(),
            catalog: self.catalog.clone(),
            condition: self.announcer.condition.clone(),
            pods: self.announcer.pods.names().clone(),
            waits: self.model.waits(now),
            forecast: self.model.forecast().clone(),
            directory: self.directory.clone(),
            cgroups: self.cgroups.names.clone(),
            holds: self.holds.in_force(now),
            kernel,
        }
    }

    fn step(&mut self, fact: Fact) {
        let plan = self.model.handle(fact, clock::now());
        self.apply(plan);
    }

    /// The kernel is told first, then the proxy, and people last.
    fn apply(&mut self, mut plan: Plan) {
        let (catalog, tables) = (&*self.catalog, self.model.tables());
        if let Some(kernel) = &mut self.kernel {
            kernel.apply(&plan, catalog, tables, &mut self.announcer.journal);
        }
        catalog.apply(&mut plan, tables);
        plan.checks.drain(..).for_each(|check| self.checker.start(check));
        if !plan.orders.is_empty() {
            _ = self.socket_tasks.try_send(SocketTask::Orders(std::mem::take(&mut plan.orders)));
        }
        self.traffic.apply(&plan, Totals::new(catalog, &self.kernel), clock::now());
        self.announcer.apply(&plan, View { tables, catalog, directory: &self.directory });
        // When an address opens, it matters whether it is this host's own, and whether the other
        // addresses of its endpoints can be tried at all.
        let mut unsure = Vec::new();
        for transition in &plan.transitions {
            if let (Subject::Address(at, Scope::Shared), State::Open) =
                (transition.subject, transition.to.state)
            {
                let siblings = tables.endpoints_at(at).flat_map(|id| tables.addresses_of(id));
                unsure.extend(siblings.filter(|&&sibling| sibling != at).chain([&at]));
            }
        }
        self.check_routes(unsure);
    }

    fn check_routes(&mut self, addresses: Vec<SocketAddr>) {
        addresses.into_iter().for_each(|at| self.step(Fact::Routed(at, net::route_to(at))));
    }

    fn announcer_with_view(&mut self) -> (&mut Announcer, View<'_>) {
        let Self { announcer, model, catalog, directory, .. } = self;
        (announcer, View { tables: model.tables(), catalog, directory })
    }

    fn configure(&mut self) {
        let Attachment { per_pod, interfaces, .. } = &self.announcer.condition.attachment;
        let layout = self.catalog.layout(*per_pod, !interfaces.is_empty());
        self.move_addresses(Fact::Configured(Box::new(layout)));
        self.apply_holds();
        self.renew_lease();
    }

    fn holds_in_context(&mut self) -> (&mut HoldRecord, Context<'_>) {
        let Self { holds, catalog, model, directory, announcer, .. } = self;
        let follows_fleet =
            announcer.condition.attachment.per_pod && catalog.config.kubernetes.holds.is_some();
        let (tables, now, wall) = (model.tables(), clock::now(), Timestamp::now());
        (holds, Context { catalog, tables, directory, follows_fleet, now, wall })
    }

    /// Brings the model in step with the holds.
    fn apply_holds(&mut self) {
        let (holds, context) = self.holds_in_context();
        let effects = holds.reconcile(&context);
        self.carry_out(effects);
    }

    fn expire_holds(&mut self, now: Time) {
        if self.holds.is_due(now, Timestamp::now()) {
            self.apply_holds();
        }
    }

    fn carry_out(&mut self, Effects { facts, sentences }: Effects) {
        let commanded = facts.iter().filter_map(|fact| match fact {
            Fact::Command(target, _) => Some(*target),
            _ => None,
        });
        let circuits = commanded.collect();
        // The hooks learn of a pause with their lease.
        let has_switch = facts.iter().any(|fact| matches!(fact, Fact::Paused(_)));
        if !facts.is_empty() {
            let plan = self.model.handle_all(facts, clock::now());
            self.apply(plan);
        }
        if has_switch {
            self.renew_lease();
        }
        self.announcer.on_control(sentences, circuits);
    }

    fn on_resolved(&mut self, host: String) {
        let endpoints = self.catalog.endpoints_named(&host);
        let answers = endpoints.map(|it| (it.id, it.connector.addresses())).collect();
        if self.catalog.config.kernel.never_refuse.names.iter().any(|it| it.name == host) {
            self.configure();
        } else {
            self.move_addresses(Fact::Resolved(answers));
        }
        let sources = Totals::new(&self.catalog, &self.kernel);
        for endpoint in self.catalog.endpoints_named(&host) {
            for &at in self.model.tables().addresses_of(endpoint.id) {
                self.traffic.on_listed(Series::Address(at), sources);
            }
        }
    }

    /// Takes a step after which an address may belong to another upstream.
    fn move_addresses(&mut self, fact: Fact) {
        self.step(fact);
        if let Some(kernel) = &mut self.kernel {
            kernel.reassign(&self.catalog, self.model.tables());
        }
    }

    fn renew_lease(&mut self) {
        let config = &self.catalog.config;
        let settings = Settings {
            discover: config.kernel.discover
                || !config.kernel.max_waits.is_empty()
                || self.directory.opted_in() > 0,
            paused: self.model.tables().is_paused(),
            notes_programs: config.is_for_job,
            slow: config.defaults.slow_after(),
        };
        if let Some(kernel) = &mut self.kernel {
            kernel.renew_lease(settings, &mut self.announcer.journal);
        }
    }
}
