//! Timeline history files: which timeline each stretch of WAL was written on.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::decode::{hex_groups, lines, words};
use crate::error::{Result, require};
use crate::types::WalRange;
use crate::{Lsn, Timeline};

const SUFFIX: &str = ".history";

/// A timeline and its ancestors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    /// Newest first. Together they cover every LSN once; some may be empty.
    spans: Vec<WalRange>,
}

impl History {
    /// The history of timeline 1, which has no file.
    pub fn initial() -> Self {
        Self::from_switches(Timeline(1), &[])
    }

    /// A timeline whose ancestors are unknown, as if it had always been.
    pub fn alone(timeline: Timeline) -> Self {
        Self::from_switches(timeline, &[])
    }

    /// The timeline that it is the history of.
    pub fn timeline(&self) -> Timeline {
        self.spans[0].timeline
    }

    /// Reads the history file of `timeline`.
    pub fn parse(timeline: Timeline, text: &[u8]) -> Result<Self> {
        let mut switches: Vec<(Timeline, Lsn)> = Vec::new();
        for line in lines(text) {
            let mut fields = words(line);
            let Some(first) = fields.next().filter(|word| !word.starts_with(b"#")) else {
                continue;
            };
            let ancestor = Timeline::from_text(first)?;
            if let Some(&(previous, _)) = switches.last() {
                require!(previous < ancestor, "timeline {ancestor} is listed after {previous}");
            }
            require!(
                ancestor < timeline,
                "timeline {ancestor} cannot be an ancestor of {timeline}"
            );
            switches.push((ancestor, Lsn::from_text(fields.next().unwrap_or_default())?));
        }
        Ok(Self::from_switches(timeline, &switches))
    }

    /// Takes each ancestor, oldest first, with the LSN at which it was left.
    ///
    /// Those LSNs can go backwards, when recovery stopped before it reached its
    /// target timeline. As in the server, the newer timeline then wins.
    fn from_switches(mut timeline: Timeline, switches: &[(Timeline, Lsn)]) -> Self {
        let mut spans = Vec::new();
        let mut end = Lsn(u64::MAX);
        for &(ancestor, switch) in switches.iter().rev() {
            let start = switch.min(end);
            spans.push(WalRange { timeline, start, end });
            (timeline, end) = (ancestor, start);
        }
        spans.push(WalRange { timeline, start: Lsn(0), end });
        Self { spans }
    }

    /// The name of a timeline's history file in `pg_wal`.
    pub fn file_name(timeline: Timeline) -> String {
        format!("{:08X}{SUFFIX}", timeline.0)
    }

    /// Splits `start..end` at the switch points, newest timeline first.
    ///
    /// No range is empty, except the single one for `start == end`. There are
    /// none if `start` is after `end`.
    pub fn ranges(&self, start: Lsn, end: Lsn) -> Vec<WalRange> {
        let clip = |span: &WalRange| WalRange {
            timeline: span.timeline,
            start: span.start.max(start),
            end: span.end.min(end),
        };
        let clipped = self.spans.iter().map(clip);
        if start == end {
            clipped.filter(|range| range.start == range.end).take(1).collect()
        } else {
            clipped.filter(|range| range.start < range.end).collect()
        }
    }

    /// Whether all of `range` is part of this history.
    pub fn contains(&self, range: &WalRange) -> bool {
        range.start <= range.end
            && self.spans.iter().any(|span| {
                span.timeline == range.timeline
                    && span.start <= range.start
                    && range.end <= span.end
            })
    }
}

/// Whether `name` is that of a timeline history file.
pub fn is_history_file(name: &OsStr) -> bool {
    name.as_bytes().strip_suffix(SUFFIX.as_bytes()).and_then(hex_groups::<1>).is_some()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{assert_refused, damaged, range};

    const TEXT: &[u8] = b"1\t0/100\tno recovery target specified\n\n  # note\n3\t0/200\tat \xff\n";

    #[test]
    fn ranges_split_at_the_switch_points() {
        let history = History::parse(Timeline(4), TEXT).unwrap();
        let ranges = |start, end| history.ranges(Lsn(start), Lsn(end));
        assert_eq!(
            ranges(8, 0x208),
            [range(4, 0x200, 0x208), range(3, 0x100, 0x200), range(1, 8, 0x100)]
        );
        assert_eq!(ranges(0x100, 0x200), [range(3, 0x100, 0x200)]);
        assert_eq!(ranges(0x100, 0x100), [range(3, 0x100, 0x100)]);
        assert_eq!(ranges(9, 8), []);
        assert_eq!(History::initial().ranges(Lsn(8), Lsn(9)), [range(1, 8, 9)]);
    }

    #[test]
    fn wal_from_an_abandoned_branch_is_not_contained() {
        let history = History::parse(Timeline(4), TEXT).unwrap();
        assert!(history.contains(&range(1, 8, 0x100)));
        for other in
            [range(1, 8, 0x101), range(2, 0x100, 0x108), range(4, 0x1FF, 0x208), range(1, 9, 8)]
        {
            assert!(!history.contains(&other), "{other:?}");
        }
    }

    #[test]
    fn a_switch_that_goes_backwards_shortens_the_ancestors() {
        let history = History::parse(Timeline(3), b"1\t0/200\n2\t0/100\n").unwrap();
        assert_eq!(
            history.ranges(Lsn(8), Lsn(0x300)),
            [range(3, 0x100, 0x300), range(1, 8, 0x100)]
        );
    }

    #[test]
    fn each_mistake_is_named() {
        assert_refused(History::parse(Timeline(3), TEXT), "3 cannot be an ancestor of 3");
        assert_refused(History::parse(Timeline(3), b"2 0/1\n1 0/2\n"), "1 is listed after 2");
        assert_refused(History::parse(Timeline(3), b"2\n"), "not an LSN");
    }

    #[test]
    fn the_file_name_is_hex() {
        assert_eq!(History::file_name(Timeline(26)), "0000001A.history");
        assert!(is_history_file("0000001A.history".as_ref()));
        assert!(!is_history_file("1A.history".as_ref()));
    }

    proptest! {
        #[test]
        fn any_accepted_history_covers_a_range_once(text in damaged(TEXT), start in 0..0x280_u64) {
            if let Ok(history) = History::parse(Timeline(20), &text) {
                let mut end = Lsn(0x280);
                for range in history.ranges(Lsn(start), end) {
                    prop_assert!(range.start < end && range.end == end && history.contains(&range));
                    end = range.start;
                }
                prop_assert_eq!(end, Lsn(start));
            }
        }
    }
}
