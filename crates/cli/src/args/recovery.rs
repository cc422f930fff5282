//! The arguments of the commands that bring a server back.

use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use engine::{
    CopyMethod, Error, Lsn, Mapping, RestoreOptions, Role, Setting, Target, TargetAction,
    TargetTimeline,
};
use jiff::ZonedDateTime;

use super::{JobsArgs, RepoArgs, SearchArgs, SyncingArgs, time, values};

const EXAMPLES: &str = "\
Examples:
  pbackup restore latest --repo /mnt/a/pg -o new
  pbackup restore latest --repo /mnt/a/pg -o new --target-time '2026-12-24 18:00+01'
  pbackup restore latest --repo /mnt/a/pg -o $PGDATA --delta --replace
  pbackup restore latest --repo /mnt/a/pg -o new --standby --primary-conninfo 'host=db1'
  pbackup restore /mnt/a/tue -o new";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct RestoreArgs {
    /// Any one destination of the backup; in a repository its id, the start of that, or latest
    pub backup: PathBuf,
    /// The directory to write; new or empty, unless --delta
    #[arg(short, long, value_name = "DIR")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub output: PathBuf,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// Check and plan all, but write nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    /// Change an existing copy in place: write only what differs, and delete all else
    #[arg(long, conflicts_with_all = ["copy_file_range", "clone"])]
    pub delta: bool,
    /// Share blocks with the backup where the filesystem can, and copy the rest
    #[arg(long, overrides_with = "clone")]
    pub copy_file_range: bool,
    /// The same, but fail if the filesystem cannot share blocks
    #[arg(long)]
    pub clone: bool,
    #[command(flatten)]
    pub tablespaces: TablespaceArgs,
    /// Where a compressed tar by pg_basebackup is unpacked [default: TMPDIR]
    #[arg(long, value_name = "DIR")]
    pub temp_dir: Option<PathBuf>,
    #[command(flatten)]
    pub syncing: SyncingArgs,
    #[command(flatten)]
    pub jobs: JobsArgs,
    #[command(flatten)]
    pub search: SearchArgs,
    #[command(flatten)]
    pub recovery: RecoveryArgs,
}

#[derive(Args)]
pub struct TablespaceArgs {
    /// Put the tablespace that is at OLD into NEW (repeats)
    #[arg(short = 'T', long = "tablespace-mapping", value_name = "OLD=NEW")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| Mapping::parse(&text)))]
    mappings: Vec<Mapping>,
    /// Put the other tablespaces below this directory, each under its OID
    #[arg(long, value_name = "DIR", conflicts_with = "original_tablespaces")]
    tablespace_dir: Option<PathBuf>,
    /// Put the other tablespaces where they were
    #[arg(long)]
    original_tablespaces: bool,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Recovery")]
pub struct PointArgs {
    /// Recover to this time, with its UTC offset or zone: '2026-12-24 18:00+01'
    #[arg(long, value_name = "TIME", group = "target", value_parser = time::parse)]
    pub target_time: Option<ZonedDateTime>,
    /// Recover to this position in the WAL
    #[arg(long, value_name = "LSN", group = "target")]
    target_lsn: Option<Lsn>,
    /// Recover to this pg_create_restore_point()
    #[arg(long, value_name = "NAME", group = "target", value_parser = engine::internal::check_restore_point)]
    target_name: Option<String>,
    /// Recover to the end of this transaction
    #[arg(long, value_name = "XID", group = "target")]
    target_xid: Option<u64>,
    /// Recover only until the backup is consistent
    #[arg(long, group = "target")]
    pub target_immediate: bool,
    /// Stop just before the time, the position or the transaction, and not just after it
    #[arg(long, requires = "target", conflicts_with_all = ["target_name", "target_immediate"])]
    pub target_exclusive: bool,
    /// The history to follow: current (the backup's), latest, or a number [default: the live one]
    #[arg(long, value_name = "TIMELINE", value_parser = values::timeline)]
    pub target_timeline: Option<TargetTimeline>,
    /// Restore only this database, with postgres and the templates (repeats)
    #[arg(long = "database", value_name = "NAME")]
    databases: Vec<String>,
    /// Give the restored server this setting (repeats)
    #[arg(long = "set", value_name = "NAME=VALUE")]
    settings: Vec<Setting>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Recovery")]
pub struct RecoveryArgs {
    #[command(flatten)]
    pub point: PointArgs,
    /// What the server does at the target [default: promote; with --standby, pause]
    #[arg(long, value_name = "ACTION", requires = "target", ignore_case = true)]
    #[arg(value_parser = values::one_of(&[("pause", TargetAction::Pause), ("promote", TargetAction::Promote), ("shutdown", TargetAction::Shutdown)]))]
    pub target_action: Option<TargetAction>,
    /// Make the server that takes its source's place: it archives, and keeps all settings
    #[arg(long)]
    pub replace: bool,
    /// Make a standby, which goes on replaying
    #[arg(long)]
    pub standby: bool,
    /// The server that the standby streams from
    #[arg(long, value_name = "CONNSTR", requires = "standby")]
    pub primary_conninfo: Option<String>,
    /// The replication slot that it uses there
    #[arg(short = 'S', long, requires = "standby")]
    pub slot: Option<String>,
    /// preserve is --replace; off also keeps a replacement or a standby from archiving
    #[arg(long, value_name = "MODE", ignore_case = true)]
    pub archive_mode: Option<ArchiveMode>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ArchiveMode {
    Off,
    Preserve,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  pbackup drill latest --repo /mnt/a/pg --temp-dir /mnt/scratch
  pbackup drill latest --repo /mnt/a/pg --mount --target-end --sql checks.sql
  pbackup drill /mnt/a/tue --bindir /usr/lib/postgresql/17/bin")]
pub struct DrillArgs {
    /// Any one destination of the backup; in a repository its id, the start of that, or latest
    pub backup: PathBuf,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// Where the backup's version of `postgres` is [default: the usual places, and PATH]
    #[arg(long, value_name = "DIR")]
    pub bindir: Option<PathBuf>,
    /// Mount the backup and do not restore it, which needs no room for a copy
    #[arg(long)]
    pub mount: bool,
    /// A place with room for the whole cluster, or with --mount for what recovery writes [default: TMPDIR]
    #[arg(long, value_name = "DIR")]
    pub temp_dir: Option<PathBuf>,
    #[command(flatten)]
    pub jobs: JobsArgs,
    #[command(flatten)]
    pub search: SearchArgs,
    /// Have psql run this file on the copy; an error, or a row that is only false, fails the drill (repeats)
    #[arg(long, value_name = "FILE")]
    pub sql: Vec<PathBuf>,
    #[command(flatten)]
    pub point: PointArgs,
    /// Recover through all WAL that the repository has [default: only until the backup is consistent]
    #[arg(long, conflicts_with = "target", help_heading = "Recovery")]
    pub target_end: bool,
}

#[derive(Args)]
#[command(after_help = "Examples:\n  pg_ctl -D new start -W && pbackup prefetch new")]
pub struct PrefetchArgs {
    /// The data directory of a standby, or of a server that is recovering
    #[arg(value_name = "DATADIR")]
    pub directory: PathBuf,
    /// How far to read the WAL beyond the segment that is being replayed
    #[arg(long, value_name = "SIZE", default_value = "4M", value_parser = values::size)]
    pub distance: u64,
}

impl PointArgs {
    pub fn target(&self) -> Option<Target> {
        (self.target_time.as_ref().map(|time| Target::Time(time.timestamp())))
            .or(self.target_lsn.map(Target::Lsn))
            .or(self.target_name.clone().map(Target::Name))
            .or(self.target_xid.map(Target::Xid))
            .or(self.target_immediate.then_some(Target::Immediate))
    }

    pub fn apply(&self, options: &mut RestoreOptions) {
        (options.target, options.exclusive) = (self.target(), self.target_exclusive);
        (options.timeline, options.databases) = (self.target_timeline, self.databases.clone());
        options.settings.extend(self.settings.iter().cloned());
    }
}

impl TablespaceArgs {
    pub fn apply(&self, options: &mut RestoreOptions) {
        (options.mappings, options.tablespace_dir) =
            (self.mappings.clone(), self.tablespace_dir.clone());
        options.original_tablespaces = self.original_tablespaces;
    }
}

impl RecoveryArgs {
    pub fn role(&self) -> Role {
        match self {
            Self { standby: true, .. } => Role::Standby,
            Self { replace: true, .. } | Self { archive_mode: Some(ArchiveMode::Preserve), .. } => {
                Role::Replacement
            }
            _ => Role::Copy,
        }
    }

    /// The settings of `--set` come after those that have flags of their own.
    pub fn apply(&self, options: &mut RestoreOptions) -> Result<(), Error> {
        (options.role, options.action) = (self.role(), self.target_action);
        options.keeps_archiving = self.archive_mode != Some(ArchiveMode::Off);
        let own = [("primary_conninfo", &self.primary_conninfo), ("primary_slot_name", &self.slot)];
        let own =
            own.into_iter().filter_map(|(name, value)| Some(Setting::new(name, value.as_ref()?)));
        options.settings = own.collect::<Result<_, _>>()?;
        self.point.apply(options);
        Ok(())
    }
}

impl RestoreArgs {
    /// The last one given.
    pub fn method(&self) -> CopyMethod {
        match self {
            Self { copy_file_range: true, .. } => CopyMethod::CopyFileRange,
            Self { clone: true, .. } => CopyMethod::Clone,
            _ => CopyMethod::Copy,
        }
    }
}
