//! An outage has one beginning, whatever its circuits do meanwhile.

use breaker_core::*;

use crate::rig::*;

/// When the endpoint's outage began, and when its address's did.
fn beginnings(rig: &Rig) -> [Time; 2] {
    let address = address_reports(rig.model.tables(), X, rig.now).next().unwrap();
    [rig.report(A).since, address.report.since]
}

/// Three handshakes fail, a second apart. Returns when the first did.
fn trip(rig: &mut Rig) -> Time {
    rig.handshakes(1, X, SHARED, Ending::Reset);
    let first = rig.now;
    for _ in 0..2 {
        rig.wait(1.0);
        rig.handshakes(1, X, SHARED, Ending::Reset);
    }
    first
}

#[test]
fn it_begins_with_its_first_failure_and_stays_so_through_probes_trials_and_a_force() {
    let mut rig = Rig::listed(policy(), &[X]);
    rig.wait(100.0);
    let first = trip(&mut rig);
    assert_eq!(beginnings(&rig), [first; 2]);
    for _ in 0..5 {
        rig.wait(10.0);
        rig.probe(&ProbeResult::Failed(Fault::Status { code: 500, retry_after: None }));
        assert_eq!(beginnings(&rig), [first; 2]);
    }
    // The address takes handshakes again, and is now refused only on behalf of its endpoint.
    rig.send(Event::Reached(X));
    assert_eq!(beginnings(&rig), [first; 2]);
    for target in [Target::Endpoint(A), Target::Address(X)] {
        rig.wait(10.0);
        rig.send(Event::Command(target, Command::ForceOpen(Time::NEVER)));
        assert_eq!(beginnings(&rig), [first; 2]);
    }
}

#[test]
fn a_failure_that_a_success_has_answered_is_no_part_of_it() {
    let mut rig = Rig::listed(policy(), &[X]);
    rig.handshakes(1, X, SHARED, Ending::Reset);
    rig.handshakes(1, X, SHARED, Ending::Established);
    rig.wait(10.0);
    let first = trip(&mut rig);
    assert_eq!(beginnings(&rig), [first; 2]);
}

#[test]
fn the_next_one_begins_anew_and_the_last_stays_on_the_timeline_for_a_quarter_of_an_hour() {
    let mut rig = Rig::listed(policy(), &[X]);
    let first = trip(&mut rig);
    rig.send(Event::Reached(X));
    let end = rig.now;
    rig.wait(5.0);
    let second = trip(&mut rig);
    assert_eq!(beginnings(&rig), [second; 2]);
    let outage = rig.model.tables().outages().get(Target::Endpoint(A)).unwrap();
    assert_eq!(Vec::from_iter(outage.earlier(rig.now)), [(first, end)]);
    assert_eq!(outage.earlier(end + secs(901.0)).count(), 0);
}

#[test]
fn an_address_that_was_forgotten_while_down_does_not_bring_its_outage_back() {
    let mut rig = Rig::listed(policy(), &[X]);
    trip(&mut rig);
    rig.resolve(A, &[Y]);
    rig.wait(3_600.0);
    rig.resolve(A, &[X]);
    let first = trip(&mut rig);
    assert_eq!(beginnings(&rig), [first; 2]);
}

#[test]
fn a_namespaces_own_circuit_goes_back_to_its_own_first_failure() {
    let (mut rig, scope) = (Rig::listed(policy(), &[X]), Scope::Namespace(7));
    rig.handshakes(1, X, scope, Ending::Reset);
    let first = rig.now;
    for _ in 0..4 {
        rig.wait(3.0);
        rig.handshakes(1, X, scope, Ending::Reset);
    }
    let own = address_reports(rig.model.tables(), X, rig.now).last().unwrap();
    assert_eq!((own.report.state, own.report.since), (State::Open, first));
}
