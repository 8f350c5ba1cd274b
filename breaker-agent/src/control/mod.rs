//! The control loop: it takes events, steps the model, applies the plan, and renews the lease.
//!
//! It has a thread to itself, and never waits on a client, a pipe or a disk. It alone renews the
//! hooks' lease, so if it is ever stuck even so, the kernel stops refusing.

mod announce;
mod apply;
mod cgroups;
mod holds;
mod incidents;
mod journal;
mod kernel;
mod pods;
mod refusals;
mod state;
mod traffic;

use std::{future::pending, io, path::PathBuf, sync::Arc, time::Duration};

use breaker_core::{Event as Fact, Model, Scope, SuccessCounts, Time, watch};
use cgroups::CgroupNames;
use holds::HoldRecord;
use incidents::Recorder;
use jiff::Timestamp;
use journal::{Entry, Journal};
use kernel::Kernel;
use pods::Pods;
use state::{Control, Counts};
use tokio::sync::mpsc;
use traffic::{Sources, Traffic};

use crate::{
    api::EventKind,
    bpf::{self, LEASE, Maps, Report, Reports, RingBuffers},
    clock::{self, Moment},
    event::{Event, Events, Notice},
    holds::Holds,
    routes::Catalog,
    snapshot::{Attachment, Condition, Published, Snapshot},
    sources::{BackendDials, Rechecks},
    task,
};

const TICK: Duration = Duration::from_secs(1);
/// The dashboard's chart gets a point this often, and addresses with no route are tried again.
const TICKS_PER_SAMPLE: u64 = 5;
/// The kernel's reports that are taken at a time, so that a flood starves nothing else.
const BATCH: usize = 64;

/// The loop runs until the process ends. `holds` are in force before the hooks get their first lease,
/// and the loop keeps them up to date.
pub fn start(
    catalog: Arc<Catalog>,
    attachment: Attachment,
    bpf: Option<(Maps, RingBuffers)>,
    holds: tokio::sync::watch::Sender<Holds>,
    notices: mpsc::Sender<Notice>,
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
            rechecks: Rechecks::new(catalog.dialer.clone(), sender.clone()),
            backend_dials: BackendDials::new(
                root.clone().unwrap_or_default(),
                catalog.dialer.clone(),
                sender.clone(),
            ),
            cgroups: CgroupNames::new(root.filter(|_| !attachment.per_pod), sender),
            recorder: Recorder { is_on: catalog.config.is_for_job, ..Recorder::default() },
            catalog,
            directory: Arc::default(),
            kernel: maps.map(|maps| Kernel::new(maps, started)),
            holds,
            journal,
            traffic,
            notices,
            pods: Pods::default(),
            condition: Condition { started, attachment, ..Condition::default() },
            next_tick: started,
            ticks: 0,
        };
        control.announce_control(restored);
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
            if let Some(answer) = reports.as_mut().and_then(Reports::pop_answer) {
                if let Some(fact) = answer {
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
            // The agent was frozen, and an outage from back then may be long over.
            _ if clock::now().since(at) > LEASE => self.step(Fact::HandshakesLost),
            Report::Model(fact) => self.step(fact),
            Report::Met { address, scope: Scope::Pod(pod), refused, .. } => {
                self.announce_to_pod(address, pod, refused)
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
                self.journal.on_configured(&self.catalog, &catalog);
                self.catalog = catalog;
                self.configure();
                bpf::sys::release_free_memory();
            }
            Event::Reloaded(result) => self.on_reloaded(result),
            Event::Resolved(host) => self.on_resolved(host),
            Event::Rechecked { address, ending, took } => {
                let successes = Counts(&self.catalog, self.kernel.as_ref())
                    .of_handshakes(address, Scope::Shared);
                self.step(Fact::Rechecked { address, ending, took, successes });
            }
            Event::Freed { address, scope, process } => {
                let owner =
                    || self.catalog.owner(self.model.tables().endpoints_at(address)).cloned();
                self.kernel
                    .iter_mut()
                    .for_each(|it| it.count_freed((address, scope, process), owner));
                self.cgroups.want(process.cgroup);
            }
            Event::CgroupsFound(found) => self.cgroups.on_found(found),
            Event::Services(changes) => {
                let ports = Arc::make_mut(&mut self.directory).update(changes);
                self.step(Fact::Services(ports));
                self.apply_holds();
                self.renew_lease();
            }
            Event::Dialled { service, pod, round } => {
                let counters =
                    self.kernel.as_ref().map(|it| it.maps.counters(service, Scope::Pod(pod)));
                let steered = counters.unwrap_or_default().steered;
                self.step(Fact::Dialled { service, pod, round, steered });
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
        self.expire_holds(now);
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
        let deadlines = [next_dial, self.model.deadline(), self.holds.deadline()];
        deadlines.into_iter().flatten().fold(self.next_tick, Time::min)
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
            self.traffic.sample(
                self.model.tables(),
                Sources::new(&self.catalog, &self.kernel),
                now,
            );
            self.apply_holds();
            self.check_routes(self.model.tables().unroutable().collect());
        }
    }

    fn snapshot(&mut self) -> Snapshot {
        // A deadline that has just passed is announced before anybody can see its effect.
        let now = clock::now();
        let plan = self.model.catch_up(now);
        self.apply(plan);
        self.expire_holds(now);
        let kernel = self.kernel.as_mut().map(|kernel| kernel.snapshot(&self.catalog));
        // The hooks tell of no caller that was only freed.
        let callers = kernel.iter().flat_map(|kernel| &kernel.callers);
        callers.for_each(|it| self.cgroups.want(it.process.cgroup));
        Snapshot {
            moment: Moment::at(now),
            tables: self.model.tables().clone(),
            catalog: self.catalog.clone(),
            condition: self.condition.clone(),
            pods: self.pods.names().clone(),
            incidents: self.recorder.incidents.clone(),
            directory: self.directory.clone(),
            cgroups: self.cgroups.names.clone(),
            holds: self.holds.in_force(now),
            kernel,
        }
    }
}
