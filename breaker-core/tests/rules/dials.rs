//! When the agent dials, and when it keeps quiet.

use std::net::{Ipv4Addr, SocketAddr};

use breaker_core::*;

use crate::{connections::job_layout, rig::*};

/// X has just tripped, and drops the agent's dials too.
fn tripped() -> (Rig, Time) {
    let mut rig = Rig::new(job_layout());
    rig.dials_end(Ending::TimedOut);
    rig.handshakes(5, X, SHARED, Ending::TimedOut);
    let began = rig.now;
    (rig, began)
}

fn seconds_of_syns(rig: &Rig, began: Time) -> Vec<u64> {
    rig.syns.iter().map(|&(at, ..)| at.since(began).as_secs_f64().round() as u64).collect()
}

#[test]
fn an_address_that_nobody_calls_gets_a_few_dials_with_gaps_that_double() {
    let (mut rig, began) = tripped();
    rig.wait(3_600.0);
    assert_eq!(seconds_of_syns(&rig, began), [0, 1, 2, 12, 31, 68, 141]);
}

#[test]
fn a_client_that_keeps_calling_is_back_within_two_seconds_of_the_outages_end() {
    for tenths in 0..100 {
        let (mut rig, _) = tripped();
        for _ in 0..300 + tenths {
            assert!(rig.connect(X, SHARED).is_none());
            rig.wait(0.1);
        }
        rig.dials_end(Ending::Established);
        rig.wait(1.1);
        assert_eq!(rig.last_cause(), &Cause::AgentReached);
    }
}

#[test]
fn nobody_is_refused_on_a_dial_that_is_older_than_reset_timeout() {
    let (mut rig, _) = tripped();
    rig.wait(2.8 + 3.1);
    assert!(rig.connect(X, SHARED).is_some());
}

#[test]
fn the_agent_dials_shortly_before_a_waiting_handshake_could_be_cut() {
    let mut rig = Rig::new(job_layout());
    let (handshake, began) = (rig.connect(X, SHARED).unwrap(), rig.now);
    rig.pending(handshake);
    rig.wait(8.4);
    assert!(rig.syns.is_empty());
    rig.dials_end(Ending::Established);
    rig.wait(60.0);
    assert_eq!((seconds_of_syns(&rig, began).len(), rig.transitions.len()), (1, 0));
}

/// The second at which a client that keeps calling is first admitted, while each dial ends in `ending`.
fn first_trial(scope: Scope, ending: Ending) -> Option<u32> {
    let mut rig = Rig::new(job_layout());
    rig.dials_end(ending);
    rig.handshakes(5, X, scope, Ending::TimedOut);
    (1..200).find(|_| {
        rig.wait(1.0);
        rig.connect(X, scope).is_some()
    })
}

#[test]
fn dials_that_time_out_stand_in_for_trials_but_not_for_ever() {
    assert_eq!(first_trial(SHARED, Ending::TimedOut), Some(90));
    assert_eq!(first_trial(Scope::Namespace(7), Ending::TimedOut), Some(90));
    assert_eq!(first_trial(SHARED, Ending::Void), Some(3));
}

#[test]
fn a_reset_closes_a_circuit_only_if_resets_do_not_count() {
    for (mut rig, failures, refuses) in [
        (Rig::listed(Policy { recheck: true, ..policy() }, &[X]), 3, true),
        (Rig::new(job_layout()), 5, false),
    ] {
        rig.dials_end(Ending::Reset);
        rig.handshakes(failures, X, SHARED, Ending::TimedOut);
        rig.wait(0.1);
        assert_eq!((rig.syns.len(), rig.refuses(X, SHARED)), (1, refuses));
    }
}

#[test]
fn there_is_no_dial_while_paused_or_observing_or_without_recheck() {
    for case in 0..3 {
        let mut layout = job_layout();
        (layout.defaults.enabled, layout.defaults.recheck) = (case != 0, case != 1);
        let mut rig = Rig::new(layout);
        rig.send(Event::Paused(case == 2));
        rig.handshakes(5, X, SHARED, Ending::TimedOut);
        rig.connect(X, SHARED);
        rig.wait(600.0);
        assert_eq!(rig.syns, [], "{case}");
    }
}

#[test]
fn beside_thousands_of_dead_addresses_one_that_is_waited_for_is_dialled_in_time() {
    let mut rig = Rig::new(job_layout());
    rig.dials_end(Ending::TimedOut);
    let (handshake, began) = (rig.connect(X, SHARED).unwrap(), rig.now);
    rig.pending(handshake);
    rig.wait(8.0);
    for index in 0..4_000 {
        let dead = SocketAddr::from((Ipv4Addr::from(0x0a01_0000 + index), 80));
        rig.handshakes(5, dead, SHARED, Ending::TimedOut);
    }
    rig.wait(1.0);
    let first = rig.syns.iter().find(|&&(_, address, _)| address == X).unwrap().0;
    assert!(first.since(began) < secs(8.6));
    rig.wait(9.0);
    assert!((100..=1_001).contains(&rig.syns.len()), "{}", rig.syns.len());
}
