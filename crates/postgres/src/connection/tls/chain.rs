//! Whether the server's certificate descends from a trusted one.
//!
//! webpki judges every certificate that it can. It rejects two kinds that are common around
//! PostgreSQL, because `openssl` makes them by default: those of version 1, and those marked as
//! an authority. For these we follow the chain ourselves, and refuse any link with a restriction
//! that we do not evaluate.

use std::ptr;

use tokio_rustls::rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, SignatureVerificationAlgorithm,
    SubjectPublicKeyInfoDer, UnixTime,
};
use webpki::{EndEntityCert, KeyUsage, RawPublicKeyEntity};
use x509_parser::prelude::{ASN1Time, ParsedExtension, X509Certificate, X509Version};

/// With [`OFFERED_MAX`], this bounds the signatures that a server can make us check.
const CHAIN_LENGTH_MAX: usize = 8;
const OFFERED_MAX: usize = 32;

type Algorithms<'a> = &'a [&'a dyn SignatureVerificationAlgorithm];

#[derive(Debug, thiserror::Error)]
pub(super) enum BadCertificate {
    #[error("the server sent a malformed certificate")]
    Malformed,
    #[error(
        "the server's certificate does not descend from a current root certificate in sslrootcert\
         \nhint: Check that this is the right server and the right file."
    )]
    Untrusted,
    #[error("the server's certificate is only valid from {0} to {1}\nhint: Renew it.")]
    OutOfDate(ASN1Time, ASN1Time),
    #[error(
        "the server's certificate chain is not acceptable ({0})\nhint: Issue a new certificate."
    )]
    Invalid(String),
    #[error("the certificate of {0:?} has been revoked\nhint: Issue a new certificate.")]
    Revoked(String),
    #[error("sslcrl has no current revocation list from {0:?}\nhint: Fetch a new list.")]
    NoRevocationList(String),
    #[error(
        "the server's certificate is for {names:?}, not {host:?}\
         \nhint: You must connect by one of its names."
    )]
    WrongName { host: String, names: Vec<String> },
}

#[derive(Debug)]
pub(super) struct Trust {
    /// As in OpenSSL, only the self-issued ones are roots. The others can fill gaps in a chain.
    pub(super) certificates: Vec<CertificateDer<'static>>,
    pub(super) revocation_lists: Vec<CertificateRevocationListDer<'static>>,
}

impl Trust {
    /// Returns the chain, from the leaf to the root.
    pub(super) fn verify<'a>(
        &'a self,
        leaf: &'a CertificateDer<'a>,
        offered: &'a [CertificateDer<'a>],
        now: UnixTime,
        algorithms: Algorithms<'_>,
    ) -> Result<Vec<X509Certificate<'a>>, BadCertificate> {
        let leaf = parse(leaf)?;
        let validity = leaf.validity();
        if !is_within(now, validity.not_before, Some(validity.not_after)) {
            return Err(BadCertificate::OutOfDate(validity.not_before, validity.not_after));
        }
        let current = |der: &'a CertificateDer<'a>| {
            let parsed = parse(der).ok()?;
            let validity = parsed.validity();
            is_within(now, validity.not_before, Some(validity.not_after)).then_some(parsed)
        };
        let (roots, mut links): (Vec<_>, Vec<_>) =
            self.certificates.iter().filter_map(current).partition(is_self_issued);
        let offered = offered.iter().take(OFFERED_MAX).filter_map(current);
        links.extend(offered.filter(|link| !is_self_issued(link)));

        let chain = if roots.iter().any(|root| root.as_raw() == leaf.as_raw()) {
            let usage = leaf.extended_key_usage().ok().flatten();
            if usage.is_some_and(|usage| !usage.value.server_auth) {
                return Err(BadCertificate::Invalid("it is not for servers".into()));
            }
            vec![leaf]
        } else if leaf.version() == X509Version::V1 || leaf.is_ca() {
            follow_issuers(leaf, &links, &roots, algorithms)?
        } else {
            ask_webpki(leaf, &links, &roots, now, algorithms)?
        };
        // webpki lets any root issue, even another server's own self-signed certificate.
        let mut issuers = chain[1..].iter().enumerate();
        if !issuers.all(|(links_below, issuer)| may_issue(issuer, links_below)) {
            return Err(BadCertificate::Untrusted);
        }
        if !self.revocation_lists.is_empty() {
            for pair in chain.windows(2) {
                self.check_revocation(&pair[0], &pair[1], now, algorithms)?;
            }
        }
        Ok(chain)
    }

    /// Once there are lists, every authority in the chain must have one, as with libpq.
    fn check_revocation(
        &self,
        subject: &X509Certificate<'_>,
        issuer: &X509Certificate<'_>,
        now: UnixTime,
        algorithms: Algorithms<'_>,
    ) -> Result<(), BadCertificate> {
        let mut outcome = Err(BadCertificate::NoRevocationList(issuer.subject().to_string()));
        for der in &self.revocation_lists {
            let Ok((_, list)) = x509_parser::parse_x509_crl(der) else {
                continue;
            };
            let (body, signature) = (list.tbs_cert_list.as_ref(), &list.signature_value.data);
            if list.issuer().as_raw() != issuer.subject().as_raw()
                || !is_within(now, list.last_update(), list.next_update())
                || !is_signed_by(issuer, body, signature, algorithms)
                || issuer
                    .key_usage()
                    .is_ok_and(|usage| usage.is_some_and(|usage| !usage.value.crl_sign()))
            {
                continue;
            }
            if list.iter_revoked_certificates().any(|entry| *entry.serial() == subject.serial) {
                return Err(BadCertificate::Revoked(subject.subject().to_string()));
            }
            // A critical extension makes the list a partial one, which clears nobody.
            if !list.extensions().iter().any(|extension| extension.critical) {
                outcome = Ok(());
            }
        }
        outcome
    }
}

fn ask_webpki<'a>(
    leaf: X509Certificate<'a>,
    links: &[X509Certificate<'a>],
    roots: &[X509Certificate<'a>],
    now: UnixTime,
    algorithms: Algorithms<'_>,
) -> Result<Vec<X509Certificate<'a>>, BadCertificate> {
    let refusal = |error| match error {
        webpki::Error::UnknownIssuer | webpki::Error::InvalidSignatureForPublicKey => {
            BadCertificate::Untrusted
        }
        other => BadCertificate::Invalid(other.to_string()),
    };
    let der = |certificate: &X509Certificate<'a>| CertificateDer::from(certificate.as_raw());
    let (anchors, anchored): (Vec<_>, Vec<_>) = roots
        .iter()
        .filter_map(|root| {
            Some((webpki::anchor_from_trusted_cert(&der(root)).ok()?.to_owned(), root))
        })
        .unzip();
    let (leaf_der, link_ders) = (der(&leaf), links.iter().map(der).collect::<Vec<_>>());
    let end_entity = EndEntityCert::try_from(&leaf_der).map_err(refusal)?;
    let usage = KeyUsage::server_auth();
    let path = end_entity
        .verify_for_usage(algorithms, &anchors, &link_ders, now, usage, None, None)
        .map_err(refusal)?;

    let mut chain = vec![leaf];
    for used in path.intermediate_certificates() {
        let link = links.iter().find(|link| der(link) == used.der());
        chain.push(link.ok_or(BadCertificate::Untrusted)?.clone());
    }
    let root = anchors.iter().position(|anchor| ptr::eq(anchor, path.anchor()));
    chain.push(anchored[root.ok_or(BadCertificate::Untrusted)?].clone());
    Ok(chain)
}

fn follow_issuers<'a>(
    leaf: X509Certificate<'a>,
    links: &[X509Certificate<'a>],
    roots: &[X509Certificate<'a>],
    algorithms: Algorithms<'_>,
) -> Result<Vec<X509Certificate<'a>>, BadCertificate> {
    let mut chain = vec![leaf];
    for links_below in 0..CHAIN_LENGTH_MAX {
        let subject = &chain[links_below];
        let (body, signature) = (subject.tbs_certificate.as_ref(), &subject.signature_value.data);
        let issued = |issuer: &&X509Certificate<'a>| {
            issuer.subject().as_raw() == subject.issuer().as_raw()
                && may_issue(issuer, links_below)
                && is_signed_by(issuer, body, signature, algorithms)
        };
        if let Some(root) = roots.iter().find(issued) {
            chain.push(root.clone());
            return match chain.iter().all(is_unrestricted) {
                true => Ok(chain),
                false => Err(BadCertificate::Invalid("it restricts names or purposes".into())),
            };
        }
        let link = links.iter().filter(|link| link.is_ca()).find(issued);
        chain.push(link.ok_or(BadCertificate::Untrusted)?.clone());
    }
    Err(BadCertificate::Untrusted)
}

fn may_issue(issuer: &X509Certificate<'_>, links_below: usize) -> bool {
    // As for OpenSSL: without constraints, only a root may, if it is of version 1 or says that it signs.
    let signs = issuer.key_usage().is_ok_and(|usage| usage.is_some());
    let is_authority =
        issuer.is_ca() || is_self_issued(issuer) && (issuer.version() == X509Version::V1 || signs);
    is_authority
        && issuer.iter_extensions().all(|extension| match extension.parsed_extension() {
            ParsedExtension::BasicConstraints(basic) => {
                basic.ca && basic.path_len_constraint.is_none_or(|max| links_below <= max as usize)
            }
            ParsedExtension::KeyUsage(usage) => usage.key_cert_sign(),
            _ => true,
        })
}

fn is_unrestricted(certificate: &X509Certificate<'_>) -> bool {
    certificate.iter_extensions().all(|extension| match extension.parsed_extension() {
        ParsedExtension::BasicConstraints(_)
        | ParsedExtension::KeyUsage(_)
        | ParsedExtension::SubjectAlternativeName(_) => true,
        ParsedExtension::ExtendedKeyUsage(usage) => usage.server_auth,
        ParsedExtension::NameConstraints(_) | ParsedExtension::ParseError { .. } => false,
        _ => !extension.critical,
    })
}

fn is_self_issued(certificate: &X509Certificate<'_>) -> bool {
    certificate.subject().as_raw() == certificate.issuer().as_raw()
}

fn is_within(now: UnixTime, from: ASN1Time, until: Option<ASN1Time>) -> bool {
    let now = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
    from.timestamp() <= now && until.is_none_or(|until| now <= until.timestamp())
}

pub(super) fn parse(der: &[u8]) -> Result<X509Certificate<'_>, BadCertificate> {
    match x509_parser::parse_x509_certificate(der) {
        Ok(([], certificate)) => Ok(certificate),
        _ => Err(BadCertificate::Malformed),
    }
}

/// Whether the key of `signer` made `signature`, with any of `algorithms`.
pub(super) fn is_signed_by(
    signer: &X509Certificate<'_>,
    message: &[u8],
    signature: &[u8],
    algorithms: Algorithms<'_>,
) -> bool {
    let key = SubjectPublicKeyInfoDer::from(signer.public_key().raw);
    RawPublicKeyEntity::try_from(&key).is_ok_and(|key| {
        let mut algorithms = algorithms.iter();
        algorithms.any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok())
    })
}
