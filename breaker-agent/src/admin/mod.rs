//! The admin port and the control socket. They serve the same routes, and differ in who may do what.

mod access;
mod routes;
mod socket;

use std::{
    cell::Cell, convert::Infallible, io::ErrorKind, path::Path, rc::Rc, sync::Arc, time::Duration,
};

use access::Door;
use anyhow::{Context, Result};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket::Socket;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::{Semaphore, mpsc, oneshot},
    task::spawn_local,
};

use crate::{
    api::Done,
    config::{self, DEFAULT_SOCKET},
    engine::Engine,
    listen,
    task::Task,
};

/// For each door. More wait in the backlog.
const MAX_CONNECTIONS: usize = 256;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// No admin connection lasts longer, whatever its client does.
const LIFETIME: Duration = Duration::from_secs(120);

/// Asks the agent to reload, and takes its answer.
pub type ReloadRequest = oneshot::Sender<Result<Done, String>>;

/// Bound, but not yet serving.
pub struct Doors {
    port: Option<TcpListener>,
    socket: Option<Socket>,
}

pub struct Admin {
    engine: Arc<Engine>,
    reloads: mpsc::Sender<ReloadRequest>,
    pub ready: Cell<bool>,
}

impl Doors {
    pub fn open(config: &config::Admin) -> Result<Self> {
        let socket = match config.socket.as_deref().map(|path| (path, Socket::bind(path))) {
            Some((path, Err(error)))
                if path == Path::new(DEFAULT_SOCKET) && is_forbidden(&error) =>
            {
                tracing::warn!(
                    "running without a control socket, since this user cannot create {DEFAULT_SOCKET}; name another with --socket"
                );
                None
            }
            Some((path, result)) => Some(
                result
                    .with_context(|| format!("cannot use the control socket {}", path.display()))?,
            ),
            None => None,
        };
        let port = config.listen.map(|address| {
            listen::tcp(address).with_context(|| format!("cannot open the admin port {address}; set admin.listen to another, or to \"off\""))
        });
        Ok(Self { socket, port: port.transpose()? })
    }

    /// Serves until the tasks are dropped.
    pub fn serve(
        self,
        engine: Arc<Engine>,
        reloads: mpsc::Sender<ReloadRequest>,
    ) -> (Rc<Admin>, Vec<Task>) {
        let admin = Rc::new(Admin { engine, reloads, ready: Cell::new(false) });
        let mut tasks = Vec::new();
        if let Some(port) = self.port {
            if let Ok(address) = port.local_addr() {
                tracing::info!("the admin port is http://{address}");
            }
            tasks.push(
                spawn_local(
                    admin.clone().attend(Door::Port, async move || Ok(port.accept().await?.0)),
                )
                .into(),
            );
        }
        if let Some(socket) = self.socket {
            tasks.push(
                spawn_local(
                    admin.clone().attend(Door::Socket, async move || socket.accept().await),
                )
                .into(),
            );
        }
        (admin, tasks)
    }
}

fn is_forbidden(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
}

impl Admin {
    async fn attend<S>(self: Rc<Self>, door: Door, accept: impl AsyncFn() -> std::io::Result<S>)
    where
        S: AsyncRead + AsyncWrite + Unpin + 'static,
    {
        let seats = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(seat) = seats.clone().acquire_owned().await {
            let stream = listen::accept(&accept).await;
            let admin = self.clone();
            spawn_local(async move {
                let service = service_fn(|request| {
                    let admin = admin.clone();
                    async move { Ok::<_, Infallible>(admin.respond(request, door).await) }
                });
                let mut builder = http1::Builder::new();
                builder
                    .timer(TokioTimer::new())
                    .header_read_timeout(HEADER_TIMEOUT)
                    .max_buf_size(32 * 1024);
                let mut connection =
                    std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
                if tokio::time::timeout(LIFETIME / 2, &mut connection).await.is_err() {
                    connection.as_mut().graceful_shutdown();
                    _ = tokio::time::timeout(LIFETIME / 2, connection).await;
                }
                drop(seat);
            });
        }
    }
}
