//! TLS to endpoints.

use std::sync::{Arc, LazyLock};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::failure::Failure;
use crate::config::Host;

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
static SYSTEM: LazyLock<Arc<Tls>> = LazyLock::new(|| Arc::new(Tls::new(SYSTEM_ROOTS.clone())));

/// ring has no post-quantum key exchange, but is a fraction of the alternative's size, and builds
/// with a C compiler alone.
#[allow(deprecated)]
pub fn crypto() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Request,
    /// Only HTTP/1.1 can switch protocols.
    Upgrade,
    /// A probe with `verify = false`.
    Unverified,
}

/// One config for each [`Purpose`].
pub struct Tls {
    request: TlsConnector,
    upgrade: TlsConnector,
    unverified: TlsConnector,
}

impl Tls {
    /// The system's roots, and `extra`.
    pub fn trusting(extra: &[CertificateDer<'static>]) -> Arc<Self> {
        if extra.is_empty() {
            return SYSTEM.clone();
        }
        let mut roots = SYSTEM_ROOTS.clone();
        roots.add_parsable_certificates(extra.iter().cloned());
        Arc::new(Self::new(roots))
    }

    fn new(roots: RootCertStore) -> Self {
        let builder = ClientConfig::builder_with_provider(Arc::new(crypto()));
        let builder = builder
            .with_safe_default_protocol_versions()
            .expect("ring supports the default versions");
        let verified = builder.clone().with_root_certificates(roots).with_no_client_auth();
        // Built apart, so that no verified connection can resume one of its sessions.
        let unverified = builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AcceptAny))
            .with_no_client_auth();
        let offering = |mut config: ClientConfig, protocols: &[&str]| {
            config.alpn_protocols =
                protocols.iter().map(|protocol| protocol.as_bytes().into()).collect();
            TlsConnector::from(Arc::new(config))
        };
        Self {
            request: offering(verified.clone(), &["h2", "http/1.1"]),
            upgrade: offering(verified, &["http/1.1"]),
            unverified: offering(unverified, &["h2", "http/1.1"]),
        }
    }

    pub async fn connect(
        &self,
        stream: TcpStream,
        host: &Host,
        purpose: Purpose,
    ) -> Result<TlsStream<TcpStream>, Failure> {
        let name = match host {
            Host::Ip(ip) => ServerName::from(*ip),
            Host::Name(name) => ServerName::try_from(name.clone())
                .map_err(|error| Failure::Local(error.to_string()))?,
        };
        let connector = match purpose {
            Purpose::Request => &self.request,
            Purpose::Upgrade => &self.upgrade,
            Purpose::Unverified => &self.unverified,
        };
        connector.connect(name, stream).await.map_err(|error| {
            match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
                    Failure::Certificate("its issuer is not trusted; add the CA as ca_file".into())
                }
                Some(rustls::Error::InvalidCertificate(why)) => {
                    Failure::Certificate(why.to_string())
                }
                _ => Failure::Tls(error.to_string()),
            }
        })
    }
}

#[derive(Debug)]
struct AcceptAny;

impl ServerCertVerifier for AcceptAny {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto().signature_verification_algorithms.supported_schemes()
    }
}
