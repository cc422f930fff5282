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
        let file = Segment {
            timeline,
            number: size.segment_of(lsn),
        }
        .file_name(size);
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
        Self {
            bytes: label.into_bytes(),
            start,
            parent: Some(parent),
        }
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
        self.value("LABEL: ").unwrap_or_default()
    }

    /// When the backup started, in the server's `log_timezone`.
    pub fn start_time(&self) -> Option<String> {
        self.value("START TIME: ")
    }

    /// Whether the backup was taken from a standby.
    pub fn from_standby(&self) -> bool {
        self.value("BACKUP FROM: ")
            .is_some_and(|source| source == "standby")
    }

    /// Whether the label came from [`Label::of_stopped_cluster`].
    pub fn is_of_stopped_cluster(&self) -> bool {
        self.value(METHOD)
            .is_some_and(|method| method == METHOD_STOPPED)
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
        let Self {
            mut bytes, start, ..
        } = self.into_full();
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
        Self {
            bytes,
            start,
            parent: Some(parent),
        }
    }

    /// Removes the two lines that name the parent, wherever they stand.
    pub fn into_full(self) -> Self {
        let names_parent = |line: &[u8]| {
            line.starts_with(PARENT_LSN.as_bytes()) || line.starts_with(PARENT_TIMELINE.as_bytes())
        };
        let lines = self.bytes.split_inclusive(|&byte| byte == b'\n');
        let bytes = lines
            .filter(|line| !names_parent(line))
            .flatten()
            .copied()
            .collect();
        Self {
            bytes,
            start: self.start,
            parent: None,
        }
    }

    fn value(&self, prefix: &str) -> Option<String> {
        let value = values(&self.bytes, prefix).next()?;
        Some(String::from_utf8_lossy(value).into_owned())
    }
}

/// Checks that `text` can be a backup's label: the server writes it unescaped.
pub fn check_text(text: &str) -> Result<()> {
    require!(
        !text.contains(NOT_IN_TEXT),
        "label {} holds a line break or NUL",
        quoted(text)
    );
    require!(
        text.len() <= TEXT_BYTES_MAX,
        "the label has {} bytes, above the limit of {TEXT_BYTES_MAX}",
        text.len()
    );
    Ok(())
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
        require!(
            found.next().is_none(),
            "the backup label has more than one {prefix:?} line"
        );
        Ok(value.map(|value| words(value).next().unwrap_or_default()))
    };
    match (first_word(lsn_prefix)?, first_word(timeline_prefix)?) {
        (None, None) => Ok(None),
        (Some(lsn), Some(timeline)) => Ok(Some(Start {
            lsn: Lsn::from_text(lsn)?,
            timeline: Timeline::from_text(timeline)?,
        })),
        (None, Some(_)) => Err(invalid!("the backup label has no {lsn_prefix:?} line")),
        (Some(_), None) => Err(invalid!("the backup label has no {timeline_prefix:?} line")),
    }
}
