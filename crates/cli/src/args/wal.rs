//! The arguments of the commands that move WAL.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use engine::{FileName, Spec};

use super::{ConnectArgs, EncryptionArgs, JobsArgs, RepoArgs, values};

#[derive(Args, Clone)]
#[command(before_help = "\
Examples:
  # In postgresql.conf. `pbackup setup` sets it
  archive_command = '/usr/bin/pbackup wal-push --cluster main %p'
  # By hand, for the last commits of a server that has died
  pbackup wal-push --cluster main /srv/old")]
pub struct WalPushArgs {
    /// The file, which is %p; or the data directory of a server that has died
    pub path: PathBuf,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// The server that has died was production, even if its directory looks like a test server's
    #[arg(long)]
    pub production: bool,
    /// none, zstd, lz4 or gzip, with :LEVEL; zstd:level=1,columns is far smaller, after init --upgrade
    #[arg(short = 'Z', long, value_name = "SPEC", default_value = "zstd:3")]
    pub compress: Spec,
    #[command(flatten)]
    pub encryption: EncryptionArgs,
    /// Also archive up to this many later segments that are ready
    #[arg(long, value_name = "N", default_value = "16", value_parser = values::count_or_zero::<1024>)]
    #[arg(help_heading = "Speed")]
    pub ahead: usize,
    #[command(flatten)]
    pub jobs: JobsArgs,
}

#[derive(Args, Clone)]
#[command(before_help = "\
Examples:
  # For a standby that `pbackup restore` has not set up
  restore_command = '/usr/bin/pbackup wal-get --cluster main --standby %f %p'
  # By hand, to read a segment with pg_waldump
  pbackup wal-get --repo /mnt/a/pg 000000010000000000000042 000000010000000000000042")]
#[command(after_help = "\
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
    #[arg(help_heading = "Speed")]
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

#[derive(Args, Clone)]
#[command(before_help = "\
Examples:
  # On another host. It follows the primary through a failover
  pbackup wal-receive --repo /mnt/a/pg -h db1,db2 -U replicator
  # As a synchronous standby, so that no commit is lost
  pbackup wal-receive --cluster main --synchronous")]
pub struct WalReceiveArgs {
    /// The data directory of a server on this host, in place of -h and -p
    #[arg(value_name = "DIR")]
    pub directory: Option<PathBuf>,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// Sync and report each commit at once, so that pbackup_wal_receive can be a synchronous standby
    #[arg(long)]
    pub synchronous: bool,
    /// The replication slot, which is made if need be [default: one named after the repository]
    #[arg(short = 'S', long, value_parser = values::slot)]
    pub slot: Option<String>,
    /// Fail when the connection is lost, and do not connect again
    #[arg(long)]
    pub no_loop: bool,
    /// As for wal-push
    #[arg(short = 'Z', long, value_name = "SPEC", default_value = "zstd:3")]
    pub compress: Spec,
    #[command(flatten)]
    pub encryption: EncryptionArgs,
    #[command(flatten)]
    pub jobs: JobsArgs,
    #[command(flatten)]
    pub connect: ConnectArgs,
}
