//! Which endpoints take requests.

use breaker_core::*;

use crate::rig::*;

/// A and B, with C as their fallback.
fn pool(policy: Policy, min_pool_size: usize) -> Rig {
    let mut layout = layout(&[policy.clone(), policy.clone(), policy]);
    layout.upstreams[0].min_pool_size = min_pool_size;
    layout.upstreams[0].endpoints[2].fallback = true;
    Rig::new(layout)
}

fn trip(rig: &mut Rig, id: EndpointId) {
    for _ in 0..3 {
        let admitted = rig.admit_to(id).unwrap();
        rig.finish(admitted, &status(500));
    }
}

fn turns(rig: &Rig) -> Vec<EndpointId> {
    (0..4)
        .filter_map(|turn| rig.rotation.order(turn).next())
        .map(|member| member.endpoint)
        .collect()
}

#[test]
fn the_fallback_joins_while_too_few_are_closed() {
    let mut rig = pool(policy(), 2);
    assert_eq!(turns(&rig), [A, B, A, B]);
    trip(&mut rig, B);
    assert_eq!(turns(&rig), [A, C, A, C]);
    rig.wait(2.0);
    assert_eq!(turns(&rig), [A, B, C, A]);
    let trial = rig.admit_to(B).unwrap();
    assert_eq!(turns(&rig), [A, C, A, C]);
    rig.finish(trial, &OK);
    assert_eq!(turns(&rig), [A, B, A, B]);
}

#[test]
fn a_request_tries_the_rest_of_the_pool_before_the_fallback() {
    let rig = pool(policy(), 1);
    assert_eq!(rig.rotation.order(1).map(|member| member.endpoint).collect::<Vec<_>>(), [B, A, C]);
}

#[test]
fn with_all_open_retry_after_is_the_soonest_trial_rounded_up() {
    let mut rig = pool(Policy { reset_timeout: secs(10.0), ..policy() }, 1);
    trip(&mut rig, B);
    rig.wait(2.5);
    [A, C].into_iter().for_each(|id| trip(&mut rig, id));
    let blocked = rig.rotation.blocked.clone().unwrap();
    assert_eq!((turns(&rig), blocked.endpoint, blocked.retry_after(rig.now)), (vec![], B, 8));
    assert_eq!(blocked.retry_after(rig.now + secs(60.0)), 1);
}

#[test]
fn with_enforcement_off_nothing_is_skipped() {
    let mut rig = pool(Policy { enabled: false, ..policy() }, 2);
    trip(&mut rig, B);
    assert_eq!((turns(&rig), rig.rotation.blocked.is_some()), (vec![A, B, A, B], false));
    [A, C].into_iter().for_each(|id| trip(&mut rig, id));
    assert_eq!((turns(&rig), rig.rotation.blocked.is_some()), (vec![A, B, A, B], true));
}

#[test]
fn no_more_of_a_pool_opens_than_its_cap_allows() {
    let mut layout = layout(&[policy(), policy(), policy()]);
    layout.upstreams[0].max_open = Some(1);
    let mut rig = Rig::new(layout);
    [A, B, C].into_iter().for_each(|id| trip(&mut rig, id));
    assert_eq!(turns(&rig), [B, C, B, C]);
    rig.send(Event::Command(Target::Endpoint(A), Command::Reset));
    let admitted = rig.admit_to(C).unwrap();
    rig.finish(admitted, &status(500));
    assert_eq!(turns(&rig), [A, B, A, B], "the next failure takes the place that is free");
}

#[test]
fn commands_for_a_whole_pool_have_it_planned_once() {
    let mut rig = pool(policy(), 1);
    let force = |id| Event::Command(Target::Endpoint(id), Command::ForceOpen(Time::NEVER));
    let plan = rig.model.handle_all([A, B, C].map(force), rig.now);
    let [(_, rotation)] = &plan.rotations[..] else { panic!("{:?}", plan.rotations) };
    assert!(rotation.turns.is_empty() && rotation.blocked.is_some());
}
