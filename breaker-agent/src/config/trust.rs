//! An upstream's own TLS files: the authorities that it trusts, and the certificate that it shows.

use std::{path::PathBuf, sync::Arc};

use rustls::{
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use toml::Spanned;

use super::{Mode, Source, document::Problem, raw, values::Scalar};

#[derive(Debug, Default, PartialEq)]
pub struct Trust {
    /// Trusted besides the system's roots.
    pub roots: Vec<CertificateDer<'static>>,
    pub identity: Option<Identity>,
}

/// A client certificate, with its key.
#[derive(Debug)]
pub struct Identity(pub Arc<CertifiedKey>);

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.0.cert == other.0.cert
    }
}

/// ring has no post-quantum key exchange, but is a fraction of the alternative's size, and builds
/// with a C compiler alone.
#[allow(deprecated)]
pub fn crypto() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

type Place = Spanned<Scalar<PathBuf>>;

pub fn resolve(source: &Source, table: &raw::Upstream) -> Result<Trust, Problem> {
    let roots = table.ca_file.as_ref().map(|place| certificates(source, place)).transpose()?;
    let identity = match (&table.cert_file, &table.key_file) {
        (Some(chain), key) => identity(source, chain, key.as_ref().unwrap_or(chain))?,
        (None, Some(key)) => {
            return Err(Problem::at(key, "a key needs its certificate; set cert_file too"));
        }
        (None, None) => None,
    };
    Ok(Trust { roots: roots.unwrap_or_default(), identity })
}

fn identity(source: &Source, chain: &Place, key: &Place) -> Result<Option<Identity>, Problem> {
    let fail = |why: &dyn ToString| {
        problem(source, key, why, "the certificate's private key, unencrypted")
    };
    let pem = match read(source, key) {
        Err(error)
            if error.kind() == std::io::ErrorKind::PermissionDenied
                && source.mode == Mode::Check =>
        {
            return Ok(None);
        }
        result => result.map_err(|error| fail(&error))?,
    };
    // The parser's own message may quote a line of the key.
    let key =
        PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| fail(&"it holds no key"))?;
    let pair = CertifiedKey::from_der(certificates(source, chain)?, key, &crypto());
    Ok(Some(Identity(pair.map_err(|error| fail(&error))?.into())))
}

fn certificates(source: &Source, place: &Place) -> Result<Vec<CertificateDer<'static>>, Problem> {
    let fail = |why: &dyn ToString| problem(source, place, why, "certificates");
    let pem = read(source, place).map_err(|error| fail(&error))?;
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let all = all.map_err(|error| fail(&error))?;
    match rustls::RootCertStore::empty().add_parsable_certificates(all.iter().cloned()) {
        (0, _) => Err(fail(&"it holds no certificate")),
        _ => Ok(all),
    }
}

fn read(source: &Source, place: &Place) -> std::io::Result<String> {
    let text = std::fs::read_to_string(source.beside_file(&place.get_ref().0))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn problem(source: &Source, place: &Place, why: &dyn ToString, wanted: &str) -> Problem {
    let (path, why) = (source.beside_file(&place.get_ref().0), why.to_string());
    Problem::at(place, format!("{}: {why}; name a PEM file of {wanted}", path.display()))
}
