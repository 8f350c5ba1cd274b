//! The one way into the control loop. The proxy, the sources and the admin port hold a sender,
//! and know nothing else of the loop.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use breaker_common::Process;
use breaker_core::{Connection, ConnectionOrder, Fault, PodId, Scan};
use tokio::sync::{mpsc, oneshot};

use crate::{
    api::Done,
    holds::{Holds, Refusal, Request},
    routes::{Catalog, Endpoint, ServiceChanges, Unapplied},
    snapshot::{Enrolment, Part, Snapshot},
};

/// The loop takes a few microseconds for an event, so only a stall fills this.
const QUEUED_EVENTS: usize = 8_192;

pub enum Event {
    /// It goes to the model as it is. The guard is dropped once its effect is published.
    Model(breaker_core::Event, Option<Unapplied>),
    /// An operator's command. It is answered once it has taken effect.
    Command(Request, oneshot::Sender<Result<String, Refusal>>),
    /// These are now all the holds of the fleet.
    FleetHolds(Holds),
    Configured(Arc<Catalog>),
    Reloaded(Result<Done, String>),
    /// This name's answer has changed.
    Resolved(String),
    /// This is the state of the guarded connections.
    Scanned(Scan),
    /// A connection was cut, and not by the hooks, which count their own.
    Cut {
        connection: Connection,
        fault: Fault,
        process: Process,
    },
    /// The names of the cgroups that were looked for, by id. `None` for one that is gone.
    CgroupsFound(Vec<(u64, Option<String>)>),
    Services(ServiceChanges),
    /// Guard exactly these pods from now on.
    Pods(HashMap<PodId, Enrolment>),
    /// The guarded cgroup was made anew, and has this id now.
    Reattached(u64),
    /// What keeps a part from doing its job, or `None` once it works again.
    Trouble(Part, Option<String>),
    Warning {
        target: Option<String>,
        message: String,
    },
    /// It is answered once all earlier events have taken effect.
    Flush(oneshot::Sender<()>),
    Snapshot(oneshot::Sender<Box<Snapshot>>),
}

/// What the control loop asks of the thread that looks at connections.
pub enum SocketTask {
    Orders(Vec<(Connection, ConnectionOrder)>),
    /// A hook has set this socket's `TCP_USER_TIMEOUT` only to shorten its timer.
    ClearTimeout(u64),
}

/// What the owners of a Kubernetes object should know. It becomes an Event on the object.
#[derive(Clone, Debug, PartialEq)]
pub struct KubeEvent {
    pub kind: &'static str,
    /// `namespace/name`
    pub object: String,
    pub uid: String,
    pub reason: &'static str,
    /// An address or an annotation. Notices that differ only in their message are one Event.
    pub about: String,
    pub message: String,
}

#[derive(Clone)]
pub struct Events {
    sender: mpsc::Sender<Event>,
    dropped: Arc<AtomicU64>,
}

impl Events {
    pub fn channel() -> (Self, mpsc::Receiver<Event>) {
        let (sender, receiver) = mpsc::channel(QUEUED_EVENTS);
        (Self { sender, dropped: Arc::default() }, receiver)
    }

    /// Waits for room in the queue.
    pub async fn send(&self, event: Event) {
        // The loop runs for as long as the process does.
        _ = self.sender.send(event).await;
    }

    /// For a caller that cannot wait. If the queue is full, the event is lost.
    pub fn try_send(&self, event: Event) {
        _ = self.sender.try_send(event);
    }

    /// For news that is only counted. It is lost unless the queue has ample room for other events.
    pub fn offer(&self, event: Event) {
        if self.sender.capacity() > QUEUED_EVENTS / 2 {
            self.try_send(event);
        }
    }

    pub async fn warn(&self, target: Option<String>, message: String) {
        self.send(Event::Warning { target, message }).await;
    }

    /// Never waits, since a request is behind it. A lost outcome only makes a circuit open later,
    /// or leaves a trial's slot to expire.
    pub fn report(&self, endpoint: &Endpoint, event: breaker_core::Event) {
        if self.sender.try_send(Event::Model(event, Some(Unapplied::new(endpoint)))).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// The agent got through to one of the endpoint's addresses.
    pub fn report_reached(&self, endpoint: &Endpoint, address: SocketAddr) {
        if endpoint.state.addresses.is_unreachable(address) {
            self.report(endpoint, breaker_core::Event::Reached(address));
        }
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// Returns once all that was sent before has taken effect, in the kernel and in the routes.
    pub async fn flush(&self) {
        self.ask(Event::Flush).await;
    }

    /// Gives an operator's command, and returns the sentence that confirms it.
    pub async fn command(&self, request: Request) -> Result<String, Refusal> {
        self.ask(|reply| Event::Command(request, reply)).await
    }

    pub async fn snapshot(&self) -> Box<Snapshot> {
        self.ask(Event::Snapshot).await
    }

    async fn ask<T>(&self, question: impl FnOnce(oneshot::Sender<T>) -> Event) -> T {
        let (reply, answer) = oneshot::channel();
        self.send(question(reply)).await;
        answer.await.expect("the control loop runs for as long as the process does")
    }
}
