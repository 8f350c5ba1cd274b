//! A request's way through the pool: which endpoint gets it, and when it moves to another.

use std::{
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use breaker_core::Observation;
use hyper::{
    Request, Response, StatusCode, Version,
    body::Incoming,
    header::{self, HeaderValue},
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use tokio::{task::spawn_local, time::Instant};

use super::{
    attempt::{Answer, attempt},
    client::Client,
    download::{Payload, Relay},
    headers,
    outbound::{Outbound, keep_upgrade},
    reply,
    ticket::Ticket,
};
use crate::{engine::Upstream, transport::Failure};

/// One of an upstream's `max_in_flight`.
pub struct Slot(Arc<Upstream>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Relaxed);
    }
}

pub async fn forward(client: &Rc<Client>, request: Request<Incoming>) -> Response<Payload> {
    let upstream = client.port.upstream.load_full();
    let routing = upstream.routing.load_full();
    let rotation = &routing.rotation;
    if rotation.turns.is_empty() {
        return reply::reject(&upstream, &routing, request.into_parts().0.headers);
    }
    let slot = match routing.config.max_in_flight {
        None => None,
        Some(most) => match upstream
            .in_flight
            .fetch_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1))
        {
            Ok(_) => Some(Slot(upstream.clone())),
            Err(_) => return reply::shed(&upstream, &routing),
        },
    };
    let mut outbound = match Outbound::new(request, &client.peer) {
        Ok(outbound) => outbound,
        Err(failure) => return reply::failure(&failure, None),
    };
    let would_reject = rotation.blocked.is_some().then_some(&upstream);
    if would_reject.is_some() {
        upstream.stops.proxy.would_stop.fetch_add(1, Relaxed);
    }

    let order = rotation.order(upstream.turn.fetch_add(1, Relaxed));
    let tickets = order.filter_map(|member| {
        Ticket::issue(&client.worker, &routing.endpoints[member.index], member.pass, would_reject)
    });
    // An endpoint's own error page says more than ours, so it outranks a later network error.
    let mut last_answer: Option<Box<(Answer, Ticket)>> = None;
    let mut last_failure = None;
    for (index, ticket) in tickets.take(routing.config.retries.saturating_add(1)).enumerate() {
        if index > 0 {
            upstream.retries.fetch_add(1, Relaxed);
        }
        let started = Instant::now();
        match attempt(&ticket, &mut outbound, client.limits.stall_timeout, started).await {
            Ok(answer) => {
                upstream.latency.observe(started.elapsed().as_secs_f64());
                if !matches!(&answer.observation, Observation::Fault(fault) if ticket.endpoint.policy.break_on.counts(fault))
                {
                    return deliver(client, outbound, answer, ticket, Judged::NotYet, slot);
                }
                ticket.report(&answer.observation);
                last_answer = Some(Box::new((answer, ticket)));
            }
            Err(error) => {
                ticket.report(&error.observation());
                if matches!(error.failure, Failure::Client(..)) {
                    return reply::failure(&error.failure, None);
                }
                last_failure = Some((error.failure, ticket.endpoint));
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
        (None, None) => reply::reject(&upstream, &upstream.routing.load(), hyper::HeaderMap::new()),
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
    ticket: Ticket,
    judged: Judged,
    slot: Option<Slot>,
) -> Response<Payload> {
    let Answer { mut response, link, observation } = answer;
    *response.version_mut() = Version::HTTP_11;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let (Some(downstream), Some(protocol)) =
            (outbound.upgrade, response.headers().get(header::UPGRADE).cloned())
        else {
            let failure = Failure::Invalid("it switched protocols unasked".into());
            ticket.report(&failure.observation());
            return reply::failure(&failure, Some(&ticket.endpoint));
        };
        ticket.report(&observation);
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
            headers::rewrite_location(text, &ticket.endpoint.connector.location, proxy)
        });
        if let Some(rewritten) = rewritten.and_then(|text| HeaderValue::try_from(text).ok()) {
            *location = rewritten;
        }
    }
    let stall_timeout = (!headers::is_endless(head)).then_some(client.limits.stall_timeout);
    let verdict = (judged == Judged::NotYet).then_some(observation);
    response.map(|body| {
        Relay::new(body, link, ticket, verdict, outbound.progress, stall_timeout, slot).into()
    })
}

/// It holds the client, so that the connection keeps its seat. No trip or reload touches it.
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
