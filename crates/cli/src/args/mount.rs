//! The arguments of the commands that use a backup without restoring it.

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use engine::Mapping;

use super::recovery::{PointArgs, RecoveryArgs, TablespaceArgs};
use super::{JobsArgs, RepoArgs, SearchArgs, values};

#[derive(Args)]
#[command(before_help = "\
Examples:
  # Production back at once. Start the server on $PGDATA while the data arrives
  pbackup mount latest --cluster main $PGDATA --into $PGDATA --replace
  # A copy to try something on. `umount /srv/look` ends it, and drops all changes
  pbackup mount latest --cluster main /srv/look --set port=5433")]
pub struct MountArgs {
    /// Any one destination of the backup; in a repository its id, the start of that, or latest
    pub backup: PathBuf,
    /// Where to show it; new or empty
    #[arg(value_name = "DIR", value_parser = OsStringValueParser::new().try_map(values::output))]
    pub directory: PathBuf,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// Keep all changes in this directory, and fill it in the background; it may be DIR itself
    #[arg(long, value_name = "REAL", value_parser = OsStringValueParser::new().try_map(values::output))]
    pub into: Option<PathBuf>,
    /// Fill at most this much a second: a number of kB, or with the suffix k, M or G
    #[arg(short = 'r', long, value_name = "RATE", requires = "into", value_parser = values::rate)]
    pub max_rate: Option<NonZeroU64>,
    /// Return only when it is unmounted, and report to the terminal until then
    #[arg(short, long)]
    pub foreground: bool,
    #[command(flatten)]
    pub tablespaces: TablespaceArgs,
    /// Where changes go without --into [default: TMPDIR]
    #[arg(long, value_name = "DIR")]
    pub temp_dir: Option<PathBuf>,
    /// Taken as by restore, and without effect: with --into all is synced, and without it nothing
    #[arg(short = 'N', long, hide = true)]
    no_sync: bool,
    #[command(flatten)]
    pub jobs: JobsArgs,
    #[command(flatten)]
    pub search: SearchArgs,
    #[command(flatten)]
    pub recovery: RecoveryArgs,
}

#[derive(Args)]
#[command(before_help = "\
Examples:
  # Look at the data of a time, with psql
  pbackup open latest --cluster main --target-time '2026-12-24 18:00+01'
  # Dump a table as it was before the transaction that `pbackup find` shows
  pbackup open latest --cluster main --target-xid 8812 --target-exclusive \\
      -- pg_dump -t orders shop >orders.sql")]
pub struct OpenArgs {
    /// Any one destination of the backup; in a repository its id, the start of that, or latest
    pub backup: PathBuf,
    /// What to run, with PGHOST, PGPORT and PGUSER set [default: psql]
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// Where the backup's version of `postgres` is [default: the usual places, and PATH]
    #[arg(long, value_name = "DIR")]
    pub bindir: Option<PathBuf>,
    /// As PLACE=PLACE, let recovery create a tablespace at that place (repeats)
    #[arg(short = 'T', long = "tablespace-mapping", value_name = "OLD=NEW")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| Mapping::parse(&text)))]
    #[arg(help_heading = "Tablespaces")]
    pub mappings: Vec<Mapping>,
    /// A place with room for what recovery writes; without FUSE, for the cluster [default: TMPDIR]
    #[arg(long, value_name = "DIR")]
    pub temp_dir: Option<PathBuf>,
    #[command(flatten)]
    pub jobs: JobsArgs,
    #[command(flatten)]
    pub search: SearchArgs,
    #[command(flatten)]
    pub point: PointArgs,
}
