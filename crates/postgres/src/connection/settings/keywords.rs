//! libpq's keywords, and their values merged from all sources.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Environment, Options, Problem, conninfo, service};

enum Support {
    /// Honoured, or without effect on a client that has no GSSAPI and no TLS compression.
    Any,
    /// Refused, except for values that ask for nothing that we lack.
    Only(&'static [&'static str]),
}
use Support::{Any, Only};

/// Every keyword of PostgreSQL 19, with its environment variable if it has one.
const KEYWORDS: &[(&str, &str, Support)] = &[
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

/// These end up in messages, ours or the server's.
const PRINTED: [&str; 4] = ["dbname", "host", "service", "user"];

pub(super) type Pairs = Vec<(&'static str, String)>;

pub(super) fn find(name: &str) -> Option<&'static str> {
    let mut keywords = KEYWORDS.iter().map(|(keyword, ..)| *keyword);
    keywords.find(|keyword| *keyword == name)
}

struct Value {
    text: String,
    /// Where it came from, if not from the command line.
    origin: Option<&'static str>,
}

#[derive(Default)]
pub(super) struct Values(BTreeMap<&'static str, Value>);

impl Values {
    pub(super) fn gather(
        options: &Options,
        environment: Environment<'_>,
        home: &Path,
    ) -> Result<Self, Problem> {
        let mut values = Self::default();
        // The first offer wins, but within a connection string the last mention does.
        for (keyword, text) in explicit(options)?.into_iter().rev() {
            values.offer(keyword, text, None);
        }
        values.offer_variable("service", "PGSERVICE", environment)?;
        values.offer_variable("servicefile", "PGSERVICEFILE", environment)?;
        values.refuse_stray_passwords()?;
        if let Some(name) = values.get("service") {
            for (keyword, text) in
                service::load(name, values.get("servicefile"), environment, home)?
            {
                values.offer(keyword, text, Some("the service file"));
            }
        }
        for (keyword, variable, _) in KEYWORDS.iter().filter(|entry| !entry.1.is_empty()) {
            values.offer_variable(keyword, variable, environment)?;
        }
        if environment("PGREQUIRESSL").is_some_and(|v| v.as_encoded_bytes().starts_with(b"1")) {
            values.offer("sslmode", "require".into(), Some("PGREQUIRESSL"));
        }
        values.refuse_stray_passwords()?;
        values.refuse_unsupported()?;
        Ok(values)
    }

    /// An empty value hides those of later sources, and then counts as absent.
    pub(super) fn get(&self, keyword: &str) -> Option<&str> {
        debug_assert!(find(keyword).is_some(), "{keyword} is not a keyword");
        let text = self.0.get(keyword)?.text.as_str();
        (!text.is_empty()).then_some(text)
    }

    /// One of `choices`. An empty value is an error, lest it weaken security unnoticed.
    pub(super) fn choice<T: Copy>(
        &self,
        keyword: &str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, Problem> {
        let Some(value) = self.0.get(keyword) else {
            return Ok(None);
        };
        match choices.iter().find(|(name, _)| *name == value.text) {
            Some((_, choice)) => Ok(Some(*choice)),
            None => {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                Err(self.invalid(keyword, &format!("one of {}", names.join(", "))))
            }
        }
    }

    pub(super) fn integer(&self, keyword: &str) -> Result<Option<i32>, Problem> {
        let parsed = self.get(keyword).map(|text| text.trim_matches(conninfo::is_space).parse());
        parsed.transpose().map_err(|_| self.invalid(keyword, "a whole number"))
    }

    /// For settings where zero or less means "no limit" or "the system's choice".
    pub(super) fn positive(&self, keyword: &str) -> Result<Option<u64>, Problem> {
        let number = self.integer(keyword)?.filter(|number| *number > 0);
        Ok(number.map(|number| number.unsigned_abs().into()))
    }

    pub(super) fn invalid(&self, keyword: &str, expected: &str) -> Problem {
        Problem::Invalid { setting: self.label(keyword), expected: expected.to_owned() }
    }

    fn label(&self, keyword: &str) -> String {
        match self.0.get(keyword).and_then(|value| value.origin) {
            Some(origin) => format!("{keyword} (from {origin})"),
            None => keyword.to_owned(),
        }
    }

    fn offer(&mut self, keyword: &'static str, text: String, origin: Option<&'static str>) {
        self.0.entry(keyword).or_insert(Value { text, origin });
    }

    fn offer_variable(
        &mut self,
        keyword: &'static str,
        variable: &'static str,
        environment: Environment<'_>,
    ) -> Result<(), Problem> {
        if let Some(text) = environment(variable).filter(|_| !self.0.contains_key(keyword)) {
            let text = text.into_string();
            let text = text.map_err(|_| self.invalid(variable, "UTF-8 text"))?;
            self.offer(keyword, text, Some(variable));
        }
        Ok(())
    }

    /// Catches `host= password=x`, `host=a;password=x`, and a URI that is misspelt or misplaced.
    fn refuse_stray_passwords(&self) -> Result<(), Problem> {
        for keyword in self.0.keys().filter(|keyword| **keyword != "password") {
            let text = self.get(keyword).unwrap_or_default().to_ascii_lowercase();
            if (*keyword != "options" && text.contains("password="))
                || (PRINTED.contains(keyword) && text.contains("://"))
            {
                let expected = "a single value; give -d either keyword=value pairs separated by \
                                spaces, or a URI that starts with postgresql://";
                return Err(self.invalid(keyword, expected));
            }
        }
        Ok(())
    }

    fn refuse_unsupported(&self) -> Result<(), Problem> {
        for (keyword, _, support) in KEYWORDS {
            // The server reads `replication`, and unlike libpq takes any letter case.
            let is_same =
                |a: &str, b| a == b || *keyword == "replication" && a.eq_ignore_ascii_case(b);
            if let (Only(harmless), Some(text)) = (support, self.get(keyword))
                && !harmless.iter().any(|value| is_same(value, text))
            {
                let advice = match harmless {
                    [] => "remove it".to_owned(),
                    _ => format!("remove it, or set it to {}", harmless.join(" or ")),
                };
                let setting = self.label(keyword);
                return Err(Problem::Unsupported { setting, advice });
            }
        }
        Ok(())
    }
}

/// The command line, weakest first.
fn explicit(options: &Options) -> Result<Pairs, Problem> {
    let flags = [("host", &options.host), ("port", &options.port), ("user", &options.user)];
    let mut pairs: Pairs = flags
        .into_iter()
        .filter_map(|(keyword, text)| Some((keyword, text.clone()?)))
        .filter(|(_, text)| !text.is_empty())
        .collect();
    if let Some(dbname) = options.dbname.as_deref().filter(|text| !text.is_empty()) {
        pairs.extend(conninfo::parse(dbname)?);
    }
    Ok(pairs)
}
