//! How far the archive takes a backup along a branch.

use std::ops::ControlFlow;

use jiff::Timestamp;
use postgres::wal::{FileName, Segment, SegmentNumber};
use postgres::{Lsn, Timeline};
use store::SourceKind;

use super::{
    BackupIndex, BranchIndex, HistoryFile, Liveness, Planner, Position, SegmentFile,
    TimelineStretch, WalFile, WalPlace,
};
use crate::Result;

/// What recovery of one backup along one branch finds in the archive.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub branch: BranchIndex,
    /// The first segment that it needs from there.
    pub first: SegmentNumber,
    /// The first that the archive lacks as a whole.
    pub missing: Segment,
    pub tail: Option<Tail>,
    /// Whether the archive, or the history, goes on after that.
    pub is_gap: bool,
    /// Whether the backup is consistent by then.
    pub is_consistent: bool,
}

/// A last segment that the restore has to supply.
///
/// A server never asks for a `.partial` file. And where its timeline has no segment yet, it takes
/// the parent's, and replays what that has beyond the fork.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tail {
    /// What the server looks for.
    pub segment: Segment,
    /// The file that has its start. Without one it is empty.
    pub source: Option<WalFile>,
    /// From here on that file belongs to another branch.
    pub end: Option<Lsn>,
}

/// Any moment in it can be the target of a restore.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RestoreWindow {
    /// The one to follow.
    pub timeline: Timeline,
    /// Its start.
    pub from: Timestamp,
    /// Its end.
    pub to: Timestamp,
    /// The file that is missing there, if the WAL goes on after it.
    pub gap: Option<FileName>,
    /// The oldest that leads there.
    pub(crate) backup: BackupIndex,
}

impl Route {
    /// Only as far as the segment `last`.
    pub fn up_to(self, last: SegmentNumber) -> Self {
        if self.missing.number <= last {
            return self;
        }
        Self { missing: Segment { number: last, ..self.missing }.next(), tail: None, ..self }
    }
}

impl Planner<'_> {
    /// For a backup of a cluster that lies on `branch`.
    pub(super) fn route(&self, position: &Position, branch: BranchIndex) -> Route {
        let (size, history, runs) = (self.size(), &self[branch].history, &self[branch].runs);
        let last = position.last_segment(size);
        let first = match position.kind {
            _ if !position.has_wal => size.segment_of(position.start),
            // Its own last segment is finished, unless the history leaves it there.
            SourceKind::Primary if history.segment(last.number, size) == last => last.next().number,
            _ => size.segment_of(position.end),
        };
        let later = &runs[runs.partition_point(|run| run.end <= first)..];
        let missing = later.first().filter(|run| run.contains(&first)).map_or(first, |run| run.end);
        let missing = history.segment(missing, size);
        // What the backup's own ancestors have of its last segment, the backup has too.
        let oldest = if missing.number > last.number { Timeline(1) } else { position.timeline };
        let tail = self.tail(oldest, branch, missing);
        let has_later_partial = self[branch].place == WalPlace::Archived
            && self
                .facts
                .partials
                .keys()
                .any(|it| it.timeline == history.timeline() && it.number > missing.number);
        let last_switch = history.fork().map_or(Lsn(0), |(_, switch)| switch);
        let reaches_end = |tail: Tail| tail.source.is_some() && missing.number == last.number;
        Route {
            branch,
            first,
            missing,
            tail,
            is_gap: later.last().is_some_and(|run| run.end > missing.number)
                || size.segment_of(last_switch) > missing.number
                || has_later_partial,
            is_consistent: position.has_wal
                || missing.number > last.number
                || tail.is_some_and(reaches_end),
        }
    }

    /// From the files of `oldest` and later timelines.
    fn tail(&self, oldest: Timeline, branch: BranchIndex, missing: Segment) -> Option<Tail> {
        if self[branch].place == WalPlace::Foreign {
            return None;
        }
        let (start, mut has_abandoned) = (self.size().start_of(missing.number), false);
        let ends = self[branch].history.ends();

        for (timeline, end) in ends.take_while(|(timeline, _)| *timeline >= oldest) {
            let segment = Segment { timeline, ..missing };
            let files = [false, true].map(|is_partial| WalFile { segment, is_partial });
            let source = files.into_iter().find(|file| self.facts.file(*file).is_some());
            if end > start && source.is_some() && self.is_in_archive(branch, timeline) {
                let end = Some(end).filter(|end| self.size().segment_of(*end) == missing.number);
                return Some(Tail { segment: missing, source, end });
            }
            has_abandoned |= end == start && source.is_some();
        }
        let empty = has_abandoned.then_some(Tail { segment: missing, source: None, end: None });
        empty.or_else(|| self.tail_of_sibling(oldest, branch, missing))
    }

    /// A parent that died has not archived its last segment. But each branch that forks off there
    /// starts its own with a copy, which serves any that forks off earlier.
    fn tail_of_sibling(
        &self,
        oldest: Timeline,
        branch: BranchIndex,
        missing: Segment,
    ) -> Option<Tail> {
        let (size, history) = (self.size(), &self[branch].history);
        let start = size.start_of(missing.number);
        let (parent, fork) = history.ends().skip(1).find(|(_, end)| *end > start)?;
        if parent < oldest
            || size.segment_of(fork) != missing.number
            || !self.is_in_archive(branch, parent)
        {
            return None;
        }
        let shares = |other: &&HistoryFile| {
            other.timeline() < history.timeline()
                && !other.clashes_with(history)
                && other.ends().skip(1).any(|(timeline, end)| timeline == parent && end >= fork)
        };
        let siblings = self.facts.histories.values().filter(shares);
        let mut files =
            siblings.map(|it| WalFile::whole(Segment { timeline: it.timeline(), ..missing }));
        let source = files.find(|file| self.facts.file(*file).is_some())?;
        Some(Tail { segment: missing, source: Some(source), end: Some(fork) })
    }

    /// The tail of `route`, unless it would hide a longer copy that the backup brings.
    ///
    /// It gets the earliest timeline that the server prefers to the archive's files. A standby dies
    /// if it has to stream an earlier timeline than that of its last file.
    pub(super) fn tail_to_supply(
        &self,
        position: &Position,
        route: &Route,
    ) -> Result<Option<Tail>> {
        let Some(tail @ Tail { source: Some(file), end, .. }) = route.tail else {
            return Ok(route.tail);
        };
        let start = self.size().start_of(file.segment.number);
        if position.has_wal && file.is_partial && start < position.end {
            let stretch = TimelineStretch { files: vec![file], start, end };
            if self.wal.read(&stretch, &mut |_, _| ControlFlow::Continue(()))?.end < position.end {
                return Ok(None);
            }
        }
        let history = &self[route.branch].history;
        let is_archived = |timeline: &Timeline| {
            self.facts.segments.contains_key(&Segment { timeline: *timeline, ..tail.segment })
        };
        let preferred = history.ends().map(|(timeline, _)| timeline).filter(is_archived).max();
        let mut names = history.spans().map(|span| span.timeline);
        let timeline = names.find(|it| *it >= file.segment.timeline && Some(*it) > preferred);
        let timeline = timeline.unwrap_or(tail.segment.timeline).min(tail.segment.timeline);
        Ok(Some(Tail { segment: Segment { timeline, ..tail.segment }, ..tail }))
    }

    /// Whether the branch forks off in the backup's last segment, which only the backup has. What
    /// that holds beyond the fork cannot be cut off.
    pub(super) fn forks_in_backup(&self, position: &Position, route: &Route) -> bool {
        let last = position.last_segment(self.size());
        route.tail.is_none()
            && route.missing.number == last.number
            && route.missing.timeline != last.timeline
    }

    /// The last segment of each timeline that recovery leaves within `files`.
    ///
    /// Recovery fetches only the next timeline's copy. But the server's WAL summarizer reads this
    /// one, and if that is stuck, the server dies at its promotion.
    pub(super) fn forks_to_supply(
        &self,
        position: &Position,
        branch: BranchIndex,
        files: &[WalFile],
    ) -> Vec<Tail> {
        let supply = |(timeline, end): (Timeline, Lsn)| {
            let number = self.size().segment_of(end);
            let source = files[files.binary_search_by_key(&number, |it| it.segment.number).ok()?];
            let is_lacking =
                end > self.size().start_of(number) && (!position.has_wal || end > position.end);
            let segment = Segment { timeline, number };
            (is_lacking && source.segment.timeline >= timeline).then_some(Tail {
                segment,
                source: Some(source),
                end: Some(end),
            })
        };
        self[branch].history.ends().filter_map(supply).collect()
    }

    /// Whether the archive's files of `timeline` are those of `branch` or its ancestor.
    fn is_in_archive(&self, branch: BranchIndex, timeline: Timeline) -> bool {
        let archived = self.facts.histories.get(&timeline);
        archived.is_none_or(|archived| !self[branch].history.contradicts(archived))
    }

    /// The WAL that recovery can read from the archive, from the end of what the backup brings.
    pub(super) fn stretch(&self, position: &Position, route: &Route) -> TimelineStretch {
        let (size, history) = (self.size(), &self[route.branch].history);
        // Others commit between the end of a backup and the switch that follows it.
        let last = position.last_segment(size);
        let has_last = self[route.branch].has_segment(last.number);
        let first = if has_last { route.first.min(last.number) } else { route.first };
        let numbers = (first.0..route.missing.number.0).map(SegmentNumber);
        let files = numbers.map(|number| WalFile::whole(history.segment(number, size)));
        let start = if position.has_wal { position.end } else { position.start };
        TimelineStretch {
            files: files.chain(route.tail.and_then(|tail| tail.source)).collect(),
            start: start.max(size.start_of(first)),
            end: route.tail.and_then(|tail| tail.end),
        }
    }

    /// All WAL that the archive has on the way of `branch`, from `start` on.
    pub(super) fn stretches_from(
        &self,
        branch: BranchIndex,
        start: Lsn,
    ) -> impl Iterator<Item = TimelineStretch> {
        let (size, history) = (self.size(), &self[branch].history);
        let first = size.segment_of(start);
        let runs = self[branch].runs.iter().filter(move |run| run.end > first);
        let runs = runs.map(move |run| run.start.max(first)..run.end);
        // The first segment may be a tail by itself.
        let alone = (!self[branch].has_segment(first)).then_some(first..first);
        alone.into_iter().chain(runs).map(move |run| {
            let tail = self.tail(Timeline(1), branch, history.segment(run.end, size));
            let numbers = (run.start.0..run.end.0).map(SegmentNumber);
            let files = numbers.map(|number| WalFile::whole(history.segment(number, size)));
            TimelineStretch {
                files: files.chain(tail.and_then(|tail| tail.source)).collect(),
                start: start.max(size.start_of(run.start)),
                end: tail.and_then(|tail| tail.end),
            }
        })
    }

    /// The archive's files on the way of `branch` from `first` on, the newest first.
    pub(super) fn files_backwards(
        &self,
        branch: BranchIndex,
        first: SegmentNumber,
    ) -> impl Iterator<Item = (WalFile, &SegmentFile)> {
        let (history, runs) = (&self[branch].history, &self[branch].runs);
        let is_unfinished = move |segment: &&Segment| {
            self[branch].place == WalPlace::Archived
                && segment.timeline == history.timeline()
                && runs.last().is_none_or(|run| segment.number >= run.end)
        };
        let partials = self.facts.partials.keys().rev().filter(is_unfinished);
        let numbers = runs.iter().rev().flat_map(|run| (run.start.0..run.end.0).rev());
        let wholes = numbers.map(|number| history.segment(SegmentNumber(number), self.size()));
        partials
            .map(|segment| WalFile { segment: *segment, is_partial: true })
            .chain(wholes.map(WalFile::whole))
            .take_while(move |file| file.segment.number >= first)
            .filter_map(|file| Some((file, self.facts.file(file)?)))
    }

    /// Up to when `route` is known to have every commit of its branch.
    pub(super) fn end_time(&self, route: &Route) -> Option<Timestamp> {
        let (size, history) = (self.size(), &self[route.branch].history);
        let finished = |file| Some(self.facts.file(file)?.finished);
        let (source, reached) = match route.tail {
            Some(Tail { source: Some(file), end: None, .. }) => return finished(file),
            Some(Tail { source, end: Some(end), .. }) => (source, end),
            _ => (None, size.start_of(route.missing.number)),
        };
        // From its fork until its birth, a timeline has no commit.
        let next = history.spans().filter(|span| span.start == reached).last();
        let birth = next.and_then(|span| self.facts.histories.get(&span.timeline)?.written);
        match source {
            // It may be that of another standby, which had less.
            Some(file) if file.is_partial => birth.min(finished(file)),
            Some(_) => birth,
            None => {
                let last = SegmentNumber(route.missing.number.0.checked_sub(1)?);
                let last = Some(last).filter(|last| self[route.branch].has_segment(*last))?;
                birth.or(finished(WalFile::whole(history.segment(last, size))))
            }
        }
    }

    /// The latest time that `backup` can be recovered to along `branch`.
    pub(super) fn reach(&self, backup: BackupIndex, branch: BranchIndex) -> Timestamp {
        let route = self[backup].position.as_ref().map(|position| self.route(position, branch));
        let end = route.and_then(|route| self.end_time(&route));
        end.unwrap_or(Timestamp::MIN).max(self.time(backup))
    }

    /// Why a backup without WAL of its own cannot become consistent on any branch.
    pub(super) fn lacking_wal(&self, backup: BackupIndex) -> Option<String> {
        let position = self[backup].position.as_ref().filter(|position| !position.has_wal)?;
        let is_way = |branch: &BranchIndex| self.lies_on(backup, *branch);
        let mut routes = self.branches().filter(is_way).map(|branch| self.route(position, branch));
        let missing = self.route(position, self.home(backup)).missing.file_name(self.size());
        (!routes.any(|route| route.is_consistent))
            .then(|| format!("it holds no WAL, and the archive lacks {missing}"))
    }

    /// Whether `backup` cannot be restored, and no WAL that is still to come can change that.
    pub(super) fn is_lost(&self, backup: BackupIndex) -> bool {
        let is_passed = |position| self.route(position, self.home(backup)).is_gap;
        self.facts.loss(backup).is_some()
            || self.lacking_wal(backup).and(self[backup].position.as_ref()).is_some_and(is_passed)
    }

    /// Whether `backup`, which lies on `branch`, can be restored along it.
    pub(super) fn is_usable(&self, backup: BackupIndex, branch: BranchIndex) -> bool {
        let position = self[backup].position.as_ref().filter(|position| !position.has_wal);
        self.facts.loss(backup).is_none()
            && position.is_none_or(|position| self.route(position, branch).is_consistent)
    }

    /// Whether there is WAL after `route`, and that in between has gone on purpose.
    pub(super) fn ends_at_hole(&self, route: &Route) -> bool {
        route.is_gap && self.facts.has_expired(route.missing)
    }

    /// The file at which `route` breaks off, unless `expire` has meant that.
    pub(super) fn gap(&self, route: &Route) -> Option<FileName> {
        (route.is_gap && !self.ends_at_hole(route))
            .then(|| FileName::of_segment(route.missing, self.size()))
    }

    /// By timeline, and then by time.
    pub fn windows(&self) -> Vec<RestoreWindow> {
        let mut windows = Vec::new();
        for branch in self.branches() {
            if self[branch].place != WalPlace::Archived || self[branch].state == Liveness::GivenUp {
                continue;
            }
            let mut covered = None;
            for &backup in &self[branch].backups {
                let Some(position) = &self[backup].position else { continue };
                if Some(position.last_segment(self.size()).number) < covered {
                    continue;
                }
                let route = self.route(position, branch);
                let (from, to) = (self.time(backup), self.end_time(&route));
                if let Some(to) = to.filter(|to| from < *to && covered < Some(route.missing.number))
                    && self.is_usable(backup, branch)
                {
                    covered = Some(route.missing.number);
                    windows.push(RestoreWindow {
                        timeline: self[branch].timeline(),
                        from,
                        to,
                        backup,
                        gap: self.gap(&route),
                    });
                }
            }
        }
        windows
    }
}
