//! A request that went to an open circuit only because enforcement is off. The model is told once
//! how it ended, however many attempts it made, and so learns what enforcing would have done to it.

use std::{
    cell::{Cell, RefCell},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use breaker_core::{Observation, Time};

use crate::{
    clock,
    event::{Event, Events},
    routes::Endpoint,
};

/// The permits of one request share it, and the last of them to go sends the news.
pub struct ObservedRequest {
    events: Events,
    /// The first endpoint that it tried.
    endpoint: Arc<Endpoint>,
    /// Enforcing would have sent it to another endpoint, and not rejected it.
    has_alternative: bool,
    started: Time,
    /// What its attempts have come to, and how long those that failed have kept it waiting.
    observation: RefCell<Observation>,
    took: Cell<Duration>,
}

impl ObservedRequest {
    /// Counts the request at once, if it would have been rejected.
    pub fn new(events: &Events, endpoint: &Arc<Endpoint>, has_alternative: bool) -> Self {
        endpoint.upstream.stops.proxy.would_stop.fetch_add(u64::from(!has_alternative), Relaxed);
        Self {
            events: events.clone(),
            endpoint: endpoint.clone(),
            has_alternative,
            started: clock::now(),
            observation: RefCell::new(Observation::Void),
            took: Cell::default(),
        }
    }

    /// One of its attempts has ended.
    pub fn on_attempt(&self, observation: &Observation) {
        if *observation != Observation::Void {
            self.observation.replace(observation.clone());
            self.took.set(clock::now().since(self.started));
        }
    }
}

impl Drop for ObservedRequest {
    fn drop(&mut self) {
        let Self { endpoint, has_alternative, .. } = &*self;
        let (observation, took) = (self.observation.replace(Observation::Void), self.took.get());
        let is_wrong = !has_alternative && endpoint.policy.break_on.is_served(&observation);
        endpoint.upstream.stops.proxy.wrongly.fetch_add(is_wrong.into(), Relaxed);
        let (endpoint, has_alternative) = (endpoint.id, *has_alternative);
        self.events.offer(Event::Model(
            breaker_core::Event::Unrejected { endpoint, has_alternative, observation, took },
            None,
        ));
    }
}
