//! Stalls, silence, names and steering.

use std::net::SocketAddr;

use breaker_core::*;

use crate::{pods::add_pod, rig::*};

const Z: &str = "10.0.0.3:443";

fn job_layout() -> Layout {
    let stall_timeout = Some(secs(20.0));
    let defaults = Policy { enabled: true, recheck: true, stall_timeout, ..Policy::default() };
    Layout { defaults, discover: true, steer_within_names: true, ..Layout::default() }
}

fn waiting(rig: &Rig, scope: Scope) -> Connection {
    Connection { id: 1, address: X, scope, since: rig.now }
}

fn stall(rig: &mut Rig, scope: Scope) -> Connection {
    let connection = waiting(rig, scope);
    rig.send(Event::Stalled { connection, lapses: rig.now + secs(30.0) });
    connection
}

fn name(rig: &mut Rig, name: &str, addresses: &[SocketAddr]) {
    rig.send(Event::Named(name.into(), addresses.iter().map(SocketAddr::ip).collect()));
}

fn lose_a_syn(rig: &mut Rig) {
    let handshake = rig.connect(X, SHARED).unwrap();
    rig.pending(handshake);
}

fn steered_to(rig: &Rig) -> Option<SocketAddr> {
    rig.rules[&(X, SHARED)].steer_to
}

#[test]
fn a_stall_trips_only_once_it_has_lasted_and_the_agents_own_dial_fails() {
    let mut rig = Rig::new(job_layout());
    stall(&mut rig, SHARED);
    rig.wait(9.0);
    assert!(rig.recheck(X, Ending::TimedOut) && !rig.refuses(X, SHARED));
    rig.wait(5.0);
    assert!(!rig.refuses(X, SHARED));
    assert!(rig.recheck(X, Ending::TimedOut) && rig.refuses(X, SHARED));
    assert!(rig.recheck(X, Ending::Established) && !rig.refuses(X, SHARED));
    assert!(rig.rechecks.is_empty());
}

#[test]
fn a_stall_that_has_ended_or_lapsed_or_been_answered_trips_nothing() {
    for case in 0..3 {
        let mut rig = Rig::new(job_layout());
        let connection = stall(&mut rig, SHARED);
        rig.wait(15.0);
        match case {
            0 => rig.send(Event::StallEnded(connection)),
            1 => rig.wait(16.0),
            _ => rig.handshakes(1, X, SHARED, Ending::Established),
        }
        assert!(!rig.recheck(X, Ending::TimedOut) && !rig.refuses(X, SHARED), "{case}");
    }
}

#[test]
fn one_pods_stall_trips_the_address_for_that_pod_until_the_agent_gets_through() {
    let mut rig = Rig::new(Layout { quorum: Some(2), ..job_layout() });
    add_pod(&mut rig, 1);
    stall(&mut rig, pod(1));
    rig.wait(11.0);
    rig.recheck(X, Ending::TimedOut);
    assert!(rig.refuses(X, pod(1)) && !rig.refuses(X, SHARED));
    assert!(rig.recheck(X, Ending::Established) && !rig.refuses(X, pod(1)));
}

fn silent(tls: bool) -> Rig {
    let mut layout = job_layout();
    layout.defaults.break_on.silence = !tls;
    let mut rig = Rig::new(layout);
    rig.send(Event::Silent { connection: waiting(&rig, SHARED), tls });
    rig.wait(12.0);
    rig
}

#[test]
fn a_silent_server_stays_open_whoever_completes_a_handshake() {
    let mut rig = silent(true);
    let late = rig.connect(X, SHARED).unwrap();
    for _ in 0..20 {
        rig.send(Event::Asked { address: X, answer: Answer::Missing });
        rig.send(Event::Reached(X));
        rig.end(late, Ending::Established);
        rig.wait(10.0);
        assert!(rig.refuses(X, SHARED));
    }
    rig.send(Event::Asked { address: X, answer: Answer::Came });
    assert!(!rig.refuses(X, SHARED) && rig.rechecks.is_empty());
}

#[test]
fn a_server_that_may_not_understand_the_agent_gets_its_trials_after_a_minute() {
    let mut rig = silent(false);
    for round in 0..7 {
        rig.send(Event::Asked { address: X, answer: Answer::Missing });
        rig.wait(9.0);
        assert_eq!(rig.refuses(X, SHARED), round < 6);
    }
    rig.handshakes(1, X, SHARED, Ending::Established);
    assert_eq!(rig.rules[&(X, SHARED)].open_until, None);
}

#[test]
fn an_agent_that_cannot_connect_says_nothing_about_a_silence_that_is_over() {
    let mut rig = silent(true);
    rig.send(Event::Asked { address: X, answer: Answer::NoConnection });
    assert!(!rig.refuses(X, SHARED));
}

#[test]
fn a_lost_syn_steers_only_to_an_address_that_the_agent_has_just_reached() {
    let mut rig = Rig::new(job_layout());
    name(&mut rig, "a.example.com", &[X, Y, at(Z)]);
    lose_a_syn(&mut rig);
    assert!(rig.recheck(Y, Ending::Reset) && steered_to(&rig).is_none());
    assert!(rig.recheck(at(Z), Ending::Established));
    assert_eq!(steered_to(&rig), Some(at(Z)));
    assert!(rig.recheck(X, Ending::Established));
    assert_eq!((steered_to(&rig), rig.rechecks.len()), (None, 0));
}

#[test]
fn one_names_owner_cannot_draw_the_clients_of_another() {
    let mut rig = Rig::new(job_layout());
    name(&mut rig, "bank.example.com", &[X]);
    name(&mut rig, "stranger.example.com", &[X, Y]);
    lose_a_syn(&mut rig);
    assert!(!rig.recheck(Y, Ending::Established) && steered_to(&rig).is_none());

    // Nor by pushing that name out of the table.
    (0..20).for_each(|index| name(&mut rig, &format!("{index}.example.com"), &[X, Y]));
    lose_a_syn(&mut rig);
    assert!(!rig.recheck(Y, Ending::Established) && steered_to(&rig).is_none());
}

#[test]
fn the_table_of_names_is_bounded() {
    let mut rig = Rig::new(job_layout());
    name(&mut rig, "old.example.com", &[X]);
    for index in 0..5_000_u32 {
        name(&mut rig, "many.example.com", &[(index.to_be_bytes(), 443).into()]);
    }
    let tables = rig.model.tables();
    assert_eq!(tables.names_of(X.ip()).count(), 0);
    assert_eq!(tables.addresses_named("many.example.com").count(), 4_096);
}
