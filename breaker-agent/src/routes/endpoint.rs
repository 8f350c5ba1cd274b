//! One endpoint: how to reach it, what the model has published about it, and its counters.

use std::sync::{
    Arc,
    atomic::{
        AtomicU32, AtomicU64, AtomicUsize,
        Ordering::{Relaxed, Release},
    },
};

use breaker_core::{EndpointId, EndpointPlan, Policy, Stamp, Time, TrialSlot, UpstreamId};
use hyper::HeaderMap;

use super::{
    addresses::Addresses,
    counters::{Outcomes, UpstreamCounters},
    credentials,
};
use crate::net::Connector;

/// A reload makes a new one, with the same id and state.
pub struct Endpoint {
    pub id: EndpointId,
    pub upstream_id: UpstreamId,
    /// `name:url`
    pub target: String,
    pub fallback: bool,
    /// Whether headers that may hold a client's credentials go to it.
    pub gets_credentials: bool,
    pub policy: Arc<Policy>,
    pub connector: Arc<Connector>,
    pub upstream: Arc<UpstreamCounters>,
    pub state: Arc<EndpointState>,
}

#[derive(Default)]
pub struct EndpointState {
    generation: AtomicU32,
    pub addresses: Addresses,
    /// When the trial slot was last claimed.
    last_claim: AtomicU64,
    successes: AtomicU64,
    /// Requests still awaited for clients that have hung up.
    pub orphans: AtomicUsize,
    pub outcomes: Outcomes,
    pub probes_passed: AtomicU64,
    pub probes_failed: AtomicU64,
    /// By the state entered.
    pub transitions: [AtomicU64; 3],
    /// Connections that the kernel refused and counted under it.
    pub refused: AtomicU64,
}

impl Endpoint {
    /// Removes the headers of a request that this endpoint must not see.
    pub fn withhold_credentials(&self, headers: &mut HeaderMap) {
        if !self.gets_credentials {
            credentials::remove(headers);
        }
    }
}

impl EndpointState {
    /// Takes over what the model has planned for the endpoint.
    pub fn publish(&self, EndpointPlan { generation, addresses }: EndpointPlan) {
        self.generation.store(generation, Relaxed);
        self.addresses.publish(addresses);
    }

    /// Of the requests that race for the slot, the swap picks one.
    pub fn claim_trial(&self, slot: TrialSlot, now: Time) -> Option<Stamp> {
        // A request that is being retried may hold the terms of a generation that is over.
        let is_current = self.generation.load(Relaxed) == slot.generation;
        let claim = |last| (is_current && slot.is_free(Time(last), now)).then_some(now.0);
        self.last_claim.fetch_update(Relaxed, Relaxed, claim).ok()?;
        Some(Stamp { generation: slot.generation, trial: Some(now) })
    }

    /// The circuit takes it in with the next failure. A late one is dropped.
    pub fn count_success(&self, generation: u32) {
        if self.generation.load(Relaxed) == generation {
            self.successes.fetch_add(1, Relaxed);
        }
    }

    pub fn successes(&self) -> u64 {
        self.successes.load(Relaxed)
    }
}

/// While this lives, the upstream's route may be about to change.
pub struct Unapplied(Arc<UpstreamCounters>);

impl Unapplied {
    pub fn new(endpoint: &Endpoint) -> Self {
        endpoint.upstream.unapplied.fetch_add(1, Relaxed);
        Self(endpoint.upstream.clone())
    }
}

impl Drop for Unapplied {
    fn drop(&mut self) {
        self.0.unapplied.fetch_sub(1, Release);
    }
}
