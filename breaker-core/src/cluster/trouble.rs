//! One Service while it shows trouble: which pods call it, and which backend each of its troubled
//! connections went to.
//!
//! Behind kube-proxy a socket knows only the ClusterIP. The node's conntrack table knows the
//! backend, so the shell is asked to trace each connection that shows a symptom. Dialling every
//! backend in rounds was rejected: that bothers the healthy ones, and cannot save the connect that
//! is already waiting.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use super::unanswered::Unanswered;
use crate::{Connection, PodId, Scope, ServicePort, Time};

/// A pod that has not called the Service for this long is forgotten, with what it had found.
const IDLE: Duration = Duration::from_secs(30);
/// The hooks report a lost SYN just before it is sent again. The second gets this long for its
/// answer, which leaves time to move the connect before the third.
const SECOND_SYN: Duration = Duration::from_millis(300);
/// The connections that are followed at a time.
const MAX_FLOWS: usize = 1_024;
/// A pod's backends are all dialled at most this often.
const SURVEY_GAP: Duration = Duration::from_secs(5);

/// What is wrong with a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Symptom {
    LostSyn,
    /// What it sends is not acknowledged.
    Stall,
    /// Its first request was acknowledged, and has had no answer.
    Silence,
}

/// Asks which backend a connection went to. It is answered with [`crate::Event::Traced`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    pub connection: Connection,
    /// Its address is this ClusterIP, or else a backend that it may have been steered to.
    pub service: SocketAddr,
    /// If its SYN still has no answer, it is to be moved to the first of these that it is not at.
    pub move_to: Vec<SocketAddr>,
}

/// What the node's conntrack table says of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traced {
    /// Its socket has closed, or was not meant for the Service.
    Closed,
    /// The table does not have it, or cannot be read.
    Unknown,
    /// That backend has completed its handshake.
    Accepted(SocketAddr),
    /// That backend has not answered its SYN, and it may have been moved to another.
    Waiting { backend: SocketAddr, moved: bool },
}

#[derive(Clone, Debug)]
pub(crate) struct Trouble {
    port: Arc<ServicePort>,
    callers: BTreeMap<PodId, Caller>,
    flows: BTreeMap<(u64, Symptom), Flow>,
    pub unanswered: Unanswered,
}

#[derive(Clone, Copy, Debug, Default)]
struct Caller {
    called: Time,
    surveyed: Option<Time>,
}

/// A connection that shows a symptom.
#[derive(Clone, Copy, Debug)]
struct Flow {
    connection: Connection,
    /// When the symptom began, and when it was last seen.
    lasted: (Time, Time),
    /// When it is to be traced. `None` once that has been asked for.
    due: Option<Time>,
    backend: Option<SocketAddr>,
}

impl Trouble {
    /// A Service of whose trouble nothing is known yet.
    pub fn new(port: Arc<ServicePort>) -> Self {
        let (callers, flows, unanswered) = Default::default();
        Self { port, callers, flows, unanswered }
    }

    /// The Service as it is now.
    pub fn port(&self) -> &Arc<ServicePort> {
        &self.port
    }

    /// The Service has changed.
    pub fn set_port(&mut self, port: Arc<ServicePort>) {
        self.unanswered.retain(|backend| port.has(backend));
        self.port = port;
    }

    /// The pods that have called it of late.
    pub fn callers(&self) -> impl Iterator<Item = PodId> {
        self.callers.keys().copied()
    }

    /// Whether the pod is one of them.
    pub fn is_called_by(&self, pod: PodId) -> bool {
        self.callers.contains_key(&pod)
    }

    /// The pod has called it at that time.
    pub fn on_call(&mut self, pod: PodId, at: Time) {
        let caller = self.callers.entry(pod).or_default();
        caller.called = caller.called.max(at);
    }

    /// Forgets a pod and its connections.
    pub fn remove_caller(&mut self, pod: PodId) {
        self.callers.remove(&pod);
        self.flows.retain(|_, flow| flow.connection.scope != Scope::Pod(pod));
    }

    /// Says whether the pod's backends may all be dialled now, and notes that they are.
    pub fn begin_survey(&mut self, pod: PodId, now: Time) -> bool {
        let caller = self.callers.get_mut(&pod);
        let due = caller.filter(|caller| caller.surveyed.is_none_or(|at| now >= at + SURVEY_GAP));
        due.map(|caller| caller.surveyed = Some(now)).is_some()
    }

    /// A connection has shown a symptom since then, and is to be traced unless its address is that
    /// of its `backend`. Says whether that is news.
    pub fn on_symptom(
        &mut self,
        (connection, backend): (Connection, Option<SocketAddr>),
        (symptom, since): (Symptom, Time),
        now: Time,
    ) -> bool {
        let key = (connection.id, symptom);
        if let Some(flow) = self.flows.get_mut(&key) {
            flow.lasted.1 = now;
            return false;
        }
        let due = if symptom == Symptom::LostSyn { now + SECOND_SYN } else { now };
        let (lasted, due) = ((since, now), backend.is_none().then_some(due));
        self.flows.len() < MAX_FLOWS
            && self.flows.insert(key, Flow { connection, lasted, due, backend }).is_none()
    }

    /// The connection no longer shows the symptom.
    pub fn end_symptom(&mut self, id: u64, symptom: Symptom) {
        self.flows.remove(&(id, symptom));
    }

    /// The backend that a connection with this symptom has been traced to.
    pub fn backend_of(&self, id: u64, symptom: Symptom) -> Option<SocketAddr> {
        self.flows.get(&(id, symptom))?.backend
    }

    /// The connections that are to be traced now.
    pub fn poll_traces(&mut self, now: Time) -> Vec<(Connection, Symptom)> {
        let due = |(&(_, symptom), flow): (&(u64, Symptom), &mut Flow)| {
            flow.due.take_if(|due| *due <= now).map(|_| (flow.connection, symptom))
        };
        self.flows.iter_mut().filter_map(due).collect()
    }

    /// Takes in a connection's backend. Returns the symptoms that had waited for it, each with its
    /// beginning. A connect that loses another SYN is traced anew, since it may have moved.
    pub fn on_traced(&mut self, id: u64, backend: Option<SocketAddr>) -> Vec<(Symptom, Time)> {
        let own = self.flows.range_mut((id, Symptom::LostSyn)..=(id, Symptom::Silence));
        let asked = own.filter(|(_, flow)| flow.due.is_none() && flow.backend.is_none());
        let answer = |(&(_, symptom), flow): (&(u64, Symptom), &mut Flow)| {
            flow.backend = backend;
            (symptom, flow.lasted.0)
        };
        let symptoms = asked.map(answer).collect();
        self.end_symptom(id, Symptom::LostSyn);
        symptoms
    }

    /// Forgets the pods and the connections that have not been heard of for long. Returns those pods.
    pub fn expire(&mut self, now: Time) -> Vec<PodId> {
        self.flows.retain(|&(_, symptom), flow| {
            // A silent connection is seen in every scan, but a stalled one ever more rarely.
            now < flow.lasted.1 + if symptom == Symptom::Stall { IDLE } else { IDLE / 3 }
        });
        let idle = self.callers.extract_if(.., |_, caller| now >= caller.called + IDLE);
        idle.map(|(pod, _)| pod).collect()
    }

    /// Whether nobody is left whom the trouble concerns.
    pub fn is_over(&self) -> bool {
        self.callers.is_empty() && self.flows.is_empty()
    }

    /// When it next needs a look: at the next trace, or else in a second, for all that lapses.
    pub fn deadline(&self, now: Time) -> Time {
        let traces = self.flows.values().filter_map(|flow| flow.due);
        traces.fold(now + Duration::from_secs(1), Time::min)
    }
}
