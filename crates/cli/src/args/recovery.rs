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

#[derive(Args)]
#[command(before_help = "\
Examples:
  # Production, back in place at a time. Stop its server first
  pbackup restore latest --cluster main -o $PGDATA --delta --replace \\
      --target-time '2026-12-24 18:00+01'
  # A replica
  pbackup restore latest --cluster main -o $PGDATA --standby --primary-conninfo 'host=db1'
  # A harmless copy, from a backup outside a repository
  pbackup restore /mnt/a/mon -o /srv/copy --set port=5433")]
pub struct RestoreArgs {
    /// Any one destination of the backup; in a repository its id, the start of that, or latest
    pub backup: PathBuf,
    /// The directory to write; new or empty, unless --delta
    #[arg(short, long, value_name = "DIR")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub output: PathBuf,
    #[command(flatten)]
    pub recovery: RecoveryArgs,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// Check and plan all, but write nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    /// Change an existing copy in place: write only what differs, and delete all else
    #[arg(long, conflicts_with_all = ["copy_file_range", "clone"])]
    pub delta: bool,
    /// Share blocks with the backup where the filesystem can, and copy the rest
    #[arg(long, overrides_with = "clone", help_heading = "Speed")]
    pub copy_file_range: bool,
    /// The same, but fail if the filesystem cannot share blocks
    #[arg(long, help_heading = "Speed")]
    pub clone: bool,
    #[command(flatten)]
    pub tablespaces: TablespaceArgs,
    /// Where a compressed tar by pg_basebackup is unpacked [default: TMPDIR]
    #[arg(long, value_name = "DIR", help_heading = "Finding backups")]
    pub temp_dir: Option<PathBuf>,
    #[command(flatten)]
    pub syncing: SyncingArgs,
    #[command(flatten)]
    pub jobs: JobsArgs,
    #[command(flatten)]
    pub search: SearchArgs,
}

#[derive(Args)]
pub struct TablespaceArgs {
    /// Put the tablespace that is at OLD into NEW (repeats)
    #[arg(short = 'T', long = "tablespace-mapping", value_name = "OLD=NEW")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| Mapping::parse(&text)))]
    #[arg(help_heading = "Tablespaces")]
    mappings: Vec<Mapping>,
    /// Put the other tablespaces below this directory, each under its OID
    #[arg(long, value_name = "DIR", conflicts_with = "original_tablespaces")]
    #[arg(help_heading = "Tablespaces")]
    tablespace_dir: Option<PathBuf>,
    /// Put the other tablespaces where they were
    #[arg(long, help_heading = "Tablespaces")]
    original_tablespaces: bool,
}

#[derive(Args, Default)]
pub struct PointArgs {
    /// Recover to this time, with its UTC offset or zone: '2026-12-24 18:00+01'
    #[arg(long, value_name = "TIME", group = "target", value_parser = time::parse)]
    #[arg(help_heading = "Where recovery ends")]
    pub target_time: Option<ZonedDateTime>,
    /// Recover to this position in the WAL
    #[arg(long, value_name = "LSN", group = "target")]
    #[arg(help_heading = "Where recovery ends")]
    target_lsn: Option<Lsn>,
    /// Recover to this pg_create_restore_point()
    #[arg(long, value_name = "NAME", group = "target", value_parser = engine::internal::check_restore_point)]
    #[arg(help_heading = "Where recovery ends")]
    target_name: Option<String>,
    /// Recover to the end of this transaction
    #[arg(long, value_name = "XID", group = "target")]
    #[arg(help_heading = "Where recovery ends")]
    target_xid: Option<u64>,
    /// Recover only until the backup is consistent
    #[arg(long, group = "target", help_heading = "Where recovery ends")]
    pub target_immediate: bool,
    /// Stop just before the time, the position or the transaction, and not just after it
    #[arg(long, requires = "target", conflicts_with_all = ["target_name", "target_immediate"])]
    #[arg(help_heading = "Where recovery ends")]
    pub target_exclusive: bool,
    /// The history to follow: current (the backup's), latest, or a number [default: the live one]
    #[arg(long, value_name = "TIMELINE", value_parser = values::timeline)]
    #[arg(help_heading = "Where recovery ends")]
    pub target_timeline: Option<TargetTimeline>,
    /// Restore only this database, with postgres and the templates (repeats)
    #[arg(long = "database", value_name = "NAME")]
    #[arg(help_heading = "The restored server")]
    databases: Vec<String>,
    /// Give the restored server this setting (repeats)
    #[arg(long = "set", value_name = "NAME=VALUE")]
    #[arg(help_heading = "The restored server")]
    settings: Vec<Setting>,
}

#[derive(Args, Default)]
pub struct RecoveryArgs {
    #[command(flatten)]
    pub point: PointArgs,
    /// What the server does at the target [default: promote; with --standby, pause]
    #[arg(long, value_name = "ACTION", requires = "target", ignore_case = true)]
    #[arg(value_parser = values::one_of(&[("pause", TargetAction::Pause), ("promote", TargetAction::Promote), ("shutdown", TargetAction::Shutdown)]))]
    #[arg(help_heading = "Where recovery ends")]
    pub target_action: Option<TargetAction>,
    /// Make the server that takes its source's place: it archives, and keeps all settings
    #[arg(long, help_heading = "The restored server")]
    pub replace: bool,
    /// Make a standby, which goes on replaying
    #[arg(long, help_heading = "The restored server")]
    pub standby: bool,
    /// The server that the standby streams from
    #[arg(long, value_name = "CONNSTR", requires = "standby")]
    #[arg(help_heading = "The restored server")]
    pub primary_conninfo: Option<String>,
    /// The replication slot that it uses there
    #[arg(short = 'S', long, requires = "standby")]
    #[arg(help_heading = "The restored server")]
    pub slot: Option<String>,
    /// preserve is --replace; off also keeps a replacement or a standby from archiving
    #[arg(long, value_name = "MODE", ignore_case = true)]
    #[arg(help_heading = "The restored server")]
    pub archive_mode: Option<ArchiveMode>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ArchiveMode {
    Off,
    Preserve,
}

#[derive(Args)]
#[command(before_help = "\
Examples:
  # Prove that the newest backup starts, and that all WAL after it replays
  pbackup drill latest --cluster main --target-end --temp-dir /mnt/scratch
  # Run your own checks, without room for a copy
  pbackup drill latest --cluster main --mount --sql checks.sql")]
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
    /// Have psql run this file on the copy; an error, or a check that gives false, fails the drill (repeats)
    #[arg(long, value_name = "FILE")]
    pub sql: Vec<PathBuf>,
    #[command(flatten)]
    pub point: PointArgs,
    /// Recover through all WAL that the repository has [default: only until the backup is consistent]
    #[arg(long, conflicts_with = "target", help_heading = "Where recovery ends")]
    pub target_end: bool,
}

#[derive(Args)]
#[command(before_help = "\
Examples:
  # Help a standby to catch up
  pbackup prefetch $PGDATA
  # Read further ahead, on storage with a long wait
  pbackup prefetch $PGDATA --distance 16M")]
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
