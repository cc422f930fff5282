//! Our checks in the shape that rustls calls. Its own verifier cannot skip the host name, and
//! refuses the certificates that PostgreSQL's manual teaches people to make.

use std::sync::Arc;

use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, SignatureScheme,
};

use super::chain::{BadCertificate, Trust, is_signed_by, parse};
use super::name;

#[derive(Debug)]
pub(super) struct Verifier {
    pub(super) algorithms: WebPkiSupportedAlgorithms,
    /// Without it any certificate will do, though the server must still hold its key.
    pub(super) trust: Option<Trust>,
    /// The name that the certificate must have, for `verify-full`.
    pub(super) host: Option<String>,
}

impl From<BadCertificate> for Error {
    fn from(refusal: BadCertificate) -> Self {
        CertificateError::Other(OtherError(Arc::new(refusal))).into()
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _sni_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(trust) = &self.trust {
            let chain = trust.verify(leaf, intermediates, now, self.algorithms.all)?;
            if let Some(host) = &self.host {
                name::check(&chain, host)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let leaf = parse(leaf)?;
        let is_valid = self.algorithms.mapping.iter().any(|(scheme, algorithms)| {
            *scheme == signed.scheme && is_signed_by(&leaf, message, signed.signature(), algorithms)
        });
        if !is_valid {
            return Err(CertificateError::BadSignature.into());
        }
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(leaf)?.public_key().raw.to_vec().into();
        verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
