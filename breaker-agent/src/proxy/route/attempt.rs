//! An attempt is one try at one endpoint, up to its response headers. It takes a pooled connection
//! or dials one, and sends the request again on another if only the connection was at fault.

use std::net::SocketAddr;

use breaker_core::Observation;
use tokio::time::Instant;

use super::outbound::Outbound;
use crate::{
    net::Failure,
    proxy::upstream::{
        Connection, ConnectionKind, Permit,
        exchange::{self, Error, ReceivedResponse, Resend},
    },
};

/// A request that the endpoint never saw is sent again this often. Then the endpoint is at fault.
const MAX_RESENDS: u32 = 4;

/// `address` is the one to prefer. The outcome is not reported here, unless the client hangs up first.
pub async fn attempt(
    permit: &Permit,
    outbound: &mut Outbound<'_>,
    address: Option<SocketAddr>,
    mut started: Instant,
) -> Result<ReceivedResponse, Error> {
    let (mut resends, mut may_reuse) = (0, true);
    loop {
        let error = match once(permit, outbound, address, started, may_reuse).await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        if error.resend == Resend::Unseen {
            outbound.take_back();
        }
        (resends, started) = (resends + 1, Instant::now());
        may_reuse = error.resend == Resend::Replaced;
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
    now: Instant,
    may_reuse: bool,
) -> Result<ReceivedResponse, Error> {
    let Permit { worker, endpoint, .. } = permit;
    let connector = &endpoint.connector;
    // Only HTTP/1.1 can switch protocols.
    let is_upgrade = outbound.upgrade.is_some();
    let wanted = ConnectionKind {
        address,
        http2: !is_upgrade && connector.offers_http2(outbound.call.is_some()),
    };
    let turns_to_http2 = || !wanted.http2 && !is_upgrade && connector.turn_to_http2();
    // A trial must not wait on a connection from before the outage.
    let may_reuse = may_reuse && !is_upgrade && !permit.is_trial();
    let pooled = may_reuse.then(|| worker.pools.take(endpoint, wanted, now)).flatten();
    let reused = pooled.is_some();
    let (connection, sent) = match pooled {
        Some(connection) => (connection, now),
        None => {
            let opening =
                Box::pin(Connection::open(worker.events.clone(), endpoint.clone(), wanted));
            let judge = |opened: Result<Connection, (Failure, _)>| match opened {
                Ok(_) => (Observation::Void, None),
                Err((failure, address)) => (failure.observation(), address),
            };
            let connection =
                permit.outlive_client(opening, judge).await.map_err(|(failure, address)| {
                    let resend = matches!(failure, Failure::NoProtocol) && turns_to_http2();
                    Error {
                        resend: if resend { Resend::Unseen } else { Resend::No },
                        address,
                        ..failure.into()
                    }
                })?;
            worker.pools.offer(&connection);
            (connection, Instant::now())
        }
    };
    let is_guess = connection.guessed && !reused;
    let request = outbound.request_for(endpoint, &connection.sender)?;
    let blame = outbound.blame(endpoint.policy.timeout);
    permit.release_trial_if_held_up(&blame);
    let exchange = exchange::Exchange {
        permit: permit.clone(),
        blame,
        sent,
        reused,
        stall_timeout: outbound.stall_timeout,
        is_repeatable: outbound.is_repeatable(),
        awaits_body: outbound.is_repeatable()
            && outbound.upstream.retries > 0
            && (outbound.upstream.endpoints.len() > 1 || address.is_some()),
    };
    let result = if outbound.call.is_some() {
        // A cancelled call has to reach the server, which may be holding a stream open for it.
        let (blame, address) = (exchange.blame.clone(), connection.address);
        let cancelled = || (blame.of_cancel(), Some(address));
        permit
            .end_with_client(Box::pin(exchange::run(connection, request, exchange)), cancelled)
            .await
    } else {
        let judge = |result: Result<ReceivedResponse, Error>| match result {
            Ok(answer) => (answer.observation, Some(answer.connection.address)),
            Err(error) => (error.observation, error.address),
        };
        permit.outlive_client(Box::pin(exchange::run(connection, request, exchange)), judge).await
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
