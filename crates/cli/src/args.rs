//! The command line.

mod combine;
pub mod config;
mod connect;
mod documentation;
mod find;
mod habits;
mod inspection;
mod mount;
mod recovery;
mod rejection;
mod repair;
mod repository;
mod setup;
pub mod storage;
mod take;
#[cfg(test)]
mod tests;
mod time;
mod values;
mod wal;
mod writing;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use engine::internal::NamedCluster;
use engine::{Context, Error, WarningCode, error};
use tracing::Level;

pub use self::combine::CombineArgs;
use self::connect::ConnectArgs;
pub use self::documentation::{CompletionsArgs, ManArgs};
pub use self::find::FindArgs;
pub use self::inspection::{InfoArgs, ProbeArgs, VerifyArgs};
pub use self::mount::{MountArgs, OpenArgs};
pub use self::recovery::{DrillArgs, PrefetchArgs, RecoveryArgs, RestoreArgs};
pub use self::rejection::Rejection;
pub use self::repair::RepairArgs;
pub use self::repository::{
    CheckArgs, CopyArgs, ExpireArgs, HoldArgs, InitArgs, ListArgs, RepoArgs,
};
pub use self::setup::SetupArgs;
pub use self::take::TakeArgs;
pub use self::wal::{WalGetArgs, WalPushArgs, WalReceiveArgs};
pub use self::writing::{EncryptionArgs, SyncingArgs, WritingArgs};

const OPENING: &str = "\
Fast, parallel physical backups for PostgreSQL. Start with:

  pbackup take $PGDATA -o /mnt/a/mon         # back up, with the server running
  pbackup verify /mnt/a/mon                  # check every byte
  pbackup restore /mnt/a/mon -o restored     # get a directory to start on";

const CLOSING: &str = "\
`pbackup COMMAND --help` has the common uses of each, and its flags.

Exit status:
  0  done
  1  failed
  2  wrong usage
  3  done, with a warning that needs a person";

/// A command's help leads with its common uses.
const LAYOUT: &str = "{about}\n\n{before-help}{usage-heading} {usage}\n\n{all-args}{after-help}";

#[derive(Parser)]
#[command(name = "pbackup", version, propagate_version = true, about = OPENING, after_help = CLOSING)]
#[command(disable_help_flag = true, args_override_self = true, max_term_width = 95)]
#[command(mut_subcommands = |command| command.help_template(LAYOUT))]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub reporting: ReportingArgs,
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
    /// Settings for one place in S3, in Azure or on an SFTP server (repeats; also in
    /// PBACKUP_STORAGE). S3: profile, endpoint, region, storage-class, lock-for, lock-mode. Azure:
    /// connection-file, endpoint, storage-class. SFTP: ssh-config, fsync. All: patience
    #[arg(
        long,
        global = true,
        value_name = "ADDRESS,KEY=VALUE,…",
        help_heading = "Remote storage"
    )]
    pub storage: Vec<String>,
    /// Take the repository and other flags from this cluster's entry in the configuration
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        env = "PBACKUP_CLUSTER",
        hide_env_values = true
    )]
    #[arg(help_heading = "Configuration")]
    pub cluster: Option<String>,
    /// The configuration file, which is read only for a cluster [default: /etc/pbackup.toml]
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "PBACKUP_CONFIG",
        hide_env_values = true
    )]
    #[arg(help_heading = "Configuration")]
    pub config: Option<PathBuf>,
    /// Present if the configuration has named the repository.
    #[arg(skip)]
    named: Option<NamedCluster>,
    /// As they were typed.
    #[arg(skip)]
    pub words: Vec<OsString>,
    /// Show this help
    // As in PostgreSQL's tools, -h is the host.
    #[arg(short = '?', long, global = true, action = ArgAction::Help, display_order = 1000)]
    help: (),
}

#[derive(Subcommand)]
pub enum Command {
    /// Back up a running server, a stopped cluster or an ordinary directory
    Take(Box<TakeArgs>),
    /// Read every byte of backups and their ancestors, and check it
    Verify(VerifyArgs),
    /// Make a directory to start a server on, recovered to a chosen point
    Restore(Box<RestoreArgs>),
    /// Show at once the directory that restore would write, and fetch what is read
    Mount(Box<MountArgs>),
    /// Run psql, pg_dump or any command against a private server on a backup
    Open(Box<OpenArgs>),
    /// Join a chain of backups into a full one, as pg_combinebackup does
    Combine(CombineArgs),
    /// Show what a backup is, where its bytes lie and how each mount performed
    Info(InfoArgs),
    /// Set a running server up: a repository, archiving, the configuration, timers and a first backup
    Setup(Box<SetupArgs>),
    /// Make a repository for the backups and the WAL of one cluster
    Init(InitArgs),
    /// Show a repository's backups, and the times that can be restored
    List(ListArgs),
    /// List the transactions that dropped, truncated, deleted or updated the most
    Find(FindArgs),
    /// Check, from metadata alone, that a repository is whole and current
    Check(CheckArgs),
    /// Rebuild what is lost or damaged, from parity, copies or another repository
    Repair(RepairArgs),
    /// Remove old backups, and the WAL that only they need
    #[command(
        override_usage = "pbackup expire [OPTIONS] <BACKUP|--keep-…|--timeline|--unrestorable>\n       pbackup expire [OPTIONS] --unpin <PIN>"
    )]
    Expire(ExpireArgs),
    /// Keep a backup from expire, until a time or until it is released
    Hold(HoldArgs),
    /// Bring another repository up to date with backups and WAL
    Copy(CopyArgs),
    /// Restore into scratch space, start the copy, check its data, and clean up
    Drill(DrillArgs),
    /// Archive one WAL file; for archive_command
    WalPush(WalPushArgs),
    /// Stream WAL into a repository as it is written, so that no commit dies with the server
    WalReceive(Box<WalReceiveArgs>),
    /// Fetch one WAL file from the archive; for restore_command
    WalGet(WalGetArgs),
    /// Beside a recovering server, read ahead the blocks that its replay will need
    Prefetch(PrefetchArgs),
    /// Measure how fast mounts write, alone and together
    Probe(ProbeArgs),
    /// Print the script that completes pbackup's commands and flags in a shell
    Completions(CompletionsArgs),
    /// Print a manual page, or write them all
    Man(ManArgs),
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Reporting")]
pub struct ReportingArgs {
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
    /// Add a log of this run to FILE: its command line, decisions, warnings and result
    #[arg(long, global = true, display_order = 905, value_name = "FILE")]
    pub log_file: Option<PathBuf>,
    /// How much the log has; without --log-file, it goes to stderr [default: info]
    #[arg(long, global = true, display_order = 906, value_name = "LEVEL", ignore_case = true)]
    #[arg(value_parser = values::one_of(&[("error", Level::ERROR), ("warning", Level::WARN), ("~warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)]))]
    pub log_level: Option<Level>,
}

impl ReportingArgs {
    pub fn accepts(&self, code: WarningCode) -> bool {
        self.accept_warnings.iter().any(|codes| codes.contains(&code))
    }
}

#[derive(Args, Clone)]
pub struct JobsArgs {
    /// Threads that read, check and compress [default: all cores]
    #[arg(short, long, value_name = "N", value_parser = values::nonzero::<1024>)]
    #[arg(help_heading = "Speed")]
    jobs: Option<NonZeroUsize>,
}

#[derive(Args, Clone)]
pub struct SearchArgs {
    /// Also look here for destinations and parents that have moved (repeats)
    #[arg(long = "search", value_name = "DIR")]
    #[arg(help_heading = "Finding backups")]
    pub directories: Vec<PathBuf>,
}

impl Arguments {
    pub fn read(words: &[OsString]) -> Result<Self, Rejection> {
        match Self::parse_words(words, None) {
            // Where there is no host to name, -h means what it does elsewhere.
            Err(refusal) if refusal.unknown_flag().as_deref() == Some("-h") => {
                let words = words
                    .iter()
                    .map(|word| if word == "-h" { "--help".into() } else { word.clone() });
                Self::parse_words(&words.collect::<Vec<_>>(), None)
            }
            result => result,
        }
    }

    /// A variable that is empty counts as not set.
    pub fn parse_words(
        words: &[OsString],
        file: Option<&config::Configuration>,
    ) -> Result<Self, Rejection> {
        let unset = |flag: Arg| match flag.get_env().and_then(std::env::var_os) {
            Some(value) if value.is_empty() => flag.env(None),
            _ => flag,
        };
        let mut definition =
            Self::command().mut_args(unset).mut_subcommands(|command| command.mut_args(unset));
        let served = config::serving::serve(words, &definition, file).map_err(|error| {
            Rejection(clap::Error::raw(ErrorKind::ValueValidation, format!("{error}\n")))
        })?;
        let (all, named) = served.unwrap_or_else(|| (words.into(), None));
        let matches = definition.try_get_matches_from_mut(all).map_err(Rejection)?;
        let parsed = Self::from_arg_matches(&matches)
            .map_err(|error| Rejection(error.format(&mut definition)))?;
        Ok(Self { named, words: words.into(), ..parsed })
    }

    /// Gives `context` what the line says of this host.
    pub fn apply(&self, context: &mut Context) -> Result<(), Error> {
        let (jobs, temp_dir) = self.command.resources();
        context.jobs = jobs;
        context.identity_files = self.identity.clone();
        context.temp_dir = temp_dir.unwrap_or_else(std::env::temp_dir);
        context.storage = storage::settings(&self.storage)?;
        context.cluster = self.named.clone();
        Ok(())
    }
}

impl Command {
    /// Its `-j` and its `--temp-dir`.
    fn resources(&self) -> (Option<NonZeroUsize>, Option<PathBuf>) {
        match self {
            Self::Take(it) => (it.jobs.jobs, it.temp_dir.clone()),
            Self::Restore(it) => (it.jobs.jobs, it.temp_dir.clone()),
            Self::Mount(it) => (it.jobs.jobs, it.temp_dir.clone()),
            Self::Open(it) => (it.jobs.jobs, it.temp_dir.clone()),
            Self::Combine(CombineArgs { jobs, temp_dir, .. })
            | Self::Drill(DrillArgs { jobs, temp_dir, .. }) => (jobs.jobs, temp_dir.clone()),
            Self::WalReceive(it) => (it.jobs.jobs, None),
            Self::Verify(VerifyArgs { jobs, .. })
            | Self::Find(FindArgs { jobs, .. })
            | Self::Copy(CopyArgs { jobs, .. })
            | Self::Repair(RepairArgs { jobs, .. })
            | Self::WalPush(WalPushArgs { jobs, .. })
            | Self::WalGet(WalGetArgs { jobs, .. }) => (jobs.jobs, None),
            _ => (None, None),
        }
    }

    /// Whether its process goes on after the command has returned.
    pub fn goes_to_background(&self) -> bool {
        matches!(self, Self::Mount(mount) if !mount.foreground)
    }

    /// Whether a server runs it, which wants to see it die of the signals that it sends.
    pub fn is_run_by_server(&self) -> bool {
        matches!(self, Self::WalPush(_) | Self::WalGet(_))
    }
}

/// After this long without an answer, a member is absent.
pub fn member_timeout() -> Result<Option<Duration>, Error> {
    const NAME: &str = "PBACKUP_MEMBER_TIMEOUT";
    let Some(text) = std::env::var_os(NAME).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let read = values::duration(&text.to_string_lossy());
    read.map(Some).map_err(|advice| error!(Usage, "{NAME} is {text:?}: {advice}"))
}
