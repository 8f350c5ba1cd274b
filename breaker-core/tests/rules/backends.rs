//! A Service's backends: when a connect is moved, where a pod is steered, and when it is refused.

use std::{net::SocketAddr, sync::Arc};

use breaker_core::*;

use crate::{pods::add_pod, rig::*};

fn backend(number: u8) -> SocketAddr {
    SocketAddr::from(([10, 88, 0, number], 8080))
}

fn backends(numbers: &[u8]) -> Vec<SocketAddr> {
    numbers.iter().copied().map(backend).collect()
}

fn port(numbers: &[u8]) -> ServicePort {
    let policy = Policy { recheck: true, stall_timeout: Some(secs(20.0)), ..policy() };
    let (policy, unready) = (Arc::new(policy.for_unlisted()), Vec::new());
    ServicePort { policy, backends: backends(numbers), unready, may_steer: true }
}

fn set_service(rig: &mut Rig, port: ServicePort) {
    rig.send(Event::Services(vec![(X, Some(Arc::new(port)))]));
}

/// X is a Service with backends 1, 2 and 3, of which 2 is dark. Nothing else is discovered.
fn node() -> Rig {
    let mut rig = Rig::new(Layout { quorum: Some(2), ..layout(&[]) });
    (0..6).for_each(|id| add_pod(&mut rig, id));
    set_service(&mut rig, port(&[1, 2, 3]));
    answering(&mut rig, |at, _| at != backend(2));
    // The rig reads the counts only once there are some.
    rig.counts.turned_away.insert((Y, SHARED), 0);
    rig
}

fn answering(rig: &mut Rig, answers: impl Fn(SocketAddr, Scope) -> bool + 'static) {
    let ending =
        move |at, scope| if answers(at, scope) { Ending::Established } else { Ending::TimedOut };
    rig.network = Box::new(ending);
}

/// A connect to the Service loses two SYNs, and is traced. Returns it, and where it was to be moved.
fn lose_syns(rig: &mut Rig, id: u64, traced: Traced) -> (Handshake, Vec<SocketAddr>) {
    let handshake = rig.connect(X, pod(id)).unwrap();
    rig.pending(handshake);
    rig.wait(0.3);
    let mut trace = rig.traces.pop().expect("it is not traced");
    rig.send(Event::Traced(trace.clone(), traced));
    trace.move_to.sort();
    (handshake, trace.move_to)
}

fn waiting_at(number: u8) -> Traced {
    Traced::Waiting { backend: backend(number), moved: true }
}

/// The pod meets that backend, and is moved to one that answers.
fn meet(rig: &mut Rig, id: u64, number: u8) {
    let (handshake, _) = lose_syns(rig, id, waiting_at(number));
    rig.end(handshake, Ending::Established);
}

fn targets(rig: &Rig, id: u64) -> Vec<SocketAddr> {
    let listed = rig.targets.get(&(X, pod(id))).cloned().unwrap_or_default();
    assert_eq!(rig.rules.get(&(X, pod(id))).map_or(0, |rule| rule.targets), listed.len());
    listed
}

/// The pods call once a second. Those that are not steered get through by the ClusterIP.
fn keep_calling(rig: &mut Rig, ids: &[u64], seconds: u32) {
    for _ in 0..seconds {
        for &id in ids {
            match targets(rig, id).is_empty() {
                true => rig.handshakes(1, X, pod(id), Ending::Established),
                false => *rig.counts.turned_away.entry((X, pod(id))).or_default() += 1,
            }
        }
        rig.wait(1.0);
    }
}

/// Pod 0 is steered round backend 2.
fn steering() -> Rig {
    let mut rig = node();
    meet(&mut rig, 0, 2);
    rig
}

#[test]
fn a_service_has_no_rule_and_no_dial_while_all_is_well() {
    let mut rig = node();
    keep_calling(&mut rig, &[0], 5);
    assert!(rig.rules.is_empty() && rig.syns.is_empty() && rig.traces.is_empty());
}

#[test]
fn one_lost_packet_steers_nobody_and_causes_no_dial() {
    let mut rig = node();
    let handshake = rig.connect(X, pod(0)).unwrap();
    rig.pending(handshake);
    rig.end(handshake, Ending::Established);
    let (handshake, _) = lose_syns(&mut rig, 0, Traced::Accepted(backend(2)));
    rig.end(handshake, Ending::Established);
    keep_calling(&mut rig, &[0], 5);
    assert!(targets(&rig, 0).is_empty() && rig.syns.is_empty() && rig.traces.is_empty());
}

#[test]
fn a_dead_backend_is_avoided_until_it_answers_and_no_other_is_dialled() {
    let mut rig = steering();
    assert_eq!(lose_syns(&mut rig, 0, waiting_at(2)).1, backends(&[1, 3]));
    keep_calling(&mut rig, &[0], 100);
    assert_eq!((targets(&rig, 0), rig.model.tables().rescued()), (backends(&[1, 3]), 2));
    let dials_to = |wanted| rig.syns.iter().filter(|&&(_, at, _)| at == wanted).count();
    assert_eq!(dials_to(X) + dials_to(backend(2)), rig.syns.len());
    assert!(dials_to(X) <= 13 && dials_to(backend(2)) <= 102, "{:?}", rig.syns);
    answering(&mut rig, |_, _| true);
    keep_calling(&mut rig, &[0], 2);
    assert_eq!(targets(&rig, 0), []);
}

#[test]
fn a_backend_that_answers_with_an_error_is_still_avoided() {
    for ending in [Ending::IcmpError, Ending::Reset] {
        let mut rig = steering();
        rig.network = Box::new(move |at, _| if at == X { Ending::Established } else { ending });
        keep_calling(&mut rig, &[0], 15);
        assert_eq!(targets(&rig, 0), backends(&[1, 3]));
    }
}

#[test]
fn neighbours_that_call_the_service_are_steered_too_and_never_refused_for_that() {
    let mut rig = steering();
    keep_calling(&mut rig, &[0, 2], 30);
    assert_eq!((targets(&rig, 2), targets(&rig, 4)), (backends(&[1, 3]), vec![]));
    let has_tripped = |id| rig.rules[&(backend(2), pod(id))].open_until.is_some();
    assert_eq!([0, 2].map(has_tripped), [true, false]);
    assert!(rig.syns.iter().all(|&(.., scope)| scope != pod(4)));
}

#[test]
fn a_backend_that_only_one_pod_may_not_reach_is_given_back_to_the_others() {
    let mut rig = steering();
    answering(&mut rig, |at, scope| (at, scope) != (backend(2), pod(0)));
    keep_calling(&mut rig, &[0, 2], 4);
    assert_eq!((targets(&rig, 0), targets(&rig, 2)), (backends(&[1, 3]), vec![]));
}

#[test]
fn a_pod_that_reaches_nothing_is_no_witness() {
    let mut rig = node();
    answering(&mut rig, |_, scope| scope != pod(0));
    rig.handshakes(1, X, pod(2), Ending::Established);
    lose_syns(&mut rig, 0, waiting_at(2));
    rig.wait(2.0);
    assert_eq!((targets(&rig, 0), targets(&rig, 2)), (vec![], vec![]));
}

#[test]
fn a_pod_that_may_not_reach_the_cluster_ip_is_not_steered_round_that() {
    let mut rig = steering();
    answering(&mut rig, |at, _| at != backend(2) && at != X);
    lose_syns(&mut rig, 2, Traced::Unknown);
    for _ in 0..21 {
        *rig.counts.turned_away.entry((X, pod(0))).or_default() += 1;
        rig.wait(1.0);
        assert_eq!(targets(&rig, 2), []);
    }
    assert_eq!(targets(&rig, 0), []);
}

#[test]
fn where_no_backend_can_be_named_each_is_dialled_until_it_answers() {
    let mut rig = node();
    let (handshake, _) = lose_syns(&mut rig, 0, Traced::Unknown);
    rig.end(handshake, Ending::Established);
    keep_calling(&mut rig, &[0], 6);
    assert_eq!(targets(&rig, 0), backends(&[1, 3]));
    assert_eq!(rig.syns.iter().filter(|&&(_, at, _)| at == backend(1)).count(), 1);
}

#[test]
fn a_pod_is_refused_only_while_none_is_left_even_where_it_cannot_be_steered() {
    for may_steer in [true, false] {
        let mut rig = node();
        set_service(&mut rig, ServicePort { may_steer, ..port(&[1, 2]) });
        for _ in 0..20 {
            rig.handshakes(3, X, pod(0), Ending::TimedOut);
            rig.wait(1.0);
        }
        answering(&mut rig, |_, _| false);
        for _ in 0..12 {
            rig.connect(X, pod(0)).into_iter().for_each(|it| rig.end(it, Ending::TimedOut));
            rig.wait(1.0);
        }
        assert!(
            rig.connect(X, pod(0)).is_none() && !rig.refuses(X, pod(2)) && !rig.refuses(X, SHARED)
        );
        answering(&mut rig, |at, _| at == backend(1));
        rig.wait(2.1);
        assert_eq!(rig.rules[&(X, pod(0))].open_until, None);
    }
}

#[test]
fn what_an_idle_pod_has_found_lapses() {
    let mut rig = node();
    answering(&mut rig, |_, _| false);
    for _ in 0..12 {
        rig.connect(X, pod(0)).into_iter().for_each(|it| rig.end(it, Ending::TimedOut));
        rig.wait(1.0);
    }
    assert!(rig.rules[&(X, pod(0))].open_until.is_some());
    rig.wait(32.0);
    assert!(rig.rules.values().all(|rule| rule.open_until.is_none()));
    assert_eq!(unfit_backends(rig.model.tables(), rig.now).count(), 0);
}

#[test]
fn a_pod_that_is_only_observed_is_told_its_backend_and_nothing_is_moved_or_dialled() {
    let mut rig = node();
    rig.send(Event::PodAdded(Pod { id: PodId(0), workload: "a".into(), mode: PodMode::Observe }));
    assert_eq!(lose_syns(&mut rig, 0, waiting_at(2)).1, []);
    lose_syns(&mut rig, 0, Traced::Unknown);
    rig.wait(5.0);
    let failed = balance(rig.model.tables(), X, pod(0), rig.now).unwrap().failed;
    assert_eq!((failed[0].address, rig.syns.len()), (backend(2), 0));
}

#[test]
fn steering_follows_the_services_backends_and_spares_those_that_are_not_ready() {
    let mut rig = steering();
    set_service(&mut rig, ServicePort { unready: backends(&[5]), ..port(&[2, 3, 4, 5]) });
    assert_eq!(targets(&rig, 0), backends(&[3, 4]));
    set_service(&mut rig, port(&[3, 4]));
    assert_eq!(targets(&rig, 0), []);
    rig.send(Event::Services(vec![(X, None)]));
    assert!(!rig.rules.contains_key(&(X, SHARED)));
}

#[test]
fn a_steered_connect_that_loses_a_syn_is_moved_too_and_its_backend_dropped_at_once() {
    let mut rig = steering();
    let handshake = rig.connect(backend(1), pod(0)).unwrap();
    rig.pending(handshake);
    assert_eq!(targets(&rig, 0), backends(&[3]));
    answering(&mut rig, |at, _| at == backend(3));
    rig.wait(0.3);
    assert_eq!((rig.traces[0].service, &rig.traces[0].move_to), (X, &backends(&[3])));
}

#[test]
fn forcing_a_backend_open_ejects_it_and_forcing_the_service_ends_steering() {
    let mut rig = node();
    rig.send(Event::Command(Target::Address(backend(3)), Command::ForceOpen(Time::NEVER)));
    rig.wait(100.0);
    keep_calling(&mut rig, &[0], 60);
    assert_eq!(targets(&rig, 0), backends(&[1, 2]));
    rig.send(Event::Command(Target::Address(backend(3)), Command::Reset));
    assert_eq!(targets(&rig, 0), []);

    let mut rig = steering();
    rig.send(Event::Command(Target::Address(X), Command::ForceOpen(Time::NEVER)));
    assert!(targets(&rig, 0).is_empty() && rig.refuses(X, SHARED));
}

/// A connection of pod 0's, whose first request was sent at that time and has had no answer.
fn unanswered(id: u64, address: SocketAddr, asked: Time) -> SocketState {
    SocketState {
        connection: Connection { id, address, scope: pod(0) },
        is_connecting: false,
        has_unacknowledged: false,
        has_unread: false,
        sending: 200,
        bytes_received: 0,
        last_sent: Some(asked),
        last_received: None,
        last_heard: asked,
        round_trip: secs(0.001),
    }
}

/// Each second, kube-proxy gives a connection to each of the `silent` backends, which it never
/// answers. Returns the most backends that were avoided at a time.
fn leave_unanswered(rig: &mut Rig, silent: &[u8], others_answer: bool) -> usize {
    let mut most = 0;
    for _ in 0..10 {
        let asked = rig.now;
        keep_calling(rig, &[0], 1);
        rig.counts.last_answers.extend(others_answer.then_some((X, rig.now)));
        rig.scan(silent.iter().map(|&n| unanswered(asked.0 + u64::from(n), X, asked)).collect());
        for trace in std::mem::take(&mut rig.traces) {
            let number = (trace.connection.id - asked.0) as u8;
            rig.send(Event::Traced(trace, Traced::Accepted(backend(number))));
        }
        most = most.max(unfit_backends(rig.model.tables(), rig.now).count());
    }
    most
}

#[test]
fn a_frozen_backend_is_avoided_until_a_real_call_finds_it_answering() {
    let mut rig = node();
    answering(&mut rig, |_, _| true);
    leave_unanswered(&mut rig, &[2], true);
    keep_calling(&mut rig, &[0], 30);
    let share = |rig: &Rig| targets(rig, 0).iter().filter(|&&at| at == backend(2)).count();
    assert_eq!((share(&rig), targets(&rig, 0).len()), (1, 33));
    let asked = rig.now;
    rig.wait(1.0);
    rig.scan(vec![unanswered(1, backend(2), asked)]);
    assert_eq!(targets(&rig, 0), backends(&[1, 3]));
    assert!(rig.transitions.is_empty() && rig.syns.iter().all(|&(_, at, _)| at == X));
    rig.counts.last_answers.insert(backend(2), rig.now);
    rig.wait(1.0);
    assert_eq!(targets(&rig, 0), []);
}

#[test]
fn a_trial_that_no_scan_has_seen_ends_all_the_same() {
    let mut rig = node();
    answering(&mut rig, |_, _| true);
    leave_unanswered(&mut rig, &[2], true);
    keep_calling(&mut rig, &[0], 5);
    assert!(targets(&rig, 0).contains(&backend(2)));
    *rig.counts.turned_away.get_mut(&(X, pod(0))).unwrap() += 64;
    rig.wait(1.0);
    assert_eq!(targets(&rig, 0), backends(&[1, 3]));
}

#[test]
fn silence_ejects_nobody_if_most_backends_are_slow_none_answers_or_clients_stick_to_one() {
    for (silent, others_answer) in [(&[1, 2, 3][..], true), (&[1, 2], true), (&[2], false)] {
        assert_eq!(leave_unanswered(&mut node(), silent, others_answer), 0, "{silent:?}");
    }
    let mut sticky = node();
    set_service(&mut sticky, ServicePort { may_steer: false, ..port(&[1, 2, 3]) });
    assert_eq!(leave_unanswered(&mut sticky, &[2], true), 0);
}

#[test]
fn a_stalled_connection_ends_once_its_backend_is_gone_and_not_while_that_only_terminates() {
    let mut rig = node();
    for (id, number) in [(1, 1), (2, 2)] {
        let (since, lapses) = (rig.now, rig.now + secs(60.0));
        let stall = WriteStall { since, lapses, earlier: (9, 0), has_own_timeout: false };
        rig.send(Event::Stalled(Connection { id, address: X, scope: pod(0) }, stall));
        let trace = rig.traces.pop().unwrap();
        assert_eq!(trace.move_to, []);
        rig.send(Event::Traced(trace, Traced::Accepted(backend(number))));
    }
    set_service(&mut rig, port(&[3]));
    rig.wait(5.0);
    assert_eq!(rig.orders, []);
    rig.send(Event::Departed(vec![backend(2).ip()]));
    rig.wait(5.0);
    let cut = Connection { id: 2, address: X, scope: pod(0) };
    assert_eq!(rig.orders, [(cut, ConnectionOrder::Abort(Fault::BackendGone))]);
}

#[test]
fn past_the_limit_of_services_in_trouble_a_pod_is_left_to_kube_proxy() {
    let mut rig = node();
    for number in 0..=MAX_TROUBLED as u16 {
        let service = SocketAddr::new(X.ip(), 1_000 + number);
        rig.send(Event::Services(vec![(service, Some(Arc::new(port(&[1, 2]))))]));
        let handshake = rig.connect(service, pod(0)).unwrap();
        rig.pending(handshake);
    }
    rig.wait(0.4);
    assert_eq!(rig.traces.len(), MAX_TROUBLED);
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
