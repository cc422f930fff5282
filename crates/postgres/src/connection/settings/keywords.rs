//! libpq's keywords.

pub(super) enum Support {
    /// Honoured, or without effect on a client that has no GSSAPI and no TLS compression.
    Any,
    /// Refused, except for values that ask for nothing that we lack.
    Only(&'static [&'static str]),
}
use Support::{Any, Only};

/// Every keyword of PostgreSQL 19, with its environment variable if it has one.
pub(super) const KEYWORDS: &[(&str, &str, Support)] = &[
    ("application_name", "PGAPPNAME", Any),
    ("channel_binding", "PGCHANNELBINDING", Any),
    ("client_encoding", "PGCLIENTENCODING", Any),
    ("connect_timeout", "PGCONNECT_TIMEOUT", Any),
    ("dbname", "PGDATABASE", Any),
    ("fallback_application_name", "", Any),
    ("gssdelegation", "PGGSSDELEGATION", Any),
    ("gssencmode", "PGGSSENCMODE", Only(&["disable", "prefer"])),
    ("gsslib", "PGGSSLIB", Any),
    ("host", "PGHOST", Any),
    ("hostaddr", "PGHOSTADDR", Any),
    ("keepalives", "", Any),
    ("keepalives_count", "", Any),
    ("keepalives_idle", "", Any),
    ("keepalives_interval", "", Any),
    ("krbsrvname", "PGKRBSRVNAME", Any),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS", Only(&["disable"])),
    ("max_protocol_version", "PGMAXPROTOCOLVERSION", Only(&["3.0", "3.2", "latest"])),
    ("min_protocol_version", "PGMINPROTOCOLVERSION", Only(&["3.0"])),
    ("oauth_ca_file", "", Only(&[])),
    ("oauth_client_id", "", Only(&[])),
    ("oauth_client_secret", "", Only(&[])),
    ("oauth_issuer", "", Only(&[])),
    ("oauth_scope", "", Only(&[])),
    ("options", "PGOPTIONS", Any),
    ("passfile", "PGPASSFILE", Any),
    ("password", "PGPASSWORD", Any),
    ("port", "PGPORT", Any),
    ("replication", "", Only(&["0", "false", "no", "off"])),
    ("require_auth", "PGREQUIREAUTH", Any),
    ("requirepeer", "PGREQUIREPEER", Any),
    ("scram_client_key", "", Only(&[])),
    ("scram_server_key", "", Only(&[])),
    ("service", "PGSERVICE", Any),
    ("servicefile", "PGSERVICEFILE", Any),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", Any),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", Any),
    ("sslcert", "PGSSLCERT", Any),
    ("sslcertmode", "PGSSLCERTMODE", Only(&["allow", "disable"])),
    ("sslcompression", "PGSSLCOMPRESSION", Any),
    ("sslcrl", "PGSSLCRL", Any),
    ("sslcrldir", "PGSSLCRLDIR", Only(&[])),
    ("sslkey", "PGSSLKEY", Any),
    ("sslkeylogfile", "", Only(&[])),
    ("sslmode", "PGSSLMODE", Any),
    ("sslnegotiation", "PGSSLNEGOTIATION", Only(&["postgres"])),
    ("sslpassword", "", Only(&[])),
    ("sslrootcert", "PGSSLROOTCERT", Any),
    ("sslsni", "PGSSLSNI", Any),
    ("target_session_attrs", "PGTARGETSESSIONATTRS", Any),
    ("tcp_user_timeout", "", Any),
    ("user", "PGUSER", Any),
];

pub(super) type Pairs = Vec<(&'static str, String)>;

pub(super) fn find(name: &str) -> Option<&'static str> {
    let mut keywords = KEYWORDS.iter().map(|(keyword, ..)| *keyword);
    keywords.find(|keyword| *keyword == name)
}
