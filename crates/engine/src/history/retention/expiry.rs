//! The answer to `expire`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use postgres::Timeline;
use postgres::wal::{Segment, SegmentNumber, SegmentSize};
use store::BackupId;
use store::internal::WalHole;

use crate::history::BackupIndex;

/// What no rule keeps, and nothing that is kept needs.
#[derive(Debug)]
pub struct Expiry {
    pub(super) backups: Vec<BackupIndex>,
    pub(super) debris: Vec<BackupId>,
    /// Each backup that stays, and all the reasons.
    pub(super) kept: BTreeMap<BackupIndex, Vec<String>>,
    pub(super) relied_on: Vec<BackupIndex>,
    pub(super) first_segment: SegmentNumber,
    /// For each timeline that was given up, where the part ends that other branches need.
    pub(super) cuts: BTreeMap<Timeline, SegmentNumber>,
    pub(super) islands: Vec<Island>,
}

/// The WAL that makes a backup consistent, which stays although that around it may go.
#[derive(Debug)]
pub(super) struct Island {
    pub numbers: RangeInclusive<SegmentNumber>,
    /// The backup's, and its ancestors.
    pub timelines: Vec<Timeline>,
}

impl Expiry {
    /// Each child before its parent.
    pub fn backups(&self) -> &[BackupIndex] {
        &self.backups
    }

    /// Directories without a commit record.
    pub fn debris(&self) -> &[BackupId] {
        &self.debris
    }

    pub fn kept(&self) -> &BTreeMap<BackupIndex, Vec<String>> {
        &self.kept
    }

    /// The backups in whose place the others go.
    pub fn relied_on(&self) -> &[BackupIndex] {
        &self.relied_on
    }

    /// From here on, the WAL stays without a hole.
    pub fn first_segment(&self) -> SegmentNumber {
        self.first_segment
    }

    /// Whether the files that are named after `segment` may go.
    pub fn covers(&self, segment: Segment) -> bool {
        let mut around = self.islands.iter().filter(|it| it.numbers.contains(&segment.number));
        match self.is_cut(segment) {
            true => around.all(|island| !island.timelines.contains(&segment.timeline)),
            // A later timeline may have the only copy of a backup's last segment.
            false => segment.number < self.first_segment && around.next().is_none(),
        }
    }

    fn is_cut(&self, segment: Segment) -> bool {
        self.cuts.get(&segment.timeline).is_some_and(|cut| segment.number >= *cut)
    }

    /// What has to be recorded before the `doomed` segments go, so that their absence is no gap.
    pub fn holes(&self, doomed: impl Iterator<Item = Segment>, size: SegmentSize) -> Vec<WalHole> {
        let first = self.islands.iter().map(|island| *island.numbers.start()).min();
        let mut ends = BTreeMap::new();
        for segment in doomed.filter(|it| first.is_some_and(|first| first < it.number)) {
            if segment.number < self.first_segment {
                let end = ends.entry(segment.timeline).or_insert(segment.next().number);
                *end = segment.next().number.max(*end);
            }
        }
        ends.into_iter()
            .map(|(timeline, end)| WalHole::before(timeline, size.start_of(end)))
            .collect()
    }

    /// Whether a server that fetches `first` may go on to `segment`. It is not taken to enter a
    /// timeline that was given up.
    pub fn is_on_the_way(&self, first: Segment, segment: Segment) -> bool {
        segment.number >= first.number
            && (!self.is_cut(segment) || segment.timeline == first.timeline)
    }

    /// Keeps all that is on the way of a server that fetches `first`.
    pub fn spare_from(&mut self, first: Segment) {
        self.first_segment = self.first_segment.min(first.number);
        self.cuts.remove(&first.timeline);
    }
}
