//! Opens the admin port and the control socket, and serves their connections.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io::{self, ErrorKind},
    path::Path,
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UnixListener},
    task::spawn_local,
    time::timeout,
};

use super::{
    access::Listener,
    router::{Router, Shared},
    socket::SocketFile,
};
use crate::{
    config::{self, DEFAULT_SOCKET},
    net::listen,
    task::{self, Task},
};

/// For each listener. One more ends the oldest: making the newest wait would starve `/healthz`.
const MAX_CONNECTIONS: usize = 512;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// No admin connection lasts longer, whatever its client does.
const LIFETIME: Duration = Duration::from_secs(120);

/// Bound, but not yet serving.
pub struct Listeners {
    port: Option<std::net::TcpListener>,
    socket: Option<(std::os::unix::net::UnixListener, SocketFile)>,
    /// Why there is no admin port, though the config wants one.
    pub trouble: Option<String>,
}

impl Listeners {
    /// An agent that `guards` anything goes on without the admin port if another program has it.
    /// It does not try again, or it would take the port when that program restarts.
    pub fn open(config: &config::Admin, guards: bool) -> Result<Self> {
        let socket = match config.socket.as_deref().map(|path| (path, SocketFile::bind(path))) {
            Some((path, Err(error)))
                if path == Path::new(DEFAULT_SOCKET) && is_forbidden(&error) =>
            {
                tracing::warn!(
                    "running without a control socket, since this user cannot create {DEFAULT_SOCKET}; name another with --socket"
                );
                None
            }
            Some((_, Err(_))) if config.socket_is_optional => None,
            Some((path, result)) => Some(
                result
                    .with_context(|| format!("cannot use the control socket {}", path.display()))?,
            ),
            None => None,
        };
        let port = config.listen.map(|address| {
            listen::tcp(address, &[]).map(std::net::TcpListener::from).with_context(|| {
                format!("cannot open the admin port {address}; set admin.listen to another, or to \"off\"")
            })
        });
        match port.transpose() {
            Err(error) if guards => {
                Ok(Self { socket, port: None, trouble: Some(format!("{error:#}")) })
            }
            port => Ok(Self { socket, port: port?, trouble: None }),
        }
    }

    /// Serves until the process ends. The socket's file is removed when the result is dropped.
    pub fn serve(self, shared: Shared) -> io::Result<Option<SocketFile>> {
        let (port, (socket, file)) = (self.port, self.socket.unzip());
        if port.is_none() && socket.is_none() {
            return Ok(None);
        }
        task::spawn_thread("observe", move || {
            let router = Rc::new(Router::new(shared));
            if let Some(port) = port.map(TcpListener::from_std).transpose()? {
                tracing::info!("the admin port is http://{}", port.local_addr()?);
                let accept = async move || Ok(port.accept().await?.0);
                spawn_local(attend(router.clone(), Listener::Port, accept));
            }
            if let Some(socket) = socket.map(UnixListener::from_std).transpose()? {
                let accept = async move || Ok(socket.accept().await?.0);
                spawn_local(attend(router, Listener::Socket, accept));
            }
            Ok(std::future::pending())
        })?;
        Ok(file)
    }
}

fn is_forbidden(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
}

async fn attend<S>(router: Rc<Router>, listener: Listener, accept: impl AsyncFn() -> io::Result<S>)
where
    S: AsyncRead + AsyncWrite + Unpin + 'static,
{
    let mut connections = VecDeque::<Task>::new();
    loop {
        let stream = listen::accept(&accept).await;
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front();
        }
        connections.push_back(spawn_local(serve(router.clone(), listener, stream)).into());
    }
}

async fn serve(
    router: Rc<Router>,
    listener: Listener,
    stream: impl AsyncRead + AsyncWrite + Unpin,
) {
    let service = service_fn(|request| {
        let router = router.clone();
        async move { Ok::<_, Infallible>(router.respond(request, listener).await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(32 * 1024);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(LIFETIME / 2, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        _ = timeout(LIFETIME / 2, connection).await;
    }
}
