//! Opens a TCP connection to whichever of an endpoint's addresses answers first (RFC 8305).

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, PoisonError},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpSocket, TcpStream},
    time::sleep,
};

use super::Failure;
use crate::{
    alarm::within,
    engine::{Endpoint, Engine, Resolution},
};

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(250);
/// Frees a tunnel or an event stream whose peer has vanished.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(15));

/// Also tells the engine that the address was reached.
pub async fn dial(
    engine: &Engine,
    endpoint: &Endpoint,
) -> Result<(TcpStream, SocketAddr), Failure> {
    let limit = endpoint.policy.connect_timeout;
    let addresses = within(limit, resolved(endpoint)).await.ok_or(Failure::ResolverDown)??;
    let addresses = in_order(&addresses, endpoint);
    let stagger = STAGGER.min(limit / (addresses.len() as u32 + 1));
    let (stream, address) =
        within(limit, race(engine, addresses, stagger)).await.ok_or(Failure::ConnectTimeout)??;
    *endpoint.connector.favourite.lock().unwrap_or_else(PoisonError::into_inner) = Some(address);
    engine.on_reached(endpoint, address);
    Ok((stream, address))
}

async fn resolved(endpoint: &Endpoint) -> Result<Arc<[SocketAddr]>, Failure> {
    let mut resolution = endpoint.live.resolution.subscribe();
    match resolution.wait_for(|resolution| *resolution != Resolution::Pending).await.as_deref() {
        Ok(Resolution::Found(addresses)) => Ok(addresses.clone()),
        Ok(Resolution::NoSuchName) => Err(Failure::NoSuchName),
        _ => Err(Failure::ResolverDown),
    }
}

/// The last to answer first, then the two families in turn, and tripped addresses last.
fn in_order(addresses: &[SocketAddr], endpoint: &Endpoint) -> Vec<SocketAddr> {
    let favourite = *endpoint.connector.favourite.lock().unwrap_or_else(PoisonError::into_inner);
    let mut seen = [0, 0];
    let mut ranked: Vec<_> = addresses
        .iter()
        .map(|&address| {
            let place_in_family = &mut seen[usize::from(address.is_ipv4())];
            *place_in_family += 1;
            (
                endpoint.live.is_tripped(address),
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
    engine: &Engine,
    addresses: Vec<SocketAddr>,
    stagger: Duration,
) -> Result<(TcpStream, SocketAddr), Failure> {
    let mut waiting = addresses.into_iter();
    let mut running = FuturesUnordered::new();
    let mut failure = None;
    loop {
        running.extend(
            waiting.next().map(|address| async move { (connect(engine, address).await, address) }),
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

async fn connect(engine: &Engine, address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
    if let Some(own) = &engine.own_sockets {
        own.mark(&socket).map_err(io::Error::other)?;
    }
    socket.connect(address).await
}
