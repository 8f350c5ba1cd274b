//! Makes the dials of the model's checks, each from the network namespace that it speaks for, so
//! that they meet the same routes and NetworkPolicy as the callers' own connects.
//!
//! This has a thread to itself, which starts with the first check. The thread enters a namespace only
//! to make the sockets, and leaves it before it waits.

use std::{cell::RefCell, io, net::SocketAddr, path::PathBuf, rc::Rc, time::Duration};

use breaker_core::{Check, Ending, Event as Fact, PodId, Scope, Trace, Traced};
use tokio::{sync::mpsc, task::spawn_local, time::Instant};

use super::{namespaces::Namespaces, traces};
use crate::{
    bpf::{cgroup, preflight},
    event::{Event, Events},
    net::{Dialer, Failure, inside},
    snapshot::Part,
    task,
};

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

    /// Starts a check. Every one is answered, and one that could not be dialled has no ending.
    pub fn start(&mut self, check: Check) {
        self.queue = self.queue.take().or_else(|| self.spawn().ok());
        if self.queue.as_ref().is_none_or(|queue| queue.send(check.clone()).is_err()) {
            let (took, events) = (Duration::ZERO, self.events.clone());
            let failed = Fact::Checked { check, from: Scope::Shared, ending: None, took };
            spawn_local(async move { events.send(Event::Model(failed, None)).await });
        }
    }

    fn spawn(&self) -> io::Result<mpsc::UnboundedSender<Check>> {
        let (sender, mut checks) = mpsc::unbounded_channel();
        let (root, dialer, events) = (self.root.clone(), self.dialer.clone(), self.events.clone());
        task::spawn_thread("checks", move || {
            let dials =
                Rc::new(Dials { dialer, events, namespaces: Namespaces::under(root).into() });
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
}

impl Dials {
    async fn answer(self: Rc<Self>, check: Check) {
        let started = Instant::now();
        let (from, ending) = match check {
            Check::Recheck { address, scope, lifetime } => {
                self.recheck(address, scope, lifetime).await
            }
            Check::Trace { pod, traces } => return self.trace(pod, traces).await,
        };
        let checked = Fact::Checked { check, from, ending: Some(ending), took: started.elapsed() };
        self.events.send(Event::Model(checked, None)).await;
    }

    /// Where the agent may not enter the scope, a dial from its own namespace still shows when an
    /// outage that all share has ended.
    async fn recheck(
        &self,
        address: SocketAddr,
        scope: Scope,
        lifetime: Duration,
    ) -> (Scope, Ending) {
        let dial = || self.dialer.half_connect(address, lifetime);
        let namespace = self.namespaces.borrow_mut().open(scope);
        let entered = namespace.and_then(|namespace| inside(namespace.as_ref(), dial));
        let (from, dial) = entered.map_or_else(|_| (Scope::Shared, dial()), |dial| (scope, dial));
        (from, ending(dial.await, address))
    }

    /// Whether connects can be moved on this node shows only when one is traced.
    async fn trace(&self, pod: PodId, traces: Vec<Trace>) {
        let findings = self.namespaces.borrow_mut().cgroup_of(pod).and_then(|directory| {
            traces::trace(&cgroup::namespace_of(directory)?, directory, &traces)
        });
        let (traced, obstacle) = match findings {
            Ok(findings) => (findings.traced, findings.obstacle),
            // The pod has ended, or `status` says already what the agent lacks.
            Err(error)
                if error.raw_os_error().is_none()
                    || error.kind() == io::ErrorKind::NotFound
                    || !preflight::has_sys_admin() =>
            {
                (Vec::new(), None)
            }
            Err(error) => (Vec::new(), Some(format!("conntrack cannot be used: {error}"))),
        };
        if obstacle.is_some()
            || traced.iter().any(|it| matches!(it, Traced::Waiting { moved: true, .. }))
        {
            let trouble = obstacle.map(|why| {
                format!(
                    "a connect that waits for a dead backend is not moved to another, since {why}"
                )
            });
            self.events.send(Event::Trouble(Part::Rescue, trouble)).await;
        }
        let traced = traced.into_iter().chain(std::iter::repeat(Traced::Unknown));
        for (trace, traced) in traces.into_iter().zip(traced) {
            self.events.send(Event::Model(Fact::Traced(trace, traced), None)).await;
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
