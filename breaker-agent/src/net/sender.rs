//! The sending end of an HTTP connection to an endpoint, in either version.

use std::sync::Arc;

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
    metered::{Meter, Metered},
};
use crate::task::LocalExecutor;

/// The most that is read from an upstream at a time, which also limits its response headers.
const READ_BUFFER: usize = 256 * 1024;

pub enum Sender<B> {
    Http1(http1::SendRequest<B>, Arc<Meter>),
    Http2(http2::SendRequest<B>),
}

impl<B> Sender<B>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Unpin + 'static,
{
    /// The connection runs in a task of its own. Its error also reaches whichever request it ends.
    pub(super) async fn start(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        http2: bool,
    ) -> Result<Self, Failure> {
        let failure = |error| Failure::of_http(&error);
        if http2 {
            let (sender, connection) =
                http2::handshake(LocalExecutor, TokioIo::new(stream)).await.map_err(failure)?;
            spawn_local(connection);
            return Ok(Self::Http2(sender));
        }
        let meter = Arc::<Meter>::default();
        let (sender, connection) = http1::Builder::new()
            .max_buf_size(READ_BUFFER)
            // Most requests are only a head, and `send` costs less than `writev`.
            .writev(false)
            .handshake(TokioIo::new(Metered::new(stream, meter.clone())))
            .await
            .map_err(failure)?;
        spawn_local(connection.with_upgrades());
        Ok(Self::Http1(sender, meter))
    }

    pub fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender, _) => sender.is_closed(),
            Self::Http2(sender) => sender.is_closed(),
        }
    }

    /// Whether it can take a request at once.
    pub fn is_ready(&self) -> bool {
        match self {
            Self::Http1(sender, _) => sender.is_ready(),
            Self::Http2(sender) => sender.is_ready(),
        }
    }

    /// If none of the request was sent, the error gives it back.
    pub fn send(
        &mut self,
        request: Request<B>,
    ) -> impl Future<Output = Result<Response<Incoming>, TrySendError<Request<B>>>> + use<B> {
        match self {
            Self::Http1(sender, _) => Either::Left(sender.try_send_request(request)),
            Self::Http2(sender) => Either::Right(sender.try_send_request(request)),
        }
    }
}
