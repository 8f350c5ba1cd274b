//! A [`Model`], with a clock that jumps and stand-ins for the proxy and the kernel.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use breaker_core::*;

pub const A: EndpointId = EndpointId(0);
pub const B: EndpointId = EndpointId(1);
pub const C: EndpointId = EndpointId(2);
pub const SHARED: Scope = Scope::Shared;
pub const X: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1)), 443);
pub const Y: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2)), 443);
pub const OK: Observation = Observation::Success;

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

pub fn status(code: u16) -> Observation {
    Observation::Fault(Fault::Status { code, retry_after: None })
}

pub fn pod(id: u64) -> Scope {
    Scope::Pod(PodId(id))
}

pub fn at(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// 3 failures trip, the wait is 2 s, and the agent makes no rechecks.
pub fn policy() -> Policy {
    Policy {
        enabled: true,
        recheck: false,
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
        addresses: Vec::new(),
    };
    let endpoints = policies.iter().zip(0..).map(spec).collect();
    Layout {
        upstreams: vec![UpstreamSpec {
            id: UpstreamId(0),
            min_pool_size: 1,
            max_open: None,
            steer: false,
            endpoints,
        }],
        defaults: policy(),
        ..Layout::default()
    }
}

type Key = (SocketAddr, Scope);

/// What the hooks and the proxy have counted.
#[derive(Default)]
pub struct Totals {
    pub requests: u64,
    handshakes: HashMap<Key, Successes>,
    pub turned_away: HashMap<Key, u64>,
    pub last_answer: Time,
    /// Where it is not the same for every address.
    pub last_answers: HashMap<SocketAddr, Time>,
}

impl Counts for Totals {
    fn requests(&self, _: EndpointId) -> u64 {
        0
    }

    fn turned_away(&self, address: SocketAddr, scope: Scope) -> u64 {
        self.turned_away.get(&(address, scope)).copied().unwrap_or(0)
    }

    fn last_answer(&self, address: SocketAddr) -> Time {
        self.last_answers.get(&address).copied().unwrap_or(self.last_answer)
    }

    fn speaks_tls(&self, address: SocketAddr) -> bool {
        address.port() == 443
    }

    fn request_successes(&self, _: EndpointId) -> u64 {
        self.requests
    }

    fn handshake_successes(&self, address: SocketAddr, scope: Scope) -> Successes {
        let get = |scope| self.handshakes.get(&(address, scope)).copied().unwrap_or_default();
        Successes { latest_shared: get(SHARED).latest, ..get(scope) }
    }
}

type Network = Box<dyn Fn(SocketAddr, Scope) -> Ending>;

pub struct Rig {
    pub model: Model,
    pub now: Time,
    pub counts: Totals,
    pub rules: BTreeMap<Key, Rule>,
    /// How the agent's dials end, by their address and scope.
    pub network: Network,
    /// The dials that are running, each with its next step and, once it has begun, its end.
    running: Vec<(Time, Check, Option<Time>)>,
    /// Each SYN that the agent has sent.
    pub syns: Vec<(Time, SocketAddr, Scope)>,
    pub write_cuts: HashMap<u64, WriteCut>,
    pub orders: Vec<(Connection, ConnectionOrder)>,
    pub endpoints: HashMap<EndpointId, EndpointPlan>,
    next_sample: Time,
    pub targets: BTreeMap<Key, Vec<SocketAddr>>,
    /// The traces that have been asked for, and not answered.
    pub traces: Vec<Trace>,
    pub rotation: Rotation,
    pub transitions: Vec<Transition>,
    /// When each trial slot was last claimed.
    slots: HashMap<Key, Time>,
    claims: HashMap<EndpointId, Time>,
    turn: usize,
    last_id: u64,
}

impl Rig {
    pub fn new(layout: Layout) -> Self {
        let (counts, rules, rotation, transitions, slots, claims, turn, last_id) =
            Default::default();
        let (model, now) = (Model::new(1), Time(1_000_000_000));
        let mut rig = Self {
            model,
            now,
            counts,
            rules,
            network: Box::new(|_, _| Ending::Void),
            running: Vec::new(),
            syns: Vec::new(),
            write_cuts: HashMap::new(),
            orders: Vec::new(),
            endpoints: HashMap::new(),
            next_sample: now,
            targets: BTreeMap::new(),
            traces: Vec::new(),
            rotation,
            transitions,
            slots,
            claims,
            turn,
            last_id,
        };
        rig.configure(layout);
        rig
    }

    pub fn single(policy: Policy) -> Self {
        Self::new(layout(&[policy]))
    }

    /// One endpoint, A, which resolves to `addresses`.
    pub fn listed(policy: Policy, addresses: &[SocketAddr]) -> Self {
        let mut rig = Self::single(policy);
        rig.resolve(A, addresses);
        rig
    }

    /// Gives the model an event a nanosecond later, and carries out its plan.
    pub fn send(&mut self, event: Event) {
        self.now.0 += 1;
        let plan = self.model.handle(event, self.now);
        self.apply(plan);
    }

    fn apply(&mut self, plan: Plan) {
        for (address, scope, rule) in plan.rules {
            if let Some(rule) = rule {
                self.rules.insert((address, scope), rule);
            } else {
                self.rules.remove(&(address, scope));
                self.slots.remove(&(address, scope));
                self.counts.handshakes.remove(&(address, scope));
                self.counts.turned_away.remove(&(address, scope));
            }
        }
        for check in plan.checks {
            match check {
                Check::Trace { traces, .. } => self.traces.extend(traces),
                Check::Recheck { .. } => self.running.push((self.now, check, None)),
            }
        }
        for (id, cut) in plan.write_cuts {
            _ = match cut {
                Some(cut) => self.write_cuts.insert(id, cut),
                None => self.write_cuts.remove(&id),
            };
        }
        self.orders.extend(plan.orders);
        self.endpoints.extend(plan.endpoints);
        self.targets.extend(plan.targets.into_iter().map(|(at, scope, to)| ((at, scope), to)));
        plan.rotations.into_iter().for_each(|(_, rotation)| self.rotation = rotation);
        self.transitions.extend(plan.transitions);
    }

    /// Jumps from deadline to deadline, makes the dials that the plan asks for, and has the model
    /// read the counts once a second.
    pub fn wait(&mut self, seconds: f64) {
        let end = self.now + secs(seconds);
        loop {
            let dial = self.running.iter().map(|&(next, ..)| next).min();
            let sample = (!self.counts.turned_away.is_empty()).then_some(self.next_sample);
            let next = [self.model.deadline(), dial, sample].into_iter().flatten().min();
            let Some(next) = next.filter(|&next| next <= end) else { break };
            self.now = self.now.max(next);
            if Some(next) == dial {
                self.step_dial(next);
                continue;
            }
            let plan = if Some(next) == sample {
                self.next_sample = self.now + secs(1.0);
                self.model.sample(&self.counts, self.now)
            } else {
                self.model.on_deadline(&self.counts, self.now)
            };
            self.apply(plan);
        }
        self.now = self.now.max(end);
    }

    /// A dial sends a SYN each second, until one is answered or its time is up.
    fn step_dial(&mut self, due: Time) {
        let index = self.running.iter().position(|&(next, ..)| next == due).unwrap();
        let (_, check, end) = self.running.swap_remove(index);
        let Check::Recheck { address, scope, lifetime } = check else { unreachable!() };
        let end = end.unwrap_or(self.now + lifetime);
        let mut ending = Ending::TimedOut;
        if self.now < end {
            self.syns.push((self.now, address, scope));
            ending = (self.network)(address, scope);
            if ending == Ending::TimedOut {
                return self.running.push((end.min(self.now + secs(1.0)), check, Some(end)));
            }
        }
        let (ending, took) = (Some(ending), secs(0.001));
        self.send(Event::Checked { check, from: scope, ending, took });
    }

    /// From now on every dial of the agent's ends like this.
    pub fn dials_end(&mut self, ending: Ending) {
        self.network = Box::new(move |_, _| ending);
    }

    /// Hands the model the state of all connections.
    pub fn scan(&mut self, sockets: Vec<SocketState>) {
        let scan = Scan { sockets, is_complete: true, at: self.now };
        let plan = self.model.on_scan(&scan, &self.counts, self.now);
        self.apply(plan);
    }

    /// An endpoint that remains keeps its addresses, as it does in the agent.
    pub fn configure(&mut self, mut layout: Layout) {
        for spec in layout.upstreams.iter_mut().flat_map(|upstream| &mut upstream.endpoints) {
            spec.addresses = self.model.tables().addresses_of(spec.id).to_vec();
        }
        self.send(Event::Configured(Box::new(layout)));
    }

    pub fn resolve(&mut self, id: EndpointId, addresses: &[SocketAddr]) {
        self.send(Event::Resolved(vec![(id, addresses.to_vec())]));
    }

    pub fn report(&self, id: EndpointId) -> Report {
        endpoint_report(self.model.tables(), id, self.now).unwrap()
    }

    pub fn state(&self) -> State {
        self.report(A).state
    }

    pub fn last_cause(&self) -> &Cause {
        &self.transitions.last().unwrap().to.cause
    }

    pub fn wait_left(&self) -> f64 {
        self.report(A).retry_at.unwrap().since(self.now).as_secs_f64()
    }

    /// As the proxy admits a request.
    pub fn admit(&mut self) -> Option<(EndpointId, Stamp)> {
        self.turn += 1;
        let member = *self.rotation.order(self.turn - 1).next()?;
        self.admit_to(member.endpoint)
    }

    pub fn admit_to(&mut self, id: EndpointId) -> Option<(EndpointId, Stamp)> {
        self.now.0 += 1;
        let pass = self.rotation.order(0).find(|member| member.endpoint == id)?.pass;
        let slot = match pass {
            Pass::Free(generation) => return Some((id, Stamp { generation, trial: None })),
            Pass::ObserveOnly => return None,
            Pass::Trial(slot) => slot,
        };
        let claim = self.claims.entry(id).or_default();
        *claim = slot.is_free(*claim, self.now).then_some(self.now)?;
        let stamp = Stamp { generation: slot.generation, trial: Some(self.now) };
        self.send(Event::TrialBegan(id, stamp));
        Some((id, stamp))
    }

    pub fn finish(&mut self, (endpoint, stamp): (EndpointId, Stamp), observation: &Observation) {
        let observation = observation.clone();
        self.send(Event::RequestEnded { endpoint, stamp, observation, successes: 0 });
    }

    /// Requests that are admitted and end at once.
    pub fn requests(&mut self, count: usize, observation: &Observation) {
        for _ in 0..count {
            let admitted = self.admit().expect("the request was rejected");
            self.finish(admitted, observation);
        }
    }

    pub fn probe(&mut self, probe: &ProbeResult) {
        let next_due = self.now + secs(10.0);
        self.send(Event::Probed { endpoint: A, probe: probe.clone(), next_due });
    }

    pub fn refuses(&self, address: SocketAddr, scope: Scope) -> bool {
        self.rules.get(&(address, scope)).is_some_and(|rule| rule.refuses(self.now))
    }

    /// The scope whose rule decides about a caller, as the connect hook finds it, except that no
    /// pod's recent success is remembered.
    pub fn deciding(&self, address: SocketAddr, scope: Scope) -> Option<(Scope, Rule)> {
        let rule = |scope| self.rules.get(&(address, scope)).copied().unwrap_or_default();
        let (shared, own) = (rule(SHARED), rule(scope));
        let held = shared.held_until > Some(self.now);
        if !shared.forced && own.open_until.is_some() {
            return Some((scope, own));
        }
        let shares_path = scope == SHARED || shared.forced;
        let applies = if shares_path {
            held || shared.open_until.is_some()
        } else {
            held && !shared.is_held_for_path
        };
        applies.then_some((SHARED, shared))
    }

    /// As the connect hook admits a handshake.
    pub fn connect(&mut self, address: SocketAddr, scope: Scope) -> Option<Handshake> {
        self.now.0 += 1;
        self.last_id += 1;
        let generation = self.rules.get(&(address, scope)).map_or(0, |rule| rule.generation);
        let stamp = Stamp { generation, trial: None };
        let mut handshake =
            Handshake { id: self.last_id, address, scope, started: self.now, stamp };
        let Some((deciding, rule)) = self.deciding(address, scope) else { return Some(handshake) };
        let slot = self.slots.entry((address, deciding)).or_default();
        let is_stale = rule.stale_from.is_some_and(|from| self.now >= from);
        let taken = Some(*slot) >= rule.open_until && self.now <= *slot + rule.trial_ttl;
        if rule.refuses(self.now) || (taken && !is_stale) {
            *self.counts.turned_away.entry((address, scope)).or_default() += 1;
            return None;
        }
        *slot = self.now;
        handshake.stamp.trial = Some(self.now);
        self.pending(handshake);
        Some(handshake)
    }

    pub fn pending(&mut self, handshake: Handshake) {
        self.send(Event::HandshakePending(handshake));
    }

    pub fn end(&mut self, handshake: Handshake, ending: Ending) {
        let Handshake { address, scope, .. } = handshake;
        self.now.0 += 1;
        if ending == Ending::Established {
            for scope in [scope].into_iter().chain(matches!(scope, Scope::Pod(_)).then_some(SHARED))
            {
                let successes = self.counts.handshakes.entry((address, scope)).or_default();
                successes.total += u64::from(self.rules.contains_key(&(address, scope)));
                successes.latest = self.now;
            }
        }
        let successes = self.counts.handshake_successes(address, scope);
        self.send(Event::HandshakeEnded { handshake, ending, at: self.now, successes });
    }

    /// Handshakes that are admitted and end at once.
    pub fn handshakes(&mut self, count: usize, address: SocketAddr, scope: Scope, ending: Ending) {
        for _ in 0..count {
            let handshake = self.connect(address, scope).expect("the connection was refused");
            self.end(handshake, ending);
        }
    }
}
