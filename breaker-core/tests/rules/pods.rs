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

/// Whether the node has found the address dead.
fn has_verdict(rig: &Rig) -> bool {
    rig.rules[&(X, SHARED)].open_until.is_some()
}

#[test]
fn a_quorum_of_owners_refuses_no_pod_but_one_failure_of_its_own_then_does() {
    let mut rig = node(2);
    trip(&mut rig, 0);
    trip(&mut rig, 1);
    assert_eq!(([0, 1].map(|pod| refused(&mut rig, pod)), has_verdict(&rig)), ([true; 2], false));
    trip(&mut rig, 2);
    assert_eq!(
        rig.report(A).cause,
        Cause::Address(X, Cause::Quorum { workloads: 2, last: Fault::CONNECT_TIMEOUT }.into())
    );
    rig.handshakes(1, X, pod(7), Ending::TimedOut);
    assert_eq!([6, 7].map(|pod| refused(&mut rig, pod)), [false, true]);
}

#[test]
fn a_trip_no_longer_counts_once_any_pod_has_reached_the_address() {
    let mut rig = node(2);
    trip(&mut rig, 0);
    rig.handshakes(1, X, pod(7), Ending::Established);
    trip(&mut rig, 2);
    assert!(!has_verdict(&rig));
}

#[test]
fn one_pods_recovery_closes_the_node_and_earns_the_others_a_trial_at_once() {
    let mut rig = node_with(Policy { reset_timeout: secs(60.0), ..policy() }, 2);
    let under_way = rig.connect(X, pod(7)).unwrap();
    [0, 2].into_iter().for_each(|pod| trip(&mut rig, pod));
    assert!(refused(&mut rig, 0));
    rig.end(under_way, Ending::Established);
    assert_eq!(
        (rig.state(), [0, 2].map(|pod| refused(&mut rig, pod))),
        (State::Closed, [false; 2])
    );
}

#[test]
fn a_neighbour_that_gets_through_all_along_earns_a_pod_that_is_cut_off_nothing() {
    let mut rig = node(2);
    trip(&mut rig, 0);
    rig.handshakes(5, X, pod(7), Ending::Established);
    rig.send(Event::Reached(X));
    assert!(refused(&mut rig, 0));
}

#[test]
fn failed_probes_shut_the_node_until_a_pod_gets_through_but_not_bad_requests_or_the_agents_own_path()
 {
    let mut rig = node(2);
    rig.requests(3, &status(500));
    assert!(!refused(&mut rig, 7));

    let mut rig = node(2);
    (0..3).for_each(|_| rig.probe(&ProbeResult::Unreachable(Fault::CONNECT_TIMEOUT)));
    assert!(!refused(&mut rig, 7));

    let mut rig = node(2);
    let under_way = rig.connect(X, pod(0)).unwrap();
    (0..3).for_each(|_| {
        rig.probe(&ProbeResult::Failed(Fault::Status { code: 503, retry_after: None }))
    });
    assert!(refused(&mut rig, 7));
    rig.end(under_way, Ending::Established);
    assert!(!refused(&mut rig, 7));
}

#[test]
fn the_agents_own_success_closes_the_node_and_spends_the_old_trips() {
    let mut rig = node(2);
    [0, 2].into_iter().for_each(|pod| trip(&mut rig, pod));
    rig.send(Event::Reached(X));
    trip(&mut rig, 4);
    assert!(!has_verdict(&rig));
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
fn with_recheck_the_node_has_a_verdict_only_if_the_agent_cannot_connect_either() {
    for (agents, verdict) in
        [(Ending::Established, false), (Ending::Void, false), (Ending::TimedOut, true)]
    {
        let mut rig = node_with(Policy { recheck: true, reset_timeout: secs(30.0), ..policy() }, 2);
        rig.network =
            Box::new(move |_, scope| if scope == SHARED { agents } else { Ending::TimedOut });
        trip(&mut rig, 0);
        rig.wait(4.0);
        assert!(rig.syns.iter().all(|&(.., scope)| scope == pod(0)));
        trip(&mut rig, 2);
        rig.wait(4.0);
        assert_eq!((refused(&mut rig, 0), has_verdict(&rig)), (true, verdict), "{agents:?}");
    }
}
