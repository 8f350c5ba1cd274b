//! This module turns an endpoint's response into the client's. It rewrites the headers, and then
//! relays the body or, after a switch of protocols, joins the two connections.

use std::{rc::Rc, sync::atomic::Ordering::Relaxed, time::Duration};

use hyper::{Response, StatusCode, Version, header, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::task::spawn_local;

use super::{
    outbound::{Outbound, keep_upgrade},
    payload::Payload,
    reply,
};
use crate::{
    net::Failure,
    proxy::{
        client::Client,
        http::{headers, locations},
        upstream::{Permit, Relay, exchange::ReceivedResponse},
    },
    routes::{InFlight, Upstream},
};

/// A redirect is followed at once. Its target may be a busy path, which must not stay on one endpoint.
const AFTER_REDIRECT: Duration = Duration::from_secs(5);
/// Any other `Location` names something that was created, and that may exist only on that server.
const AFTER_CREATION: Duration = Duration::from_secs(600);

/// A response that is to go to the client.
pub struct Delivery {
    pub answer: ReceivedResponse,
    pub permit: Permit,
    /// Its outcome has been reported already.
    pub judged: bool,
}

/// Builds the client's response. `slot` is held until its body ends.
pub fn deliver(
    client: &Rc<Client>,
    upstream: &Upstream,
    outbound: Outbound<'_>,
    Delivery { answer, permit, judged }: Delivery,
    slot: Option<InFlight>,
) -> Response<Payload> {
    let ReceivedResponse { mut response, connection, observation } = answer;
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
            permit.report(&failure.observation(), Some(connection.address));
            return reply::failure(&failure, Some(endpoint));
        };
        permit.report(&observation, Some(connection.address));
        headers::remove_hop_by_hop(response.headers_mut());
        keep_upgrade(response.headers_mut(), protocol);
        spawn_local(tunnel(client.clone(), downstream, hyper::upgrade::on(&mut response)));
        return response.map(|_| Payload::default());
    }

    let head = response.headers_mut();
    if headers::has_hop_by_hop(head) {
        headers::remove_hop_by_hop(head);
    }
    if locations::are_in(head) {
        let port = client.port.address.to_string();
        let proxy = outbound.host.as_ref().and_then(|host| host.to_str().ok()).unwrap_or(&port);
        locations::rewrite(head, &endpoint.connector.location, proxy);
        if let Some(path) = locations::follow_up(head, proxy, outbound.path.path()) {
            let lifetime = if status.is_redirection() { AFTER_REDIRECT } else { AFTER_CREATION };
            upstream.affinity.remember(&path, (endpoint.id, connection.address), lifetime);
        }
    }
    let stall_timeout = (!headers::is_endless(head)).then_some(client.limits.stall_timeout);
    let (verdict, blame) = ((!judged).then_some(observation), outbound.into_blame());
    response.map(|body| {
        Relay::new(body, connection, permit, verdict, blame, stall_timeout, slot).into()
    })
}

/// It holds the client, so that the connection is still counted. No trip or reload touches it.
async fn tunnel(_client: Rc<Client>, downstream: OnUpgrade, upstream: OnUpgrade) {
    if let Ok((downstream, upstream)) = tokio::try_join!(downstream, upstream) {
        let (mut downstream, mut upstream) = (TokioIo::new(downstream), TokioIo::new(upstream));
        // Either side ending it is the normal way for it to end.
        _ = tokio::io::copy_bidirectional(&mut downstream, &mut upstream).await;
    }
}
