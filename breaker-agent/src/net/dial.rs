//! Opens a TCP connection to whichever of some addresses answers first (RFC 8305).

use std::{net::SocketAddr, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{net::TcpStream, time::sleep};

use super::{dialer::Dialer, failure::Failure};
use crate::timer::within;

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(250);

/// Puts `first` first and the `doubtful` last, and otherwise takes the two families in turn.
pub fn in_order(
    addresses: Vec<SocketAddr>,
    first: Option<SocketAddr>,
    doubtful: impl Fn(SocketAddr) -> bool,
) -> Vec<SocketAddr> {
    let mut seen = [0, 0];
    let rank = |address: SocketAddr| {
        let place_in_family = &mut seen[usize::from(address.is_ipv4())];
        *place_in_family += 1;
        (Some(address) != first, doubtful(address), *place_in_family, address.is_ipv4(), address)
    };
    let mut ranked: Vec<_> = addresses.into_iter().map(rank).collect();
    ranked.sort();
    ranked.into_iter().map(|(.., address)| address).collect()
}

pub async fn dial(
    dialer: &Dialer,
    addresses: &[SocketAddr],
    limit: Duration,
) -> Result<(TcpStream, SocketAddr), Failure> {
    let stagger = STAGGER.min(limit / (addresses.len() as u32 + 1));
    within(limit, race(dialer, addresses, stagger)).await.ok_or(Failure::ConnectTimeout)?
}

async fn race(
    dialer: &Dialer,
    addresses: &[SocketAddr],
    stagger: Duration,
) -> Result<(TcpStream, SocketAddr), Failure> {
    let mut waiting = addresses.iter().copied();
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
                Some((Err(error), address)) => {
                    let latest = || Some(Failure::of_connect(&error, address));
                    failure = failure.filter(Failure::is_unreachable).or_else(latest);
                }
                None => return Err(failure.unwrap_or(Failure::NoSuchName)),
            },
            () = sleep(stagger), if waiting.len() > 0 => {}
        }
    }
}
