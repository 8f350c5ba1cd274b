//! What handshakes prove about one address, in one scope. `docs/circuits.md` states the rules.
//!
//! curl, git and cargo make too few connections to trip a circuit by their endings alone, so
//! waiting counts too. Counting each waiting handshake was rejected: a crowd would trip the circuit
//! in a blip that all of them would have outlasted, and says no more about the length of an outage
//! than a lone client does.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    Cause, Circuit, Ending, Fault, Handshake, Observation, Policy, Stamp, State, Successes, Time,
    suspicion::Suspicion,
};

/// Only the oldest waiting handshake is ever counted. The others are kept to take its place, and
/// one that is left out reports itself again at its next retransmission.
const MAX_WAITING: usize = 64;
/// The kernel gives a handshake up after 127 s by default. One that seems older was lost sight of.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(180);
/// The agent's request may mean nothing to a server that does not speak TLS. So its going
/// unanswered keeps clients' trials away only for this long.
const LONGEST_BLIND_HOLD: Duration = Duration::from_secs(60);
/// The agent's next request to a silent server has ended this long after its own time is up.
const ASKING_GRACE: Duration = Duration::from_secs(5);
/// A firewall may drop the agent's dials alone. So they stand in for clients' trials only for this
/// long after each opening, which outlasts npm's retries.
const LONGEST_STAND_IN: Duration = Duration::from_secs(90);
/// The agent's next dial has ended this long after the last one.
const DIALLING_GRACE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub(crate) struct Evidence {
    circuit: Circuit,
    suspicion: Suspicion,
    /// By start and id. Each of them could still change the circuit.
    waiting: BTreeMap<(Time, u64), Waiter>,
    /// When the waiting handshakes last counted as a failure.
    last_counted: Time,
    last_success: Time,
    /// When a handshake was last reported.
    active: Time,
}

#[derive(Clone, Debug)]
struct Waiter {
    stamp: Stamp,
    /// Its waiting has been counted, so a slow ending adds nothing.
    counted: bool,
}

impl Evidence {
    pub fn new(policy: Arc<Policy>, seed: u64, now: Time) -> Self {
        Self {
            circuit: Circuit::new(policy, seed, now),
            suspicion: Suspicion::default(),
            waiting: BTreeMap::new(),
            last_counted: Time::default(),
            last_success: Time::default(),
            active: now,
        }
    }

    pub fn circuit(&self) -> &Circuit {
        &self.circuit
    }

    /// Changes the circuit for a reason other than a handshake.
    pub fn change_circuit(&mut self, change: impl FnOnce(&mut Circuit)) {
        change(&mut self.circuit);
        self.drop_answered();
    }

    /// The fault behind the circuit's state, while it has tripped.
    pub fn tripped_by(&self) -> Option<&Fault> {
        self.circuit.opened_at().and(self.circuit.cause().fault())
    }

    pub fn suspicion(&self) -> &Suspicion {
        &self.suspicion
    }

    pub fn suspect(&mut self, now: Time) -> &mut Suspicion {
        self.active = now;
        &mut self.suspicion
    }

    pub fn on_deadline(&mut self, now: Time) {
        self.suspicion.on_deadline(now);
        self.change_circuit(|circuit| circuit.on_deadline(now));
    }

    pub fn deadline(&self, now: Time) -> Option<Time> {
        self.circuit.deadline(now).into_iter().chain(self.suspicion.deadline()).min()
    }

    pub fn active(&self) -> Time {
        self.active
    }

    /// When the oldest handshake that still counts began.
    pub fn waiting_since(&self) -> Option<Time> {
        self.waiting.first_key_value().map(|(&(started, _), _)| started)
    }

    /// When the waiting handshakes next count as a failure.
    pub fn due(&self) -> Option<Time> {
        let since = self.waiting_since()?.max(self.last_counted);
        Some(since + self.circuit.policy().connect_timeout)
    }

    pub fn on_successes(&mut self, successes: Successes, now: Time) {
        self.circuit.on_successes(successes.total, now);
        self.last_success = self.last_success.max(successes.latest);
        self.suspicion.on_reached(successes.latest);
        self.drop_answered();
    }

    pub fn on_pending(&mut self, handshake: &Handshake, stamp: Stamp, now: Time) {
        self.active = now;
        let waiter = Waiter { stamp, counted: false };
        self.waiting.entry((handshake.started, handshake.id)).or_insert(waiter);
        self.drop_answered();
        if self.waiting.len() > MAX_WAITING {
            self.waiting.pop_last();
        }
    }

    /// Counts the waiting handshakes as one failure if that is due, and returns it.
    pub fn count_waiting(&mut self, now: Time) -> Option<Fault> {
        self.waiting.retain(|&(started, _), _| now.since(started) <= LONGEST_HANDSHAKE);
        self.due().filter(|&due| due <= now)?;
        let oldest = self.waiting.values_mut().next()?;
        oldest.counted = true;
        (self.last_counted, self.active) = (now, now);
        self.circuit.on_outcome(oldest.stamp, &Observation::Fault(Fault::CONNECT_TIMEOUT), now);
        self.drop_answered();
        Some(Fault::CONNECT_TIMEOUT)
    }

    /// Says whether the handshake's waiting had been counted.
    pub fn on_ended(
        &mut self,
        handshake: &Handshake,
        stamp: Stamp,
        observation: &Observation,
        now: Time,
    ) -> bool {
        self.active = now;
        let waiter = self.waiting.remove(&(handshake.started, handshake.id));
        let counted = waiter.is_some_and(|waiter| waiter.counted);
        let answered = self.last_success > handshake.started;
        let observation = match observation {
            Observation::Fault(fault) if fault.is_timeout() && (counted || answered) => {
                &Observation::Void
            }
            observation => observation,
        };
        let is_trial = stamp.trial.is_some() && self.circuit.heeds(stamp);
        match observation {
            // It is in the kernel's total already, and says more only to a circuit that is open.
            Observation::Success if !is_trial => {
                if self.circuit.cause().fault().is_some_and(Fault::is_timeout) {
                    self.circuit.recover(Cause::HandshakeCompleted, now);
                }
            }
            _ => self.circuit.on_outcome(stamp, observation, now),
        }
        self.drop_answered();
        counted
    }

    /// Somebody on the same path got through, without the hooks counting it.
    pub fn on_reached(&mut self, cause: Cause, now: Time) {
        self.last_success = now;
        let stamp = Stamp { generation: self.circuit.generation(), trial: None };
        self.circuit.on_outcome(stamp, &Observation::Success, now);
        self.suspicion.on_reached(now);
        // A frozen server's kernel takes handshakes all the same.
        if !matches!(self.tripped_by(), Some(Fault::Silence { .. })) {
            self.circuit.recover(cause, now);
        }
        self.drop_answered();
    }

    /// The agent got through from another path. That undoes only what rested on its own dials.
    pub fn on_reached_elsewhere(&mut self, now: Time) {
        self.suspicion.on_reached(now);
        if matches!(self.circuit.cause(), Cause::Confirmed { .. })
            && !matches!(self.tripped_by(), Some(Fault::Silence { .. }))
        {
            self.change_circuit(|circuit| circuit.recover(Cause::AgentReached, now));
        }
    }

    /// The agent's own handshake has failed, which confirms a suspicion that has lasted.
    pub fn on_recheck_failed(&mut self, dial: &Fault, now: Time) {
        let policy = self.circuit.policy();
        // A host that resets a dial would reset a stalled connection too.
        let is_reset = matches!(dial, Fault::Handshake { ending: Ending::Reset, .. });
        let stalled = self.suspicion.stalled_since().filter(|_| !is_reset);
        let stalled = stalled.map(|since| (since, policy.stall_trips_after(), Fault::Stalled));
        let lost = self.suspicion.lost().filter(|_| policy.break_on.counts(dial));
        let lost = lost.map(|(since, fault)| (*since, policy.cut_after(), fault.clone()));
        let mut suspected = stalled.into_iter().chain(lost);
        if let Some((since, _, fault)) = suspected.find(|it| now.since(it.0) >= it.1) {
            self.confirm(since, fault, now);
        }
    }

    /// The agent's own handshake, on the same path, has timed out. A client that was admitted as a
    /// trial would only hang to learn the same.
    pub fn stand_in_for_trial(&mut self, now: Time) {
        if let Some(opened) = self.circuit.opened_at()
            && self.circuit.state(now) == State::Open
        {
            self.circuit.postpone_trials((now + DIALLING_GRACE).min(opened + LONGEST_STAND_IN));
        }
    }

    /// The agent's own request has got no answer. If it was not even `accepted`, that says nothing
    /// about clients that have left.
    pub fn on_unanswered(&mut self, accepted: bool, now: Time) {
        let patience = self.circuit.policy().cut_after();
        if let Some(silence) = self.suspicion.silence()
            && now.since(silence.since) >= patience
            && (accepted || silence.is_still_waiting(now))
        {
            self.confirm(silence.since, Fault::Silence { tls: silence.tls }, now);
        }
        if let Some(&Fault::Silence { tls }) = self.tripped_by().filter(|_| accepted) {
            let longest = if tls { Time::NEVER } else { self.circuit.since() + LONGEST_BLIND_HOLD };
            self.circuit.postpone_trials(longest.min(now + patience + ASKING_GRACE));
        }
    }

    pub fn on_answered(&mut self, at: Time, now: Time) {
        self.suspicion.on_answered(at);
        if matches!(self.tripped_by(), Some(Fault::Silence { .. })) && at > self.circuit.since() {
            self.change_circuit(|circuit| circuit.recover(Cause::Answered, now));
        }
    }

    fn confirm(&mut self, since: Time, fault: Fault, now: Time) {
        let cause = Cause::Confirmed { lasted: now.since(since), fault };
        self.change_circuit(|circuit| circuit.trip(cause, now));
    }

    pub fn forget_waiting(&mut self) {
        self.waiting.clear();
    }

    pub fn forget_suspicion(&mut self) {
        self.suspicion.clear();
    }

    /// If others got through since a handshake began, it met a lost packet or a full backlog.
    fn drop_answered(&mut self) {
        let Self { waiting, circuit, last_success, .. } = self;
        waiting.retain(|&(started, _), waiter| {
            started >= *last_success && circuit.heeds(waiter.stamp)
        });
    }
}
