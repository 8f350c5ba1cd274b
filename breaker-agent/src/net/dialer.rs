//! Makes the agent's own sockets, which the hooks neither refuse nor observe.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use nix::libc::{EADDRNOTAVAIL, EAFNOSUPPORT, EHOSTUNREACH, ENETUNREACH};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpSocket, TcpStream};

use crate::bpf::OwnSockets;

/// Frees a tunnel or an event stream whose peer has vanished.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(15));

/// It holds nothing if there are no hooks.
#[derive(Clone)]
pub struct Dialer(pub Option<Arc<OwnSockets>>);

impl Dialer {
    pub async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.socket(address)?;
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
        socket.connect(address).await
    }

    /// Sees whether a SYN is answered. The last ACK is held back and a reset goes in its place, so
    /// the server's program sees no connection. It may log each one, or be waiting for just one.
    ///
    /// The socket is made at once, and so in the network namespace that the thread is in now.
    pub fn half_connect(
        &self,
        address: SocketAddr,
    ) -> impl Future<Output = io::Result<()>> + use<> {
        let socket = self.socket(address);
        async move {
            let socket = socket?;
            SockRef::from(&socket).set_tcp_quickack(false)?;
            SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
            socket.connect(address).await.map(drop)
        }
    }

    fn socket(&self, address: SocketAddr) -> io::Result<TcpSocket> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        if let Some(own) = &self.0 {
            own.mark(&socket).map_err(io::Error::other)?;
        }
        Ok(socket)
    }
}

/// Connecting a UDP socket asks the routing table, and sends nothing.
pub fn has_route(address: SocketAddr) -> bool {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None);
    let error = socket.and_then(|socket| socket.connect(&address.into())).err();
    let errno = error.and_then(|error| error.raw_os_error());
    !matches!(errno, Some(ENETUNREACH | EHOSTUNREACH | EADDRNOTAVAIL | EAFNOSUPPORT))
}
