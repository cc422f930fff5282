//! Which flags the keys of the configuration stand for.

use std::any::TypeId;
use std::collections::BTreeSet;
use std::error::Error;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Command};

use crate::args::storage;

/// They say which keys are read, or only make sense once.
const NO_KEYS: [&str; 17] = [
    "all",
    "cluster",
    "config",
    "dry-run",
    "expect",
    "fill-spool",
    "help",
    "release",
    "replace",
    "target-immediate",
    "target-lsn",
    "target-name",
    "target-time",
    "target-xid",
    "timeline",
    "unpin",
    "version",
];
/// The commands whose DIR is `source`.
const WITH_SOURCE: [&str; 4] = ["take", "check", "setup", "wal-receive"];

/// The key that stands for `flag` of the command `name`.
pub fn key_of<'a>(flag: &'a Arg, name: &str) -> Option<&'a str> {
    match flag.get_long() {
        _ if flag.get_id() == "directory" => WITH_SOURCE.contains(&name).then_some("source"),
        Some("compress") if name.starts_with("wal-") => Some("wal-compress"),
        // Here they mean something else. With `standby`, an outage would end a recovery early.
        Some("standby" | "wait") if name == "wal-get" => None,
        Some("until") if name == "hold" => None,
        long => long.filter(|long| !NO_KEYS.contains(long)),
    }
}

fn all(definition: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    let commands = [definition].into_iter().chain(definition.get_subcommands());
    commands.flat_map(|command| {
        command.get_arguments().filter_map(|flag| Some((key_of(flag, command.get_name())?, flag)))
    })
}

/// Returns the `values` as a command line would have them. Paths start from the file's `folder`,
/// since a server runs its commands elsewhere.
pub fn check(
    key: &str,
    values: Option<Vec<String>>,
    folder: &Path,
    definition: &Command,
) -> Result<Vec<String>, String> {
    let flags =
        Vec::from_iter(all(definition).filter(|(name, _)| *name == key).map(|(_, flag)| flag));
    let Some(flag) = flags.first() else {
        if NO_KEYS.contains(&key) {
            return Err(format!(
                "{key} is no key\nhint: Give --{key} on the command line that needs it."
            ));
        }
        let known = BTreeSet::from_iter(all(definition).map(|(name, _)| name));
        let short = &key[..key.floor_char_boundary(64)];
        let nearest = known.into_iter().min_by_key(|name| strsim::damerau_levenshtein(name, short));
        return Err(format!(
            "there is no key {short:?}\nhint: The nearest is {}.",
            nearest.unwrap_or_default()
        ));
    };
    let repeats = matches!(flag.get_action(), ArgAction::Append);
    let values =
        values.ok_or_else(|| format!("{key} takes a text, a number or a list of those"))?;
    if values.len() != 1 && !repeats {
        return Err(format!("{key} takes one value, and not a list"));
    }
    let check = |value: String| {
        if !flag.get_action().takes_values() {
            return truth(&value).map(String::from).ok_or("give true or false".to_owned());
        }
        let is_path =
            flag.get_value_parser().type_id() == TypeId::of::<PathBuf>() && key != "incremental";
        if key == "storage" {
            storage::parse(&value)?;
        }
        // Two commands may read one flag differently.
        flags.iter().map(|flag| parse(flag, &value)).reduce(Result::or).unwrap_or(Ok(()))?;
        match value {
            _ if !is_path || value.contains("://") => Ok(value),
            _ if value.starts_with(['~', '$']) => {
                Err("no shell reads this file, so write the whole path".into())
            }
            _ => Ok(folder.join(value).to_string_lossy().into()),
        }
    };
    let checked: Result<_, String> = values.into_iter().map(check).collect();
    checked.map_err(|why| format!("{key} is not valid: {why}"))
}

fn truth(text: &str) -> Option<&'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "on" | "yes" | "1" => Some("true"),
        "false" | "off" | "no" | "0" => Some("false"),
        _ => None,
    }
}

fn parse(flag: &Arg, value: &str) -> Result<(), String> {
    let alone = Arg::new("value").long("value").value_parser(flag.get_value_parser().clone());
    let alone =
        alone.ignore_case(flag.is_ignore_case_set()).value_delimiter(flag.get_value_delimiter());
    let parsed =
        Command::new("").arg(alone).try_get_matches_from(["", &format!("--value={value}")]);
    parsed.map(drop).map_err(|error| {
        let choices = flag.get_possible_values();
        let choices =
            Vec::from_iter(choices.iter().filter(|it| !it.is_hide_set()).map(|it| it.get_name()));
        match error.source() {
            Some(why) => why.to_string(),
            None if value.is_empty() => "it is empty".into(),
            None if !choices.is_empty() => format!("give one of {}", choices.join(", ")),
            None => error.to_string().trim_start_matches("error: ").trim_end().into(),
        }
    })
}
