//! The command line.

mod combine;
mod habits;
mod recovery;
mod refusal;
mod repository;
mod take;
#[cfg(test)]
mod tests;
mod time;
mod values;
mod writing;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use blockio::internal::limits;
use clap::{Arg, ArgAction, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
use engine::internal::WarningCode;

pub use self::combine::{Combine, CopyMethod};
pub use self::recovery::{Drill, Prefetch, Recovery, Restore};
pub use self::refusal::{Refusal, Usage};
pub use self::repository::{Check, Copy, Expire, Init, List, Repo, WalGet, WalPush};
pub use self::take::{Changes, Checkpoint, Connect, Take, WalMethod};
pub use self::writing::{Encryption, Syncing, Writing};

/// A piece as it is read, decoded and encoded.
const JOB_BYTES: u64 = 16 << 20;

const OPENING: &str = "\
Fast, parallel physical backups for PostgreSQL. Start with:

  pbackup take $PGDATA -o /mnt/a/mon         # back up, with the server running
  pbackup verify /mnt/a/mon                  # check every byte
  pbackup restore /mnt/a/mon -o restored     # get a directory to start on";

const CLOSING: &str = "\
`pbackup COMMAND --help` has the flags of each, and examples.

Exit status:
  0  done
  1  failed
  2  wrong usage
  3  done, with a warning that needs a person";

#[derive(Parser)]
#[command(name = "pbackup", version, propagate_version = true, about = OPENING, after_help = CLOSING)]
#[command(disable_help_flag = true, args_override_self = true, max_term_width = 95)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub reporting: Reporting,
    /// A file of age secret keys, to read what is encrypted (repeats)
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "PBACKUP_IDENTITY",
        hide_env_values = true
    )]
    #[arg(help_heading = "Encryption")]
    pub identity: Vec<PathBuf>,
    /// Show this help
    // As in PostgreSQL's tools, -h is the host.
    #[arg(short = '?', long, global = true, action = ArgAction::Help, display_order = 1000)]
    help: (),
}

#[derive(Subcommand)]
pub enum Command {
    /// Back up a running server, a stopped cluster or an ordinary directory
    Take(Box<Take>),
    /// Read every byte of backups and their ancestors, and check it
    Verify(Verify),
    /// Make a directory to start a server on, recovered to a chosen point
    Restore(Box<Restore>),
    /// Join a chain of backups into a full one, as pg_combinebackup does
    Combine(Combine),
    /// Show what a backup is, where its bytes lie and how each mount performed
    Info(Info),
    /// Make a repository for the backups and the WAL of one cluster
    Init(Init),
    /// Show a repository's backups, and the times that can be restored
    List(List),
    /// Check, from metadata alone, that a repository is whole and current
    Check(Check),
    /// Remove old backups, and the WAL that only they need
    #[command(
        override_usage = "pbackup expire [OPTIONS] <BACKUP|--keep-full|--keep-within|--timeline|--unrestorable>"
    )]
    Expire(Expire),
    /// Bring another repository up to date with backups and WAL
    Copy(Copy),
    /// Restore into scratch space, start the copy, check its data, and clean up
    Drill(Drill),
    /// Archive one WAL file; for archive_command
    WalPush(WalPush),
    /// Fetch one WAL file from the archive; for restore_command
    WalGet(WalGet),
    /// Beside a recovering server, read ahead the blocks that its replay will need
    Prefetch(Prefetch),
    /// Measure how fast mounts write, alone and together
    Probe(Probe),
    /// Print the script that completes pbackup's commands and flags in a shell
    Completions(Completions),
    /// Print a manual page, or write them all
    Man(Man),
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Reporting")]
pub struct Reporting {
    /// Print the result as one JSON object, on failure too
    #[arg(long, global = true, display_order = 900)]
    pub json: bool,
    /// Print only warnings and errors
    #[arg(short, long, global = true, display_order = 901)]
    pub quiet: bool,
    /// Say what is being done
    #[arg(short, long, global = true, display_order = 902)]
    pub verbose: bool,
    /// Report progress even without a terminal, a line at a time
    #[arg(short = 'P', long, global = true, display_order = 903)]
    pub progress: bool,
    /// Exit with 0 in place of 3 after warnings with these codes, or with all
    #[arg(long, global = true, display_order = 904, value_name = "CODE,…", value_delimiter = ',')]
    #[arg(value_parser = values::warning_codes)]
    accept_warnings: Vec<&'static [WarningCode]>,
}

impl Reporting {
    pub fn accepts(&self, code: WarningCode) -> bool {
        self.accept_warnings.iter().any(|codes| codes.contains(&code))
    }
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  pbackup verify /mnt/a/tue                  # with its ancestors
  pbackup verify latest --repo /mnt/a/pg
  pbackup verify --repo /mnt/a/pg            # every backup, and the WAL")]
pub struct Verify {
    /// Any one destination of each backup, or its id in the repository [default: all, and the WAL]
    #[arg(required_unless_present = "repo", value_name = "BACKUP")]
    pub backups: Vec<PathBuf>,
    /// Do not check the WAL records of a backup by pg_basebackup
    #[arg(short = 'n', long)]
    pub no_parse_wal: bool,
    /// Check the WAL records that the backup needs in this directory, in place of its own
    #[arg(short = 'w', long, value_name = "DIR", alias = "wal-path", requires = "backups")]
    pub wal_directory: Option<PathBuf>,
    #[command(flatten)]
    pub repo: Repo,
    #[command(flatten)]
    pub jobs: Jobs,
    #[command(flatten)]
    pub search: Search,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  pbackup info /mnt/a/mon
  pbackup info latest --repo /mnt/a/pg --json")]
pub struct Info {
    /// Any one destination of the backup, or its id in the repository
    pub backup: PathBuf,
    #[command(flatten)]
    pub repo: Repo,
    #[command(flatten)]
    pub search: Search,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  pbackup probe /mnt/a /mnt/b\n  pbackup probe /mnt/nfs --time 10s --space 4G"
)]
pub struct Probe {
    /// A directory on each mount
    #[arg(required = true, value_name = "DIR")]
    pub directories: Vec<PathBuf>,
    /// How long each measurement writes; there are five for each mount, and two for all
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = values::duration)]
    pub time: Duration,
    /// The most that a mount holds at once; never more than half of its free space
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = values::size)]
    pub space: u64,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  pbackup completions bash >/etc/bash_completion.d/pbackup
  pbackup completions zsh >/usr/local/share/zsh/site-functions/_pbackup
  pbackup completions fish >~/.config/fish/completions/pbackup.fish")]
pub struct Completions {
    /// The shell to write it for
    #[arg(ignore_case = true)]
    pub shell: Shell,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  pbackup man take | man -l -
  pbackup man -o /usr/local/share/man/man1")]
pub struct Man {
    /// The command whose page to print [default: pbackup's own]
    pub command: Option<String>,
    /// Write every page into this directory, in place of those that are there
    #[arg(short, long, value_name = "DIR", conflicts_with = "command")]
    pub output: Option<PathBuf>,
}

#[derive(Args, Clone)]
pub struct Jobs {
    /// Threads that read, check and compress [default: all cores]
    #[arg(short, long, value_name = "N", value_parser = values::count::<1024>)]
    jobs: Option<usize>,
}

#[derive(Args, Clone)]
pub struct Search {
    /// Also look here for destinations and parents that have moved (repeats)
    #[arg(long = "search", value_name = "DIR")]
    pub directories: Vec<PathBuf>,
}

impl Arguments {
    pub fn read(words: &[OsString]) -> Result<Self, Refusal> {
        match Self::parse_words(words) {
            // Where there is no host to name, -h means what it does elsewhere.
            Err(refusal) if refusal.unknown_flag().as_deref() == Some("-h") => {
                let words = words
                    .iter()
                    .map(|word| if word == "-h" { "--help".into() } else { word.clone() });
                Self::parse_words(&words.collect::<Vec<_>>())
            }
            result => result,
        }
    }

    /// A variable that is empty counts as not set.
    fn parse_words(words: &[OsString]) -> Result<Self, Refusal> {
        let unset = |flag: Arg| match flag.get_env().and_then(std::env::var_os) {
            Some(value) if value.is_empty() => flag.env(None),
            _ => flag,
        };
        let mut definition =
            Self::command().mut_args(unset).mut_subcommands(|command| command.mut_args(unset));
        let matches = definition.try_get_matches_from_mut(words).map_err(Refusal)?;
        Self::from_arg_matches(&matches).map_err(|error| Refusal(error.format(&mut definition)))
    }
}

impl Command {
    /// Whether it runs beside the database, whose page cache it must then leave alone.
    pub fn spares_cache(&self) -> bool {
        matches!(self, Self::Take(_) | Self::WalPush(_) | Self::Copy(_))
    }

    /// What a signal leaves of its work.
    pub fn when_interrupted(&self) -> &'static str {
        match self {
            Self::Restore(restore) if restore.delta && !restore.dry_run => {
                "the directory may be half changed, and then does not start; run the command again"
            }
            Self::Take(_) | Self::Combine(_) | Self::Restore(_) | Self::Drill(_) => {
                "nothing was kept"
            }
            _ => "run it again to finish",
        }
    }

    /// Whether a server runs it, which wants to see it die of the signals that it sends.
    pub fn is_run_by_server(&self) -> bool {
        matches!(self, Self::WalPush(_) | Self::WalGet(_))
    }
}

impl Jobs {
    /// As many as were asked for, or as the limits on memory and open files allow.
    pub fn count(&self) -> usize {
        limits::fit_descriptors(limits::fit(self.jobs.unwrap_or_else(cores), JOB_BYTES), 2)
    }
}

pub fn cores() -> usize {
    limits::cores()
}
