//! One client's connection.

use std::{
    cell::Cell,
    convert::Infallible,
    future::poll_fn,
    net::IpAddr,
    pin::pin,
    rc::Rc,
    sync::Arc,
    task::{Poll, Waker},
};

use hyper::{Version, header::HeaderValue, service::service_fn};
use hyper_util::{rt::TokioIo, server::conn::auto};

use super::{
    Port,
    download::Download,
    forward::forward,
    watchdog::{Activity, Expiry, Watchdog},
    worker::{Seat, Worker},
};
use crate::{config::Limits, task::LocalExecutor};

/// With this many, one HTTP/2 connection costs at most what as many HTTP/1 connections would.
const MAX_STREAMS: u32 = 256;

pub struct Client {
    id: u64,
    pub worker: Rc<Worker>,
    pub port: Arc<Port>,
    pub limits: Limits,
    /// Its address, for `X-Forwarded-For`.
    pub peer: HeaderValue,
    pub activity: Activity,
    closing: Cell<bool>,
    waker: Cell<Option<Waker>>,
    _seat: Seat,
}

/// A request, from its headers to the end of its response.
pub struct Serving(pub Rc<Client>);

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.activity.end_request();
    }
}

impl Client {
    pub fn new(
        id: u64,
        worker: Rc<Worker>,
        peer: IpAddr,
        port: Arc<Port>,
        limits: Limits,
        seat: Seat,
    ) -> Rc<Self> {
        let peer = peer.to_string().parse().expect("an IP address is a valid header");
        let (activity, closing, waker) = Default::default();
        let client =
            Rc::new(Self { id, worker, port, limits, peer, activity, closing, waker, _seat: seat });
        client.worker.clients.borrow_mut().insert(id, Rc::downgrade(&client));
        client
    }

    /// Ends the connection once its running requests are done.
    pub fn close(&self) {
        self.closing.set(true);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    pub async fn serve(self: Rc<Self>, stream: std::net::TcpStream) {
        let Ok(stream) = tokio::net::TcpStream::from_std(stream) else { return };
        let mut builder = auto::Builder::new(LocalExecutor);
        builder.http1().max_buf_size(self.limits.max_header_bytes);
        builder
            .http2()
            .max_header_list_size(self.limits.max_header_bytes as u32)
            .max_concurrent_streams(MAX_STREAMS);
        let client = self.clone();
        let service = service_fn(move |request: hyper::Request<_>| {
            client.activity.begin_request(request.version() == Version::HTTP_2);
            let serving = Serving(client.clone());
            async move {
                let response = forward(&serving.0, request).await;
                Ok::<_, Infallible>(response.map(|payload| Download::new(payload, serving)))
            }
        });
        let io = TokioIo::new(self.activity.observe(stream));
        let mut connection = pin!(builder.serve_connection_with_upgrades(io, service));
        let mut watchdog = Watchdog::new(self.limits);
        let mut told_to_close = false;
        self.waker.set(Some(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await));
        poll_fn(|cx| {
            loop {
                // hyper has answered a malformed request already, and no error here is an upstream's.
                if connection.as_mut().poll(cx).is_ready() {
                    return Poll::Ready(());
                }
                if told_to_close || !self.closing.get() {
                    match std::task::ready!(watchdog.poll(cx, &self.activity)) {
                        Expiry::Idle if !told_to_close => {}
                        Expiry::Idle | Expiry::Stuck => return Poll::Ready(()),
                    }
                }
                told_to_close = true;
                connection.as_mut().graceful_shutdown();
            }
        })
        .await;
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.worker.clients.borrow_mut().remove(&self.id);
    }
}
