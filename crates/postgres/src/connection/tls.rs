//! Turning a socket into a TLS stream, with the files and the rules of libpq.

mod chain;
mod files;
mod name;
mod verifier;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::sign::SingleCertAndKey;
use tokio_rustls::rustls::{self, CertificateError, ClientConfig, crypto, version};
use x509_parser::signature_algorithm::SignatureAlgorithm;

use super::error::{Failure, describe, one_line};
use super::settings::{SslMode, TlsSettings};
use super::wire::SocketStream;
use verifier::Verifier;

/// A stream that is ready for the first message.
pub(super) struct OpenStream {
    pub(super) stream: SocketStream,
    pub(super) is_encrypted: bool,
    /// What ties a SCRAM exchange to this TLS session.
    pub(super) binding: Option<Vec<u8>>,
}

impl OpenStream {
    pub(super) fn plain(stream: SocketStream) -> Self {
        Self { stream, is_encrypted: false, binding: None }
    }
}

/// Asks for TLS, and hands back the plain stream if the server declines.
pub(super) async fn negotiate(
    mut stream: SocketStream,
    settings: &TlsSettings,
    host: &str,
    address: IpAddr,
) -> Result<OpenStream, Failure> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    stream.write_all(&request).await.map_err(Failure::Lost)?;
    // Exactly one byte: anything read beyond it would later pass for encrypted data.
    match stream.read_u8().await.map_err(Failure::Lost)? {
        b'S' => {}
        b'N' => return Ok(OpenStream::plain(stream)),
        // Anybody could have written the text of this error, so it is not shown.
        b'E' => {
            return Err(Failure::Tls(
                "the server sent an error\nhint: See the server's log.".into(),
            ));
        }
        _ => return Err(Failure::unexpected("in answer to the request for TLS")),
    }
    // This name only goes into SNI. The verifier has its own.
    let name = ServerName::try_from(host.to_owned()).unwrap_or_else(|_| address.into());
    let connector = TlsConnector::from(Arc::new(configure(settings, host)?));
    let stream = connector.connect(name, stream).await.map_err(explain)?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    Ok(OpenStream {
        binding: certificate.and_then(|certificate| end_point_hash(certificate)),
        is_encrypted: true,
        stream: Box::new(stream),
    })
}

fn configure(settings: &TlsSettings, host: &str) -> Result<ClientConfig, Failure> {
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let verifier = Verifier {
        algorithms: provider.signature_verification_algorithms,
        trust: files::load_trust(settings)?,
        host: (settings.mode == SslMode::VerifyFull).then(|| host.to_owned()),
    };
    let versions: Vec<_> = [(2, &version::TLS12), (3, &version::TLS13)]
        .into_iter()
        .filter_map(|(minor, version)| settings.minor_versions.contains(&minor).then_some(version))
        .collect();
    let identity = files::load_identity(settings, &provider)?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions)
        .map_err(|cause| Failure::Tls(cause.to_string()))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
        None => builder.with_no_client_auth(),
    };
    config.enable_sni = settings.send_name;
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// rustls would print the verifier's reasons in their `Debug` form.
fn explain(error: io::Error) -> Failure {
    Failure::Tls(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::Other(reason))) => {
            // The message quotes the certificate. The hint is ours.
            let text = reason.to_string();
            let (message, hint) = text.split_at(text.rfind("\nhint: ").unwrap_or(text.len()));
            one_line(message) + hint
        }
        _ => describe(&error),
    })
}

/// `tls-server-end-point` of RFC 5929: the certificate under the hash of its own signature,
/// but at least SHA-256. Signatures such as Ed25519 name no hash.
fn end_point_hash(der: &[u8]) -> Option<Vec<u8>> {
    let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
    let algorithm = &certificate.signature_algorithm;
    let oid = match SignatureAlgorithm::try_from(algorithm) {
        Ok(SignatureAlgorithm::RSASSA_PSS(pss)) => pss.hash_algorithm_oid().to_id_string(),
        _ => algorithm.algorithm.to_id_string(),
    };
    // Each group has the identifiers for RSA, for ECDSA and for the bare hash.
    Some(match oid.as_str() {
        // MD5, SHA-1 and SHA-256.
        "1.2.840.113549.1.1.4"
        | "1.2.840.113549.1.1.5"
        | "1.2.840.10045.4.1"
        | "1.3.14.3.2.26"
        | "1.2.840.113549.1.1.11"
        | "1.2.840.10045.4.3.2"
        | "2.16.840.1.101.3.4.2.1" => Sha256::digest(der).to_vec(),
        "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" | "2.16.840.1.101.3.4.2.2" => {
            Sha384::digest(der).to_vec()
        }
        "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" | "2.16.840.1.101.3.4.2.3" => {
            Sha512::digest(der).to_vec()
        }
        "1.2.840.113549.1.1.14" | "1.2.840.10045.4.3.1" | "2.16.840.1.101.3.4.2.4" => {
            Sha224::digest(der).to_vec()
        }
        _ => return None,
    })
}
