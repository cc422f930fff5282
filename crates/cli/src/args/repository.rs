//! The arguments of the commands that keep a repository.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{ArgGroup, Args};
use engine::{BranchName, RepositoryOptions, Timestamp};

use super::{ConnectArgs, JobsArgs, time, values};

#[derive(Args, Clone, Default)]
#[group(id = "repository")]
pub struct RepoArgs {
    /// Any member of the repository; give each one that has moved (repeats)
    #[arg(long, value_name = "REPO", env = "PBACKUP_REPO", hide_env_values = true)]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    #[arg(help_heading = "Repository")]
    pub repo: Vec<PathBuf>,
    /// Accept the loss of this absent member (repeats)
    #[arg(long, value_name = "MEMBER", help_heading = "Repository")]
    pub without: Vec<PathBuf>,
}

impl RepoArgs {
    pub fn options(&self) -> RepositoryOptions {
        let mut options = RepositoryOptions::new(&self.repo);
        options.without = self.without.clone();
        options
    }

    /// PBACKUP_REPO may be set for good, so unlike --repo it gives way to a path.
    pub fn unless(&self, has_path: bool) -> RepositoryOptions {
        let is_inherited = std::env::var_os("PBACKUP_REPO").is_some_and(|path| self.repo == [path]);
        if has_path && is_inherited { RepositoryOptions::default() } else { self.options() }
    }
}

#[derive(Args)]
#[command(before_help = "\
Examples:
  # A repository on two disks
  pbackup init /mnt/a/pg /mnt/b/pg
  # One more disk for it
  pbackup init /mnt/c/pg --add-to /mnt/a/pg
  # A new disk in place of a lost one. Run `pbackup repair` afterwards
  pbackup init /mnt/c/pg --add-to /mnt/a/pg --without /mnt/b/pg")]
pub struct InitArgs {
    /// A new or empty directory on each mount; with --upgrade, any member
    #[arg(required = true, value_name = "DIR")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub directories: Vec<PathBuf>,
    /// Add them to this repository (repeats for members that have moved)
    #[arg(long, value_name = "REPO")]
    pub add_to: Vec<PathBuf>,
    /// Let a repository have filtered WAL and holds; release 1 can then no longer use it
    #[arg(long)]
    pub upgrade: bool,
    /// Do without this absent member; with --add-to, for good (repeats)
    #[arg(long, value_name = "MEMBER")]
    pub without: Vec<PathBuf>,
}

#[derive(Args)]
#[command(before_help = "\
Examples:
  # By the cluster's name in the configuration
  pbackup list --cluster main
  # By any member of the repository, for a program
  pbackup list --repo /mnt/a/pg --json")]
pub struct ListArgs {
    #[command(flatten)]
    pub repo: RepoArgs,
}

#[derive(Args)]
#[command(before_help = "\
Examples:
  # Is all in order, with a backup from last night?
  pbackup check --cluster main --max-age 26h
  # Also have the server archive its newest WAL, and wait for that
  pbackup check --cluster main -d postgres
  # Metrics of every cluster
  pbackup check --all --prometheus")]
pub struct CheckArgs {
    #[command(flatten)]
    pub repo: RepoArgs,
    /// Fail if the newest backup is older than this, such as 26h
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    pub max_age: Option<Duration>,
    /// Fail if no WAL has arrived for this long, such as 10min
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    pub max_wal_age: Option<Duration>,
    /// Check each cluster of the configuration
    #[arg(long)]
    pub all: bool,
    /// Print metrics, in the text format of Prometheus
    #[arg(long, conflicts_with = "json")]
    pub prometheus: bool,
    /// The data directory of the server to connect to
    #[arg(long = "source", value_name = "DIR", hide = true)]
    pub directory: Option<PathBuf>,
    /// First read each member's WAL, mend it from the others, and archive lacking history files
    #[arg(long)]
    pub mend: bool,
    /// With a connection, how long to wait for the server to archive a segment
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = values::duration)]
    pub archive_wait: Duration,
    #[command(flatten)]
    pub connect: ConnectArgs,
}

#[derive(Args)]
#[command(group = ArgGroup::new("rule").required(true).multiple(true))]
#[command(before_help = "\
Examples:
  # Remove what the rules in the configuration do not keep
  pbackup expire --cluster main
  # See what other rules would remove
  pbackup expire --repo /mnt/a/pg --keep-within 14d --keep-monthly 12 -n
  # Give up the timeline of a rehearsal
  pbackup expire --cluster main --timeline 3")]
pub struct ExpireArgs {
    /// The ids of backups to remove
    #[arg(value_name = "BACKUP", group = "rule")]
    pub backups: Vec<String>,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// Keep this many full backups, and all that came after the oldest of them
    #[arg(long, value_name = "N", group = "rule", value_parser = values::nonzero::<100_000>)]
    #[arg(help_heading = "What to keep")]
    pub keep_full: Option<NonZeroUsize>,
    /// Keep what restoring to any moment in this time needs, such as 14d
    #[arg(long, value_name = "DURATION", group = "rule", value_parser = values::duration)]
    #[arg(help_heading = "What to keep")]
    pub keep_within: Option<Duration>,
    /// Keep the newest backup of each of the last N days (in UTC) that have one
    #[arg(long, value_name = "N", group = "rule", value_parser = values::count_or_zero::<100_000>)]
    #[arg(help_heading = "What to keep")]
    pub keep_daily: Option<usize>,
    /// Keep the newest backup of each of the last N weeks (from Monday) that have one
    #[arg(long, value_name = "N", group = "rule", value_parser = values::count_or_zero::<100_000>)]
    #[arg(help_heading = "What to keep")]
    pub keep_weekly: Option<usize>,
    /// Keep the newest backup of each of the last N months that have one
    #[arg(long, value_name = "N", group = "rule", value_parser = values::count_or_zero::<100_000>)]
    #[arg(help_heading = "What to keep")]
    pub keep_monthly: Option<usize>,
    /// Keep the newest backup of each of the last N years that have one
    #[arg(long, value_name = "N", group = "rule", value_parser = values::count_or_zero::<100_000>)]
    #[arg(help_heading = "What to keep")]
    pub keep_yearly: Option<usize>,
    /// Give up a timeline, by its number or the id of a backup on it (repeats)
    #[arg(long, value_name = "TIMELINE", group = "rule", value_parser = values::branch)]
    #[arg(help_heading = "What to give up")]
    pub timeline: Vec<BranchName>,
    /// Remove every backup that has lost a part, or the WAL that it needs
    #[arg(long, group = "rule", help_heading = "What to give up")]
    pub unrestorable: bool,
    /// Give up a mount that was abandoned, so that its backup may go (repeats)
    #[arg(long, value_name = "PIN", group = "rule")]
    #[arg(help_heading = "What to give up")]
    pub unpin: Vec<String>,
    /// Also remove WAL that a recovering server may still fetch
    #[arg(long, help_heading = "What to give up")]
    pub ignore_recoveries: bool,
    /// How long to wait for other commands to leave the repository
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = values::duration_or_zero)]
    pub wait: Duration,
    /// Say what would be removed and which rule keeps the rest, and remove nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
}

#[derive(Args, Clone)]
#[command(before_help = "\
Examples:
  # Keep the newest backup until the end of a day
  pbackup hold latest --cluster main --until 2033-12-31
  # Let a backup go again, by the start of its id
  pbackup hold 20261224 --cluster main --release")]
pub struct HoldArgs {
    /// The backup's id, the start of that, or latest
    pub backup: PathBuf,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// End the hold at this time, on this day (in UTC), or after so long, such as 90d [default: never]
    #[arg(long, value_name = "TIME", value_parser = time::parse_or_ahead)]
    pub until: Option<Timestamp>,
    /// End the hold now
    #[arg(long, conflicts_with = "until")]
    pub release: bool,
}

#[derive(Args)]
#[command(before_help = "\
Examples:
  # An off-site copy. Run `pbackup init s3://offsite/pg` once before
  pbackup copy --cluster main --to s3://offsite/pg
  # Fetch only the newest backup, and the WAL after it
  pbackup copy latest --repo s3://offsite/pg --to /mnt/new/pg")]
pub struct CopyArgs {
    /// The ids of the backups to copy with their ancestors, or latest [default: all]
    #[arg(value_name = "BACKUP")]
    pub backups: Vec<String>,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// The repository to add them to (repeats for members that have moved)
    #[arg(long, value_name = "REPO", required = true)]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub to: Vec<PathBuf>,
    /// Say what would be copied, and copy nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub jobs: JobsArgs,
}
