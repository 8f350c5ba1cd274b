//! What handshakes prove, and what they do not.

use breaker_core::{State::*, *};

use crate::rig::*;

/// What `exec` uses with no config: 5 failures of 2 s each, and rechecks.
pub fn as_under_exec() -> Rig {
    let defaults = Policy { enabled: true, recheck: true, ..Policy::default() };
    Rig::new(Layout { discover: true, defaults, ..Layout::default() })
}

fn crowd(rig: &mut Rig, size: usize) -> Vec<Handshake> {
    let crowd: Vec<_> = (0..size).map(|_| rig.connect(X, SHARED).unwrap()).collect();
    rig.wait(1.0);
    crowd.iter().for_each(|&handshake| rig.pending(handshake));
    crowd
}

#[test]
fn a_crowd_trips_the_circuit_no_sooner_than_a_lone_client() {
    for size in [1, 20, 1_000] {
        let mut rig = as_under_exec();
        crowd(&mut rig, size);
        rig.wait(8.9);
        assert!(!rig.refuses(X, SHARED), "{size}");
        rig.wait(0.2);
        assert!(rig.refuses(X, SHARED), "{size}");
        assert_eq!(rig.rules[&(X, SHARED)].cut_after, secs(10.0));
    }
}

#[test]
fn clients_that_give_up_count_one_each() {
    let mut rig = as_under_exec();
    crowd(&mut rig, 5).into_iter().for_each(|it| rig.end(it, Ending::Abandoned));
    assert!(rig.refuses(X, SHARED));
}

#[test]
fn a_success_answers_the_failures_that_began_before_it() {
    let mut rig = as_under_exec();
    let lost = crowd(&mut rig, 50);
    rig.handshakes(1, X, SHARED, Ending::Established);
    lost.into_iter().for_each(|it| rig.end(it, Ending::Abandoned));
    rig.wait(60.0);
    assert_eq!(rig.transitions, []);
}

#[test]
fn a_late_handshake_closes_what_timeouts_opened_and_not_what_resets_did() {
    for (ending, after) in [(Ending::TimedOut, Closed), (Ending::Reset, Open)] {
        let mut rig = Rig::listed(policy(), &[X]);
        let late = rig.connect(X, SHARED).unwrap();
        rig.handshakes(3, X, SHARED, ending);
        rig.end(late, Ending::Established);
        assert_eq!(rig.state(), after);
    }
}

#[test]
fn on_a_slow_link_the_trial_closes_the_circuit_though_it_was_counted_as_failed() {
    let mut rig = Rig::listed(policy(), &[X]);
    rig.handshakes(3, X, SHARED, Ending::TimedOut);
    rig.wait(2.0);
    let trial = rig.connect(X, SHARED).unwrap();
    rig.wait(2.2);
    assert_eq!(rig.state(), Open);
    rig.end(trial, Ending::Established);
    assert_eq!(rig.state(), Closed);
}

#[test]
fn a_namespace_trips_an_address_for_itself_alone_until_it_is_forgotten() {
    let (mut rig, inside) =
        (Rig::listed(Policy { recheck: true, ..policy() }, &[X]), Scope::Namespace(7));
    rig.handshakes(3, X, inside, Ending::TimedOut);
    rig.handshakes(1, X, SHARED, Ending::Established);
    assert_eq!((rig.refuses(X, inside), rig.state()), (true, Closed));
    rig.wait(603.0);
    assert_eq!(rig.rules.keys().collect::<Vec<_>>(), [&(X, SHARED)]);
}

#[test]
fn a_burst_that_comes_long_after_the_last_failure_is_let_by_whole() {
    let mut rig = as_under_exec();
    rig.handshakes(5, X, SHARED, Ending::TimedOut);
    rig.wait(31.0);
    assert!(rig.connect(X, SHARED).is_some() && rig.connect(X, SHARED).is_none());
    rig.wait(70.0);
    assert!((0..20).all(|_| rig.connect(X, SHARED).is_some()));
}
