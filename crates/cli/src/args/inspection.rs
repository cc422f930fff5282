//! The arguments of the commands that look at a backup or a mount.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::{JobsArgs, RepoArgs, SearchArgs, values};

#[derive(Args)]
#[command(before_help = "\
Examples:
  # Every backup of a cluster, and its WAL
  pbackup verify --cluster main
  # The newest backup of a repository
  pbackup verify latest --repo /mnt/a/pg
  # A backup outside a repository
  pbackup verify /mnt/a/tue")]
pub struct VerifyArgs {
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
    pub repo: RepoArgs,
    #[command(flatten)]
    pub jobs: JobsArgs,
    #[command(flatten)]
    pub search: SearchArgs,
}

#[derive(Args)]
#[command(before_help = "\
Examples:
  # The newest backup of a cluster
  pbackup info latest --cluster main
  # A backup outside a repository, for a program
  pbackup info /mnt/a/mon --json")]
pub struct InfoArgs {
    /// Any one destination of the backup, or its id in the repository
    pub backup: PathBuf,
    #[command(flatten)]
    pub repo: RepoArgs,
    #[command(flatten)]
    pub search: SearchArgs,
}

#[derive(Args)]
#[command(before_help = "\
Examples:
  # Do these two disks slow each other down?
  pbackup probe /mnt/a /mnt/b
  # A longer measurement, for a mount with a large cache
  pbackup probe /mnt/nfs --time 10s --space 4G")]
pub struct ProbeArgs {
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
