//! A request's way through the pool: which endpoint gets it, and when it moves to another.

use std::{rc::Rc, sync::atomic::Ordering::Relaxed, time::Duration};

use breaker_core::Observation;
use hyper::{
    Request, Response, StatusCode, Version,
    body::Incoming,
    header::{self, HeaderValue},
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use tokio::{
    task::spawn_local,
    time::{Instant, timeout},
};

use super::{
    attempt::{Answer, attempt},
    client::Client,
    download::{Payload, Relay},
    headers,
    outbound::{Outbound, keep_upgrade},
    permit::Permit,
    reply,
};
use crate::{net::Failure, routes::InFlight};

/// A request waits at most this long for an outcome that was reported just before it.
const CATCH_UP: Duration = Duration::from_millis(100);

pub async fn forward(client: &Rc<Client>, request: Request<Incoming>) -> Response<Payload> {
    let upstream = client.port.upstream.load_full();
    // The request after a passed trial must find the circuit closed, and the reverse.
    if upstream.has_unapplied() {
        _ = Box::pin(timeout(CATCH_UP, client.worker.events.flush())).await;
    }
    let route = upstream.route.load_full();
    let (rotation, counters) = (&route.rotation, &upstream.counters);
    if rotation.turns.is_empty() {
        return reply::reject(&upstream, &route, request.into_parts().0.headers);
    }
    let slot = match route.config.max_in_flight.map(|most| upstream.enter(most)) {
        Some(None) => return reply::shed(&upstream, &route),
        slot => slot.flatten(),
    };
    let mut outbound = match Outbound::new(request, &client.peer) {
        Ok(outbound) => outbound,
        Err(failure) => return reply::failure(&failure, None),
    };
    let would_reject = rotation.blocked.is_some();
    if would_reject {
        counters.stops.proxy.would_stop.fetch_add(1, Relaxed);
    }

    let order = rotation.order(counters.turn.fetch_add(1, Relaxed));
    let permits = order.filter_map(|member| Permit::issue(&client.worker, member, would_reject));
    // An endpoint's own error page says more than ours, so it outranks a later network error.
    let mut last_answer: Option<Box<(Answer, Permit)>> = None;
    let mut last_failure = None;
    for (index, permit) in permits.take(route.config.retries.saturating_add(1)).enumerate() {
        if index > 0 {
            counters.retries.fetch_add(1, Relaxed);
        }
        let started = Instant::now();
        match attempt(&permit, &mut outbound, client.limits.stall_timeout, started).await {
            Ok(answer) => {
                counters.latency.observe(started.elapsed().as_secs_f64());
                if !matches!(&answer.observation, Observation::Fault(fault) if permit.endpoint.policy.break_on.counts(fault))
                {
                    return deliver(client, outbound, answer, permit, Judged::NotYet, slot);
                }
                permit.report(&answer.observation);
                last_answer = Some(Box::new((answer, permit)));
            }
            Err(error) => {
                permit.report(&error.observation());
                if matches!(error.failure, Failure::Client(..)) {
                    return reply::failure(&error.failure, None);
                }
                last_failure = Some((error.failure, permit.endpoint));
            }
        }
        if !outbound.can_be_sent() {
            break;
        }
    }
    match (last_answer, last_failure) {
        (Some(last), _) => deliver(client, outbound, last.0, last.1, Judged::Already, slot),
        (None, Some((failure, endpoint))) => reply::failure(&failure, Some(&endpoint)),
        // Other requests took every trial slot.
        (None, None) => reply::reject(&upstream, &upstream.route.load(), hyper::HeaderMap::new()),
    }
}

#[derive(PartialEq)]
enum Judged {
    Already,
    NotYet,
}

fn deliver(
    client: &Rc<Client>,
    outbound: Outbound,
    answer: Answer,
    permit: Permit,
    judged: Judged,
    slot: Option<InFlight>,
) -> Response<Payload> {
    let Answer { mut response, link, observation } = answer;
    *response.version_mut() = Version::HTTP_11;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let (Some(downstream), Some(protocol)) =
            (outbound.upgrade, response.headers().get(header::UPGRADE).cloned())
        else {
            let failure = Failure::Invalid("it switched protocols unasked".into());
            permit.report(&failure.observation());
            return reply::failure(&failure, Some(&permit.endpoint));
        };
        permit.report(&observation);
        headers::remove_hop_by_hop(response.headers_mut());
        keep_upgrade(response.headers_mut(), protocol);
        spawn_local(tunnel(client.clone(), downstream, hyper::upgrade::on(&mut response)));
        return response.map(|_| Payload::default());
    }

    let head = response.headers_mut();
    if headers::has_hop_by_hop(head) {
        headers::remove_hop_by_hop(head);
    }
    if let Some(location) = head.get_mut(header::LOCATION) {
        let port = client.port.address.to_string();
        let proxy = outbound.host.as_ref().and_then(|host| host.to_str().ok()).unwrap_or(&port);
        let rewritten = str::from_utf8(location.as_bytes()).ok().and_then(|text| {
            headers::rewrite_location(text, &permit.endpoint.connector.location, proxy)
        });
        if let Some(rewritten) = rewritten.and_then(|text| HeaderValue::try_from(text).ok()) {
            *location = rewritten;
        }
    }
    let stall_timeout = (!headers::is_endless(head)).then_some(client.limits.stall_timeout);
    let verdict = (judged == Judged::NotYet).then_some(observation);
    response.map(|body| {
        Relay::new(body, link, permit, verdict, outbound.progress, stall_timeout, slot).into()
    })
}

/// It holds the client, so that the connection is still counted. No trip or reload touches it.
async fn tunnel(_client: Rc<Client>, downstream: OnUpgrade, upstream: OnUpgrade) {
    if let Ok((downstream, upstream)) = tokio::try_join!(downstream, upstream) {
        // Either side ending it is the normal way for it to end.
        _ = tokio::io::copy_bidirectional(
            &mut TokioIo::new(downstream),
            &mut TokioIo::new(upstream),
        )
        .await;
    }
}
