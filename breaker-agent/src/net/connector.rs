//! How to reach one endpoint: its addresses, its TLS settings, and how a request is pointed at it.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use hyper::{
    Request, Uri, Version,
    body::{Body, Bytes},
    header::{AUTHORIZATION, HOST, HeaderValue},
    http::uri::{self, PathAndQuery},
};
use tokio::net::TcpStream;

use super::{
    dialer::Dialer,
    failure::Failure,
    name::Name,
    sender::Sender,
    tls::{Purpose, Tls},
};
use crate::{
    config::{self, Host, Location, Scheme},
    timer::within,
};

pub struct Connector {
    /// Never reused, so it can key a pool of connections.
    pub id: u64,
    pub location: Location,
    /// `None` if the host is an IP address.
    pub name: Option<Arc<Name>>,
    pub(super) dialer: Dialer,
    /// The address that answered last, which is tried first.
    pub(super) favourite: Mutex<Option<SocketAddr>>,
    host_header: HeaderValue,
    cleartext_http2: bool,
    tls: Option<Arc<Tls>>,
}

impl Connector {
    /// Makes the connectors of one upstream, which share its TLS settings.
    pub fn factory(
        upstream: &config::Upstream,
        dialer: Dialer,
    ) -> impl FnMut(&Location, Option<Arc<Name>>) -> Self {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let speaks_http = upstream.listen.is_some() || upstream.probe.is_some();
        let mut tls = None;
        move |location, name| Self {
            name,
            dialer: dialer.clone(),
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

    /// It is empty until its name is found.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let ips = match (&self.location.host, &self.name) {
            (Host::Ip(ip), _) => vec![*ip],
            (_, name) => name.as_ref().map(|name| name.ips()).unwrap_or_default(),
        };
        ips.into_iter().map(|ip| SocketAddr::new(ip, self.location.port)).collect()
    }

    /// It rises whenever the addresses may have changed.
    pub fn addresses_version(&self) -> u32 {
        self.name.as_ref().map_or(0, |name| name.version())
    }

    /// Starts HTTP on a new connection, and TLS under it if need be. TLS may take up to `timeout`.
    pub async fn handshake<B>(
        &self,
        stream: TcpStream,
        purpose: Purpose,
        timeout: Duration,
    ) -> Result<Sender<B>, Failure>
    where
        B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Unpin + 'static,
    {
        let Some(tls) = &self.tls else {
            return Sender::start(stream, self.cleartext_http2 && purpose != Purpose::Upgrade)
                .await;
        };
        let securing = tls.connect(stream, &self.location.host, purpose);
        let stream = within(timeout, securing).await.ok_or(Failure::TlsTimeout)??;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Sender::start(stream, http2).await
    }
}
