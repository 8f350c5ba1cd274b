//! Turns an endpoint's answer into the client's response.

use std::{rc::Rc, sync::atomic::Ordering::Relaxed};

use hyper::{Response, StatusCode, Version, header, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::task::spawn_local;

use super::{
    client::Client,
    download::{Payload, Relay},
    exchange::Answer,
    headers, links,
    outbound::{Outbound, keep_upgrade},
    permit::Permit,
    reply,
};
use crate::{
    net::Failure,
    routes::{InFlight, Upstream},
};

pub struct Delivery {
    pub answer: Answer,
    pub permit: Permit,
    /// Its outcome has been reported already.
    pub judged: bool,
}

pub fn deliver(
    client: &Rc<Client>,
    upstream: &Upstream,
    outbound: Outbound<'_>,
    Delivery { answer, permit, judged }: Delivery,
    slot: Option<InFlight>,
) -> Response<Payload> {
    let Answer { mut response, link, observation } = answer;
    let (status, endpoint) = (response.status(), &permit.endpoint);
    if endpoint.fallback && !judged {
        upstream.counters.by_fallback.fetch_add(1, Relaxed);
    }
    *response.version_mut() = Version::HTTP_11;
    if status == StatusCode::SWITCHING_PROTOCOLS {
        let (Some(downstream), Some(protocol)) =
            (outbound.upgrade, response.headers().get(header::UPGRADE).cloned())
        else {
            let failure = Failure::Invalid("it switched protocols unasked".into());
            permit.report(&failure.observation(), Some(link.address));
            return reply::failure(&failure, Some(endpoint));
        };
        permit.report(&observation, Some(link.address));
        headers::remove_hop_by_hop(response.headers_mut());
        keep_upgrade(response.headers_mut(), protocol);
        spawn_local(tunnel(client.clone(), downstream, hyper::upgrade::on(&mut response)));
        return response.map(|_| Payload::default());
    }

    let head = response.headers_mut();
    if headers::has_hop_by_hop(head) {
        headers::remove_hop_by_hop(head);
    }
    if links::are_in(head) {
        let port = client.port.address.to_string();
        let proxy = outbound.host.as_ref().and_then(|host| host.to_str().ok()).unwrap_or(&port);
        links::rewrite(
            head,
            &endpoint.connector.location,
            &[proxy, &outbound.upstream.mount].concat(),
        );
        if let Some(path) = links::follow_up(head, proxy, outbound.path.path()) {
            upstream.affinity.remember(&path, (endpoint.id, link.address), status.is_redirection());
        }
    }
    let stall_timeout = (!headers::is_endless(head)).then_some(client.limits.stall_timeout);
    let (verdict, blame) = ((!judged).then_some(observation), outbound.into_blame());
    response.map(|body| Relay::new(body, link, permit, verdict, blame, stall_timeout, slot).into())
}

/// It holds the client, so that the connection is still counted. No trip or reload touches it.
async fn tunnel(_client: Rc<Client>, downstream: OnUpgrade, upstream: OnUpgrade) {
    if let Ok((downstream, upstream)) = tokio::try_join!(downstream, upstream) {
        let (mut downstream, mut upstream) = (TokioIo::new(downstream), TokioIo::new(upstream));
        // Either side ending it is the normal way for it to end.
        _ = tokio::io::copy_bidirectional(&mut downstream, &mut upstream).await;
    }
}
