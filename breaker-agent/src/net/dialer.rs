//! Makes the agent's own sockets, which the hooks neither refuse nor observe.

use std::{
    fs::File,
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use breaker_core::Route;
use nix::{
    libc::{EADDRNOTAVAIL, EAFNOSUPPORT, EHOSTUNREACH, ENETUNREACH, ETIMEDOUT},
    sched::{CloneFlags, setns},
};
use socket2::{Domain, SockFilter, SockRef, Socket, TcpKeepalive, Type};
use tokio::{
    net::{TcpSocket, TcpStream},
    time::{Instant, sleep},
};

use crate::bpf::{OwnSockets, sys};

/// Frees a tunnel or an event stream whose peer has vanished.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(15));

/// A classic BPF program that lets a TCP segment by only if it is a reset: it loads the byte with the
/// flags, tests the bit, and keeps all of the packet or none.
const ONLY_RESETS: [SockFilter; 4] = [
    SockFilter::new(0x30, 0, 0, 13),
    SockFilter::new(0x45, 0, 1, 0x04),
    SockFilter::new(0x06, 0, 0, u32::MAX),
    SockFilter::new(0x06, 0, 0, 0),
];
/// A dropped answer wakes nobody, so it is looked for after gaps that double between these.
const LOOK_AGAIN: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(32));

/// It holds nothing if there are no hooks.
#[derive(Clone)]
pub struct Dialer(pub Option<Arc<OwnSockets>>);

impl Dialer {
    /// Opens a connection for the proxy, a probe or the webhook.
    pub async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.socket(address)?;
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
        socket.connect(address).await
    }

    /// Sees whether a SYN is answered within `lifetime`, without the server's program ever seeing a
    /// connection. It may log each one, block the host for them, or be waiting for just one.
    ///
    /// A filter drops the answer before TCP can complete the handshake, and the socket's count of
    /// drops shows that it came. Recent kernels allow that filter only with `CAP_NET_ADMIN`. Without it
    /// the last ACK is delayed and a reset goes in its place, unless the agent is starved of CPU.
    ///
    /// The socket is made at once, and so in the network namespace that the thread is in now.
    pub fn half_connect(
        &self,
        address: SocketAddr,
        lifetime: Duration,
    ) -> impl Future<Output = io::Result<()>> + use<> {
        let socket = self.socket(address);
        async move {
            let (socket, end) = (socket?, Instant::now() + lifetime);
            if SockRef::from(&socket).attach_filter(&ONLY_RESETS).is_err() {
                SockRef::from(&socket).set_tcp_quickack(false)?;
                SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
            }
            let copy = SockRef::from(&socket).try_clone()?;
            let is_answered = async {
                let mut gap = LOOK_AGAIN.0;
                while sys::dropped_packets(&copy)? == 0 {
                    let left = end.checked_duration_since(Instant::now());
                    sleep(gap.min(left.ok_or(io::Error::from_raw_os_error(ETIMEDOUT))?)).await;
                    gap = (gap * 2).min(LOOK_AGAIN.1);
                }
                // Linux 5.10 counts a reset as dropped too, once it has acted on it.
                copy.take_error()?.map_or(Ok(()), Err)
            };
            tokio::select! {
                biased;
                failed = socket.connect(address) => failed.map(drop),
                answered = is_answered => answered,
            }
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

/// Runs `work` in a network namespace, or with `None` where the thread is. That takes `CAP_SYS_ADMIN`.
pub fn inside<T>(namespace: Option<&File>, work: impl FnOnce() -> T) -> io::Result<T> {
    let Some(namespace) = namespace else { return Ok(work()) };
    let home = File::open("/proc/thread-self/ns/net")?;
    setns(namespace, CloneFlags::CLONE_NEWNET)?;
    let result = work();
    setns(home, CloneFlags::CLONE_NEWNET)?;
    Ok(result)
}

/// The address that this host's packets to `address` come from. Connecting a UDP socket asks the
/// routing table, and sends nothing.
pub fn source_towards(address: SocketAddr) -> io::Result<IpAddr> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.connect(&address.into())?;
    Ok(UdpSocket::from(socket).local_addr()?.ip())
}

/// Whether the address is this host's own, another's, or out of reach.
pub fn route_to(address: SocketAddr) -> Route {
    match source_towards(address).map_err(|error| error.raw_os_error()) {
        Err(Some(ENETUNREACH | EHOSTUNREACH | EADDRNOTAVAIL | EAFNOSUPPORT)) => Route::Missing,
        Ok(source) if source == address.ip() || address.ip().is_loopback() => Route::Local,
        _ => Route::Remote,
    }
}

/// Whether this host has any route to the address.
pub fn has_route(address: SocketAddr) -> bool {
    route_to(address) != Route::Missing
}
