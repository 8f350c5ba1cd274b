//! This module chooses which endpoint a request tries first, and which after that. It is handed the
//! rotation that the model published, and returns a permit for one of its members.

use std::{cell::OnceCell, rc::Rc, sync::Arc, time::Duration};

use breaker_core::{EndpointId, Member, Pass};

use crate::{
    clock,
    proxy::upstream::{ObservedRequest, Permit, Worker},
    routes::{Endpoint, Route},
};

/// An endpoint that has just recovered starts with this share of its requests, as in Envoy.
const FIRST_SHARE: f64 = 0.1;

type Candidate = Member<Arc<Endpoint>>;

pub struct Choice<'a> {
    worker: &'a Rc<Worker>,
    route: &'a Route,
    turn: usize,
    tried: Vec<EndpointId>,
    observed: OnceCell<Rc<ObservedRequest>>,
}

impl<'a> Choice<'a> {
    /// Starts a request's choice, at place `turn` in the round robin.
    pub fn new(worker: &'a Rc<Worker>, route: &'a Route, turn: usize) -> Self {
        Self { worker, route, turn, tried: Vec::new(), observed: OnceCell::new() }
    }

    /// `wanted` goes before the rotation, as long as it is usable. `None` if other requests have
    /// taken every trial slot.
    pub fn first(&self, wanted: Option<EndpointId>) -> Option<Permit> {
        let by_id = wanted.and_then(|id| self.issue(|member| member.endpoint.id == id));
        let ramped = || {
            let ramp = self.route.config.slow_start?;
            self.issue(|member| answers(member) && takes_its_turn(member, ramp))
        };
        by_id.or_else(ramped).or_else(|| self.issue(answers)).or_else(|| self.issue(|_| true))
    }

    /// Chooses for a client's retry, which the `unanswered` endpoints have had their chance at.
    pub fn other_than(&self, unanswered: &[EndpointId]) -> Option<Permit> {
        self.issue(|member| answers(member) && !unanswered.contains(&member.endpoint.id))
    }

    /// A request that has failed once is not spent on a trial while a closed endpoint is left.
    pub fn after(&mut self, failed: EndpointId) -> Option<Permit> {
        self.tried.push(failed);
        let closed = || self.issue(|member| member.closed_since.is_some());
        self.issue(|member| answers(member) && member.closed_since.is_some())
            .or_else(closed)
            .or_else(|| self.issue(|_| true))
    }

    fn issue(&self, suits: impl Fn(&Candidate) -> bool) -> Option<Permit> {
        let rotation = &self.route.rotation;
        let mut left = rotation
            .order(self.turn)
            .filter(|member| suits(member) && !self.tried.contains(&member.endpoint.id));
        left.find_map(|member| Permit::issue(self.worker, member, || self.observed(member)))
    }

    fn observed(&self, Member { endpoint, .. }: &Candidate) -> Rc<ObservedRequest> {
        let first = || {
            let mut all = self.route.rotation.order(0);
            let has_alternative = all.any(|member| matches!(member.pass, Pass::Free(_)));
            Rc::new(ObservedRequest::new(&self.worker.events, endpoint, has_alternative))
        };
        self.observed.get_or_init(first).clone()
    }
}

fn answers(member: &Candidate) -> bool {
    !member.avoided
}

/// Over `ramp`, an endpoint that has recovered takes more and more of its turns.
fn takes_its_turn(member: &Candidate, ramp: Duration) -> bool {
    member.closed_since.is_none_or(|since| {
        since.0 == 0
            || fastrand::f64() < clock::now().since(since).div_duration_f64(ramp).max(FIRST_SHARE)
    })
}
