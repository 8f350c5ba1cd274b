//! Feeds the engine the kernel's reports and the passing of time.

use std::{future::pending, sync::atomic::Ordering::Relaxed, time::Duration};

use breaker_core::{Observation, Successes, Time};

use super::{Engine, State};
use crate::{
    clock,
    kernel::{LEASE, Report, Reports},
};

const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_SAMPLE: u64 = 5;
/// Reports taken at a time, so that a flood starves neither the lease nor the admin port.
const BATCH: usize = 64;

impl Engine {
    /// Runs until it is dropped. It alone renews the lease, so if it is ever stuck, the hooks stop.
    pub async fn drive(&self, mut reports: Option<Reports>) {
        let (mut next_tick, mut ticks, mut lost) = (clock::now(), 0, 0);
        loop {
            let (backlog, alarm) = self.update(|state, now| {
                let backlog = reports.as_mut().is_some_and(|reports| state.take_reports(reports));
                let now = if reports.is_some() { clock::now() } else { now };
                if now >= next_tick {
                    (next_tick, ticks) = (now + TICK, ticks + 1);
                    state.tick(ticks, now);
                }
                // A pending handshake may be timed only once its ending cannot still be in the buffer.
                if !backlog && state.breaker.deadline().is_some_and(|deadline| deadline <= now) {
                    state.on_deadline(&mut lost, now);
                }
                state.apply_actions(now);
                state.alarm =
                    state.breaker.deadline().map_or(next_tick, |deadline| deadline.min(next_tick));
                (backlog, state.alarm)
            });
            if backlog {
                tokio::task::yield_now().await;
                continue;
            }
            let arrival = async {
                match &mut reports {
                    Some(reports) => reports.arrival().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                () = arrival => {}
                () = self.wake.notified() => {}
                () = tokio::time::sleep(alarm.since(clock::now())) => {}
            }
        }
    }
}

impl State {
    /// Says whether more may be waiting.
    fn take_reports(&mut self, reports: &mut Reports) -> bool {
        for _ in 0..BATCH {
            let Some((report, at)) = reports.pop() else { return false };
            let now = clock::now();
            if now.since(at) > LEASE {
                // The agent was frozen, and an outage from back then may be long over.
                self.breaker.on_handshakes_lost();
                continue;
            }
            self.on_report(report, at, now);
            self.apply_actions(now);
        }
        true
    }

    fn on_report(&mut self, report: Report, at: Time, now: Time) {
        match report {
            Report::Pending(handshake) => self.breaker.on_handshake_pending(handshake, now),
            Report::Refused(address, pod) => self.on_pod_refused(address, pod, now),
            Report::Ended(handshake, ending, successes) => {
                let observation =
                    self.breaker.on_handshake_ended(handshake, ending, at, successes, now);
                self.apply_actions(now);
                if let Some(observation) = observation {
                    self.count_handshake(handshake.address, &observation);
                }
            }
        }
    }

    fn count_handshake(&self, address: std::net::SocketAddr, observation: &Observation) {
        let owner = self.registry.first_of(self.breaker.endpoints_at(address));
        owner
            .map_or(&self.registry.discovered_handshakes, |(_, upstream)| &upstream.handshakes)
            .count(observation);
    }

    fn on_deadline(&mut self, lost: &mut u64, now: Time) {
        let maps = self.maps.as_ref();
        let lost_now = maps.map_or(0, |maps| maps.vitals().lost_events);
        if std::mem::replace(lost, lost_now) != lost_now {
            self.breaker.on_handshakes_lost();
        }
        let successes =
            |address, pod| maps.map_or(Successes::default(), |maps| maps.successes(address, pod));
        for (address, observation) in self.breaker.on_deadline(now, successes) {
            self.count_handshake(address, &observation);
        }
    }

    fn tick(&mut self, ticks: u64, now: Time) {
        self.renew_lease(now);
        self.journal.end_period(now);
        if let Some(maps) = &mut self.maps {
            maps.retry();
        }
        let (maps, registry) = (self.maps.as_ref(), &self.registry);
        self.breaker.sample_successes(
            now,
            |id| registry.endpoint(id).map_or(0, |endpoint| endpoint.live.successes.load(Relaxed)),
            |address, pod| maps.map_or(Successes::default(), |maps| maps.successes(address, pod)),
        );
        if ticks % TICKS_PER_SAMPLE == 1 {
            self.ledger.collect(maps);
            let listed = registry.upstreams().map(|upstream| &*upstream.stops);
            self.ledger.sample(listed.chain([&*registry.discovered]), now);
        }
    }
}
