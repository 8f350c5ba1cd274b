//! Feeds the kernel's handshakes to address circuits, discovering addresses on the way.

use std::{net::SocketAddr, time::Duration};

use super::Breaker;
use crate::{
    Ending, Fault, Handshake, Observation, Outcome, PodId, Successes, Time,
    address::Address,
    handshake::{Pending, connect_timeout},
};

/// Discovered addresses with a circuit. Past this, the longest idle is forgotten, Closed ones first.
pub const MAX_DISCOVERED: usize = 4_096;
/// Circuits of single pods. Past this, a pod's failures are not counted.
const MAX_POD_CIRCUITS: usize = 8_192;
/// The kernel gives a handshake up after 127 s by default. One that seems older was lost sight of.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(180);

impl Breaker {
    /// A handshake is a trial that has just begun, or has had to send its SYN again.
    pub fn on_handshake_pending(&mut self, handshake: Handshake, now: Time) {
        self.advance(now);
        if let Some(address) = self.track(&handshake, true, now)
            && address.heeds(&handshake)
        {
            let due = handshake.started + address.policy().connect_timeout;
            self.pending.watch(handshake, due);
        }
    }

    /// Returns what it came to, if the address is guarded.
    pub fn on_handshake_ended(
        &mut self,
        handshake: Handshake,
        ending: Ending,
        ended: Time,
        successes: Successes,
        now: Time,
    ) -> Option<Observation> {
        self.advance(now);
        let judged = self.pending.end(handshake.id);
        let policy =
            self.addresses.get(&handshake.address).map_or(&self.discovery, Address::policy);
        let observation = match ending.observe(handshake.started, ended, policy) {
            Observation::Fault(Fault::Timeout(_)) if judged => Observation::Void,
            observation => observation,
        };
        let failed = policy.break_on.judge(&observation) == Outcome::Failure;
        let quorum = self.quorum();
        self.track(&handshake, failed, now)?.on_outcome(
            &handshake,
            &observation,
            successes,
            quorum,
            now,
        );
        Some(observation)
    }

    /// Some reports were lost, perhaps the endings of pending handshakes. Those that are still
    /// pending will say so again at their next retransmission.
    pub fn on_handshakes_lost(&mut self) {
        self.pending = Pending::default();
    }

    pub(super) fn time_pending(
        &mut self,
        now: Time,
        successes: impl Fn(SocketAddr, Option<PodId>) -> Successes,
    ) -> Vec<(SocketAddr, Observation)> {
        let quorum = self.quorum();
        let mut judged = Vec::new();
        while let Some(handshake) = self.pending.pop_due(now) {
            let Some(address) = self.addresses.get_mut(&handshake.address) else { continue };
            if !address.heeds(&handshake) || now.since(handshake.started) > LONGEST_HANDSHAKE {
                continue;
            }
            let successes = successes(handshake.address, handshake.pod);
            // If others got through since it began, it met a lost packet or a full backlog.
            let observation = if successes.latest > handshake.started {
                Observation::Void
            } else {
                Observation::Fault(connect_timeout())
            };
            address.on_outcome(&handshake, &observation, successes, quorum, now);
            address.active = now;
            self.pending.watch_again(handshake, now + address.policy().connect_timeout);
            self.dirty.addresses.insert(handshake.address);
            judged.push((handshake.address, observation));
        }
        judged
    }

    fn quorum(&self) -> usize {
        self.settings.quorum.unwrap_or(usize::MAX)
    }

    /// The handshake's address. If it is `suspect`, circuits are made for it as needed.
    fn track(&mut self, handshake: &Handshake, suspect: bool, now: Time) -> Option<&mut Address> {
        let at = handshake.address;
        let pod = match handshake.pod {
            Some(id) => Some(self.pods.get(&id)?.clone()),
            None => None,
        };
        if suspect && self.settings.discover && !self.settings.never_refuse.covers(at) {
            self.discover(at, now);
        }
        let address = self.addresses.get_mut(&at)?;
        if let Some(pod) = pod
            && suspect
            && !address.pods.contains_key(&pod.id)
            && self.pod_circuits < MAX_POD_CIRCUITS
        {
            address.add_pod(&pod, self.seeds.u64(..), now);
            self.pod_circuits += 1;
        }
        address.active = now;
        self.dirty.addresses.insert(at);
        Some(address)
    }

    /// Gives an unlisted address a circuit, if it has none.
    pub(super) fn discover(&mut self, at: SocketAddr, now: Time) {
        if self.addresses.contains_key(&at) {
            return;
        }
        if self.evictable.len() >= MAX_DISCOVERED
            && let Some(victim) = self.evictable.pop_until((true, Time::NEVER))
        {
            self.remove_address(victim);
        }
        let policy = self.discovery.clone();
        self.set_sampled(super::Timed::Address(at), &policy);
        self.addresses.insert(at, Address::new(policy, self.seeds.u64(..), now));
        self.evictable.set(at, Some((false, now)));
    }
}
