//! Command lines that are not run.

use std::ffi::OsString;
use std::io::{self, Write};

use clap::CommandFactory;
use clap::error::{ContextKind, ErrorKind};
use console::Style;

use super::{Arguments, habits};
use crate::ui::{self, Screens, Status};

/// A mistake, or a request for help.
pub struct Rejection(pub(super) clap::Error);

impl Rejection {
    pub fn show(
        self,
        words: &[OsString],
        screens: Screens,
        out: &mut dyn Write,
        log: &mut dyn Write,
    ) -> Status {
        if !self.0.use_stderr() {
            let help = self.0.render();
            let help =
                if screens.out.has_colour { help.ansi().to_string() } else { help.to_string() };
            return match out.write_all(help.as_bytes()) {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Status::Failed,
                _ => Status::Done,
            };
        }
        let text = self
            .advice(words)
            .map_or_else(|| self.0.to_string(), |advice| format!("error: {advice}"));
        let text = ui::printable(text.replace("try '-?'", "try '--help'").trim_end());
        let _ = match text.strip_prefix("error: ") {
            Some(rest) => writeln!(
                log,
                "pbackup: {}{rest}",
                screens.log.paint("error: ", Style::new().red().bold())
            ),
            None => writeln!(log, "{text}"),
        };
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

    /// For the mistakes that clap can name, but not explain.
    fn advice(&self, words: &[OsString]) -> Option<String> {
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
                Some(format!("{argument:?} is one argument too many; name only the newest backup, by any one of its destinations, and put quotes around a value with spaces"))
            }
            ErrorKind::MissingRequiredArgument if argument.contains("<BACKUP>") => {
                Some("name a backup: its directory, or with --repo its id or latest".into())
            }
            ErrorKind::InvalidValue if argument.starts_with("--host") => {
                Some("-h needs the server's host, as in PostgreSQL's tools; the help is --help".into())
            }
            ErrorKind::UnknownArgument if writes => {
                Some(format!("{argument:?} is one argument too many; put -o before each directory to write, and quotes around a value with spaces"))
            }
            ErrorKind::UnknownArgument if ["list", "check"].contains(&command) => {
                Some(format!("unexpected argument; name the repository with --repo {argument}"))
            }
            ErrorKind::MissingRequiredArgument if command == "take" && argument.contains("<DIR>") => {
                Some("name the data directory, as in `pbackup take $PGDATA -o DIR` (is PGDATA set?), or a remote server with -h".into())
            }
            ErrorKind::MissingRequiredArgument if command == "expire" => {
                Some("say what to keep with --keep-full N or --keep-within 14d, or name the backups to remove; -n shows what would go".into())
            }
            _ => None,
        }
    }
}
