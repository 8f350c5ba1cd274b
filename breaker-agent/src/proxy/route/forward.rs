//! This is a request's way through an upstream's pool. It makes one attempt after another, for as
//! long as the request may safely move, and returns the best response that it got.

use std::{rc::Rc, sync::atomic::Ordering::Relaxed, time::Duration};

use breaker_core::{EndpointId, Fault, Observation};
use hyper::{HeaderMap, Request, Response, StatusCode, body::Incoming};
use tokio::time::{Instant, timeout};

use super::{
    access_log::Entry,
    attempt::attempt,
    choice::Choice,
    deliver::{Delivery, deliver},
    outbound::Outbound,
    payload::Payload,
    reply,
};
use crate::{
    net::Failure,
    proxy::{
        client::Client,
        http::grpc::{self, Call},
        upstream::exchange::ReceivedResponse,
    },
    routes::{Endpoint, Route, Upstream},
};

/// A request waits at most this long for an outcome that was reported just before it.
const CATCH_UP: Duration = Duration::from_millis(100);
/// Besides its `retries`, a request may move this often among the addresses of one endpoint.
const MOVES_WITHIN_ENDPOINT: usize = 2;
/// A client that has given up is expected to try again within this time.
const CLIENT_BACKOFF: Duration = Duration::from_secs(60);

/// Answers one request, from an endpoint or with the reason why none did.
pub async fn forward(client: &Rc<Client>, request: Request<Incoming>) -> Response<Payload> {
    let upstream = client.port.upstream.load_full();
    // The request after a passed trial must find the circuit closed, and the reverse.
    if upstream.has_unapplied() {
        catch_up(client).await;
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

/// Waits for the model to take in what has been reported, but not for long.
async fn catch_up(client: &Client) {
    _ = Box::pin(timeout(CATCH_UP, client.worker.events.flush())).await;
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

    config.retry_budget_percent.inspect(|&percent| counters.retry_budget.earn(percent));
    let origin = upstream.affinity.get(outbound.path.path());
    let mut choice = Choice::new(&client.worker, route, counters.turn.fetch_add(1, Relaxed));
    let may_move =
        outbound.is_safe() && origin.is_none() && config.retries > 0 && config.endpoints.len() > 1;
    let path = may_move.then(|| outbound.path.clone());
    let unanswered = path.as_ref().and_then(|path| upstream.abandoned.take(path.as_str()));
    let elsewhere = unanswered.as_ref().and_then(|unanswered| choice.other_than(unanswered));
    let unanswered = unanswered.filter(|_| elsewhere.is_some()).unwrap_or_default();
    let Some(mut permit) = elsewhere.or_else(|| choice.first(origin.map(|(endpoint, _)| endpoint)))
    else {
        return reply::reject(upstream, &upstream.route.load(), client.ip, HeaderMap::new());
    };
    let mut wanted = origin.filter(|&(id, _)| id == permit.endpoint.id).map(|(_, address)| address);
    // The addresses of the current endpoint at which the request has failed.
    let (mut retries, mut failed) = (0, Vec::new());
    // An endpoint's own error page says more than ours, so it outranks a later network error.
    let mut last_page: Option<Box<Delivery>> = None;
    let (failure, endpoint) = loop {
        let Endpoint { state, policy, .. } = &*permit.endpoint;
        let address = state.addresses.pick(wanted.take(), &failed, policy.reset_timeout);
        let started = Instant::now();
        let mut hang_up = HangUp {
            upstream,
            path: path.as_ref().map(|path| path.as_str()),
            unanswered: &unanswered,
            endpoint: permit.endpoint.id,
            counts_from: started + permit.endpoint.policy.connect_timeout,
        };
        let result = attempt(&permit, &mut outbound, address, started).await;
        hang_up.path = None;
        let (sibling_works, failure) = match result {
            Ok(answer) => {
                counters.latency.observe(started.elapsed());
                let is_worse = last_page
                    .as_ref()
                    .is_some_and(|page| is_worse(&answer, &permit.endpoint, &page.answer));
                if !is_worse && !calls_for_retry(&answer, &permit.endpoint, &outbound) {
                    let delivery = Delivery { answer, permit, judged: false };
                    return deliver(client, upstream, outbound, delivery, slot);
                }
                let sibling_works =
                    permit.report(&answer.observation, Some(answer.connection.address));
                if !is_worse {
                    last_page =
                        Some(Box::new(Delivery { answer, permit: permit.clone(), judged: true }));
                }
                (sibling_works, None)
            }
            Err(error) => (permit.report(&error.observation, error.address), Some(error.failure)),
        };
        if let Some(failure @ Failure::Client(..)) = &failure {
            return reply::failure(failure, None);
        }
        let stays = sibling_works && config.retries > 0 && failed.len() < MOVES_WITHIN_ENDPOINT;
        let may_retry = outbound.can_be_sent()
            && (stays || retries < config.retries)
            && (config.retry_budget_percent.is_none() || counters.retry_budget.spend());
        if may_retry && stays {
            failed.extend(address);
            // Whether the next failure is the whole endpoint's depends on this one being known.
            catch_up(client).await;
        } else if let Some(next) = may_retry.then(|| choice.after(permit.endpoint.id)).flatten() {
            (permit, retries, failed) = (next, retries + 1, Vec::new());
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

/// A slow answer counts as a failure, but it is still the answer. A 429 need not count, but another
/// endpoint has a rate limit of its own.
fn calls_for_retry(
    answer: &ReceivedResponse,
    endpoint: &Endpoint,
    outbound: &Outbound<'_>,
) -> bool {
    match &answer.observation {
        Observation::Fault(Fault::Slow) | Observation::Success | Observation::Void => false,
        Observation::Fault(fault) => {
            endpoint.policy.break_on.counts(fault)
                || (fault.status() == Some(429) && outbound.can_be_sent())
        }
    }
}

/// Says whether the client is better off with the `earlier` response. A 429 tells it when to come
/// back, which no other error does. And a demand for the credentials that we withheld would make it
/// think that they are wrong: git then erases them.
fn is_worse(answer: &ReceivedResponse, endpoint: &Endpoint, earlier: &ReceivedResponse) -> bool {
    let status = answer.response.status();
    let wants_credentials = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
    (earlier.response.status() == StatusCode::TOO_MANY_REQUESTS && status.as_u16() >= 400)
        || (wants_credentials && !endpoint.gets_credentials)
}

/// Notes a client that gives up during an attempt, so that its retry goes to another endpoint.
///
/// Many clients time out before the proxy does, and would meet the same hung endpoint each time.
/// Only the next request for the same path is moved, since a cancelled long poll looks the same.
struct HangUp<'a> {
    upstream: &'a Upstream,
    /// `None` once the attempt has ended, or if the request must not move.
    path: Option<&'a str>,
    /// The endpoints that the client's earlier tries waited for.
    unanswered: &'a [EndpointId],
    endpoint: EndpointId,
    /// A client that leaves before this has not given the endpoint a fair chance.
    counts_from: Instant,
}

impl Drop for HangUp<'_> {
    fn drop(&mut self) {
        if let Some(path) = self.path.filter(|_| Instant::now() >= self.counts_from) {
            let unanswered = [self.unanswered, &[self.endpoint]].concat();
            self.upstream.abandoned.remember(path, unanswered, CLIENT_BACKOFF);
        }
    }
}
