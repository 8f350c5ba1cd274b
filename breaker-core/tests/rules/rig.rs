//! A [`Breaker`], with a clock that jumps and stand-ins for the proxy and the kernel.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use breaker_core::*;

pub const A: EndpointId = EndpointId(0);
pub const B: EndpointId = EndpointId(1);
pub const C: EndpointId = EndpointId(2);
pub const OK: Observation = Observation::Success;

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

pub fn status(code: u16) -> Observation {
    Observation::Fault(Fault::Status { code, retry_after: None })
}

pub fn at(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// 3 failures trip, and the wait is 2 s.
pub fn policy() -> Policy {
    Policy {
        enabled: true,
        failure_threshold: 3,
        reset_timeout: secs(2.0),
        max_reset_timeout: secs(2.0),
        ..Policy::default()
    }
}

/// One upstream, with an endpoint for each policy.
pub fn layout(policies: &[Policy]) -> Layout {
    let spec = |(policy, id): (&Policy, u32)| EndpointSpec {
        id: EndpointId(id),
        fallback: false,
        probed: true,
        policy: Arc::new(policy.clone()),
    };
    let endpoints = policies.iter().zip(0..).map(spec).collect();
    Layout {
        upstreams: vec![UpstreamSpec { id: UpstreamId(0), min_pool_size: 1, endpoints }],
        defaults: policy(),
        ..Layout::default()
    }
}

type Scope = (SocketAddr, Option<PodId>);

pub struct Rig {
    pub breaker: Breaker,
    pub now: Time,
    pub gates: BTreeMap<Scope, Gate>,
    pub rotation: Rotation,
    pub transitions: Vec<Transition>,
    successes: HashMap<Scope, Successes>,
    slots: HashMap<Scope, Time>,
    turn: usize,
    last_id: u64,
}

impl Rig {
    pub fn new(layout: Layout) -> Self {
        let (gates, rotation, transitions, successes, slots) = Default::default();
        let now = Time(1_000_000_000);
        let mut rig = Self {
            breaker: Breaker::new(1),
            now,
            gates,
            rotation,
            transitions,
            successes,
            slots,
            turn: 0,
            last_id: 0,
        };
        rig.with(|breaker, now| breaker.configure(layout, now));
        rig
    }

    pub fn single(policy: Policy) -> Self {
        Self::new(layout(&[policy]))
    }

    /// Gives the breaker an input a nanosecond later, and carries out its actions.
    pub fn with<R>(&mut self, input: impl FnOnce(&mut Breaker, Time) -> R) -> R {
        self.now.0 += 1;
        let result = input(&mut self.breaker, self.now);
        for action in self.breaker.poll_actions(self.now) {
            match action {
                Action::SetGate { address, pod, gate } => {
                    _ = self.gates.insert((address, pod), gate)
                }
                Action::RemoveGate { address, pod } => {
                    self.gates.remove(&(address, pod));
                    self.successes.remove(&(address, pod));
                }
                Action::SetRotation { rotation, .. } => self.rotation = rotation,
                Action::Announce(transition) => self.transitions.push(transition),
                Action::SetEndpoint { .. } => {}
            }
        }
        result
    }

    /// Jumps from deadline to deadline.
    pub fn wait(&mut self, seconds: f64) {
        let end = self.now + secs(seconds);
        while let Some(deadline) = self.breaker.deadline().filter(|&deadline| deadline <= end) {
            self.now = self.now.max(deadline);
            let successes = self.successes.clone();
            self.with(|breaker, now| {
                breaker.on_deadline(now, |address, pod| look_up(&successes, (address, pod)))
            });
        }
        self.now = self.now.max(end);
    }

    pub fn resolve(&mut self, id: EndpointId, addresses: &[SocketAddr]) {
        self.with(|breaker, now| breaker.on_resolved(id, addresses, now));
    }

    pub fn report(&self, id: EndpointId) -> Report {
        self.breaker.endpoint_report(id, self.now).unwrap()
    }

    pub fn state(&self) -> State {
        self.report(A).state
    }

    pub fn wait_left(&self) -> f64 {
        self.report(A).retry_at.unwrap().since(self.now).as_secs_f64()
    }

    /// As the proxy admits a request.
    pub fn admit(&mut self) -> Option<(EndpointId, Stamp)> {
        self.turn += 1;
        let member = *self.rotation.order(self.turn - 1).next()?;
        let id = EndpointId(member.index as u32);
        match member.pass {
            Pass::Free(generation) => Some((id, Stamp { generation, trial: None })),
            _ => Some((id, self.with(|breaker, now| breaker.admit(id, now))?)),
        }
    }

    pub fn finish(&mut self, (id, stamp): (EndpointId, Stamp), observation: &Observation) {
        self.with(|breaker, now| breaker.on_request(id, stamp, observation, 0, now));
    }

    /// Requests that are admitted and end at once.
    pub fn requests(&mut self, count: usize, observation: &Observation) {
        for _ in 0..count {
            let admitted = self.admit().expect("the request was rejected");
            self.finish(admitted, observation);
        }
    }

    pub fn probe(&mut self, probe: &Probe) -> bool {
        self.with(|breaker, now| breaker.on_probe(A, probe, now + secs(10.0), now))
    }

    pub fn is_shut(&self, address: SocketAddr, pod: Option<PodId>) -> bool {
        self.gates.get(&(address, pod)).is_some_and(|gate| gate.is_shut(self.now))
    }

    /// As the connect hook admits a handshake, except that no pod's recent success is remembered.
    pub fn connect(&mut self, address: SocketAddr, pod: Option<PodId>) -> Option<Handshake> {
        self.now.0 += 1;
        self.last_id += 1;
        let gate = |pod| self.gates.get(&(address, pod)).copied().unwrap_or_default();
        let stamp = |pod| Stamp { generation: gate(pod).generation, trial: None };
        let own = if pod.is_some() { stamp(pod) } else { Stamp::default() };
        let mut handshake = Handshake {
            id: self.last_id,
            address,
            pod,
            started: self.now,
            shared: stamp(None),
            own,
        };
        let scope = pod.filter(|_| gate(pod).open_until.is_some());
        let deciding = gate(scope);
        if deciding.is_shut(self.now) {
            return None;
        }
        if let Some(open_until) = deciding.open_until {
            let slot = self.slots.entry((address, scope)).or_default();
            if *slot >= open_until && self.now <= *slot + deciding.trial_ttl {
                return None;
            }
            *slot = self.now;
            if scope.is_some() { &mut handshake.own } else { &mut handshake.shared }.trial =
                Some(self.now);
            self.pending(handshake);
        }
        Some(handshake)
    }

    pub fn pending(&mut self, handshake: Handshake) {
        self.with(|breaker, now| breaker.on_handshake_pending(handshake, now));
    }

    pub fn end(&mut self, handshake: Handshake, ending: Ending) {
        let own = (handshake.address, handshake.pod);
        if ending == Ending::Established {
            for scope in std::collections::BTreeSet::from([own, (own.0, None)])
                .into_iter()
                .filter(|scope| self.gates.contains_key(scope))
            {
                let successes = self.successes.entry(scope).or_default();
                (successes.total, successes.latest) = (successes.total + 1, self.now);
            }
        }
        let successes = look_up(&self.successes, own);
        self.with(|breaker, now| {
            breaker.on_handshake_ended(handshake, ending, now, successes, now)
        });
    }

    /// Handshakes that are admitted and end at once.
    pub fn handshakes(
        &mut self,
        count: usize,
        address: SocketAddr,
        pod: Option<PodId>,
        ending: Ending,
    ) {
        for _ in 0..count {
            let handshake = self.connect(address, pod).expect("the connection was refused");
            self.end(handshake, ending);
        }
    }
}

fn look_up(all: &HashMap<Scope, Successes>, scope: Scope) -> Successes {
    let get = |scope| all.get(&scope).copied().unwrap_or_default();
    Successes { latest_of_any_pod: get((scope.0, None)).latest, ..get(scope) }
}
