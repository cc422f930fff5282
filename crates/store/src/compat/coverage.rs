//! How far the archived WAL takes a backup, along each history.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use jiff::Timestamp;
use postgres::wal::{FileName, History, Segment, SegmentNumber, SegmentSize};
use postgres::{Lsn, Timeline};

use crate::repository::{Inventory, ListedBackup, Repository, StoredWal};
use crate::{Error, Result, SourceKind};

/// The segments and timelines of an archive.
#[deprecated = "it can be wrong after a recovery or a clone; pbackup itself no longer uses it"]
pub struct Coverage {
    /// The cluster's.
    pub size: SegmentSize,
    /// One copy of each.
    segments: BTreeMap<Segment, StoredWal>,
    /// Of every timeline that a history file, a segment or a backup names.
    paths: BTreeMap<Timeline, Path>,
    /// When each timeline with a history file began.
    births: BTreeMap<Timeline, Timestamp>,
    /// The files that some member which is present lacks.
    pub thin: Vec<FileName>,
}

/// One history, and the stretches without a gap that the archive has of it.
struct Path {
    history: History,
    runs: Vec<RangeInclusive<SegmentNumber>>,
}

/// What recovery of one backup along one history finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[deprecated = "it can be wrong after a recovery or a clone; pbackup itself no longer uses it"]
pub struct Reach {
    /// The first segment that it needs from the archive.
    pub first: Segment,
    /// The first that the archive lacks, where recovery ends.
    pub missing: Segment,
    /// Whether the archive, or the history, goes on after that.
    pub is_gap: bool,
    /// Whether the backup is consistent by then.
    pub is_consistent: bool,
}

impl Repository {
    /// Gives nothing unless the source is a cluster.
    #[deprecated = "it can be wrong after a recovery or a clone; pbackup itself no longer uses it"]
    pub fn coverage(&self, inventory: &Inventory) -> Result<Option<Coverage>> {
        let Some(size) = self.wal_segment_size()? else { return Ok(None) };
        let (mut segments, mut histories) = (BTreeMap::new(), BTreeMap::new());
        let (mut births, mut thin) = (BTreeMap::new(), Vec::new());
        for (name, mut copies) in self.archive().list()? {
            if !self.archive().members_without(&copies).is_empty() {
                thin.push(name.clone());
            }
            if let Some(timeline) = name.history_of() {
                let (_, text) = self
                    .archive()
                    .get(&name, drop)?
                    .ok_or_else(|| Error::damaged(&copies[0].path, "it has vanished"))?;
                let history = History::parse(timeline, &text)
                    .map_err(|error| Error::damaged(&copies[0].path, error))?;
                histories.insert(timeline, history);
                births.insert(timeline, copies[0].facts.finished);
            } else if let Some(segment) = name.segment(size).filter(|_| name.is_segment()) {
                segments.insert(segment, copies.swap_remove(0));
            }
        }
        let of_backups = inventory
            .backups
            .iter()
            .filter_map(ListedBackup::cluster)
            .flat_map(|facts| &facts.wal_ranges);
        for timeline in segments
            .keys()
            .map(|segment| segment.timeline)
            .chain(of_backups.map(|range| range.timeline))
        {
            histories.entry(timeline).or_insert_with(|| History::alone(timeline));
        }
        let mut coverage = Coverage { size, segments, paths: BTreeMap::new(), births, thin };
        for (timeline, history) in histories {
            let runs = coverage.runs(&history);
            coverage.paths.insert(timeline, Path { history, runs });
        }
        Ok(Some(coverage))
    }
}

impl Coverage {
    /// Newest first.
    pub fn histories(&self) -> impl Iterator<Item = &History> {
        self.paths.values().rev().map(|path| &path.history)
    }

    /// That of `timeline`, if the repository knows it.
    pub fn history(&self, timeline: Timeline) -> Option<&History> {
        self.paths.get(&timeline).map(|path| &path.history)
    }

    /// The number of whole segments.
    pub fn segment_count(&self) -> usize {
        self.segments.len()
    }

    /// The name of `segment`.
    pub fn name(&self, segment: Segment) -> FileName {
        FileName::of_segment(segment, self.size)
    }

    /// The segments that recovery along `history` reads within `numbers`, in order.
    pub fn along(
        &self,
        history: &History,
        numbers: RangeInclusive<SegmentNumber>,
    ) -> Vec<(Segment, &StoredWal)> {
        let spans = history.ranges(Lsn(0), Lsn(u64::MAX));
        let stretches = spans.iter().rev().filter_map(|span| {
            // The segment of a switch is whole only on the later timeline.
            let first = self.size.segment_of(span.start).max(*numbers.start());
            let last =
                SegmentNumber(self.size.segment_of(span.end).0.checked_sub(1)?).min(*numbers.end());
            let segment = |number| Segment { timeline: span.timeline, number };
            (first <= last).then(|| self.segments.range(segment(first)..=segment(last)))
        });
        stretches.flatten().map(|(segment, stored)| (*segment, stored)).collect()
    }

    fn runs(&self, history: &History) -> Vec<RangeInclusive<SegmentNumber>> {
        let segments = self.along(history, SegmentNumber(0)..=SegmentNumber(u64::MAX));
        let runs = segments.chunk_by(|a, b| a.0.number.0 + 1 == b.0.number.0);
        runs.map(|run| run[0].0.number..=run[run.len() - 1].0.number).collect()
    }

    /// The file that recovery along `history` asks for.
    pub fn segment_on(&self, history: &History, number: SegmentNumber) -> Segment {
        let (start, end) =
            (self.size.start_of(number), self.size.start_of(SegmentNumber(number.0 + 1)));
        let newest = history.ranges(start, end).first().map(|range| range.timeline);
        Segment { timeline: newest.unwrap_or(history.timeline()), number }
    }

    /// Gives nothing if the backup is not part of the history of `timeline`.
    pub fn reach(&self, listed: &ListedBackup, timeline: Timeline) -> Option<Reach> {
        let (Path { history, runs }, facts) = (self.paths.get(&timeline)?, listed.cluster()?);
        let newest = facts.last_range()?;
        if !history.contains(newest) {
            return None;
        }
        let past_end = SegmentNumber(facts.end_lsn.0.div_ceil(self.size.bytes()));
        let first = match listed.record.origin.kind {
            _ if !facts.wal_included => self.size.segment_of(facts.start_lsn),
            // Its own last segment is finished, unless the history leaves it there.
            SourceKind::Primary => {
                let last = self.segment_on(history, SegmentNumber(past_end.0.saturating_sub(1)));
                if last.timeline == newest.timeline { past_end } else { last.number }
            }
            _ => self.size.segment_of(facts.end_lsn),
        };
        let later = &runs[runs.partition_point(|run| *run.end() < first)..];
        let missing = later
            .first()
            .filter(|run| run.contains(&first))
            .map_or(first, |run| SegmentNumber(run.end().0 + 1));
        let missing = self.segment_on(history, missing);
        let last_switch = history.ranges(Lsn(0), Lsn(u64::MAX)).first()?.start;
        Some(Reach {
            first: self.segment_on(history, first),
            missing,
            is_gap: later.last().is_some_and(|run| *run.end() > missing.number)
                || self.size.segment_of(last_switch) > missing.number,
            is_consistent: facts.wal_included || missing.number >= past_end,
        })
    }

    /// When the last segment of `reach` was finished. No record that recovery finds is later.
    pub fn end_time(&self, reach: Reach, timeline: Timeline) -> Option<Timestamp> {
        let last = SegmentNumber(reach.missing.number.0.checked_sub(1)?);
        let segment = self.segment_on(self.history(timeline)?, last);
        let stored =
            self.segments.get(&segment).filter(|_| reach.missing.number > reach.first.number)?;
        Some(stored.facts.finished)
    }

    /// Whether recovery of the backup can follow the newest history.
    pub fn is_current(&self, listed: &ListedBackup) -> bool {
        let newest = self.histories().next();
        newest
            .and_then(|history| self.reach(listed, history.timeline()))
            .is_some_and(|reach| reach.is_consistent)
    }

    /// The timeline that the cluster was on at `time`, if the segment that it wrote then is one that
    /// recovery along `followed` does not read.
    pub fn abandoned_at(&self, time: Timestamp, followed: &History) -> Option<Timeline> {
        let had_begun = |history: &&History| {
            self.births.get(&history.timeline()).is_none_or(|birth| *birth <= time)
        };
        let live = self.histories().find(had_begun)?;
        let segments = self.along(live, SegmentNumber(0)..=SegmentNumber(u64::MAX));
        let (segment, _) =
            segments.iter().find(|(_, stored)| stored.facts.finished >= time).or(segments.last())?;
        (self.segment_on(followed, segment.number) != *segment).then_some(live.timeline())
    }

    /// The newest segment of `timeline` itself, and when it was finished.
    pub fn last_of(&self, timeline: Timeline) -> Option<(Segment, Timestamp)> {
        let [first, last] =
            [0, u64::MAX].map(|number| Segment { timeline, number: SegmentNumber(number) });
        let (segment, stored) = self.segments.range(first..=last).next_back()?;
        Some((*segment, stored.facts.finished))
    }
}
