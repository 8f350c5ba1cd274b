//! Spares requests the wait for an endpoint that has just left a connect unanswered.
//!
//! A circuit opens only after several failures, and then spends a request on each trial. A job that
//! makes its requests one after another would lose `connect_timeout` for each of those. So with
//! `recheck`, requests prefer any other endpoint from the first timeout on, and the agent does the
//! waiting: it dials until it gets through, or until requests stop coming.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{task::spawn_local, time::sleep};

use crate::{event::Events, net::Failure, routes::Endpoint};

const PAUSE: Duration = Duration::from_millis(500);
/// The dials that are made with no request for the upstream in between.
const IDLE_DIALS: u32 = 120;

pub fn begin(endpoint: &Arc<Endpoint>, events: &Events) {
    let is_wanted = endpoint.policy.recheck && endpoint.policy.enabled;
    if !is_wanted || endpoint.state.is_avoided.swap(true, Relaxed) {
        return;
    }
    let (endpoint, events) = (endpoint.clone(), events.clone());
    spawn_local(async move {
        let message =
            "a connect timed out, so requests try its other endpoints first until it answers";
        events.warn(Some(endpoint.target.clone()), message.into()).await;
        let (mut requests, mut idle) = (0, 0);
        while idle < IDLE_DIALS && matches!(endpoint.dial(None).await, Err(Failure::ConnectTimeout))
        {
            let before = std::mem::replace(&mut requests, endpoint.upstream.turn.load(Relaxed));
            idle = if before == requests { idle + 1 } else { 0 };
            sleep(PAUSE).await;
        }
        endpoint.state.is_avoided.store(false, Relaxed);
    });
}
