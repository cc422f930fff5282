//! For `find`: which WAL has the commits of a period, and how a recovery stops before one of them.

use std::ops::ControlFlow;

use jiff::{SignedDuration, Timestamp};
use postgres::internal::{WalEvent, Xid};
use postgres::wal::FileName;
use postgres::{Lsn, Timeline};
use store::repository::Selector;

use super::facts::FILE_CLOCK_LAG_MAX;
use super::{
    BackupIndex, BranchIndex, BranchName, Liveness, Planner, RecoveryRequest, Target,
    TargetTimeline, TimelineStretch, WalFile, WalPlace,
};

/// A commit reads the clock before it gets its place in the WAL, so a later one may come first.
const COMMIT_DISORDER_MAX: SignedDuration = SignedDuration::from_secs(1);

/// By the server's clock, and with both its ends.
#[derive(Clone, Copy, Debug)]
pub struct SearchPeriod {
    pub since: Timestamp,
    pub until: Timestamp,
}

/// What one branch has of a period.
#[derive(Debug)]
pub struct BranchTrail {
    pub branch: BranchIndex,
    /// The commits before this are those of an earlier trail.
    pub own_from: Lsn,
    /// In order.
    pub legs: Vec<Leg>,
    /// The first file of each gap that may hide a commit of the period.
    pub gaps: Vec<FileName>,
}

/// WAL without a gap, which reaches into a period.
#[derive(Debug)]
pub struct Leg {
    pub stretch: TimelineStretch,
    /// The first of its files that can have a commit of the period.
    first: usize,
}

/// A transaction that a recovery is to leave out.
#[derive(Clone, Copy, Debug)]
pub struct Mistake {
    pub xid: Xid,
    /// Of the branch to follow.
    pub timeline: Timeline,
    pub commit: Lsn,
    /// A backup that ends later has some of its effect.
    pub takes_effect: Lsn,
    /// No recovery gets there from before this.
    pub passable_from: Lsn,
}

impl SearchPeriod {
    pub fn contains(&self, time: Timestamp) -> bool {
        (self.since..=self.until).contains(&time)
    }

    /// Whether the WAL after a commit at `time` has nothing more of it.
    pub fn is_over_at(&self, time: Timestamp) -> bool {
        time.duration_since(self.until) > COMMIT_DISORDER_MAX
    }

    fn has_begun_by(&self, file_finished: Timestamp) -> bool {
        self.since.duration_since(file_finished) <= FILE_CLOCK_LAG_MAX
    }
}

impl Planner<'_> {
    /// The archive's branches, the live ones first. Together they have each commit once.
    pub fn trails(&self, period: SearchPeriod) -> Vec<BranchTrail> {
        let branches = self.searchable_branches();
        let trail = |(index, branch): (usize, &BranchIndex)| {
            let parting =
                |other: &BranchIndex| self[*branch].history.parting_from(&self[*other].history);
            let own_from = branches[..index].iter().map(parting).max().unwrap_or(Lsn(0));
            self.trail(*branch, own_from, period)
        };
        branches.iter().enumerate().map(trail).collect()
    }

    fn searchable_branches(&self) -> Vec<BranchIndex> {
        let mut branches = Vec::from_iter(self.branches().rev());
        branches.retain(|it| {
            self[*it].place == WalPlace::Archived && self[*it].state != Liveness::GivenUp
        });
        branches.sort_by_key(|it| self[*it].state != Liveness::Live);
        branches
    }

    fn trail(&self, branch: BranchIndex, own_from: Lsn, period: SearchPeriod) -> BranchTrail {
        let (size, history) = (self.size(), &self[branch].history);
        let own = size.segment_of(own_from);
        let finished = |file: &WalFile| self.facts.file(*file).map(|it| it.finished);
        let has_begun = |file: &WalFile| finished(file).is_some_and(|it| period.has_begun_by(it));
        let mut trail = BranchTrail { branch, own_from, legs: Vec::new(), gaps: Vec::new() };
        let stretches = self.stretches_from(branch, Lsn(0)).filter(|it| !it.files.is_empty());
        let mut stretches = stretches.peekable();
        while let Some(stretch) = stretches.next() {
            let last = stretch.files[stretch.files.len() - 1];
            let is_whole = !last.is_partial && stretch.end.is_none();
            let missing = if is_whole { last.segment.next() } else { last.segment }.number;
            let resumes_in_period = match stretches.peek() {
                Some(next) => has_begun(&next.files[0]) && next.files[0].segment.number > own,
                // Only a fork or a `.partial` file shows that there was more.
                None => {
                    history.fork().is_some_and(|(_, switch)| size.segment_of(switch) > missing)
                        && self[branch].birth().is_none_or(|it| period.has_begun_by(it))
                        || self
                            .files_backwards(branch, missing)
                            .any(|(it, _)| it.segment.number > missing && has_begun(&it))
                }
            };
            let segment = history.segment(missing.max(own), size);
            if resumes_in_period
                && finished(&last) <= Some(period.until)
                && !self.facts.has_expired(segment)
            {
                trail.gaps.push(FileName::of_segment(segment, size));
            }
            let is_wanted = |file: &WalFile| file.segment.number >= own && has_begun(file);
            if let Some(first) = stretch.files.iter().position(is_wanted) {
                trail.legs.push(Leg { stretch, first });
            }
        }
        trail
    }

    /// When the oldest and the newest archived file were finished.
    pub fn archived_period(&self) -> Option<SearchPeriod> {
        let files = self.facts.segments.values().chain(self.facts.partials.values());
        let times = files.map(|file| file.finished);
        Some(SearchPeriod { since: times.clone().min()?, until: times.max()? })
    }

    /// Where to start reading `leg`, to see all of each transaction that commits in `period`.
    ///
    /// The server logs its running transactions every 15 seconds. This goes back to a list from
    /// before the oldest of those that ran when the period began, and at most a quarter further.
    pub fn lead_in(&self, leg: &Leg, period: SearchPeriod) -> Lsn {
        let (mut first, mut last) = (leg.first, leg.first);
        let mut oldest_then = None;
        loop {
            let files = leg.stretch.files[first..=last].to_vec();
            let start = self.size().start_of(files[0].segment.number);
            let (stretch, mut running) =
                (TimelineStretch { files, start, end: leg.stretch.end }, None);
            let read = self.wal.read(&stretch, &mut |_, event| match event {
                WalEvent::Running { oldest, next, .. } => {
                    running = Some((oldest, next));
                    ControlFlow::Break(())
                }
                WalEvent::Commit(_, time) if time >= period.since => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            });
            let is_early_enough = running
                .is_some_and(|(oldest, next)| !oldest_then.get_or_insert(oldest).precedes(next));
            // Whoever reads from here meets the same error, and tells it.
            if is_early_enough || first == 0 || read.is_err() {
                return start;
            }
            (first, last) = (first.saturating_sub(1 + (leg.first - first) / 4), first - 1);
        }
    }

    /// The backups of `branch` that ended by `start`, newest first; and the later ones, up to the
    /// first after `period`, oldest first.
    pub fn backups_around(
        &self,
        branch: BranchIndex,
        start: Lsn,
        period: SearchPeriod,
    ) -> (Vec<BackupIndex>, Vec<BackupIndex>) {
        let backups = self.candidates(branch, Selector::Latest);
        let whole = backups.filter(|backup| self.facts.loss(*backup).is_none());
        let (before, mut after): (Vec<_>, Vec<_>) = whole
            .partition(|backup| self[*backup].position.as_ref().is_some_and(|at| at.end <= start));
        after.reverse();
        after.truncate(after.iter().take_while(|it| self.time(**it) <= period.until).count() + 1);
        (before, after)
    }

    /// The timeline that wrote the record at `lsn`, on the way of `branch`.
    pub fn timeline_at(&self, branch: BranchIndex, lsn: Lsn) -> Timeline {
        let spans = self[branch].history.spans().take_while(|span| span.start <= lsn);
        spans.last().map_or(self[branch].timeline(), |span| span.timeline)
    }

    /// The newest backup from which a recovery can stop before `mistake`. With it comes the timeline
    /// to name, unless `restore` follows that anyway and without a doubt.
    pub fn way_before(&self, mistake: &Mistake) -> Option<(BackupIndex, Option<Timeline>)> {
        let branch = self.named_branch(&BranchName::Timeline(mistake.timeline)).ok()?;
        let segment = self.size().segment_of(mistake.commit);
        let backup = self.candidates(branch, Selector::Latest).find(|backup| {
            let Some(position) = &self[*backup].position else { return false };
            let reaches_commit = || {
                let route = self.route(position, branch);
                segment < route.missing.number
                    || segment == route.missing.number
                        && route.tail.is_some_and(|tail| tail.source.is_some())
            };
            (mistake.passable_from..=mistake.takes_effect).contains(&position.end)
                && self.is_usable(*backup, branch)
                && reaches_commit()
        })?;
        let target = Target::Xid(mistake.xid.0.into());
        let follows_branch = |timeline: &Option<Timeline>| {
            let request = RecoveryRequest {
                selector: Selector::Id(self[backup].id.as_str()),
                target: Some(&target),
                is_exclusive: true,
                timeline: timeline.map(TargetTimeline::Number),
                is_standby: false,
                pauses: false,
            };
            let mut doubts = Vec::new();
            self.choose_branch(&request, Some(backup), &mut doubts).is_ok_and(|it| it == branch)
                && doubts.is_empty()
        };
        Some((backup, [None, Some(mistake.timeline)].into_iter().find(follows_branch)?))
    }
}
