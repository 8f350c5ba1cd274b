//! Connections to endpoints, for the proxy and the probes alike.

mod dial;
mod failure;
mod tls;

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

pub use dial::dial;
pub use failure::Failure;
use futures_util::future::Either;
use hyper::{
    Request, Response, Uri, Version,
    body::{Body, Bytes, Incoming},
    client::conn::{TrySendError, http1, http2},
    header::{AUTHORIZATION, HOST, HeaderValue},
    http::uri::{self, PathAndQuery},
};
use hyper_util::rt::TokioIo;
use tls::Tls;
pub use tls::crypto;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    task::spawn_local,
};

use crate::{
    alarm::within,
    config::{self, Location, Scheme},
    engine::Endpoint,
    task::LocalExecutor,
};

/// The most that is read from an upstream at a time, which also limits its response headers.
const READ_BUFFER: usize = 256 * 1024;

/// How to reach one endpoint.
pub struct Connector {
    /// Never reused, so it can key a pool of connections.
    pub id: u64,
    pub location: Location,
    host_header: HeaderValue,
    cleartext_http2: bool,
    tls: Option<Arc<Tls>>,
    /// The address that answered last, which is tried first.
    favourite: Mutex<Option<SocketAddr>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Request,
    /// Only HTTP/1.1 can switch protocols.
    Upgrade,
    /// A probe with `verify = false`.
    Unverified,
}

pub enum Sender<B> {
    Http1(http1::SendRequest<B>),
    Http2(http2::SendRequest<B>),
}

impl Connector {
    /// Makes the connectors of one upstream, which share its TLS settings.
    pub fn factory(upstream: &config::Upstream) -> impl FnMut(&Location) -> Self {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let speaks_http = upstream.listen.is_some() || upstream.probe.is_some();
        let mut tls = None;
        move |location| Self {
            id: LAST_ID.fetch_add(1, Relaxed),
            location: location.clone(),
            host_header: location
                .authority
                .as_str()
                .parse()
                .expect("an authority is a valid header"),
            cleartext_http2: upstream.http2,
            tls: (speaks_http && location.scheme == Scheme::Https)
                .then(|| tls.get_or_insert_with(|| Tls::trusting(&upstream.roots)).clone()),
            favourite: Mutex::new(None),
        }
    }

    /// Whether a connector made for `upstream` would do the same as those made for `before`.
    pub fn is_alike(upstream: &config::Upstream, before: &config::Upstream) -> bool {
        let key = |upstream: &config::Upstream| {
            (upstream.http2, upstream.listen.is_some(), upstream.probe.is_some())
        };
        key(upstream) == key(before) && upstream.roots == before.roots
    }

    /// Points `request` at this endpoint. The path is only ever appended to the base, byte for byte,
    /// so nothing in a request can steer it to another host.
    pub fn address<B>(
        &self,
        request: &mut Request<B>,
        path: &PathAndQuery,
        sender: &Sender<B>,
    ) -> Result<(), Failure> {
        let Location { base, authority, scheme, .. } = &self.location;
        let too_long = |_| Failure::Client(hyper::StatusCode::URI_TOO_LONG, "the path is too long");
        let mut parts = uri::Parts::default();
        parts.path_and_query = Some(match path.as_str() {
            _ if base.is_empty() => path.clone(),
            "*" => path.clone(),
            path => format!("{base}{path}").try_into().map_err(too_long)?,
        });
        if let Sender::Http2(_) = sender {
            parts.scheme =
                Some(if *scheme == Scheme::Https { uri::Scheme::HTTPS } else { uri::Scheme::HTTP });
            parts.authority = Some(authority.clone());
            *request.version_mut() = Version::HTTP_2;
            request.headers_mut().remove(HOST);
        } else {
            request.headers_mut().insert(HOST, self.host_header.clone());
        }
        *request.uri_mut() =
            Uri::from_parts(parts).map_err(|error| Failure::Local(error.to_string()))?;
        Ok(())
    }

    /// Adds the credentials from the endpoint's URL.
    pub fn authorize<B>(&self, request: &mut Request<B>) {
        if let Some(credentials) = &self.location.authorization {
            request.headers_mut().insert(AUTHORIZATION, credentials.clone());
        }
    }
}

/// Starts HTTP, and TLS under it if need be, on a connection from [`dial`].
pub async fn handshake<B>(
    stream: TcpStream,
    endpoint: &Endpoint,
    purpose: Purpose,
) -> Result<Sender<B>, Failure>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Unpin + 'static,
{
    let connector = &endpoint.connector;
    let Some(tls) = &connector.tls else {
        return start_http(stream, connector.cleartext_http2 && purpose != Purpose::Upgrade).await;
    };
    let securing = tls.connect(stream, &connector.location.host, purpose);
    let stream =
        within(endpoint.policy.connect_timeout, securing).await.ok_or(Failure::TlsTimeout)??;
    let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    start_http(stream, http2).await
}

async fn start_http<B>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    http2: bool,
) -> Result<Sender<B>, Failure>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Unpin + 'static,
{
    let io = TokioIo::new(stream);
    // A connection's own error also reaches whichever request it ends.
    if http2 {
        let (sender, connection) =
            http2::handshake(LocalExecutor, io).await.map_err(|error| Failure::of_http(&error))?;
        spawn_local(connection);
        Ok(Sender::Http2(sender))
    } else {
        let mut builder = http1::Builder::new();
        let (sender, connection) = builder
            .max_buf_size(READ_BUFFER)
            // Most requests are only a head, and `send` costs less than `writev`.
            .writev(false)
            .handshake(io)
            .await
            .map_err(|error| Failure::of_http(&error))?;
        spawn_local(connection.with_upgrades());
        Ok(Sender::Http1(sender))
    }
}

impl<B: Body + 'static> Sender<B> {
    pub fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_closed(),
            Self::Http2(sender) => sender.is_closed(),
        }
    }

    /// Whether it can take a request at once.
    pub fn is_ready(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_ready(),
            Self::Http2(sender) => sender.is_ready(),
        }
    }

    /// If none of the request was sent, the error gives it back.
    pub fn send(
        &mut self,
        request: Request<B>,
    ) -> impl Future<Output = Result<Response<Incoming>, TrySendError<Request<B>>>> + use<B> {
        match self {
            Self::Http1(sender) => Either::Left(sender.try_send_request(request)),
            Self::Http2(sender) => Either::Right(sender.try_send_request(request)),
        }
    }
}
