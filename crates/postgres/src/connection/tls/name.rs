//! Whether a certificate names the host, by libpq's rules.

use std::net::IpAddr;

use x509_parser::prelude::{GeneralName, X509Certificate};

use super::chain::BadCertificate;

/// The common name counts only if no alternative name is of the host's kind, name or address.
pub(super) fn check(chain: &[X509Certificate<'_>], host: &str) -> Result<(), BadCertificate> {
    let (leaf, issuers) = chain.split_first().ok_or(BadCertificate::Malformed)?;
    let address = host.parse::<IpAddr>().ok();
    let alternatives = leaf.subject_alternative_name().map_err(|_| BadCertificate::Malformed)?;
    // An authority's limits on names have been applied to the alternative names alone.
    let mut common_name_counts =
        issuers.iter().all(|issuer| matches!(issuer.name_constraints(), Ok(None)));
    let mut names = Vec::new();
    for name in alternatives.iter().flat_map(|found| &found.value.general_names) {
        match *name {
            GeneralName::DNSName(name) => {
                common_name_counts &= address.is_some();
                names.push(name.to_owned());
            }
            GeneralName::IPAddress(octets) => {
                common_name_counts &= address.is_none();
                names.extend(address_from(octets).map(|address| address.to_string()));
            }
            _ => {}
        }
    }
    if common_name_counts {
        let common_name = leaf.subject().iter_common_name().next();
        names.extend(common_name.and_then(|name| name.as_str().ok()).map(str::to_owned));
    }
    // One address has many spellings.
    let host = address.map_or_else(|| host.to_owned(), |address| address.to_string());
    if names.iter().any(|name| covers(name, &host)) {
        return Ok(());
    }
    Err(BadCertificate::WrongName { host, names })
}

fn address_from(octets: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

/// A leading `*.` stands for exactly one label.
fn covers(name: &str, host: &str) -> bool {
    match (name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !domain.is_empty() && !label.is_empty() && domain.eq_ignore_ascii_case(rest)
        }
        _ => name.eq_ignore_ascii_case(host),
    }
}

#[cfg(test)]
mod tests {
    use super::covers;

    #[test]
    fn a_wildcard_covers_one_whole_label() {
        assert!(covers("DB.test", "db.TEST"));
        assert!(covers("*.db.test", "a.DB.test"));
        for host in ["db.test", ".db.test", "a.b.db.test", "a.db.test.other"] {
            assert!(!covers("*.db.test", host), "{host}");
        }
        assert!(!covers("a*.test", "ab.test"));
        assert!(!covers("*", "db"));
        assert!(!covers("db.test\0.other", "db.test"));
    }
}
