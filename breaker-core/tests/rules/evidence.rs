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
fn the_agent_dials_shortly_before_a_cut_and_for_as_long_as_the_circuit_is_open() {
    let mut rig = as_under_exec();
    crowd(&mut rig, 1);
    rig.wait(7.4);
    assert!(rig.rechecks.is_empty());
    rig.wait(0.2);
    assert!(rig.recheck(X, Ending::TimedOut));
    rig.wait(60.0);
    assert!(rig.recheck(X, Ending::Established));
    assert_eq!((rig.last_cause(), rig.rechecks.len()), (&Cause::AgentReached, 0));
}

/// The second at which a client is first admitted, while each of the agent's dials ends in `ending`.
fn first_trial(scope: Scope, ending: Ending) -> Option<u32> {
    let mut rig = Rig::listed(Policy { recheck: true, ..policy() }, &[X]);
    rig.handshakes(3, X, SHARED, Ending::TimedOut);
    if scope != SHARED {
        rig.handshakes(3, X, scope, Ending::TimedOut);
    }
    (1..200).find(|_| {
        assert!(rig.recheck(X, ending));
        rig.wait(1.0);
        rig.connect(X, scope).is_some()
    })
}

#[test]
fn dials_that_time_out_stand_in_for_trials_but_not_for_ever_or_on_another_path() {
    assert_eq!(first_trial(SHARED, Ending::TimedOut), Some(90));
    assert_eq!(first_trial(SHARED, Ending::Reset), Some(2));
    assert_eq!(first_trial(Scope::Namespace(7), Ending::TimedOut), Some(2));
}

#[test]
fn a_listed_address_is_rechecked_only_if_asked_and_a_reset_closes_it_only_if_resets_do_not_count() {
    let mut rig = Rig::listed(policy(), &[X]);
    rig.handshakes(3, X, SHARED, Ending::TimedOut);
    assert!(rig.rechecks.is_empty());
    rig.configure(layout(&[Policy { recheck: true, ..policy() }]));
    assert!(rig.recheck(X, Ending::Reset) && rig.refuses(X, SHARED));

    let mut rig = as_under_exec();
    rig.handshakes(5, X, SHARED, Ending::TimedOut);
    assert!(rig.recheck(X, Ending::Reset) && !rig.refuses(X, SHARED));
}

#[test]
fn a_namespace_trips_an_address_for_itself_alone_until_it_is_forgotten() {
    let (mut rig, inside) =
        (Rig::listed(Policy { recheck: true, ..policy() }, &[X]), Scope::Namespace(7));
    rig.handshakes(3, X, inside, Ending::TimedOut);
    rig.handshakes(1, X, SHARED, Ending::Established);
    assert_eq!((rig.refuses(X, inside), rig.state(), rig.rechecks.len()), (true, Closed, 0));
    rig.wait(603.0);
    assert_eq!(rig.rules.keys().collect::<Vec<_>>(), [&(X, SHARED)]);
}
