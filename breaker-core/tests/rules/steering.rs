//! Where a connect goes when its address is down, and the names that this goes by.

use std::net::SocketAddr;

use breaker_core::*;

use crate::{connections::job_layout, rig::*};

const Z: &str = "10.0.0.3:443";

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
fn a_lost_syn_steers_only_to_an_address_that_the_agent_has_just_reached() {
    let mut rig = Rig::new(job_layout());
    name(&mut rig, "a.example.com", &[X, Y, at(Z)]);
    rig.network =
        Box::new(|address, _| [Ending::TimedOut, Ending::Reset][usize::from(address == Y)]);
    lose_a_syn(&mut rig);
    rig.wait(0.5);
    assert_eq!(steered_to(&rig), None);
    rig.network = Box::new(
        |address, _| if address == at(Z) { Ending::Established } else { Ending::TimedOut },
    );
    rig.wait(1.0);
    assert_eq!(steered_to(&rig), Some(at(Z)));
    rig.dials_end(Ending::Established);
    rig.wait(1.0);
    assert_eq!(steered_to(&rig), None);
}

fn with_fallback() -> Rig {
    let mut layout = layout(&[policy(), policy()]);
    (layout.upstreams[0].steer, layout.upstreams[0].endpoints[1].fallback) = (true, true);
    let mut rig = Rig::new(layout);
    rig.resolve(A, &[X]);
    rig.resolve(B, &[Y]);
    rig.network =
        Box::new(|address, _| if address == X { Ending::TimedOut } else { Ending::Established });
    rig
}

#[test]
fn a_fallback_gets_clients_only_once_the_circuit_has_opened() {
    let mut rig = with_fallback();
    lose_a_syn(&mut rig);
    rig.wait(4.0);
    assert_eq!((steered_to(&rig), rig.syns.len()), (None, 0));
    rig.wait(2.1);
    assert_eq!(steered_to(&rig), Some(Y));
}

#[test]
fn one_connect_timeout_sends_requests_to_an_equal_but_not_to_a_fallback_or_while_paused() {
    let rechecked = Policy { recheck: true, ..policy() };
    for (fallback, paused, avoided) in
        [(false, false, true), (true, false, false), (false, true, false)]
    {
        let mut layout = layout(&[rechecked.clone(), rechecked.clone()]);
        layout.upstreams[0].endpoints[1].fallback = fallback;
        let mut rig = Rig::new(layout);
        rig.resolve(A, &[X]);
        rig.send(Event::Paused(paused));
        rig.send(Event::Unreached(A, rig.now));
        assert_eq!(rig.rotation.turns[0].avoided, avoided);
        rig.dials_end(Ending::Established);
        rig.wait(1.0);
        assert_eq!((rig.rotation.turns[0].avoided, rig.syns.len()), (false, avoided.into()));
    }
}

#[test]
fn one_names_owner_cannot_draw_the_clients_of_another() {
    let mut rig = Rig::new(job_layout());
    name(&mut rig, "bank.example.com", &[X]);
    name(&mut rig, "stranger.example.com", &[X, Y]);
    lose_a_syn(&mut rig);
    rig.dials_end(Ending::Established);
    rig.wait(1.0);
    assert!(rig.syns.is_empty() && steered_to(&rig).is_none());

    // Nor by pushing that name out of the table.
    (0..20).for_each(|index| name(&mut rig, &format!("{index}.example.com"), &[X, Y]));
    lose_a_syn(&mut rig);
    rig.dials_end(Ending::Established);
    rig.wait(1.0);
    assert!(rig.syns.is_empty() && steered_to(&rig).is_none());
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
