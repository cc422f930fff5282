//! Command lines that are not run.

use std::ffi::OsString;

use clap::CommandFactory;
use clap::error::{ContextKind, ErrorKind};

use super::{Arguments, habits};

/// A mistake, or a request for help.
pub struct Rejection(pub clap::Error);

impl Rejection {
    pub(super) fn unknown_flag(&self) -> Option<String> {
        let flag = self.0.get(ContextKind::InvalidArg)?;
        (self.0.kind() == ErrorKind::UnknownArgument).then(|| flag.to_string())
    }

    /// For the mistakes that clap can name, but not explain.
    pub fn advice(&self, words: &[OsString]) -> Option<String> {
        let definition = Arguments::command();
        let command = words.iter().skip(1).find_map(|word| definition.find_subcommand(word));
        let command = command.map_or("", |command| command.get_name());
        let writes = ["take", "restore", "combine"].contains(&command);
        let context = |kind| self.0.get(kind).map(ToString::to_string).unwrap_or_default();
        let argument = context(ContextKind::InvalidArg);
        match self.0.kind() {
            ErrorKind::InvalidSubcommand => habits::command(&context(ContextKind::InvalidSubcommand)),
            ErrorKind::UnknownArgument if argument.starts_with('-') => habits::flag(command, &argument),
            ErrorKind::UnknownArgument if command == "restore" && words.iter().any(|word| word == "-o") => {
                Some(format!("{argument:?} is one argument too many\nhint: You have to name only the newest backup, by any one of its destinations, and put quotes around a value with spaces."))
            }
            ErrorKind::MissingRequiredArgument if argument.contains("<BACKUP>") => {
                Some("name a backup: its directory, or with --repo its id or latest".into())
            }
            ErrorKind::InvalidValue if argument.starts_with("--host") => {
                Some("-h needs the server's host, as in PostgreSQL's tools\nhint: The help is --help.".into())
            }
            ErrorKind::UnknownArgument if writes => {
                Some(format!("{argument:?} is one argument too many\nhint: You have to put -o before each directory to write, and quotes around a value with spaces."))
            }
            ErrorKind::UnknownArgument if ["list", "check"].contains(&command) => {
                Some(format!("unexpected argument\nhint: To name the repository, write --repo {argument}"))
            }
            ErrorKind::MissingRequiredArgument if command == "take" && argument.contains("<DIR>") => {
                Some("name the data directory, as in `pbackup take $PGDATA -o DIR` (is PGDATA set?), or a remote server with -h".into())
            }
            ErrorKind::MissingRequiredArgument if command == "setup" => {
                Some("name the data directory, and each member with --repo\nhint: --cluster alone is enough only for a cluster that the configuration has already.".into())
            }
            ErrorKind::MissingRequiredArgument if command == "expire" => {
                Some("say what to keep with --keep-full N or --keep-within 14d, or name the backups to remove\nhint: -n shows what would go.".into())
            }
            _ => None,
        }
    }
}
