//! Reading certificates, keys and revocation lists. A file that is absent is simply not used,
//! unless `sslmode` cannot do without it.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use tokio_rustls::rustls::sign::CertifiedKey;

use super::chain::Trust;
use crate::connection::error::{Failure, describe};
use crate::connection::settings::{Roots, SslMode, TlsSettings};

/// What to check the server against. As in libpq, roots that exist are used in every mode.
pub(super) fn load_trust(settings: &TlsSettings) -> Result<Option<Trust>, Failure> {
    let certificates = match &settings.roots {
        Roots::System => rustls_native_certs::load_native_certs().certs,
        Roots::File(path) => match read_pem("sslrootcert", path)? {
            Some(certificates) => certificates,
            None if settings.mode < SslMode::VerifyCa => return Ok(None),
            None => {
                let problem = "it does not exist\
                     \nhint: Name the file with the certificate of the server's authority, or use \
                     sslrootcert=system.";
                return Err(unusable("sslrootcert", path, problem));
            }
        },
    };
    Ok(Some(Trust {
        certificates,
        revocation_lists: read_pem("sslcrl", &settings.revocation_list)?.unwrap_or_default(),
    }))
}

/// Our own certificate and key, if there is a certificate.
pub(super) fn load_identity(
    settings: &TlsSettings,
    provider: &CryptoProvider,
) -> Result<Option<CertifiedKey>, Failure> {
    let Some(path) = &settings.certificate else {
        return Ok(None);
    };
    let Some(chain) = read_pem("sslcert", path)? else {
        return Ok(None);
    };
    let bad_key = |problem: &str| unusable("sslkey", &settings.key, problem);
    let key = read_key(&settings.key).map_err(|problem| bad_key(&problem))?;
    let key = provider.key_provider.load_private_key(key);
    let problem =
        "its kind is not supported\nhint: Use RSA of 2048 bits or more, ECDSA or Ed25519.";
    let key = key.map_err(|_| bad_key(problem))?;
    // rustls can make this comparison, but not for certificates of version 1.
    let identity = CertifiedKey::new(chain, key);
    let (_, leaf) = x509_parser::parse_x509_certificate(&identity.cert[0])
        .map_err(|_| unusable("sslcert", path, "the certificate is malformed"))?;
    let public_key = identity.key.public_key();
    if public_key.is_some_and(|key| key.as_ref() != leaf.public_key().raw) {
        return Err(bad_key("it does not belong to the certificate in sslcert"));
    }
    Ok(Some(identity))
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    let metadata = fs::metadata(path).map_err(|cause| describe(&cause))?;
    // Root may share a key with a group, which is how system-wide keys are kept.
    let forbidden = if metadata.uid() == 0 { 0o037 } else { 0o077 };
    if !metadata.is_file() {
        return Err("it is not a regular file".into());
    } else if metadata.mode() & forbidden != 0 {
        return Err("others have access to it\nhint: Run chmod 600 on it.".into());
    }
    let bytes = fs::read(path).map_err(|cause| describe(&cause))?;
    if String::from_utf8_lossy(&bytes).contains("ENCRYPTED") {
        return Err(
            "encrypted keys are not supported\nhint: Decrypt it with `openssl pkey`.".into()
        );
    }
    PrivateKeyDer::from_pem_slice(&bytes)
        .or_else(|_| PrivateKeyDer::try_from(bytes))
        .map_err(|_| "it holds no private key".into())
}

/// At least one item, or `None` if there is no such file.
fn read_pem<T: PemObject>(keyword: &'static str, path: &Path) -> Result<Option<Vec<T>>, Failure> {
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        Err(cause) => return Err(unusable(keyword, path, &describe(&cause))),
    };
    match T::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>() {
        Ok(items) if !items.is_empty() => Ok(Some(items)),
        _ => Err(unusable(keyword, path, "it is not a PEM file of that kind")),
    }
}

fn unusable(keyword: &'static str, path: &Path, problem: &str) -> Failure {
    Failure::TlsFile { keyword, path: path.to_owned(), problem: problem.to_owned() }
}
