//! The arguments of `repair`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};

use super::{JobsArgs, RepoArgs, SearchArgs, values};

#[derive(Args)]
#[command(after_help = "\
Examples:
  pbackup repair /mnt/a/mon                          # after verify has found damage
  pbackup repair /mnt/a/mon --onto /mnt/e/mon        # after a destination was lost
  pbackup repair --repo /mnt/a/pg                    # every backup, and the WAL
  pbackup repair --repo /mnt/a/pg --from s3://offsite/pg")]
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
