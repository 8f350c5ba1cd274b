//! A request's way through the pool: which endpoint gets it, and when it moves to another.

use std::{rc::Rc, sync::atomic::Ordering::Relaxed, time::Duration};

use breaker_core::{Fault, Observation};
use hyper::{HeaderMap, Request, Response, body::Incoming};
use tokio::time::{Instant, timeout};

use super::{
    access_log::Entry,
    attempt::attempt,
    choice::Choice,
    client::Client,
    deliver::{Delivery, deliver},
    detour,
    download::Payload,
    grpc::{self, Call},
    outbound::Outbound,
    reply,
};
use crate::{
    net::Failure,
    routes::{Route, Upstream},
};

/// A request waits at most this long for an outcome that was reported just before it.
const CATCH_UP: Duration = Duration::from_millis(100);
/// Besides its `retries`, a request may move this often among the addresses of one endpoint.
const MOVES_WITHIN_ENDPOINT: usize = 2;

pub async fn forward(client: &Rc<Client>, request: Request<Incoming>) -> Response<Payload> {
    let upstream = client.port.upstream.load_full();
    // The request after a passed trial must find the circuit closed, and the reverse.
    if upstream.has_unapplied() {
        _ = Box::pin(timeout(CATCH_UP, client.worker.events.flush())).await;
    }
    let route = upstream.route.load_full();
    let entry =
        route.config.access_log.then(|| Box::new(Entry::new(&route.config.name, client, &request)));
    let call = Call::of(request.headers());
    let mut response = if route.rotation.turns.is_empty() {
        reply::reject(&upstream, &route, client.ip, request.into_parts().0.headers)
    } else {
        match Outbound::new(request, call, client, &route.config) {
            Ok(outbound) => try_endpoints(client, &upstream, &route, outbound).await,
            Err(failure) => reply::failure(&failure, None),
        }
    };
    if let Some(entry) = entry {
        entry.finish(&response);
    }
    if let Some(text) = call.and_then(|_| response.body().own_text()).cloned() {
        let status = response.status();
        grpc::add_status(response.headers_mut(), status, &text);
        *response.body_mut() = Payload::default();
    }
    response
}

async fn try_endpoints(
    client: &Rc<Client>,
    upstream: &Upstream,
    route: &Route,
    mut outbound: Outbound<'_>,
) -> Response<Payload> {
    let (config, counters) = (&route.config, &upstream.counters);
    let slot = match config.max_in_flight.map(|most| upstream.enter(most)) {
        Some(None) => return reply::shed(upstream, route),
        slot => slot.flatten(),
    };
    if route.rotation.blocked.is_some() {
        counters.stops.proxy.would_stop.fetch_add(1, Relaxed);
    }
    config.retry_budget_percent.inspect(|&percent| counters.retry_budget.earn(percent));
    let origin = upstream.affinity.origin_of(outbound.path.path());
    let mut choice = Choice::new(&client.worker, route, counters.turn.fetch_add(1, Relaxed));
    let Some(mut permit) = choice.first(origin.map(|(endpoint, _)| endpoint)) else {
        return reply::reject(upstream, &upstream.route.load(), client.ip, HeaderMap::new());
    };
    let mut wanted = origin.filter(|&(id, _)| id == permit.endpoint.id).map(|(_, address)| address);
    let (mut retries, mut moves) = (0, 0);
    // An endpoint's own error page says more than ours, so it outranks a later network error.
    let mut last_page: Option<Box<Delivery>> = None;
    let (failure, endpoint) = loop {
        let (started, address) =
            (Instant::now(), permit.endpoint.pick_address(wanted.take(), moves > 0));
        let (sibling_works, failure) = match attempt(&permit, &mut outbound, address, started).await
        {
            Ok(answer) => {
                counters.latency.observe(started.elapsed());
                // A slow answer counts, but it is still the answer.
                let failed = matches!(&answer.observation, Observation::Fault(fault)
                    if *fault != Fault::Slow && permit.endpoint.policy.break_on.counts(fault));
                if !failed {
                    return deliver(
                        client,
                        upstream,
                        outbound,
                        Delivery { answer, permit, judged: false },
                        slot,
                    );
                }
                let sibling_works = permit.report(&answer.observation, Some(answer.link.address));
                last_page =
                    Some(Box::new(Delivery { answer, permit: permit.clone(), judged: true }));
                (sibling_works, None)
            }
            Err(error) => (permit.report(&error.observation, error.address), Some(error.failure)),
        };
        if let Some(failure @ Failure::Client(..)) = &failure {
            return reply::failure(failure, None);
        }
        if matches!(failure, Some(Failure::ConnectTimeout)) && config.endpoints.len() > 1 {
            detour::begin(&permit.endpoint, &client.worker.events);
        }
        let stays = sibling_works && config.retries > 0 && moves < MOVES_WITHIN_ENDPOINT;
        let may_retry = outbound.can_be_sent()
            && (stays || retries < config.retries)
            && (config.retry_budget_percent.is_none() || counters.retry_budget.spend());
        if may_retry && stays {
            moves += 1;
        } else if let Some(next) = may_retry.then(|| choice.after(permit.endpoint.id)).flatten() {
            (permit, retries, moves) = (next, retries + 1, 0);
        } else {
            break (failure, permit.endpoint);
        }
        counters.retries.fetch_add(1, Relaxed);
    };
    match (last_page, failure) {
        (Some(page), _) => deliver(client, upstream, outbound, *page, slot),
        (None, failure) => reply::failure(&failure.expect("it was no page"), Some(&endpoint)),
    }
}
