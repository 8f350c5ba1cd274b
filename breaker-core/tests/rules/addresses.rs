//! Address circuits, and the rules between them and their endpoints.

use std::net::Ipv4Addr;

use breaker_core::{State::*, *};

use crate::rig::*;

fn discovering() -> Rig {
    Rig::new(Layout { discover: true, ..layout(&[policy()]) })
}

#[test]
fn an_endpoint_is_as_healthy_as_its_healthiest_address() {
    let mut rig = Rig::listed(policy(), &[X, Y]);
    rig.handshakes(3, X, SHARED, Ending::Reset);
    assert_eq!(
        (rig.refuses(X, SHARED), rig.refuses(Y, SHARED), rig.state()),
        (true, false, Closed)
    );
    rig.handshakes(3, Y, SHARED, Ending::Reset);
    assert_eq!((rig.state(), rig.admit()), (Open, None));
    rig.send(Event::Reached(Y));
    assert_eq!((rig.refuses(X, SHARED), rig.state()), (true, Closed));
    assert_eq!(rig.last_cause(), &Cause::Address(Y, Cause::AgentReached.into()));
}

#[test]
fn an_address_is_refused_while_all_its_endpoints_are_open_and_not_during_their_trial() {
    let mut rig = Rig::new(layout(&[policy(), policy()]));
    [A, B].into_iter().for_each(|id| rig.resolve(id, &[X]));
    rig.requests(5, &status(500));
    assert_eq!((rig.state(), rig.refuses(X, SHARED)), (Open, false));
    rig.requests(1, &status(500));
    assert!(rig.refuses(X, SHARED));
    rig.wait(2.0);
    assert!(
        (0..2).all(|_| rig
            .connect(X, SHARED)
            .is_some_and(|handshake| handshake.stamp.trial.is_none()))
    );
}

#[test]
fn refuse_says_what_an_open_endpoint_does_to_its_address() {
    let public = at("192.88.99.1:443");
    for (refuse, shut) in [
        (Refuse::Auto, [true, false]),
        (Refuse::Open, [true; 2]),
        (Refuse::Unreachable, [false; 2]),
        (Refuse::Never, [false; 2]),
    ] {
        let mut rig = Rig::listed(Policy { refuse, ..policy() }, &[X, public]);
        rig.requests(3, &status(500));
        assert_eq!([X, public].map(|address| rig.refuses(address, SHARED)), shut, "{refuse:?}");
        rig.handshakes(if refuse == Refuse::Open { 0 } else { 3 }, public, SHARED, Ending::Reset);
        assert_eq!(rig.refuses(public, SHARED), refuse != Refuse::Never);
    }
}

#[test]
fn a_shared_address_takes_the_most_lenient_policy() {
    let mut rig = Rig::new(layout(&[
        policy(),
        Policy { failure_threshold: 9, reset_timeout: secs(60.0), ..policy() },
    ]));
    [A, B].into_iter().for_each(|id| rig.resolve(id, &[X]));
    rig.handshakes(9, X, SHARED, Ending::Reset);
    assert_eq!((rig.state(), rig.wait_left()), (Open, 2.0));
}

#[test]
fn an_abandoned_handshake_counts_only_after_half_a_second() {
    for (waited, state) in [(0.49, Closed), (0.5, Open)] {
        let mut rig = Rig::listed(Policy { failure_threshold: 1, ..policy() }, &[X]);
        let handshake = rig.connect(X, SHARED).unwrap();
        rig.wait(waited);
        rig.end(handshake, Ending::Abandoned);
        assert_eq!(rig.state(), state);
    }
}

#[test]
fn a_pending_handshake_fails_once_per_connect_timeout_and_not_again_when_it_ends() {
    let mut rig = Rig::listed(policy(), &[X]);
    for (waits, state) in [(4.5, Closed), (2.1, Open)] {
        let handshake = rig.connect(X, SHARED).unwrap();
        rig.wait(1.0);
        rig.pending(handshake);
        rig.wait(waits - 1.0);
        rig.end(handshake, Ending::Abandoned);
        assert_eq!(rig.state(), state);
    }
}

#[test]
fn a_pending_handshake_is_excused_by_a_later_success_or_by_lost_reports() {
    for lost in [false, true] {
        let mut rig = Rig::listed(policy(), &[X]);
        let handshake = rig.connect(X, SHARED).unwrap();
        rig.pending(handshake);
        if lost {
            rig.send(Event::HandshakesLost)
        } else {
            rig.handshakes(1, X, SHARED, Ending::Established)
        }
        rig.wait(3600.0);
        assert_eq!((rig.transitions.len(), rig.model.deadline()), (0, None));
    }
}

#[test]
fn a_void_trial_frees_the_kernels_slot() {
    let mut rig = Rig::listed(policy(), &[X]);
    rig.handshakes(3, X, SHARED, Ending::Reset);
    rig.wait(2.0);
    let trial = rig.connect(X, SHARED).unwrap();
    assert!(rig.connect(X, SHARED).is_none());
    rig.end(trial, Ending::Abandoned);
    rig.handshakes(1, X, SHARED, Ending::Established);
    assert_eq!(rig.state(), Closed);
}

#[test]
fn an_address_that_its_name_leaves_is_released() {
    let mut rig = discovering();
    rig.resolve(A, &[X]);
    rig.handshakes(3, X, SHARED, Ending::Reset);
    rig.resolve(A, &[Y]);
    assert_eq!((rig.rules.keys().collect::<Vec<_>>(), rig.state()), (vec![&(Y, SHARED)], Closed));
    assert_eq!(rig.last_cause(), &Cause::NameMoved);
}

#[test]
fn a_discovered_address_counts_only_timeouts_and_a_reset_passes_its_trial() {
    let mut rig = discovering();
    rig.handshakes(10, X, SHARED, Ending::Reset);
    assert!(rig.rules.is_empty());
    rig.handshakes(3, X, SHARED, Ending::TimedOut);
    assert!(rig.refuses(X, SHARED));
    rig.wait(2.0);
    rig.handshakes(10, X, SHARED, Ending::Reset);
    assert_eq!(rig.transitions.last().unwrap().to.state, Closed);
}

#[test]
fn discovered_addresses_are_forgotten_when_idle_and_the_closed_are_evicted_first() {
    let mut rig = discovering();
    rig.resolve(A, &[Y]);
    rig.handshakes(3, X, SHARED, Ending::TimedOut);
    for index in 0..2 * MAX_DISCOVERED as u32 {
        rig.handshakes(
            1,
            (Ipv4Addr::from(0x0a01_0000 + index), 80).into(),
            SHARED,
            Ending::TimedOut,
        );
    }
    assert_eq!((rig.rules.len(), rig.refuses(X, SHARED)), (MAX_DISCOVERED + 1, true));
    rig.wait(603.0);
    assert_eq!(rig.rules.keys().collect::<Vec<_>>(), [&(Y, SHARED)]);
}

#[test]
fn only_addresses_of_the_internet_are_public() {
    let public = |ip: &str| is_public(ip.parse().unwrap());
    assert!(["192.88.99.1", "100.128.0.1", "2600::1"].into_iter().all(public));
    assert!(
        ![
            "10.1.1.1",
            "100.64.0.1",
            "127.0.0.1",
            "198.19.0.1",
            "192.0.2.1",
            "fd00::1",
            "::1",
            "2001:db8::1"
        ]
        .into_iter()
        .any(public)
    );
}

#[test]
fn an_address_with_no_route_does_not_vouch_for_its_endpoint() {
    let mut rig = Rig::listed(policy(), &[X, Y]);
    rig.handshakes(3, X, SHARED, Ending::TimedOut);
    rig.send(Event::Routed(Y, Route::Missing));
    assert_eq!(rig.state(), Open);
    rig.send(Event::Routed(Y, Route::Remote));
    assert_eq!(rig.state(), Closed);
}

#[test]
fn an_endpoint_that_is_forced_closed_stays_so_when_its_name_moves_to_a_tripped_address() {
    let mut rig = discovering();
    rig.resolve(A, &[X]);
    rig.handshakes(3, Y, SHARED, Ending::TimedOut);
    rig.send(Event::Command(Target::Endpoint(A), Command::ForceClosed(rig.now + secs(60.0))));
    rig.resolve(A, &[Y]);
    assert!(rig.deciding(Y, SHARED).is_none());
    rig.wait(61.0);
    assert_eq!(rig.state(), Closed);
}

#[test]
fn discovery_keeps_off_loopback_ceph_and_the_clouds_own_services_but_a_listed_address_is_guarded() {
    let own = [
        "127.0.0.1:80",
        "127.9.9.9:80",
        "[::1]:80",
        "10.0.0.1:3300",
        "10.0.0.1:6789",
        "10.0.0.1:6800",
        "10.0.0.1:7568",
    ];
    let clouds = [
        "169.254.169.254:80",
        "168.63.129.16:80",
        "[fd00:ec2::254]:80",
        "[fd20:ce::254]:80",
        "[fd00:c1::a9fe:a9fe]:80",
    ];
    for address in own.into_iter().chain(clouds) {
        let mut rig = discovering();
        rig.handshakes(9, at(address), SHARED, Ending::TimedOut);
        assert!(
            rig.rules.is_empty() && rig.model.tables().outages().iter().next().is_none(),
            "{address}"
        );
        rig.resolve(A, &[at(address)]);
        rig.handshakes(3, at(address), SHARED, Ending::TimedOut);
        assert_eq!(rig.refuses(at(address), SHARED), own.contains(&address), "{address}");
    }
}

#[test]
fn an_exemption_by_name_outlasts_the_table_of_names_and_a_reload() {
    let names = vec![NamePattern { name: "*.corp.example".into(), port: None }];
    let never_refuse = NeverRefuse { names, ..NeverRefuse::default() };
    let layout = Layout { discover: true, never_refuse, ..layout(&[]) };
    let mut rig = Rig::new(layout.clone());
    let crowd = (0..40).map(|last| Ipv4Addr::new(10, 9, 0, last).into());
    rig.send(Event::Named("db.corp.example".into(), crowd.chain([X.ip()]).collect()));
    for index in 0..5_000_u32 {
        rig.send(Event::Named(
            format!("{index}.example.com"),
            vec![X.ip(), index.to_be_bytes().into()],
        ));
    }
    rig.configure(layout);
    rig.handshakes(9, X, SHARED, Ending::TimedOut);
    assert!(rig.rules.is_empty());
}

#[test]
fn only_an_address_of_this_host_lets_a_new_listener_through() {
    for (route, admits) in [(Route::Remote, false), (Route::Local, true)] {
        let mut rig = discovering();
        rig.handshakes(3, X, SHARED, Ending::TimedOut);
        rig.send(Event::Routed(X, route));
        assert_eq!(rig.rules[&(X, SHARED)].new_listeners_after != Some(Time::NEVER), admits);
    }
}

#[test]
fn an_outage_has_one_beginning_whichever_circuit_explains_it() {
    let mut rig = Rig::listed(policy(), &[X]);
    rig.handshakes(3, X, SHARED, Ending::TimedOut);
    let began = rig.report(A).since;
    rig.wait(50.0);
    (0..3).for_each(|_| rig.probe(&ProbeResult::Failed(Fault::Slow)));
    rig.send(Event::Command(Target::Endpoint(A), Command::ForceOpen(Time::NEVER)));
    assert_eq!(rig.report(A).since, began);
    rig.send(Event::Command(Target::Endpoint(A), Command::Reset));
    rig.wait(5.0);
    let calm = rig.now;
    rig.handshakes(3, X, SHARED, Ending::TimedOut);
    assert!(rig.report(A).since > calm);
}

#[test]
fn the_proxy_passes_over_an_address_that_fails_requests_unless_it_is_paused() {
    let mut rig = Rig::listed(policy(), &[X, Y]);
    let ejected = |rig: &Rig| {
        rig.endpoints[&A].addresses[0]
            .ejected_until
            .map(|at| at.since(rig.now).as_secs_f64().round())
    };
    (0..3).for_each(|_| rig.send(Event::Served { address: X, failed: true }));
    assert_eq!((ejected(&rig), rig.refuses(X, SHARED)), (Some(2.0), false));
    rig.wait(2.0);
    rig.send(Event::Served { address: X, failed: true });
    assert_eq!(ejected(&rig), Some(4.0));
    rig.send(Event::Paused(true));
    assert_eq!(ejected(&rig), None);
    rig.send(Event::Paused(false));
    rig.send(Event::Served { address: X, failed: false });
    assert_eq!(ejected(&rig), None);
}
