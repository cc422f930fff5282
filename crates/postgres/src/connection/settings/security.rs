//! The settings for TLS and authentication.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use super::{KeywordValues, SettingsProblem};

/// Weakest first.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const SSL_MODES: [(&str, SslMode); 6] = [
    ("disable", SslMode::Disable),
    ("allow", SslMode::Allow),
    ("prefer", SslMode::Prefer),
    ("require", SslMode::Require),
    ("verify-ca", SslMode::VerifyCa),
    ("verify-full", SslMode::VerifyFull),
];

#[derive(Clone, Debug)]
pub(crate) enum Roots {
    System,
    File(PathBuf),
}

#[derive(Clone, Debug)]
pub(crate) struct TlsSettings {
    pub(crate) mode: SslMode,
    pub(crate) roots: Roots,
    pub(crate) revocation_list: PathBuf,
    pub(crate) certificate: Option<PathBuf>,
    pub(crate) key: PathBuf,
    pub(crate) send_name: bool,
    /// The acceptable `x` in TLS 1.x.
    pub(crate) minor_versions: RangeInclusive<usize>,
}

impl TlsSettings {
    pub(super) fn new(
        values: &KeywordValues,
        home: &Path,
        warnings: &mut Vec<String>,
    ) -> Result<Self, SettingsProblem> {
        let file = |keyword, default| match values.get(keyword) {
            Some(path) => PathBuf::from(path),
            None => home.join(".postgresql").join(default),
        };
        let mode = values.choice("sslmode", &SSL_MODES)?;
        let (mode, roots) = match (mode, values.get("sslrootcert")) {
            (None | Some(SslMode::VerifyFull), Some("system")) => {
                (SslMode::VerifyFull, Roots::System)
            }
            // A public authority will sign for anybody, so its word needs the name as well.
            (_, Some("system")) => {
                return Err(values.invalid("sslmode", "verify-full, given sslrootcert=system"));
            }
            _ => (mode.unwrap_or(SslMode::Prefer), Roots::File(file("sslrootcert", "root.crt"))),
        };
        // libpq goes on without these in silence, and so with fewer checks than were asked for.
        let roots_are_optional = mode < SslMode::VerifyCa;
        for keyword in ["sslrootcert", "sslcrl", "sslcert"] {
            if let Some(path) = values.get(keyword)
                && mode != SslMode::Disable
                && (keyword != "sslrootcert" || roots_are_optional)
                && matches!(Path::new(path).try_exists(), Ok(false))
            {
                warnings.push(format!("ignoring {keyword} {path:?}: it does not exist"));
            }
        }
        let sends_certificate = values.get("sslcertmode") != Some("disable");
        Ok(Self {
            mode,
            roots,
            revocation_list: file("sslcrl", "root.crl"),
            certificate: sends_certificate.then(|| file("sslcert", "postgresql.crt")),
            key: file("sslkey", "postgresql.key"),
            send_name: values.get("sslsni").is_none_or(|text| text.starts_with('1')),
            minor_versions: minor_versions(values)?,
        })
    }
}

fn minor_versions(values: &KeywordValues) -> Result<RangeInclusive<usize>, SettingsProblem> {
    let minor = |keyword, default| match values.get(keyword) {
        None => Ok(default),
        Some(text) => ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"]
            .iter()
            .position(|name| name.eq_ignore_ascii_case(text))
            .ok_or_else(|| values.invalid(keyword, "TLSv1.2 or TLSv1.3")),
    };
    let range =
        minor("ssl_min_protocol_version", 2)?.max(2)..=minor("ssl_max_protocol_version", 3)?;
    if range.is_empty() {
        let expected = "at least TLSv1.2, and at least ssl_min_protocol_version";
        return Err(values.invalid("ssl_max_protocol_version", expected));
    }
    Ok(range)
}

/// `channel_binding`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BindingPolicy {
    Disable,
    Prefer,
    Require,
}

impl BindingPolicy {
    pub(super) fn new(values: &KeywordValues) -> Result<Self, SettingsProblem> {
        let choices =
            [("disable", Self::Disable), ("prefer", Self::Prefer), ("require", Self::Require)];
        Ok(values.choice("channel_binding", &choices)?.unwrap_or(Self::Prefer))
    }
}

/// What a server can ask of us. To a client, trust, peer and cert all look like `None`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AuthMethod {
    None,
    Password,
    Md5,
    Scram,
    Gss,
    Sspi,
    Oauth,
}

impl AuthMethod {
    const ALL: [Self; 7] =
        [Self::None, Self::Password, Self::Md5, Self::Scram, Self::Gss, Self::Sspi, Self::Oauth];

    /// The spelling in `require_auth`.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Password => "password",
            Self::Md5 => "md5",
            Self::Scram => "scram-sha-256",
            Self::Gss => "gss",
            Self::Sspi => "sspi",
            Self::Oauth => "oauth",
        }
    }

    /// Reads `require_auth`: either the methods to allow, or those to forbid, each after a `!`.
    pub(super) fn allowed(values: &KeywordValues) -> Result<Vec<Self>, SettingsProblem> {
        let Some(list) = values.get("require_auth") else {
            return Ok(Self::ALL.into());
        };
        let forbids = list.starts_with('!');
        let mut listed = Vec::new();
        for item in list.split(',') {
            let name = if forbids { item.strip_prefix('!') } else { Some(item) };
            match Self::ALL.into_iter().find(|method| Some(method.name()) == name) {
                Some(method) if !listed.contains(&method) => listed.push(method),
                _ => {
                    let names = Self::ALL.map(Self::name).join(", ");
                    let expected = format!("some of {names}, once each, all with \"!\" or none");
                    return Err(values.invalid("require_auth", &expected));
                }
            }
        }
        let all = Self::ALL.into_iter();
        Ok(all.filter(|method| listed.contains(method) != forbids).collect())
    }
}
