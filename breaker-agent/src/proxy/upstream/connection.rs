//! This is a connection to an endpoint, as one request holds it. In HTTP/1 the request has it to
//! itself, and in HTTP/2 each request holds a handle to a shared one.

use std::{net::SocketAddr, rc::Rc, sync::Arc};

use breaker_core::Event;
use tokio::{net::TcpStream, time::Instant};

use super::liveness::Liveness;
use crate::{
    clock,
    event::Events,
    net::{Failure, Offer, Sender, in_order},
    proxy::body::Upload,
    routes::Endpoint,
    timer::PeerTimer,
};

/// The kind of connection that a request can use.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionKind {
    /// `None` if the endpoint has only one.
    pub address: Option<SocketAddr>,
    pub http2: bool,
}

/// The use of a connection for one request.
pub struct Connection {
    pub sender: Sender<Upload>,
    pub address: SocketAddr,
    /// The server agreed to no protocol, so HTTP/1.1 is a guess.
    pub guessed: bool,
    pub timer: PeerTimer,
    /// Its connector's id and its kind, which name its pool.
    pub(super) pool: (u64, ConnectionKind),
    /// When it was last handed out.
    pub(super) used: Instant,
    /// `None` in HTTP/1.
    pub(super) liveness: Option<Rc<Liveness>>,
}

impl Connection {
    /// Dials the endpoint, and makes the TLS and HTTP handshakes. The error has the address
    /// if the fault lies with that one.
    pub async fn open(
        events: Events,
        endpoint: Arc<Endpoint>,
        wanted: ConnectionKind,
    ) -> Result<Self, (Failure, Option<SocketAddr>)> {
        let (stream, address) =
            dial(&events, &endpoint, wanted.address).await.map_err(|failure| (failure, None))?;
        let offer = Offer { http2: wanted.http2, verified: true };
        let started = endpoint.connector.handshake(stream, offer, &endpoint.policy).await;
        let (sender, guessed) = started.map_err(|failure| (failure, Some(address)))?;
        let pool = (
            endpoint.connector.id,
            ConnectionKind { address: wanted.address.map(|_| address), ..wanted },
        );
        Ok(Self {
            liveness: Liveness::of(&sender),
            sender,
            address,
            guessed,
            timer: PeerTimer::default(),
            pool,
            used: Instant::now(),
        })
    }

    /// Another use of an HTTP/2 connection.
    pub(super) fn share(&self) -> Option<Self> {
        let Sender::Http2(sender, shared) = &self.sender else { return None };
        let sender = Sender::Http2(sender.clone(), shared.clone());
        Some(Self { sender, timer: PeerTimer::default(), liveness: self.liveness.clone(), ..*self })
    }
}

/// Connects to `first` or to another of the endpoint's addresses, and tells the model what that showed.
async fn dial(
    events: &Events,
    endpoint: &Endpoint,
    first: Option<SocketAddr>,
) -> Result<(TcpStream, SocketAddr), Failure> {
    let (connector, addresses) = (&endpoint.connector, &endpoint.state.addresses);
    let order =
        in_order(connector.resolve(&endpoint.policy).await?, first, |at| addresses.is_ejected(at));
    let started = clock::now();
    let dialled = connector.dial(&endpoint.policy, &order).await;
    match dialled {
        Ok((_, winner)) => {
            let outrun =
                order.iter().take_while(|&&at| at != winner).filter(|_| connector.via.is_none());
            outrun.for_each(|&at| events.report(endpoint, Event::Outrun(at)));
            events.report_reached(endpoint, winner);
        }
        Err(Failure::ConnectTimeout) => {
            events.report(endpoint, Event::Unreached(endpoint.id, started))
        }
        Err(_) => {}
    }
    dialled
}
