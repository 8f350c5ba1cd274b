//! One pod's view of the backends of one Service: which of them answer it, and whether to steer.
//!
//! Behind kube-proxy, a lost SYN does not tell which backend lost it. So the agent dials them all,
//! round after round, from inside the pod. One view for the whole node was rejected: a
//! NetworkPolicy may let the agent reach what a pod may not, and the reverse. A backend that fails
//! gets a record in the table of addresses, in the pod's scope, like any other address.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc, time::Duration};

use crate::{Ending, Policy, ServicePort, Time};

/// The gap between rounds while the pod calls the Service. Once it stops, the gap grows to the second.
const ROUND: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(8));
/// Nobody is steered or refused by a round that is older. The longest, with the most backends
/// allowed, takes 9 s.
const STALE: Duration = Duration::from_secs(15);
/// A view ends if its pod has not called the Service for this long.
const IDLE: Duration = Duration::from_secs(600);
/// Steering goes on for so many rounds in which all is well, since kube-proxy may be slower than
/// the agent to drop a dead backend that has left the Service.
const CALM_ROUNDS: u32 = 3;
/// The ClusterIP is dialled so often in a round, since each dial may meet a dead backend.
const SERVICE_DIALS: usize = 8;
/// It is dialled again once its last answer is this old.
const SERVICE_DIAL_GAP: Duration = Duration::from_secs(5);
/// Steering ends if it has not answered for this long. A firewall may forbid the pod the ClusterIP
/// and not the backends, and steering must not get round that.
const SERVICE_SILENCE: Duration = Duration::from_secs(20);

/// How the dials of one round have ended, those to the ClusterIP among them.
pub type Round = Vec<(SocketAddr, Ending)>;

#[derive(Clone, Debug)]
pub(crate) struct Backends {
    port: Arc<ServicePort>,
    /// Those that answered their last dial.
    answering: BTreeSet<SocketAddr>,

    round_began: Time,
    /// `None` while a round runs.
    next_round: Option<Time>,
    /// When the last round ended that told anything.
    heard: Option<Time>,
    service_answered: Option<Time>,
    /// In that round every backend failed, and so did the ClusterIP.
    none_left: bool,
    has_seen_failure: bool,
    calm_rounds: u32,
    /// When the pod last called the Service.
    called: Time,
}

impl Backends {
    /// A view whose first round is due at once.
    pub fn new(port: Arc<ServicePort>, now: Time) -> Self {
        Self {
            port,
            answering: BTreeSet::new(),

            round_began: now,
            next_round: Some(now),
            heard: None,
            service_answered: None,
            none_left: false,
            has_seen_failure: false,
            calm_rounds: 0,
            called: now,
        }
    }

    /// How many backends the Service has.
    pub fn len(&self) -> usize {
        self.port.backends.len()
    }

    /// Whether the address is one of them.
    pub fn contains(&self, backend: SocketAddr) -> bool {
        self.port.backends.binary_search(&backend).is_ok()
    }

    /// A backend that has left is dropped at once. A new one has to answer first.
    pub fn set_port(&mut self, port: Arc<ServicePort>) {
        self.answering.retain(|backend| port.backends.binary_search(backend).is_ok());
        self.none_left &= port.backends.iter().all(|&backend| self.contains(backend));
        self.port = port;
    }

    /// The Service's policy, which its backends follow too.
    pub fn policy(&self) -> &Arc<Policy> {
        &self.port.policy
    }

    /// Every backend of the Service.
    pub fn all(&self) -> &[SocketAddr] {
        &self.port.backends
    }

    /// The pod has called the Service, and was steered or met trouble.
    pub fn on_call(&mut self, now: Time) {
        self.called = now;
        self.next_round = self.next_round.map(|due| due.min(now.max(self.round_began + ROUND.0)));
    }

    /// A steered connect has lost a SYN. Says whether its backend was thought to answer.
    pub fn on_lost(&mut self, backend: SocketAddr, started: Time) -> bool {
        // An older handshake may be left from an outage that is over.
        self.heard.is_some_and(|heard| started >= heard) && self.answering.remove(&backend)
    }

    /// The addresses to dial, if a round is due.
    pub fn poll_round(&mut self, service: SocketAddr, now: Time) -> Option<Vec<SocketAddr>> {
        self.next_round.take_if(|due| *due <= now)?;
        self.round_began = now;
        let is_known = !self.answering.is_empty() && self.service_is_within(SERVICE_DIAL_GAP, now);
        let service = std::iter::repeat_n(service, if is_known { 0 } else { SERVICE_DIALS });
        Some(self.port.backends.iter().copied().chain(service).collect())
    }

    /// Takes in a round, in which so many backends have `failed`, or still wait to be trusted
    /// again. Says whether anything answered.
    pub fn on_round(
        &mut self,
        service: SocketAddr,
        round: &Round,
        failed: usize,
        now: Time,
    ) -> bool {
        let gap = (now.since(self.called) / 2).clamp(ROUND.0, ROUND.1);
        self.next_round = Some(now.max(self.round_began + gap));
        let answered = || round.iter().filter(|(_, ending)| *ending == Ending::Established);
        self.answering = answered().map(|&(at, _)| at).filter(|&at| self.contains(at)).collect();
        if answered().any(|&(at, _)| at == service) {
            self.service_answered = Some(now);
        }
        let has_answer = !self.answering.is_empty() || self.service_answered == Some(now);
        self.heard = Some(now);
        self.none_left = !has_answer && failed == self.len();
        self.has_seen_failure |= failed > 0;
        self.calm_rounds = if failed == 0 { self.calm_rounds + 1 } else { 0 };
        has_answer
    }

    fn is_fresh(&self, now: Time) -> bool {
        self.heard.is_some_and(|heard| now < heard + STALE)
    }

    fn service_is_within(&self, limit: Duration, now: Time) -> bool {
        self.service_answered.is_some_and(|at| now < at + limit)
    }

    /// The backends that the pod's connects may go to. With none, they are left to kube-proxy.
    pub fn targets(&self, now: Time) -> impl Iterator<Item = SocketAddr> {
        let steers = self.has_seen_failure
            && self.is_fresh(now)
            && self.service_is_within(SERVICE_SILENCE, now);
        self.answering.iter().copied().filter(move |_| steers)
    }

    /// Only then do the pod's failures count against the Service as a whole.
    pub fn has_none_left(&self, now: Time) -> bool {
        self.none_left && self.is_fresh(now)
    }

    /// Whether the view can be forgotten.
    pub fn is_over(&self, is_wanted: bool, now: Time) -> bool {
        // While a round runs, a new view of the same pod would take that round for its own.
        let is_done = !is_wanted || self.calm_rounds >= CALM_ROUNDS || now >= self.called + IDLE;
        is_done && self.next_round.is_some()
    }

    /// When time alone next changes anything.
    pub fn deadline(&self, now: Time) -> Option<Time> {
        let lapses =
            [self.heard.map(|at| at + STALE), self.service_answered.map(|at| at + SERVICE_SILENCE)];
        lapses.into_iter().flatten().filter(|&at| at > now).chain(self.next_round).min()
    }
}
