//! The arguments of `repair`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};

use super::{JobsArgs, RepoArgs, SearchArgs, values};

#[derive(Args)]
#[command(before_help = "\
Examples:
  # Every backup of a cluster, and its WAL
  pbackup repair --cluster main
  # The same, with the help of an off-site copy
  pbackup repair --cluster main --from s3://offsite/pg
  # A backup outside a repository that has lost a disk
  pbackup repair /mnt/a/mon --onto /mnt/e/mon")]
pub struct RepairArgs {
    /// Any one destination of each backup, or its id in the repository [default: all, and the WAL]
    #[arg(required_unless_present = "repo", value_name = "BACKUP")]
    pub backups: Vec<PathBuf>,
    /// A new or empty directory for a lost destination, outside a repository (repeats)
    #[arg(long, value_name = "DIR")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub onto: Vec<PathBuf>,
    /// Take what cannot be rebuilt from this other repository (repeats for members that have moved)
    #[arg(long, value_name = "REPO")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub from: Vec<PathBuf>,
    /// Read everything and say what would be repaired, but write nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub repo: RepoArgs,
    #[command(flatten)]
    pub jobs: JobsArgs,
    #[command(flatten)]
    pub search: SearchArgs,
}
