//! The names of the files that a server archives.

use std::fmt;
use std::str::FromStr;

use super::{Segment, SegmentSize};
use crate::Timeline;
use crate::decode::hex_groups;
use crate::error::{FormatError, Result, invalid, quoted};

const SEGMENT_CHARS: usize = 24;

/// A segment, a `.partial` segment, a `.backup` history file or a timeline's `.history`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileName(String);

impl FileName {
    /// The name of a whole segment.
    pub fn of_segment(segment: Segment, size: SegmentSize) -> Self {
        Self(segment.file_name(size))
    }

    /// The name of a timeline's history file.
    pub fn of_history(timeline: Timeline) -> Self {
        Self(super::History::file_name(timeline))
    }

    /// As text, which is ASCII.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The timeline, if this is its history file.
    pub fn history_of(&self) -> Option<Timeline> {
        let [timeline] = hex_groups(self.0.strip_suffix(".history")?.as_bytes())?;
        Some(Timeline(timeline))
    }

    /// The segment that it is, is a part of, or is named after.
    pub fn segment(&self, size: SegmentSize) -> Option<Segment> {
        Segment::parse(self.0.get(..SEGMENT_CHARS)?.as_ref(), size)
    }

    /// Whether it is a whole segment, which is all that recovery asks for beside history files.
    pub fn is_segment(&self) -> bool {
        self.0.len() == SEGMENT_CHARS
    }

    /// Whether it holds WAL pages.
    pub fn has_pages(&self) -> bool {
        self.is_segment() || self.0.ends_with(".partial")
    }

    /// The timeline and the 4 GiB of WAL that it belongs to, unless it is a timeline's history.
    pub fn group(&self) -> Option<&str> {
        self.history_of().is_none().then(|| &self.0[..16])
    }
}

/// The timeline that any kind of file starts its name with.
pub fn timeline_of(name: &FileName) -> Timeline {
    let [timeline] = hex_groups(&name.0.as_bytes()[..8]).expect("every name starts with one");
    Timeline(timeline)
}

impl FromStr for FileName {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self> {
        let is_hex = |text: &str| hex_groups::<1>(text.as_bytes()).is_some();
        let (stem, suffix) = text.split_at(text.find('.').unwrap_or(text.len()));
        let is_valid = match suffix {
            ".history" => is_hex(stem),
            _ if hex_groups::<3>(stem.as_bytes()).is_none() => false,
            "" | ".partial" => true,
            _ => suffix[1..].strip_suffix(".backup").is_some_and(is_hex),
        };
        let valid = (is_valid && !text.starts_with("00000000")).then(|| Self(text.into()));
        valid.ok_or_else(|| invalid!("{} is not the name of a WAL file", quoted(text)))
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_four_kinds_and_nothing_else() {
        let segment = "0000000200000001000000FE";
        for suffix in ["", ".partial", ".00000028.backup"] {
            let name: FileName = format!("{segment}{suffix}").parse().unwrap();
            assert_eq!(name.group(), Some("0000000200000001"));
            assert_eq!(name.segment(SegmentSize::new(16 << 20).unwrap()).unwrap().number.0, 0x1FE);
        }
        assert_eq!(
            "0000000A.history".parse::<FileName>().unwrap().history_of(),
            Some(Timeline(10))
        );
        for text in ["", "%f", "../00000002.history", "00000000.history", &segment.to_lowercase()] {
            assert!(text.parse::<FileName>().is_err(), "{text}");
        }
        for suffix in [".", ".gz", ".history", ".backup", "/x", "é"] {
            assert!(format!("{segment}{suffix}").parse::<FileName>().is_err(), "{suffix}");
        }
    }
}
