//! A timeline's history file, which tells two timelines of one number apart.

use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;
use postgres::manifest::WalRange;
use postgres::wal::{History, Segment, SegmentNumber, SegmentSize};
use postgres::{FormatError, Lsn, Timeline};

/// A timeline and its ancestors.
#[derive(Clone, Debug)]
pub struct HistoryFile {
    /// As the server wrote it. Empty for timeline 1, and where the file is unknown.
    pub text: String,
    /// When that was.
    pub written: Option<Timestamp>,
    /// Whether that is only near the truth, so that it tells no twins apart.
    pub is_estimated: bool,
    history: History,
    /// Oldest first: each ancestor, and its line.
    lines: Vec<(Timeline, Lsn, String)>,
    /// Of the lines up to each, since every history is compared with every other.
    digests: Vec<u64>,
}

impl HistoryFile {
    pub fn parse(
        timeline: Timeline,
        text: &[u8],
        written: Option<Timestamp>,
    ) -> Result<Self, FormatError> {
        let (history, text) = (History::parse(timeline, text)?, String::from_utf8_lossy(text));
        let line = |line: &str| {
            let mut words = line.split_ascii_whitespace();
            let (ancestor, switch) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            Some((Timeline(ancestor), switch, line.trim().to_owned()))
        };
        let (lines, mut hasher): (Vec<_>, _) =
            (text.lines().filter_map(line).collect(), DefaultHasher::new());
        let digest = |line: &(Timeline, Lsn, String)| {
            line.2.hash(&mut hasher);
            hasher.finish()
        };
        let digests = lines.iter().map(digest).collect();
        Ok(Self { text: text.into_owned(), written, is_estimated: false, history, lines, digests })
    }

    /// A timeline whose ancestors are unknown, or that has none.
    pub fn alone(timeline: Timeline) -> Self {
        let (text, history) = (String::new(), History::alone(timeline));
        Self {
            text,
            written: None,
            is_estimated: false,
            history,
            lines: Vec::new(),
            digests: Vec::new(),
        }
    }

    pub fn timeline(&self) -> Timeline {
        self.history.timeline()
    }

    /// Whether it names an ancestor.
    pub fn is_known(&self) -> bool {
        !self.lines.is_empty()
    }

    /// Where the timeline left its parent.
    pub fn fork(&self) -> Option<(Timeline, Lsn)> {
        self.lines.last().map(|(parent, switch, _)| (*parent, *switch))
    }

    /// Newest first: the timeline and each ancestor, with the position up to which its WAL counts.
    pub fn ends(&self) -> impl Iterator<Item = (Timeline, Lsn)> {
        let ancestors =
            self.lines.iter().rev().scan(Lsn(u64::MAX), |end, (ancestor, switch, _)| {
                *end = (*end).min(*switch);
                Some((*ancestor, *end))
            });
        [(self.timeline(), Lsn(u64::MAX))].into_iter().chain(ancestors)
    }

    /// Whether this history has the number of `other` in it, and tells another past for it.
    pub fn contradicts(&self, other: &Self) -> bool {
        let timeline = other.timeline();
        let before = self.lines.partition_point(|line| line.0 < timeline);
        let next = self.lines.get(before).map_or(self.timeline(), |line| line.0);
        let digests = self.digests[..before].last().zip(other.digests.last());
        next == timeline && digests.is_some_and(|(ours, theirs)| ours != theirs)
    }

    /// Whether one server wrote both files at one moment, if their times are known. A standby's
    /// copy has a time of its own.
    pub fn is_born_with(&self, other: &Self) -> Option<bool> {
        let is_same = self.written?.as_millisecond() == other.written?.as_millisecond();
        (is_same || !(self.is_estimated || other.is_estimated)).then_some(is_same)
    }

    /// Whether one archive cannot hold both.
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.contradicts(other) || other.contradicts(self)
    }

    /// The history of one of its ancestors.
    pub fn of_ancestor(&self, ancestor: Timeline) -> String {
        let before = self.lines.iter().take_while(|line| line.0 < ancestor);
        before.map(|line| format!("{}\n", line.2)).collect::<Vec<_>>().join("\n")
    }

    /// The file that recovery asks for. The segment of a switch is whole only on the later timeline.
    pub fn segment(&self, number: SegmentNumber, size: SegmentSize) -> Segment {
        let end = size.start_of(SegmentNumber(number.0.saturating_add(1)));
        let on_the_way = self.ends().take_while(|(_, until)| *until >= end).last();
        Segment { timeline: on_the_way.map_or(self.timeline(), |(timeline, _)| timeline), number }
    }

    /// Whether WAL of `timeline` up to `end` is part of it.
    pub(super) fn leads_through(&self, timeline: Timeline, end: Lsn) -> bool {
        self.history.contains(&WalRange { timeline, start: end, end })
    }

    /// Oldest first.
    pub(super) fn spans(&self) -> impl Iterator<Item = WalRange> {
        self.history.ranges(Lsn(0), Lsn(u64::MAX)).into_iter().rev()
    }

    /// Up to where two different branches have the same WAL.
    pub(super) fn parting_from(&self, other: &Self) -> Lsn {
        let mut shared = Lsn(0);
        for (ours, theirs) in self.spans().zip(other.spans()) {
            let end = ours.end.min(theirs.end);
            if ours.timeline != theirs.timeline || end == Lsn(u64::MAX) {
                break;
            }
            shared = end;
            if ours.end != theirs.end {
                break;
            }
        }
        shared
    }
}
