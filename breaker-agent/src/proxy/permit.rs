//! A request's permit to use an endpoint, and the way its outcome gets back to the circuit.

use std::{
    cell::Cell,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use breaker_core::{Event, Member, Observation, Pass, Stamp};
use futures_util::future::LocalBoxFuture;
use tokio::task::spawn_local;

use super::client::Worker;
use crate::{clock, event::Events, routes::Endpoint};

/// Requests that are still awaited after their clients hung up, for each endpoint.
const MAX_ORPHANS: usize = 64;
/// A trial that is still streaming this long after good headers has passed.
const STREAMING_TRIAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Permit {
    pub worker: Rc<Worker>,
    pub endpoint: Arc<Endpoint>,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    Plain {
        generation: u32,
    },
    Trial(Rc<Trial>),
    /// Let by only because enforcement is off. `would_reject` if it would have got a 503.
    ObserveOnly {
        would_reject: bool,
    },
}

/// However its request ends, the slot is given back.
struct Trial {
    events: Events,
    endpoint: Arc<Endpoint>,
    stamp: Cell<Option<Stamp>>,
}

impl Trial {
    fn report(&self, observation: &Observation) {
        if let Some(stamp) = self.stamp.take() {
            send(&self.events, &self.endpoint, stamp, observation);
        }
    }
}

fn send(events: &Events, endpoint: &Endpoint, stamp: Stamp, observation: &Observation) {
    let (observation, successes) = (observation.clone(), endpoint.state.successes());
    events.report(
        endpoint,
        Event::RequestEnded { endpoint: endpoint.id, stamp, observation, successes },
    );
}

impl Drop for Trial {
    fn drop(&mut self) {
        self.report(&Observation::Void);
    }
}

impl Permit {
    /// `None` if another request took the trial slot first.
    pub fn issue(
        worker: &Rc<Worker>,
        Member { endpoint, pass }: &Member<Arc<Endpoint>>,
        would_reject: bool,
    ) -> Option<Self> {
        let kind = match *pass {
            Pass::Free(generation) => Kind::Plain { generation },
            Pass::ObserveOnly => Kind::ObserveOnly { would_reject },
            Pass::Trial(slot) => match endpoint.state.claim_trial(slot, clock::now()) {
                Some(stamp) => {
                    let (events, endpoint) = (worker.events.clone(), endpoint.clone());
                    events.report(&endpoint, Event::TrialBegan(endpoint.id, stamp));
                    Kind::Trial(Rc::new(Trial { events, endpoint, stamp: Cell::new(Some(stamp)) }))
                }
                None if slot.enforced => return None,
                None => Kind::ObserveOnly { would_reject: false },
            },
        };
        Some(Self { worker: worker.clone(), endpoint: endpoint.clone(), kind })
    }

    pub fn is_trial(&self) -> bool {
        matches!(self.kind, Kind::Trial(_))
    }

    /// A long download must not keep everyone else out until it ends.
    pub fn pass_if_still_streaming(&self, observation: &Observation) {
        if let Kind::Trial(trial) = &self.kind {
            let (trial, observation) = (Rc::downgrade(trial), observation.clone());
            spawn_local(async move {
                tokio::time::sleep(STREAMING_TRIAL).await;
                trial.upgrade().inspect(|trial| trial.report(&observation));
            });
        }
    }

    pub fn report(&self, observation: &Observation) {
        let endpoint = &*self.endpoint;
        endpoint.state.outcomes.count(observation);
        match (&self.kind, observation) {
            (Kind::Trial(trial), _) => trial.report(observation),
            (&Kind::Plain { generation }, Observation::Success) => {
                endpoint.state.count_success(generation)
            }
            (&Kind::Plain { generation }, Observation::Fault(fault))
                if endpoint.policy.break_on.counts(fault) =>
            {
                send(&self.worker.events, endpoint, Stamp { generation, trial: None }, observation);
            }
            (Kind::ObserveOnly { would_reject: true }, _) if self.was_served(observation) => {
                endpoint.upstream.stops.proxy.wrongly.fetch_add(1, Relaxed);
            }
            _ => {}
        }
    }

    /// A 404 is an answer that the client would rather have had than a 503.
    fn was_served(&self, observation: &Observation) -> bool {
        match observation {
            Observation::Success => true,
            Observation::Fault(fault) => {
                fault.status().is_some() && !self.endpoint.policy.break_on.counts(fault)
            }
            Observation::Void => false,
        }
    }

    /// Awaits `work`. Clients often time out before the proxy does, so if this is dropped first,
    /// the work goes on alone, and `judge` says what it came to.
    pub async fn outlive_client<T: 'static>(
        &self,
        work: LocalBoxFuture<'static, T>,
        judge: fn(T) -> Observation,
    ) -> T {
        let mut guard = Adoption { permit: self, work: Some(work), judge };
        let result = guard.work.as_mut().expect("it was just set").await;
        guard.work = None;
        result
    }
}

struct Adoption<'a, T: 'static> {
    permit: &'a Permit,
    work: Option<LocalBoxFuture<'static, T>>,
    judge: fn(T) -> Observation,
}

impl<T> Drop for Adoption<'_, T> {
    fn drop(&mut self) {
        let Some(work) = self.work.take() else { return };
        let (permit, judge) = (self.permit.clone(), self.judge);
        let room = permit
            .endpoint
            .state
            .orphans
            .fetch_update(Relaxed, Relaxed, |count| (count < MAX_ORPHANS).then_some(count + 1));
        if room.is_err() {
            return permit.report(&Observation::Void);
        }
        spawn_local(async move {
            let observation = judge(work.await);
            permit.endpoint.state.orphans.fetch_sub(1, Relaxed);
            permit.report(&observation);
        });
    }
}
