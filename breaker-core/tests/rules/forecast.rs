//! What an observing agent says that enforcing would do, against what enforcing does.

use std::time::Duration;

use breaker_core::*;

use crate::rig::*;

/// The clock's step, in seconds. Every time below is a whole number of these.
const STEP: f64 = 0.1;
/// The steps after its start at which a handshake sends its SYN again.
const RESENDS: [u32; 9] = [10, 20, 30, 40, 50, 70, 110, 190, 350];

/// Calls and outages, the same for both twins.
struct Scenario {
    /// The step at which each call begins, and for how many its client is willing to wait.
    calls: Vec<(u32, u32)>,
    /// From which step to which the address drops every packet.
    outages: Vec<(u32, u32)>,
    steps: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Ended {
    succeeded: bool,
    waited: u32,
}

impl Scenario {
    /// Twenty minutes with outages of 3 to 90 s, and a mix of hasty and patient clients.
    fn random(seed: u64) -> Self {
        let (mut random, steps) = (fastrand::Rng::with_seed(seed), 12_000);
        let (mut calls, mut outages, mut step) = (Vec::new(), Vec::new(), 0);
        let longest_gap = random.u32(10..60);
        while step < steps - 1_000 {
            step += random.u32(1..longest_gap);
            calls.push((step, random.choice([30, 80, 300, 600]).unwrap()));
        }
        step = 0;
        while step < steps - 4_000 {
            let began = step + random.u32(900..2_000);
            step = began + random.u32(30..900);
            outages.push((began, step));
        }
        Self { calls, outages, steps }
    }

    fn is_down(&self, step: u32) -> bool {
        self.outages.iter().any(|&(began, ended)| (began..ended).contains(&step))
    }

    /// Plays the part of the hooks and the clients, and returns how each call has ended.
    fn play(&self, policy: Policy) -> (Rig, Vec<Ended>) {
        let (is_enforced, cut_after) = (policy.enabled, policy.cut_after());
        let mut rig = Rig::listed(policy, &[X]);
        let mut endings = vec![None; self.calls.len()];
        // Each with whether the connect hook admitted it, or only let it by.
        let mut waiting: Vec<(usize, Handshake, bool)> = Vec::new();
        let mut next = 0;
        for step in 0..self.steps {
            let is_down = self.is_down(step);
            rig.dials_end(if is_down { Ending::TimedOut } else { Ending::Established });
            rig.wait(STEP);
            while self.calls.get(next).is_some_and(|&(begins, _)| begins == step) {
                let (id, started, stamp) = (0, rig.now, Stamp::default());
                let let_by = Handshake { id, address: X, scope: SHARED, started, stamp };
                match rig.connect(X, SHARED) {
                    Some(handshake) => waiting.push((next, handshake, true)),
                    None if is_enforced => {
                        endings[next] = Some(Ended { succeeded: false, waited: 0 });
                    }
                    None => waiting.push((next, let_by, false)),
                }
                next += 1;
            }
            waiting.retain(|&(index, handshake, is_admitted)| {
                let (begins, patience) = self.calls[index];
                let waited = step - begins;
                let is_resent = RESENDS.contains(&waited);
                let is_cut = is_enforced
                    && is_resent
                    && rig.now.since(handshake.started) >= cut_after
                    && rig.deciding(X, SHARED).is_some_and(|(_, rule)| {
                        handshake.stamp.trial.is_none()
                            || handshake.stamp.generation != rule.generation
                    });
                if is_resent && is_admitted && !is_cut {
                    rig.pending(handshake);
                }
                let ending = match () {
                    () if (is_resent || waited == 0) && !is_down => Ending::Established,
                    () if is_cut => Ending::Void,
                    () if waited == patience => Ending::Abandoned,
                    () => return true,
                };
                match is_admitted {
                    true => rig.end(handshake, ending),
                    false => rig.send(Event::Unrefused { handshake, ending, at: rig.now }),
                }
                endings[index] = Some(Ended { succeeded: ending == Ending::Established, waited });
                false
            });
        }
        (rig, endings.into_iter().map(Option::unwrap).collect())
    }
}

fn row(rig: &Rig) -> &Row {
    rig.model.forecast().get(&Party::Upstream(UpstreamId(0))).unwrap()
}

fn effect(rig: &Rig, remedy: Remedy) -> Effect {
    row(rig).effects.get(&remedy).copied().unwrap_or_default()
}

/// The calls that are harmed and the seconds that are saved: as forecast, and as it happens.
fn twins(scenario: &Scenario, policy: &Policy) -> [(u64, f64); 2] {
    let (observer, alone) = scenario.play(Policy { enabled: false, ..policy.clone() });
    let (enforcer, guarded) = scenario.play(Policy { enabled: true, ..policy.clone() });
    assert!(observer.syns.is_empty() && row(&enforcer).effects.is_empty());
    let effects = || row(&observer).effects.values();
    let saved: Duration = effects().map(|effect| effect.saved).sum();
    let pairs = || alone.iter().zip(&guarded);
    let harmed = pairs().filter(|(alone, guarded)| alone.succeeded && !guarded.succeeded).count();
    let failed = pairs().filter(|(alone, _)| !alone.succeeded);
    let spared: u32 = failed.map(|(alone, guarded)| alone.waited - guarded.waited).sum();
    [
        (effects().map(|effect| effect.harmed).sum(), saved.as_secs_f64()),
        (harmed as u64, f64::from(spared) * STEP),
    ]
}

#[test]
fn the_forecast_is_close_to_what_the_enforcing_twin_does() {
    for (recheck, reset_timeout) in [(false, 5.0), (false, 30.0), (true, 5.0), (true, 30.0)] {
        let (reset_timeout, max_reset_timeout) = (secs(reset_timeout), secs(reset_timeout));
        let policy = Policy { recheck, reset_timeout, max_reset_timeout, ..Policy::default() };
        for seed in 0..6 {
            let scenario = Scenario::random(seed);
            let [(harm, saving), (real_harm, real_saving)] = twins(&scenario, &policy);
            let found = format!(
                "recheck {recheck}, wait {reset_timeout:?}, seed {seed}: forecast {harm} harmed and \
                 {saving:.0} s saved, against {real_harm} and {real_saving:.0} s"
            );
            println!("{found}");
            // The twins part at the end of an outage, which only one of them dials for.
            let slack = scenario.outages.len() as u64 + real_harm / 10;
            assert!(real_harm > 0 && harm.abs_diff(real_harm) <= slack, "{found}");
            assert!((saving - real_saving).abs() <= real_saving * 0.25, "{found}");
        }
    }
}

#[test]
fn five_patient_clients_in_an_outage_of_16_s_are_cut_just_as_forecast() {
    let scenario = Scenario { calls: vec![(10, 600); 5], outages: vec![(0, 160)], steps: 400 };
    assert_eq!(twins(&scenario, &Policy::default()), [(5, 0.0); 2]);
}

#[test]
fn an_outage_that_is_too_short_to_trip_is_forecast_to_change_nothing() {
    let scenario = Scenario { calls: vec![(10, 600); 5], outages: vec![(0, 70)], steps: 400 };
    assert_eq!(twins(&scenario, &Policy::default()), [(0, 0.0); 2]);
}

fn observed() -> Policy {
    Policy { enabled: false, stall_timeout: Some(secs(20.0)), ..policy() }
}

/// A connection that has sent something just now, and has had no answer.
fn socket(id: u64, now: Time) -> SocketState {
    SocketState {
        connection: Connection { id, address: X, scope: SHARED },
        is_connecting: false,
        has_unacknowledged: false,
        has_unread: false,
        sending: 100,
        bytes_received: 0,
        last_sent: Some(now),
        last_received: None,
        last_heard: now,
        round_trip: secs(0.001),
    }
}

#[test]
fn a_stalled_write_is_harmed_only_if_it_survives_its_deadline() {
    let mut rig = Rig::listed(observed(), &[X]);
    let since = rig.now;
    let sockets = [1, 2, 3].map(|id| SocketState { has_unacknowledged: true, ..socket(id, since) });
    let stall = WriteStall { since, lapses: Time::NEVER, earlier: (10, 0), has_own_timeout: false };
    sockets.iter().for_each(|socket| rig.send(Event::Stalled(socket.connection, stall)));
    rig.scan(sockets.into());
    rig.wait(15.0);
    rig.send(Event::StallEnded(sockets[0].connection));
    rig.wait(15.0);
    rig.send(Event::StallEnded(sockets[1].connection));
    rig.wait(90.0);
    rig.send(Event::StallClosed(sockets[2].connection));
    let cut = effect(&rig, Remedy::Cut);
    assert_eq!((cut.calls, cut.harmed, cut.saved.as_secs()), (2, 1, 100));
}

#[test]
fn a_wait_past_max_wait_is_harmed_if_its_answer_comes_and_spared_if_it_never_does() {
    let mut rig = Rig::listed(Policy { max_wait: Some(secs(10.0)), ..observed() }, &[X]);
    let [poll, hung] = [1, 2].map(|id| socket(id, rig.now));
    for second in 1..=50 {
        rig.wait(1.0);
        let answered = SocketState { bytes_received: 9_999, last_received: Some(rig.now), ..poll };
        rig.scan(match second {
            ..30 => vec![poll, hung],
            30..50 => vec![SocketState { has_unread: true, ..answered }, hung],
            _ => Vec::new(),
        });
    }
    let cut = effect(&rig, Remedy::Cut);
    assert_eq!((cut.calls, cut.harmed, cut.saved.as_secs()), (2, 1, 40));
}

#[test]
fn a_connect_after_the_first_lost_syn_would_have_been_steered_and_loses_nothing_by_it() {
    let mut layout = layout(&[observed(), observed()]);
    layout.upstreams[0].steer = true;
    let mut rig = Rig::new(layout);
    rig.resolve(A, &[X]);
    rig.resolve(B, &[Y]);
    for _ in 0..2 {
        let handshake = rig.connect(X, SHARED).unwrap();
        rig.wait(1.0);
        rig.pending(handshake);
        rig.wait(0.5);
        rig.end(handshake, Ending::Established);
    }
    let steer = effect(&rig, Remedy::Steer);
    assert_eq!((steer.calls, steer.harmed, steer.saved.as_millis()), (1, 0, 1_500));
}

#[test]
fn however_many_hosts_fail_the_rows_are_bounded_and_no_call_is_lost() {
    let mut rig = Rig::new(Layout { defaults: observed(), discover: true, ..Layout::default() });
    for port in 1_000..1_600 {
        rig.handshakes(3, at(&format!("10.0.0.9:{port}")), SHARED, Ending::TimedOut);
    }
    let rows = || rig.model.forecast().unlisted().map(|(_, row)| row);
    assert_eq!((rows().count(), rows().map(|row| row.calls).sum::<u64>()), (513, 1_800));
}
