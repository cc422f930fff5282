//! Sorting timelines and backups into branches.
//!
//! A number is not an identity: two recoveries can both become timeline 2, even from one LSN. The
//! archive has one branch for each number. A backup that disagrees with it is on a branch of its own.

use std::collections::BTreeMap;
use std::ops::Range;

use jiff::Timestamp;
use postgres::wal::SegmentNumber;
use postgres::{Lsn, Timeline};
use store::SourceKind;
use store::internal::GivenUp;

use super::{Agreement, BackupIndex, HistoryFacts, HistoryFile, Planner, Position};

/// Segments without a gap, in order.
type Runs = Vec<Range<SegmentNumber>>;

/// A branch's place in the order of birth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BranchIndex(pub(super) usize);

/// A timeline with its history and its WAL.
#[derive(Debug)]
pub struct Branch {
    /// Its time is the branch's birth, or the first sign of it.
    pub history: HistoryFile,
    pub place: WalPlace,
    pub state: Liveness,
    /// The backups that were taken on it.
    pub own: Vec<BackupIndex>,
    /// Oldest first: those, and the ones on its way from its ancestors.
    pub(super) backups: Vec<BackupIndex>,
    /// The segments without a gap that the archive has on its way.
    pub(super) runs: Runs,
}

/// Where the WAL of a branch is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WalPlace {
    /// It is the archive's branch of that number.
    Archived,
    /// Only backups show it. The archive has nothing of that number.
    Unarchived,
    /// Only backups show it. The archive has another branch under its number, or an ancestor's.
    Foreign,
}

/// Whether a server writes to a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    /// As far as the repository shows.
    Live,
    /// The birth of this branch ended it.
    Ended(BranchIndex),
    /// The same, unless WAL that could not be read says otherwise.
    PerhapsEnded(BranchIndex),
    /// `expire --timeline` gave it up.
    GivenUp,
}

impl Branch {
    fn new(history: HistoryFile, place: WalPlace) -> Self {
        let (own, backups, runs) = Default::default();
        Self { history, place, state: Liveness::Live, own, backups, runs }
    }

    pub fn timeline(&self) -> Timeline {
        self.history.timeline()
    }

    /// Timeline 1 has none.
    pub fn birth(&self) -> Option<Timestamp> {
        self.history.written
    }

    /// Whether the archive has that segment of its way.
    pub(super) fn has_segment(&self, number: SegmentNumber) -> bool {
        let later = self.runs.get(self.runs.partition_point(|run| run.end <= number));
        later.is_some_and(|run| run.contains(&number))
    }
}

/// The branches in the order of their birth, and the one that each backup was taken on.
pub fn find(facts: &HistoryFacts, times: &[Timestamp]) -> (Vec<Branch>, Vec<BranchIndex>) {
    let mut archived = of_archive(facts);
    let mut others: Vec<Branch> = Vec::new();
    // Those that are proved to be another server's come first, since the rest may join them.
    let mut backups: Vec<_> = facts.backups.iter().enumerate().collect();
    backups.sort_by_cached_key(|(index, backup)| {
        let position = backup.position.as_ref();
        position.map(|at| (!is_stranger(facts, at, times[*index]), facts.agreement(at)))
    });
    for (index, backup) in backups {
        let own = BackupIndex(index);
        let Some(position) = &backup.position else {
            archived.entry(Timeline(1)).or_insert_with(first_branch).own.push(own);
            continue;
        };
        let history = position.history.clone().unwrap_or(HistoryFile::alone(position.timeline));
        let is_alike = |branch: &Branch| {
            branch.timeline() == position.timeline && !history.contradicts(&branch.history)
        };
        let may_be_home = |branch: &Branch| is_alike(branch) && !is_twin(facts, position, branch);
        let joins_others = (position.archives == Some(false) || has_older_history(facts, position))
            && facts.agreement(position) != Agreement::Agrees
            && others.iter().any(may_be_home);
        if position.timeline == Timeline(1) {
            archived.entry(Timeline(1)).or_insert_with(first_branch);
        }

        let place = match archived.get(&position.timeline) {
            Some(_) if joins_others || is_stranger(facts, position, times[index]) => {
                WalPlace::Foreign
            }
            Some(branch) if is_alike(branch) => {
                archived.entry(position.timeline).and_modify(|branch| branch.own.push(own));
                continue;
            }
            _ if archived.values().any(|it| history.contradicts(&it.history)) => WalPlace::Foreign,
            _ => WalPlace::Unarchived,
        };
        match others.iter_mut().find(|branch| may_be_home(branch)) {
            Some(branch) => branch.own.push(own),
            None => others.push(Branch { own: vec![own], ..Branch::new(history, place) }),
        }
    }
    let mut branches: Vec<_> = archived.into_values().chain(others).collect();
    let archived_runs = runs_by_timeline(facts);
    for branch in &mut branches {
        complete(branch, facts, times);
        if branch.place != WalPlace::Foreign {
            branch.runs = runs_along(&branch.history, &archived_runs, facts);
        }
    }
    branches.sort_by_key(|branch| (branch.timeline(), branch.birth()));
    let mut homes = vec![BranchIndex(0); facts.backups.len()];
    for (index, branch) in branches.iter().enumerate() {
        branch.own.iter().for_each(|backup| homes[backup.0] = BranchIndex(index));
    }
    (branches, homes)
}

fn first_branch() -> Branch {
    Branch::new(HistoryFile::alone(Timeline(1)), WalPlace::Archived)
}

fn of_archive(facts: &HistoryFacts) -> BTreeMap<Timeline, Branch> {
    let mut histories = facts.histories.clone();
    for timeline in facts.segments.keys().chain(facts.partials.keys()).map(|at| at.timeline) {
        histories.entry(timeline).or_insert_with(|| unarchived_history(facts, timeline));
    }
    let branch = |(timeline, history)| (timeline, Branch::new(history, WalPlace::Archived));
    histories.into_iter().map(branch).collect()
}

/// For a timeline of which the archive has WAL, and no history file. A backup that is not proved
/// to fit that WAL may be a clone's, so a descendant in the archive is the better witness.
fn unarchived_history(facts: &HistoryFacts, timeline: Timeline) -> HistoryFile {
    let positions = facts.backups.iter().filter_map(|backup| backup.position.as_ref());
    let fitting = positions
        .filter(|at| at.timeline == timeline && facts.agreement(at) != Agreement::Differs)
        .filter(|at| at.history.is_some())
        .max_by_key(|at| (facts.agreement(at), at.archives != Some(false)));
    let of_descendant = || {
        let descendant =
            facts.histories.values().find(|it| it.ends().any(|end| end.0 == timeline))?;
        HistoryFile::parse(timeline, descendant.of_ancestor(timeline).as_bytes(), None).ok()
    };
    let recorded = fitting.and_then(|at| at.history.clone());
    let found = match fitting.map(|at| facts.agreement(at)) {
        Some(Agreement::Agrees) => recorded,
        _ => of_descendant().or(recorded),
    };
    found.unwrap_or(HistoryFile::alone(timeline))
}

/// Whether a backup with the archive's history was taken from another server all the same.
fn is_stranger(facts: &HistoryFacts, position: &Position, time: Timestamp) -> bool {
    let agreement = facts.agreement(position);
    let archived = facts.histories.get(&position.timeline);
    let histories = position.history.as_ref().zip(archived);
    let has_other_birth =
        histories.is_some_and(|(ours, theirs)| ours.is_born_with(theirs) == Some(false));
    let birth = archived.and_then(|history| history.written);
    let predates = |time: Option<Timestamp>| time.is_some() && time < birth;
    match (agreement, position.kind) {
        (Agreement::Differs, _) => true,
        (Agreement::Agrees, _) => false,
        (_, SourceKind::Primary) if position.archives != Some(true) => {
            // One server cannot be behind a position that it had passed before.
            let is_behind = facts.segments_of(position.timeline).next_back().is_some_and(|last| {
                last.0.number < facts.segment_size.segment_of(position.start)
                    && last.1.finished > time
            });
            has_other_birth
                || predates(position.server_time)
                || agreement == Agreement::NotArchived && is_behind
        }
        // It may have been a standby, whose copy of the history file is younger.
        (_, SourceKind::Stopped) => has_older_history(facts, position),
        // It gets its copy moments after the birth, so a slow clock could make that the older.
        (_, SourceKind::Standby) => predates(position.server_time),
        _ => false,
    }
}

/// Whether a backup and those of `branch` show two primaries that each wrote its own history file.
fn is_twin(facts: &HistoryFacts, position: &Position, branch: &Branch) -> bool {
    fn original(position: &Position) -> Option<&HistoryFile> {
        let history = position.history.as_ref().filter(|history| history.written.is_some());
        history.filter(|_| position.kind == SourceKind::Primary)
    }
    let mut positions = branch.own.iter().filter_map(|it| facts.backups[it.0].position.as_ref());
    original(position).is_some_and(|ours| {
        positions.find_map(original).is_some_and(|theirs| ours.is_born_with(theirs) == Some(false))
    })
}

/// Whether a backup's history file was written before the archive's, and so is no copy of that.
fn has_older_history(facts: &HistoryFacts, position: &Position) -> bool {
    let histories = position.history.as_ref().zip(facts.histories.get(&position.timeline));
    histories.is_some_and(|(ours, theirs)| {
        ours.is_born_with(theirs) == Some(false) && ours.written < theirs.written
    })
}

/// Gives a branch its birth, and the state of one that was given up.
fn complete(branch: &mut Branch, facts: &HistoryFacts, times: &[Timestamp]) {
    let timeline = branch.timeline();
    let position = |backup: &BackupIndex| facts.backups[backup.0].position.as_ref();
    let recorded = || branch.own.iter().filter_map(|backup| position(backup)?.history.as_ref());
    let is_archived = branch.place == WalPlace::Archived;
    if timeline != Timeline(1) && !(is_archived && facts.histories.contains_key(&timeline)) {
        let partial = || facts.partials.iter().find(|(segment, _)| segment.timeline == timeline);
        let first_segment =
            facts.segments_of(timeline).next().or_else(partial).filter(|_| is_archived);
        let signs = branch.own.iter().map(|backup| times[backup.0]);
        let signs = signs.chain(first_segment.map(|(_, file)| file.finished));
        let written = recorded().filter_map(|history| history.written).min().or(signs.min());
        let known = recorded().find(|history| history.is_known());
        branch.history = known.unwrap_or(&branch.history).clone();
        branch.history.written = written;
    }

    let is_given_up = |backup: &BackupIndex| facts.is_given_up(*backup);
    let ends_before = |end: Lsn| {
        let last = facts.segments_of(timeline).next_back();
        last.is_none_or(|(last, _)| facts.segment_size.start_of(last.number) < end)
            && branch.own.iter().filter_map(position).all(|position| position.end <= end)
    };
    let is_marked = |mark: &GivenUp| matches!(mark, GivenUp::Timeline(marked, end) if *marked == timeline && ends_before(*end));
    if if is_archived {
        facts.given_up.iter().any(is_marked)
    } else {
        branch.own.iter().all(is_given_up)
    } {
        branch.state = Liveness::GivenUp;
    }
}

fn runs_by_timeline(facts: &HistoryFacts) -> BTreeMap<Timeline, Runs> {
    let mut runs = BTreeMap::new();
    for segment in facts.segments.keys() {
        append(runs.entry(segment.timeline).or_default(), segment.number..segment.next().number);
    }
    runs
}

fn runs_along(
    history: &HistoryFile,
    archived: &BTreeMap<Timeline, Runs>,
    facts: &HistoryFacts,
) -> Runs {
    let mut runs = Runs::new();
    for span in history.spans() {
        // Release 1 let in the history of a timeline whose ancestor was not the archive's.
        if facts.histories.get(&span.timeline).is_some_and(|other| history.contradicts(other)) {
            continue;
        }
        let [first, end] = [span.start, span.end].map(|lsn| facts.segment_size.segment_of(lsn));
        for run in archived.get(&span.timeline).into_iter().flatten() {
            append(&mut runs, run.start.max(first)..run.end.min(end));
        }
    }
    runs
}

fn append(runs: &mut Runs, run: Range<SegmentNumber>) {
    match runs.last_mut() {
        _ if run.is_empty() => {}
        Some(last) if last.end == run.start => last.end = run.end,
        _ => runs.push(run),
    }
}

impl HistoryFacts {
    pub(super) fn is_given_up(&self, backup: BackupIndex) -> bool {
        self.given_up.contains(&GivenUp::Backup(self.backups[backup.0].id.clone()))
    }
}

impl Planner<'_> {
    /// Gives each branch the backups that lie on it.
    pub(super) fn gather_backups(&mut self) {
        for branch in self.branches() {
            let is_ancestor: Vec<_> =
                self.branches().map(|other| self.descends_from(branch, other)).collect();
            let lies_on_it = |backup: &BackupIndex| {
                let (home, history) = (self.home(*backup), &self[branch].history);
                let position = self[*backup].position.as_ref();
                home == branch
                    || is_ancestor[home.0]
                        && position.is_some_and(|at| history.leads_through(at.timeline, at.end))
            };
            let backups: Vec<_> = self.order.iter().copied().filter(lies_on_it).collect();
            let own = backups.iter().copied().filter(|backup| self.home(*backup) == branch);
            self.branches[branch.0].own = own.collect();
            self.branches[branch.0].backups = backups;
        }
    }

    /// No WAL leads from another branch's backup to a foreign one, or away from it.
    pub(super) fn descends_from(&self, branch: BranchIndex, ancestor: BranchIndex) -> bool {
        let (branch, ancestor) = (&self[branch], &self[ancestor]);
        ancestor.timeline() < branch.timeline()
            && branch.place != WalPlace::Foreign
            && ancestor.place != WalPlace::Foreign
            && !branch.history.contradicts(&ancestor.history)
    }

    /// Whether recovery can lead from `backup` along `branch`.
    pub fn lies_on(&self, backup: BackupIndex, branch: BranchIndex) -> bool {
        let rank = |backup: &BackupIndex| self.ranks[backup.0];
        self[branch].backups.binary_search_by_key(&rank(&backup), rank).is_ok()
    }

    /// Whether nothing shows that a backup is of the archive's branch, although something should.
    pub(super) fn is_doubtful(&self, backup: BackupIndex) -> bool {
        let Some(position) = self[backup].position.as_ref().filter(|_| self.facts.has_wal()) else {
            return false;
        };
        match self.facts.agreement(position) {
            Agreement::Agrees | Agreement::Differs => false,
            _ if position.archives == Some(false) => true,
            _ => position.is_unrecorded && position.timeline != Timeline(1),
        }
    }

    /// The backups whose place decides what branches there are: each timeline's last.
    pub fn decisive_backups(&self) -> Vec<BackupIndex> {
        let decisive = self.branches.iter().flat_map(|branch| {
            let by_clock = branch.own.iter().max_by_key(|backup| self[**backup].order);
            [branch.own.first(), branch.own.last(), by_clock]
        });
        decisive.flatten().copied().collect()
    }
}
