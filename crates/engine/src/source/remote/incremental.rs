//! Getting an incremental backup from the server that restores rightly.
//!
//! The server's own choice of blocks has known defects. It misses bits that were cleared in a
//! visibility map. After a truncation it misses pages that grew back without WAL, and it can forget
//! later changes. But it sends whole each file that the parent's manifest lacks. So the manifest
//! that it gets from us lacks the files that it could get wrong.

use std::collections::{BTreeMap, BTreeSet};

use postgres::label::Start;
use postgres::manifest::{Manifest, ManifestFile, Writer};
use postgres::relation::{Fork, RelationFile, RelationFork};
use postgres::{BlockNumber, Lsn, Oid, Timeline, incremental};

use super::Remote;
use crate::options::TakeOptions;
use crate::session::{NOT_ALLOWED, Session, sqlstate};
use crate::source::ParentBackup;
use crate::source::catalog::ServerCatalog;
use crate::{Result, Task};

const MANIFEST_CHUNK_BYTES: usize = 64 << 10;
/// Each start has to deal only with what was truncated since the one before.
const STARTS_MAX: usize = 5;

/// What the server's WAL summaries say of the time since the parent.
struct Truncations {
    since: Start,
    segment_blocks: u32,
    /// Each summary that was read: its timeline, its start and its end.
    read: BTreeSet<(Timeline, Lsn, Lsn)>,
    /// The shortest length that each relation has had.
    shortest: BTreeMap<RelationFork, BlockNumber>,
    reading: SummaryReading,
}

#[derive(Clone, Copy, PartialEq)]
enum SummaryReading {
    Works,
    /// The role has no SQL session, so the server is trusted.
    Barred,
    /// Any relation may have been truncated.
    Failed,
}

/// Returns after the checkpoint. After a failure, the session is of no further use.
pub fn start(
    remote: &Remote<'_>,
    catalog: &ServerCatalog<'_, '_>,
    parent: &ParentBackup,
    take: &TakeOptions,
) -> Result<Start> {
    if !remote.major.has_summaries() {
        fail!(
            Server,
            "PostgreSQL {} has none over a connection\nhint: Take the backup from its data directory, where pbackup can compare blocks.",
            remote.major
        );
    }
    if parent.has_data_checksums() == Some(false) && remote.session.show("data_checksums")? == "on"
    {
        fail!(
            Server,
            "data checksums were turned on since the parent, which rewrote pages without WAL"
        );
    }
    let manifest = parent.manifest(remote.task)?;
    let mut truncations = Truncations {
        since: parent
            .start()
            .ok_or_else(|| error!(Server, "the parent is no backup of a cluster"))?,
        segment_blocks: remote.segment_blocks,
        read: BTreeSet::new(),
        shortest: BTreeMap::new(),
        reading: SummaryReading::Works,
    };
    truncations.catch_up(catalog, remote.task)?;
    let mut starts = 0;
    loop {
        let safe: Vec<_> = manifest.files.iter().filter(|file| truncations.is_safe(file)).collect();
        upload(&remote.session, &manifest, &safe)?;
        let start = remote.start(take, true)?;
        // The summary that ends at the checkpoint exists only now.
        truncations.catch_up(catalog, remote.task)?;
        truncations.require_same_history()?;
        if safe.iter().all(|file| truncations.is_safe(file)) {
            return Ok(start);
        }
        starts += 1;
        if starts == STARTS_MAX {
            truncations.reading = SummaryReading::Failed;
            remote.task.notice(message!(
                "the backup stores every table whole, because VACUUM keeps shortening tables"
            ));
        }
        remote.task.step("starting again, because a table has just been shortened");
        remote.reconnect()?;
    }
}

fn upload(session: &Session<'_>, manifest: &Manifest, files: &[&ManifestFile]) -> Result<()> {
    let mut writer = Writer::new(Vec::new(), manifest.system_identifier)?;
    // The server looks only at the paths.
    files.iter().try_for_each(|file| {
        writer.file(&ManifestFile { checksum: None, modified: None, ..(*file).clone() })
    })?;
    let (text, _) = writer.finish(&manifest.wal_ranges)?;
    session.command("UPLOAD_MANIFEST")?;
    session.event()?;
    text.chunks(MANIFEST_CHUNK_BYTES).try_for_each(|chunk| session.send(Some(chunk)))?;
    session.send(None)?;
    session.rest().map(drop)
}

impl Truncations {
    fn catch_up(&mut self, catalog: &ServerCatalog<'_, '_>, task: &Task) -> Result<()> {
        if self.reading != SummaryReading::Works {
            return Ok(());
        }
        let Err(why) = catalog.ask(|session| self.read(session)) else { return Ok(()) };
        task.stop.check()?;
        // A role that has been let in once can be again, so a later refusal is a passing one.
        let is_barred =
            catalog.is_barred() || sqlstate(&why) == Some(NOT_ALLOWED) && self.read.is_empty();
        if !is_barred {
            self.reading = SummaryReading::Failed;
            task.notice(message!("the backup stores every table whole, because the WAL summaries could not be read: {why}"));
        } else {
            self.reading = SummaryReading::Barred;
            task.notice(message!(
                "pbackup cannot check the server's choice of blocks: {why}\ndetail: After a VACUUM has shortened a table, that choice can bring deleted rows back.\nhint: Let this role connect to the database postgres."
            ));
        }
        Ok(())
    }

    /// Reads the summaries that are new, on any timeline. One too many costs only room.
    fn read(&mut self, session: &Session<'_>) -> Result<()> {
        let available = format!(
            "SELECT tli, start_lsn, end_lsn FROM pg_available_wal_summaries() WHERE end_lsn > '{}'",
            self.since.lsn
        );
        for row in session.rows(&available)? {
            let summary @ (timeline, start, end) =
                (Timeline(row.parse(0)?), row.parse(1)?, row.parse(2)?);
            if self.read.contains(&summary) {
                continue;
            }
            // The function has a row for each changed block, and the server keeps them all first.
            let limits = format!(
                "SET LOCAL work_mem = '64MB';
                 SELECT reltablespace, reldatabase, relfilenode, relblocknumber
                 FROM pg_wal_summary_contents({timeline}, '{start}', '{end}')
                 WHERE is_limit_block AND relforknumber = 0 AND relblocknumber > 0"
            );
            for row in session.rows(&limits)? {
                let (tablespace, database, number) =
                    (Oid(row.parse(0)?), Oid(row.parse(1)?), Oid(row.parse(2)?));
                let (relation, limit) = (
                    RelationFork { tablespace, database, number, fork: Fork::Main },
                    BlockNumber(row.parse(3)?),
                );
                self.shortest
                    .entry(relation)
                    .and_modify(|it| *it = limit.min(*it))
                    .or_insert(limit);
            }
            self.read.insert(summary);
        }
        Ok(())
    }

    /// Whether the server can be left to choose the blocks of this file of the parent.
    fn is_safe(&self, file: &ManifestFile) -> bool {
        let original = incremental::original_path(&file.path);
        let Some(file) = RelationFile::parse(original.as_deref().unwrap_or(&file.path)) else {
            return true;
        };
        let is_before = |limit: &BlockNumber| file.segment < limit.0 / self.segment_blocks;
        self.reading != SummaryReading::Failed
            && file.relation.fork == Fork::Main
            && self.shortest.get(&file.relation).is_none_or(is_before)
    }

    /// A summary starts at each checkpoint. A clone on the same timeline has had other checkpoints.
    fn require_same_history(&self) -> Result<()> {
        if self.reading == SummaryReading::Works
            && !self.read.iter().any(|&(timeline, lsn, _)| Start { lsn, timeline } == self.since)
        {
            fail!(
                Server,
                "the server had no checkpoint at {}, so the parent is a backup of a clone",
                self.since
            );
        }
        Ok(())
    }
}
