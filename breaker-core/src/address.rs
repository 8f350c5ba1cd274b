//! One `ip:port`: its own circuit, each pod's circuit for it, and how pods learn from each other.
//!
//! One pod's failures say nothing yet about its neighbours, since a NetworkPolicy may be the cause.
//! They open the address for that pod alone, and are one vote for opening it for the node.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use crate::{
    Circuit, EndpointId, Handshake, Observation, Outcome, Policy, Stamp, State, Successes, Time,
    circuit::SLOT_GRACE,
};

/// The id of a pod's cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub id: PodId,
    /// Replicas of one workload share their network policy, so they have one vote.
    pub owner: Arc<str>,
}

/// What the kernel is to do about one address, for one pod or for everyone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gate {
    pub generation: u32,
    /// `None` while Closed. After it, admit one trial at a time; a trial from before it is over.
    pub open_until: Option<Time>,
    /// Refuse until then on behalf of the endpoints, with no trial after.
    pub held_until: Option<Time>,
    pub trial_ttl: Duration,
    pub enabled: bool,
    /// It is watched, but never refused.
    pub exempt: bool,
    /// It beats a pod's own experience.
    pub forced: bool,
}

impl Gate {
    pub fn is_shut(&self, now: Time) -> bool {
        !self.exempt && self.open_until.max(self.held_until).is_some_and(|until| now < until)
    }
}

/// A circuit whose trials the kernel admits.
#[derive(Debug)]
pub(crate) struct Scope {
    pub circuit: Circuit,
    /// Trials that began before this are over, though they did not decide the circuit.
    trials_over: Time,
    /// What the kernel was last told.
    pub gate: Option<Gate>,
    /// The state that was last announced.
    pub announced: State,
}

impl Scope {
    fn new(policy: Arc<Policy>, seed: u64, now: Time) -> Self {
        let circuit = Circuit::new(policy, seed, now);
        Self { circuit, trials_over: Time::default(), gate: None, announced: State::Closed }
    }

    fn on_outcome(&mut self, stamp: Stamp, observation: &Observation, now: Time) {
        if self.circuit.heeds(stamp)
            && let Some(started) = stamp.trial
        {
            self.trials_over = self.trials_over.max(started + Duration::from_nanos(1));
        }
        self.circuit.on_outcome(stamp, observation, now);
    }

    pub fn own_gate(&self, exempt: bool) -> Gate {
        let policy = self.circuit.policy();
        Gate {
            generation: self.circuit.generation(),
            open_until: self.circuit.open_until().map(|until| until.max(self.trials_over)),
            held_until: None,
            trial_ttl: policy.connect_timeout + SLOT_GRACE,
            enabled: policy.enabled,
            exempt,
            forced: self.circuit.forced() == Some(State::Open),
        }
    }
}

#[derive(Debug)]
pub(crate) struct PodScope {
    pub scope: Scope,
    owner: Arc<str>,
}

#[derive(Debug)]
pub(crate) struct Address {
    pub shared: Scope,
    pub pods: BTreeMap<PodId, PodScope>,
    /// The endpoints that resolve to it. With none, it was discovered.
    pub endpoints: BTreeSet<EndpointId>,
    /// It has just lost an endpoint, so having none does not mean that it was discovered.
    pub orphaned: bool,
    /// When a pod last reached it.
    pub reached: Time,
    /// When a handshake was last reported.
    pub active: Time,
    /// An endpoint that resolves to it is forced Closed.
    pub spared: bool,
    /// Why the kernel refuses it on behalf of its endpoints, if it does.
    pub hold_reason: Option<Arc<str>>,
}

impl Address {
    pub fn new(policy: Arc<Policy>, seed: u64, now: Time) -> Self {
        Self {
            shared: Scope::new(policy, seed, now),
            pods: BTreeMap::new(),
            endpoints: BTreeSet::new(),
            orphaned: false,
            reached: Time::default(),
            active: now,
            spared: false,
            hold_reason: None,
        }
    }

    pub fn policy(&self) -> &Arc<Policy> {
        self.shared.circuit.policy()
    }

    pub fn circuits(&self) -> impl Iterator<Item = &Circuit> {
        std::iter::once(&self.shared.circuit)
            .chain(self.pods.values().map(|pod| &pod.scope.circuit))
    }

    pub fn circuits_mut(&mut self) -> impl Iterator<Item = &mut Circuit> {
        let pods = self.pods.values_mut().map(|pod| &mut pod.scope.circuit);
        std::iter::once(&mut self.shared.circuit).chain(pods)
    }

    /// Whether an operator has taken it out of the hands of traffic.
    pub fn is_overruled(&self) -> bool {
        self.spared || self.shared.circuit.forced().is_some()
    }

    pub fn add_pod(&mut self, pod: &Pod, seed: u64, now: Time) {
        let scope = Scope::new(self.policy().clone(), seed, now);
        self.pods.entry(pod.id).or_insert(PodScope { scope, owner: pod.owner.clone() });
    }

    /// Whether an outcome of this handshake could still change anything.
    pub fn heeds(&self, handshake: &Handshake) -> bool {
        let shared = self.shared.circuit.heeds(handshake.shared);
        !self.is_overruled()
            && match handshake.pod {
                None => shared,
                Some(pod) => {
                    (shared && handshake.shared.trial.is_some())
                        || self
                            .pods
                            .get(&pod)
                            .is_some_and(|pod| pod.scope.circuit.heeds(handshake.own))
                }
            }
    }

    pub fn on_outcome(
        &mut self,
        handshake: &Handshake,
        observation: &Observation,
        successes: Successes,
        quorum: usize,
        now: Time,
    ) {
        if self.is_overruled() {
            return;
        }
        // A success is in the kernel's total already. Only as a trial does it say more.
        let feed = |scope: &mut Scope, stamp: Stamp| {
            scope.circuit.on_successes(successes.total, now);
            if stamp.trial.is_some() || *observation != Observation::Success {
                scope.on_outcome(stamp, observation, now);
            }
        };
        let Some(pod) = handshake.pod else {
            return feed(&mut self.shared, handshake.shared);
        };
        if let Some(pod) = self.pods.get_mut(&pod) {
            feed(&mut pod.scope, handshake.own);
        }
        self.reached = self.reached.max(successes.latest_of_any_pod);
        match self.policy().break_on.judge(observation) {
            Outcome::Success => {
                self.reached = now;
                self.shared.circuit.recover("a pod reached it", now);
            }
            _ if handshake.shared.trial.is_some() => {
                self.shared.on_outcome(handshake.shared, observation, now);
            }
            Outcome::Failure => self.count_votes(quorum, observation, now),
            Outcome::Alive | Outcome::Void => {}
        }
    }

    /// A pod's trip is a vote until somebody reaches the address, or the node's circuit closes.
    fn count_votes(&mut self, quorum: usize, last: &Observation, now: Time) {
        let cleared = self.shared.circuit.generation() > 0;
        let cleared_at = if cleared { self.shared.circuit.since() } else { Time::default() };
        let votes = self.pods.values().filter(|pod| {
            pod.scope.circuit.opened_at().is_some_and(|at| at > self.reached.max(cleared_at))
        });
        let owners = votes.map(|pod| &pod.owner).collect::<BTreeSet<_>>().len();
        if owners >= quorum {
            let who = if owners == 1 { "1 workload".into() } else { format!("{owners} workloads") };
            self.shared.circuit.trip(&format!("pods of {who} found it dead, last: {last}"), now);
        }
    }
}
