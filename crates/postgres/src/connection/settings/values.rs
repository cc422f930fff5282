//! The value of each keyword, merged from all sources.

use std::collections::BTreeMap;
use std::path::Path;

use super::keywords::{KEYWORDS, Pairs, Support::Only, find};
use super::{Environment, Options, SettingsProblem, conninfo, service};

/// These end up in messages, ours or the server's.
const PRINTED: [&str; 4] = ["dbname", "host", "service", "user"];

struct Value {
    text: String,
    /// Where it came from, if not from the command line.
    origin: Option<&'static str>,
}

#[derive(Default)]
pub(super) struct KeywordValues(BTreeMap<&'static str, Value>);

impl KeywordValues {
    pub(super) fn gather(
        options: &Options,
        environment: Environment<'_>,
        home: &Path,
    ) -> Result<Self, SettingsProblem> {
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
    ) -> Result<Option<T>, SettingsProblem> {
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

    pub(super) fn integer(&self, keyword: &str) -> Result<Option<i32>, SettingsProblem> {
        let parsed = self.get(keyword).map(|text| text.trim_matches(conninfo::is_space).parse());
        parsed.transpose().map_err(|_| self.invalid(keyword, "a whole number"))
    }

    /// For settings where zero or less means "no limit" or "the system's choice".
    pub(super) fn positive(&self, keyword: &str) -> Result<Option<u64>, SettingsProblem> {
        let number = self.integer(keyword)?.filter(|number| *number > 0);
        Ok(number.map(|number| number.unsigned_abs().into()))
    }

    pub(super) fn invalid(&self, keyword: &str, expected: &str) -> SettingsProblem {
        SettingsProblem::Invalid { setting: self.label(keyword), expected: expected.to_owned() }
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
    ) -> Result<(), SettingsProblem> {
        if let Some(text) = environment(variable).filter(|_| !self.0.contains_key(keyword)) {
            let text = text.into_string();
            let text = text.map_err(|_| self.invalid(variable, "UTF-8 text"))?;
            self.offer(keyword, text, Some(variable));
        }
        Ok(())
    }

    /// Catches `host= password=x`, `host=a;password=x`, and a URI that is misspelt or misplaced.
    fn refuse_stray_passwords(&self) -> Result<(), SettingsProblem> {
        for keyword in self.0.keys().filter(|keyword| **keyword != "password") {
            let text = self.get(keyword).unwrap_or_default().to_ascii_lowercase();
            if (*keyword != "options" && text.contains("password="))
                || (PRINTED.contains(keyword) && text.contains("://"))
            {
                let expected = "a single value\
                     \nhint: Give -d either keyword=value pairs separated by spaces, or a URI \
                     that starts with postgresql://";
                return Err(self.invalid(keyword, expected));
            }
        }
        Ok(())
    }

    fn refuse_unsupported(&self) -> Result<(), SettingsProblem> {
        for (keyword, _, support) in KEYWORDS {
            // The server reads `replication`, and unlike libpq takes any letter case.
            let is_same =
                |a: &str, b| a == b || *keyword == "replication" && a.eq_ignore_ascii_case(b);
            if let (Only(harmless), Some(text)) = (support, self.get(keyword))
                && !harmless.iter().any(|value| is_same(value, text))
            {
                let setting = self.label(keyword);
                return Err(match harmless {
                    [] => SettingsProblem::Unsupported { setting },
                    _ => SettingsProblem::UnsupportedValue {
                        setting,
                        allowed: harmless.join(" or "),
                    },
                });
            }
        }
        Ok(())
    }
}

/// The command line, weakest first.
fn explicit(options: &Options) -> Result<Pairs, SettingsProblem> {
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
