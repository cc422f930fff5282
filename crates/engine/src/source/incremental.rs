//! Choosing which blocks of each file to store.

mod content;
mod hashes;
mod parent;
mod summaries;

use std::iter;
use std::sync::Arc;

use postgres::incremental::{Header, stored_path};
use postgres::relation::{Fork, RelationFile};
use postgres::{BLOCK_BYTES, BlockNumber, Lsn};
use store::{Chain, ChangeMethod, Entry, FileInfo, Kind};

use self::content::{ChangedBlocks, runs_of};
pub use self::parent::ParentBackup;
use self::summaries::Summaries;
pub use self::summaries::summary_proof;
use super::reader::Listed;
use super::server::Server;
use super::{Choice, SourceReader, devices};
use crate::damage::warn_of_defects;
use crate::options::ChangeDetection;
use crate::pipeline::{Job, Pipeline};
use crate::{Error, Result};

const BLOCK: u64 = BLOCK_BYTES as u64;

pub struct Selection<'p> {
    basis: Basis<'p>,
    /// Whether later backups are likely to need hashes. Without them they read this one's blocks.
    stores_hashes: bool,
}

enum Basis<'p> {
    Everything,
    Summaries(Summaries<'p>),
    /// With the reason why summaries are not used.
    Hashes(Box<Chain>, String),
}

impl<'p> Selection<'p> {
    /// `why` says why there are no summaries.
    pub fn without_server(
        reader: &SourceReader<'_>,
        parent: Option<&ParentBackup>,
        why: &str,
    ) -> Result<Self> {
        let basis =
            parent.map_or(Ok(Basis::Everything), |parent| by_hashes(reader, parent, why.into()))?;
        Ok(Self { basis, stores_hashes: true })
    }

    /// For a backup that began at `start`.
    pub fn with_server(
        reader: &SourceReader<'_>,
        parent: Option<&'p ParentBackup>,
        server: &Server<'_>,
        start: Lsn,
    ) -> Result<Self> {
        let wants_hashes = reader.take.changes == ChangeDetection::Hashes;
        let basis = match parent {
            None => Basis::Everything,
            Some(parent) if wants_hashes => {
                by_hashes(reader, parent, "--changes asks for hashes".into())?
            }
            Some(parent) => match Summaries::load(reader, parent, server, start)? {
                Ok(summaries) => Basis::Summaries(summaries),
                Err(why) => by_hashes(reader, parent, why)?,
            },
        };
        let stores_hashes =
            wants_hashes || !server.summarizes_wal || matches!(basis, Basis::Hashes(..));
        Ok(Self { basis, stores_hashes })
    }

    pub fn choice(&self) -> Option<Choice> {
        let (method, reason) = match &self.basis {
            Basis::Everything => return None,
            Basis::Summaries(_) => (ChangeMethod::Summaries, "they cover all WAL since the parent"),
            Basis::Hashes(_, why) => (ChangeMethod::Hashes, why.as_str()),
        };
        Some(Choice { method, reason: reason.to_owned() })
    }

    /// Feeds each entry, whole or its changed blocks, and waits until all have been read.
    pub fn feed<'a>(
        &self,
        reader: &'a SourceReader<'a>,
        listing: &'a [Listed],
        pipeline: &Pipeline<'_, 'a>,
    ) -> Result<()> {
        let summarized = |listed: &Listed| match &self.basis {
            Basis::Summaries(summaries) if may_be_incremental(reader, listed) => {
                Ok(summaries.changed_blocks(listed)?.and_then(|blocks| header(listed, blocks)))
            }
            _ => Ok::<_, Error>(None),
        };
        // Computed twice, because the block numbers of a whole cluster are too many to keep.
        let sizes = listing.iter().map(|listed| {
            Ok(summarized(listed)?.map_or(listed.entry.size(), |header| header.file_bytes()))
        });
        pipeline.plan(listing.iter().map(|listed| &listed.entry), sizes.sum::<Result<u64>>()?)?;

        let Basis::Hashes(chain, _) = &self.basis else {
            return devices::feed_all(reader, listing, pipeline, |portion, feeder| {
                portion.entries.iter().try_for_each(|listed| {
                    self.job(reader, listed, summarized(listed)?)?
                        .map_or(Ok(()), |job| feeder.feed(job))
                })
            });
        };
        devices::feed_all(reader, listing, pipeline, |portion, feeder| {
            let changed = hashes::scan(reader, chain, &portion, pipeline.progress())?;
            for (listed, blocks) in portion.entries.iter().zip(changed) {
                let was_scanned = blocks.is_some();
                let header = blocks.and_then(|blocks| header(listed, blocks));
                let Some(job) = self.job(reader, listed, header)? else { continue };
                if was_scanned {
                    pipeline.progress().expect(job.size());
                }
                feeder.feed(job)?;
            }
            // The workers have these to do while the next portion is scanned.
            feeder.flush()
        })?;
        chain.backups().iter().for_each(|backup| warn_of_defects(backup, reader.task));
        Ok(())
    }

    /// Gives nothing for a file that has vanished.
    fn job<'a>(
        &self,
        reader: &'a SourceReader<'a>,
        listed: &'a Listed,
        header: Option<Header>,
    ) -> Result<Option<Job<'a>>> {
        let entry = listed.entry.clone();
        let Some(info) = entry.file() else { return Ok(Some(Job::bare(entry))) };
        if reader.may_be_replaced(listed) {
            return Ok(reader.as_it_is_now(listed)?.map(|job| job.paced_by(reader.limit.as_ref())));
        }
        let header_bytes = header.as_ref().map_or(0, Header::header_bytes);
        let job = match header {
            None => Job::file(entry, || reader.open(listed))
                .with_read_ahead(|| reader.read_ahead(listed, iter::once(0..listed.entry.size()))),
            Some(header) => {
                let path = if reader.segment_blocks.is_some() {
                    stored_path(&entry.path)
                } else {
                    entry.path
                };
                let info =
                    FileInfo { size: header.file_bytes(), restored_size: Some(info.size), ..info };
                let entry = Entry { path, kind: Kind::File(info), ..entry };
                let header = Arc::new(header);
                let wanted = Arc::clone(&header);
                Job::file(entry, || ChangedBlocks::open(reader, listed, header))
                    .with_read_ahead(move || reader.read_ahead(listed, runs_of(&wanted.blocks)))
            }
        };
        let job = job.paced_by(reader.limit.as_ref());
        let has_hashes = self.stores_hashes && may_be_incremental(reader, listed);
        Ok(Some(if has_hashes { job.with_hashes(header_bytes) } else { job }))
    }
}

fn by_hashes<'p>(
    reader: &SourceReader<'_>,
    parent: &ParentBackup,
    why: String,
) -> Result<Basis<'p>> {
    if reader.take.changes == ChangeDetection::Summaries {
        fail!(
            Refused,
            "WAL summaries cannot be used: {why}\nhint: Leave out --changes summaries, or take a full backup."
        );
    }
    if parent.lacks_key() && reader.take.may_be_full {
        let notice = message!(
            "taking a full backup, because comparing blocks needs the parent's key, and {why}"
        );
        reader.task.notice(notice);
        return Ok(Basis::Everything);
    }
    reader.task.step(format!("comparing block hashes, because {why}"));
    Ok(Basis::Hashes(Box::new(parent.chain(reader, &why)?), why))
}

/// In a cluster, only main forks: the others change without WAL that names their blocks.
fn may_be_incremental(reader: &SourceReader<'_>, listed: &Listed) -> bool {
    let size = listed.entry.size();
    let blocks_max = reader.segment_blocks.unwrap_or(u32::MAX - 1);
    let is_main_fork = || {
        RelationFile::parse(&listed.entry.path).is_some_and(|file| file.relation.fork == Fork::Main)
    };
    (1..=u64::from(blocks_max) * BLOCK).contains(&size)
        && (reader.segment_blocks.is_none() || size.is_multiple_of(BLOCK) && is_main_fork())
}

/// Gives nothing if the file is better stored whole, as PostgreSQL does above nine tenths.
fn header(listed: &Listed, blocks: Vec<BlockNumber>) -> Option<Header> {
    let size = listed.entry.size();
    let header = Header { truncation_blocks: size.div_ceil(BLOCK) as u32, blocks };
    (header.blocks.len() as u64 * BLOCK <= size / 10 * 9 && header.file_bytes() <= size)
        .then_some(header)
}
