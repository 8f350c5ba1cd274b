//! Listening sockets, for the proxy and the admin port alike.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use nix::libc::EAFNOSUPPORT;
use socket2::{Domain, Socket, TcpKeepalive, Type};

const BACKLOG: i32 = 4_096;
/// Out of descriptors, `accept` fails at once and for as long as that lasts.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// `replaced` are our own listeners that the new one will take over from. One of them may overlap
/// it, as when a port moves from 127.0.0.1 to 0.0.0.0. Linux allows that only between sockets with
/// `SO_REUSEPORT`, which is set just for this moment, or a second agent could share the port unseen.
pub fn tcp(address: SocketAddr, replaced: &[&Socket]) -> io::Result<Socket> {
    let share = |sockets: &[&Socket], on| sockets.iter().try_for_each(|it| it.set_reuse_port(on));
    share(replaced, true)?;
    let listener = bind(address, !replaced.is_empty());
    share(replaced, false)?;
    listener.and_then(|listener| share(&[&listener], false).map(|()| listener))
}

fn bind(address: SocketAddr, shared: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None);
    // `[::]` means every address that this machine has, of whichever family.
    let is_everywhere = address.ip() == Ipv6Addr::UNSPECIFIED;
    let socket = match socket {
        Err(error) if is_everywhere && error.raw_os_error() == Some(EAFNOSUPPORT) => {
            return bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), shared);
        }
        socket => socket?,
    };
    if is_everywhere {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(shared)?;
    // Accepted sockets inherit both.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// The next connection. Waiting clients stay in the backlog while there is no descriptor for them.
pub async fn accept<T>(try_accept: impl AsyncFn() -> io::Result<T>) -> T {
    let mut failures = 0_u32;
    loop {
        match try_accept().await {
            Ok(connection) => return connection,
            Err(error) => {
                failures += 1;
                if failures == 50 {
                    tracing::warn!("cannot accept connections: {error}");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
