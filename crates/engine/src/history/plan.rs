//! What is asked of the planner for one recovery, and what it answers.

use std::path::PathBuf;

use jiff::Timestamp;
use postgres::Timeline;
use store::repository::Selector;

use super::{BackupIndex, RecoveryEnd, Tail, Target, WalFile};
use crate::Warning;

/// The history that the user wants to follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TargetTimeline {
    /// The backup's own.
    Current,
    /// The live one.
    Latest,
    /// The archive's branch of this number.
    Number(Timeline),
}

/// What the user has asked for.
#[derive(Clone, Copy, Debug)]
pub struct RecoveryRequest<'a> {
    pub selector: Selector<'a>,
    /// Without one, recovery replays all that the archive has.
    pub target: Option<&'a Target>,
    /// Whether it ends just before the target.
    pub is_exclusive: bool,
    /// Without one, the branch that was live at the target.
    pub timeline: Option<TargetTimeline>,
    /// A standby can get from its primary what the archive lacks.
    pub is_standby: bool,
    /// Whether the server is to wait at the target.
    pub pauses: bool,
}

/// All that a restore needs to know of the repository.
#[derive(Debug)]
pub struct RecoveryPlan {
    pub backup: BackupIndex,
    pub timeline: Timeline,
    /// What the server is told: an ancestor of that, if recovery ends there. Otherwise the history
    /// that it writes would run backwards, which stalls the WAL summarizer of each later server.
    pub last_timeline: Timeline,
    /// Whether a standby may go on to later timelines.
    pub follows_promotions: bool,
    /// Whether the server may fetch from the archive.
    pub uses_archive: bool,
    /// Whether the archive would take the WAL of this branch.
    pub fits_archive: bool,
    pub end: RecoveryEnd,
    /// The archive's files that it can replay, in order.
    pub files: Vec<WalFile>,
    /// A segment for `pg_wal`.
    pub tail: Option<Tail>,
    /// More of those, which replay does not need.
    pub forks: Vec<Tail>,
    /// History files for `pg_wal`, which the server needs and will not fetch.
    pub histories: Vec<(Timeline, String)>,
    /// The least values of `ControlFile::limits` that the WAL demands.
    pub limits: [u32; 5],
    /// The highest number of a replication origin that it advances.
    pub last_origin: u16,
    /// Whether the server has to stop where it was to pause.
    pub stops_instead: bool,
    /// When it ends, if it has no target and the WAL after that has expired.
    pub hole_from: Option<Timestamp>,
    /// Where replay creates tablespaces. Empty for one inside `pg_tblspc`.
    pub tablespaces: Vec<PathBuf>,
    /// Whether a transaction commits between the backup and the end.
    pub has_commits: bool,
    pub warnings: Vec<Warning>,
}
