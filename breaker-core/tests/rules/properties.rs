//! What holds whatever happens.

use std::{collections::BTreeSet, net::SocketAddr};

use breaker_core::*;
use proptest::{
    collection::vec,
    prelude::*,
    sample::subsequence,
    test_runner::{Config, RngSeed},
};

use crate::{
    evidence::as_under_exec,
    pods::{PODS, add_pod},
    rig::*,
};

/// A proxied trial's slot, by the default timeouts.
const SLOT: f64 = 35.0;

#[derive(Clone, Debug)]
enum Step {
    Request,
    /// Ends one of the running requests.
    Answer(usize, Observation),
    Probe(bool),
    /// One of the callers dials X.
    Connect(u64),
    /// One of the waiting handshakes sends its SYN again.
    Retransmit(usize),
    End(usize, Ending),
    /// A caller dials X three times, and times out each time.
    Fail(u64),
    /// The agent's dials end like this from now on.
    Recheck(Ending),
    Pause(bool),
    Wait(f64),
    Reload(Policy),
    Resolve(Vec<SocketAddr>),
    /// The command is given for X or else for the endpoint, and a force lasts this long.
    Command(bool, fn(Time) -> Command, f64),
    ReplacePod(u64),
    /// A connection of one of the callers stalls.
    Stall(u64),
}

fn observation() -> impl Strategy<Value = Observation> {
    let timeout = Observation::Fault(Fault::Timeout("timeout".into()));
    prop_oneof![1 => Just(OK), 3 => Just(status(500)), 2 => Just(timeout), 1 => Just(status(404)), 1 => Just(Observation::Void)]
}

fn ending() -> impl Strategy<Value = Ending> {
    use Ending::*;
    prop_oneof![2 => Just(Established), 8 => Just(TimedOut), 2 => Just(Abandoned), 1 => Just(Reset), 1 => Just(Void)]
}

fn any_policy() -> impl Strategy<Value = Policy> {
    let liveness = prop_oneof![Just(Liveness::Naive), Just(Liveness::Leaky), Just(Liveness::Rate)];
    (liveness, 1..4_u32, 1..3_u32, 2.0..9.0, any::<bool>()).prop_map(
        |(liveness, failure_threshold, success_threshold, most, recheck)| Policy {
            liveness,
            failure_threshold,
            success_threshold,
            recheck,
            max_reset_timeout: secs(most),
            leaky: Leaky { rate: 1.0, capacity: 4.0, threshold: 2.0 },
            rate: Rate { failure_percent: 50.0, window: secs(10.0), min_calls: 3 },
            ..policy()
        },
    )
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let commands: [fn(Time) -> Command; 3] =
        [Command::ForceOpen, Command::ForceClosed, |_| Command::Reset];
    let command = (any::<bool>(), 0..3_usize, 0.0..20.0);
    let step = prop_oneof![
        6 => Just(Step::Request),
        6 => (any::<usize>(), observation()).prop_map(|(index, observation)| Step::Answer(index, observation)),
        2 => any::<bool>().prop_map(Step::Probe),
        8 => (0..PODS).prop_map(Step::Connect),
        4 => any::<usize>().prop_map(Step::Retransmit),
        6 => (any::<usize>(), ending()).prop_map(|(index, ending)| Step::End(index, ending)),
        3 => (0..PODS).prop_map(Step::Fail),
        2 => ending().prop_map(Step::Recheck),
        4 => prop_oneof![0.0..3.0, 0.0..50.0].prop_map(Step::Wait),
        1 => any_policy().prop_map(Step::Reload),
        1 => subsequence(vec![X, Y], 0..=2).prop_map(Step::Resolve),
        1 => command.prop_map(move |(address, which, lasts)| Step::Command(address, commands[which], lasts)),
        1 => (0..PODS).prop_map(Step::ReplacePod),
        1 => (0..PODS).prop_map(Step::Stall),
    ];
    vec(step, 0..80)
}

/// With a quorum the callers are pods. Without, they are in the agent's namespace and three others.
fn quorum() -> impl Strategy<Value = Option<usize>> {
    proptest::option::of(1..4_usize)
}

struct World {
    rig: Rig,
    quorum: Option<usize>,
    requests: Vec<(EndpointId, Stamp)>,
    handshakes: Vec<Handshake>,
}

impl World {
    fn new(policy: Policy, quorum: Option<usize>) -> Self {
        let rig = Rig::listed(policy.clone(), &[X]);
        let mut world = Self { rig, quorum, requests: Vec::new(), handshakes: Vec::new() };
        world.take(&Step::Reload(policy));
        (0..PODS).for_each(|id| add_pod(&mut world.rig, id));
        world
    }

    fn scope(&self, caller: u64) -> Scope {
        match (self.quorum, caller) {
            (Some(_), _) => pod(caller),
            (None, 0..5) => SHARED,
            (None, _) => Scope::Namespace(caller),
        }
    }

    fn take(&mut self, step: &Step) {
        fn pick<T>(items: &mut Vec<T>, index: usize) -> Option<T> {
            Some(items.swap_remove(index.checked_rem(items.len())?))
        }
        match *step {
            Step::Request => self.requests.extend(self.rig.admit()),
            Step::Answer(index, ref observation) => {
                _ = pick(&mut self.requests, index).map(|it| self.rig.finish(it, observation))
            }
            Step::Probe(true) => self.rig.probe(&ProbeResult::Passed),
            Step::Probe(false) => {
                self.rig.probe(&ProbeResult::Failed(Fault::Network("reset".into())))
            }
            Step::Connect(caller) => {
                self.handshakes.extend(self.rig.connect(X, self.scope(caller)))
            }
            Step::Retransmit(index) => {
                let handshake = pick(&mut self.handshakes, index);
                self.handshakes.extend(handshake.inspect(|&it| self.rig.pending(it)));
            }
            Step::End(index, ending) => {
                _ = pick(&mut self.handshakes, index).map(|it| self.rig.end(it, ending))
            }
            Step::Fail(caller) => (0..3).for_each(|_| {
                _ = self
                    .rig
                    .connect(X, self.scope(caller))
                    .map(|it| self.rig.end(it, Ending::TimedOut))
            }),
            Step::Recheck(ending) => self.rig.dials_end(ending),
            Step::Pause(paused) => self.rig.send(Event::Paused(paused)),
            Step::Wait(seconds) => self.rig.wait(seconds),
            Step::Reload(ref policy) => {
                let (defaults, listed) = (policy.clone(), layout(std::slice::from_ref(policy)));
                self.rig.configure(Layout {
                    quorum: self.quorum,
                    discover: true,
                    defaults,
                    ..listed
                });
            }
            Step::Resolve(ref addresses) => self.rig.resolve(A, addresses),
            Step::Command(address, command, lasts) => {
                let target = if address { Target::Address(X) } else { Target::Endpoint(A) };
                self.rig.send(Event::Command(target, command(self.rig.now + secs(lasts))));
            }
            Step::Stall(id) => {
                let (scope, since) = (self.scope(id), self.rig.now);
                let stall = WriteStall {
                    since,
                    lapses: since + secs(30.0),
                    earlier: (0, 0),
                    has_own_timeout: false,
                };
                self.rig.send(Event::Stalled(Connection { id, address: X, scope }, stall));
            }
            Step::ReplacePod(id) => {
                self.rig.send(Event::PodRemoved(PodId(id)));
                add_pod(&mut self.rig, id);
            }
        }
        // The kernel's slot is freed when the address leaves its maps, and its trials go with it.
        if !self.rig.rules.contains_key(&(X, SHARED)) {
            self.handshakes.retain(|it| it.stamp.trial.is_none());
        }
    }

    /// Takes a step, unless it would be the upstream's fault or an operator's wish that somebody
    /// is refused.
    fn take_while_upstream_is_healthy(&mut self, step: &Step) {
        match step {
            Step::Answer(index, _) => self.take(&Step::Answer(*index, OK)),
            Step::Probe(_) => self.take(&Step::Probe(true)),
            Step::Command(_, command, _) if matches!(command(Time(0)), Command::ForceOpen(_)) => {}
            step => self.take(step),
        }
    }

    fn generation(&self) -> u32 {
        self.rig.model.tables().endpoint_circuit(A).unwrap().generation()
    }

    fn shared_rule(&self) -> Rule {
        self.rig.rules.get(&(X, SHARED)).copied().unwrap_or_default()
    }
}

/// Gives the callers that a step names other numbers.
fn with_callers(step: &Step, change: impl Fn(u64) -> u64) -> Step {
    match *step {
        Step::Connect(caller) => Step::Connect(change(caller)),
        Step::Fail(caller) => Step::Fail(change(caller)),
        _ => step.clone(),
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 1_000, failure_persistence: None, max_shrink_time: 10_000, ..Config::default() })]

    #[test]
    fn a_caller_whose_attempts_would_succeed_is_never_refused_for_anothers_fault(
        policy in any_policy(), on_a_node in any::<bool>(), healthy in 0..PODS, steps in steps(),
    ) {
        let mut world = World::new(Policy { recheck: true, ..policy }, on_a_node.then_some(1));
        let healthy = world.scope(healthy);
        world.rig.network = Box::new(move |_, scope| if scope == healthy { Ending::Established } else { Ending::TimedOut });
        let faulty: Vec<_> = (0..PODS).filter(|&caller| world.scope(caller) != healthy).collect();
        for step in &steps {
            world.take_while_upstream_is_healthy(&match step {
                Step::Reload(policy) => Step::Reload(Policy { recheck: true, ..policy.clone() }),
                Step::Recheck(_) => continue,
                Step::Stall(caller) => Step::Stall(faulty[*caller as usize % faulty.len()]),
                step => with_callers(step, |caller| faulty[caller as usize % faulty.len()]),
            });
            prop_assert_eq!(world.rig.deciding(X, healthy), None);
        }
    }


    /// Each client sends its SYN again as Linux does.
    #[test]
    fn no_outage_under_nine_seconds_trips_a_circuit_whoever_waits(tenths in 1..90_u32, arrivals in vec(0..90_u32, 1..30)) {
        let (mut rig, mut waiting) = (as_under_exec(), Vec::new());
        for tick in 0..220 {
            let ending = if tick < tenths { Ending::TimedOut } else { Ending::Established };
            for _ in arrivals.iter().filter(|&&at| at == tick && tick < tenths) {
                waiting.push((tick, rig.connect(X, SHARED).unwrap()));
            }
            waiting.retain(|&(began, handshake)| {
                let resends = [10, 20, 30, 40, 50, 70, 110, 190].contains(&(tick - began));
                resends.then(|| rig.pending(handshake));
                let completes = resends && ending == Ending::Established;
                completes.then(|| rig.end(handshake, ending)).is_none()
            });
            rig.dials_end(ending);
            rig.wait(0.1);
        }
        prop_assert_eq!((rig.transitions, waiting.len()), (vec![], 0));
    }

    #[test]
    fn at_most_one_trial_runs_at_a_time(policy in any_policy(), quorum in quorum(), steps in steps()) {
        let mut world = World::new(policy, quorum);
        // Once the evidence is old, everybody is let by.
        let mut let_by_until = Time(0);
        for step in &steps {
            world.take(step);
            if world.shared_rule().stale_from.is_some_and(|from| from <= world.rig.now) {
                let_by_until = world.rig.now;
            }
            let running = |stamp: &Stamp, generation, limit| {
                stamp.generation == generation && stamp.trial.is_some_and(|began| world.rig.now < began + secs(limit))
            };
            let shared = world.shared_rule().generation;
            prop_assert!(world.requests.iter().filter(|(_, stamp)| running(stamp, world.generation(), SLOT)).count() <= 1);
            prop_assert!(world.handshakes.iter().filter(|it| it.scope == SHARED && it.started > let_by_until && running(&it.stamp, shared, 2.0)).count() <= 1);
        }
    }

    #[test]
    fn recovery_always_arrives(policy in any_policy(), quorum in quorum(), steps in steps()) {
        let mut world = World::new(policy, quorum);
        steps.iter().for_each(|step| world.take(step));
        // The upstream is well again. Whatever was running never reports, no probe tells anything,
        // and the agent's dials end as they did, so only real clients can bring the recovery.
        world.rig.resolve(A, &[X]);
        world.rig.wait(SLOT + 180.0 + 9.0);
        for caller in 0..PODS {
            world.rig.handshakes(3, X, world.scope(caller), Ending::Established);
        }
        world.rig.requests(3, &OK);
        let rig = &world.rig;
        prop_assert_eq!(rig.state(), State::Closed);
        prop_assert!(rig.rules.values().all(|rule| rule.open_until.is_none() && rule.held_until.is_none()));
    }

    /// Each failure, stall or caller that is turned away earns a handful of SYNs, and nothing else does.
    #[test]
    fn the_agent_keeps_to_its_budget_of_dials(policy in any_policy(), quorum in quorum(), steps in steps(), pauses in vec(any::<bool>(), 80)) {
        let mut world = World::new(Policy { recheck: true, ..policy }, quorum);
        world.rig.dials_end(Ending::TimedOut);
        let (mut earned, mut paused_since) = (0, None);
        // A record that is made anew has a new budget.
        for (index, step) in steps.iter().filter(|step| !matches!(step, Step::Resolve(_) | Step::ReplacePod(_))).enumerate() {
            if index % 10 == 9 {
                world.take(&Step::Pause(pauses[index]));
                paused_since = pauses[index].then(|| paused_since.unwrap_or(world.rig.now));
            }
            world.take(step);
            earned += match step {
                Step::Stall(_) => 20,
                Step::Connect(_) | Step::Retransmit(_) | Step::End(..) | Step::Fail(_) => 12,
                _ => 0,
            };
            // A dial that was under way at the pause may still send its SYN again.
            let last = world.rig.syns.last().map(|&(at, ..)| at);
            prop_assert!(paused_since.zip(last).is_none_or(|(since, last)| last <= since + secs(3.0)));
        }
        world.rig.wait(300.0);
        let quiet_from = world.rig.now;
        world.rig.wait(900.0);
        prop_assert!(world.rig.syns.iter().all(|&(at, ..)| at <= quiet_from));
        // The node's own dials, which confirm its pods' verdict, have a budget beside theirs.
        let of_node = world.rig.syns.iter().filter(|&&(.., scope)| quorum.is_some() && scope == SHARED).count();
        prop_assert!(of_node <= earned && world.rig.syns.len() - of_node <= earned);
        let mut last = std::collections::HashMap::new();
        for &(at, address, scope) in &world.rig.syns {
            prop_assert!(last.insert((address, scope), at).is_none_or(|before| at.since(before) >= secs(0.99)));
        }
    }

    #[test]
    fn a_requests_late_outcome_changes_nothing(policy in any_policy(), steps in steps(), late in observation()) {
        let (mut plain, mut pestered) = (World::new(policy.clone(), None), World::new(policy, None));
        for step in &steps {
            plain.take(step);
            pestered.take(step);
            let now = pestered.rig.now;
            if let Some(generation) = pestered.generation().checked_sub(1) {
                for trial in [None, Some(now)] {
                    pestered.rig.now.0 -= 1;
                    pestered.rig.finish((A, Stamp { generation, trial }), &late);
                }
            }
            prop_assert_eq!(plain.rig.report(A), pestered.rig.report(A));
        }
        prop_assert_eq!(plain.rig.transitions, pestered.rig.transitions);
    }

    #[test]
    fn the_plans_add_up_to_what_the_tables_say(policy in any_policy(), quorum in quorum(), steps in steps()) {
        let mut world = World::new(policy, quorum);
        for step in &steps {
            world.take(step);
            let rig = &world.rig;
            let announced = rig.transitions.iter().rfind(|it| it.subject == Subject::Endpoint(A));
            prop_assert_eq!(announced.map_or(State::Closed, |it| it.to.state), rig.state());
            prop_assert!(rig.state() != State::Open || rig.rotation.turns.is_empty());
            let reports = [X, Y].into_iter().flat_map(|at| address_reports(rig.model.tables(), at, rig.now));
            prop_assert_eq!(&rig.rules, &reports.map(|it| ((it.address, it.scope), it.rule)).collect());
        }
    }

    #[test]
    fn the_node_trips_only_on_a_quorum_and_any_success_closes_it(policy in any_policy(), quorum in 1..4_usize, steps in steps()) {
        let mut world = World::new(policy, Some(quorum));
        // The workloads whose pods have tripped since anybody got through.
        let mut workloads = BTreeSet::new();
        for step in steps.iter().filter(|step| !matches!(step, Step::Command(..))) {
            let (seen, had_tripped) = (world.rig.transitions.len(), world.shared_rule().open_until.is_some());
            let reached = matches!(step, Step::End(_, Ending::Established)) && !world.handshakes.is_empty();
            world.take(step);
            for transition in world.rig.transitions[seen..].iter().filter(|it| it.to.state == State::Open) {
                if let Subject::Address(_, Scope::Pod(pod)) = transition.subject {
                    workloads.insert(pod.0 / 2);
                }
            }
            let has_tripped = world.shared_rule().open_until.is_some();
            if reached {
                workloads.clear();
                prop_assert!(!has_tripped);
            }
            prop_assert!(had_tripped || !has_tripped || workloads.len() >= quorum);
        }
    }

    #[test]
    fn deleted_pods_leave_nothing_behind(policy in any_policy(), steps in steps()) {
        let mut world = World::new(policy, Some(2));
        let (before, after) = steps.split_at(steps.len() / 2);
        before.iter().for_each(|step| world.take(step));
        (0..PODS).for_each(|id| world.rig.send(Event::PodRemoved(PodId(id))));
        after.iter().filter(|step| !matches!(step, Step::ReplacePod(_))).for_each(|step| world.take(step));
        prop_assert!(world.rig.rules.keys().all(|&(_, scope)| scope == SHARED));
    }
}
