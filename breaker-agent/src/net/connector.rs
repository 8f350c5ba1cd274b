//! How to reach one endpoint: its addresses, its TLS settings, and how a request is pointed at it.

use std::{
    net::SocketAddr,
    os::fd::AsRawFd,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use breaker_core::Policy;
use hyper::{
    Request, Uri, Version,
    body::{Body, Bytes},
    header::{AUTHORIZATION, HOST, HeaderValue},
    http::uri::{self, PathAndQuery},
};
use socket2::SockRef;
use tokio::net::TcpStream;

use super::{
    dial::dial,
    dialer::Dialer,
    failure::Failure,
    name::{Answer, Name},
    sender::Sender,
    tls::{Offer, Tls},
    tunnel,
};
use crate::{
    config::{self, Host, Location, Protocol, Scheme},
    timer::within,
};

pub struct Connector {
    /// Never reused, so it can key a pool of connections.
    pub id: u64,
    pub location: Arc<Location>,
    /// The company's proxy, if the endpoint is reached through one.
    pub via: Option<Box<Location>>,
    /// The name of the host that is dialled. `None` if that is an IP address.
    pub name: Option<Arc<Name>>,
    pub dialer: Dialer,
    host_header: HeaderValue,
    protocol: Protocol,
    /// The endpoint turned out to speak no HTTP/1.
    needs_http2: AtomicBool,
    tls: Option<Arc<Tls>>,
}

impl Connector {
    /// Makes the connectors of one upstream, which share its TLS settings.
    pub fn factory(
        upstream: &config::Upstream,
        dialer: Dialer,
    ) -> impl FnMut(&config::Endpoint, Option<Arc<Name>>) -> Self {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let speaks_http = upstream.listen.is_some() || upstream.probe.is_some();
        let mut tls = None;
        move |config::Endpoint { location, via, .. }, name| Self {
            id: LAST_ID.fetch_add(1, Relaxed),
            location: location.clone(),
            via: via.clone(),
            name,
            dialer: dialer.clone(),
            host_header: location
                .authority
                .as_str()
                .parse()
                .expect("an authority is a valid header"),
            protocol: upstream.protocol,
            needs_http2: AtomicBool::new(false),
            tls: (speaks_http && location.scheme == Scheme::Https)
                .then(|| tls.get_or_insert_with(|| Tls::with(&upstream.trust)).clone()),
        }
    }

    /// Whether a connector made for `upstream` would do the same as those made for `before`.
    pub fn is_alike(upstream: &config::Upstream, before: &config::Upstream) -> bool {
        let key = |config: &config::Upstream| {
            (config.protocol, config.listen.is_some() || config.probe.is_some())
        };
        key(upstream) == key(before) && upstream.trust == before.trust
    }

    /// The endpoint's own addresses. There are none until its name is found, and none behind a
    /// company's proxy, where it does not matter whether they can be reached directly.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        if self.via.is_some() { Vec::new() } else { self.first_hops() }
    }

    pub fn first_hops(&self) -> Vec<SocketAddr> {
        let hop = self.via.as_deref().unwrap_or(&self.location);
        let ips = match (&hop.host, &self.name) {
            (Host::Ip(ip), _) => vec![*ip],
            (_, name) => name.as_ref().map(|name| name.ips()).unwrap_or_default(),
        };
        ips.into_iter().map(|ip| SocketAddr::new(ip, hop.port)).collect()
    }

    /// Waits for the first look-up of the name, and returns the addresses to dial.
    pub async fn resolve(&self, policy: &Policy) -> Result<Vec<SocketAddr>, Failure> {
        let Some(name) = &self.name else { return Ok(self.first_hops()) };
        match within(policy.timeout, name.answer()).await {
            Some(Answer::Found(_)) => Ok(self.first_hops()),
            Some(Answer::NoSuchName) => Err(Failure::NoSuchName),
            Some(Answer::ResolverDown) | None => Err(Failure::ResolverDown),
        }
    }

    /// Connects to the first of these addresses or, if that is slow to answer, to a later one.
    pub async fn dial(
        &self,
        policy: &Policy,
        order: &[SocketAddr],
    ) -> Result<(TcpStream, SocketAddr), Failure> {
        let dialled = dial(&self.dialer, order, policy.connect_timeout).await;
        let Some(proxy) = &self.via else { return dialled };
        let (stream, address) =
            dialled.map_err(|failure| Failure::of_forward_proxy(proxy, &failure))?;
        // The proxy has a name to look up and a handshake to make.
        let tunnel =
            within(policy.connect_timeout * 2, tunnel::open(stream, proxy, &self.location));
        Ok((tunnel.await.ok_or(Failure::ConnectTimeout)??, address))
    }

    /// Whether to offer HTTP/2 for a request that `prefers` it, or does not.
    ///
    /// By default other requests go by HTTP/1.1. Each then has a connection and the kernel's flow
    /// control to itself, where HTTP/2 would have us choose between a slow download and buffering
    /// megabytes for each client that pauses.
    pub fn offers_http2(&self, prefers: bool) -> bool {
        match self.protocol {
            Protocol::Http1 => false,
            Protocol::Http2 => true,
            Protocol::Auto => self.tls.is_some() && (prefers || self.needs_http2.load(Relaxed)),
        }
    }

    /// HTTP/1.1 alone has failed in a way that suggests a server that speaks only HTTP/2. Says
    /// whether HTTP/2 is offered from now on.
    pub fn turn_to_http2(&self) -> bool {
        self.needs_http2.store(true, Relaxed);
        self.offers_http2(false)
    }

    /// Starts HTTP on a new connection, and TLS under it if need be. Also says whether the protocol
    /// is only a guess, since the server agreed to none.
    pub async fn handshake<B>(
        &self,
        stream: TcpStream,
        offer: Offer,
        policy: &Policy,
    ) -> Result<(Sender<B>, bool), Failure>
    where
        B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Unpin + 'static,
    {
        let socket = stream.as_raw_fd();
        // A gRPC call has no timeout of ours, so only this notices a connection that has gone dead.
        let bound_silence =
            |stream: &TcpStream| SockRef::from(stream).set_tcp_user_timeout(Some(policy.timeout));
        let Some(tls) = &self.tls else {
            offer.http2.then(|| bound_silence(&stream));
            return Ok((Sender::start(stream, socket, offer.http2).await?, false));
        };
        let securing = tls.connect(stream, &self.location.host, offer);
        let stream =
            within(policy.connect_timeout, securing).await.ok_or(Failure::TlsTimeout)??;
        let agreed = stream.get_ref().1.alpn_protocol().map(|it| it == b"h2");
        (agreed == Some(true)).then(|| bound_silence(&stream.get_ref().0.stream));
        Ok((Sender::start(stream, socket, agreed == Some(true)).await?, agreed.is_none()))
    }

    /// Points `request` at this endpoint. `path` is the whole of it, and cannot name another host.
    pub fn address<B>(
        &self,
        request: &mut Request<B>,
        path: PathAndQuery,
        sender: &Sender<B>,
    ) -> Result<(), Failure> {
        let Location { authority, scheme, .. } = &*self.location;
        let mut parts = uri::Parts::default();
        parts.path_and_query = Some(path);
        if let Sender::Http2(..) = sender {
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
