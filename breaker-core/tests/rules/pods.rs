//! How pods learn from each other.

use breaker_core::*;

use crate::rig::*;

/// Pods 0 and 1 are of one workload, 2 and 3 of the next, and so on.
pub const PODS: u64 = 8;

pub fn add_pod(rig: &mut Rig, id: u64) {
    let workload = (id / 2).to_string().into();
    rig.send(Event::PodAdded(Pod { id: PodId(id), workload, mode: PodMode::Inherit }));
}

fn node_with(policy: Policy, quorum: usize) -> Rig {
    let mut rig = Rig::new(Layout { quorum: Some(quorum), ..layout(&[policy]) });
    rig.resolve(A, &[X]);
    (0..PODS).for_each(|id| add_pod(&mut rig, id));
    rig
}

fn node(quorum: usize) -> Rig {
    node_with(policy(), quorum)
}

fn trip(rig: &mut Rig, id: u64) {
    rig.handshakes(3, X, pod(id), Ending::TimedOut);
}

fn refused(rig: &mut Rig, id: u64) -> bool {
    rig.connect(X, pod(id)).is_none()
}

#[test]
fn it_takes_pods_of_different_owners_to_shut_the_node() {
    let mut rig = node(2);
    trip(&mut rig, 0);
    trip(&mut rig, 1);
    assert_eq!([0, 1, 7].map(|pod| refused(&mut rig, pod)), [true, true, false]);
    trip(&mut rig, 2);
    assert!(refused(&mut rig, 7));
    assert_eq!(
        rig.report(A).cause,
        Cause::Address(X, Cause::Quorum { workloads: 2, last: Fault::CONNECT_TIMEOUT }.into())
    );
}

#[test]
fn a_trip_no_longer_counts_once_any_pod_has_reached_the_address() {
    let mut rig = node(2);
    trip(&mut rig, 0);
    rig.handshakes(1, X, pod(7), Ending::Established);
    trip(&mut rig, 2);
    assert!(!refused(&mut rig, 6));
}

#[test]
fn a_pods_failed_trial_is_not_the_nodes_and_its_success_closes_the_node() {
    let mut rig = node(2);
    [0, 2].into_iter().for_each(|pod| trip(&mut rig, pod));
    rig.wait(2.0);
    rig.handshakes(1, X, pod(0), Ending::TimedOut);
    assert_eq!(rig.state(), State::HalfOpen);
    rig.handshakes(1, X, pod(7), Ending::TimedOut);
    assert_eq!(rig.state(), State::Open, "a fresh pod took the node's trial");

    rig.handshakes(1, X, pod(2), Ending::Established);
    assert_eq!((rig.state(), refused(&mut rig, 0)), (State::Closed, true));
}

#[test]
fn probes_shut_the_node_until_a_pod_gets_through_and_bad_requests_never_do() {
    let mut rig = node(2);
    rig.requests(3, &status(500));
    assert!(!refused(&mut rig, 7));

    let mut rig = node(2);
    let under_way = rig.connect(X, pod(0)).unwrap();
    (0..3).for_each(|_| rig.probe(&Probe::Unreachable(Fault::Timeout("connect timeout".into()))));
    assert!(refused(&mut rig, 7));
    rig.end(under_way, Ending::Established);
    assert!(!refused(&mut rig, 7));
}

#[test]
fn the_agents_own_success_closes_the_node_and_no_pod() {
    let mut rig = node(2);
    [0, 2].into_iter().for_each(|pod| trip(&mut rig, pod));
    rig.send(Event::Reached(X));
    assert_eq!([0, 7].map(|pod| refused(&mut rig, pod)), [true, false]);
    trip(&mut rig, 4);
    assert!(!refused(&mut rig, 7), "the old trips are spent");
}

#[test]
fn a_deleted_pods_state_is_freed() {
    let mut rig = node(2);
    trip(&mut rig, 0);
    rig.send(Event::PodRemoved(PodId(0)));
    trip(&mut rig, 0);
    assert_eq!(rig.rules.keys().collect::<Vec<_>>(), [&(X, SHARED)]);
}

#[test]
fn with_recheck_the_node_refuses_only_what_the_agent_cannot_reach_either() {
    for (ending, shut) in
        [(Ending::Established, false), (Ending::Void, false), (Ending::TimedOut, true)]
    {
        let mut rig = node_with(Policy { recheck: true, ..policy() }, 2);
        trip(&mut rig, 0);
        assert!(rig.rechecks.is_empty());
        trip(&mut rig, 2);
        assert!(!refused(&mut rig, 7) && rig.recheck(X, ending));
        assert_eq!([0, 7].map(|id| refused(&mut rig, id)), [true, shut], "{ending:?}");
    }
}
