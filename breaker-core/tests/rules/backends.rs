//! A Service's backends: when a pod is steered, where to, and when it is refused.

use std::{net::SocketAddr, sync::Arc};

use breaker_core::*;

use crate::{pods::add_pod, rig::*};

fn backend(number: u8) -> SocketAddr {
    SocketAddr::from(([10, 88, 0, number], 8080))
}

fn backends(numbers: &[u8]) -> Vec<SocketAddr> {
    numbers.iter().copied().map(backend).collect()
}

fn set_service(rig: &mut Rig, policy: Policy, backends: Vec<SocketAddr>) {
    let port = ServicePort { policy: Arc::new(policy.for_unlisted()), backends };
    rig.send(Event::Services(vec![(X, Some(Arc::new(port)))]));
}

/// X is a Service with backends 1, 2 and 3. Nothing else is discovered.
fn node() -> Rig {
    let mut rig = Rig::new(Layout { quorum: Some(2), ..layout(&[]) });
    (0..6).for_each(|id| add_pod(&mut rig, id));
    set_service(&mut rig, policy(), backends(&[1, 2, 3]));
    rig
}

fn lose_syn(rig: &mut Rig, id: u64, address: SocketAddr) {
    let handshake = rig.connect(address, pod(id)).unwrap();
    rig.pending(handshake);
}

/// Ends the rounds that run, and waits for the next.
fn round(rig: &mut Rig, answers: impl Fn(u64, SocketAddr) -> bool) {
    assert!(!rig.dials.is_empty(), "no round runs");
    for (service, pod, addresses) in std::mem::take(&mut rig.dials) {
        let ending = |at| if answers(pod.0, at) { Ending::Established } else { Ending::TimedOut };
        let endings = addresses.iter().map(|&at| (at, ending(at))).collect();
        let check = Check::Round { service, pod, addresses };
        rig.send(Event::Checked { check, from: Scope::Pod(pod), endings, took: secs(0.8) });
    }
    for _ in 0..8 {
        rig.wait(1.0);
        if !rig.dials.is_empty() {
            break;
        }
    }
}

fn targets(rig: &Rig, id: u64) -> Vec<SocketAddr> {
    let listed = rig.targets.get(&(X, pod(id))).cloned().unwrap_or_default();
    assert_eq!(rig.rules.get(&(X, pod(id))).map_or(0, |rule| rule.targets), listed.len());
    listed
}

/// Pod 0 is steered round backend 2.
fn steering() -> Rig {
    let mut rig = node();
    lose_syn(&mut rig, 0, X);
    round(&mut rig, |_, at| at != backend(2));
    rig
}

#[test]
fn a_service_has_no_rule_and_no_dial_while_all_is_well() {
    let mut rig = node();
    rig.handshakes(5, X, pod(0), Ending::Established);
    assert!(rig.rules.is_empty() && rig.dials.is_empty());
}

#[test]
fn one_lost_packet_steers_nobody_and_the_dials_end() {
    let mut rig = node();
    lose_syn(&mut rig, 0, X);
    for _ in 0..3 {
        round(&mut rig, |_, _| true);
        assert_eq!(targets(&rig, 0), []);
    }
    assert!(rig.dials.is_empty());
}

#[test]
fn a_dead_backend_is_avoided_until_it_answers_and_then_kube_proxy_takes_over() {
    let mut rig = steering();
    assert_eq!((targets(&rig, 0), targets(&rig, 1)), (backends(&[1, 3]), vec![]));
    round(&mut rig, |_, _| true);
    assert_eq!(targets(&rig, 0), backends(&[1, 2, 3]));
    (0..2).for_each(|_| round(&mut rig, |_, _| true));
    assert!(targets(&rig, 0).is_empty() && rig.dials.is_empty());
}

#[test]
fn a_backend_has_one_record_which_the_rounds_and_the_pods_own_connects_share() {
    let mut rig = steering();
    (0..2).for_each(|_| round(&mut rig, |_, at| at != backend(2)));
    assert!(rig.refuses(backend(2), pod(0)) && !rig.refuses(backend(2), pod(1)));
    assert!(!rig.rules.contains_key(&(backend(1), SHARED)));
    (0..3).for_each(|_| round(&mut rig, |_, _| true));
    assert!(rig.dials.is_empty() && !rig.rules.contains_key(&(backend(2), SHARED)));
}

#[test]
fn a_pod_that_is_only_observed_has_no_backend_dialled() {
    let mut rig = node();
    rig.send(Event::PodAdded(Pod { id: PodId(0), workload: "a".into(), mode: PodMode::Observe }));
    lose_syn(&mut rig, 0, X);
    assert!(rig.dials.is_empty());
}

#[test]
fn each_pod_goes_only_where_its_own_dials_got_through() {
    let mut rig = node();
    (0..2).for_each(|id| lose_syn(&mut rig, id, X));
    round(&mut rig, |id, at| at != backend(2) && (id, at) != (1, backend(3)));
    assert_eq!((targets(&rig, 0), targets(&rig, 1)), (backends(&[1, 3]), backends(&[1])));
}

#[test]
fn a_pod_that_may_not_reach_the_cluster_ip_is_not_steered_round_that() {
    let mut rig = node();
    lose_syn(&mut rig, 0, X);
    round(&mut rig, |_, at| at != backend(2) && at != X);
    assert_eq!(targets(&rig, 0), []);

    let mut rig = steering();
    (0..20).for_each(|_| round(&mut rig, |_, at| at != backend(2) && at != X));
    assert_eq!(targets(&rig, 0), []);
}

#[test]
fn a_pod_is_refused_only_while_none_is_left_and_its_neighbours_never_for_its_sake() {
    let mut rig = node();
    for id in [0, 2] {
        rig.handshakes(9, X, pod(id), Ending::TimedOut);
    }
    assert!(!rig.refuses(X, pod(0)), "no dial has ended yet");
    round(&mut rig, |_, at| at == X);
    rig.handshakes(9, X, pod(0), Ending::TimedOut);
    assert!(!rig.refuses(X, pod(0)), "kube-proxy finds a way that direct dials do not");

    round(&mut rig, |_, _| false);
    for id in [0, 2] {
        rig.handshakes(3, X, pod(id), Ending::TimedOut);
    }
    assert!(rig.refuses(X, pod(0)) && rig.refuses(X, pod(2)) && !rig.refuses(X, SHARED));
    round(&mut rig, |_, at| at == backend(3) || at == X);
    assert_eq!((rig.refuses(X, pod(0)), targets(&rig, 0)), (false, backends(&[3])));
}

#[test]
fn a_backend_that_leaves_is_dropped_at_once_and_a_new_one_has_to_answer_first() {
    let mut rig = steering();
    set_service(&mut rig, policy(), backends(&[2, 3, 4]));
    assert_eq!(targets(&rig, 0), backends(&[3]));
    (0..2).for_each(|_| round(&mut rig, |_, at| at != backend(2)));
    assert_eq!(targets(&rig, 0), backends(&[3, 4]));
    rig.send(Event::Services(vec![(X, None)]));
    assert!(targets(&rig, 0).is_empty() && rig.rules.is_empty());
}

#[test]
fn a_target_that_loses_a_syn_is_dropped_before_the_next_round() {
    let mut rig = steering();
    lose_syn(&mut rig, 0, backend(1));
    assert_eq!(targets(&rig, 0), backends(&[3]));
}

#[test]
fn an_open_backend_needs_the_services_success_threshold() {
    let mut rig = steering();
    set_service(&mut rig, Policy { success_threshold: 2, ..policy() }, backends(&[1, 2, 3]));
    (0..2).for_each(|_| round(&mut rig, |_, at| at != backend(2)));
    let failed = balance(rig.model.tables(), X, pod(0), rig.now).unwrap().failed;
    assert_eq!((failed[0].address, failed[0].report.state), (backend(2), State::Open));
    round(&mut rig, |_, _| true);
    assert_eq!(targets(&rig, 0), backends(&[1, 3]));
    round(&mut rig, |_, _| true);
    assert_eq!(targets(&rig, 0), backends(&[1, 2, 3]));
}

#[test]
fn steering_ends_when_rounds_stop_when_the_pod_goes_idle_or_away_and_when_overruled() {
    let mut rig = steering();
    rig.wait(15.0);
    assert_eq!(targets(&rig, 0), []);

    let mut rig = steering();
    (0..600).for_each(|_| {
        if !rig.dials.is_empty() {
            round(&mut rig, |_, at| at != backend(2));
        }
    });
    assert!(targets(&rig, 0).is_empty() && rig.dials.is_empty());

    let mut rig = steering();
    rig.send(Event::PodRemoved(PodId(0)));
    assert_eq!(targets(&rig, 0), []);

    let mut rig = steering();
    rig.send(Event::Command(Target::Address(X), Command::ForceOpen(Time::NEVER)));
    assert!(targets(&rig, 0).is_empty() && rig.refuses(X, SHARED));
}

#[test]
fn past_the_limit_of_dials_a_pod_is_left_to_kube_proxy() {
    let mut rig = node();
    let many = (1..=MAX_DIALLED as u16 / 2).map(|port| SocketAddr::new(backend(1).ip(), port));
    set_service(&mut rig, policy(), many.collect());
    (0..3).for_each(|id| rig.handshakes(9, X, pod(id), Ending::TimedOut));
    assert_eq!((rig.dials.len(), rig.refuses(X, pod(2))), (2, false));
}

#[test]
fn a_pods_mode_beats_the_policy_and_a_pause_beats_both() {
    let mut rig = node();
    for (id, mode) in [(0, PodMode::Observe), (1, PodMode::Enforce)] {
        rig.send(Event::PodAdded(Pod { id: PodId(id), workload: "a".into(), mode }));
    }
    let enforced = |rig: &Rig, on| {
        [0, 1, 2].map(|id| Enforcement::of_switches(rig.model.tables(), pod(id), on).is_enforced())
    };
    assert_eq!(
        (enforced(&rig, true), enforced(&rig, false)),
        ([false, true, true], [false, true, false])
    );
    rig.send(Event::Paused(true));
    assert_eq!(enforced(&rig, true), [false; 3]);
}
