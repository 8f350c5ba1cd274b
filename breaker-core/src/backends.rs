//! One pod's view of the backends of one Service: which of them answer it, and whether to steer.
//!
//! Behind kube-proxy, a lost SYN does not tell which backend lost it. So the agent dials them all,
//! round after round, from inside the pod. One view for the whole node was rejected: a
//! NetworkPolicy may let the agent reach what a pod may not, and the reverse.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use crate::{Cause, Circuit, Ending, Fault, Probe, Report, ServicePort, State, Time};

const ROUND: Duration = Duration::from_secs(1);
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
    /// A backend has a circuit from its first failed dial, until it answers and that is Closed.
    circuits: BTreeMap<SocketAddr, Circuit>,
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
    /// When the pod last called, and how many of its connects had been steered by then.
    called: (Time, u64),
}

/// A backend that has failed, as an operator sees it.
#[derive(Debug)]
pub struct BackendReport {
    pub address: SocketAddr,
    pub report: Report,
}

impl Backends {
    pub fn new(port: Arc<ServicePort>, now: Time) -> Self {
        Self {
            port,
            answering: BTreeSet::new(),
            circuits: BTreeMap::new(),
            round_began: now,
            next_round: Some(now),
            heard: None,
            service_answered: None,
            none_left: false,
            has_seen_failure: false,
            calm_rounds: 0,
            called: (now, 0),
        }
    }

    pub fn len(&self) -> usize {
        self.port.backends.len()
    }

    pub fn contains(&self, backend: SocketAddr) -> bool {
        self.port.backends.binary_search(&backend).is_ok()
    }

    /// A backend that has left is dropped at once. A new one has to answer first.
    pub fn set_port(&mut self, port: Arc<ServicePort>, now: Time) {
        let stays = |it: &SocketAddr| port.backends.binary_search(it).is_ok();
        self.answering.retain(stays);
        self.circuits.retain(|it, _| stays(it));
        self.circuits.values_mut().for_each(|it| it.set_policy(port.policy.clone(), now));
        self.none_left &= port.backends.iter().all(|it| self.circuits.contains_key(it));
        self.port = port;
    }

    pub fn on_trouble(&mut self, now: Time) {
        self.called.0 = now;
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

    /// `steered` is the running total of the pod's steered connects. Says whether anything answered.
    pub fn on_round(
        &mut self,
        service: SocketAddr,
        round: &Round,
        steered: u64,
        now: Time,
    ) -> bool {
        let next_round = now.max(self.round_began + ROUND);
        self.next_round = Some(next_round);
        if steered != self.called.1 {
            self.called = (now, steered);
        }
        self.answering.clear();
        let mut failed = 0;
        for &(address, ending) in round {
            let is_backend = self.contains(address);
            match ending {
                Ending::Established if address == service => self.service_answered = Some(now),
                Ending::Established if is_backend => self.on_answer(address, now),
                Ending::Reset | Ending::IcmpError | Ending::TimedOut if is_backend => {
                    failed += 1;
                    let fault = Fault::Handshake { ending, slow: ending == Ending::TimedOut };
                    let make = || Circuit::new(self.port.policy.clone(), now.0, now);
                    let circuit = self.circuits.entry(address).or_insert_with(make);
                    circuit.on_probe(&Probe::Unreachable(fault), next_round, now);
                }
                _ => {}
            }
        }
        let has_answer = !self.answering.is_empty() || self.service_answered == Some(now);
        self.heard = Some(now);
        self.none_left = !has_answer && failed == self.len();
        self.has_seen_failure |= failed > 0;
        let is_calm = failed == 0 && self.circuits.keys().all(|it| !self.answering.contains(it));
        self.calm_rounds = if is_calm { self.calm_rounds + 1 } else { 0 };
        has_answer
    }

    fn on_answer(&mut self, backend: SocketAddr, now: Time) {
        self.answering.insert(backend);
        if let Some(circuit) = self.circuits.get_mut(&backend) {
            circuit.on_probe(&Probe::Passed, now, now);
            if circuit.opened_at().is_none() {
                self.circuits.remove(&backend);
            }
        }
    }

    fn is_fresh(&self, now: Time) -> bool {
        self.heard.is_some_and(|heard| now < heard + STALE)
    }

    fn service_is_within(&self, limit: Duration, now: Time) -> bool {
        self.service_answered.is_some_and(|at| now < at + limit)
    }

    /// Where the pod's connects should go. With none, they are left to kube-proxy.
    pub fn targets(&self, now: Time) -> impl Iterator<Item = SocketAddr> {
        let steers = self.has_seen_failure
            && self.is_fresh(now)
            && self.service_is_within(SERVICE_SILENCE, now);
        // A backend whose circuit still waits for more passes is better than one that is dead.
        let has_closed = self.answering.iter().any(|it| !self.circuits.contains_key(it));
        let is_usable = move |it: &SocketAddr| !has_closed || !self.circuits.contains_key(it);
        self.answering.iter().copied().filter(move |it| steers && is_usable(it))
    }

    /// Only then do the pod's failures count against the Service as a whole.
    pub fn has_none_left(&self, now: Time) -> bool {
        self.none_left && self.is_fresh(now)
    }

    pub fn failed(&self, now: Time) -> impl Iterator<Item = BackendReport> {
        self.circuits.iter().map(move |(&address, circuit)| {
            let mut report = circuit.report(now);
            if let Some(last) = circuit.last_fault().filter(|_| report.state == State::Closed) {
                report.cause = Cause::DialFailed(last.clone());
            }
            BackendReport { address, report }
        })
    }

    pub fn is_over(&self, now: Time) -> bool {
        // While a round runs, a new view of the same pod would take that round for its own.
        let is_done = self.calm_rounds >= CALM_ROUNDS || now >= self.called.0 + IDLE;
        is_done && self.next_round.is_some()
    }

    /// When time alone next changes anything.
    pub fn deadline(&self, now: Time) -> Option<Time> {
        let lapses =
            [self.heard.map(|at| at + STALE), self.service_answered.map(|at| at + SERVICE_SILENCE)];
        lapses.into_iter().flatten().filter(|&at| at > now).chain(self.next_round).min()
    }
}
