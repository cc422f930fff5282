//! Adding a cluster's keys to a command line.
//!
//! The command line wins, then the cluster's entry, then the environment, then `[defaults]`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use engine::Result;
use engine::internal::{NamedCluster, is_path};

use super::Configuration;
use super::keys::key_of;

/// Beside those that a flag names itself.
const VARIABLES: [(&str, &str); 6] = [
    ("storage", "PBACKUP_STORAGE"),
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("username", "PGUSER"),
    ("dbname", "PGDATABASE"),
    ("temp-dir", "TMPDIR"),
];
/// How a backup is stored in the repository, which says nothing of any other output of `combine`.
const OF_STORING: [&str; 6] =
    ["compress", "copies", "parity", "encrypt-to", "volume-size", "writers"];
/// The commands that can do without a secret key, which may be kept on another host.
const KEYLESS: [&str; 10] =
    ["check", "copy", "expire", "hold", "info", "init", "list", "repair", "setup", "take"];
const KEEPING: [&str; 6] =
    ["keep_full", "keep_within", "keep_daily", "keep_weekly", "keep_monthly", "keep_yearly"];

/// A command line that has asked for a cluster.
struct AskingLine<'a> {
    command: &'a Command,
    matches: &'a ArgMatches,
}

/// `words` with the keys of the cluster that they ask for, and that cluster if it has named the
/// repository. Gives nothing, and reads nothing, if they ask for none. The file is read unless it is `known`.
pub fn serve(
    words: &[OsString],
    definition: &Command,
    known: Option<&Configuration>,
) -> Result<Option<(Vec<OsString>, Option<NamedCluster>)>> {
    let asks = |word: &OsString| word.as_encoded_bytes().starts_with(b"--cluster");
    if !words.iter().any(asks) && !is_set("PBACKUP_CLUSTER") {
        return Ok(None);
    }
    let mut lenient = definition.clone().ignore_errors(true);
    let Ok(matches) = lenient.try_get_matches_from_mut(words) else { return Ok(None) };
    let Some((name, matches)) = matches.subcommand() else { return Ok(None) };
    let line =
        AskingLine { command: lenient.find_subcommand(name).expect("it has matched"), matches };
    let cluster = matches.get_one::<String>("cluster");
    let Some(cluster) =
        cluster.filter(|_| !["man", "completions"].contains(&name) && !line.has("all"))
    else {
        return Ok(None);
    };
    let is_setup = name == "setup";
    let path = matches.get_one::<PathBuf>("config").map(|it| &**it);
    let file = match known {
        Some(file) => file,
        None => &Configuration::read(path, is_setup, definition)?,
    };
    if is_setup && file.find(cluster).is_none() {
        return Ok(None);
    }
    let (entry, mut added, mut served) =
        (file.require(cluster)?, Vec::<OsString>::new(), Vec::new());
    for flag in line.command.get_arguments() {
        let Some(key) = key_of(flag, name).filter(|key| line.takes(flag, key)) else { continue };
        let other_way = [("copies", "parity"), ("parity", "copies")]
            .iter()
            .any(|(own, other)| *own == key && entry.contains_key(*other));
        let is_outranked = other_way
            || flag.get_env().is_some_and(is_set)
            || VARIABLES.iter().any(|(it, variable)| *it == key && is_set(variable));
        let Some(values) = entry.get(key).or(file.defaults.get(key).filter(|_| !is_outranked))
        else {
            continue;
        };
        served.push(key);
        let is_absent = |file: &&String| {
            key == "identity" && KEYLESS.contains(&name) && !Path::new(file).exists()
        };
        added.extend(values.iter().filter(|it| !is_absent(it)).filter_map(|value| {
            match flag.get_long() {
                None => Some(value.into()),
                Some(long) if flag.get_action().takes_values() => {
                    Some(format!("--{long}={value}").into())
                }
                Some(long) => (value == "true").then(|| format!("--{long}").into()),
            }
        }));
    }
    // A role alone is no reason for `check` to make the server switch its WAL.
    let connects =
        ["host", "port", "dbname"].iter().any(|key| served.contains(key) || line.has(key));
    if name == "check" && !connects {
        added.retain(|word| !word.as_encoded_bytes().starts_with(b"--username="));
    }
    let named = served.contains(&"repo").then(|| NamedCluster {
        names_keys: served.contains(&"identity"),
        names_storage: !line.has("storage") && !is_set("PBACKUP_STORAGE"),
        ..file.name(cluster)
    });
    let at = after_command(words, name, definition);
    Ok(Some(([&words[..at], &added, &words[at..]].concat(), named)))
}

impl Configuration {
    /// As a server's commands name it.
    pub fn name(&self, cluster: &str) -> NamedCluster {
        let file =
            Some(self.path.clone()).filter(|path| path != Path::new(NamedCluster::USUAL_FILE));
        NamedCluster { name: cluster.into(), file, names_keys: true, names_storage: true }
    }
}

impl AskingLine<'_> {
    fn has(&self, id: &str) -> bool {
        self.matches.try_contains_id(id).is_ok()
            && self.matches.value_source(id) == Some(ValueSource::CommandLine)
    }

    /// Whether a key fits what this line asks for.
    fn takes(&self, flag: &Arg, key: &str) -> bool {
        let name = self.command.get_name();
        let conflicts =
            |one: &Arg, other: &Arg| self.command.get_arg_conflicts_with(one).contains(&other);
        let given = self.command.get_arguments().filter(|other| self.has(other.get_id().as_str()));
        if Vec::from_iter(given)
            .iter()
            .any(|other| conflicts(flag, other) || conflicts(other, flag))
        {
            return false;
        }
        let backups = ["backup", "backups"]
            .into_iter()
            .filter(|id| self.has(id))
            .flat_map(|id| self.matches.get_raw(id));
        let is_outside = self.has("outputs") && name == "take"
            || backups.flatten().any(|it| is_path(it.as_ref()));
        match key {
            // Those of the command line come later, and win place by place.
            "storage" => true,
            _ if self.has(flag.get_id().as_str()) => false,
            "repo" | "without" => !is_outside,
            "incremental" | "full-every" => !is_outside && !self.has("full"),
            "copies" | "parity" if self.has("copies") || self.has("parity") || is_outside => false,
            // A standby must not take the receiver's.
            "slot" => name == "wal-receive",
            // A host that only archives need not have the secret key.
            "identity" => !["wal-push", "wal-receive"].contains(&name),
            _ if name == "combine" && OF_STORING.contains(&key) => self.has("into_repo"),
            // Removing one backup is not the nightly job.
            _ if key.starts_with("keep-") => {
                KEEPING.iter().any(|id| self.has(id))
                    || !["backups", "timeline", "unrestorable", "unpin"]
                        .iter()
                        .any(|id| self.has(id))
            }
            _ => true,
        }
    }
}

fn is_set(variable: impl AsRef<std::ffi::OsStr>) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// The place after the word that is the command `name`, and not the value of a flag before it.
fn after_command(words: &[OsString], name: &str, definition: &Command) -> usize {
    let takes_value = |word: &OsString| {
        let long = word.to_str().and_then(|word| word.strip_prefix("--"));
        definition.get_arguments().any(|flag| {
            long.is_some() && flag.get_long() == long && flag.get_action().takes_values()
        })
    };
    let found = words.windows(2).position(|pair| pair[1] == name && !takes_value(&pair[0]));
    found.map_or(words.len(), |at| at + 2)
}
