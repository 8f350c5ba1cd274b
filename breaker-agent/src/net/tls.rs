//! TLS to endpoints.

use std::sync::{Arc, LazyLock};

use rustls::{ClientConfig, RootCertStore, pki_types::ServerName, sign::SingleCertAndKey};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{failure::Failure, read_ahead::ReadAhead, verify::Verifier};
use crate::config::{Host, Trust, crypto};

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        tracing::warn!(
            "this system has no CA certificates, so only ca_file is trusted; install ca-certificates, or set SSL_CERT_FILE"
        );
    }
    roots
});
static SYSTEM: LazyLock<Arc<Tls>> = LazyLock::new(|| Arc::new(Tls::new(&Trust::default())));

/// What a new connection offers, and asks of the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Offer {
    /// HTTP/2 besides HTTP/1.1. Without TLS, HTTP/2 alone.
    pub http2: bool,
    /// It is false only for a probe with `verify = false`.
    pub verified: bool,
}

/// By `verified`, and then by `http2`.
pub struct Tls([[TlsConnector; 2]; 2]);

impl Tls {
    pub fn with(trust: &Trust) -> Arc<Self> {
        if *trust == Trust::default() { SYSTEM.clone() } else { Arc::new(Self::new(trust)) }
    }

    fn new(trust: &Trust) -> Self {
        let mut roots = SYSTEM_ROOTS.clone();
        roots.add_parsable_certificates(trust.roots.iter().cloned());
        let (roots, provider) = (Arc::new(roots), Arc::new(crypto()));
        // The two are built apart, so that no verified connection can resume the other's session.
        Self([None, Some(roots)].map(|roots| {
            let identity = trust.identity.as_ref().filter(|_| roots.is_some());
            let (listed, algorithms) =
                (trust.roots.clone(), provider.signature_verification_algorithms);
            let builder = ClientConfig::builder_with_provider(provider.clone())
                .with_safe_default_protocol_versions()
                .expect("ring supports the default versions")
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(Verifier { roots, listed, algorithms }));
            let config = match identity {
                Some(it) => builder
                    .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(it.0.clone()))),
                None => builder.with_no_client_auth(),
            };
            [&["http/1.1"][..], &["h2", "http/1.1"]].map(|protocols| {
                let mut config = config.clone();
                config.alpn_protocols = protocols.iter().map(|it| it.as_bytes().into()).collect();
                TlsConnector::from(Arc::new(config))
            })
        }))
    }

    pub async fn connect(
        &self,
        stream: TcpStream,
        host: &Host,
        offer: Offer,
    ) -> Result<TlsStream<ReadAhead>, Failure> {
        let name = match host {
            Host::Ip(ip) => ServerName::from(*ip),
            Host::Name(name) => ServerName::try_from(name.clone())
                .map_err(|error| Failure::Local(error.to_string()))?,
        };
        let connector = &self.0[usize::from(offer.verified)][usize::from(offer.http2)];
        connector
            .connect(name, ReadAhead::new(stream))
            .await
            .map_err(|error| Failure::of_tls(&error))
    }
}
