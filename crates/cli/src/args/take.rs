//! The arguments of `take`.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use engine::internal::check_label;
use engine::{ChangeDetection, Checkpoint, Exclusion, WalMethod};

use super::{ConnectArgs, JobsArgs, RepoArgs, SearchArgs, WritingArgs, values};

const WAL_METHODS: &[(&str, WalMethod)] = {
    use WalMethod::{Fetch, None, Stream};
    &[
        ("stream", Stream),
        ("~s", Stream),
        ("fetch", Fetch),
        ("~f", Fetch),
        ("none", None),
        ("~n", None),
    ]
};

#[derive(Args, Clone)]
#[command(before_help = "\
Examples:
  # The nightly backup, as the configuration says
  pbackup take --cluster main
  # The same with flags: incremental, and full once a week
  pbackup take $PGDATA --repo /mnt/a/pg -i latest --full-every 7d
  # One backup without a repository, spread over two disks
  pbackup take $PGDATA -o /mnt/a/mon -o /mnt/b/mon")]
pub struct TakeArgs {
    /// The data directory, or any other directory; without it, the server that -h or -d names
    #[arg(value_name = "DIR", required_unless_present_any = ["dbname", "host", "port", "username"])]
    pub directory: Option<PathBuf>,
    #[command(flatten)]
    pub writing: WritingArgs,
    #[command(flatten)]
    pub repo: RepoArgs,
    #[command(flatten)]
    pub jobs: JobsArgs,
    /// Store only the blocks that changed since this backup, or its backup_manifest; in a
    /// repository an id, latest or latest-full
    #[arg(short, long, value_name = "PARENT")]
    #[arg(help_heading = "Incremental backups")]
    pub incremental: Option<PathBuf>,
    /// Take a full backup in spite of -i when the chain's is this old, such as 7d
    #[arg(long, value_name = "DURATION", requires = "incremental", value_parser = values::duration)]
    #[arg(help_heading = "Incremental backups")]
    pub full_every: Option<Duration>,
    /// Take a full backup, whatever the configuration says
    #[arg(long, conflicts_with = "incremental")]
    #[arg(help_heading = "Incremental backups")]
    pub full: bool,
    /// Keep what is written if the take fails, and go on from what an earlier run has kept
    #[arg(long, help_heading = "Safety")]
    pub resume: bool,
    /// How to find the changed blocks
    #[arg(long, value_name = "METHOD", default_value = "auto", ignore_case = true)]
    #[arg(value_parser = values::one_of(&[("auto", ChangeDetection::Auto), ("summaries", ChangeDetection::Summaries), ("hashes", ChangeDetection::Hashes)]))]
    #[arg(help_heading = "Incremental backups")]
    pub changes: ChangeDetection,
    #[command(flatten)]
    pub search: SearchArgs,
    /// Where a compressed tar by pg_basebackup is unpacked, to compare with it [default: TMPDIR]
    #[arg(long, value_name = "DIR", help_heading = "Incremental backups")]
    pub temp_dir: Option<PathBuf>,
    /// Read at most this much a second: a number of kB, or with the suffix k, M or G
    #[arg(short = 'r', long, value_name = "RATE", value_parser = values::rate)]
    #[arg(help_heading = "Speed")]
    pub max_rate: Option<NonZeroU64>,
    /// The checkpoint that the backup starts with
    #[arg(short, long, value_name = "KIND", default_value = "fast", ignore_case = true)]
    #[arg(value_parser = values::one_of(&[("fast", Checkpoint::Fast), ("spread", Checkpoint::Spread)]))]
    #[arg(help_heading = "Source")]
    pub checkpoint: Checkpoint,
    /// A text to store with the backup
    #[arg(short, long, value_name = "TEXT", default_value = "pbackup", value_parser = check_label)]
    pub label: String,
    /// How the backup gets its WAL
    #[arg(short = 'X', long, value_name = "METHOD", default_value = "stream", ignore_case = true)]
    #[arg(value_parser = values::one_of(WAL_METHODS), help_heading = "Source")]
    pub wal_method: WalMethod,
    /// Do not check the checksums of the source's pages
    #[arg(long, help_heading = "Source")]
    pub no_verify_checksums: bool,
    /// Copy DIR as plain files, whatever it holds
    #[arg(long, help_heading = "Source")]
    pub as_directory: bool,
    /// Leave out what matches: a name at any depth, or a path from the top (repeats)
    #[arg(long, value_name = "GLOB", help_heading = "Source")]
    pub exclude: Vec<Exclusion>,
    #[command(flatten)]
    pub connect: ConnectArgs,
}
