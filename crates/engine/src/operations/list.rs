//! `pbackup list`: a repository's chains and timelines, and the times that they can be recovered to.

use jiff::Timestamp;
use postgres::{Lsn, Timeline};
use store::internal::{Hold, Margin};
use store::repository::{Inventory, Source};
use store::{BackupId, Record};

use super::{Needs, perform};
use crate::history::{
    BackupIndex, BranchIndex, BranchName, Liveness, Planner, RestoreWindow, WalPlace,
};
use crate::options::RepositoryOptions;
use crate::repository::{self, RepositoryStatus};
use crate::survey::Survey;
use crate::{Context, ErrorKind, Message, Result, Task, WarningCode, margins, resuming};

/// What a repository holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listing {
    /// Its members.
    pub repository: RepositoryStatus,
    /// What it is for. Absent until it has a backup or WAL.
    pub source: Option<Source>,
    /// How many segments are archived.
    pub wal_segments: usize,
    /// Oldest first, by timeline and position.
    pub backups: Vec<BackupStatus>,
    /// Directories without a commit record, each with the reason if its state is unknown.
    pub unfinished: Vec<(BackupId, Option<Message>)>,
    /// Those of them that a take can resume, each with the time until which `expire` spares it.
    pub resumable: Vec<(BackupId, Timestamp)>,
    /// In the order of their birth. An ordinary directory has none.
    pub branches: Vec<BranchStatus>,
    /// Whether one of them counts as live only because it could not be read.
    pub has_unread_branch: bool,
    /// The times that can be restored.
    pub windows: Vec<RestoreWindow>,
}

/// One backup of a repository.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackupStatus {
    /// What it is.
    pub record: Record,
    /// The backup that it builds on.
    pub parent: Option<BackupId>,
    /// When it was taken, by the clock of the host that took it.
    pub finished: Timestamp,
    /// The earliest time that it can be recovered to, by the server's clock.
    pub consistent_at: Timestamp,
    /// Why it cannot be restored.
    pub problem: Option<Message>,
    /// Why that is unknown: a part could not be read, and may be whole.
    pub doubt: Option<Message>,
    /// Whether the archive has another history under the number of its timeline.
    pub is_foreign: bool,
    /// How many more destinations it and its ancestors may lose.
    pub survivable_losses: usize,
    /// How many of its own are missing or lack a part, if it has copies or parity.
    pub lost_destinations: usize,
    /// Whether a hold keeps it from `expire`.
    pub is_held: bool,
    /// When that ends, unless it has to be released.
    pub held_until: Option<Timestamp>,
}

impl BackupStatus {
    /// As far as metadata shows. Absent while there is only a `doubt`.
    pub fn restorable(&self) -> Option<bool> {
        (self.problem.is_some() || self.doubt.is_none()).then_some(self.problem.is_none())
    }
}

/// A timeline with its history and its WAL. Two branches can have one number.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BranchStatus {
    /// Its number.
    pub timeline: Timeline,
    /// What tells it from the others.
    pub name: BranchName,
    /// Where it forked and when it was used, in words.
    pub description: String,
    /// Whether a server writes to it.
    pub state: BranchState,
    /// Whether the archive has its WAL, and not only backups show it.
    pub in_archive: bool,
    /// The timeline that it left, and where.
    pub fork: Option<(Timeline, Lsn)>,
    /// When it did.
    pub began: Option<Timestamp>,
    /// The last sign of its server.
    pub last_seen: Option<Timestamp>,
    /// Those that were taken on it.
    pub backups: Vec<BackupId>,
}

/// Whether a server writes to a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum BranchState {
    /// As far as the repository shows.
    Live,
    /// A failover or a recovery has ended it.
    Ended,
    /// [`expire`](crate::expire) was told to give it up.
    GivenUp,
}

/// Tells a repository's backups and timelines, and the times that can be restored.
pub fn list(repository: &RepositoryOptions, context: &Context) -> Result<Listing> {
    perform(context, Needs::default(), |task| run(repository, task))
}

fn run(options: &RepositoryOptions, task: &Task) -> Result<Listing> {
    let repository = repository::open(options, task)?;
    repository::alarm_absences(&repository, task);
    crate::pins::tell(&repository, task);
    let (inventory, source) = (repository.inventory()?, repository.source()?);
    let mut survey = Survey::gather(&repository, &inventory, task)?;
    for error in survey.unreadable_histories() {
        let is_trouble = error.kind() == ErrorKind::Io;
        let code = if is_trouble { WarningCode::Trouble } else { WarningCode::WalCopyDamaged };
        task.alarm(code, Message::of(error));
    }
    let windows = survey.settle(
        |planner| Ok(planner.windows()),
        |_, windows| windows.iter().map(|window| window.backup).collect(),
    )?;
    let planner = survey.planner();
    let trouble = survey.wal.trouble().filter(|_| planner.live().len() > 1);
    trouble.iter().for_each(|it| task.alarm(WarningCode::Trouble, Message::of(it)));
    let branches = planner.branches().filter(|_| survey.is_of_cluster);
    let unfinished = inventory.unfinished.iter();
    let margins = margins::of_inventory(&inventory, task);
    // Trouble with a member shows by itself.
    let holds = Hold::read(&repository).unwrap_or_default();
    let status = |it: &BackupIndex| {
        let is_its = |hold: &&Hold| hold.backup == planner[*it].id && hold.lasts(Timestamp::now());
        backup(*it, &planner, &inventory, margins[it.0], holds.iter().find(is_its))
    };
    let resumable = resuming::resumable(&inventory, task).into_iter();
    Ok(Listing {
        resumable: resumable.filter_map(|(id, until)| Some((id, until.ok()?))).collect(),
        repository: RepositoryStatus::of(&repository),
        source,
        wal_segments: survey.segment_count(),
        backups: planner.backups().iter().map(status).collect(),
        unfinished: unfinished
            .map(|it| (it.id.clone(), it.doubt.as_ref().map(Message::of)))
            .collect(),
        branches: branches.map(|it| branch(it, &planner)).collect(),
        has_unread_branch: trouble.is_some(),
        windows,
    })
}

fn backup(
    index: BackupIndex,
    planner: &Planner<'_>,
    inventory: &Inventory,
    margin: Margin,
    hold: Option<&Hold>,
) -> BackupStatus {
    let listed = &inventory.backups[index.0];
    BackupStatus {
        record: listed.record.clone(),
        parent: listed.parent.map(|parent| inventory.backups[parent].id().clone()),
        finished: listed.finished(),
        consistent_at: planner.time(index),
        problem: planner.problem(index).map(Message::of),
        doubt: planner[index].doubt.as_ref().map(Message::of),
        is_foreign: planner[planner.home(index)].place == WalPlace::Foreign,
        survivable_losses: margin.survives,
        lost_destinations: margin.lost,
        is_held: hold.is_some(),
        held_until: hold.and_then(|hold| hold.until),
    }
}

fn branch(index: BranchIndex, planner: &Planner<'_>) -> BranchStatus {
    let branch = &planner[index];
    BranchStatus {
        timeline: branch.timeline(),
        name: planner.name_of(index),
        description: planner.describe(index),
        state: match branch.state {
            Liveness::Live => BranchState::Live,
            Liveness::Ended(_) | Liveness::PerhapsEnded(_) => BranchState::Ended,
            Liveness::GivenUp => BranchState::GivenUp,
        },
        in_archive: branch.place == WalPlace::Archived,
        fork: branch.history.fork(),
        began: branch.birth(),
        last_seen: planner.last_seen(index),
        backups: branch.own.iter().map(|backup| planner[*backup].id.clone()).collect(),
    }
}
