//! Finding changed blocks in the server's WAL summaries.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use blockio::{Crc, if_exists};
use jiff::Timestamp;
use postgres::label::Start;
use postgres::relation::RelationFile;
use postgres::summary::{self, Changes, Name};
use postgres::{BlockNumber, Lsn};
use store::SummaryProof;

use super::parent::Length;
use super::{BLOCK, ParentBackup};
use crate::source::SourceReader;
use crate::source::cluster::{read_control, read_history};
use crate::source::reader::Listed;
use crate::source::server::Server;
use crate::{Message, Result};

/// As long as the server itself waits for a summarizer that makes no progress.
const PATIENCE: Duration = Duration::from_secs(60);
/// Without a proof the next backup uses hashes, so it is not worth a long wait.
const PATIENCE_FOR_PROOF: Duration = Duration::from_secs(10);
const FILE_BYTES_MAX: usize = 1 << 30;

pub struct Summaries<'p> {
    parent: &'p ParentBackup,
    changes: Changes,
    segment_blocks: u32,
}

/// A value, or the reason why summaries cannot be used.
type Usable<T> = Result<Result<T, String>>;

impl<'p> Summaries<'p> {
    /// Merges all summaries from the parent's start to `start`.
    pub fn load(
        reader: &SourceReader<'_>,
        parent: &'p ParentBackup,
        server: &Server<'_>,
        start: Lsn,
    ) -> Usable<Self> {
        let (control, _) = read_control(reader.root, reader.task)?;
        let from = parent.start().expect("it is of this cluster");
        if !server.summarizes_wal {
            return Ok(Err(
                "the server does not summarize WAL (summarize_wal, from PostgreSQL 17)".into(),
            ));
        }
        if parent.has_data_checksums().is_some_and(|had| had != control.data_checksums) {
            return Ok(Err("data checksums were turned on or off since the parent".into()));
        }
        let history = match read_history(reader.root, control.timeline, reader.task) {
            Ok(history) => history,
            Err(error) => {
                return Ok(Err(format!(
                    "the timeline's history is unknown: {}",
                    error.message().text
                )));
            }
        };
        if !parent.wal_ranges().iter().all(|range| history.contains(range)) {
            return Ok(Err("the parent is not on this server's timeline".into()));
        }
        if parent.wal_ranges().iter().any(|range| range.end > start) {
            return Ok(Err(format!("the parent ends after {start}, where this backup starts")));
        }
        if !await_summaries(reader, server, start, PATIENCE, true)? {
            return Ok(Err(format!("the WAL summarizer does not reach {start}")));
        }
        let selected = match summary::select(&list(reader)?, &history.ranges(from.lsn, start)) {
            Ok(selected) => selected,
            Err(gap) => {
                return Ok(Err(format!(
                    "the WAL from {} to {} has no summary",
                    gap.start, gap.end
                )));
            }
        };
        // A cluster that was restored and went on with its old timeline has the LSNs, but not the past.
        let shares_history = match parent.summary_proof() {
            Some(proof) => prove(reader, &proof.name)?.as_ref() == Some(proof),
            None if parent.could_have_proof() => false,
            None => {
                selected.iter().any(|name| (name.timeline, name.start) == (from.timeline, from.lsn))
            }
        };
        if !shares_history {
            return Ok(Err(
                "the server's summaries do not prove that its history is the parent's".into()
            ));
        }
        let mut changes = Changes::default();
        for name in selected {
            let added = read(reader, &name.to_string())?.map(|bytes| changes.add(&bytes));
            match added {
                Some(Ok(_)) => {}
                Some(Err(error)) => {
                    return Ok(Err(format!(
                        "the summary {name} is damaged: {}",
                        Message::of(error).text
                    )));
                }
                None => return Ok(Err(format!("the summary {name} has just expired"))),
            }
        }
        Ok(Ok(Self { parent, changes, segment_blocks: control.segment_blocks }))
    }

    /// The blocks to store of a main fork's segment, or nothing if it has to be stored whole.
    pub fn changed_blocks(&self, listed: &Listed) -> Result<Option<Vec<BlockNumber>>> {
        let Some(file) = RelationFile::parse(&listed.entry.path) else { return Ok(None) };
        let (relation, blocks) = (file.relation, listed.entry.size() / BLOCK);
        let first = u64::from(file.segment) * u64::from(self.segment_blocks);
        let inherited = match self.parent.length_of(&listed.entry.path)? {
            _ if self.changes.database_was_replaced(relation.tablespace, relation.database) => {
                return Ok(None);
            }
            Length::Absent => return Ok(None),
            Length::Bytes(bytes) => bytes / BLOCK,
            Length::Unknown => blocks,
        };
        // A table can grow by pages that no WAL names. So all is stored beyond the parent's end,
        // and beyond the shortest length that the table has had since.
        let limit = self.changes.limit_block(relation).map_or(u64::MAX, |limit| limit.0.into());
        let kept = blocks.min(inherited).min(limit.saturating_sub(first));
        let named = self.changes.blocks(relation, first..first + kept).into_iter();
        let in_segment = named.map(|block| u64::from(block.0) - first).chain(kept..blocks);
        Ok(Some(in_segment.map(|block| BlockNumber(block as u32)).collect()))
    }
}

/// The summary that ends at `start`, by which a later backup can tell that it has the same history.
pub fn summary_proof(
    reader: &SourceReader<'_>,
    server: &Server<'_>,
    start: Start,
) -> Result<Option<SummaryProof>> {
    if !server.summarizes_wal
        || !await_summaries(reader, server, start.lsn, PATIENCE_FOR_PROOF, false)?
    {
        return Ok(None);
    }
    let ending = list(reader)?
        .into_iter()
        .find(|name| (name.timeline, name.end) == (start.timeline, start.lsn));
    ending.map_or(Ok(None), |name| prove(reader, &name.to_string()))
}

/// Says whether the summaries on disk reached `lsn`. With `is_renewed`, progress renews the patience.
fn await_summaries(
    reader: &SourceReader<'_>,
    server: &Server<'_>,
    lsn: Lsn,
    patience: Duration,
    is_renewed: bool,
) -> Result<bool> {
    let (mut pending, mut since, mut pause) = (Lsn(0), Instant::now(), Duration::from_millis(2));
    while let Some(summarizer) = server.summarizer()? {
        if summarizer.summarized >= lsn {
            return Ok(true);
        }
        if is_renewed && summarizer.pending > pending {
            (pending, since) = (summarizer.pending, Instant::now());
        }
        if since.elapsed() > patience {
            break;
        }
        reader.task.stop.sleep(pause)?;
        pause = (pause * 3 / 2).min(Duration::from_millis(200));
    }
    Ok(false)
}

fn directory(reader: &SourceReader<'_>) -> PathBuf {
    reader.root.join("pg_wal/summaries")
}

fn list(reader: &SourceReader<'_>) -> Result<Vec<Name>> {
    let names = if_exists(reader.task.disk.list(&directory(reader)))?.unwrap_or_default();
    Ok(names.iter().filter_map(|name| Name::parse(name)).collect())
}

/// Gives nothing if it is gone, or `name` is not a summary's.
fn read(reader: &SourceReader<'_>, name: &str) -> Result<Option<Vec<u8>>> {
    if Name::parse(name.as_ref()).is_none() {
        return Ok(None);
    }
    Ok(if_exists(reader.task.disk.read(&directory(reader).join(name), FILE_BYTES_MAX))?)
}

fn prove(reader: &SourceReader<'_>, name: &str) -> Result<Option<SummaryProof>> {
    let crc = read(reader, name)?.and_then(|bytes| summary::crc(&bytes).ok());
    let Some(crc) = crc.map(Crc) else { return Ok(None) };
    let metadata = if_exists(reader.task.disk.metadata(&directory(reader).join(name)))?;
    let written = metadata
        .and_then(|metadata| Timestamp::new(metadata.mtime(), metadata.mtime_nsec() as i32).ok());
    Ok(written.map(|written| SummaryProof { name: name.to_owned(), crc, written }))
}
