//! `backup_label`: where recovery starts, and which backup an incremental builds on.

use std::fmt;

use crate::decode::{lines, words};
use crate::error::{Result, invalid, quoted, require};
use crate::wal::{Segment, SegmentSize};
use crate::{Lsn, Major, Timeline};

/// Where the label lies in a backup.
pub const PATH: &str = "backup_label";

/// pg_combinebackup's limit on the file.
const FILE_BYTES_MAX: usize = 11024;
/// All that the server reads back of the `LABEL` line.
const TEXT_BYTES_MAX: usize = 1023;
const NOT_IN_TEXT: [char; 3] = ['\r', '\n', '\0'];

const START_LSN: &str = "START WAL LOCATION: ";
const START_TIMELINE: &str = "START TIMELINE: ";
const PARENT_LSN: &str = "INCREMENTAL FROM LSN: ";
const PARENT_TIMELINE: &str = "INCREMENTAL FROM TLI: ";
const TEXT: &str = "LABEL: ";
const METHOD: &str = "BACKUP METHOD: ";
/// Our own method. Given `streamed`, a server would wait for an end-of-backup record.
const METHOD_STOPPED: &str = "stopped";

/// The point at which a backup starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Start {
    /// The redo point of its checkpoint.
    pub lsn: Lsn,
    /// The timeline of that point.
    pub timeline: Timeline,
}

impl fmt::Display for Start {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} on timeline {}", self.lsn, self.timeline)
    }
}

/// A backup label, kept byte for byte so that unknown lines survive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    bytes: Vec<u8>,
    start: Start,
    parent: Option<Start>,
}

impl Label {
    /// Reads a label whose lines may come in any order, as pg_combinebackup does.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        require!(
            bytes.len() <= FILE_BYTES_MAX,
            "the backup label has {} bytes, above the limit of {FILE_BYTES_MAX}",
            bytes.len()
        );
        let start = read_start(bytes, START_LSN, START_TIMELINE)?;
        Ok(Self {
            bytes: bytes.to_vec(),
            start: start.ok_or_else(|| invalid!("the backup label has no {START_LSN:?} line"))?,
            parent: read_start(bytes, PARENT_LSN, PARENT_TIMELINE)?,
        })
    }

    /// Makes the label for an incremental backup of a cleanly stopped cluster.
    ///
    /// `start` is the shutdown checkpoint. No server starts on this label. Text
    /// that [`check_text`] would refuse is cut and flattened to fit.
    pub fn of_stopped_cluster(start: Start, parent: Start, size: SegmentSize, text: &str) -> Self {
        let Start { lsn, timeline } = start;
        let file = Segment { timeline, number: size.segment_of(lsn) }.file_name(size);
        let text = text[..text.floor_char_boundary(TEXT_BYTES_MAX)].replace(NOT_IN_TEXT, " ");
        let label = format!(
            "{}{START_LSN}{lsn} (file {file})\n\
             CHECKPOINT LOCATION: {lsn}\n\
             {METHOD}{METHOD_STOPPED}\n\
             BACKUP FROM: primary\n\
             LABEL: {text}\n\
             {START_TIMELINE}{timeline}\n",
            parent_lines(parent)
        );
        Self { bytes: label.into_bytes(), start, parent: Some(parent) }
    }

    /// Where this backup starts.
    pub fn start(&self) -> Start {
        self.start
    }

    /// Where the parent starts, if this backup is an incremental.
    pub fn incremental_from(&self) -> Option<Start> {
        self.parent
    }

    /// The text that the user gave the backup; empty if there is none.
    pub fn text(&self) -> String {
        self.value(TEXT).unwrap_or_default()
    }

    /// When the backup started, in the server's `log_timezone`.
    pub fn start_time(&self) -> Option<String> {
        self.value("START TIME: ")
    }

    /// Whether the backup was taken from a standby.
    pub fn from_standby(&self) -> bool {
        self.value("BACKUP FROM: ").is_some_and(|source| source == "standby")
    }

    /// Whether the label came from [`Label::of_stopped_cluster`].
    pub fn is_of_stopped_cluster(&self) -> bool {
        self.value(METHOD).is_some_and(|method| method == METHOD_STOPPED)
    }

    /// The contents of the file.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Names the parent, in a place that keeps a server from starting on the backup.
    ///
    /// From 17 the server looks for these lines right after `START TIMELINE`.
    /// Older ones would ignore them there, but refuse a label that opens with them.
    pub fn into_incremental(self, parent: Start, major: Major) -> Self {
        let Self { mut bytes, start, .. } = self.into_full();
        let mut offset = 0;
        if major.has_summaries() {
            for line in lines(&bytes) {
                offset += line.len() + 1;
                if line.starts_with(START_TIMELINE.as_bytes()) {
                    break;
                }
            }
            if offset > bytes.len() {
                bytes.push(b'\n');
            }
        }
        bytes.splice(offset..offset, parent_lines(parent).into_bytes());
        Self { bytes, start, parent: Some(parent) }
    }

    /// Removes the two lines that name the parent, wherever they stand.
    pub fn into_full(self) -> Self {
        let names_parent = |line: &[u8]| {
            line.starts_with(PARENT_LSN.as_bytes()) || line.starts_with(PARENT_TIMELINE.as_bytes())
        };
        let lines = self.bytes.split_inclusive(|&byte| byte == b'\n');
        let bytes = lines.filter(|line| !names_parent(line)).flatten().copied().collect();
        Self { bytes, start: self.start, parent: None }
    }

    fn value(&self, prefix: &str) -> Option<String> {
        let value = values(&self.bytes, prefix).next()?;
        Some(String::from_utf8_lossy(value).into_owned())
    }
}

/// Checks that `text` can be a backup's label: the server writes it unescaped.
pub fn check_text(text: &str) -> Result<()> {
    require!(!text.contains(NOT_IN_TEXT), "label {} holds a line break or NUL", quoted(text));
    require!(
        text.len() <= TEXT_BYTES_MAX,
        "the label has {} bytes, above the limit of {TEXT_BYTES_MAX}",
        text.len()
    );
    Ok(())
}

/// `label` with other text, which [`check_text`] accepts.
#[doc(hidden)]
pub fn relabel(label: Label, text: &str) -> Label {
    let own = format!("{TEXT}{text}\n");
    let lines = label.bytes.split_inclusive(|&byte| byte == b'\n');
    let lines =
        lines.map(|line| if line.starts_with(TEXT.as_bytes()) { own.as_bytes() } else { line });
    Label { bytes: lines.flatten().copied().collect(), ..label }
}

fn parent_lines(Start { lsn, timeline }: Start) -> String {
    format!("{PARENT_LSN}{lsn}\n{PARENT_TIMELINE}{timeline}\n")
}

fn values<'a>(label: &'a [u8], prefix: &str) -> impl Iterator<Item = &'a [u8]> {
    lines(label).filter_map(|line| line.strip_prefix(prefix.as_bytes()))
}

/// Reads a pair of lines, of which both or neither must be there.
fn read_start(label: &[u8], lsn_prefix: &str, timeline_prefix: &str) -> Result<Option<Start>> {
    let first_word = |prefix| {
        let mut found = values(label, prefix);
        let value = found.next();
        require!(found.next().is_none(), "the backup label has more than one {prefix:?} line");
        Ok(value.map(|value| words(value).next().unwrap_or_default()))
    };
    match (first_word(lsn_prefix)?, first_word(timeline_prefix)?) {
        (None, None) => Ok(None),
        (Some(lsn), Some(timeline)) => {
            Ok(Some(Start { lsn: Lsn::from_text(lsn)?, timeline: Timeline::from_text(timeline)? }))
        }
        (None, Some(_)) => Err(invalid!("the backup label has no {lsn_prefix:?} line")),
        (Some(_), None) => Err(invalid!("the backup label has no {timeline_prefix:?} line")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{assert_refused, damaged};

    const FULL: &str = "START WAL LOCATION: 0/C00028 (file 00000002000000000000000C)\n\
    CHECKPOINT LOCATION: 0/C00080\n\
    BACKUP METHOD: streamed\n\
    BACKUP FROM: standby\n\
    START TIME: 2026-12-25 02:37:12 UTC\n\
    LABEL: any text\n\
    START TIMELINE: 2\n";
    const PARENT_LINES: &str = "INCREMENTAL FROM LSN: 0/A00028\nINCREMENTAL FROM TLI: 1\n";
    const START: Start = Start { lsn: Lsn(0xC0_0028), timeline: Timeline(2) };
    const PARENT: Start = Start { lsn: Lsn(0xA0_0028), timeline: Timeline(1) };

    #[test]
    fn a_servers_label_is_read() {
        let label = Label::parse(FULL.as_bytes()).unwrap();
        assert_eq!((label.start(), label.incremental_from()), (START, None));
        assert_eq!(label.text(), "any text");
        assert_eq!(label.start_time().unwrap(), "2026-12-25 02:37:12 UTC");
        assert!(label.from_standby() && !label.is_of_stopped_cluster());
    }

    #[test]
    fn the_parent_goes_where_each_version_trips_over_it() {
        let full = Label::parse(format!("{FULL}OTHER: x\n").as_bytes()).unwrap();
        for (major, text) in [
            (16, format!("{PARENT_LINES}{FULL}OTHER: x\n")),
            (17, format!("{FULL}{PARENT_LINES}OTHER: x\n")),
        ] {
            let label = full.clone().into_incremental(PARENT, Major(major));
            assert_eq!(label, Label::parse(text.as_bytes()).unwrap());
            assert_eq!(label.into_full(), full);
        }
        let unterminated = Label::parse(FULL.trim_end().as_bytes()).unwrap();
        let label = unterminated.into_incremental(PARENT, Major(18));
        assert_eq!(label.as_bytes(), format!("{FULL}{PARENT_LINES}").as_bytes());
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, words) in [
            (String::new(), "no \"START WAL LOCATION"),
            (FULL.replace("START TIMELINE: 2\n", ""), "no \"START TIMELINE"),
            (FULL.replace("TIMELINE: 2", "TIMELINE: 0"), "not a timeline"),
            (FULL.replace("0/C00028 ", "0/C00028"), "not an LSN"),
            (format!("{FULL}INCREMENTAL FROM TLI: 1\n"), "no \"INCREMENTAL FROM LSN"),
            (format!("{FULL}START TIMELINE: 3\n"), "more than one"),
            (FULL.to_owned() + &"\n".repeat(FILE_BYTES_MAX), "above the limit"),
        ] {
            assert_refused(Label::parse(text.as_bytes()), words);
        }
    }

    #[test]
    fn text_must_be_one_short_line() {
        assert_eq!(check_text(&"x".repeat(1023)), Ok(()));
        assert_refused(check_text(&"x".repeat(1024)), "1024 bytes");
        for text in ["a\nb", "a\rb", "a\0b"] {
            assert_refused(check_text(text), "line break or NUL");
        }
    }

    proptest! {
        #[test]
        fn a_stopped_clusters_label_survives_any_text(text in "(é|\n|START TIMELINE: 9){0,200}") {
            let label = Label::of_stopped_cluster(START, PARENT, SegmentSize::new(1 << 20)?, &text);
            prop_assert!(label.is_of_stopped_cluster() && check_text(&label.text()).is_ok());
            prop_assert_eq!(Label::parse(label.as_bytes()), Ok(label));
        }

        #[test]
        fn whatever_is_accepted_can_change_parent(
            text in damaged(format!("{FULL}{PARENT_LINES}")),
            major in 15..=18_u32,
        ) {
            if let Ok(label) = Label::parse(&text) {
                for label in [label.clone().into_full(), label.into_incremental(START, Major(major))] {
                    prop_assert_eq!(Label::parse(label.as_bytes()), Ok(label));
                }
            }
        }
    }
}
