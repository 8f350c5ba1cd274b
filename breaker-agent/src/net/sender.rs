//! The sending end of an HTTP connection to an endpoint, in either version.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    os::fd::RawFd,
    pin::Pin,
    rc::Rc,
    sync::Arc,
};

use futures_util::future::Either;
use hyper::{
    Request, Response,
    body::{Body, Bytes, Incoming},
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::spawn_local,
};

use super::{
    failure::Failure,
    metered::{Meter, Metered, Peer},
    ping::Pinger,
};

/// The limit on response headers. In HTTP/1 it is also the most that is read at a time.
const MAX_HEADER_BYTES: u32 = 256 * 1024;
/// The requests on one HTTP/2 connection, if the server allows so many.
const MAX_STREAMS: usize = 100;
/// What a server may send ahead on one stream, and so what a client that pauses makes us hold.
const STREAM_WINDOW: u32 = 512 * 1024;

pub enum Sender<B> {
    Http1(http1::SendRequest<B>, Arc<Meter>),
    /// Each request on the connection holds a clone, and so does the pool.
    Http2(http2::SendRequest<B>, Rc<Multiplexed>),
}

/// What the requests on one HTTP/2 connection share.
pub struct Multiplexed {
    /// How many streams the server allows now.
    limit: Box<dyn Fn() -> usize>,
    pub meter: Arc<Meter>,
    pub pinger: Pinger,
    /// It takes no new requests.
    pub retired: Cell<bool>,
    /// Its death has been counted.
    pub blamed: Cell<bool>,
}

impl<B> Sender<B>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Unpin + 'static,
{
    /// The connection runs in a task of its own. Its error also reaches whichever request it ends.
    pub(super) async fn start(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        socket: RawFd,
        http2: bool,
    ) -> Result<Self, Failure> {
        let meter = Arc::<Meter>::default();
        meter.set_http2(http2);
        let io = TokioIo::new(Metered::new(stream, socket, Peer::Endpoint, meter.clone()));
        let failure = |error| meter.failure(&error);
        if !http2 {
            let (sender, connection) = http1::Builder::new()
                .max_buf_size(MAX_HEADER_BYTES as usize)
                // Most requests are only a head, and `send` costs less than `writev`.
                .writev(false)
                .handshake(io)
                .await
                .map_err(failure)?;
            spawn_local(connection.with_upgrades());
            return Ok(Self::Http1(sender, meter));
        }
        let pinger = Pinger::default();
        let (sender, connection) = pinger
            .builder()
            // Until the server has said more, so that nothing queues behind its limit.
            .initial_max_send_streams(1)
            .initial_stream_window_size(STREAM_WINDOW)
            // Paused streams can then never use up the window of the others.
            .initial_connection_window_size(STREAM_WINDOW * 2 * MAX_STREAMS as u32)
            .max_send_buf_size(64 * 1024)
            .max_header_list_size(MAX_HEADER_BYTES)
            .handshake(io)
            .await
            .map_err(failure)?;
        let connection = Rc::new(RefCell::new(connection));
        let running = Rc::downgrade(&connection);
        let limit = Box::new(move || {
            running.upgrade().map_or(0, |it| it.borrow().current_max_send_streams())
        });
        spawn_local(poll_fn(move |cx| Pin::new(&mut *connection.borrow_mut()).poll(cx)));
        let (retired, blamed) = Default::default();
        Ok(Self::Http2(sender, Rc::new(Multiplexed { limit, meter, pinger, retired, blamed })))
    }

    /// Whether it will never take another request.
    pub fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender, _) => sender.is_closed(),
            Self::Http2(sender, shared) => sender.is_closed() || shared.retired.get(),
        }
    }

    /// Whether it can take a request at once. Ask the pool's own copy.
    pub fn is_ready(&self) -> bool {
        match self {
            Self::Http1(sender, _) => sender.is_ready(),
            Self::Http2(_, shared) => {
                !self.is_closed() && self.other_users() < (shared.limit)().min(MAX_STREAMS)
            }
        }
    }

    pub fn meter(&self) -> &Meter {
        match self {
            Self::Http1(_, meter) => meter,
            Self::Http2(_, shared) => &shared.meter,
        }
    }

    /// How many others hold this connection.
    pub fn other_users(&self) -> usize {
        if let Self::Http2(_, shared) = self { Rc::strong_count(shared) - 1 } else { 0 }
    }

    /// If none of the request was sent, the error gives it back.
    pub fn send(
        &mut self,
        request: Request<B>,
    ) -> impl Future<Output = Result<Response<Incoming>, TrySendError<Request<B>>>> + use<B> {
        match self {
            Self::Http1(sender, _) => Either::Left(sender.try_send_request(request)),
            Self::Http2(sender, _) => Either::Right(sender.try_send_request(request)),
        }
    }
}
