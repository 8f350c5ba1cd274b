//! The one record of an address's health in one scope. `docs/circuits.md` states the rules.
//!
//! curl, git and cargo make too few connections to trip a circuit by their endings alone, so
//! waiting counts too. Counting each waiting handshake was rejected: a crowd would trip the circuit
//! in a blip that all of them would have outlasted, and says no more about the length of an outage
//! than a lone client does.
//!
//! One lost SYN and one stalled connection are too weak to count at all. Each is only a reason for
//! the agent to dial, and trips the circuit if it has lasted and every one of those dials has failed.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    dials::{Dial, Dials},
    silence::Silence,
};
use crate::{
    Cause, Circuit, Ending, Fault, Handshake, Observation, Outcome, Policy, Stamp, State,
    Successes, Time,
};

/// Only the oldest waiting handshake is ever counted. The others are kept to take its place, and
/// one that is left out reports itself again at its next retransmission.
const MAX_WAITING: usize = 64;
/// A firewall may drop the agent's dials alone. So they stand in for clients' trials only for this
/// long after each opening.
const LONGEST_STAND_IN: Duration = Duration::from_secs(90);
/// Dials begin this long before a waiting handshake could be cut. With the default settings they
/// come at 8.5 s and 9.5 s, and see the end of an outage that the client, whose next SYN is not due
/// yet, would outlast.
const HANDSHAKE_LEAD: Duration = Duration::from_millis(1_500);
/// Dials begin this long before a stall could trip the circuit, so that a few have to fail.
const STALL_LEAD: Duration = Duration::from_secs(5);
/// And go on for so long after it is due to be cut, since the cut itself takes a moment.
const STALL_LAG: Duration = Duration::from_secs(3);
/// The dials for a stall end once so many were answered.
const ENOUGH_ANSWERS: u32 = 3;

#[derive(Clone, Debug)]
pub(crate) struct Health {
    circuit: Circuit,
    /// By start and id. Each of them could still change the circuit.
    waiting: BTreeMap<(Time, u64), Waiter>,
    /// When the waiting handshakes last counted as a failure.
    last_counted: Time,
    /// The first handshake that has lost a SYN or failed since the last success, where its clients
    /// could be steered. The agent dials in the place of those that it sends elsewhere.
    lost: Option<(Time, Fault)>,
    stall: Option<Stall>,
    silence: Silence,
    dials: Dials,
    /// Clients may be steered to it, and nobody has reached it since that became likely.
    is_unverified: bool,
    last_success: Time,
    /// When the agent's dial last failed, unless one has got through since.
    dial_failed: Option<Time>,
    /// When a dial last failed after an earlier one, in the same stall, had been answered.
    found_lossy: Time,
    /// The address has come back, and the other scopes have not been told.
    has_recovered: bool,
    /// When a client was last reported.
    active: Time,
}

#[derive(Clone, Debug)]
struct Waiter {
    stamp: Stamp,
    /// Its waiting has been counted, so a slow ending adds nothing.
    counted: bool,
}

/// The oldest of the connections that have stalled.
#[derive(Clone, Copy, Debug)]
struct Stall {
    since: Time,
    answered_dials: u32,
}

impl Health {
    /// A record with a Closed circuit, and no evidence.
    pub fn new(policy: Arc<Policy>, seed: u64, now: Time) -> Self {
        Self {
            circuit: Circuit::new(policy, seed, now),
            waiting: BTreeMap::new(),
            last_counted: Time::default(),
            lost: None,
            stall: None,
            silence: Silence::default(),
            dials: Dials::default(),
            is_unverified: false,
            last_success: Time::default(),
            dial_failed: None,
            found_lossy: Time::default(),
            has_recovered: false,
            active: now,
        }
    }

    /// The circuit that its evidence feeds.
    pub fn circuit(&self) -> &Circuit {
        &self.circuit
    }

    /// Changes the circuit, and brings the rest of the record in step with that.
    pub fn change_circuit(&mut self, now: Time, change: impl FnOnce(&mut Circuit)) {
        let before = self.circuit.opened_at();
        change(&mut self.circuit);
        match (before, self.circuit.opened_at()) {
            (None, Some(_)) => self.dials.on_trouble(now),
            (Some(_), None) => self.has_recovered = true,
            _ => {}
        }
        // Dials that time out put the trials off already, each for as long as it is fresh. With a
        // backoff on top, callers would be refused on old evidence.
        let policy = self.circuit.policy();
        if self.circuit.opened_at() != before
            && policy.recheck
            && self.tripped_by().is_some_and(Fault::is_timeout)
        {
            self.circuit.advance_trials(now + policy.reset_timeout);
        }
        // If others got through since a handshake began, it met a lost packet or a full backlog.
        let Self { waiting, circuit, last_success, .. } = self;
        waiting.retain(|&(started, _), waiter| {
            started >= *last_success && circuit.heeds(waiter.stamp)
        });
    }

    /// The fault behind the circuit's state, while it has tripped.
    pub fn tripped_by(&self) -> Option<&Fault> {
        self.circuit.opened_at().and(self.circuit.cause().fault())
    }

    /// Whether silent connections have tripped it, which no handshake can undo.
    pub fn is_frozen(&self) -> bool {
        self.tripped_by() == Some(&Fault::Silence)
    }

    /// From when the evidence against the address is too old to keep anybody away. Every caller is
    /// a trial then, so that a burst which comes long after an outage loses nobody.
    pub fn stale_from(&self) -> Option<Time> {
        let (policy, trials_from) = (self.circuit.policy(), self.circuit.trials_from()?);
        self.circuit.opened_at()?;
        // A frozen server passes the kernel's trial, a handshake, at once. So there is no slot to hold.
        let last_evidence = trials_from.max(self.dial_failed.unwrap_or_default());
        let grace = policy.reset_timeout.max(policy.connect_timeout);
        (self.is_frozen().then_some(trials_from)).or(policy.recheck.then(|| last_evidence + grace))
    }

    /// When a client was last reported.
    pub fn active(&self) -> Time {
        self.active
    }

    /// When a client or the agent last got through.
    pub fn last_success(&self) -> Time {
        self.last_success
    }

    /// What the first handshake in trouble has met, if its successors could be steered.
    pub fn lost(&self) -> Option<&Fault> {
        self.lost.as_ref().map(|(_, fault)| fault)
    }

    /// Since when, if it has.
    pub fn lost_since(&self) -> Option<Time> {
        self.lost.as_ref().map(|&(since, _)| since)
    }

    /// Whether the agent's last dial has failed, with no success after it.
    pub fn dials_fail(&self) -> bool {
        self.dial_failed.is_some_and(|failed| failed > self.last_success)
    }

    /// Whether one of the agent's dials has failed after that time, with none answered since.
    pub fn dial_failed_since(&self, time: Time) -> bool {
        self.dial_failed >= Some(time)
    }

    /// Whether the agent's dials have shown the path to lose packets, after that time.
    pub fn is_lossy_since(&self, time: Time) -> bool {
        self.found_lossy > time
    }

    /// Whether it has to be reached before clients are steered to it.
    pub fn is_unverified(&self) -> bool {
        self.is_unverified
    }

    /// Asks for a dial that shows the address to be fit to steer to, or takes that back.
    pub fn set_unverified(&mut self, is_unverified: bool, now: Time) {
        if is_unverified && !self.is_unverified {
            self.dials.on_trouble(now);
        }
        self.is_unverified = is_unverified;
    }

    /// An endpoint that resolves to it has opened for want of a connection.
    pub fn on_endpoint_unreachable(&mut self, now: Time) {
        self.active = now;
        self.dials.on_trouble(now);
    }

    /// When time alone next changes the circuit, or the rule that follows from it.
    pub fn deadline(&self, now: Time) -> Option<Time> {
        let stale = self.stale_from().filter(|&from| now < from && from != Time::NEVER);
        self.circuit.deadline(now).into_iter().chain(stale).min()
    }

    /// When the waiting handshakes next count as a failure.
    pub fn due(&self) -> Option<Time> {
        let since = self.waiting_since()?.max(self.last_counted);
        Some(since + self.circuit.policy().connect_timeout)
    }

    fn waiting_since(&self) -> Option<Time> {
        self.waiting.first_key_value().map(|(&(started, _), _)| started)
    }

    /// Takes in the handshakes that succeeded without the agent being told.
    pub fn on_successes(&mut self, successes: Successes, now: Time) {
        self.note_success(successes.latest);
        self.change_circuit(now, |circuit| circuit.on_successes(successes.total, now));
    }

    fn note_success(&mut self, at: Time) {
        self.last_success = self.last_success.max(at);
        self.lost.take_if(|&mut (since, _)| since < at);
    }

    /// A handshake is a trial that has just begun, or has had to send its SYN again.
    pub fn on_pending(&mut self, handshake: &Handshake, now: Time) {
        self.active = now;
        let waiter = Waiter { stamp: handshake.stamp, counted: false };
        self.waiting.entry((handshake.started, handshake.id)).or_insert(waiter);
        self.change_circuit(now, |_| {});
        if self.waiting.len() > MAX_WAITING {
            self.waiting.pop_last();
        }
    }

    /// Counts the waiting handshakes as one failure if that is due, and says whether it was.
    pub fn count_waiting(&mut self, now: Time) -> bool {
        self.waiting.retain(|&(started, _), _| now.since(started) <= Handshake::LONGEST);
        let is_due = self.due().is_some_and(|due| due <= now);
        let Some(oldest) = self.waiting.values_mut().next().filter(|_| is_due) else {
            return false;
        };
        oldest.counted = true;
        let (stamp, timeout) = (oldest.stamp, Observation::Fault(Fault::CONNECT_TIMEOUT));
        (self.last_counted, self.active) = (now, now);
        self.change_circuit(now, |circuit| circuit.on_outcome(stamp, &timeout, now));
        true
    }

    /// Counts how a handshake has ended. Says whether it is a timeout that adds nothing, since its
    /// waiting was counted already or a success has answered it.
    pub fn on_ended(
        &mut self,
        handshake: &Handshake,
        observation: &Observation,
        now: Time,
    ) -> bool {
        self.active = now;
        let waiter = self.waiting.remove(&(handshake.started, handshake.id));
        let is_spent =
            waiter.is_some_and(|waiter| waiter.counted) || self.last_success > handshake.started;
        let is_excused =
            is_spent && matches!(observation, Observation::Fault(fault) if fault.is_timeout());
        let is_success = *observation == Observation::Success;
        let is_void = is_excused || (is_success && self.is_frozen());
        let (stamp, heard) =
            (handshake.stamp, if is_void { &Observation::Void } else { observation });
        self.change_circuit(now, |circuit| {
            if !is_success || (stamp.trial.is_some() && circuit.heeds(stamp)) {
                circuit.on_outcome(stamp, heard, now);
            // It is in the kernel's total already, and says more only to a circuit that is open.
            } else if circuit.cause().fault().is_some_and(Fault::is_timeout) {
                circuit.recover(Cause::HandshakeCompleted, now);
            }
        });
        is_excused
    }

    /// A handshake that began at `started` has met `fault`, and its successors could be steered.
    pub fn on_lost(&mut self, started: Time, fault: Fault, now: Time) {
        self.active = now;
        if started >= self.last_success && self.lost.is_none() {
            self.lost = Some((started, fault));
            self.dials.on_trouble(now);
        }
    }

    /// Takes in since when the oldest stalled connection has stalled, if one has.
    pub fn set_stalled(&mut self, since: Option<Time>, now: Time) {
        if since != self.stall.map(|stall| stall.since) {
            self.stall = since.map(|since| Stall { since, answered_dials: 0 });
            self.active = now;
        }
    }

    /// A connection's ClientHello has gone unanswered since then. Its client `gave_up`, or still
    /// waits. Says whether that counts as one more failure.
    pub fn on_silent(&mut self, (id, since): (u64, Time), gave_up: bool, now: Time) -> bool {
        self.active = now;
        let policy = self.circuit.policy();
        let counts = self.silence.on_silent((id, since), gave_up, policy, now);
        // One that has waited since before the last opening was heard then, and speaks again when it ends.
        let is_news =
            gave_up || (counts && self.circuit.opened_at().is_none_or(|opened| opened < since));
        if let Some(first) = self.silence.verdict(policy).filter(|_| is_news) {
            let cause = Cause::Unanswered(now.since(first));
            self.change_circuit(now, |circuit| circuit.trip_or_reopen(cause, now));
        }
        counts
    }

    /// The server has answered some connection at this time.
    pub fn on_answered(&mut self, at: Time, now: Time) {
        self.silence.on_answered(at);
        if self.is_frozen() && at > self.circuit.since() {
            self.change_circuit(now, |circuit| circuit.recover(Cause::Answered, now));
        }
    }

    /// Somebody on the same path got through, without the hooks counting it.
    pub fn on_reached(&mut self, cause: Cause, now: Time) {
        self.has_recovered |= self.dials_fail();
        (self.dial_failed, self.is_unverified) = (None, false);
        self.note_success(now);
        let is_frozen = self.is_frozen();
        self.change_circuit(now, |circuit| {
            let stamp = Stamp { generation: circuit.generation(), trial: None };
            circuit.on_outcome(stamp, &Observation::Success, now);
            if !is_frozen {
                circuit.recover(cause, now);
            }
        });
    }

    /// Says whether the address has come back since this was last asked.
    pub fn take_recovery(&mut self) -> bool {
        std::mem::take(&mut self.has_recovered)
    }

    /// Forgets the waiting handshakes, whose endings may have been lost.
    pub fn forget_waiting(&mut self) {
        self.waiting.clear();
    }

    /// Forgets all that has not tripped the circuit yet.
    pub fn forget_signs(&mut self) {
        self.forget_waiting();
        (self.lost, self.silence, self.dial_failed) = Default::default();
    }

    /// The next dial that is wanted and that the budget allows. It is wanted while others'
    /// plans depend on it, and within the window `for_quorum`, whatever this record says.
    pub fn next_dial(
        &self,
        is_depended_on: bool,
        for_quorum: Option<(Time, Time)>,
        now: Time,
    ) -> Option<Dial> {
        let policy = self.circuit.policy();
        // Stalls and steering rest on the agent's own dials, so those are made whatever `recheck` says.
        let is_rechecked =
            policy.recheck || matches!(self.circuit.cause(), Cause::Confirmed { .. });
        let is_in_trouble = (self.circuit.opened_at().is_some() && is_rechecked)
            || self.lost.is_some()
            || self.is_unverified
            || is_depended_on;
        let for_trouble = self.dials.next(self.active, now).filter(|_| is_in_trouble);
        let for_handshake = self.waiting_since().filter(|_| policy.recheck).map(|since| {
            (since + policy.cut_after().saturating_sub(HANDSHAKE_LEAD), since + policy.cut_after())
        });
        let stall = self.stall.filter(|stall| stall.answered_dials < ENOUGH_ANSWERS);
        let for_stall = stall.map(|Stall { since, .. }| {
            let lasts = policy.stall_timeout.unwrap_or_default().max(policy.cut_after() * 2);
            (
                since + policy.stall_trips_after().saturating_sub(STALL_LEAD),
                since + lasts + STALL_LAG,
            )
        });
        let windows =
            for_handshake.into_iter().chain(for_stall).chain(for_quorum.filter(|_| policy.recheck));
        let all = windows.filter_map(|window| self.dials.within(window, now)).chain(for_trouble);
        all.min_by_key(|dial| (dial.due.max(now), dial.urgency)).filter(|_| !self.is_frozen())
    }

    /// The running total of the callers that were refused, steered or cut, as it was last taken in.
    pub fn turned_away(&self) -> u64 {
        self.dials.turned_away()
    }

    /// That total has risen. Each of them has saved its SYNs, which the agent may spend.
    pub fn on_turned_away(&mut self, total: u64, now: Time) {
        self.dials.on_turned_away(total, now);
    }

    /// A caller whom that total leaves out has had to do without the address, which earns the same.
    pub fn earn_dials(&mut self, now: Time) {
        self.on_turned_away(self.turned_away(), now);
    }

    /// A dial from [`Self::next_dial`] is being made.
    pub fn on_dial_began(&mut self, dial: Dial, now: Time) {
        self.dials.on_began(dial, now);
    }

    /// That dial has ended, though it may have been made from another scope.
    pub fn on_dial_ended(&mut self, now: Time) {
        self.dials.on_ended(now);
    }

    /// Takes in a dial that was made from this scope. It adds no failure of its own, and
    /// only confirms what clients have found.
    pub fn on_dialled(&mut self, ending: Ending, took: Duration, now: Time) {
        let policy = self.circuit.policy().clone();
        let observation = ending.observe(took, policy.slow_after());
        // A quick ICMP error keeps no new client waiting, but it does not end a connection.
        let is_unreachable = ending == Ending::IcmpError && self.stall.is_some();
        match policy.break_on.judge(&observation) {
            Outcome::Void => return,
            Outcome::Failure => {}
            Outcome::Alive if is_unreachable => {}
            outcome => {
                self.stall.iter_mut().for_each(|stall| stall.answered_dials += 1);
                // An address that turns the agent away is no place to steer a client to.
                let is_unverified = self.is_unverified && outcome == Outcome::Alive;
                self.on_reached(Cause::AgentReached, now);
                self.is_unverified = is_unverified;
                return;
            }
        }
        self.dial_failed = Some(now);
        if self.stall.is_some_and(|stall| stall.answered_dials > 0) {
            self.found_lossy = now;
        }
        // A host that resets a dial would reset a stalled connection too.
        let stalled = self.stall.filter(|_| ending != Ending::Reset);
        let stalled =
            stalled.map(|stall| (stall.since, policy.stall_trips_after(), Fault::Stalled));
        let lost = self.lost.clone().map(|(since, fault)| (since, policy.cut_after(), fault));
        let confirmed = stalled.into_iter().chain(lost).find_map(|(since, patience, fault)| {
            let lasted = now.since(since.max(self.last_success));
            (lasted >= patience).then_some(Cause::Confirmed { lasted, fault })
        });
        self.change_circuit(now, |circuit| {
            confirmed.into_iter().for_each(|cause| circuit.trip(cause, now));
            // A client that was admitted as a trial would only hang to learn the same.
            if let Some(opened) = circuit.opened_at()
                && ending == Ending::TimedOut
                && circuit.state(now) == State::Open
            {
                circuit
                    .postpone_trials((now + policy.reset_timeout).min(opened + LONGEST_STAND_IN));
            }
        });
    }
}
