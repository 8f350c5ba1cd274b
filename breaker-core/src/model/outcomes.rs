//! Holds what became of a handshake, or of one of the agent's own dials, against the right circuit.

use std::{net::SocketAddr, time::Duration};

use super::Model;
use crate::{
    Answer, Ending, Fault, Handshake, Observation, Outcome, PodId, Round, Scope, Successes, Time,
    address::Address, steering, suspicion::Suspicion,
};

impl Model {
    /// The address that a caller has met. If it is `suspect`, circuits are made for it as needed.
    pub(super) fn track(
        &mut self,
        at: SocketAddr,
        scope: Scope,
        suspect: bool,
        now: Time,
    ) -> Option<&mut Address> {
        if matches!(scope, Scope::Pod(pod) if !self.tables.quorum.has(pod)) {
            return None;
        }
        if suspect {
            if self.tables.discovers(at) {
                self.discover(at, now);
            }
            self.tables.addresses.add_scope(at, scope, self.seeds.u64(..), now);
        }
        self.address(at)
    }

    pub(super) fn suspect(
        &mut self,
        at: SocketAddr,
        scope: Scope,
        now: Time,
        note: impl FnOnce(&mut Suspicion),
    ) {
        self.track(at, scope, true, now).and_then(|it| it.suspect(scope, now)).map(note);
    }

    /// A pod's trouble with a Service is held against one unknown backend, and starts the dials
    /// that find it. Only when none is left is it the Service's own.
    pub(super) fn blames_a_backend(
        &mut self,
        at: SocketAddr,
        scope: Scope,
        since: Time,
        now: Time,
    ) -> bool {
        let Scope::Pod(pod) = scope else { return false };
        self.touched.extend(self.tables.cluster.doubt(at, pod, since));
        if !self.tables.is_balanced(at) || self.track(at, scope, true, now).is_none() {
            return false;
        }
        self.tables.cluster.suspect(at, pod, now);
        !self.tables.cluster.view(at, pod).is_some_and(|view| view.has_none_left(now))
    }

    /// A steered handshake bears its backend's address. That backend has a circuit in the pod's
    /// view already, and a second one as a discovered address would never see a trial.
    pub(super) fn is_left_to_a_view(&mut self, handshake: &Handshake, now: Time) -> bool {
        let Handshake { address: at, scope, started, .. } = *handshake;
        self.blames_a_backend(at, scope, started, now)
            || matches!(scope, Scope::Pod(pod) if self.tables.cluster.dials(at, pod))
                && self.tables.endpoints_at(at).next().is_none()
    }

    pub(super) fn on_dialled(
        &mut self,
        at: SocketAddr,
        pod: PodId,
        round: &Round,
        steered: u64,
        now: Time,
    ) {
        let Some(view) = self.tables.cluster.view_mut(at, pod) else { return };
        let has_answer = view.on_round(at, round, steered, now);
        if let Some(address) = self.track(at, Scope::Pod(pod), true, now).filter(|_| has_answer) {
            address.on_backend_answered(Scope::Pod(pod), now);
        }
    }

    /// One handshake in trouble is enough to steer the next, if there is somewhere to steer it.
    pub(super) fn on_lost(&mut self, handshake: &Handshake, fault: Fault, now: Time) {
        let Handshake { address: at, scope, started, .. } = *handshake;
        let counts = |it: &Address| it.policy().break_on.counts(&fault);
        if self.tables.addresses.get(at).is_some_and(counts)
            && !steering::alternatives(&self.tables, at, now).is_empty()
        {
            self.suspect(at, scope, now, |it| it.on_lost(started, fault));
        }
    }

    pub(super) fn on_ended(
        &mut self,
        handshake: &Handshake,
        ending: Ending,
        took: Duration,
        successes: Successes,
        now: Time,
    ) {
        let address = self.tables.addresses.get(handshake.address);
        let policy =
            address.map_or(self.tables.unlisted_policy(handshake.address), Address::policy);
        let observation = ending.observe(took, policy.slow_after());
        let failed = policy.break_on.judge(&observation) == Outcome::Failure;
        let Handshake { address: at, scope, .. } = *handshake;
        let is_excused = failed && self.is_left_to_a_view(handshake, now);
        let Some(address) = self.track(at, scope, failed, now) else { return };
        address.on_successes(scope, successes, now);
        let heard = if is_excused { &Observation::Void } else { &observation };
        let counted = address.on_ended(handshake, heard, now);
        let Observation::Fault(fault) = observation else { return };
        let lost = if fault.is_timeout() { Fault::CONNECT_TIMEOUT } else { fault.clone() };
        self.on_lost(handshake, lost, now);
        if !(counted && fault.is_timeout()) {
            self.planner.note_failure(handshake.address, fault);
        }
    }

    /// A failed recheck adds no failure of its own. It only confirms what clients have found.
    pub(super) fn on_rechecked(
        &mut self,
        at: SocketAddr,
        ending: Ending,
        took: Duration,
        successes: Successes,
        now: Time,
    ) {
        let Some(address) = self.tables.addresses.get_mut(at) else { return };
        self.touched.insert(at);
        address.on_successes(Scope::Shared, successes, now);
        let policy = address.policy();
        let observation = ending.observe(took, policy.slow_after());
        let outcome = policy.break_on.judge(&observation);
        let is_stalled = address.scopes().any(|(_, it)| it.suspicion().stalled_since().is_some());
        match (outcome, &observation) {
            // A quick ICMP error keeps no new client waiting, but it does not end a connection.
            (_, Observation::Fault(fault))
                if outcome == Outcome::Failure || (is_stalled && ending == Ending::IcmpError) =>
            {
                address.on_recheck_failed(fault, now);
                if let Some(cause) = self.tables.quorum.verdict(address) {
                    address.trip_shared(cause, now);
                }
                if ending == Ending::TimedOut && !self.tables.quorum.tells_pods_apart() {
                    address.stand_in_for_trial(now);
                }
            }
            (Outcome::Success, _) => address.on_agent_reached(now),
            // An address that turns the agent away is no place to steer a client to.
            (Outcome::Alive, _) => {
                let unverified = address.is_unverified();
                address.on_agent_reached(now);
                address.set_unverified(unverified);
            }
            _ => {}
        }
    }

    pub(super) fn on_asked(&mut self, at: SocketAddr, answer: Answer, now: Time) {
        let Some(address) = self.tables.addresses.get_mut(at) else { return };
        self.touched.insert(at);
        match answer {
            Answer::Came => address.on_answered(now, now),
            Answer::Missing | Answer::NoConnection => {
                address.on_unanswered(answer == Answer::Missing, now);
                if let Some(cause) = self.tables.quorum.verdict(address) {
                    address.trip_shared(cause, now);
                    address.on_unanswered(answer == Answer::Missing, now);
                }
            }
            Answer::Void => {}
        }
    }
}
