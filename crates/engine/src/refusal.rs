//! What the planner, the archive and the deleting of files refuse.

use std::path::PathBuf;

use postgres::wal::FileName;
use postgres::{Lsn, SystemIdentifier, Timeline};
use store::BackupId;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("could not write a temporary file: {0}")]
    Scratch(std::io::Error),
    #[error(
        "the history of timeline {0} cannot be read: {1}\nhint: Push that file again from a server's pg_wal, or move it out of the archive. Until then, you can only restore a named backup, with --target-immediate."
    )]
    UnreadableHistory(Timeline, String),
    #[error("the state of timeline {0} is unknown: {1}")]
    Trouble(Timeline, String),

    #[error("the repository has no timeline {0}\nhint: `pbackup list` shows its timelines.")]
    UnknownTimeline(Timeline),
    #[error(
        "more than one server has had the number {timeline} for its timeline\nhint: Choose one:{choices}"
    )]
    AmbiguousTimeline { timeline: Timeline, choices: String },
    #[error(
        "more than one timeline is in use, and nothing tells which is production\ndetail: That happens after a rehearsal or a clone.\nhint: Choose one, or give the others up with `pbackup expire --timeline`:{choices}"
    )]
    SeveralLive { choices: String },
    #[error(
        "no backup ended before the target, on timeline {0} or its ancestors\nhint: `pbackup list` shows the times that can be restored."
    )]
    NoBackupBefore(Timeline),
    #[error(
        "no backup can be recovered along timeline {0}\nhint: Take a backup, or choose another timeline with --target-timeline."
    )]
    NoBackupOn(Timeline),
    #[error(
        "the server ran with wal_level = minimal from {0} on\ndetail: No recovery can pass that point.\nhint: Give an earlier target, or a later backup."
    )]
    MinimalWal(Lsn),
    #[error("{id} ended at {ended}, after the target\nhint: Name an earlier backup, or latest.")]
    EndsAfterTarget { id: BackupId, ended: String },
    #[error(
        "{id} cannot be recovered along timeline {timeline}\ndetail: It is no part of that timeline.\nhint: Name another backup, or latest."
    )]
    NotOnTimeline { id: BackupId, timeline: Timeline },
    #[error("{0} is a backup of an ordinary directory, which has no recovery")]
    NoCluster(BackupId),
    #[error("{id} holds no WAL, and the archive lacks {missing}, so it cannot become consistent")]
    NotConsistent { id: BackupId, missing: FileName },
    #[error(
        "the archive has a gap at {missing}, so recovery would end at {at}\nhint: If you have the file, archive it with `pbackup wal-push`. If not, give a target before the gap."
    )]
    Gap { missing: FileName, at: String },
    #[error(
        "the WAL after {id} was not kept, so recovery would end at {at}\nhint: Name a backup, without a target. `pbackup list` shows the backups, and the times that can be restored."
    )]
    Expired { id: BackupId, at: String },
    #[error(
        "the WAL of timeline {timeline} {} does not reach {target}: the archive ends at {at}\nhint: Check the target and --target-timeline{}.",
        after.as_ref().map_or("in the repository".into(), |id| format!("after {id}")),
        if after.is_some() { ", or restore latest" } else { "" }
    )]
    TargetNotFound { target: String, timeline: Timeline, after: Option<BackupId>, at: String },
    #[error(
        "timeline {0} cannot be given up\ndetail: No other timeline has a backup that can be restored."
    )]
    LastBranch(Timeline),

    #[error(
        "this server's timeline {ours} does not fit the archive\ndetail: The archive's timeline {theirs} has another history.\nhint: Give the server a repository of its own, or restore it from this one with --replace."
    )]
    OtherHistory { ours: Timeline, theirs: Timeline },
    #[error(
        "this server's {0} is not the archive's\ndetail: So another server has archived under this timeline.\nhint: Give this server a repository of its own."
    )]
    OtherServer(FileName),

    #[error(
        "the WAL comes from a server with {name} = {needed}\ndetail: With a lower value, recovery would stop.\nhint: Leave the setting out, and lower it after recovery."
    )]
    LimitTooLow { name: &'static str, needed: u32 },
    #[error("the configuration is too large, or includes itself, at {0:?}")]
    EndlessConfiguration(PathBuf),
    #[error(
        "the archived WAL creates a tablespace at {0:?}\ndetail: Recovery writes into that very directory.\nhint: If no live cluster uses it, confirm with -T {0:?}={0:?}"
    )]
    TablespaceToCome(PathBuf),
    #[error(
        "replay creates a tablespace in {0:?}, which is not empty\ndetail: It would take over the files there.\nhint: If no cluster uses the directory, move it away."
    )]
    Occupied(PathBuf),
    #[error(
        "replay creates a tablespace in {path:?}\ndetail: It would take over that of the cluster in {cluster:?}.\nhint: Restore on another host, or give an earlier target or a later backup."
    )]
    TablespaceInUse { path: PathBuf, cluster: PathBuf },

    #[error("a server is running on {0:?}\nhint: You have to stop it first.")]
    ServerRuns(PathBuf),
    #[error(
        "a server was started on {0:?} while the backup was checked\nhint: Keep it stopped, and restore again."
    )]
    ServerRan(PathBuf),
    #[error(
        "{0:?} has a postmaster.pid, so a server may be running on it\nhint: If you are sure that none is, remove that file."
    )]
    ServerMayRun(PathBuf),
    #[error(
        "{path:?} is not empty: it belongs to the cluster in {cluster:?}\ndetail: --delta would overwrite it.\nhint: Give another directory. For a tablespace, that is -T OLD=NEW."
    )]
    UsedByCluster { path: PathBuf, cluster: PathBuf },
    #[error(
        "{0:?} holds backups, which --delta would delete\nhint: Either move it away, or give another directory."
    )]
    HoldsBackups(PathBuf),
    #[error(
        "{0:?} is a backup, which --delta would overwrite\nhint: Give another directory, or give the backup up by removing its backup_manifest."
    )]
    IsBackup(PathBuf),
    #[error("{0:?} is a cluster, and the backup is not\ndetail: --delta would delete it.")]
    IsCluster(PathBuf),
    #[error(
        "{0:?} is a cluster that the backup lacks, and --delta would delete it\nhint: To keep it, move it away."
    )]
    HoldsCluster(PathBuf),
    #[error(
        "{0:?} is a tablespace that the backup lacks, and --delta would delete it\nhint: Give another directory."
    )]
    HoldsTablespace(PathBuf),
    #[error(
        "{path:?} is the cluster {found}, and the backup is of {wanted}\nhint: Restore into an empty directory."
    )]
    OtherCluster { path: PathBuf, found: SystemIdentifier, wanted: SystemIdentifier },
    #[error(
        "{0:?} has no valid global/pg_control\ndetail: Without that it may be anything, and --delta would delete it.\nhint: Restore into an empty directory."
    )]
    NoControlFile(PathBuf),
    #[error(
        "{0:?} is a link, which --delta does not write through\nhint: Restore into an empty directory."
    )]
    IsLink(PathBuf),
    #[error(
        "--delta would delete WAL that was never archived\ndetail: It has the last transactions of this server.\nhint: To keep them, run `pbackup wal-push` with the data directory. To give them up, move the files away:{}",
        .0.iter().map(|path| format!("\n  {path:?}")).collect::<String>()
    )]
    Unarchived(Vec<PathBuf>),
}
