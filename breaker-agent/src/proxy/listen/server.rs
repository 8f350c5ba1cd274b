//! This module serves one client's connection, in HTTP/1 or HTTP/2, and hands each request to the
//! router. It returns when the client leaves, the watchdog expires, or the port has closed and the
//! last request is done.

use std::{
    convert::Infallible, future::poll_fn, os::fd::AsRawFd, pin::pin, rc::Rc,
    sync::atomic::Ordering::Relaxed, task::Poll,
};

use hyper::{
    StatusCode, Version,
    body::Body,
    header::{CONNECTION, HeaderValue},
    service::service_fn,
};
use hyper_util::{rt::TokioIo, server::conn::auto};

use super::{
    response_body::ResponseBody,
    watchdog::{Expiry, Watchdog},
};
use crate::{
    net::{Metered, Peer},
    proxy::{
        client::{Client, Serving},
        route::forward,
    },
    task::LocalExecutor,
};

/// With this many, one HTTP/2 connection costs at most what as many HTTP/1 connections would.
const MAX_STREAMS: u32 = 256;
/// What is queued for one HTTP/2 stream while its client takes nothing.
const STREAM_SEND_BUFFER: usize = 32 * 1024;

/// Serves the connection until it has ended.
pub async fn serve(client: Rc<Client>, stream: std::net::TcpStream) {
    let Ok(stream) = tokio::net::TcpStream::from_std(stream) else { return };
    let mut builder = auto::Builder::new(LocalExecutor);
    builder.http1().max_buf_size(client.limits.max_header_bytes);
    builder
        .http2()
        .max_header_list_size(client.limits.max_header_bytes as u32)
        .max_send_buf_size(STREAM_SEND_BUFFER)
        .max_concurrent_streams(MAX_STREAMS);
    let (served, socket) = (client.clone(), stream.as_raw_fd());
    let service = service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
        let http2 = request.version() == Version::HTTP_2;
        served.activity.begin_request(http2);
        served.activity.meter.set_lingering(!http2 && !request.body().is_end_stream());
        let serving = Serving(served.clone());
        // This future is large, and for HTTP/2 it would be copied several times on its way into a task.
        Box::pin(async move {
            let mut response = forward(&serving.0, request).await;
            if serving.0.port.is_leaving.load(Relaxed) {
                if http2 {
                    serving.0.close();
                } else if response.status() != StatusCode::SWITCHING_PROTOCOLS {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
            }
            Ok::<_, Infallible>(response.map(|payload| ResponseBody::new(payload, serving)))
        })
    });
    let io =
        TokioIo::new(Metered::new(stream, socket, Peer::Client, client.activity.meter.clone()));
    let mut connection = pin!(builder.serve_connection_with_upgrades(io, service));
    let mut watchdog = Watchdog::new(client.limits);
    let mut told_to_close = false;
    client.waker.set(Some(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await));
    poll_fn(|cx| {
        loop {
            // hyper has answered a malformed request already, and no error here is an upstream's.
            if connection.as_mut().poll(cx).is_ready() {
                return Poll::Ready(());
            }
            if told_to_close || !client.closing.get() {
                match std::task::ready!(watchdog.poll(cx, &client.activity)) {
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
