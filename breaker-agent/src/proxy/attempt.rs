//! One try at one endpoint, up to its response headers.

use std::net::SocketAddr;

use breaker_core::Observation;
use tokio::time::Instant;

use super::{
    exchange::{self, Answer, Error, Resend},
    outbound::Outbound,
    permit::Permit,
    pool::{Link, Wanted},
};
use crate::net::Failure;

/// A request that the endpoint never saw is sent again this often. Then the endpoint is at fault.
const MAX_RESENDS: u32 = 4;

/// `address` is the one to prefer. The outcome is not reported here, unless the client hangs up first.
pub async fn attempt(
    permit: &Permit,
    outbound: &mut Outbound<'_>,
    address: Option<SocketAddr>,
    started: Instant,
) -> Result<Answer, Error> {
    let mut resends = 0;
    loop {
        let error = match once(permit, outbound, address, started, resends == 0).await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        if error.resend == Resend::Unseen {
            outbound.take_back();
        }
        resends += 1;
        if error.resend == Resend::No || !outbound.can_be_sent() {
            return Err(error);
        }
        if resends > MAX_RESENDS {
            return Err(Error { observation: error.failure.observation(), ..error });
        }
        // The one request that a dead connection is counted on is sent again like the others.
        if error.observation != Observation::Void {
            permit.report(&error.observation, error.address);
        }
    }
}

async fn once(
    permit: &Permit,
    outbound: &mut Outbound<'_>,
    address: Option<SocketAddr>,
    started: Instant,
    may_reuse: bool,
) -> Result<Answer, Error> {
    let Permit { worker, endpoint, .. } = permit;
    let connector = &endpoint.connector;
    // Only HTTP/1.1 can switch protocols.
    let is_upgrade = outbound.upgrade.is_some();
    let wanted =
        Wanted { address, http2: !is_upgrade && connector.offers_http2(outbound.call.is_some()) };
    let turns_to_http2 = || !wanted.http2 && !is_upgrade && connector.turn_to_http2();
    // A trial must not wait on a connection from before the outage.
    let may_reuse = may_reuse && !is_upgrade && !permit.is_trial();
    let pooled = may_reuse.then(|| worker.pools.take(endpoint, wanted, started)).flatten();
    let reused = pooled.is_some();
    let (link, sent) = match pooled {
        Some(link) => (link, started),
        None => {
            let opening = Box::pin(Link::open(worker.events.clone(), endpoint.clone(), wanted));
            let judge = |opened: Result<Link, (Failure, _)>| match opened {
                Ok(_) => (Observation::Void, None),
                Err((failure, address)) => (failure.observation(), address),
            };
            let link =
                permit.outlive_client(opening, judge).await.map_err(|(failure, address)| {
                    let resend = matches!(failure, Failure::NoProtocol) && turns_to_http2();
                    Error {
                        resend: if resend { Resend::Unseen } else { Resend::No },
                        address,
                        ..failure.into()
                    }
                })?;
            worker.pools.offer(&link);
            (link, Instant::now())
        }
    };
    let is_guess = link.guessed && !reused;
    let request = outbound.request_for(endpoint, &link.sender)?;
    let blame = outbound.blame(endpoint.policy.timeout);
    permit.release_trial_if_held_up(&blame);
    let terms = exchange::Terms {
        permit: permit.clone(),
        blame,
        sent,
        reused,
        stall_timeout: outbound.stall_timeout,
    };
    let result = if outbound.call.is_some() {
        // A cancelled call has to reach the server, which may be holding a stream open for it.
        let (blame, address) = (terms.blame.clone(), link.address);
        let cancelled = || (blame.of_cancel(), Some(address));
        permit.end_with_client(Box::pin(exchange::run(link, request, terms)), cancelled).await
    } else {
        let judge = |result: Result<Answer, Error>| match result {
            Ok(answer) => (answer.observation, Some(answer.link.address)),
            Err(error) => (error.observation, error.address),
        };
        permit.outlive_client(Box::pin(exchange::run(link, request, terms)), judge).await
    };
    result.map_err(|error| match error.failure {
        Failure::Invalid(_) | Failure::Broken(_) if is_guess && turns_to_http2() => Error {
            observation: Observation::Void,
            resend: error.resend.max(Resend::IfHarmless),
            ..error
        },
        _ => error,
    })
}
