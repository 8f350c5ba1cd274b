//! Opens a TCP connection to whichever of an endpoint's addresses answers first (RFC 8305).

use std::{net::SocketAddr, sync::PoisonError, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{net::TcpStream, time::sleep};

use super::{connector::Connector, dialer::Dialer, failure::Failure, name::Answer};
use crate::timer::within;

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(250);

/// The name's first look-up, and then the handshakes, may each take up to `limit`.
pub async fn dial(
    connector: &Connector,
    limit: Duration,
    has_tripped: impl Fn(SocketAddr) -> bool,
) -> Result<(TcpStream, SocketAddr), Failure> {
    if let Some(name) = &connector.name {
        match within(limit, name.answer()).await {
            Some(Answer::Found(_)) => {}
            Some(Answer::NoSuchName) => return Err(Failure::NoSuchName),
            Some(Answer::ResolverDown) | None => return Err(Failure::ResolverDown),
        }
    }
    let favourite = || connector.favourite.lock().unwrap_or_else(PoisonError::into_inner);
    let addresses = in_order(&connector.addresses(), *favourite(), has_tripped);
    let stagger = STAGGER.min(limit / (addresses.len() as u32 + 1));
    let racing = race(&connector.dialer, addresses, stagger);
    let (stream, address) = within(limit, racing).await.ok_or(Failure::ConnectTimeout)??;
    *favourite() = Some(address);
    Ok((stream, address))
}

/// The last to answer first, then the two families in turn, and tripped addresses last.
fn in_order(
    addresses: &[SocketAddr],
    favourite: Option<SocketAddr>,
    has_tripped: impl Fn(SocketAddr) -> bool,
) -> Vec<SocketAddr> {
    let mut seen = [0, 0];
    let mut ranked: Vec<_> = addresses
        .iter()
        .map(|&address| {
            let place_in_family = &mut seen[usize::from(address.is_ipv4())];
            *place_in_family += 1;
            (
                has_tripped(address),
                Some(address) != favourite,
                *place_in_family,
                address.is_ipv4(),
                address,
            )
        })
        .collect();
    ranked.sort();
    ranked.into_iter().map(|(.., address)| address).collect()
}

async fn race(
    dialer: &Dialer,
    addresses: Vec<SocketAddr>,
    stagger: Duration,
) -> Result<(TcpStream, SocketAddr), Failure> {
    let mut waiting = addresses.into_iter();
    let mut running = FuturesUnordered::new();
    let mut failure = None;
    loop {
        running.extend(
            waiting.next().map(|address| async move { (dialer.connect(address).await, address) }),
        );
        tokio::select! {
            finished = running.next() => match finished {
                Some((Ok(stream), address)) => return Ok((stream, address)),
                // What a peer said outranks this machine's having no IPv6.
                Some((Err(error), _)) => {
                    failure = failure.filter(Failure::is_unreachable).or_else(|| Some(Failure::of_connect(&error)));
                }
                None => return Err(failure.unwrap_or(Failure::NoSuchName)),
            },
            () = sleep(stagger), if waiting.len() > 0 => {}
        }
    }
}
