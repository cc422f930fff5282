//! WAL summaries (PostgreSQL 17 and later): which blocks a stretch of WAL changed.

mod changes;
mod file;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use crate::decode::hex_groups;
use crate::manifest::WalRange;
use crate::{Lsn, Timeline};

pub use changes::Changes;
pub use file::crc;

const SUFFIX: &str = ".summary";

/// The name of a file in `pg_wal/summaries`, which says what WAL it covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    /// The timeline of that WAL.
    pub timeline: Timeline,
    /// Its first byte.
    pub start: Lsn,
    /// The byte after its last.
    pub end: Lsn,
}

impl Name {
    /// Recognises a finished summary's name.
    pub fn parse(name: &OsStr) -> Option<Self> {
        let digits = name.as_bytes().strip_suffix(SUFFIX.as_bytes())?;
        let [timeline, start_high, start_low, end_high, end_low] = hex_groups(digits)?;
        Some(Self {
            timeline: Timeline(timeline),
            start: Lsn::from_halves(start_high, start_low),
            end: Lsn::from_halves(end_high, end_low),
        })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { timeline, start, end } = self;
        write!(formatter, "{:08X}{:016X}{:016X}{SUFFIX}", timeline.0, start.0, end.0)
    }
}

/// Picks, in order of name, every summary that overlaps a needed range on its timeline.
///
/// If they leave part of a range uncovered, the error is the first such gap.
pub fn select(available: &[Name], needed: &[WalRange]) -> Result<Vec<Name>, WalRange> {
    let mut available = available.to_vec();
    available.sort_unstable();
    let mut selected = Vec::new();
    for range in needed {
        let overlaps = |name: &&Name| {
            name.timeline == range.timeline && name.start.max(range.start) < name.end.min(range.end)
        };
        let mut covered = range.start;
        for name in available.iter().filter(overlaps) {
            if name.start > covered {
                return Err(WalRange { start: covered, end: name.start, ..*range });
            }
            covered = covered.max(name.end);
            selected.push(*name);
        }
        if covered < range.end {
            return Err(WalRange { start: covered, ..*range });
        }
    }
    selected.sort_unstable();
    selected.dedup();
    Ok(selected)
}
