//! How pods learn from each other.

use std::net::SocketAddr;

use breaker_core::*;

use crate::rig::*;

/// Pods 0 and 1 have one owner, 2 and 3 the next, and so on.
pub const PODS: u64 = 8;

pub fn target() -> SocketAddr {
    at("10.0.0.1:443")
}

pub fn node(quorum: usize) -> Rig {
    let mut rig = Rig::new(Layout { quorum: Some(quorum), ..layout(&[policy()]) });
    rig.resolve(A, &[target()]);
    for id in 0..PODS {
        rig.breaker.on_pod_added(Pod { id: PodId(id), owner: (id / 2).to_string().into() });
    }
    rig
}

fn trip(rig: &mut Rig, pod: u64) {
    rig.handshakes(3, target(), Some(PodId(pod)), Ending::TimedOut);
}

fn refused(rig: &mut Rig, pod: u64) -> bool {
    rig.connect(target(), Some(PodId(pod))).is_none()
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
        &*rig.report(A).reason,
        "address 10.0.0.1:443: pods of 2 workloads found it dead, last: connect timeout"
    );
}

#[test]
fn a_trip_is_no_vote_once_any_pod_has_reached_the_address() {
    let mut rig = node(2);
    trip(&mut rig, 0);
    rig.handshakes(1, target(), Some(PodId(7)), Ending::Established);
    trip(&mut rig, 2);
    assert!(!refused(&mut rig, 6));
}

#[test]
fn a_pods_failed_trial_is_not_the_nodes_and_its_success_closes_the_node() {
    let mut rig = node(2);
    [0, 2].into_iter().for_each(|pod| trip(&mut rig, pod));
    rig.wait(2.0);
    rig.handshakes(1, target(), Some(PodId(0)), Ending::TimedOut);
    assert_eq!(rig.state(), State::HalfOpen);
    rig.handshakes(1, target(), Some(PodId(7)), Ending::TimedOut);
    assert_eq!(rig.state(), State::Open, "a fresh pod took the node's trial");

    rig.handshakes(1, target(), Some(PodId(2)), Ending::Established);
    assert_eq!((rig.state(), refused(&mut rig, 0)), (State::Closed, true));
}

#[test]
fn probes_shut_the_node_until_a_pod_gets_through_and_bad_requests_never_do() {
    let mut rig = node(2);
    rig.requests(3, &status(500));
    assert!(!refused(&mut rig, 7));

    let mut rig = node(2);
    let under_way = rig.connect(target(), Some(PodId(0))).unwrap();
    (0..3)
        .for_each(|_| _ = rig.probe(&Probe::Unreachable(Fault::Timeout("connect timeout".into()))));
    assert!(refused(&mut rig, 7));
    rig.end(under_way, Ending::Established);
    assert!(!refused(&mut rig, 7));
}

#[test]
fn the_agents_own_success_closes_the_node_and_no_pod() {
    let mut rig = node(2);
    [0, 2].into_iter().for_each(|pod| trip(&mut rig, pod));
    rig.with(|breaker, now| breaker.on_reached(target(), now));
    assert_eq!([0, 7].map(|pod| refused(&mut rig, pod)), [true, false]);
    trip(&mut rig, 4);
    assert!(!refused(&mut rig, 7), "the old votes are spent");
}

#[test]
fn a_deleted_pods_state_is_freed() {
    let mut rig = node(2);
    trip(&mut rig, 0);
    rig.with(|breaker, _| breaker.on_pod_removed(PodId(0)));
    trip(&mut rig, 0);
    assert_eq!(rig.gates.keys().collect::<Vec<_>>(), [&(target(), None)]);
}
