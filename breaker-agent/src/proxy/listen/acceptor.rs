//! The acceptor takes a port's new connections, and hands them to the workers in turn. It turns
//! away those beyond `limits.max_connections`.
//!
//! It runs on the first worker. With one worker a connection then crosses no thread, and with any
//! number no client waits for the main thread, which may be busy with a reload.

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpStream},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwapOption;
use nix::sys::socket::SockFlag;
use socket2::Socket;
use tokio::{sync::oneshot, task::spawn_local};

use super::worker::{Clients, Command, WorkerHandle};
use crate::{
    bpf::sys::Readable,
    config::Limits,
    net::listen,
    proxy::{
        client::{Accepted, ConnectionCount, Port},
        route::TOO_MANY_CONNECTIONS,
    },
};

#[derive(Default)]
pub struct Acceptor {
    /// There are none until a port needs them, and then there are limits too.
    pub workers: OnceLock<Vec<WorkerHandle>>,
    pub limits: ArcSwapOption<Limits>,
    pub accepted: AtomicUsize,
    pub connections: ConnectionCount,
}

/// A port that is to be served until `closed` says otherwise.
pub struct Listening {
    pub acceptor: Arc<Acceptor>,
    pub listener: Arc<Socket>,
    pub port: Arc<Port>,
    /// It brings the port that takes this one's place, if it has only moved.
    pub closed: oneshot::Receiver<Arc<Port>>,
}

impl Listening {
    /// Begins to accept, on the first worker.
    pub fn start(self) {
        let acceptor = self.acceptor.clone();
        let start = |here| _ = spawn_local(self.run(here));
        acceptor.workers()[0].send(Command::Start(Box::new(start)));
    }

    async fn run(self, here: Clients) {
        let Self { acceptor, listener, port, closed } = self;
        let accepting = async {
            // This fails only while descriptors or memory are short, like `accept` itself.
            let ready = listen::accept(async || Readable::of(&listener)).await;
            loop {
                let next = async || ready.retry(|| accept(&listener)).await;
                acceptor.dispatch(listen::accept(next).await, &port, &here);
            }
        };
        let successor = tokio::select! {
            biased;
            successor = closed => successor.ok(),
            () = accepting => None,
        };
        // Closing a listener resets its backlog, whose clients a port that has only moved can serve.
        while let Some(successor) = &successor
            && let Ok(connection) = accept(&listener)
        {
            acceptor.dispatch(connection, successor, &here);
        }
        drop(listener);
        acceptor.workers().iter().for_each(|worker| worker.send(Command::Close(port.clone())));
    }
}

/// Tokio's own `accept` would register the socket with this thread, which may not be its worker's.
fn accept(listener: &Socket) -> io::Result<(TcpStream, SocketAddr)> {
    let (stream, peer) =
        listener.accept4((SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC).bits())?;
    Ok((stream.into(), peer.as_socket().expect("the listener is one of TCP")))
}

impl Acceptor {
    /// Returns the workers, or none if no port has needed them yet.
    pub fn workers(&self) -> &[WorkerHandle] {
        self.workers.get().map_or(&[], Vec::as_slice)
    }

    fn dispatch(
        &self,
        (mut stream, peer): (TcpStream, SocketAddr),
        port: &Arc<Port>,
        here: &Clients,
    ) {
        let has_room = |limits: &Limits| self.connections.get() < limits.max_connections;
        let Some(limits) = self.limits.load().as_deref().copied().filter(has_room) else {
            // It fits an empty socket buffer, so this cannot block.
            _ = stream.write(TOO_MANY_CONNECTIONS);
            return;
        };
        let (peer, counted) = (peer.ip().to_canonical(), self.connections.clone());
        let accepted = Accepted { peer, port: port.clone(), limits, counted };
        match self.accepted.fetch_add(1, Relaxed) % self.workers().len() {
            0 => here.serve(stream, accepted),
            turn => self.workers()[turn].send(Command::Serve(stream, accepted)),
        }
    }
}
