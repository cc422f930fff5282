//! Whether a copy that `restore` has made has become production, by feeding `wal-receive`.
//!
//! Two restores to one point write the same history file, so only the WAL after the fork can tell.

use std::path::Path;

use blockio::if_exists;
use postgres::wal::FileName;
use postgres::{Lsn, Timeline};
use store::internal::{ReceivedSegment, has_receiver};
use store::repository::{Fingerprint, Repository};

use crate::bounds::SEGMENT_BYTES_MAX;
use crate::configuration::{AUTO, ConfigFile, FILE_BYTES_MAX, Values};
use crate::history::HistoryFile;
use crate::survey::ArchivedFiles;
use crate::{Result, Task};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyUse {
    /// The repository has another server's WAL for its timeline, or lacks that timeline.
    Test,
    /// The repository has its WAL.
    Production,
    /// The repository has its history file, and no WAL that it has too.
    Unknown,
}

impl CopyUse {
    /// Gives nothing if the data directory `root`, which is on `timeline`, is no copy.
    pub fn of(
        root: &Path,
        timeline: Timeline,
        repository: &Repository,
        archived: &ArchivedFiles,
        task: &Task,
    ) -> Result<Option<Self>> {
        let disk = &task.disk;
        if !Values::of(&ConfigFile::read(disk, &root.join(AUTO)).ok().flatten()).is_of_copy() {
            return Ok(None);
        }
        let read = |name: &FileName, bytes_max| {
            if_exists(disk.read(&root.join("pg_wal").join(name.as_str()), bytes_max))
        };
        let is_archived = |name: &FileName, content: &[u8]| {
            let own = Fingerprint::of(content);
            archived.get(name).into_iter().flatten().any(|copy| copy.facts.fingerprint == own)
        };
        let name = FileName::of_history(timeline);
        let text = read(&name, FILE_BYTES_MAX)?.filter(|text| is_archived(&name, text));
        let fork = text.and_then(|text| HistoryFile::parse(timeline, &text, None).ok()?.fork());
        let size = repository.wal_segment_size()?.filter(|_| has_receiver(repository));
        let Some(((_, fork), size)) = fork.zip(size) else { return Ok(Some(Self::Test)) };
        let verdict = |agrees| Ok(Some(if agrees { Self::Production } else { Self::Test }));

        // Newest first: earlier WAL may have come with the restore.
        for (segment, log) in ReceivedSegment::read_all(repository, size)?.iter().rev() {
            let prefix = log.prefix();
            let end = Lsn(size.start_of(segment.number).0 + prefix.bytes as u64);
            if segment.timeline == timeline
                && prefix.bytes > 0
                && end > fork
                && let Some(own) = read(&FileName::of_segment(*segment, size), SEGMENT_BYTES_MAX)?
            {
                return verdict(
                    own.get(..prefix.bytes).map(Fingerprint::of) == Some(prefix.fingerprint),
                );
            }
        }
        let is_on_timeline = |name: &&FileName| {
            name.is_segment() && name.segment(size).is_some_and(|it| it.timeline == timeline)
        };
        for name in archived.keys().rev().filter(is_on_timeline) {
            if let Some(own) = read(name, SEGMENT_BYTES_MAX)? {
                return verdict(is_archived(name, &own));
            }
        }
        Ok(Some(Self::Unknown))
    }
}
