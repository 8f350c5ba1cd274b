//! What holds whatever happens.

use std::collections::BTreeSet;

use breaker_core::*;
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};

use crate::{
    pods::{PODS, node, target},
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
    Connect(u64),
    /// Ends one of the pending handshakes.
    End(usize, Ending),
    Wait(f64),
}

fn observation() -> impl Strategy<Value = Observation> {
    let timeout = Observation::Fault(Fault::Timeout("timeout".into()));
    prop_oneof![1 => Just(OK), 3 => Just(status(500)), 2 => Just(timeout), 1 => Just(status(404)), 1 => Just(Observation::Void)]
}

fn ending() -> impl Strategy<Value = Ending> {
    prop_oneof![1 => Just(Ending::Established), 6 => Just(Ending::TimedOut), 1 => Just(Ending::Abandoned), 1 => Just(Ending::Void)]
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        4 => Just(Step::Request),
        4 => (any::<usize>(), observation()).prop_map(|(index, observation)| Step::Answer(index, observation)),
        1 => any::<bool>().prop_map(Step::Probe),
        6 => (0..PODS).prop_map(Step::Connect),
        6 => (any::<usize>(), ending()).prop_map(|(index, ending)| Step::End(index, ending)),
        1 => prop_oneof![0.0..3.0, 0.0..50.0].prop_map(Step::Wait),
    ];
    vec(step, 0..300)
}

fn any_policy() -> impl Strategy<Value = Policy> {
    let liveness = prop_oneof![Just(Liveness::Naive), Just(Liveness::Leaky), Just(Liveness::Rate)];
    (liveness, 1..4_u32, 1..3_u32, 2.0..9.0).prop_map(
        |(liveness, failure_threshold, success_threshold, most)| Policy {
            liveness,
            failure_threshold,
            success_threshold,
            max_reset_timeout: secs(most),
            leaky: Leaky { rate: 1.0, capacity: 4.0, threshold: 2.0 },
            rate: Rate { failure_percent: 50.0, window: secs(10.0), min_calls: 3 },
            ..policy()
        },
    )
}

struct World {
    rig: Rig,
    pods: bool,
    requests: Vec<(EndpointId, Stamp)>,
    handshakes: Vec<Handshake>,
}

impl World {
    fn new(policy: Policy) -> Self {
        let mut rig = Rig::single(policy);
        rig.resolve(A, &[target()]);
        Self { rig, pods: false, requests: Vec::new(), handshakes: Vec::new() }
    }

    fn of_pods(quorum: usize) -> Self {
        Self { rig: node(quorum), pods: true, requests: Vec::new(), handshakes: Vec::new() }
    }

    fn take(&mut self, step: &Step) {
        fn pick<T>(items: &mut Vec<T>, index: usize) -> Option<T> {
            Some(items.swap_remove(index.checked_rem(items.len())?))
        }
        let rig = &mut self.rig;
        match *step {
            Step::Request => self.requests.extend(rig.admit()),
            Step::Answer(index, ref observation) => {
                _ = pick(&mut self.requests, index).map(|request| rig.finish(request, observation))
            }
            Step::Probe(true) => _ = rig.probe(&Probe::Passed),
            Step::Probe(false) => _ = rig.probe(&Probe::Failed(Fault::Network("reset".into()))),
            Step::Connect(pod) => {
                self.handshakes.extend(rig.connect(target(), self.pods.then_some(PodId(pod))))
            }
            Step::End(index, ending) => {
                _ = pick(&mut self.handshakes, index).map(|handshake| rig.end(handshake, ending))
            }
            Step::Wait(seconds) => rig.wait(seconds),
        }
    }

    fn generation(&self) -> u32 {
        self.rig.breaker.endpoint_circuit_of(A).unwrap().generation()
    }

    fn node_has_tripped(&self) -> bool {
        self.rig.gates[&(target(), None)].open_until.is_some()
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..Config::default() })]

    #[test]
    fn at_most_one_trial_runs_at_a_time(policy in any_policy(), steps in steps()) {
        let mut world = World::new(policy);
        for step in &steps {
            world.take(step);
            let running = |stamp: &Stamp, generation, limit| {
                stamp.generation == generation && stamp.trial.is_some_and(|began| world.rig.now < began + secs(limit))
            };
            let gate = world.rig.gates[&(target(), None)];
            prop_assert!(world.requests.iter().filter(|(_, stamp)| running(stamp, world.generation(), SLOT)).count() <= 1);
            prop_assert!(world.handshakes.iter().filter(|handshake| running(&handshake.shared, gate.generation, 2.0)).count() <= 1);
        }
    }

    #[test]
    fn recovery_always_arrives(policy in any_policy(), steps in steps(), pods in any::<bool>()) {
        let mut world = if pods { World::of_pods(2) } else { World::new(policy) };
        steps.iter().for_each(|step| world.take(step));
        // The upstream is well again, and whatever was running never reports.
        let rig = &mut world.rig;
        rig.probe(&Probe::Passed);
        rig.wait(SLOT + 9.0);
        for pod in 0..PODS {
            rig.handshakes(3, target(), pods.then_some(PodId(pod)), Ending::Established);
        }
        rig.requests(3, &OK);
        prop_assert_eq!(rig.state(), State::Closed);
        prop_assert!(rig.gates.values().all(|gate| gate.open_until.is_none() && gate.held_until.is_none()));
    }

    #[test]
    fn late_outcomes_change_nothing(policy in any_policy(), steps in steps(), late in observation()) {
        let (mut plain, mut pestered) = (World::new(policy.clone()), World::new(policy));
        for step in &steps {
            plain.take(step);
            pestered.take(step);
            let now = pestered.rig.now;
            for generation in 0..pestered.generation() {
                for trial in [None, Some(now)] {
                    pestered.rig.breaker.on_request(A, Stamp { generation, trial }, &late, 0, now);
                }
            }
            prop_assert_eq!(plain.rig.report(A), pestered.rig.report(A));
        }
        prop_assert_eq!(plain.rig.transitions, pestered.rig.transitions);
    }

    #[test]
    fn what_was_announced_and_published_agrees_with_the_report(policy in any_policy(), steps in steps()) {
        let mut world = World::new(policy);
        for step in &steps {
            world.take(step);
            let rig = &world.rig;
            let announced = rig.transitions.iter().rfind(|transition| transition.subject == Subject::Endpoint(A));
            prop_assert_eq!(announced.map_or(State::Closed, |transition| transition.to.state), rig.state());
            prop_assert_eq!(rig.is_shut(target(), None), rig.state() == State::Open);
            prop_assert!(rig.state() != State::Open || rig.rotation.turns.is_empty());
        }
    }

    #[test]
    fn the_node_trips_only_on_a_quorum_and_any_success_closes_it(quorum in 1..4_usize, steps in steps()) {
        let mut world = World::of_pods(quorum);
        // The owners whose pods have tripped since anybody got through.
        let mut owners = BTreeSet::new();
        for step in &steps {
            let (seen, was_tripped) = (world.rig.transitions.len(), world.node_has_tripped());
            let reached = matches!(step, Step::End(_, Ending::Established)) && !world.handshakes.is_empty();
            world.take(step);
            for transition in world.rig.transitions[seen..].iter().filter(|transition| transition.to.state == State::Open) {
                if let Subject::Address(_, Some(pod)) = transition.subject {
                    owners.insert(pod.0 / 2);
                }
            }
            if reached {
                owners.clear();
                prop_assert!(!world.node_has_tripped());
            }
            prop_assert!(was_tripped || !world.node_has_tripped() || owners.len() >= quorum);
        }
    }

    #[test]
    fn one_owners_pods_never_get_a_neighbour_refused(steps in steps()) {
        let mut world = World::of_pods(2);
        for step in steps.iter().filter(|step| !matches!(step, Step::Probe(_))) {
            world.take(&if let Step::Connect(pod) = step { Step::Connect(pod % 2) } else { step.clone() });
            prop_assert!(world.rig.connect(target(), Some(PodId(7))).is_some());
        }
    }

    #[test]
    fn deleted_pods_leave_nothing_behind(steps in steps()) {
        let mut world = World::of_pods(2);
        let (before, after) = steps.split_at(steps.len() / 2);
        before.iter().for_each(|step| world.take(step));
        (0..PODS).for_each(|pod| world.rig.with(|breaker, _| breaker.on_pod_removed(PodId(pod))));
        after.iter().for_each(|step| world.take(step));
        prop_assert_eq!((world.rig.gates.len(), world.rig.breaker.address_reports(target()).count()), (1, 1));
    }
}
