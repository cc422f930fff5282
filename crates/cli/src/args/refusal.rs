//! Command lines that are not run.

use std::ffi::OsString;
use std::io::Write;

use clap::error::{ContextKind, ErrorKind};

use crate::ui::{self, Status};

/// Flags that parse, but do not go together.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// A mistake, or a request for help.
pub struct Refusal(pub(super) clap::Error);

/// Flags of pg_basebackup that we lack, and what to do instead.
const STOCK_FLAGS: &[(&[&str], &str)] = &[
    (&["-D", "--pgdata"], "the source is DIR, the output is -o: pbackup take DIR -o OUTPUT"),
    (
        &["-R", "--write-recovery-conf"],
        "in the restored directory, create standby.signal and set primary_conninfo",
    ),
    (&["-t", "--target"], "pbackup writes where it runs; name the directories with -o"),
    (&["--waldir"], "move pg_wal of the restored directory, and leave a link in its place"),
    (
        &["-S", "--slot", "-C", "--create-slot", "--no-slot"],
        "pbackup always uses a temporary slot of its own; create a standby's slot with SQL",
    ),
    (
        &["-s", "--status-interval"],
        "pbackup reads WAL from files and sends no status; leave it out",
    ),
    (
        &["-n", "--no-clean"],
        "a failed backup is always removed, so that none is mistaken for whole",
    ),
    (&["--no-manifest"], "the manifest commits a backup; --manifest-checksums NONE makes it small"),
    (&["--manifest-force-encode"], "names are encoded where they have to be; leave it out"),
    (&["--no-estimate-size"], "the size comes with the list of files, at no cost; leave it out"),
];

impl Refusal {
    pub fn show(self, words: &[OsString], out: &mut dyn Write, log: &mut dyn Write) -> Status {
        if !self.0.use_stderr() {
            return write!(out, "{}", self.0).map_or(Status::Failed, |()| Status::Done);
        }
        let text = self.stock_advice(words).unwrap_or_else(|| self.0.to_string());
        let text = text.replace("try '-?'", "try '--help'");
        let prefix = if text.starts_with("error") { "pbackup: " } else { "" };
        let _ = writeln!(log, "{prefix}{}", ui::printable(text.trim_end()));
        if words.iter().any(|word| word == "--json") {
            let message = text.split("\n\n").next().unwrap_or_default();
            let _ = writeln!(
                out,
                "{}",
                ui::failure_as_json(message.trim_start_matches("error: ").trim())
            );
        }
        Status::WrongUsage
    }

    pub(super) fn unknown_flag(&self) -> Option<String> {
        let flag = self.0.get(ContextKind::InvalidArg)?;
        (self.0.kind() == ErrorKind::UnknownArgument).then(|| flag.to_string())
    }

    fn stock_advice(&self, words: &[OsString]) -> Option<String> {
        let flag = self.unknown_flag().filter(|_| words.iter().any(|word| word == "take"))?;
        let (_, advice) = STOCK_FLAGS.iter().find(|(flags, _)| flags.contains(&flag.as_str()))?;
        Some(format!("error: pbackup has no {flag}; {advice}"))
    }
}
