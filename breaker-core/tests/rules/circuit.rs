//! One circuit: its rules for opening, its trials and its probes.

use breaker_core::{State::*, *};

use crate::rig::*;

const HTTP_500: Fault = Fault::Status { code: 500, retry_after: None };

fn tripped(policy: Policy) -> Rig {
    let mut rig = Rig::single(policy);
    rig.requests(3, &status(500));
    rig
}

fn failed_probe(code: u16) -> ProbeResult {
    ProbeResult::Failed(Fault::Status { code, retry_after: None })
}

#[test]
fn a_success_resets_the_streak_and_alive_or_void_changes_nothing() {
    let mut rig = Rig::single(Policy { failure_threshold: 5, ..policy() });
    for observation in [OK, status(404), Observation::Void] {
        rig.requests(if observation == Observation::Void { 0 } else { 4 }, &status(500));
        rig.requests(1, &observation);
        assert_eq!(rig.state(), Closed);
    }
    rig.requests(1, &status(500));
    assert_eq!(
        (rig.state(), rig.report(A).cause),
        (Open, Cause::Streak { failures: 5, last: HTTP_500 })
    );
}

#[test]
fn each_class_of_break_on_counts_its_own_faults() {
    let faults = [
        Observation::Fault(Fault::Network("reset".into())),
        Observation::Fault(Fault::Timeout("timeout".into())),
        status(404),
        status(429),
        status(503),
        Observation::Fault(Fault::Grpc(14)),
        Observation::Fault(Fault::Grpc(5)),
    ];
    let none = BreakOn::default();
    let counted = |break_on: BreakOn| {
        faults.each_ref().map(|fault| u8::from(break_on.judge(fault) == Outcome::Failure))
    };
    assert_eq!(counted(BreakOn { network_error: true, ..none }), [1, 1, 0, 0, 0, 0, 0]);
    assert_eq!(counted(BreakOn { timeout: true, ..none }), [0, 1, 0, 0, 0, 0, 0]);
    assert_eq!(counted(BreakOn { http_4xx: true, ..none }), [0, 0, 1, 1, 0, 0, 1]);
    assert_eq!(counted(BreakOn { http_429: true, ..none }), [0, 0, 0, 1, 0, 0, 0]);
    assert_eq!(counted(BreakOn { http_5xx: true, ..none }), [0, 0, 0, 0, 1, 1, 0]);
}

#[test]
fn it_takes_success_threshold_trials_in_turn_to_close() {
    let mut rig = tripped(Policy { success_threshold: 2, ..policy() });
    assert!(rig.admit().is_none());
    rig.wait(2.0);
    let trial = rig.admit().unwrap();
    assert!(rig.admit().is_none());
    rig.finish(trial, &status(404));
    rig.requests(1, &Observation::Void);
    assert_eq!(rig.state(), HalfOpen);
    rig.requests(1, &OK);
    assert_eq!(
        rig.transitions.iter().map(|transition| transition.to.state).collect::<Vec<_>>(),
        [Open, HalfOpen, Closed]
    );
}

#[test]
fn a_lost_trials_slot_expires_a_second_after_its_timeouts() {
    let mut rig = tripped(policy());
    rig.wait(2.0);
    let _lost = rig.admit().unwrap();
    rig.wait(2.0 + 2.0 + 30.0 + 0.9);
    assert!(rig.admit().is_none());
    rig.wait(0.2);
    rig.requests(1, &OK);
    assert_eq!(rig.state(), Closed);
}

#[test]
fn failed_trials_double_the_wait_until_a_recovery() {
    let mut rig =
        tripped(Policy { reset_timeout: secs(1.0), max_reset_timeout: secs(4.0), ..policy() });
    let mut waits = Vec::new();
    for about in [1.0, 2.0, 4.0, 4.0] {
        waits.push(rig.wait_left());
        assert!((about * 0.9..=about).contains(&rig.wait_left()), "{waits:?}");
        rig.wait(about);
        rig.requests(1, &status(500));
    }
    assert_ne!(waits[2], waits[3], "there is jitter");
    rig.wait(4.0);
    rig.requests(1, &OK);
    rig.requests(3, &status(500));
    assert_eq!(rig.wait_left(), 1.0);
}

#[test]
fn the_leaky_bucket_drains_with_time_and_not_with_successes() {
    let leaky = Leaky { rate: 1.0, capacity: 4.0, threshold: 2.0 };
    let mut rig = Rig::single(Policy {
        liveness: Liveness::Leaky,
        leaky,
        reset_timeout: secs(0.01),
        ..policy()
    });
    for _ in 0..100 {
        rig.requests(1, &status(500));
        rig.wait(2.0);
    }
    rig.requests(1, &status(500));
    rig.requests(50, &OK);
    rig.wait(0.005);
    assert_eq!(rig.state(), Closed);
    rig.requests(1, &status(500));
    assert_eq!(rig.state(), Open);

    rig.wait(0.01);
    rig.requests(1, &OK);
    rig.requests(1, &status(500));
    assert_eq!(rig.state(), Closed, "recovery emptied the bucket");
}

#[test]
fn the_rate_rule_needs_enough_calls_and_forgets_old_ones() {
    let rate = Rate { failure_percent: 50.0, window: secs(10.0), min_calls: 10 };
    let mut rig = Rig::single(Policy { liveness: Liveness::Rate, rate, ..policy() });
    rig.requests(9, &status(500));
    rig.wait(11.0);
    rig.counts.requests = 1000;
    rig.model.sample(&rig.counts, rig.now);
    rig.wait(11.0);
    rig.requests(6, &OK);
    rig.requests(5, &status(500));
    assert_eq!(rig.state(), Closed);
    rig.requests(1, &status(500));
    assert_eq!(
        rig.report(A).cause,
        Cause::FailureRate { failures: 6, calls: 12, window: secs(10.0), last: HTTP_500 }
    );
}

#[test]
fn ignore_never_opens() {
    let mut rig = Rig::single(Policy { liveness: Liveness::Ignore, ..policy() });
    rig.requests(100, &status(500));
    (0..100).for_each(|_| rig.probe(&failed_probe(500)));
    assert_eq!(rig.state(), Closed);
}

#[test]
fn probes_keep_a_streak_of_their_own() {
    let mut rig = Rig::single(policy());
    let states = [200, 200, 418, 418, 418, 200].map(|code| {
        if rig.state() == Closed {
            rig.requests(1, &OK);
        }
        rig.probe(&if code == 200 { ProbeResult::Passed } else { failed_probe(code) });
        rig.state()
    });
    assert_eq!(states, [Closed, Closed, Closed, Closed, Open, Closed]);
}

#[test]
fn it_stays_open_while_its_latest_probe_has_failed() {
    let mut rig = Rig::single(policy());
    (0..3).for_each(|_| rig.probe(&failed_probe(500)));
    rig.wait(5.0);
    assert_eq!(
        (rig.state(), rig.rotation.blocked.as_ref().unwrap().retry_after(rig.now)),
        (Open, 5)
    );

    let mut unprobed = layout(&[policy()]);
    unprobed.upstreams[0].endpoints[0].probed = false;
    rig.configure(unprobed);
    assert_eq!(rig.state(), HalfOpen, "a probe that is gone holds nothing");
}

#[test]
fn a_probe_that_has_only_ever_got_4xx_opens_nothing() {
    let mut rig = Rig::single(policy());
    assert!(failed_probe(401).looks_mistaken(false));
    (0..10).for_each(|_| rig.probe(&failed_probe(401)));
    assert_eq!(rig.state(), Closed);
}

#[test]
fn probes_close_what_network_errors_opened_and_not_what_statuses_did() {
    for (fault, after) in
        [(Observation::Fault(Fault::Network("reset".into())), Closed), (status(500), Open)]
    {
        let mut rig = Rig::single(Policy { success_threshold: 2, ..policy() });
        rig.probe(&ProbeResult::Passed);
        rig.requests(3, &fault);
        rig.probe(&ProbeResult::Passed);
        assert_eq!(rig.state(), Open, "only passes since the opening count");
        rig.probe(&ProbeResult::Passed);
        assert_eq!(rig.state(), after);
    }
}

#[test]
fn a_forced_state_ends_in_closed() {
    let mut rig = Rig::single(policy());
    rig.send(Event::Command(Target::Endpoint(A), Command::ForceOpen(rig.now + secs(60.0))));
    rig.probe(&ProbeResult::Passed);
    rig.wait(59.0);
    assert!(rig.admit().is_none());
    rig.wait(1.0);
    assert_eq!(
        rig.transitions.iter().map(|transition| transition.to.state).collect::<Vec<_>>(),
        [Open, Closed]
    );
}
