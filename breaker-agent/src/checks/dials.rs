//! Makes the dials of the model's checks, each from the network namespace that it speaks for, so
//! that they meet the same routes and NetworkPolicy as the callers' own connects.
//!
//! This has a thread to itself, which starts with the first check. The thread enters a namespace only
//! to make the sockets, and leaves it before it waits.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    fs::File,
    io,
    net::SocketAddr,
    path::PathBuf,
    rc::Rc,
    time::Duration,
};

use breaker_core::{Check, Ending, Event as Fact, PodId, Round, Scope};
use tokio::{
    sync::mpsc,
    task::spawn_local,
    time::{Instant, sleep_until},
};

use super::namespaces::Namespaces;
use crate::{
    event::{Event, Events},
    net::{Dialer, Failure, inside},
    task,
};

/// A dial of a round ends before the kernel would send the SYN again, and is ample inside a cluster.
const ROUND_LIFETIME: Duration = Duration::from_millis(800);
/// The sockets that are made in one visit to a namespace.
const BATCH: usize = 32;
/// Each dial of a round takes this share of the time, which makes at most 1,000 a second.
const SHARE: Duration = Duration::from_millis(1);

/// The control loop's handle on the thread.
pub struct Checker {
    /// The guarded cgroup.
    root: PathBuf,
    dialer: Dialer,
    events: Events,
    /// The model asks for one check at a time of each address and scope, and that bounds the queue.
    queue: Option<mpsc::UnboundedSender<Check>>,
}

impl Checker {
    /// `root` is the guarded cgroup, under which pods and namespaces are looked for.
    pub fn new(root: PathBuf, dialer: Dialer, events: Events) -> Self {
        Self { root, dialer, events, queue: None }
    }

    /// Starts a check. Every one is answered, and one that could not be dialled has no endings.
    pub fn start(&mut self, check: Check) {
        self.queue = self.queue.take().or_else(|| self.spawn().ok());
        if self.queue.as_ref().is_none_or(|queue| queue.send(check.clone()).is_err()) {
            let (endings, took, events) = (Vec::new(), Duration::ZERO, self.events.clone());
            let failed = Fact::Checked { check, from: Scope::Shared, endings, took };
            spawn_local(async move { events.send(Event::Model(failed, None)).await });
        }
    }

    fn spawn(&self) -> io::Result<mpsc::UnboundedSender<Check>> {
        let (sender, mut checks) = mpsc::unbounded_channel();
        let (root, dialer, events) = (self.root.clone(), self.dialer.clone(), self.events.clone());
        task::spawn_thread("checks", move || {
            let (namespaces, free_from) = (Namespaces::under(root).into(), Instant::now().into());
            let dials = Rc::new(Dials {
                dialer,
                events,
                namespaces,
                free_from,
                warned: RefCell::default(),
            });
            Ok(async move {
                while let Some(check) = checks.recv().await {
                    spawn_local(dials.clone().answer(check));
                }
            })
        })?;
        Ok(sender)
    }
}

struct Dials {
    dialer: Dialer,
    events: Events,
    namespaces: RefCell<Namespaces>,
    /// When the next batch of a round may begin.
    free_from: Cell<Instant>,
    /// The pods whose last round could not be dialled, which has been reported.
    warned: RefCell<HashSet<PodId>>,
}

impl Dials {
    async fn answer(self: Rc<Self>, check: Check) {
        let started = Instant::now();
        let (from, endings) = match check {
            Check::Recheck { address, scope, lifetime } => {
                self.recheck(address, scope, lifetime).await
            }
            Check::Round { service, pod, ref addresses } => {
                let round = self.round(pod, addresses).await;
                self.warn_once(service, pod, round.as_ref().err()).await;
                (Scope::Pod(pod), round.unwrap_or_default())
            }
        };
        let checked = Fact::Checked { check, from, endings, took: started.elapsed() };
        self.events.send(Event::Model(checked, None)).await;
    }

    /// Where the agent may not enter the scope, a dial from its own namespace still shows when an
    /// outage that all share has ended.
    async fn recheck(
        &self,
        address: SocketAddr,
        scope: Scope,
        lifetime: Duration,
    ) -> (Scope, Round) {
        let dial = || self.dialer.half_connect(address, lifetime);
        let namespace = self.namespaces.borrow_mut().open(scope);
        let entered = namespace.and_then(|namespace| inside(namespace.as_ref(), dial));
        let (from, dial) = entered.map_or_else(|_| (Scope::Shared, dial()), |dial| (scope, dial));
        (from, vec![(address, ending(dial.await, address))])
    }

    async fn round(&self, pod: PodId, addresses: &[SocketAddr]) -> io::Result<Round> {
        let namespace: Option<File> = self.namespaces.borrow_mut().open(Scope::Pod(pod))?;
        let mut dials = Vec::new();
        for batch in addresses.chunks(BATCH) {
            let turn = self.free_from.get().max(Instant::now());
            self.free_from.set(turn + SHARE * batch.len() as u32);
            sleep_until(turn).await;
            let dial = |&at| (at, spawn_local(self.dialer.half_connect(at, ROUND_LIFETIME)));
            inside(namespace.as_ref(), || dials.extend(batch.iter().map(dial)))?;
        }
        let mut round = Vec::new();
        for (address, dial) in dials {
            round.push((address, ending(dial.await?, address)));
        }
        Ok(round)
    }

    async fn warn_once(&self, service: SocketAddr, pod: PodId, error: Option<&io::Error>) {
        let Some(error) = error.filter(|error| error.kind() != io::ErrorKind::NotFound) else {
            self.warned.borrow_mut().remove(&pod);
            return;
        };
        if self.warned.borrow_mut().insert(pod) {
            let message = format!(
                "cannot dial its backends from inside a pod, which is left to kube-proxy: {error}"
            );
            self.events.warn(Some(service.to_string()), message).await;
        }
    }
}

fn ending(result: io::Result<()>, address: SocketAddr) -> Ending {
    match result.map_err(|error| Failure::of_connect(&error, address)) {
        Ok(()) => Ending::Established,
        Err(Failure::Refused) => Ending::Reset,
        Err(Failure::Unreachable(_)) => Ending::IcmpError,
        Err(Failure::ConnectTimeout) => Ending::TimedOut,
        Err(_) => Ending::Void,
    }
}
