//! The arguments of the commands that keep a repository.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{ArgGroup, Args};
use engine::{BranchName, FileName, RepositoryOptions, Spec};

use super::{ConnectArgs, EncryptionArgs, JobsArgs, values};

#[derive(Args, Clone, Default)]
#[group(id = "repository")]
pub struct RepoArgs {
    /// Any member of the repository; give each one that has moved (repeats)
    #[arg(long, value_name = "REPO", env = "PBACKUP_REPO", hide_env_values = true)]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub repo: Vec<PathBuf>,
    /// Accept the loss of this absent member (repeats)
    #[arg(long, value_name = "MEMBER")]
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
#[command(after_help = "\
Examples:
  pbackup init /mnt/a/pg /mnt/b/pg
  pbackup init /mnt/c/pg --add-to /mnt/a/pg
  pbackup init --upgrade /mnt/a/pg")]
pub struct InitArgs {
    /// A new or empty directory on each mount; with --upgrade, any member
    #[arg(required = true, value_name = "DIR")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub directories: Vec<PathBuf>,
    /// Add them to this repository (repeats for members that have moved)
    #[arg(long, value_name = "REPO")]
    pub add_to: Vec<PathBuf>,
    /// Let a repository hold filtered WAL; release 1 can then no longer use it
    #[arg(long)]
    pub upgrade: bool,
    /// Do without this absent member; with --add-to, for good (repeats)
    #[arg(long, value_name = "MEMBER")]
    pub without: Vec<PathBuf>,
}

#[derive(Args)]
#[command(after_help = "Examples:\n  pbackup list --repo /mnt/a/pg")]
pub struct ListArgs {
    #[command(flatten)]
    pub repo: RepoArgs,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  pbackup check --repo /mnt/a/pg --max-age 26h
  pbackup check --repo /mnt/a/pg -d postgres    # also tries archive_command")]
pub struct CheckArgs {
    #[command(flatten)]
    pub repo: RepoArgs,
    /// Fail if the newest backup is older than this, such as 26h
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    pub max_age: Option<Duration>,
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
#[command(after_help = "\
Examples:
  pbackup expire --repo /mnt/a/pg --keep-full 2
  pbackup expire --repo /mnt/a/pg --keep-within 14d -n
  pbackup expire --repo /mnt/a/pg --timeline 3    # after a rehearsal")]
pub struct ExpireArgs {
    /// The ids of backups to remove
    #[arg(value_name = "BACKUP", group = "rule")]
    pub backups: Vec<String>,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// Keep this many full backups, and all that came after the oldest of them
    #[arg(long, value_name = "N", group = "rule", value_parser = values::nonzero::<100_000>)]
    pub keep_full: Option<NonZeroUsize>,
    /// Keep what restoring to any moment in this time needs, such as 14d
    #[arg(long, value_name = "DURATION", group = "rule", value_parser = values::duration)]
    pub keep_within: Option<Duration>,
    /// Give up a timeline, by its number or the id of a backup on it (repeats)
    #[arg(long, value_name = "TIMELINE", group = "rule", value_parser = values::branch)]
    pub timeline: Vec<BranchName>,
    /// Remove every backup that has lost a part, or the WAL that it needs
    #[arg(long, group = "rule")]
    pub unrestorable: bool,
    /// Give up a mount that was abandoned, so that its backup may go (repeats)
    #[arg(long, value_name = "PIN", group = "rule")]
    pub unpin: Vec<String>,
    /// Also remove WAL that a recovering server may still fetch
    #[arg(long)]
    pub ignore_recoveries: bool,
    /// How long to wait for other commands to leave the repository
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = values::duration_or_zero)]
    pub wait: Duration,
    /// Say what would be removed, and remove nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
}

#[derive(Args, Clone)]
#[command(after_help = "Examples:\n  archive_command = 'pbackup wal-push --repo /mnt/a/pg %p'")]
pub struct WalPushArgs {
    /// The file, which is %p
    pub path: PathBuf,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// none, zstd, lz4 or gzip, with :LEVEL; zstd:level=1,columns is far smaller, after init --upgrade
    #[arg(short = 'Z', long, value_name = "SPEC", default_value = "zstd:3")]
    pub compress: Spec,
    #[command(flatten)]
    pub encryption: EncryptionArgs,
    /// Also archive up to this many later segments that are ready
    #[arg(long, value_name = "N", default_value = "16", value_parser = values::count_or_zero::<1024>)]
    pub ahead: usize,
    #[command(flatten)]
    pub jobs: JobsArgs,
}

#[derive(Args, Clone)]
#[command(after_help = "\
Examples:
  restore_command = 'pbackup wal-get --repo /mnt/a/pg %f %p'

Exit status:
  0    done
  1    not in the archive
  126  any failure, which stops recovery instead of ending it")]
pub struct WalGetArgs {
    /// The name of the file, which is %f
    pub name: FileName,
    /// Where to put it, which is %p
    pub path: PathBuf,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// For a recovering server, keep up to this many later segments ready in its pg_wal
    #[arg(long, value_name = "N", default_value = "8", value_parser = values::count_or_zero::<1024>)]
    pub ahead: usize,
    /// Exit with 1 if the repository cannot be reached, so that a standby goes on streaming
    #[arg(long)]
    pub standby: bool,
    /// Exit with 126 if one of these segments is missing, since recovery needs it (repeats)
    #[arg(long, value_name = "FIRST..LAST", value_parser = values::segments)]
    pub expect: Vec<RangeInclusive<FileName>>,
    /// While remote storage cannot be reached, go on trying for this long
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = values::duration_or_zero)]
    pub wait: Duration,
    /// Be the process that fetches them, into PATH
    #[arg(long, hide = true)]
    pub fill_spool: bool,
    #[command(flatten)]
    pub jobs: JobsArgs,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  pbackup init s3://offsite/pg
  pbackup copy --repo /mnt/a/pg --to s3://offsite/pg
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
